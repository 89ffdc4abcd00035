// SPDX-License-Identifier: GPL-2.0

//! A job of one rank that connects to itself, through the connection manager.
//!
//! It uses the raw interface, because the safe one knows a peer only by its address.

use super::psm3::{Mode, Psm3};
use crate::text::printable;
use nix::poll::PollFlags;
use rv::{Buffer, Config, Errno, Port, Refusal, Status, raw, sys::*};
use std::{
    fmt, thread,
    time::{Duration, Instant},
};

/// Nothing wakes a process when a connection comes up.
const POLL_PERIOD: Duration = Duration::from_millis(1);

/// Several packets, yet so little that the module's history does not count this among real jobs,
/// which it would push out.
pub const WRITE_SIZE: usize = 12 << 10;

/// Why a step has failed.
pub enum Failure {
    /// An older module gives no reason.
    Refused(Errno, Option<Refusal>),
    /// The job's lanes have failed for good.
    Broken,
    Timeout,
    Completion(Status),
    WrongData,
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Refused(errno, None)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(_, Some(why)) => f.write_str(&printable(why.to_string().as_bytes())),
            Self::Refused(errno, None) => f.write_str(errno.desc()),
            Self::Broken => f.write_str("a lane has failed"),
            Self::Timeout => f.write_str("there is no answer"),
            Self::Completion(status) => write!(f, "{status}"),
            Self::WrongData => f.write_str("the data that arrived is wrong"),
        }
    }
}

type Result<T> = std::result::Result<T, Failure>;

pub struct Job<'a> {
    file: raw::File,
    /// Only in KERNEL mode.
    ring: Option<raw::Ring>,
    port: &'a Port,
    params: rv_attach_params_in,
    rank: u32,
    pub cache_mib: u32,
}

/// A buffer that stays registered until the job ends.
pub struct Region {
    buffer: Buffer,
    keys: rv_mem_params_out,
}

/// The handles of the two ends of one set of lanes.
#[derive(Clone, Copy)]
pub struct Ends([u64; 2]);

impl<'a> Job<'a> {
    /// Its key is random, so it meets no other job.
    pub fn attach(port: &'a Port, psm3: &Psm3) -> Result<Self> {
        let config = Config {
            job_key: fastrand::u128(..).to_ne_bytes().into(),
            ..psm3.config.clone()
        };
        let mut params = raw::attach_params(port, &config)?;
        // Between the numbers that `connect` gives the two ends.
        params.loc_addr = 2;
        if psm3.mode == Mode::User {
            params.rdma_mode = RV_RDMA_MODE_USER as u8;
        }
        let file = raw::File::open()?;
        file.negotiate()?;
        let attached = explained(&file, RV_IOCTL_ATTACH, file.attach(params))?;
        let ring = (psm3.mode == Mode::Kernel).then(|| raw::Ring::map(&file, config.ring_slots));
        Ok(Self {
            ring: ring.transpose()?,
            file,
            port,
            params,
            rank: attached.rv_index,
            cache_mib: attached.mr_cache_size,
        })
    }

    pub fn register(&self, len: usize) -> Result<Region> {
        let buffer = Buffer::new(len).map_err(|error| error.errno())?;
        let input = rv_mem_params_in {
            addr: buffer.as_ptr() as u64,
            length: len as u64,
            access: raw::ACCESS_KERNEL_WRITABLE,
            ..Default::default()
        };
        // SAFETY: A buffer has its pages to itself until they are unmapped, and they hold atomics.
        let keys = unsafe { self.file.reg_mem(input) };
        let keys = explained(&self.file, RV_IOCTL_REG_MEM, keys)?;
        Ok(Region { buffer, keys })
    }

