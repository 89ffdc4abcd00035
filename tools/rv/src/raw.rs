// SPDX-License-Identifier: GPL-2.0

//! The ioctls and the ring, with no checks and no bookkeeping.
//!
//! This layer is for tests, benchmarks and programs that manage their own memory.

mod gpu;
mod params;
mod ring;

pub use gpu::CAP_DMA_BUF_GPU;
pub use params::{attach_params, create_params, immediate, path_record};
pub use ring::Ring;

use crate::{Errno, sys::*};
use nix::{
    fcntl::{OFlag, open},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::stat::Mode,
};
use std::{
    ffi::c_void,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    time::Duration,
};

/// The result of a system call.
pub type Result<T> = std::result::Result<T, Errno>;

/// Access bit: the local NIC may write. Remote write and atomic access need it too.
pub const ACCESS_LOCAL_WRITE: u32 = 1;
/// Access bit: a peer may write.
pub const ACCESS_REMOTE_WRITE: u32 = 2;
/// Access bit: a peer may read.
pub const ACCESS_REMOTE_READ: u32 = 4;
/// Access bit: a peer may use atomic operations.
pub const ACCESS_REMOTE_ATOMIC: u32 = 8;
/// The access word of a kernel MR that peers may write.
pub const ACCESS_KERNEL_WRITABLE: u32 =
    IBV_ACCESS_KERNEL | ACCESS_LOCAL_WRITE | ACCESS_REMOTE_WRITE;

/// One open of `/dev/rv`.
#[derive(Debug)]
pub struct File(OwnedFd);

/// Issues a command whose argument is a union of `in` and `out`. Needs an `unsafe` block.
macro_rules! exchange {
    ($file:expr, $command:expr, $params:ident, $input:expr) => {{
        let mut params = $params::default();
        params.__bindgen_anon_1.in_ = $input;
        $file
            .call($command, &mut params)
            .map(|_| params.__bindgen_anon_1.out)
    }};
}
use exchange;

impl File {
    /// Opens the device, close-on-exec.
    pub fn open() -> Result<Self> {
        open(
            RV_FILE_NAME,
            OFlag::O_RDWR | OFlag::O_CLOEXEC,
            Mode::empty(),
        )
        .map(Self)
    }

    /// Issues any command, and gives its return value.
    ///
    /// # Safety
    ///
    /// `argument`, and any address within it, must be either inaccessible or free for the module
    /// to use as `command` says. For a registration, see [`File::reg_mem`].
    #[inline]
    pub unsafe fn ioctl(&self, command: u32, argument: *mut c_void) -> Result<u32> {
        // SAFETY: The caller vouches for what the command does to memory.
        let value = unsafe { libc::ioctl(self.0.as_raw_fd(), command as _, argument) };
        Errno::result(value).map(|value| value as u32)
    }

    /// # Safety
    ///
    /// `T` must be the argument type of `command`, and addresses within it as for [`File::ioctl`].
    #[inline]
    unsafe fn call<T>(&self, command: u32, argument: &mut T) -> Result<u32> {
        // SAFETY: The module stays within a `T`, and ABI types are valid with any bytes.
        unsafe { self.ioctl(command, std::ptr::from_mut(argument).cast()) }
    }

    /// CAPABILITY, declaring the version of the header.
    pub fn negotiate(&self) -> Result<rv_capability_params> {
        self.capability(rv_capability_params {
            major_rev: RV_ABI_VER_MAJOR as u16,
            minor_rev: RV_ABI_VER_MINOR as u16,
            ..Default::default()
        })
    }

    /// CAPABILITY.
    pub fn capability(&self, mut params: rv_capability_params) -> Result<rv_capability_params> {
        // SAFETY: The type is the command's, and holds no address.
        unsafe { self.call(RV_IOCTL_CAPABILITY, &mut params) }.map(|_| params)
    }

    /// QUERY_R2.
    pub fn query_r2(&self) -> Result<rv_capability_params> {
        let mut params = rv_capability_params::default();
        // SAFETY: The type is the command's, and holds no address.
        unsafe { self.call(RV_IOCTL_QUERY_R2, &mut params) }.map(|_| params)
    }

    /// ATTACH.
    pub fn attach(&self, input: rv_attach_params_in) -> Result<rv_attach_params_out> {
        // SAFETY: The type is the command's, and holds no address.
        unsafe { exchange!(self, RV_IOCTL_ATTACH, rv_attach_params, input) }
    }

    /// ATTACH_R5, which reads only the members of `input` before `fr_page_list_len`.
    pub fn attach_r5(&self, input: rv_attach_params_in) -> Result<rv_attach_params_out> {
        // SAFETY: The command's type is a prefix of this one, and holds no address.
        unsafe { exchange!(self, RV_IOCTL_ATTACH_R5, rv_attach_params, input) }
    }

