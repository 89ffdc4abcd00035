// SPDX-License-Identifier: GPL-2.0

//! Shared values with a work item and a timer of their own.
//!
//! Unlike the `kernel` crate's work items, an [`Actor`] can be woken and dropped in any context,
//! its timer can be moved, and a [`Waker`] wakes it without knowing its type.

use super::{
    bindings,
    shared::{workqueue, AnyShared, Header, Shared},
    wait::jiffies,
};
use core::{
    mem::{forget, offset_of},
    ops::Deref,
    ptr::{self, NonNull},
};
use kernel::{
    prelude::*,
    static_lock_class,
    sync::atomic::{Atomic, Relaxed},
    time::Delta,
    types::Opaque,
};

/// What an [`Actor`] does when it is woken.
pub(crate) trait Task: Send + Sync + Sized + 'static {
    /// Runs in process context, at least once after each wake-up and never twice at once.
    fn run(this: &Actor<Self>);
}

/// The work items of an actor.
///
/// # Invariants
///
/// Once the actor is made, `owner` is its header. A pending item owns one reference to it.
#[pin_data]
#[repr(C)]
struct WorkItems {
    #[pin]
    work: Opaque<bindings::work_struct>,
    #[pin]
    timer: Opaque<bindings::delayed_work>,
    owner: Atomic<usize>,
}

// SAFETY: The workqueue code does its own locking.
unsafe impl Send for WorkItems {}
// SAFETY: As above.
unsafe impl Sync for WorkItems {}

impl WorkItems {
    /// Takes over the reference of an item that is no longer pending.
    ///
    /// # Safety
    ///
    /// The caller must be that item's function, or have just cancelled it.
    unsafe fn claim(&self) -> AnyShared {
        // SAFETY: By the invariant, `owner` is a header and the item owned a count of it.
        unsafe {
            AnyShared::from_raw(NonNull::new_unchecked(
                self.owner.load(Relaxed) as *mut Header
            ))
        }
    }

    /// Queues the work. `reference` must be to their actor.
    fn queue(&self, reference: AnyShared) {
        // SAFETY: The item is initialised, and `reference` keeps it and the workqueue alive.
        if unsafe { bindings::queue_work(workqueue(), self.work.get()) } {
            // INVARIANT: The pending item owns it now.
            forget(reference);
        }
    }
}

/// The work function.
///
/// # Safety
///
/// Only the workqueue may call this, on the `work` of an `Actor<T>`.
unsafe extern "C" fn run<T: Task>(work: *mut bindings::work_struct) {
    // SAFETY: `work` is the first field of a `WorkItems`, which its reference keeps alive, and that
    // reference is to a `Scheduled<T>`.
    let actor = Actor::<T>(unsafe { Shared::from_any((*work.cast::<WorkItems>()).claim()) });
    T::run(&actor);
    Shared::release(actor.0);
}

/// The timer's work function.
///
/// # Safety
///
/// Only the workqueue may call this, on the `timer` of a `WorkItems`.
unsafe extern "C" fn expire(work: *mut bindings::work_struct) {
    let offset = offset_of!(WorkItems, timer) + offset_of!(bindings::delayed_work, work);
    // SAFETY: `work` lies at that offset in a `WorkItems`, which its reference keeps alive.
    let items = unsafe { &*work.byte_sub(offset).cast::<WorkItems>() };
    // SAFETY: This is the item's function.
    let reference = unsafe { items.claim() };
    items.queue(reference.clone());
}

#[pin_data]
struct Scheduled<T> {
    #[pin]
    items: WorkItems,
    #[pin]
    task: T,
}

/// A shared `T` that can be woken. It lives on until a pending wake-up has run.
///
/// Dropping never sleeps.
///
/// # Examples
///
/// ```
/// use crate::abstractions::{
///     actor::{Actor, Task},
///     wait::TimedCompletion,
/// };
/// use kernel::time::Delta;
///
/// #[pin_data]
/// struct Alarm {
///     #[pin]
///     rung: TimedCompletion,
/// }
///
/// impl Task for Alarm {
///     fn run(this: &Actor<Self>) {
///         this.rung.complete();
///     }
/// }
///
/// let alarm = Actor::new(pin_init!(Alarm { rung <- TimedCompletion::new() }))?;
/// alarm.wake_after(Delta::from_millis(10));
/// assert!(alarm.rung.wait(Delta::from_secs(30)));
/// # Ok::<(), Error>(())
/// ```
pub(crate) struct Actor<T>(Shared<Scheduled<T>>);

