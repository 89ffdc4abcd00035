// SPDX-License-Identifier: GPL-2.0

//! Connections through the InfiniBand connection manager.
//!
//! C header: `include/rdma/ib_cm.h`

use super::{device::Device, qp::QueuePair, route::Route};
use crate::abstractions::bindings;
use core::{ptr, slice};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::atomic::{Acquire, Atomic, Full, Relaxed, Release},
    time::{delay::fsleep, Delta},
};

/// How many callbacks are reporting an unanswered message, on any ID.
///
/// `cm_process_send_error` lets go of the ID before it calls, so `ib_destroy_cm_id` does not wait
/// for these as it does for the others.
static UNHELD_CALLS: Atomic<i32> = Atomic::new(0);

/// Something that happened to a connection. Private data is valid only during the callback.
pub(crate) enum Event<'a> {
    ReqUnanswered,
    Rep {
        uses_srq: bool,
        data: &'a [u8],
    },
    RepUnanswered,
    Rtu,
    /// Stands in for the RTU, after [`ConnectionId::notify_established`].
    Established,
    Rej {
        code: u32,
        data: &'a [u8],
    },
    Dreq {
        data: &'a [u8],
    },
    DreqUnanswered,
    Drep,
    TimewaitOver,
    Mra,
    LapUnanswered,
    Lap,
    Apr,
    Other,
}

/// Takes the events of one connection.
pub(crate) trait Handler: Send + Sync + 'static {
    /// Called in process context. Dropping any [`ConnectionId`] may wait for this.
    fn event(&self, event: Event<'_>);
}

/// What goes into a REQ besides the route. It offers no RDMA reads and no SRQ.
pub(crate) struct Req<'a> {
    pub(crate) service_id: u64,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
    pub(crate) response_timeout: u8,
    pub(crate) max_cm_retries: u8,
    pub(crate) data: &'a [u8],
}

/// A random packet sequence number.
#[derive(Clone, Copy)]
pub(crate) struct Psn(u32);

impl Psn {
    /// Draws one.
    pub(crate) fn random() -> Self {
        // SAFETY: There are no preconditions.
        Self(unsafe { bindings::get_random_u32() } & 0xff_ffff)
    }
}

/// Private data as the CM takes it. The CM checks the length against the message.
fn private(data: &[u8]) -> Result<(*const c_void, u8)> {
    Ok((data.as_ptr().cast(), data.len().try_into()?))
}

/// Sends a REJ.
///
/// # Safety
///
/// `id` must be a live CM ID.
pub(super) unsafe fn send_rej(id: *mut bindings::ib_cm_id, code: u32, data: &[u8]) -> Result {
    let (data, len) = private(data)?;
    // A peer's CM finds the connection of a timeout REJ by the node GUID in its ARI.
    let timeout = code == bindings::IB_CM_REJ_TIMEOUT;
    // SAFETY: The ID, and so its device, is valid. The data and the GUID are copied.
    to_result(unsafe {
        let mut guid = (*(*id).device).node_guid;
        let ari_len = if timeout { size_of_val(&guid) as u8 } else { 0 };
        bindings::ib_send_cm_rej(id, code, (&raw mut guid).cast(), ari_len, data, len)
    })
}

/// The `context` of an ID: the address of its handler, or 0 once it is being destroyed.
///
/// # Safety
///
/// `id` must not be freed during `'a`.
unsafe fn context_of<'a>(id: *mut bindings::ib_cm_id) -> &'a Atomic<usize> {
    // SAFETY: The field is an aligned pointer. The CM leaves it alone once the ID has an owner.
    unsafe { Atomic::from_ptr((&raw mut (*id).context).cast()) }
}

/// One attempt at a connection. The CM refuses what its state does not allow.
///
/// Dropping sleeps. It sends an empty REJ or DREQ if the connection is still open.
///
/// # Invariants
///
/// `raw` is ours, is on `device`, and reports to `handler` through [`Self::on_event`].
pub(crate) struct ConnectionId<H: Handler> {
    raw: *mut bindings::ib_cm_id,
    handler: Pin<KBox<H>>,
    device: Device,
}

// SAFETY: An ID may be used and destroyed from any thread, and `H` is `Send`.
unsafe impl<H: Handler> Send for ConnectionId<H> {}

