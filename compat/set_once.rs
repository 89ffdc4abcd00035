// SPDX-License-Identifier: GPL-2.0

//! A value that is set at most once, and read without a lock.

use crate::sync::atomic::{Acquire, AtomicFlag, Relaxed, Release};
use core::cell::UnsafeCell;

/// # Invariants
///
/// Only whoever set `is_claimed` writes `value`, and only before it sets `is_ready`.
pub struct SetOnce<T> {
    is_claimed: AtomicFlag,
    is_ready: AtomicFlag,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: A shared reference lets one thread move a `T` in, and all threads share it.
unsafe impl<T: Send + Sync> Sync for SetOnce<T> {}

impl<T> SetOnce<T> {
    #[expect(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self {
            is_claimed: AtomicFlag::new(false),
            is_ready: AtomicFlag::new(false),
            value: UnsafeCell::new(None),
        }
    }

    #[inline]
    pub fn as_ref(&self) -> Option<&T> {
        if !self.is_ready.load(Acquire) {
            return None;
        }
        // SAFETY: By the invariant it is not written again.
        unsafe { &*self.value.get() }.as_ref()
    }

    /// Returns whether this call was the first.
    pub fn populate(&self, value: T) -> bool {
        let is_first = !self.is_claimed.xchg(true, Relaxed);
        if is_first {
            // SAFETY: By the invariant nobody else writes it, and nobody reads it yet.
            unsafe { *self.value.get() = Some(value) };
            self.is_ready.store(true, Release);
        }
        is_first
    }
}
