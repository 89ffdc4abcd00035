// SPDX-License-Identifier: GPL-2.0

//! Uninterruptible waits that `kernel::sync` lacks, for teardown, which a signal must not cut short.
//!
//! C headers: `include/linux/completion.h`, `include/linux/wait_bit.h`

use super::bindings;
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Full},
    time::{msecs_to_jiffies, Delta, Jiffies},
    types::Opaque,
};

/// `time`, rounded up.
pub(super) fn jiffies(time: Delta) -> Jiffies {
    let millis = (time.as_micros_ceil().max(0) as u64).div_ceil(1000);
    msecs_to_jiffies(millis.min(i32::MAX as u64) as u32)
}

/// A completion that can be signalled many times, and waited for with a time limit.
///
/// # Invariants
///
/// `raw` is initialised.
///
/// # Examples
///
/// ```
/// use crate::abstractions::wait::TimedCompletion;
/// use kernel::time::Delta;
///
/// let done = KBox::pin_init(TimedCompletion::new(), GFP_KERNEL)?;
/// let limit = Delta::from_millis(10);
///
/// // Each signal ends one wait.
/// done.complete();
/// assert!(done.wait(limit));
/// assert!(!done.wait(limit));
/// # Ok::<(), Error>(())
/// ```
#[pin_data]
pub(crate) struct TimedCompletion {
    #[pin]
    raw: Opaque<kernel::bindings::completion>,
}

// SAFETY: A completion belongs to no thread, and does its own locking.
unsafe impl Send for TimedCompletion {}
// SAFETY: As above.
unsafe impl Sync for TimedCompletion {}

impl TimedCompletion {
    /// One that has not been signalled.
    pub(crate) fn new() -> impl PinInit<Self> {
        // INVARIANT: It is initialised here.
        pin_init!(Self {
            // SAFETY: `slot` is valid and pinned.
            raw <- Opaque::ffi_init(|slot| unsafe { kernel::bindings::init_completion(slot) }),
        })
    }

    /// Ends one wait, now or in the future. Allowed in any context.
    pub(crate) fn complete(&self) {
        // SAFETY: By the invariant it is initialised.
        unsafe { kernel::bindings::complete(self.raw.get()) };
    }

    /// Sleeps until it is signalled, for at most `limit`. Returns whether it was.
    pub(crate) fn wait(&self, limit: Delta) -> bool {
        // SAFETY: By the invariant it is initialised.
        unsafe {
            kernel::bindings::wait_for_completion_timeout(self.raw.get(), jiffies(limit)) != 0
        }
    }
}

/// Counts users of something, so that its owner can wait until there is none.
#[repr(transparent)]
pub(super) struct UseCount(Atomic<i32>);

impl UseCount {
    pub(super) const fn new() -> Self {
        Self(Atomic::new(0))
    }

    /// Counts a user. Fully ordered.
    #[inline]
    pub(super) fn enter(&self) {
        self.0.fetch_add(1, Full);
    }

    /// Undoes [`Self::enter`]. It takes a pointer since the waiter may free the count at once.
    ///
    /// # Safety
    ///
    /// `this` must be valid until the count has been lowered.
    #[inline]
    pub(super) unsafe fn leave(this: *const Self) {
        // SAFETY: It is an `atomic_t`, and the wake-up uses only its address.
        unsafe { bindings::atomic_dec_and_wake_up(this.cast_mut().cast()) };
    }

    /// Sleeps until it finds no user, whose accesses are then ordered before the return.
    pub(super) fn wait_until_unused(&self) {
        // SAFETY: It is an `atomic_t`, which the borrow keeps valid.
        unsafe { bindings::wait_until_zero(self.0.as_ptr().cast()) };
    }
}