    /// Starts connecting.
    ///
    /// Without a GRH, CONN_CREATE takes the role from `rem_addr`, so one job can be both client and
    /// server. The path still has the GIDs. A REQ finds the newest connection to its LID, which is
    /// 0 on RoCE, so the server is created last.
    pub fn connect(&self) -> Result<Ends> {
        let (itself, lid) = (self.port.as_peer(), self.port.lid.unwrap_or(0));
        let create = |rem_addr| {
            let mut params = raw::create_params(self.port, &itself);
            (params.ah.is_global, params.ah.dlid, params.rem_addr) = (0, lid, rem_addr);
            let created = self.file.conn_create(params);
            explained(&self.file, RV_IOCTL_CONN_CREATE, created)
        };
        let client = create(self.params.loc_addr - 1)?.handle;
        let server = create(self.params.loc_addr + 1)?.handle;
        let mut path = raw::path_record(self.port, &itself);
        path.dlid = lid.to_be();
        for handle in [server, client] {
            let started = self.file.conn_connect(handle, path);
            explained(&self.file, RV_IOCTL_CONN_CONNECT, started)?;
        }
        Ok(Ends([client, server]))
    }

    /// Waits until all lanes are up at both ends, and gives their number.
    pub fn await_lanes(&self, Ends(handles): Ends, timeout: Duration) -> Result<usize> {
        let start = Instant::now();
        let is_connected = |handle| self.file.conn_connected(handle);
        loop {
            match handles.map(is_connected) {
                [Ok(true), Ok(true)] => break,
                [Err(Errno::EIO), _] | [_, Err(Errno::EIO)] => return Err(Failure::Broken),
                [Err(errno), _] | [_, Err(errno)] => return Err(errno.into()),
                _ if start.elapsed() >= timeout => return Err(Failure::Timeout),
                _ => thread::sleep(POLL_PERIOD),
            }
        }
        Ok(self.file.conn_stats(handles[0], None)?.num_conn as usize)
    }

    /// Writes new random bytes from each end in turn, and checks what arrives.
    pub fn write(&self, ends: Ends, [from, to]: &[Region; 2], timeout: Duration) -> Result<()> {
        let mut data = vec![0; WRITE_SIZE];
        let address = from.buffer.as_ptr() as u64;
        for handle in ends.0 {
            fastrand::fill(&mut data);
            from.buffer.write_at(0, &data);
            self.file.post(rv_post_write_params_in {
                handle,
                loc_addr: address,
                loc_mr_handle: from.keys.mr_handle,
                loc_mr_addr: address,
                loc_mr_length: from.buffer.len() as u64,
                loc_mr_access: raw::ACCESS_KERNEL_WRITABLE,
                rkey: to.keys.rkey,
                rem_addr: to.keys.iova,
                length: WRITE_SIZE as u64,
                immed: raw::immediate(self.params.index_bits, self.rank, 0).ok_or(Errno::EINVAL)?,
                ..Default::default()
            })?;
            // One event for sending it, and one for receiving it.
            self.await_success(timeout)?;
            self.await_success(timeout)?;
            if !to.buffer.to_vec().starts_with(&data) {
                return Err(Failure::WrongData);
            }
        }
        Ok(())
    }

    fn await_success(&self, timeout: Duration) -> Result<()> {
        let (ring, start) = (self.ring.as_ref().ok_or(Errno::EINVAL)?, Instant::now());
        loop {
            if let Some(event) = ring.pop() {
                return match Status(event.wc.status) {
                    Status::SUCCESS => Ok(()),
                    status => Err(Failure::Completion(status)),
                };
            }
            let left = timeout.checked_sub(start.elapsed());
            match self.file.poll(Some(left.ok_or(Failure::Timeout)?)) {
                Ok(flags) if flags.contains(PollFlags::POLLHUP) => {
                    return Err(Errno::ENXIO.into());
                }
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

/// Adds the module's reason to the error of `command`.
fn explained<T>(file: &raw::File, command: u32, result: raw::Result<T>) -> Result<T> {
    result.map_err(|errno| Failure::Refused(errno, Refusal::of_call(file, command, errno)))
}
