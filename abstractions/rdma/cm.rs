// SPDX-License-Identifier: GPL-2.0

//! Connections through the InfiniBand connection manager.
//!
//! C header: `include/rdma/ib_cm.h`

use super::{device::Device, mr::Access, qp::QueuePair, route::Route};
use crate::abstractions::{bindings, wait::UseCount};
use core::{ptr, slice};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::atomic::{Atomic, Full, Relaxed},
    task::might_sleep,
};

/// The callbacks that are reporting an unanswered message, on any ID.
///
/// `cm_process_send_error` lets go of the ID before it calls, so `ib_destroy_cm_id` does not wait
/// for these as it does for the others.
static UNHELD_CALLS: UseCount = UseCount::new();

/// A CM message, or the lack of an answer to one: an `ib_cm_event_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CmEventKind {
    Req,
    ReqUnanswered,
    Rep,
    RepUnanswered,
    Rtu,
    /// Stands in for the RTU, after [`ConnectionId::notify_established`].
    Established,
    Rej,
    Dreq,
    DreqUnanswered,
    Drep,
    TimewaitOver,
    Mra,
    LapUnanswered,
    Lap,
    Apr,
    Other,
}

impl CmEventKind {
    /// One more than the highest discriminant.
    pub(crate) const COUNT: usize = Self::Other as usize + 1;

    fn from_raw(raw: bindings::ib_cm_event_type) -> Self {
        match raw {
            bindings::IB_CM_REQ_ERROR => Self::ReqUnanswered,
            bindings::IB_CM_REP_RECEIVED => Self::Rep,
            bindings::IB_CM_REP_ERROR => Self::RepUnanswered,
            bindings::IB_CM_RTU_RECEIVED => Self::Rtu,
            bindings::IB_CM_USER_ESTABLISHED => Self::Established,
            bindings::IB_CM_REJ_RECEIVED => Self::Rej,
            bindings::IB_CM_DREQ_RECEIVED => Self::Dreq,
            bindings::IB_CM_DREQ_ERROR => Self::DreqUnanswered,
            bindings::IB_CM_DREP_RECEIVED => Self::Drep,
            bindings::IB_CM_TIMEWAIT_EXIT => Self::TimewaitOver,
            bindings::IB_CM_MRA_RECEIVED => Self::Mra,
            bindings::IB_CM_LAP_ERROR => Self::LapUnanswered,
            bindings::IB_CM_LAP_RECEIVED => Self::Lap,
            bindings::IB_CM_APR_RECEIVED => Self::Apr,
            _ => Self::Other,
        }
    }
}

/// Something that happened to a connection.
pub(crate) struct CmEvent<'a> {
    pub(crate) kind: CmEventKind,
    /// The private data of a REP, REJ or DREQ.
    pub(crate) data: &'a [u8],
    /// The `ib_cm_rej_reason` of a REJ.
    pub(crate) reject_code: u32,
    /// Whether the sender of a REP has a shared receive queue.
    pub(crate) uses_srq: bool,
}

/// Takes the events of one connection.
pub(crate) trait Handler: Send + Sync + 'static {
    /// Called in process context. Dropping any [`ConnectionId`] may wait for this.
    fn event(&self, event: CmEvent<'_>);
}

/// What a REQ or REP says of its sender's queue pair.
#[derive(Clone, Copy)]
pub(crate) struct QpOffer {
    /// The RDMA reads that it serves at once, and that it starts at once.
    pub(crate) rdma_reads: u8,
    pub(crate) flow_control: bool,
    /// How often the other end is to repeat a request that finds no receive. 7 is for ever.
    pub(crate) rnr_retry_count: u8,
}

/// What a queue pair is given in place of what the peer has asked for.
#[derive(Clone, Copy)]
pub(crate) struct QpPolicy {
    /// What the peer may do, of what regions allow.
    pub(crate) access: Access,
    pub(crate) max_rdma_reads: u8,
    pub(crate) max_retry_count: u8,
    pub(crate) min_rnr_timer: u8,
}