impl<T: Task> Actor<T> {
    /// Makes an actor that is not yet woken.
    pub(crate) fn new<E>(task: impl PinInit<T, E>) -> Result<Self>
    where
        Error: From<E>,
    {
        let items = pin_init!(WorkItems {
            // SAFETY: `slot` is valid and pinned, the key is static, and the item is in an
            // `Actor<T>`, as `run::<T>` requires.
            work <- Opaque::ffi_init(|slot| unsafe {
                bindings::init_work(slot, Some(run::<T>), static_lock_class!().as_ptr().cast())
            }),
            // SAFETY: `slot` is valid and pinned, and is the `timer` of a `WorkItems`.
            timer <- Opaque::ffi_init(|slot| unsafe {
                bindings::init_delayed_work(slot, Some(expire))
            }),
            owner: Atomic::new(0),
        });
        let shared = Shared::pin_init::<Error>(try_pin_init!(Scheduled {
            items <- items,
            task <- task,
        }))?;
        // INVARIANT: Nothing could queue an item before this.
        let header = Shared::as_any(&shared).as_raw();
        shared.items.owner.store(header.as_ptr() as usize, Relaxed);
        Ok(Self(shared))
    }
}

impl<T> Actor<T> {
    /// Has [`Task::run`] called soon. Allowed in any context.
    pub(crate) fn wake(&self) {
        self.0.items.queue(Shared::as_any(&self.0).clone());
    }

    /// Sets the timer to wake the actor after `delay`, in place of any earlier setting.
    pub(crate) fn wake_after(&self, delay: Delta) {
        let jiffies = jiffies(delay);
        let reference = Shared::as_any(&self.0).clone();
        // SAFETY: The item is initialised, and `self` keeps it and the workqueue alive.
        if !unsafe { bindings::mod_delayed_work(workqueue(), self.0.items.timer.get(), jiffies) } {
            // INVARIANT: It was not pending, so it had no reference yet.
            forget(reference);
        }
    }

    /// Stops the timer, unless it has already fired.
    pub(crate) fn cancel_timer(&self) {
        // SAFETY: The item is initialised, and `self` keeps it alive.
        if unsafe { bindings::cancel_delayed_work(self.0.items.timer.get()) } {
            // SAFETY: It has just been cancelled.
            drop(unsafe { self.0.items.claim() });
        }
    }

    /// Whether both are the same actor.
    #[inline]
    pub(crate) fn ptr_eq(this: &Self, other: &Self) -> bool {
        Shared::ptr_eq(&this.0, &other.0)
    }

    /// A reference that can do nothing but wake this actor.
    pub(crate) fn waker(&self) -> Waker {
        // INVARIANT: The items are in the value that `reference` refers to.
        Waker {
            items: ptr::from_ref(&self.0.items),
            reference: Shared::as_any(&self.0).clone(),
        }
    }
}

impl<T> Clone for Actor<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Actor<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.task
    }
}

/// Wakes an [`Actor`], and keeps it alive. Dropping never sleeps.
///
/// # Invariants
///
/// `items` belong to the actor that `reference` refers to.
#[derive(Clone)]
pub(crate) struct Waker {
    items: *const WorkItems,
    reference: AnyShared,
}

// SAFETY: It stands for a reference to a `WorkItems`, which is `Sync`.
unsafe impl Send for Waker {}
// SAFETY: As above.
unsafe impl Sync for Waker {}

impl Waker {
    /// See [`Actor::wake`].
    pub(crate) fn wake(&self) {
        // SAFETY: By the invariant, `reference` keeps the items alive.
        unsafe { &*self.items }.queue(self.reference.clone());
    }
}

#[cfg(CONFIG_INFINIBAND_RV_KUNIT_TEST)]
mod tests;
