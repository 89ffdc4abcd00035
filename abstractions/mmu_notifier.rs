// SPDX-License-Identifier: GPL-2.0

//! Following which pages a process has mapped.
//!
//! An interval notifier is not told when a change ends. It can only wait until no change at all is
//! under way in the address space, which a busy process can put off for ever. So this uses a plain
//! notifier, which all observers of one address space share, and nothing here waits for a change.
//!
//! C header: `include/linux/mmu_notifier.h`

use super::{bindings, interval_tree::Interval, process, shared::Shared};
use core::ptr::NonNull;
use kernel::{
    error::from_err_ptr,
    mm::Mm,
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed},
        new_spinlock, SpinLock,
    },
    types::Opaque,
};

/// What a change does to its range. One that only alters protection is not reported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    /// The mapping goes.
    Unmap,
    /// Any of its pages may be dropped or replaced. Often none is: the kernel says the same before
    /// it splits a huge page or an area, or finds that a page is pinned and cannot be moved.
    Clear,
}

impl Change {
    fn decode(range: &bindings::mmu_notifier_range) -> Option<(Self, Interval)> {
        let change = match range.event {
            // A write fault that copies a page after one of these is a change of its own.
            bindings::MMU_NOTIFY_PROTECTION_VMA
            | bindings::MMU_NOTIFY_PROTECTION_PAGE
            | bindings::MMU_NOTIFY_SOFT_DIRTY => return None,
            bindings::MMU_NOTIFY_UNMAP => Self::Unmap,
            _ => Self::Clear,
        };
        let (start, last) = (range.start, range.end.checked_sub(1)?);
        (start <= last).then_some((change, Interval { start, last }))
    }
}

/// Is told of changes to an address space, under a spinlock and also from memory reclaim.
pub(crate) trait Observer: Send + Sync + Unpin + 'static {
    /// `range` is about to change.
    fn change_begins(&self, change: Change, range: Interval);

    /// A change of `range` is over. It may have begun before the observer subscribed.
    fn change_ended(&self, range: Interval);
}

/// A moment at which no change was under way in an address space.
#[derive(Clone, Copy)]
pub(crate) struct Epoch(u64);

/// What the subscriptions to one address space share.
#[pin_data]
struct Subscribers<T> {
    #[pin]
    observers: SpinLock<RBTree<u64, T>>,
    last_key: Atomic<u64>,
    /// Counts a change before any observer hears that it begins.
    begun: Atomic<u64>,
    /// Counts a change before any observer hears that it has ended.
    ended: Atomic<u64>,
}

/// The core counts the users of this, and frees it once its last callback has returned.
#[repr(C)]
struct Notifier<T> {
    raw: Opaque<bindings::mmu_notifier>,
    /// As a [`Shared`] value, it also keeps the module loaded until then.
    subscribers: Shared<Subscribers<T>>,
}

impl<T: Observer> Notifier<T> {
    const OPS: &'static bindings::mmu_notifier_ops = &bindings::mmu_notifier_ops {
        release: Some(Self::release),
        invalidate_range_start: Some(Self::range_start),
        invalidate_range_end: Some(Self::range_end),
        alloc_notifier: Some(Self::alloc),
        free_notifier: Some(Self::free),
        // SAFETY: The other fields are optional function pointers.
        ..unsafe { core::mem::zeroed() }
    };

    fn new() -> Result<KBox<Self>> {
        let subscribers = Shared::pin_init(pin_init!(Subscribers {
            observers <- new_spinlock!(RBTree::new()),
            last_key: Atomic::new(0),
            begun: Atomic::new(0),
            ended: Atomic::new(0),
        }))?;
        let raw = Opaque::zeroed();
        Ok(KBox::new(Self { raw, subscribers }, GFP_KERNEL_ACCOUNT)?)
    }

    extern "C" fn alloc(_mm: *mut bindings::mm_struct) -> *mut bindings::mmu_notifier {
        Self::new().map_or_else(Error::to_ptr, |notifier| KBox::into_raw(notifier).cast())
    }

    /// # Safety
    ///
    /// `raw` must come from [`Self::alloc`], and have no user left.
    unsafe extern "C" fn free(raw: *mut bindings::mmu_notifier) {
        // SAFETY: Guaranteed by the caller. Dropping it does not sleep.
        drop(unsafe { KBox::from_raw(raw.cast::<Self>()) });
    }

    /// # Safety
    ///
    /// `raw` must come from [`Self::alloc`], and not be freed during `'a`.
    unsafe fn subscribers<'a>(raw: *mut bindings::mmu_notifier) -> &'a Subscribers<T> {
        // SAFETY: Guaranteed by the caller. `raw` is the first field.
        unsafe { &(*raw.cast::<Self>()).subscribers }
    }

    /// # Safety
    ///
    /// Only the core may call this, as a member of [`Self::OPS`].
    unsafe extern "C" fn range_start(
        raw: *mut bindings::mmu_notifier,
        range: *const bindings::mmu_notifier_range,
    ) -> c_int {
        // SAFETY: Both are valid during a callback.
        let (subscribers, range) = unsafe { (Self::subscribers(raw), &*range) };
        if let Some((change, range)) = Change::decode(range) {
            subscribers.begin(change, range);
        }
        0
    }

    /// # Safety
    ///
    /// Only the core may call this, as a member of [`Self::OPS`].
    unsafe extern "C" fn range_end(
        raw: *mut bindings::mmu_notifier,
        range: *const bindings::mmu_notifier_range,
    ) {
        // SAFETY: Both are valid during a callback.
        let (subscribers, range) = unsafe { (Self::subscribers(raw), &*range) };
        if let Some((_, range)) = Change::decode(range) {
            subscribers.end(range);
        }
    }

    /// The process has exited. That is a change which never ends.
    ///
    /// # Safety
    ///
    /// Only the core may call this, as a member of [`Self::OPS`].
    unsafe extern "C" fn release(raw: *mut bindings::mmu_notifier, _mm: *mut bindings::mm_struct) {
        // SAFETY: It is valid during a callback.
        unsafe { Self::subscribers(raw) }.begin(Change::Unmap, Interval::ALL);
    }
}

