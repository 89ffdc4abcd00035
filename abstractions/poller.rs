// SPDX-License-Identifier: GPL-2.0

//! Polling a device's queue in a softirq, whatever context its driver reports work from.
//!
//! A hardware driver calls from an interrupt, and the softirq follows at once. A software device
//! calls from the thread that does its work, where raising a softirq would both wake `ksoftirqd`
//! and break into that thread for every single item. So its reports go through an
//! interrupt of our own or, at the caller's choice, through a thread, which usually gets its turn
//! when the device pauses.
//!
//! C headers: `include/linux/irq_poll.h`, `include/linux/irq_work.h`

use super::{bindings, wait::UseCount};
use kernel::{
    container_of,
    prelude::*,
    static_lock_class,
    sync::atomic::{AtomicFlag, Relaxed},
    task::might_sleep,
    types::Opaque,
};

/// The most items in a turn, after which other softirq work gets one.
pub(super) const BUDGET: usize = 256;

/// The means to run a callback in a softirq, never twice at once. Dropping sleeps.
///
/// # Invariants
///
/// The three C objects are initialised. `running` counts the calls of [`Self::turn`] under way.
#[pin_data(PinnedDrop)]
#[repr(C)]
pub(super) struct Poller {
    #[pin]
    softirq: Opaque<bindings::irq_poll>,
    #[pin]
    interrupt: Opaque<bindings::irq_work>,
    #[pin]
    thread: Opaque<bindings::work_struct>,
    running: UseCount,
    prefers_thread: AtomicFlag,
    has_interrupted: AtomicFlag,
}

impl Poller {
    /// # Safety
    ///
    /// It must be safe to call `callback` with a pointer to the result, from the first
    /// [`Self::schedule`] until [`Self::stop`] has returned. `stop` must come before the drop.
    pub(super) unsafe fn new(
        callback: unsafe extern "C" fn(*mut bindings::irq_poll, c_int) -> c_int,
    ) -> impl PinInit<Self> {
        // INVARIANT: All are initialised here, and no turn has begun.
        pin_init!(Self {
            // SAFETY: `slot` is valid and pinned, and the caller answers for the callback.
            softirq <- Opaque::ffi_init(|slot| unsafe {
                bindings::irq_poll_init(slot, BUDGET as c_int, Some(callback))
            }),
            // SAFETY: `slot` is valid and pinned, and is the field that the handler expects.
            interrupt <- Opaque::ffi_init(|slot| unsafe {
                bindings::init_irq_work(slot, Some(Self::on_interrupt))
            }),
            // SAFETY: As above, and the key is static.
            thread <- Opaque::ffi_init(|slot| unsafe {
                let key = static_lock_class!().as_ptr().cast();
                bindings::init_work(slot, Some(Self::on_thread), key)
            }),
            running: UseCount::new(),
            prefers_thread: AtomicFlag::new(false),
            has_interrupted: AtomicFlag::new(false),
        })
    }

    /// Has the callback run soon. May be called in any context.
    ///
    /// A call during a turn is dropped, which `rearm` must make up for.
    #[inline]
    pub(super) fn schedule(&self) {
        // SAFETY: By the invariant all three are initialised, and dropping waits for them.
        unsafe {
            if bindings::in_interrupt() {
                bindings::irq_poll_sched(self.softirq.get());
            } else if self.prefers_thread.load(Relaxed) {
                bindings::queue_local_work(self.thread.get());
            } else {
                self.has_interrupted.store(true, Relaxed);
                bindings::irq_work_queue(self.interrupt.get());
            }
        }
    }

    /// Says whether the next report that comes from a thread goes through a thread too.
    #[inline]
    pub(super) fn prefer_thread(&self, prefer: bool) {
        self.prefers_thread.store(prefer, Relaxed);
    }

    /// # Safety
    ///
    /// `work` must be the `interrupt` of a live `Self`.
    unsafe extern "C" fn on_interrupt(work: *mut bindings::irq_work) {
        // SAFETY: Guaranteed by the caller. `softirq` is the first field.
        unsafe {
            let this = container_of!(Opaque::cast_from(work), Self, interrupt);
            bindings::irq_poll_sched(this.cast_mut().cast());
        }
    }

    /// # Safety
    ///
    /// `work` must be the `thread` of a live `Self`.
    unsafe extern "C" fn on_thread(work: *mut bindings::work_struct) {
        // SAFETY: Guaranteed by the caller. `softirq` is the first field. The softirq runs here,
        // at the end of the balanced section.
        unsafe {
            let this = container_of!(Opaque::cast_from(work), Self, thread);
            bindings::local_bh_disable();
            bindings::irq_poll_sched(this.cast_mut().cast());
            bindings::local_bh_enable();
        }
    }

    /// The body of the callback, whose result it returns.
    ///
    /// `drain` returns how many items it took, or `None` if more may be waiting. No two calls of it
    /// overlap. Once the queue is empty, `rearm` asks the driver for the next report, and returns
    /// whether something came too early for that. It can overlap with the next turn.
    ///
    /// # Safety
    ///
    /// Only the callback may call this, once, with its argument. It must then return at once, as
    /// the poller may be gone.
    #[inline]
    pub(super) unsafe fn turn(
        softirq: *mut bindings::irq_poll,
        drain: impl FnOnce() -> Option<usize>,
        rearm: impl FnOnce() -> bool,
    ) -> c_int {
        // SAFETY: `softirq` is the first field, and `stop` waits first for the softirq to be
        // completed and then for `running`.
        let this = unsafe { &*softirq.cast::<Self>() };
        let Some(items) = drain() else {
            return BUDGET as c_int;
        };
        // INVARIANT: Completing orders this before `stop` can look.
        this.running.enter();
        // SAFETY: This is the softirq's own callback, and it returns less than its budget.
        unsafe { bindings::irq_poll_complete(softirq) };
        if rearm() {
            // SAFETY: `running` keeps it alive.
            unsafe { bindings::irq_poll_sched(softirq) };
        }
        // SAFETY: `running` keeps it alive until it is lowered, and `this` is not used again.
        unsafe { UseCount::leave(&this.running) };
        items.min(BUDGET - 1) as c_int
    }

    /// Waits for the callback, which then never runs again. Sleeps.
    ///
    /// # Safety
    ///
    /// It may be called only once.
    pub(super) unsafe fn stop(&self) {
        // SAFETY: By the invariant it is initialised. It is left marked as scheduled, for good.
        unsafe { bindings::irq_poll_disable(self.softirq.get()) };
        self.running.wait_until_unused();
    }
}

#[pinned_drop]
impl PinnedDrop for Poller {
    fn drop(self: Pin<&mut Self>) {
        might_sleep();
        // SAFETY: By the invariant both are initialised. Only `schedule` queues them, and it can
        // no longer be called.
        unsafe {
            bindings::irq_work_sync(self.interrupt.get());
            bindings::disable_work_sync(self.thread.get());
        }
        // `irq_work_sync` misses a second run that overlaps on another CPU. A grace period does not.
        if self.has_interrupted.load(Relaxed) {
            // SAFETY: Dropping may sleep.
            unsafe { kernel::bindings::synchronize_rcu() };
        }
    }
}
