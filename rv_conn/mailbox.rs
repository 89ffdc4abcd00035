// SPDX-License-Identifier: GPL-2.0

//! What others leave for a lane's work item. Nothing is queued, so nothing can be flooded.

use super::{
    record::Record,
    wire::{Agreement, Dreq, Rej, Rep},
    Cause,
};
use crate::abstractions::{
    actor::Waker,
    rdma::{
        cm::{self, ConnectionId},
        path::Path,
    },
};
use kernel::{
    prelude::*,
    sync::{new_spinlock, Arc, SpinLock},
};

/// News for the lane as a whole.
#[derive(Default)]
pub(super) struct Mail {
    pub(super) path: Option<Path>,
    pub(super) port_down: bool,
    pub(super) port_up: bool,
    pub(super) fatal: Option<Cause>,
    pub(super) req: Option<InboundReq>,
    /// Stays set, and keeps further REQs out.
    pub(super) close: bool,
}

/// A REQ that has matched a lane. Dropping sleeps.
pub(super) struct InboundReq {
    pub(super) id: ConnectionId<Mailbox>,
    pub(super) agreement: Agreement,
    pub(super) has_block: bool,
    pub(super) rnr_retry_count: u8,
}

/// An event of one CM ID, with its private data decoded.
pub(super) enum Message {
    /// `None` if it is invalid.
    Rep(Option<Rep>),
    Rtu,
    Rej {
        code: u16,
        rej: Rej,
    },
    Dreq(Dreq),
    Unanswered,
}

/// The events of one CM ID. The CM reports each kind at most once, and in the order of [`Message`].
#[pin_data]
pub(super) struct Mailbox {
    #[pin]
    messages: SpinLock<[Option<Message>; 5]>,
    record: Arc<Record>,
    lane: Waker,
}

impl Mailbox {
    pub(super) fn new(record: &Arc<Record>, lane: Waker) -> Result<Pin<KBox<Self>>> {
        let mailbox = pin_init!(Self {
            messages <- new_spinlock!([const { None }; 5]),
            record: record.clone(),
            lane,
        });
        KBox::pin_init(mailbox, GFP_KERNEL_ACCOUNT)
    }

    /// Takes the oldest message.
    pub(super) fn take(&self) -> Option<Message> {
        self.messages.lock().iter_mut().find_map(Option::take)
    }

    fn put(&self, message: Message) {
        let [rep, rtu, rej, dreq, unanswered] = &mut *self.messages.lock();
        let place = match message {
            Message::Rep(_) => rep,
            Message::Rtu => rtu,
            Message::Rej { .. } => rej,
            Message::Dreq(_) => dreq,
            Message::Unanswered => unanswered,
        };
        *place = Some(message);
        self.lane.wake();
    }

    fn count(&self, event: &cm::Event<'_>) {
        use cm::Event::*;

        let mut facts = self.record.lock();
        match event {
            ReqUnanswered => facts.received(c"REQ_TIMEOUT", |s| &mut s.req_error),
            Rep { .. } => facts.received(c"REP", |s| &mut s.rep_recv),
            RepUnanswered => facts.received(c"REP_TIMEOUT", |s| &mut s.rep_error),
            Rtu => facts.received(c"RTU", |s| &mut s.rtu_recv),
            Established => facts.received(c"ESTABLISHED", |s| &mut s.established),
            Rej { .. } => facts.received(c"REJ", |s| &mut s.rej_recv),
            Dreq { .. } => facts.received(c"DREQ", |s| &mut s.dreq_recv),
            DreqUnanswered => facts.received(c"DREQ_TIMEOUT", |s| &mut s.dreq_error),
            Drep => facts.received(c"DREP", |s| &mut s.drep_recv),
            TimewaitOver => facts.received(c"TIMEWAIT_EXIT", |s| &mut s.timewait),
            Mra => facts.received(c"MRA", |s| &mut s.mra_recv),
            LapUnanswered => facts.received(c"LAP_TIMEOUT", |s| &mut s.lap_error),
            Lap => facts.received(c"LAP", |s| &mut s.lap_recv),
            Apr => facts.received(c"APR", |s| &mut s.apr_recv),
            Other => facts.received(c"UNKNOWN", |s| &mut s.unexp_event),
        }
    }
}

impl cm::Handler for Mailbox {
    fn event(&self, event: cm::Event<'_>) {
        self.count(&event);
        self.put(match event {
            cm::Event::Rep { uses_srq, data } => {
                Message::Rep(Rep::decode(data).filter(|_| !uses_srq))
            }
            cm::Event::Rtu | cm::Event::Established => Message::Rtu,
            cm::Event::Rej { code, data } => Message::Rej {
                code: code as u16,
                rej: Rej::decode(code as u16, data),
            },
            cm::Event::Dreq { data } => Message::Dreq(Dreq::decode(data)),
            cm::Event::ReqUnanswered | cm::Event::RepUnanswered => Message::Unanswered,
            _ => return,
        });
    }
}
