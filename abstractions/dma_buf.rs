// SPDX-License-Identifier: GPL-2.0

//! Importing memory that another driver, such as a GPU's, exports as a dma-buf.
//!
//! A [`DmaBuf`] is a reference to the buffer. An [`Attachment`] has it pinned and mapped for a
//! device until the exporter revokes that, and a [`UserMapping`] has it mapped into a process.
//!
//! C header: `include/linux/dma-buf.h`

mod attachment;
mod user_mapping;

pub(crate) use attachment::{Attachment, Importer, Refusal, Segment, Stop};
pub(crate) use user_mapping::UserMapping;

use super::bindings;
use kernel::{error::from_err_ptr, prelude::*};

/// A reference to a dma-buf. Dropping never sleeps.
///
/// # Invariants
///
/// The pointer owns a reference.
pub(crate) struct DmaBuf(*mut bindings::dma_buf);

// SAFETY: It stands for a reference to a file, which any thread may use and put.
unsafe impl Send for DmaBuf {}
// SAFETY: As above.
unsafe impl Sync for DmaBuf {}

impl DmaBuf {
    /// The buffer behind a descriptor of the caller. `EBADF` or `EINVAL` if there is none.
    pub(crate) fn get(fd: u32) -> Result<Self> {
        // SAFETY: Any number is allowed.
        // INVARIANT: It returns a reference.
        from_err_ptr(unsafe { bindings::dma_buf_get(fd as c_int) }).map(Self)
    }

    /// Its size in bytes, which never changes.
    pub(crate) fn size(&self) -> usize {
        // SAFETY: By the invariant it is valid.
        unsafe { bindings::dma_buf_size(self.0) }
    }

    /// Whether it was opened for reading and, if `is_writable`, for writing too.
    pub(crate) fn allows(&self, is_writable: bool) -> bool {
        // SAFETY: By the invariant it is valid.
        unsafe { bindings::dma_buf_allows(self.0, is_writable) }
    }

    /// Whether both are the same buffer.
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Drop for DmaBuf {
    fn drop(&mut self) {
        // SAFETY: By the invariant the reference is ours.
        unsafe { bindings::dma_buf_put(self.0) };
    }
}