impl<H: Handler> ConnectionId<H> {
    /// Sends a REQ to connect `qp`.
    pub(crate) fn connect(
        handler: Pin<KBox<H>>,
        route: &Route,
        qp: &QueuePair,
        req: Req<'_>,
    ) -> Result<Self> {
        let (private_data, private_data_len) = private(req.data)?;
        let context = ptr::from_ref::<H>(&handler).cast_mut().cast();
        // SAFETY: The device is valid, and the handler is dropped only after the ID.
        let raw = from_err_ptr(unsafe {
            bindings::ib_create_cm_id(route.device.as_raw(), Some(Self::on_event), context)
        })?;
        // INVARIANT: It has just been created.
        let id = Self {
            raw,
            handler,
            device: route.device.clone(),
        };

        let mut path = route.record;
        path.service_id = req.service_id.to_be();
        let mut param = bindings::ib_cm_req_param {
            primary_path: &mut path,
            ppath_sgid_attr: route.source.as_raw(),
            service_id: path.service_id,
            qp_num: qp.raw().number(),
            qp_type: bindings::IB_QPT_RC,
            starting_psn: Psn::random().0,
            private_data,
            private_data_len,
            remote_cm_response_timeout: req.response_timeout.min(31),
            local_cm_response_timeout: req.response_timeout.min(31),
            max_cm_retries: req.max_cm_retries.min(15),
            retry_count: req.retry_count.min(7),
            rnr_retry_count: req.rnr_retry_count.min(7),
            flow_control: 1,
            ..Default::default()
        };
        // SAFETY: The ID is new, and the CM copies or takes a reference to all that it keeps.
        to_result(unsafe { bindings::ib_send_cm_req(id.raw, &mut param) })?;
        Ok(id)
    }

    /// Takes over the ID that the CM made for an inbound REQ.
    ///
    /// # Safety
    ///
    /// This must be called in that ID's REQ callback, which must then return 0.
    pub(super) unsafe fn adopt(
        raw: *mut bindings::ib_cm_id,
        handler: Pin<KBox<H>>,
        device: Device,
    ) -> Self {
        // SAFETY: The CM reads these again only for the next event, after the callback.
        unsafe {
            (*raw).cm_handler = Some(Self::on_event);
            (*raw).context = ptr::from_ref::<H>(&handler).cast_mut().cast();
        }
        // INVARIANT: By returning 0, the callback keeps the ID.
        Self {
            raw,
            handler,
            device,
        }
    }

    /// The handler.
    pub(crate) fn handler(&self) -> &H {
        &self.handler
    }

    /// Moves `qp` to `state` with the CM's attributes, as changed by `adjust`.
    fn move_qp(
        &self,
        qp: &QueuePair,
        state: bindings::ib_qp_state,
        adjust: impl FnOnce(&mut bindings::ib_qp_attr),
    ) -> Result {
        if !self.device.is(qp.raw().pd().device()) {
            return Err(EINVAL);
        }
        let mut attr = bindings::ib_qp_attr {
            qp_state: state,
            ..Default::default()
        };
        let mut mask = 0;
        // SAFETY: By the invariant the ID is valid, and both outputs are writable.
        to_result(unsafe { bindings::ib_cm_init_qp_attr(self.raw, &mut attr, &mut mask) })?;
        // After a peer's LAP the CM asks for an alternate path, and may leave out the state.
        if mask as u32 & (bindings::IB_QP_ALT_PATH | bindings::IB_QP_PATH_MIG_STATE) != 0 {
            return Err(EINVAL);
        }
        adjust(&mut attr);
        // SAFETY: The ID holds the GID entry of the address vector, which is on this device.
        unsafe { qp.raw().modify(&mut attr, mask as u32) }
    }

    /// Takes `qp` from RESET to RTR. Whatever the peer asked for, it may only write.
    ///
    /// A server passes the `psn` that it will put in its REP, which the CM cannot know yet.
    pub(crate) fn ready_to_receive(
        &self,
        qp: &QueuePair,
        psn: Option<Psn>,
        min_rnr_timer: u8,
    ) -> Result {
        self.move_qp(qp, bindings::IB_QPS_INIT, |attr| {
            attr.qp_access_flags = bindings::IB_ACCESS_REMOTE_WRITE as c_int;
        })?;
        self.move_qp(qp, bindings::IB_QPS_RTR, |attr| {
            attr.rq_psn = psn.map_or(attr.rq_psn, |psn| psn.0);
            attr.min_rnr_timer = min_rnr_timer.min(31);
            attr.max_dest_rd_atomic = 0;
        })
    }

    /// Takes `qp` from RTR to RTS, with no more than `max_retries` for a packet.
    pub(crate) fn ready_to_send(&self, qp: &QueuePair, max_retries: u8) -> Result {
        self.move_qp(qp, bindings::IB_QPS_RTS, |attr| {
            attr.retry_cnt = attr.retry_cnt.min(max_retries);
            attr.timeout = attr.timeout.min(31);
            attr.max_rd_atomic = 0;
        })
    }

    /// Accepts the REQ.
    pub(crate) fn send_rep(
        &self,
        qp: &QueuePair,
        psn: Psn,
        rnr_retry_count: u8,
        data: &[u8],
    ) -> Result {
        let (private_data, private_data_len) = private(data)?;
        let mut param = bindings::ib_cm_rep_param {
            qp_num: qp.raw().number(),
            starting_psn: psn.0,
            private_data,
            private_data_len,
            flow_control: 1,
            rnr_retry_count: rnr_retry_count.min(7),
            ..Default::default()
        };
        // SAFETY: By the invariant the ID is valid, and the data is copied.
        to_result(unsafe { bindings::ib_send_cm_rep(self.raw, &mut param) })
    }

