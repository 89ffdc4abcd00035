// SPDX-License-Identifier: GPL-2.0

//! A lane's dealings with the connection manager: its lookup, its CM IDs and its messages.

use super::{
    cm_events::{CausedEvent, CmEvents},
    events::Event,
    lane::Context,
    wire::{self, Agreement, Dreq, DreqReason, FeatureBlock, Rej, RejReason, Rep},
    Cause,
};
use crate::{
    abstractions::rdma::{
        cm::{CmEventKind, ConnectionId, Psn, QpOffer, QpPolicy, ReqParams},
        mr::Access,
        path::Path,
        qp::QueuePair,
        route::{Lookup, Route},
    },
    rv_rdma::{Channel, RankSet},
};
use kernel::{prelude::*, sync::atomic::Relaxed};

/// Whatever the peer asks for, it may only write.
const QP_POLICY: QpPolicy = QpPolicy {
    access: Access::REMOTE_WRITE,
    max_rdma_reads: 0,
    max_retry_count: wire::RETRY_COUNT,
    // 0.64 ms. A peer without credits can outrun a lane's few receives for a moment, which the
    // reference's 655 ms would turn into a stall.
    min_rnr_timer: 12,
};

fn qp_offer(rnr_retry_count: u8) -> QpOffer {
    QpOffer {
        rdma_reads: 0,
        flow_control: true,
        rnr_retry_count,
    }
}

/// A REQ that has matched a lane. Dropping sleeps.
pub(super) struct InboundReq {
    pub(super) id: ConnectionId<CmEvents>,
    pub(super) agreement: Agreement,
    pub(super) has_block: bool,
    pub(super) pkey: u16,
    pub(super) rnr_retry_count: u8,
}

/// Everything here sleeps.
pub(super) struct Handshake {
    pub(super) context: Context,
    /// A client's, from CONN_CONNECT on.
    pub(super) path: Option<Path>,
    lookup: Option<Lookup>,
    route: Option<Route>,
    current: Option<ConnectionId<CmEvents>>,
    pending: Option<InboundReq>,
    /// The terms of the current ID.
    agreement: Agreement,
    /// Its P_Key, and where the port's table had that when the QP was connected.
    pkey: Option<(u16, u16)>,
}

impl Handshake {
    pub(super) fn new(context: Context) -> Self {
        Self {
            context,
            path: None,
            lookup: None,
            route: None,
            current: None,
            pending: None,
            agreement: Agreement::default(),
            pkey: None,
        }
    }

    pub(super) fn peer_keeps_barrier(&self) -> bool {
        self.agreement.ranks_behind.is_some()
    }

    /// Whether a subnet manager has moved or removed the P_Key that the QP names by its index.
    pub(super) fn has_lost_pkey(&self) -> bool {
        let address = &self.context.endpoint.address;
        self.pkey
            .is_some_and(|(pkey, index)| address.pkey_index(pkey) != Ok(index))
    }

    /// The path's P_Key, if the port does not have it.
    pub(super) fn missing_pkey(&self) -> Option<u16> {
        let (pkey, address) = (self.path?.pkey, &self.context.endpoint.address);
        address.pkey_index(pkey).is_err().then_some(pkey)
    }

    fn note_pkey(&mut self, pkey: u16) {
        let index = self.context.endpoint.address.pkey_index(pkey);
        self.pkey = index.ok().map(|index| (pkey, index));
    }

    fn offer(&self, channel: &Channel) -> Option<FeatureBlock> {
        let endpoint = &self.context.endpoint;
        endpoint.offer(endpoint.router.ranks_behind(channel.backlog()).0)
    }

    fn current(&self) -> Result<&ConnectionId<CmEvents>> {
        self.current.as_ref().ok_or(EPIPE)
    }

    /// Counts a message if it was sent.
    fn count(&self, sent: Result, message: CmEventKind) -> Result {
        sent.inspect(|()| self.context.stats.lock().count_sent(message))
    }

    pub(super) fn start_lookup(&mut self, timeout_ms: u16) -> Result {
        let Context {
            endpoint,
            stats,
            waker,
            ..
        } = &self.context;
        if endpoint.address.is_roce() {
            stats.lock().count_lookup();
        }
        let mut path = self.path.ok_or(EINVAL)?;
        let path_bits = path.local_lid & ((1 << endpoint.link.lmc) - 1);
        path.local_lid = endpoint.lid.load(Relaxed) | path_bits;
        // A subnet manager that has restarted may have given the peer another LID.
        let ask_for_lid = stats.lock().was_connected;
        let lookup = Lookup::start(
            &endpoint.address,
            path,
            ask_for_lid,
            timeout_ms.into(),
            waker.clone(),
        );
        self.lookup = Some(lookup.inspect_err(|_| stats.lock().count_failed_lookup())?);
        Ok(())
    }

    pub(super) fn cancel_lookup(&mut self) {
        self.lookup = None;
    }

    /// The next event of the current ID, the pending ID or the lookup.
    pub(super) fn next_event(&mut self) -> Option<CausedEvent> {
        let take_other = |id: &ConnectionId<CmEvents>| {
            let others = &mut id.handler().reported.lock().others;
            others.iter_mut().find_map(Option::take)
        };
        let current = self.current.as_ref();
        if let Some(rep) = current.and_then(|id| id.handler().reported.lock().rep.take()) {
            let agree =
                |rep: Rep| wire::agree(self.context.endpoint.offer(Default::default()), rep.block);
            let terms = rep.map_or(Err(Cause::InvalidRep), |rep| {
                agree(rep).map_err(Cause::Mismatch)
            });
            self.agreement = terms.unwrap_or_default();
            let valid = terms.is_ok();
            return Some((Event::Rep { valid }, terms.err()));
        }
        let withdrawal =
            || take_other(&self.pending.as_ref()?.id).map(|_| (Event::ReqWithdrawn, None));
        current
            .and_then(take_other)
            .or_else(withdrawal)
            .or_else(|| self.next_lookup_result())
    }

