// SPDX-License-Identifier: GPL-2.0

//! The events of one CM ID, kept for the lane's work item.

use super::{
    events::Event,
    stats::LaneStats,
    wire::{Dreq, DreqReason, Rej, Rep},
    Cause,
};
use crate::abstractions::{
    actor::Waker,
    rdma::cm::{self, CmEvent, CmEventKind as Kind},
};
use kernel::{
    prelude::*,
    sync::{new_spinlock, Arc, SpinLock},
};

/// An event, and the trouble that it stands for.
pub(super) type CausedEvent = (Event, Option<Cause>);

/// What the CM has reported. It reports each of these at most once, and in this order.
#[derive(Default)]
pub(super) struct Reported {
    /// The inner `None` is an invalid REP.
    pub(super) rep: Option<Option<Rep>>,
    pub(super) others: [Option<CausedEvent>; 5],
}

/// The handler of one CM ID.
#[pin_data]
pub(super) struct CmEvents {
    #[pin]
    pub(super) reported: SpinLock<Reported>,
    stats: Arc<SpinLock<LaneStats>>,
    lane: Waker,
}

impl CmEvents {
    pub(super) fn new(stats: &Arc<SpinLock<LaneStats>>, lane: Waker) -> Result<Pin<KBox<Self>>> {
        let events = pin_init!(Self {
            reported <- new_spinlock!(Reported::default()),
            stats: stats.clone(),
            lane,
        });
        KBox::pin_init(events, GFP_KERNEL_ACCOUNT)
    }
}

impl cm::Handler for CmEvents {
    fn event(&self, event: CmEvent<'_>) {
        self.stats.lock().count_received(event.kind);
        let Reported { rep, others } = &mut *self.reported.lock();
        let [rtu, rej, dreq, unanswered, dreq_ended] = others;
        match event.kind {
            Kind::Rep => *rep = Some(Rep::decode(event.data).filter(|_| !event.uses_srq)),
            Kind::Rtu | Kind::Established => *rtu = Some((Event::Rtu, None)),
            Kind::Rej => {
                let code = event.reject_code as u16;
                let message = Rej::decode(code, event.data);
                let (reason, recoverable) = (message.reason, message.recoverable);
                *rej = Some((
                    Event::Rej { recoverable },
                    Some(Cause::Rejected(code, reason)),
                ));
            }
            Kind::Dreq => {
                let message = Dreq::decode(event.data);
                let event = match (message.reason, message.recoverable) {
                    (Some(DreqReason::Close), false) => Event::PeerClosed,
                    (_, recoverable) => Event::Dreq { recoverable },
                };
                *dreq = Some((event, Some(Cause::Disconnected(message.reason))));
            }
            Kind::ReqUnanswered | Kind::RepUnanswered => {
                *unanswered = Some((Event::Unanswered, Some(Cause::Unanswered)));
            }
            Kind::Drep | Kind::DreqUnanswered => *dreq_ended = Some((Event::DreqEnded, None)),
            _ => return,
        }
        self.lane.wake();
    }
}