    /// REG_MEM.
    ///
    /// # Safety
    ///
    /// With remote write or atomic access, every page that the range touches can change at any
    /// time until it is unmapped or its entry evicted, even after DEREG_MEM. Those pages must not
    /// hold Rust values that forbid that.
    #[inline]
    pub unsafe fn reg_mem(&self, input: rv_mem_params_in) -> Result<rv_mem_params_out> {
        // SAFETY: The type is the command's. The caller vouches for the range; `udata` is only read.
        unsafe { exchange!(self, RV_IOCTL_REG_MEM, rv_mem_params, input) }
    }

    /// REG_MEM_R4, which reads only the members of `input` before `base_addr`.
    ///
    /// # Safety
    ///
    /// As for [`File::reg_mem`].
    pub unsafe fn reg_mem_r4(&self, input: rv_mem_params_in) -> Result<rv_mem_params_out> {
        // SAFETY: As in `reg_mem`; the command's type is a prefix of this one.
        unsafe { exchange!(self, RV_IOCTL_REG_MEM_R4, rv_mem_params, input) }
    }

    /// REG_MEM_R1, which reads only the members of `input` before `alloc_id`.
    ///
    /// # Safety
    ///
    /// As for [`File::reg_mem`].
    pub unsafe fn reg_mem_r1(&self, input: rv_mem_params_in) -> Result<rv_mem_params_out> {
        // SAFETY: As in `reg_mem`; the command's type is a prefix of this one.
        unsafe { exchange!(self, RV_IOCTL_REG_MEM_R1, rv_mem_params, input) }
    }

    /// DEREG_MEM.
    #[inline]
    pub fn dereg_mem(&self, mut input: rv_dereg_params_in) -> Result<()> {
        // SAFETY: The type is the command's, and its address is only compared.
        unsafe { self.call(RV_IOCTL_DEREG_MEM, &mut input) }.map(drop)
    }

    /// EVICT.
    pub fn evict(&self, input: rv_evict_params_in) -> Result<rv_evict_params_out> {
        // SAFETY: The type is the command's, and its address is only compared.
        unsafe { exchange!(self, RV_IOCTL_EVICT, rv_evict_params, input) }
    }

    /// EVICT of one entry that contains the range and has this access.
    pub fn evict_exact(&self, addr: u64, length: u64, access: u32) -> Result<rv_evict_params_out> {
        let kind = RV_EVICT_TYPE_SEARCH_EXACT;
        self.evict(params::evict_search(kind, addr, length, access))
    }

    /// EVICT of every entry that overlaps the range.
    pub fn evict_range(&self, addr: u64, length: u64) -> Result<rv_evict_params_out> {
        let kind = RV_EVICT_TYPE_SEARCH_RANGE;
        self.evict(params::evict_search(kind, addr, length, 0))
    }

    /// EVICT of the entries idle for longest, until both targets are met.
    pub fn evict_amount(&self, bytes: u64, count: u32) -> Result<rv_evict_params_out> {
        self.evict(params::evict_amount(bytes, count))
    }

    /// GET_CACHE_STATS.
    pub fn cache_stats(&self) -> Result<rv_cache_stats_params_out> {
        let mut stats = rv_cache_stats_params_out::default();
        // SAFETY: The type is the command's, and holds no address.
        unsafe { self.call(RV_IOCTL_GET_CACHE_STATS, &mut stats) }.map(|_| stats)
    }

    /// CONN_CREATE.
    pub fn conn_create(
        &self,
        input: rv_conn_create_params_in,
    ) -> Result<rv_conn_create_params_out> {
        // SAFETY: The type is the command's, and holds no address.
        unsafe { exchange!(self, RV_IOCTL_CONN_CREATE, rv_conn_create_params, input) }
    }

    /// CONN_CONNECT.
    pub fn conn_connect(&self, handle: u64, path: ib_user_path_rec) -> Result<()> {
        let mut input = rv_conn_connect_params_in { handle, path };
        // SAFETY: The type is the command's, and holds no address.
        unsafe { self.call(RV_IOCTL_CONN_CONNECT, &mut input) }.map(drop)
    }

    /// CONN_CONNECTED.
    pub fn conn_connected(&self, handle: u64) -> Result<bool> {
        let mut input = rv_conn_connected_params_in { handle };
        // SAFETY: The type is the command's, and holds no address.
        unsafe { self.call(RV_IOCTL_CONN_CONNECTED, &mut input) }.map(|value| value == 1)
    }

    /// CONN_GET_CONN_COUNT.
    pub fn conn_count(&self, handle: u64, lane: u8) -> Result<u32> {
        type Params = rv_conn_get_conn_count_params;
        let input = rv_conn_get_conn_count_params_in {
            handle,
            index: lane,
            ..Default::default()
        };
        // SAFETY: The type is the command's, and holds no address.
        unsafe { exchange!(self, RV_IOCTL_CONN_GET_CONN_COUNT, Params, input) }.map(|out| out.count)
    }

