// SPDX-License-Identifier: GPL-2.0

//! Kernel memory that a process maps, and may write at any time.

use super::{bindings, shared::Shared};
use core::ptr::NonNull;
use kernel::{
    error::to_result,
    mm::virt::VmaNew,
    page::PAGE_SIZE,
    prelude::*,
    sync::atomic::{Atomic, AtomicType},
};

/// Frees a `vmalloc` allocation, which it owns. Dropping sleeps.
struct Allocation(NonNull<u8>);

// SAFETY: Any thread may free it.
unsafe impl Send for Allocation {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: It is our allocation. `vfree` checks that it may sleep.
        unsafe { kernel::bindings::kvfree(self.0.as_ptr().cast()) };
    }
}

/// Zeroed pages, charged to their creator. Dropping never sleeps.
///
/// A process can change them at will, so they are never borrowed as plain data.
///
/// # Invariants
///
/// `base` is a `vmalloc` allocation of `len` bytes, a whole number of pages, which `_owner` frees.
pub(crate) struct UserBuffer {
    base: NonNull<u8>,
    len: usize,
    _owner: Shared<Allocation>,
}

// SAFETY: The memory belongs to no thread. Writes that are not atomic need `&mut self`.
unsafe impl Send for UserBuffer {}

impl UserBuffer {
    /// Allocates at least `len` bytes.
    pub(crate) fn new(len: usize) -> Result<Self> {
        let len = len.checked_next_multiple_of(PAGE_SIZE).ok_or(ENOMEM)?;
        if len == 0 {
            return Err(EINVAL);
        }
        // SAFETY: There are no preconditions.
        let base = NonNull::new(unsafe { bindings::vzalloc_accounted(len) }).ok_or(ENOMEM)?;
        // INVARIANT: It has just been allocated.
        Ok(Self {
            base: base.cast(),
            len,
            _owner: Shared::new(Allocation(base.cast()))?,
        })
    }

    /// Maps the buffer at the start of `vma`. `EINVAL` unless it fits, at file offset 0.
    pub(crate) fn map(&self, vma: &VmaNew) -> Result {
        // SAFETY: A `VmaNew` is a valid area that nothing else is changing.
        let offset = unsafe { (*vma.as_ptr()).vm_pgoff };
        if offset != 0 || vma.end() - vma.start() < self.len {
            return Err(EINVAL);
        }
        vma.set_dontexpand();
        vma.set_dontdump();
        let vma = vma.set_mixedmap();
        (0..self.len).step_by(PAGE_SIZE).try_for_each(|at| {
            // SAFETY: By the invariant `at` is in a `vmalloc` allocation. The area takes its own
            // reference to the page, so it may outlive the buffer.
            to_result(unsafe {
                let page = kernel::bindings::vmalloc_to_page(self.base.as_ptr().add(at).cast());
                kernel::bindings::vm_insert_page(vma.as_ptr(), vma.start() + at, page)
            })
        })
    }

    /// The integer at `OFFSET`, which must be aligned and in the first page.
    #[inline]
    fn integer<T: AtomicType + Sync, const OFFSET: usize>(&self) -> &Atomic<T> {
        const { assert!(OFFSET % size_of::<T>() == 0 && OFFSET < PAGE_SIZE) };
        // SAFETY: By the invariant the first page exists, and the offset is aligned. The callers
        // pick only types for which any bits are valid, and `write` cannot run during the borrow.
        unsafe { Atomic::from_ptr(self.base.as_ptr().add(OFFSET).cast()) }
    }

    /// The `u32` at `OFFSET`, which must be aligned and in the first page.
    #[inline]
    pub(crate) fn u32_at<const OFFSET: usize>(&self) -> &Atomic<u32> {
        self.integer::<u32, OFFSET>()
    }

    /// The `u64` at `OFFSET`, which must be aligned and in the first page.
    #[inline]
    pub(crate) fn u64_at<const OFFSET: usize>(&self) -> &Atomic<u64> {
        self.integer::<u64, OFFSET>()
    }

    /// Stores `value` at any alignment. Does nothing if it would not be inside the buffer.
    #[inline]
    pub(crate) fn write<T: IntoBytes>(&mut self, offset: usize, value: T) {
        #[repr(C, packed)]
        struct Unaligned<T>(T);

        if offset <= self.len && size_of::<T>() <= self.len - offset {
            // SAFETY: The range is inside the buffer and needs no alignment. `T` has no padding
            // to give kernel memory away. The process may race, but Rust never reads the result
            // as anything but an integer.
            unsafe {
                let target = self.base.as_ptr().add(offset).cast::<Unaligned<T>>();
                target.write(Unaligned(value));
            }
        }
    }
}
