// SPDX-License-Identifier: GPL-2.0

//! A reference-counted pointer that may be dropped in any context.
//!
//! Dropping the last `Arc` runs the value's destructor on the spot, which is wrong in a softirq if
//! that destructor sleeps. The last [`Shared`] hands its value to a workqueue instead.

use super::{bindings, wait::UseCount};
use core::{marker::PhantomData, mem::ManuallyDrop, ops::Deref, ptr::NonNull};
use kernel::{
    prelude::*,
    static_lock_class,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed, Release},
        Refcount,
    },
    task::might_sleep,
    types::Opaque,
};

/// The values that exist.
static LIVE: UseCount = UseCount::new();

/// Whether new ones may be made: 1 while there is a [`Runtime`].
static RUNNING: Atomic<u32> = Atomic::new(0);

/// The address of the runtime's workqueue, or 0.
static WORKQUEUE: Atomic<usize> = Atomic::new(0);

/// The workqueue, which is valid for as long as any [`Shared`] value exists.
pub(super) fn workqueue() -> *mut bindings::workqueue_struct {
    WORKQUEUE.load(Relaxed) as *mut _
}

/// Owns the workqueue. [`Shared`] values can be made only while one exists.
///
/// Dropping it sleeps until they are all gone, so that no code runs after the module is unloaded.
pub(crate) struct Runtime(());

impl Runtime {
    /// Starts the module's one runtime.
    pub(crate) fn start(name: &CStr) -> Result<Self> {
        // SAFETY: `name` is a C string, and is copied.
        let queue = unsafe { bindings::alloc_unbound_workqueue(name.as_char_ptr()) };
        if queue.is_null() {
            return Err(ENOMEM);
        }
        if WORKQUEUE.cmpxchg(0, queue as usize, Full).is_err() {
            // SAFETY: The queue was made above and never published.
            unsafe { bindings::destroy_workqueue(queue) };
            return Err(EBUSY);
        }
        RUNNING.store(1, Release);
        Ok(Self(()))
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // Either a new value sees this, or the wait sees that value.
        RUNNING.xchg(0, Full);
        LIVE.wait_until_unused();
        // SAFETY: No value is left to queue work, and no new one can be made. This waits for work
        // functions that have yet to return.
        unsafe { bindings::destroy_workqueue(workqueue()) };
        WORKQUEUE.store(0, Release);
        // SAFETY: This may sleep. It waits for callbacks that were preempted on their way in or
        // out, where they own nothing.
        unsafe { bindings::synchronize_rcu_tasks() };
    }
}

/// One count of [`LIVE`].
struct LiveValue(());

impl LiveValue {
    fn take() -> Result<Self> {
        LIVE.enter();
        let live = Self(());
        (RUNNING.load(Acquire) != 0).then_some(live).ok_or(ENODEV)
    }
}

impl Drop for LiveValue {
    fn drop(&mut self) {
        // SAFETY: It is static.
        unsafe { UseCount::leave(&LIVE) };
    }
}

/// The part of an allocation that does not depend on the value's type.
#[repr(C)]
pub(super) struct Header {
    /// Initialised when the last reference goes.
    work: Opaque<bindings::work_struct>,
    reclaim: unsafe extern "C" fn(*mut bindings::work_struct),
    references: Refcount,
}

#[pin_data]
#[repr(C)]
struct Inner<T> {
    header: Header,
    #[pin]
    value: T,
    /// Dropped after `value`.
    live: LiveValue,
}

/// Frees the [`Inner<T>`] that starts with `work`.
///
/// # Safety
///
/// It must come from [`Shared::pin_init`], and have no references left.
unsafe extern "C" fn reclaim<T>(work: *mut bindings::work_struct) {
    // SAFETY: Both structures are `repr(C)`, so this is the pointer that `KBox::into_raw` gave.
    drop(unsafe { KBox::from_raw(work.cast::<Inner<T>>()) });
}

/// A reference that keeps a [`Shared`] value alive, whatever its type. Dropping never sleeps.
///
/// # Invariants
///
/// It owns one count of the header of an [`Inner<T>`] whose `T` is `Send`, `Sync` and `'static`.
pub(super) struct AnyShared(NonNull<Header>);

// SAFETY: By the invariant, the value may be used and dropped on any thread.
unsafe impl Send for AnyShared {}
// SAFETY: As above.
unsafe impl Sync for AnyShared {}

impl AnyShared {
    fn header(&self) -> &Header {
        // SAFETY: By the invariant, the allocation is alive.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn as_raw(&self) -> NonNull<Header> {
        self.0
    }

    /// Takes over a reference that was given up with `mem::forget`.
    ///
    /// # Safety
    ///
    /// `header` must come from [`AnyShared::as_raw`], and the caller must own one count of it.
    pub(super) unsafe fn from_raw(header: NonNull<Header>) -> Self {
        // INVARIANT: Guaranteed by the caller.
        Self(header)
    }
}

impl Clone for AnyShared {
    #[inline]
    fn clone(&self) -> Self {
        self.header().references.inc();
        // INVARIANT: The new count is ours.
        Self(self.0)
    }
}

impl Drop for AnyShared {
    #[inline]
    fn drop(&mut self) {
        if self.header().references.dec_and_test() {
            // SAFETY: That was the last reference.
            unsafe { reclaim_later(self.0) };
        }
    }
}