    /// CONN_GET_STATS for one lane, or for all of them.
    pub fn conn_stats(
        &self,
        handle: u64,
        lane: Option<u8>,
    ) -> Result<rv_conn_get_stats_params_out> {
        type Params = rv_conn_get_stats_params;
        let input = rv_conn_get_stats_params_in {
            handle,
            index: lane.unwrap_or(RV_CONN_STATS_AGGREGATE as u8),
            ..Default::default()
        };
        // SAFETY: The type is the command's, and holds no address.
        unsafe { exchange!(self, RV_IOCTL_CONN_GET_STATS, Params, input) }
    }

    /// CONN_RELEASE.
    pub fn conn_release(&self, handle: u64) -> Result<()> {
        let mut input = rv_conn_release_params {
            handle,
            ..Default::default()
        };
        // SAFETY: The type is the command's, and holds no address.
        unsafe { self.call(RV_IOCTL_CONN_RELEASE, &mut input) }.map(drop)
    }

    /// POST_RDMA_WR_IMMED.
    #[inline]
    pub fn post(&self, input: rv_post_write_params_in) -> Result<rv_post_write_params_out> {
        type Params = rv_post_write_params;
        // SAFETY: The type is the command's. The source is only read, from pages that are pinned.
        unsafe { exchange!(self, RV_IOCTL_POST_RDMA_WR_IMMED, Params, input) }
    }

    /// POST_BATCH. Gives the number of writes accepted.
    ///
    /// # Panics
    ///
    /// If `results` is shorter than `writes`.
    pub fn post_batch(
        &self,
        writes: &[rv_batch_write],
        results: &mut [rv_batch_result],
    ) -> Result<usize> {
        let mut input = rv_post_batch_params {
            writes: writes.as_ptr() as u64,
            results: results[..writes.len()].as_mut_ptr() as u64,
            count: writes.len().try_into().map_err(|_| Errno::EINVAL)?,
            flags: 0,
        };
        // SAFETY: The type is the command's, and both arrays are borrowed for `count` elements.
        unsafe { self.call(RV_IOCTL_POST_BATCH, &mut input) }.map(|count| count as usize)
    }

    /// GET_EVENT_STATS.
    pub fn event_stats(&self) -> Result<rv_event_stats_params_out> {
        let mut stats = rv_event_stats_params_out::default();
        // SAFETY: The type is the command's, and holds no address.
        unsafe { self.call(RV_IOCTL_GET_EVENT_STATS, &mut stats) }.map(|_| stats)
    }

    /// GET_REFUSAL.
    pub fn refusal(&self) -> Result<rv_refusal> {
        let mut refusal = rv_refusal::default();
        // SAFETY: The type is the command's, and holds no address.
        unsafe { self.call(RV_IOCTL_GET_REFUSAL, &mut refusal) }.map(|_| refusal)
    }

    /// STATUS. Gives the length of the series, which is in `buffer` only if it fits.
    pub fn status(&self, buffer: &mut [u8]) -> Result<usize> {
        self.series(RV_IOCTL_STATUS, buffer)
    }

    /// HISTORY. Gives the length of the series, which is in `buffer` only if it fits.
    pub fn history(&self, buffer: &mut [u8]) -> Result<usize> {
        self.series(RV_IOCTL_HISTORY, buffer)
    }

    /// WATCH. Gives the length of the series, which has as many notices as fit in `buffer`.
    pub fn watch(&self, buffer: &mut [u8]) -> Result<usize> {
        self.series(RV_IOCTL_WATCH, buffer)
    }

    fn series(&self, command: u32, buffer: &mut [u8]) -> Result<usize> {
        let mut params = rv_status_params {
            buffer: buffer.as_mut_ptr() as u64,
            size: buffer.len().try_into().unwrap_or(u32::MAX),
            flags: 0,
        };
        // SAFETY: The type is that of each command above, and the buffer is borrowed for `size` bytes.
        unsafe { self.call(command, &mut params) }.map(|len| len as usize)
    }

    /// Waits with `poll` for `POLLIN`, and gives the flags that came back: none after a timeout.
    pub fn poll(&self, timeout: Option<Duration>) -> Result<PollFlags> {
        let timeout = timeout.map_or(PollTimeout::NONE, |timeout| {
            let millis = timeout.as_nanos().div_ceil(1_000_000);
            millis.try_into().unwrap_or(PollTimeout::MAX)
        });
        let mut fds = [PollFd::new(self.as_fd(), PollFlags::POLLIN)];
        poll(&mut fds, timeout)?;
        fds[0].revents().ok_or(Errno::EINVAL)
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Adopts a descriptor of `/dev/rv` that was inherited or passed over a socket.
impl From<OwnedFd> for File {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}