    /// Accepts the REP.
    pub(crate) fn send_rtu(&self) -> Result {
        // SAFETY: By the invariant the ID is valid.
        to_result(unsafe { bindings::ib_send_cm_rtu(self.raw, ptr::null(), 0) })
    }

    /// Refuses or abandons a connection that is being set up, with an `ib_cm_rej_reason`.
    pub(crate) fn send_rej(&self, code: u32, data: &[u8]) -> Result {
        // SAFETY: By the invariant the ID is valid.
        unsafe { send_rej(self.raw, code, data) }
    }

    /// Ends an established connection.
    pub(crate) fn send_dreq(&self, data: &[u8]) -> Result {
        let (data, len) = private(data)?;
        // SAFETY: By the invariant the ID is valid, and the data is copied.
        to_result(unsafe { bindings::ib_send_cm_dreq(self.raw, data, len) })
    }

    /// Answers a DREQ.
    pub(crate) fn send_drep(&self) -> Result {
        // SAFETY: By the invariant the ID is valid.
        to_result(unsafe { bindings::ib_send_cm_drep(self.raw, ptr::null(), 0) })
    }

    /// Tells the CM that data has arrived before the RTU.
    pub(crate) fn notify_established(&self) -> Result {
        // SAFETY: By the invariant the ID is valid.
        to_result(unsafe { bindings::ib_cm_notify(self.raw, bindings::IB_EVENT_COMM_EST) })
    }

    /// # Safety
    ///
    /// Only the CM may call this, for the ID of a `ConnectionId<H>`.
    unsafe extern "C" fn on_event(
        id: *mut bindings::ib_cm_id,
        event: *const bindings::ib_cm_event,
    ) -> c_int {
        use bindings::*;

        // SAFETY: The event is valid during the call.
        let raw = unsafe { &*event };
        let unheld = matches!(
            raw.event,
            IB_CM_REQ_ERROR | IB_CM_REP_ERROR | IB_CM_DREQ_ERROR
        );
        if unheld {
            // Either `drop` sees this, or the load below sees that `drop` has begun.
            UNHELD_CALLS.fetch_add(1, Full);
        }
        // SAFETY: The CM's callbacks are given a valid ID, and `drop` waits for whoever finds a
        // handler. Until an unheld call is counted, only the CM could keep the ID from being
        // freed; docs/hardware.md has that race of its own.
        let handler = unsafe { (context_of(id).load(Relaxed) as *const H).as_ref() };
        // SAFETY: Each arm reads the union member, and the size of private data, that belongs to
        // its kind of message.
        let event = unsafe {
            let data = |len: u32| slice::from_raw_parts(raw.private_data.cast(), len as usize);
            match raw.event {
                IB_CM_REQ_ERROR => Event::ReqUnanswered,
                IB_CM_REP_RECEIVED => Event::Rep {
                    uses_srq: rep_uses_srq(&raw.param.rep_rcvd),
                    data: data(IB_CM_REP_PRIVATE_DATA_SIZE),
                },
                IB_CM_REP_ERROR => Event::RepUnanswered,
                IB_CM_RTU_RECEIVED => Event::Rtu,
                IB_CM_USER_ESTABLISHED => Event::Established,
                IB_CM_REJ_RECEIVED => Event::Rej {
                    code: raw.param.rej_rcvd.reason,
                    data: data(IB_CM_REJ_PRIVATE_DATA_SIZE),
                },
                IB_CM_DREQ_RECEIVED => Event::Dreq {
                    data: data(IB_CM_DREQ_PRIVATE_DATA_SIZE),
                },
                IB_CM_DREQ_ERROR => Event::DreqUnanswered,
                IB_CM_DREP_RECEIVED => Event::Drep,
                IB_CM_TIMEWAIT_EXIT => Event::TimewaitOver,
                IB_CM_MRA_RECEIVED => Event::Mra,
                IB_CM_LAP_ERROR => Event::LapUnanswered,
                IB_CM_LAP_RECEIVED => Event::Lap,
                IB_CM_APR_RECEIVED => Event::Apr,
                _ => Event::Other,
            }
        };
        if let Some(handler) = handler {
            handler.event(event);
        }
        if unheld {
            UNHELD_CALLS.fetch_add(-1, Release);
        }
        0
    }
}

impl<H: Handler> Drop for ConnectionId<H> {
    fn drop(&mut self) {
        // SAFETY: By the invariant it is ours, and so valid.
        unsafe { context_of(self.raw) }.xchg(0, Full);
        // A call that is counted later finds no handler.
        while UNHELD_CALLS.load(Acquire) != 0 {
            fsleep(Delta::from_micros(50));
        }
        // SAFETY: It is ours, and is not used again. This waits for the other callbacks.
        unsafe { bindings::ib_destroy_cm_id(self.raw) };
    }
}