/// What goes into a REQ besides the route.
pub(crate) struct ReqParams<'a> {
    pub(crate) offer: QpOffer,
    pub(crate) service_id: u64,
    pub(crate) retry_count: u8,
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
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::rdma::{
///     cm::{ConnectionId, Handler, QpOffer, QpPolicy, ReqParams},
///     qp::QueuePair,
///     route::Route,
/// };
///
/// fn connect<H: Handler>(handler: H, route: &Route, qp: &QueuePair) -> Result<ConnectionId<H>> {
///     let req = ReqParams {
///         offer: QpOffer { rdma_reads: 0, flow_control: true, rnr_retry_count: 7 },
///         service_id: 0x1234,
///         retry_count: 7,
///         response_timeout: 20,
///         max_cm_retries: 15,
///         data: b"hello",
///     };
///     ConnectionId::connect(KBox::pin(handler, GFP_KERNEL)?, route, qp, req)
/// }
///
/// /// To be called once the handler has seen `CmEventKind::Rep`.
/// fn finish(id: &ConnectionId<impl Handler>, qp: &QueuePair, policy: QpPolicy) -> Result {
///     id.ready_to_receive(qp, None, policy)?;
///     id.ready_to_send(qp, policy)?;
///     id.send_rtu()
/// }
/// ```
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
        req: ReqParams<'_>,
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
            rnr_retry_count: req.offer.rnr_retry_count.min(7),
            responder_resources: req.offer.rdma_reads,
            initiator_depth: req.offer.rdma_reads,
            flow_control: req.offer.flow_control.into(),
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

    /// Takes `qp` from RESET to RTR. `EOPNOTSUPP` if the peer could then reach all of memory.
    ///
    /// A server passes the `psn` that it will put in its REP, which the CM cannot know yet.
    pub(crate) fn ready_to_receive(
        &self,
        qp: &QueuePair,
        psn: Option<Psn>,
        policy: QpPolicy,
    ) -> Result {
        if self.device.quirks().key_zero_reaches_all_memory {
            return Err(EOPNOTSUPP);
        }
        self.move_qp(qp, bindings::IB_QPS_INIT, |attr| {
            attr.qp_access_flags = policy.access.remote_bits();
        })?;
        self.move_qp(qp, bindings::IB_QPS_RTR, |attr| {
            attr.rq_psn = psn.map_or(attr.rq_psn, |psn| psn.0);
            attr.min_rnr_timer = policy.min_rnr_timer.min(31);
            attr.max_dest_rd_atomic = attr.max_dest_rd_atomic.min(policy.max_rdma_reads);
        })
    }

    /// Takes `qp` from RTR to RTS.
    pub(crate) fn ready_to_send(&self, qp: &QueuePair, policy: QpPolicy) -> Result {
        self.move_qp(qp, bindings::IB_QPS_RTS, |attr| {
            attr.retry_cnt = attr.retry_cnt.min(policy.max_retry_count);
            attr.timeout = attr.timeout.min(31);
            attr.max_rd_atomic = attr.max_rd_atomic.min(policy.max_rdma_reads);
        })
    }

    /// Accepts the REQ.
    pub(crate) fn send_rep(&self, qp: &QueuePair, psn: Psn, offer: QpOffer, data: &[u8]) -> Result {
        let (private_data, private_data_len) = private(data)?;
        let mut param = bindings::ib_cm_rep_param {
            qp_num: qp.raw().number(),
            starting_psn: psn.0,
            private_data,
            private_data_len,
            responder_resources: offer.rdma_reads,
            initiator_depth: offer.rdma_reads,
            flow_control: offer.flow_control.into(),
            rnr_retry_count: offer.rnr_retry_count.min(7),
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
            UNHELD_CALLS.enter();
        }
        // SAFETY: The CM's callbacks are given a valid ID, and `drop` waits for whoever finds a
        // handler. An unheld call that is counted too late for that wait has only the ID's
        // `kfree_rcu` in its favour, a race that the CM has with all its users.
        let handler = unsafe { (context_of(id).load(Relaxed) as *const H).as_ref() };
        let mut event = CmEvent {
            kind: CmEventKind::from_raw(raw.event),
            data: &[],
            reject_code: 0,
            uses_srq: false,
        };
        // SAFETY: Each arm reads the union member, and the size of private data, that belongs to
        // its kind of message.
        unsafe {
            let data = |len: u32| slice::from_raw_parts(raw.private_data.cast(), len as usize);
            match event.kind {
                CmEventKind::Rep => {
                    event.uses_srq = rep_uses_srq(&raw.param.rep_rcvd);
                    event.data = data(IB_CM_REP_PRIVATE_DATA_SIZE);
                }
                CmEventKind::Rej => {
                    event.reject_code = raw.param.rej_rcvd.reason;
                    event.data = data(IB_CM_REJ_PRIVATE_DATA_SIZE);
                }
                CmEventKind::Dreq => event.data = data(IB_CM_DREQ_PRIVATE_DATA_SIZE),
                _ => {}
            }
        }
        if let Some(handler) = handler {
            handler.event(event);
        }
        if unheld {
            // SAFETY: It is static.
            unsafe { UseCount::leave(&UNHELD_CALLS) };
        }
        0
    }
}

impl<H: Handler> Drop for ConnectionId<H> {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: By the invariant it is ours, and so valid.
        unsafe { context_of(self.raw) }.xchg(0, Full);
        // A call that is counted later finds no handler.
        UNHELD_CALLS.wait_until_unused();
        // SAFETY: It is ours, and is not used again. This waits for the other callbacks.
        unsafe { bindings::ib_destroy_cm_id(self.raw) };
    }
}
