// SPDX-License-Identifier: GPL-2.0

//! Reliably connected queue pairs.
//!
//! C header: `include/rdma/ib_verbs.h`

use super::{
    cq::{CompletionQueue, Handler, RawCq},
    pd::ProtectionDomain,
    work_queues::{Completed, WorkQueues, WriteSource},
};
use crate::abstractions::{
    actor::Waker,
    bindings,
    shared::{AnyShared, Shared},
};
use core::ptr;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::atomic::{Acquire, Atomic, AtomicFlag, Relaxed, Release},
    task::might_sleep,
};

/// How many requests each queue holds.
#[derive(Clone, Copy)]
pub(crate) struct Depth {
    pub(crate) sends: u32,
    pub(crate) receives: u32,
}

/// An `ib_qp` on which every send is signalled. Dropping sleeps.
///
/// # Invariants
///
/// `raw` is an RC queue pair in `pd`.
pub(super) struct RawQp {
    raw: *mut bindings::ib_qp,
    pd: Shared<ProtectionDomain>,
    has_left_reset: AtomicFlag,
}

// SAFETY: Verbs on a queue pair may be called from any thread.
unsafe impl Send for RawQp {}
// SAFETY: Drivers lock against concurrent posts and state changes.
unsafe impl Sync for RawQp {}

impl RawQp {
    /// Creates a queue pair in the RESET state.
    ///
    /// # Safety
    ///
    /// `cq` must outlive the result, and until that has been dropped it must be safe to call
    /// `on_event` with `context`, in any context.
    pub(super) unsafe fn new(
        pd: &Shared<ProtectionDomain>,
        cq: &RawCq,
        depth: Depth,
        on_event: Option<unsafe extern "C" fn(*mut bindings::ib_event, *mut c_void)>,
        context: *const c_void,
    ) -> Result<Self> {
        if !cq.device().is(pd.device()) {
            return Err(EINVAL);
        }
        let mut attr = bindings::ib_qp_init_attr {
            event_handler: on_event,
            qp_context: context.cast_mut(),
            send_cq: cq.as_raw(),
            recv_cq: cq.as_raw(),
            cap: bindings::ib_qp_cap {
                max_send_wr: depth.sends,
                max_recv_wr: depth.receives,
                max_send_sge: 1,
                // Receives have no buffer, but mlx5 refuses a limit of 0.
                max_recv_sge: 1,
                ..Default::default()
            },
            sq_sig_type: bindings::IB_SIGNAL_REQ_WR,
            qp_type: bindings::IB_QPT_RC,
            ..Default::default()
        };
        // SAFETY: The domain and the queue are valid and on one device. The caller answers for
        // the rest.
        let raw = from_err_ptr(unsafe { bindings::ib_create_qp(pd.as_raw(), &mut attr) });
        // That is what rxe says when it has no memory for a socket.
        let raw = raw.map_err(|error| if error == ENFILE { ENOMEM } else { error })?;
        // INVARIANT: It has just been created.
        Ok(Self {
            raw,
            pd: pd.clone(),
            has_left_reset: AtomicFlag::new(false),
        })
    }

    #[inline]
    pub(super) fn as_raw(&self) -> *mut bindings::ib_qp {
        self.raw
    }

    #[inline]
    pub(super) fn pd(&self) -> &Shared<ProtectionDomain> {
        &self.pd
    }

    pub(super) fn number(&self) -> u32 {
        // SAFETY: By the invariant it is valid, and its number does not change.
        unsafe { (*self.raw).qp_num }
    }

    /// Applies the attributes that `mask` selects. Sleeps.
    ///
    /// # Safety
    ///
    /// A selected address vector must have a live GID entry of this device, or none.
    pub(super) unsafe fn modify(&self, attr: &mut bindings::ib_qp_attr, mask: u32) -> Result {
        // SAFETY: By the invariant it is valid. The caller answers for the pointers in `attr`.
        to_result(unsafe { bindings::ib_modify_qp(self.raw, attr, mask as c_int) })?;
        self.has_left_reset.store(true, Relaxed);
        Ok(())
    }
}

impl Drop for RawQp {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: By the invariant it is valid. The device then makes no more use of its
        // requests, and it cannot fail for a kernel RC queue pair. Verbs has the driver wait for the
        // event handler. irdma does not while it resets, a fault of its own: its worker then uses
        // the freed queue pair, with or without a handler.
        unsafe { bindings::ib_destroy_qp_user(self.raw, ptr::null_mut()) };
    }
}

struct Events {
    failed: Atomic<u32>,
    waker: Waker,
}

/// What the two halves of a queue pair, [`QueuePair`] and [`WorkQueues`], both need.
///
/// # Invariants
///
/// `cq` is the queue of `raw`, and lives in the value that `_cq` refers to.
pub(super) struct QpResources {
    /// Dropped first.
    pub(super) raw: RawQp,
    events: Pin<KBox<Events>>,
    /// It is being destroyed with every request completed.
    is_idle: AtomicFlag,
    cq: *const RawCq,
    _cq: AnyShared,
}

// SAFETY: The pointer stands for a reference to a `RawCq`, which is `Sync`.
unsafe impl Send for QpResources {}
// SAFETY: As above.
unsafe impl Sync for QpResources {}

