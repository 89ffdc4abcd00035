// SPDX-License-Identifier: GPL-2.0

//! A spinlock for data that process context shares with softirqs.

use super::bindings;
use kernel::{
    prelude::*,
    sync::lock::{spinlock::SpinLockBackend, Backend, Guard, Lock},
};

/// A spinlock that keeps softirqs off while it is held. Not for hard interrupts.
///
/// # Examples
///
/// ```
/// use crate::abstractions::lock::{new_spinlock_bh, SpinLockBh};
///
/// #[pin_data]
/// struct Statistics {
///     #[pin]
///     bytes: SpinLockBh<u64>,
/// }
///
/// let statistics = pin_init!(Statistics { bytes <- new_spinlock_bh!(0) });
/// let statistics = KBox::pin_init(statistics, GFP_KERNEL)?;
///
/// // The same call serves in a softirq and outside one.
/// *statistics.bytes.lock() += 4096;
/// assert_eq!(*statistics.bytes.lock(), 4096);
/// # Ok::<(), Error>(())
/// ```
pub(crate) type SpinLockBh<T> = Lock<T, SpinLockBhBackend>;

/// Holds a [`SpinLockBh`].
pub(crate) type SpinLockBhGuard<'a, T> = Guard<'a, T, SpinLockBhBackend>;

/// Creates a [`SpinLockBh`] initialiser with a lock class of its own.
macro_rules! new_spinlock_bh {
    ($inner:expr) => {
        $crate::abstractions::lock::SpinLockBh::new(
            $inner,
            ::kernel::optional_name!(),
            ::kernel::static_lock_class!(),
        )
    };
}
pub(crate) use new_spinlock_bh;

/// The `spin_lock_bh` backend.
pub(crate) struct SpinLockBhBackend;

// SAFETY: A `spinlock_t` gives mutual exclusion, and `relock` is the default, which locks it.
unsafe impl Backend for SpinLockBhBackend {
    type State = kernel::bindings::spinlock_t;
    type GuardState = ();

    unsafe fn init(
        ptr: *mut Self::State,
        name: *const c_char,
        key: *mut kernel::bindings::lock_class_key,
    ) {
        // SAFETY: Both backends have the same state and the same requirements.
        unsafe { SpinLockBackend::init(ptr, name, key) }
    }

    #[inline]
    unsafe fn lock(ptr: *mut Self::State) {
        // SAFETY: The caller guarantees that the lock is initialised.
        unsafe { bindings::spin_lock_bh(ptr.cast()) }
    }

    #[inline]
    unsafe fn try_lock(ptr: *mut Self::State) -> Option<()> {
        // SAFETY: The caller guarantees that the lock is initialised.
        (unsafe { bindings::spin_trylock_bh(ptr.cast()) } != 0).then_some(())
    }

    #[inline]
    unsafe fn unlock(ptr: *mut Self::State, (): &()) {
        // SAFETY: The caller guarantees that it holds the lock.
        unsafe { bindings::spin_unlock_bh(ptr.cast()) }
    }

    #[inline]
    unsafe fn assert_is_held(ptr: *mut Self::State) {
        // Each new guard asks, and without lockdep the helper is an empty function.
        if cfg!(CONFIG_LOCKDEP) {
            // SAFETY: Both backends have the same state and the same requirements.
            unsafe { SpinLockBackend::assert_is_held(ptr) }
        }
    }
}