/// Has the workqueue drop the value.
///
/// # Safety
///
/// The caller must just have taken the count of `header` to zero.
#[cold]
unsafe fn reclaim_later(header: NonNull<Header>) {
    let work = header.as_ptr().cast::<bindings::work_struct>();
    // SAFETY: The allocation is ours alone and starts with the work item. Its `live` keeps the
    // workqueue alive, and a work function may free its own item.
    unsafe {
        let reclaim = (*header.as_ptr()).reclaim;
        bindings::init_work(work, Some(reclaim), static_lock_class!().as_ptr().cast());
        bindings::queue_work(workqueue(), work);
    }
}

/// A shared, pinned `T` whose destructor always runs where it may sleep.
///
/// # Invariants
///
/// `reference` refers to an [`Inner<T>`].
///
/// # Examples
///
/// ```
/// use crate::abstractions::shared::Shared;
///
/// let first = Shared::new(42)?;
/// let second = first.clone();
/// assert_eq!(*second, 42);
///
/// // Allowed in any context. Were it the last reference, a work item would drop the value.
/// drop(first);
/// // Allowed only where the caller may sleep.
/// assert_eq!(Shared::into_inner(second), Some(42));
/// # Ok::<(), Error>(())
/// ```
pub(crate) struct Shared<T> {
    reference: AnyShared,
    _value: PhantomData<fn(T) -> T>,
}

// As with `Arc`, moving the pointer does not move the value.
impl<T> Unpin for Shared<T> {}

impl<T: Send + Sync + 'static> Shared<T> {
    /// Allocates a value, charged to the caller's memory cgroup.
    pub(crate) fn new(value: T) -> Result<Self> {
        Self::pin_init::<core::convert::Infallible>(value)
    }

    /// Like [`Shared::new`], for a value that is initialised in place.
    pub(crate) fn pin_init<E>(value: impl PinInit<T, E>) -> Result<Self>
    where
        Error: From<E>,
    {
        let live = LiveValue::take()?;
        let inner: Pin<KBox<Inner<T>>> = KBox::try_pin_init(
            try_pin_init!(Inner {
                header: Header {
                    work: Opaque::uninit(),
                    reclaim: reclaim::<T>,
                    references: Refcount::new(1),
                },
                value <- value,
                live,
            }),
            GFP_KERNEL_ACCOUNT,
        )?;
        // SAFETY: The value is moved out only by `into_inner`, which needs `T: Unpin`.
        let inner = KBox::leak(unsafe { Pin::into_inner_unchecked(inner) });
        // INVARIANT: The count starts at one, and `T` has the bounds that `AnyShared` asks for.
        Ok(Self {
            reference: AnyShared(NonNull::from(inner).cast()),
            _value: PhantomData,
        })
    }
}

impl<T> Shared<T> {
    /// Gives up this reference, and returns the allocation if it was the last.
    fn into_last(this: Self) -> Option<KBox<Inner<T>>> {
        might_sleep();
        let this = ManuallyDrop::new(this);
        let last = this.reference.header().references.dec_and_test();
        // SAFETY: By the invariant this is the box from `pin_init`, and nothing else refers to it.
        last.then(|| unsafe { KBox::from_raw(this.reference.0.as_ptr().cast()) })
    }

    /// Drops the reference and, if it is the last, the value with it. May sleep.
    ///
    /// Returns whether it was the last.
    pub(crate) fn release(this: Self) -> bool {
        Self::into_last(this).is_some()
    }

    /// Gives up the reference, and returns the value if it was the last. May sleep.
    pub(crate) fn into_inner(this: Self) -> Option<T>
    where
        T: Unpin,
    {
        Self::into_last(this).map(|inner| KBox::into_inner(inner).value)
    }

    /// How many references there are. Only the caller's own locks can keep that from changing.
    #[inline]
    pub(crate) fn count(this: &Self) -> u32 {
        let count = this.reference.header().references.as_atomic().as_ptr();
        // SAFETY: It is valid and aligned. This is `READ_ONCE`, without the call to a C helper that
        // `Atomic::load` makes.
        unsafe { count.read_volatile() as u32 }
    }

    /// Whether both refer to the same value.
    #[inline]
    pub(crate) fn ptr_eq(this: &Self, other: &Self) -> bool {
        this.reference.0 == other.reference.0
    }

    pub(super) fn as_any(this: &Self) -> &AnyShared {
        &this.reference
    }

    /// Gives a reference its type back.
    ///
    /// # Safety
    ///
    /// `reference` must stem from a `Shared<T>`.
    pub(super) unsafe fn from_any(reference: AnyShared) -> Self {
        // INVARIANT: Guaranteed by the caller.
        Self {
            reference,
            _value: PhantomData,
        }
    }
}

impl<T> Clone for Shared<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self {
            reference: self.reference.clone(),
            _value: PhantomData,
        }
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: By the invariants this is a live `Inner<T>`, which is only ever shared.
        unsafe { &self.reference.0.cast::<Inner<T>>().as_ref().value }
    }
}

#[cfg(CONFIG_INFINIBAND_RV_KUNIT_TEST)]
mod tests;
