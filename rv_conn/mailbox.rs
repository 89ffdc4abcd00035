// SPDX-License-Identifier: GPL-2.0

//! What others leave for a lane's work item. Nothing is queued, so nothing can be flooded.

use super::{
    record::{bump, Record},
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

        let stats = &mut self.record.lock().stats;
        bump(match event {
            ReqUnanswered => &mut stats.req_error,
            Rep { .. } => &mut stats.rep_recv,
            RepUnanswered => &mut stats.rep_error,
            Rtu => &mut stats.rtu_recv,
            Established => &mut stats.established,
            Rej { .. } => &mut stats.rej_recv,
            Dreq { .. } => &mut stats.dreq_recv,
            DreqUnanswered => &mut stats.dreq_error,
            Drep => &mut stats.drep_recv,
            TimewaitOver => &mut stats.timewait,
            Mra => &mut stats.mra_recv,
            LapUnanswered => &mut stats.lap_error,
            Lap => &mut stats.lap_recv,
            Apr => &mut stats.apr_recv,
            Other => &mut stats.unexp_event,
        });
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
