// SPDX-License-Identifier: GPL-2.0

//! Following changes to a process's address space.
//!
//! C header: `include/linux/mmu_notifier.h`

use super::{bindings, interval_tree::Interval};
use kernel::{error::to_result, prelude::*, task::might_sleep, types::Opaque};

/// Is told of changes to an address space.
pub(crate) trait Observer: Send + Sync + 'static {
    /// The pages in `range` are about to be unmapped, replaced or protected.
    ///
    /// This can be called from memory reclaim, so it may neither sleep nor allocate.
    fn invalidate(&self, range: Interval);
}

#[pin_data]
#[repr(C)]
struct Subscription<T> {
    #[pin]
    notifier: Opaque<bindings::mmu_interval_notifier>,
    observer: T,
}

/// A subscription to all of one address space. Dropping sleeps.
///
/// # Invariants
///
/// The notifier is inserted for `mm`, and so holds a reference to that structure.
pub(crate) struct AddressSpace<T: Observer> {
    subscription: Pin<KBox<Subscription<T>>>,
    mm: *mut bindings::mm_struct,
}

// SAFETY: The notifier may be used and removed from any thread, and `T` is `Send` and `Sync`.
unsafe impl<T: Observer> Send for AddressSpace<T> {}
// SAFETY: As above.
unsafe impl<T: Observer> Sync for AddressSpace<T> {}

impl<T: Observer> AddressSpace<T> {
    const OPS: &'static bindings::mmu_interval_notifier_ops =
        &bindings::mmu_interval_notifier_ops {
            invalidate: Some(Self::invalidate),
            // SAFETY: The other fields are optional function pointers.
            ..unsafe { core::mem::zeroed() }
        };

    /// Follows the address space of the calling process. `EINTR` if a signal is pending.
    pub(crate) fn follow_current(observer: T) -> Result<Self> {
        let mm = current!().mm().ok_or(EINVAL)?.as_raw().cast();
        let subscription = KBox::pin_init(
            pin_init!(Subscription {
                notifier <- Opaque::zeroed(),
                observer,
            }),
            GFP_KERNEL_ACCOUNT,
        )?;
        let notifier = subscription.notifier.get();
        // SAFETY: `mm` is the caller's own, so it has a user. The notifier is pinned, and is
        // removed before it is freed.
        to_result(unsafe {
            bindings::mmu_interval_notifier_insert(notifier, mm, 0, usize::MAX, Self::OPS)
        })?;
        // INVARIANT: It has just been inserted.
        Ok(Self { subscription, mm })
    }

    /// The observer.
    #[inline]
    pub(crate) fn observer(&self) -> &T {
        &self.subscription.observer
    }

    /// Whether the caller runs in this address space.
    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        // SAFETY: A task may always read its own `mm`. By the invariant, `self.mm` has not been
        // freed and reused.
        self.mm == unsafe { bindings::current_mm() }
    }

    /// Sleeps until the changes that the observer has been told of so far have been made.
    pub(crate) fn wait_for_changes(&self) {
        // SAFETY: By the invariant, the notifier is inserted.
        unsafe { bindings::mmu_interval_read_begin(self.subscription.notifier.get()) };
    }

    /// The notifier's callback.
    ///
    /// # Safety
    ///
    /// Only the MMU notifier core may call this, for a notifier inserted with [`Self::OPS`].
    unsafe extern "C" fn invalidate(
        notifier: *mut bindings::mmu_interval_notifier,
        range: *const bindings::mmu_notifier_range,
        sequence: c_ulong,
    ) -> bool {
        // SAFETY: The notifier is the first field of a `Subscription<T>`, which outlives its
        // callbacks, and `range` is valid during this one.
        let (subscription, range) = unsafe { (&*notifier.cast::<Subscription<T>>(), &*range) };
        // SAFETY: This is the callback. The observer's own lock orders this before whatever learns
        // of the change from it.
        unsafe { bindings::mmu_interval_set_seq(notifier, sequence) };
        if range.start < range.end {
            subscription.observer.invalidate(Interval {
                start: range.start,
                last: range.end - 1,
            });
        }
        true
    }
}

impl<T: Observer> Drop for AddressSpace<T> {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: By the invariant it is inserted. This waits for callbacks in progress.
        unsafe { bindings::mmu_interval_notifier_remove(self.subscription.notifier.get()) };
    }
}
