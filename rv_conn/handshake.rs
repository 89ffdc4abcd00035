// SPDX-License-Identifier: GPL-2.0

//! A lane's dealings with the connection manager: its lookup, its CM IDs and its messages.

use super::{
    mailbox::{InboundReq, Mailbox, Message},
    record::{Counter, Record},
    wire::{self, Agreement, Dreq, DreqReason, Rej, RejReason, Rep},
    Cause, Endpoint, PeerId,
};
use crate::{
    abstractions::{
        actor::Waker,
        rdma::{
            cm::{self, ConnectionId, Psn},
            path::Path,
            qp::QueuePair,
            route::{Lookup, Route},
        },
    },
    rv_rdma::Channel,
};
use kernel::{fmt, prelude::*, sync::Arc};

/// 5.12 ms. The reference leaves it at 655 ms, which turns a busy moment into a stall.
const MIN_RNR_TIMER: u8 = 18;

/// Which lane this is, and how it is reached.
pub(super) struct Context {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) peer: PeerId,
    pub(super) index: u8,
    pub(super) record: Arc<Record>,
    pub(super) waker: Waker,
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.endpoint.address.device();
        f.write_fmt(fmt!("{device}: peer {} lane {}", self.peer, self.index))
    }
}

/// Everything here sleeps.
pub(super) struct Handshake {
    pub(super) context: Context,
    /// A client's, from CONN_CONNECT on.
    pub(super) path: Option<Path>,
    lookup: Option<Lookup>,
    route: Option<Route>,
    current: Option<ConnectionId<Mailbox>>,
    pending: Option<InboundReq>,
    /// The terms of the current ID.
    agreement: Agreement,
    /// A recoverable DREQ on the current ID that waits for the port.
    owed_dreq: Option<DreqReason>,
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
            owed_dreq: None,
        }
    }

    pub(super) fn agreement(&self) -> Agreement {
        self.agreement
    }

    fn current(&self) -> Result<&ConnectionId<Mailbox>> {
        self.current.as_ref().ok_or(EPIPE)
    }

    /// Counts a message if it was sent.
    fn count(&self, sent: Result, message: &CStr, counter: Counter) -> Result {
        sent.inspect(|()| self.context.record.lock().sent(message, counter))
    }

    pub(super) fn start_lookup(&mut self, timeout_ms: u16) -> Result {
        let Context {
            endpoint,
            record,
            waker,
            ..
        } = &self.context;
        if endpoint.address.is_roce() {
            record.lock().lookup_started();
        }
        let path = self.path.ok_or(EINVAL)?;
        let lookup = Lookup::start(&endpoint.address, path, timeout_ms.into(), waker.clone());
        self.lookup = Some(lookup.inspect_err(|_| record.lock().lookup_failed())?);
        Ok(())
    }

    pub(super) fn cancel_lookup(&mut self) {
        self.lookup = None;
    }

    /// The outcome of the lookup, once there is one.
    pub(super) fn finish_lookup(&mut self) -> Option<Result> {
        let route = self.lookup.take_if(|l| l.is_finished())?.finish();
        let route = route.inspect_err(|_| self.context.record.lock().lookup_failed());
        Some(route.map(|route| self.route = Some(route)))
    }

    /// The next event of the current ID.
    pub(super) fn take_message(&self) -> Option<Message> {
        self.current.as_ref()?.handler().take()
    }

    /// Tells the CM that the peer's data has overtaken its RTU.
    pub(super) fn notify_established(&self) {
        let _ = self.current().and_then(ConnectionId::notify_established);
    }

    pub(super) fn send_req(&mut self, qp: &QueuePair) -> Result {
        let Context {
            endpoint,
            index,
            record,
            waker,
            ..
        } = &self.context;
        let route = self.route.take().ok_or(EINVAL)?;
        let private = wire::Req {
            index: *index,
            job_key: endpoint.key,
            uid: endpoint.account.uid(),
            block: endpoint.offer(),
        };
        let req = cm::Req {
            service_id: endpoint.settings.service_id,
            retry_count: wire::RETRY_COUNT,
            rnr_retry_count: wire::RNR_RETRY_COUNT,
            response_timeout: wire::CM_RESPONSE_TIMEOUT,
            max_cm_retries: wire::MAX_CM_RETRIES,
            data: &private.encode(),
        };
        let mailbox = Mailbox::new(record, waker.clone())?;
        self.current = Some(ConnectionId::connect(mailbox, &route, qp, req)?);
        self.count(Ok(()), c"REQ", |stats| &mut stats.req_sent)
    }

    /// Settles the terms that a REP offers, or says what is wrong with it.
    pub(super) fn judge_rep(&mut self, rep: Option<Rep>) -> Result<(), Cause> {
        let offer = rep.ok_or(Cause::InvalidRep)?.block;
        let agreement = wire::agree(self.context.endpoint.offer(), offer);
        self.agreement = agreement.map_err(Cause::Mismatch)?;
        Ok(())
    }

    pub(super) fn accept_rep(&self, qp: &QueuePair, channel: &Channel) -> Result {
        self.current()?.ready_to_receive(qp, None, MIN_RNR_TIMER)?;
        channel.start_receiving(self.agreement.send_window)?;
        self.ready_to_send(qp)?;
        self.count(self.current()?.send_rtu(), c"RTU", |stats| {
            &mut stats.rtu_sent
        })
    }

    /// Puts `req` in the pending slot. An older one there is told to try again.
    pub(super) fn hold(&mut self, req: InboundReq) {
        self.reject_req(RejReason::Reconnecting, true);
        self.pending = Some(req);
    }

    /// Whether the peer has taken back the pending REQ.
    pub(super) fn take_withdrawal(&self) -> bool {
        let pending = self.pending.as_ref();
        pending.is_some_and(|req| req.id.handler().take().is_some())
    }

    pub(super) fn accept_req(&mut self, qp: &QueuePair, channel: &Channel) -> Result {
        let req = self.pending.take().ok_or(EPIPE)?;
        self.agreement = req.agreement;
        let id = &*self.current.insert(req.id);
        let psn = Psn::random();
        id.ready_to_receive(qp, Some(psn), MIN_RNR_TIMER)?;
        channel.start_receiving(self.agreement.send_window)?;
        let block = self.context.endpoint.offer().filter(|_| req.has_block);
        let sent = id.send_rep(qp, psn, req.rnr_retry_count, &Rep { block }.encode());
        self.count(sent, c"REP", |stats| &mut stats.rep_sent)
    }

    pub(super) fn ready_to_send(&self, qp: &QueuePair) -> Result {
        self.current()?.ready_to_send(qp, wire::RETRY_COUNT)
    }

    fn send_rej_on(&self, id: &ConnectionId<Mailbox>, reason: RejReason, recoverable: bool) {
        let sent = id.send_rej(reason.cm_code().into(), &Rej::encode(reason, recoverable));
        let _ = self.count(sent, c"REJ", |stats| &mut stats.rej_sent);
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

    /// A recoverable DREQ is kept while the port cannot send. The peer would never get it, and
    /// soft-RoCE would lose the QP that carries all of the port's CM messages.
    pub(super) fn send_dreq(&mut self, reason: DreqReason, recoverable: bool) {
        let must_wait = recoverable && !self.context.endpoint.address.can_send();
        self.owed_dreq = must_wait.then_some(reason);
        if must_wait {
            return;
        }
        let data = Dreq::encode(reason, recoverable);
        let sent = self.current().and_then(|id| id.send_dreq(&data));
        let _ = self.count(sent, c"DREQ", |stats| &mut stats.dreq_sent);
    }

    /// Whether a DREQ is being kept. Destroying the ID would send a final one in its place.
    pub(super) fn owes_dreq(&self) -> bool {
        self.owed_dreq.is_some()
    }

    /// Sends that DREQ, if the port is back.
    pub(super) fn send_owed_dreq(&mut self) {
        if let Some(reason) = self.owed_dreq {
            self.send_dreq(reason, true);
        }
    }

    pub(super) fn send_drep(&self) {
        let sent = self.current().and_then(ConnectionId::send_drep);
        let _ = self.count(sent, c"DREP", |stats| &mut stats.drep_sent);
    }

    pub(super) fn destroy_id(&mut self) {
        self.current = None;
        self.owed_dreq = None;
        self.agreement = Agreement::default();
    }
}
