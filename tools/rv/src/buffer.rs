// SPDX-License-Identifier: GPL-2.0

//! Memory that peers may write.

use crate::{
    Errno, Result,
    error::{Doing, Error},
};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use std::{
    num::NonZeroUsize,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

/// Zero-filled pages that can be [exposed](crate::Endpoint::expose) to peers, or sent from.
///
/// A peer may change the bytes at any moment, so they are copied in and out, or seen as atomics.
/// What a write stored is visible once its [`Event::Received`](crate::Event::Received) has been
/// read.
///
/// ```
/// let buffer = rv::Buffer::new(8)?;
/// buffer.write_at(2, b"rv");
/// assert_eq!(buffer.to_vec(), b"\0\0rv\0\0\0\0");
/// # Ok::<(), rv::Error>(())
/// ```
#[derive(Debug)]
pub struct Buffer(pub(crate) Arc<Pages>);

/// A private mapping. It is never recycled as heap, where a key that outlived it could do harm.
#[derive(Debug)]
pub(crate) struct Pages {
    start: NonNull<AtomicU8>,
    len: usize,
}

// SAFETY: The mapping belongs to no thread.
unsafe impl Send for Pages {}
// SAFETY: Its bytes are only accessed atomically.
unsafe impl Sync for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: This is the mapping that `Buffer::new` made, and no borrow of it is left. Pages
        // that the module still has pinned leave the address space, so a late write hits nothing.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

impl Buffer {
    /// Maps `len` bytes, starting on a page boundary. Fails with `EINVAL` if `len` is 0.
    pub fn new(len: usize) -> Result<Self> {
        const ACTION: &str = "map a buffer";
        let size = NonZeroUsize::new(len).ok_or(Error::new(ACTION, Errno::EINVAL))?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: The kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap_anonymous(None, size, protection, MapFlags::MAP_PRIVATE) };
        let start = start.doing(ACTION)?.cast();
        Ok(Self(Arc::new(Pages { start, len })))
    }

    /// The length in bytes.
    #[allow(clippy::len_without_is_empty, reason = "a buffer is never empty")]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// The first byte, for callers who know that no write can be arriving.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start.as_ptr().cast()
    }

    /// The bytes, in place.
    pub fn as_atomics(&self) -> &[AtomicU8] {
        // SAFETY: The range is mapped and initialised while `self` lives, and atomics may change
        // behind a shared reference.
        unsafe { NonNull::slice_from_raw_parts(self.0.start, self.0.len).as_ref() }
    }

    /// Copies `data` in.
    ///
    /// # Panics
    ///
    /// If it does not fit at `offset`.
    pub fn write_at(&self, offset: usize, data: &[u8]) {
        for (cell, &byte) in self.as_atomics()[offset..][..data.len()].iter().zip(data) {
            cell.store(byte, Relaxed);
        }
    }

    /// Fills `data` from the buffer.
    ///
    /// # Panics
    ///
    /// If fewer bytes than that follow `offset`.
    pub fn read_at(&self, offset: usize, data: &mut [u8]) {
        for (cell, byte) in self.as_atomics()[offset..][..data.len()].iter().zip(data) {
            *byte = cell.load(Relaxed);
        }
    }

    /// A copy of the whole buffer.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut data = vec![0; self.len()];
        self.read_at(0, &mut data);
        data
    }
}
