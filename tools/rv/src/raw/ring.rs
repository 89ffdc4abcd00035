// SPDX-License-Identifier: GPL-2.0

//! The event ring, as the process sees it.

use super::{File, Result};
use crate::{
    Errno,
    sys::{rv_event, rv_ring_header},
};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use std::{
    num::NonZeroUsize,
    ptr::NonNull,
    sync::atomic::{AtomicU32, AtomicU64, Ordering},
};

/// A mapping of a file's event ring. It keeps the file open in the kernel.
///
/// Only one thread at a time should [`pop`](Ring::pop), or an event can be read twice.
#[derive(Debug)]
pub struct Ring {
    header: NonNull<rv_ring_header>,
    slots: u32,
}

// SAFETY: The mapping belongs to no thread.
unsafe impl Send for Ring {}
// SAFETY: Shared methods write only `head`, atomically.
unsafe impl Sync for Ring {}

impl Ring {
    /// The size in bytes of a ring with this many slots.
    pub const fn size(slots: u32) -> usize {
        size_of::<rv_ring_header>() + size_of::<rv_event>() * slots as usize
    }

    /// Creates the ring. `slots` is the `cq_entries` that the file attached with.
    pub fn map(file: &File, slots: u32) -> Result<Self> {
        let size = NonZeroUsize::new(Self::size(slots)).ok_or(Errno::EINVAL)?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: The kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(None, size, protection, MapFlags::MAP_SHARED, file, 0) }?;
        Ok(Self {
            header: start.cast(),
            slots,
        })
    }

    /// The number of slots. The ring holds one event fewer.
    pub fn slots(&self) -> u32 {
        self.slots
    }

    /// The start of the mapping.
    #[inline]
    pub fn as_ptr(&self) -> *mut rv_ring_header {
        self.header.as_ptr()
    }

    /// The next slot to read.
    #[inline]
    pub fn head(&self) -> &AtomicU32 {
        // SAFETY: The member is aligned, mapped while `self` lives, and only accessed atomically.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.as_ptr()).head) }
    }

    /// The next slot that the module will fill.
    #[inline]
    pub fn tail(&self) -> &AtomicU32 {
        // SAFETY: As in `head`.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.as_ptr()).tail) }
    }

    /// The number of events that the module has dropped.
    pub fn lost(&self) -> u64 {
        // SAFETY: As in `head`.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.as_ptr()).overflow_cnt) }
            .load(Ordering::Relaxed)
    }

    /// A copy of one slot, whether or not it is unread.
    #[inline]
    pub fn slot(&self, index: u32) -> Option<rv_event> {
        (index < self.slots).then(|| {
            // SAFETY: The slot is inside the mapping. An event needs no alignment and is valid
            // with any bytes. The read is volatile because the module writes the slots.
            unsafe {
                let first = self.as_ptr().add(1).cast::<rv_event>();
                first.add(index as usize).read_volatile()
            }
        })
    }

    /// The events that are unread now, oldest first, without consuming them.
    pub fn unread(&self) -> impl Iterator<Item = rv_event> {
        let head = self.head().load(Ordering::Relaxed);
        let tail = self.tail().load(Ordering::Acquire);
        std::iter::successors(Some(head), |&index| Some(self.after(index)))
            .take(self.slots as usize)
            .take_while(move |&index| index != tail)
            .map_while(|index| self.slot(index))
    }

    /// Consumes the oldest event.
    #[inline]
    pub fn pop(&self) -> Option<rv_event> {
        let head = self.head().load(Ordering::Relaxed);
        if head == self.tail().load(Ordering::Acquire) {
            return None;
        }
        let event = self.slot(head)?;
        self.head().store(self.after(head), Ordering::Release);
        Some(event)
    }

    #[inline]
    fn after(&self, index: u32) -> u32 {
        index
            .checked_add(1)
            .filter(|&next| next < self.slots)
            .unwrap_or(0)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: This is the mapping that `map` made, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.header.cast(), Self::size(self.slots)) };
    }
}
