// SPDX-License-Identifier: GPL-2.0

//! Writes from and into GPU memory.

use crate::{
    Endpoint, Errno, Exposed, Registration, Result, error::Doing, raw, registration::Keys, sys::*,
};
use nix::unistd::{Whence, lseek};
use std::{
    ops::Range,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

const PAGE: u64 = 4096;

/// An allocation on a GPU, or any other dma-buf. It needs [`Endpoint::open_with_gpu`].
///
/// ```no_run
/// # fn f(port: rv::Port, dma_buf: std::os::fd::OwnedFd) -> rv::Result<()> {
/// let endpoint = rv::Endpoint::open_with_gpu(&port, &rv::Config::new(b"my job"), 0)?;
/// let memory = rv::GpuMemory::new(dma_buf)?;
/// let target = endpoint.expose_gpu(&memory, 0..memory.len())?;
/// println!("peers may write to {:?}", target.remote());
/// # Ok(())
/// # }
/// ```
///
/// The module hears nothing when GPU memory is freed. An entry of its cache keeps the allocation
/// until the entry is evicted, so call [`Endpoint::evict_gpu`] before dropping this.
#[derive(Debug)]
pub struct GpuMemory {
    dma_buf: OwnedFd,
    /// The module's name for these bytes. No other value has had them, so the start is an ID too.
    addresses: Range<u64>,
}

impl GpuMemory {
    /// Takes a descriptor that the GPU's library has exported. Registering checks what it is.
    pub fn new(dma_buf: OwnedFd) -> Result<Self> {
        const ACTION: &str = "measure a dma-buf";
        static UNUSED: AtomicU64 = AtomicU64::new(PAGE);
        let len = lseek(&dma_buf, 0, Whence::SeekEnd).doing(ACTION)? as u64;
        let after = |start: u64| start.checked_add(len.next_multiple_of(PAGE));
        let start = UNUSED.fetch_update(Relaxed, Relaxed, after);
        let start = start.map_err(|_| Errno::EOVERFLOW).doing(ACTION)?;
        Ok(Self {
            dma_buf,
            addresses: start..start + len,
        })
    }

    /// The length in bytes.
    #[allow(clippy::len_without_is_empty, reason = "a dma-buf is never empty")]
    pub fn len(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    /// The input of REG_MEM, or `None` if `range` is not within the memory.
    fn request(&self, range: Range<u64>, access: u32) -> Option<rv_mem_params_in> {
        let (base, length) = (self.addresses.start, range.end.checked_sub(range.start)?);
        let input = (range.end <= self.len()).then(|| rv_mem_params_in {
            addr: base + range.start,
            length,
            access: access | IBV_ACCESS_IS_GPU_ADDR,
            ..Default::default()
        })?;
        Some(input.with_allocation(self.dma_buf.as_raw_fd() as u32, base, base))
    }
}

impl AsFd for GpuMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.dma_buf.as_fd()
    }
}

impl Endpoint {
    /// [`Endpoint::register`], for these bytes of GPU memory. A write's range counts from them.
    pub fn register_gpu<'memory>(
        &self,
        memory: &'memory GpuMemory,
        range: Range<u64>,
    ) -> Result<Registration<'memory>> {
        Ok(self.register_gpu_with(memory, range, IBV_ACCESS_KERNEL)?.0)
    }

    /// [`Endpoint::expose`], for these bytes of GPU memory. The key covers their whole pages.
    pub fn expose_gpu<'memory>(
        &self,
        memory: &'memory GpuMemory,
        range: Range<u64>,
    ) -> Result<Exposed<'memory>> {
        let registered = self.register_gpu_with(memory, range, raw::ACCESS_KERNEL_WRITABLE);
        registered.map(Exposed::new)
    }

    /// [`Endpoint::evict`], for GPU memory.
    pub fn evict_gpu(&self, memory: &GpuMemory) -> Result<u32> {
        let evicted = self
            .file()
            .gpu_evict_range(memory.addresses.start, memory.len());
        Ok(evicted.doing("evict GPU memory")?.count)
    }

    fn register_gpu_with<'memory>(
        &self,
        memory: &'memory GpuMemory,
        range: Range<u64>,
        access: u32,
    ) -> Result<(Registration<'memory>, Keys)> {
        const ACTION: &str = "register GPU memory";
        let input = memory.request(range, access).ok_or(Errno::EINVAL);
        // A module that knows nothing of GPUs might take the address for one of the process.
        let input = input.and_then(|it| self.has_gpu_cache().then_some(it).ok_or(Errno::EINVAL));
        let input = input.doing(ACTION)?;
        // SAFETY: The pages are the dma-buf's, and safe code cannot put a Rust value there.
        let keys = unsafe { self.file().reg_mem(input) };
        let keys = keys.map_err(|errno| self.refused(ACTION, RV_IOCTL_REG_MEM, errno))?;
        // The module holds the dma-buf itself, so a write has nothing to keep.
        Ok((Registration::new(self, Arc::new(()), &input, &keys), keys))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::sys::memfd::{MFdFlags, memfd_create};
    use std::fs::File;

    fn memory(len: u64) -> GpuMemory {
        let file = File::from(memfd_create("memory", MFdFlags::empty()).unwrap());
        file.set_len(len).unwrap();
        GpuMemory::new(file.into()).unwrap()
    }

    #[test]
    fn no_allocation_shares_a_page_or_an_id_with_an_earlier_one() {
        let [first, second] = [5000, 1].map(|len| memory(len).request(0..len, 0).unwrap());
        assert!(second.base_addr >= first.base_addr + 2 * PAGE);
        assert_ne!(first.alloc_id, second.alloc_id);
    }

    #[test]
    fn a_request_stays_within_its_memory() {
        let memory = memory(2 * PAGE);
        let tail = memory.request(100..2 * PAGE, 0).unwrap();
        assert_eq!((tail.addr - tail.base_addr, tail.length), (100, 8092));
        for range in [0..2 * PAGE + 1, tail.length..1, u64::MAX..u64::MAX] {
            assert!(memory.request(range, 0).is_none());
        }
    }
}