impl Drop for QpResources {
    fn drop(&mut self) {
        let may_have_requests =
            self.raw.has_left_reset.load(Relaxed) && !self.is_idle.load(Relaxed);
        if may_have_requests && self.raw.pd.device().quirks().completions_outlive_qp {
            // SAFETY: By the invariant it is alive.
            unsafe { &*self.cq }.abandon();
        }
    }
}

/// The owner of a queue pair, who alone can change its state and [destroy](Self::destroy) it.
///
/// Requests are posted through its [`WorkQueues`], which can live under a spinlock. If the two are
/// merely dropped, a work item destroys the queue pair, and writes in flight are leaked.
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::{
///     actor::Waker,
///     rdma::{
///         cq::{CompletionQueue, Handler},
///         device::Device,
///         pd::ProtectionDomain,
///         qp::{Depth, QueuePair},
///         work_queues::{Completed, WorkQueues, WriteSource},
///     },
///     shared::Shared,
/// };
///
/// fn create<W: WriteSource>(
///     device: &Device,
///     cq: &Shared<CompletionQueue<impl Handler>>,
///     on_failure: Waker,
/// ) -> Result<(QueuePair, WorkQueues<W>)> {
///     // The queue pair keeps the domain and the completion queue alive.
///     let pd = ProtectionDomain::new(device)?;
///     QueuePair::new(&pd, cq, Depth { sends: 64, receives: 64 }, 0, on_failure)
/// }
///
/// fn destroy<W: WriteSource>(qp: QueuePair, queues: WorkQueues<W>, mut fail: impl FnMut(W)) {
///     for unfinished in qp.destroy(queues) {
///         if let Completed::Write(source) = unfinished {
///             fail(source);
///         }
///     }
/// }
/// ```
pub(crate) struct QueuePair(Shared<QpResources>);

impl QueuePair {
    /// Creates a queue pair in the RESET state, whose completions carry `tag`.
    ///
    /// `waker` is woken for its asynchronous events.
    pub(crate) fn new<H: Handler, W: WriteSource>(
        pd: &Shared<ProtectionDomain>,
        cq: &Shared<CompletionQueue<H>>,
        depth: Depth,
        tag: u8,
        waker: Waker,
    ) -> Result<(Self, WorkQueues<W>)> {
        let events = Events {
            failed: Atomic::new(0),
            waker,
        };
        let events = KBox::pin(events, GFP_KERNEL_ACCOUNT)?;
        let context = ptr::from_ref::<Events>(&events).cast();
        // SAFETY: The value below holds the queue and the context, and drops them after `raw`.
        let raw = unsafe { RawQp::new(pd, cq.raw()?, depth, Some(Self::on_event), context) }?;
        // INVARIANT: The reference is to the queue that the pointer leads into.
        let resources = Shared::new(QpResources {
            is_idle: AtomicFlag::new(false),
            cq: cq.raw()?,
            raw,
            events,
            _cq: Shared::as_any(cq).clone(),
        })?;
        match WorkQueues::new(&resources, depth, tag) {
            Ok(queues) => Ok((Self(resources), queues)),
            Err(error) => {
                Shared::release(resources);
                Err(error)
            }
        }
    }

    /// Destroys the queue pair, and returns the sends that never completed, oldest first. Sleeps.
    ///
    /// If `queues` are another's, their sends are leaked instead. On a device whose completions
    /// outlive their queue pair, the CQ fails unless every request has completed.
    pub(crate) fn destroy<W: WriteSource>(
        self,
        queues: WorkQueues<W>,
    ) -> impl Iterator<Item = Completed<W>> {
        self.0
            .is_idle
            .store(queues.belong_to(&self.0) && queues.is_idle(), Relaxed);
        Shared::release(self.0);
        queues.into_unfinished()
    }

    #[inline]
    pub(super) fn raw(&self) -> &RawQp {
        &self.0.raw
    }

    /// Whether the device has reported that the queue pair failed.
    pub(crate) fn has_failed(&self) -> bool {
        self.0.events.failed.load(Acquire) != 0
    }

    /// Moves to the error state, in which every request completes as flushed. Sleeps.
    pub(crate) fn flush(&self) -> Result {
        // Verbs has no such move from RESET, where nothing can be posted.
        if !self.raw().has_left_reset.load(Relaxed) {
            return Ok(());
        }
        let mut attr = bindings::ib_qp_attr {
            qp_state: bindings::IB_QPS_ERR,
            ..Default::default()
        };
        // SAFETY: No address vector is selected.
        unsafe { self.raw().modify(&mut attr, bindings::IB_QP_STATE) }
    }

    /// # Safety
    ///
    /// `event` must be valid, and `events` the live context of a `QueuePair`.
    unsafe extern "C" fn on_event(event: *mut bindings::ib_event, events: *mut c_void) {
        // SAFETY: Guaranteed by the caller.
        let (kind, events) = unsafe { ((*event).event, &*events.cast::<Events>()) };
        match kind {
            bindings::IB_EVENT_QP_FATAL
            | bindings::IB_EVENT_QP_REQ_ERR
            | bindings::IB_EVENT_QP_ACCESS_ERR => events.failed.store(1, Release),
            _ => return,
        }
        events.waker.wake();
    }
}
