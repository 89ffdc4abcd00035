// SPDX-License-Identifier: GPL-2.0

//! The allocations of the process, which all contexts share.

use crate::Status;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use rv_fixture::Udmabuf;
use std::{
    collections::BTreeMap,
    io,
    num::NonZeroUsize,
    ops::Range,
    os::fd::{AsRawFd, RawFd},
    sync::{Mutex, MutexGuard},
};

/// `ze_memory_type_t`
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Kind {
    Unknown = 0,
    Host = 1,
    Device = 2,
}

pub struct Allocation {
    pub kind: Kind,
    pub id: u64,
    /// Those of device memory fault, so that no CPU access or ordinary MR can work by accident.
    pub addresses: Range<usize>,
    pages: Udmabuf,
}

impl Allocation {
    pub fn dma_buf(&self) -> RawFd {
        self.pages.fd.as_raw_fd()
    }
}

pub struct Allocations {
    by_base: BTreeMap<usize, Allocation>,
    /// These stay reserved, and are used again as soon as possible, to expose stale cache entries.
    freed_device_addresses: Vec<Range<usize>>,
    last_id: u64,
}

pub fn lock() -> MutexGuard<'static, Allocations> {
    static ALLOCATIONS: Mutex<Allocations> = Mutex::new(Allocations {
        by_base: BTreeMap::new(),
        freed_device_addresses: Vec::new(),
        last_id: 0,
    });
    ALLOCATIONS.lock().expect("a panic ends the process")
}

impl Allocations {
    /// Gives the base, which is the start of a page.
    pub fn allocate(&mut self, kind: Kind, len: usize) -> io::Result<usize> {
        let pages = Udmabuf::new(len)?;
        let len = pages.memory.len();
        let base = match kind {
            Kind::Device => self.reserve_device_addresses(len)?,
            _ => pages.memory.as_ptr() as usize,
        };
        self.last_id += 1;
        let allocation = Allocation {
            kind,
            id: self.last_id,
            addresses: base..base + len,
            pages,
        };
        self.by_base.insert(base, allocation);
        Ok(base)
    }

    fn reserve_device_addresses(&mut self, len: usize) -> io::Result<usize> {
        let freed = &mut self.freed_device_addresses;
        if let Some(index) = freed.iter().rposition(|range| range.len() == len) {
            return Ok(freed.remove(index).start);
        }
        let len = NonZeroUsize::new(len).expect("a udmabuf has pages");
        // SAFETY: The kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mmap_anonymous(None, len, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE) };
        Ok(start?.as_ptr() as usize)
    }

    pub fn free(&mut self, base: usize) -> Result<(), Status> {
        let allocation = self.by_base.remove(&base).ok_or(Status::InvalidArgument)?;
        if allocation.kind == Kind::Device {
            self.freed_device_addresses.push(allocation.addresses);
        }
        Ok(())
    }

    pub fn containing(&self, address: usize) -> Option<&Allocation> {
        let (_, nearest) = self.by_base.range(..=address).next_back()?;
        nearest.addresses.contains(&address).then_some(nearest)
    }

    /// Where the CPU reaches these bytes, which must not pass the end of an allocation.
    pub fn translate(&self, address: *const u8, len: usize) -> Result<*mut u8, Status> {
        let Some(allocation) = self.containing(address as usize) else {
            return Ok(address.cast_mut());
        };
        if len > allocation.addresses.end - address as usize {
            return Err(Status::InvalidArgument);
        }
        let offset = address as usize - allocation.addresses.start;
        Ok(allocation.pages.memory.as_ptr().wrapping_add(offset))
    }
}