    fn next_lookup_result(&mut self) -> Option<CausedEvent> {
        match self.lookup.take_if(|l| l.is_finished())?.finish() {
            Ok(route) => {
                self.path
                    .iter_mut()
                    .for_each(|path| path.remote_lid = route.remote_lid());
                self.route = Some(route);
            }
            Err(error) => {
                self.context.stats.lock().count_failed_lookup();
                return Some((Event::LookupFailed, Some(Cause::NoRoute(error))));
            }
        }
        Some((Event::Resolved, None))
    }

    /// Tells the CM that the peer's data has overtaken its RTU.
    pub(super) fn notify_established(&self) {
        let _ = self.current().and_then(ConnectionId::notify_established);
    }

    pub(super) fn send_req(&mut self, qp: &QueuePair, channel: &Channel) -> Result {
        self.note_pkey(self.path.ok_or(EINVAL)?.pkey);
        let (context, endpoint) = (&self.context, &self.context.endpoint);
        let route = self.route.take().ok_or(EINVAL)?;
        let private = wire::Req {
            index: context.id.index,
            job_key: endpoint.key,
            uid: endpoint.quota.uid(),
            block: self.offer(channel),
        };
        let req = ReqParams {
            service_id: endpoint.settings.service_id,
            retry_count: wire::RETRY_COUNT,
            offer: qp_offer(wire::RNR_RETRY_COUNT),
            response_timeout: wire::CM_RESPONSE_TIMEOUT,
            max_cm_retries: wire::MAX_CM_RETRIES,
            data: &private.encode(),
        };
        let events = CmEvents::new(&context.stats, context.waker.clone())?;
        self.current = Some(ConnectionId::connect(events, &route, qp, req)?);
        self.count(Ok(()), CmEventKind::Req)
    }

    fn start_receiving(&self, channel: &Channel) -> Result {
        let ranks_behind = self.agreement.ranks_behind.map(RankSet);
        channel.start_receiving(self.agreement.send_window, ranks_behind)
    }

    pub(super) fn accept_rep(&self, qp: &QueuePair, channel: &Channel) -> Result {
        self.current()?.ready_to_receive(qp, None, QP_POLICY)?;
        self.start_receiving(channel)?;
        self.ready_to_send(qp)?;
        self.count(self.current()?.send_rtu(), CmEventKind::Rtu)
    }

    /// Puts `req` in the pending slot. An older one there is told to try again.
    pub(super) fn set_pending(&mut self, req: InboundReq) {
        self.reject_req(RejReason::Reconnecting, true);
        self.pending = Some(req);
    }

    pub(super) fn accept_req(&mut self, qp: &QueuePair, channel: &Channel) -> Result {
        let req = self.pending.take().ok_or(EPIPE)?;
        self.agreement = req.agreement;
        self.note_pkey(req.pkey);
        self.current = Some(req.id);
        let id = self.current()?;
        let psn = Psn::random();
        id.ready_to_receive(qp, Some(psn), QP_POLICY)?;
        self.start_receiving(channel)?;
        let block = self.offer(channel).filter(|_| req.has_block);
        let sent = id.send_rep(
            qp,
            psn,
            qp_offer(req.rnr_retry_count),
            &Rep { block }.encode(),
        );
        self.count(sent, CmEventKind::Rep)
    }

    pub(super) fn ready_to_send(&self, qp: &QueuePair) -> Result {
        self.current()?.ready_to_send(qp, QP_POLICY)
    }

    /// Admits posts, on the terms of the current ID.
    pub(super) fn open(&self, channel: &Channel) {
        // First, so that whoever sees the new count finds the recovery counted.
        let turn = self.context.stats.lock().turn_on_opening();
        turn.inspect(|turn| turn.report(&self.context));
        let mut stats = self.context.stats.lock();
        stats.opened(&self.context, channel.open(), self.agreement);
    }

    fn send_rej_on(&self, id: &ConnectionId<CmEvents>, reason: RejReason, recoverable: bool) {
        let sent = id.send_rej(reason.cm_code().into(), &Rej::encode(reason, recoverable));
        let _ = self.count(sent, CmEventKind::Rej);
    }

    pub(super) fn reject_req(&mut self, reason: RejReason, recoverable: bool) {
        if let Some(req) = self.pending.take() {
            self.send_rej_on(&req.id, reason, recoverable);
        }
    }

    pub(super) fn drop_req(&mut self) {
        self.pending = None;
    }

    pub(super) fn send_rej(&self, reason: RejReason, recoverable: bool) {
        if let Some(id) = &self.current {
            self.send_rej_on(id, reason, recoverable);
        }
    }

    pub(super) fn send_dreq(&self, reason: DreqReason, recoverable: bool) {
        let data = Dreq::encode(reason, recoverable);
        let sent = self.current().and_then(|id| id.send_dreq(&data));
        let _ = self.count(sent, CmEventKind::Dreq);
    }

    pub(super) fn send_drep(&self) {
        let sent = self.current().and_then(ConnectionId::send_drep);
        let _ = self.count(sent, CmEventKind::Drep);
    }

    pub(super) fn destroy_id(&mut self) {
        self.current = None;
        self.agreement = Agreement::default();
        self.pkey = None;
    }
}
