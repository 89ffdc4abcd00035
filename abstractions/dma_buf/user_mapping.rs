// SPDX-License-Identifier: GPL-2.0

//! Mapping a dma-buf into the calling process, as if that had called `mmap`.

use super::DmaBuf;
use crate::abstractions::{bindings, interval_tree::Interval, user_pages::is_current};
use kernel::{
    error::from_err_ptr,
    mm::Mm,
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{AtomicFlag, Relaxed},
    },
    task::might_sleep,
};

/// A shared, writable mapping of the start of a buffer.
///
/// Dropping sleeps, and unmaps it. Only the process's own threads can do that: dropped anywhere
/// else, it stays until the process unmaps it or exits.
pub(crate) struct UserMapping {
    mm: ARef<Mm>,
    range: Interval,
    is_disowned: AtomicFlag,
}

// It only points at the address space.
impl Unpin for UserMapping {}

impl UserMapping {
    /// Maps `len` bytes. `EACCES` if the buffer is read-only; other errors may be the exporter's.
    pub(crate) fn new(buffer: &DmaBuf, len: usize) -> Result<Self> {
        let mm = ARef::<Mm>::from(&**current!().mm().ok_or(EINVAL)?);
        // SAFETY: The buffer is valid, and the caller has an address space. The call checks the
        // length and the file's mode.
        let start = from_err_ptr(unsafe { bindings::dma_buf_vm_mmap(buffer.0, len) })? as usize;
        let last = start + (len - 1);
        Ok(Self {
            mm,
            range: Interval { start, last },
            is_disowned: AtomicFlag::new(false),
        })
    }

    /// Where the process has it.
    #[inline]
    pub(crate) fn range(&self) -> Interval {
        self.range
    }

    /// Has dropping leave the range alone, since the process may have put something else there.
    pub(crate) fn disown(&self) {
        self.is_disowned.store(true, Relaxed);
    }
}

impl Drop for UserMapping {
    fn drop(&mut self) {
        might_sleep();
        if is_current(&self.mm) && !self.is_disowned.load(Relaxed) {
            // SAFETY: The caller has an address space, and could unmap any range of it itself.
            unsafe { bindings::vm_munmap(self.range.start, self.range.len()) };
        }
    }
}