impl<T: Observer> Subscribers<T> {
    fn begin(&self, change: Change, range: Interval) {
        self.begun.fetch_add(1, Full);
        for observer in self.observers.lock().values() {
            observer.change_begins(change, range);
        }
    }

    fn end(&self, range: Interval) {
        self.ended.fetch_add(1, Full);
        for observer in self.observers.lock().values() {
            observer.change_ended(range);
        }
    }
}

/// An address space whose changes are counted. Dropping never sleeps.
///
/// # Invariants
///
/// `notifier` is a `Notifier<T>` that is registered for `mm`, and this value is one of its users.
/// So it holds a reference to that structure.
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::{
///     interval_tree::Interval,
///     mmu_notifier::{AddressSpace, Change, Observer},
/// };
///
/// struct UnmapLog;
///
/// impl Observer for UnmapLog {
///     fn change_begins(&self, change: Change, range: Interval) {
///         if change == Change::Unmap {
///             pr_info!("{} bytes are being unmapped\n", range.len());
///         }
///     }
///
///     fn change_ended(&self, _range: Interval) {}
/// }
///
/// // The calling process is followed for as long as both of these exist.
/// let space = AddressSpace::current()?;
/// let _subscription = space.subscribe(UnmapLog)?;
/// # Ok::<(), Error>(())
/// ```
pub(crate) struct AddressSpace<T: Observer> {
    notifier: NonNull<Notifier<T>>,
    mm: *mut bindings::mm_struct,
}

// SAFETY: The notifier may be used and put on any thread, and `T` is `Send` and `Sync`.
unsafe impl<T: Observer> Send for AddressSpace<T> {}
// SAFETY: As above.
unsafe impl<T: Observer> Sync for AddressSpace<T> {}

impl<T: Observer> AddressSpace<T> {
    /// That of the calling process.
    ///
    /// `EINTR` if the caller is being killed, stopped or frozen, or has other work of the kernel's
    /// to do first.
    pub(crate) fn current() -> Result<Self> {
        let mm = current!().mm().ok_or(EINVAL)?.as_raw().cast();
        // Registering takes a lock for each area, and starts again after any signal. It might never
        // get through between two ticks of a profiler.
        let raw = process::with_signals_blocked(|| {
            // SAFETY: `mm` is the caller's own, so it has a user.
            from_err_ptr(unsafe { bindings::mmu_notifier_get(Notifier::<T>::OPS, mm) })
        })?;
        // INVARIANT: The core has found or made a notifier with these operations.
        Ok(Self {
            notifier: NonNull::new(raw.cast()).ok_or(EINVAL)?,
            mm,
        })
    }

    #[inline]
    fn subscribers(&self) -> &Subscribers<T> {
        // SAFETY: By the invariant it lives as long as `self`.
        unsafe { Notifier::subscribers(self.notifier.as_ptr().cast()) }
    }

    /// Whether the caller runs in this address space.
    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        // SAFETY: A task may always read its own `mm`. By the invariant, `self.mm` has not been
        // freed and reused.
        self.mm == unsafe { bindings::current_mm() }
    }

    /// The kernel's structure.
    pub(crate) fn mm(&self) -> &Mm {
        // SAFETY: By the invariant there is a reference for as long as `self` lives.
        unsafe { Mm::from_raw(self.mm.cast()) }
    }

    /// The present moment, unless a change is under way.
    #[inline]
    pub(crate) fn epoch(&self) -> Option<Epoch> {
        // Registering excludes all changes, so the notifier sees both ends of each.
        let ended = self.subscribers().ended.load(Acquire);
        (self.subscribers().begun.load(Acquire) == ended).then_some(Epoch(ended))
    }

    /// Whether there is an `epoch`, and no change has begun since.
    ///
    /// If that is so under a lock which an observer takes, the pages that were seen after `epoch`
    /// stay mapped until that observer is told otherwise.
    #[inline]
    pub(crate) fn is_unchanged_since(&self, epoch: Option<Epoch>) -> bool {
        epoch.is_some_and(|epoch| self.subscribers().begun.load(Acquire) == epoch.0)
    }

    /// Tells `observer` of every change that begins or ends from now on.
    pub(crate) fn subscribe(&self, observer: T) -> Result<Subscription<T>> {
        // SAFETY: By the invariant the notifier is alive.
        let subscribers = unsafe { self.notifier.as_ref() }.subscribers.clone();
        let key = subscribers.last_key.fetch_add(1, Relaxed);
        let node = RBTreeNodeReservation::new(GFP_KERNEL_ACCOUNT)?.into_node(key, observer);
        subscribers.observers.lock().insert(node);
        Ok(Subscription { subscribers, key })
    }
}

impl<T: Observer> Drop for AddressSpace<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant this is a user, and it makes no further use.
        unsafe { bindings::mmu_notifier_put(self.notifier.as_ptr().cast()) };
    }
}

/// Keeps an observer informed while its [`AddressSpace`] exists. Dropping it drops the observer.
pub(crate) struct Subscription<T: Observer> {
    subscribers: Shared<Subscribers<T>>,
    key: u64,
}

impl<T: Observer> Drop for Subscription<T> {
    fn drop(&mut self) {
        let _dropped_after_unlocking = self.subscribers.observers.lock().remove_node(&self.key);
    }
}
