// SPDX-License-Identifier: GPL-2.0

//! A model check of the real send queue and credits: two ranks that share one lane.
//!
//! The moves do what `rv_rdma/channel` does under the lane's lock. The peer receives each write as
//! it completes, and its grants arrive at any later time.

use std::collections::VecDeque;

use stateright::{Model, Property};

use crate::checker::{bound, refute, verify};
use crate::credits::{window, Receives, SendCredits};
use crate::fair_queue::{Search, Spare};
use crate::send_queue::{Admission, Room, SendLimits, SendQueue};

const ONE_EVENT: &str = "each accepted write gets one event, and is sent at most once";
const CONSISTENT: &str = "a write is sent only under the count that its post returned";
const BARRIER: &str = "all writes of a count have ended when it rises";
const PROGRESS: &str = "a rank that stays sees a bad event only if the count is going to rise";
const DEPTH: &str = "a post is refused for room exactly when q_depth writes are unfinished";
const SHALLOW: &str = "the QP has no more than its depth, its bytes and its credits allow";
const ORDERED: &str = "the writes of one rank are sent in their order";
const CLOSE: &str = "a rank that has closed has no write waiting";
const NO_CREDITS: &str = "writes wait for a grant alone";
const OVERTAKES: &str = "a write overtakes another rank's";

/// Receives at the peer, for a window of 3.
const RECEIVES: u16 = 19;
/// The length of each rank's writes. One of the long ones fills the QP's bytes.
const LENGTHS: [u32; 2] = [4096, 1];
const LIMITS: SendLimits = SendLimits {
    accepted: 4,
    on_qp: Room {
        writes: 2,
        bytes: 4096,
    },
};

/// A way to misuse the queue.
#[derive(Clone, Copy, PartialEq)]
enum Defect {
    WaitingWritesOutliveTheQp,
    GrantsStartNoWrite,
    PostsJumpTheQueue,
    EndsAreNotCounted,
    CloseLeavesItsWrites,
    CloseTakesAllWrites,
}

#[derive(Clone, Copy)]
struct SendQueueModel {
    /// How many each rank posts.
    writes: u8,
    failures: u8,
    defect: Option<Defect>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct Write {
    rank: usize,
    count: u8,
    sent: u8,
    events: u8,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Lane {
    /// All that have been accepted. The queues hold indexes into this.
    writes: Vec<Write>,
    queue: SendQueue<usize>,
    qp: VecDeque<usize>,
    credits: SendCredits,
    peer: Receives,
    grant: Option<u32>,
    count: u8,
    has_failed: bool,
    closed: [bool; 2],
    /// The first property that a move has broken.
    broken: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Move {
    Post(usize),
    Close(usize),
    Complete,
    GrantArrives,
    Fail,
    /// The lane's work item ends one waiting write of a QP that has drained.
    FlushWaiting,
    Reconnect,
}

impl Lane {
    fn require(&mut self, property: &'static str, holds: bool) {
        self.broken = self.broken.or((!holds).then_some(property));
    }

    fn unfinished(&self) -> usize {
        self.writes.iter().filter(|write| write.events == 0).count()
    }

    fn is_waiting(write: &Write) -> bool {
        write.sent == 0 && write.events == 0
    }

    fn send(&mut self, index: usize) {
        let Write { rank, count, .. } = self.writes[index];
        let mut earlier = self.writes[..index].iter();
        let in_order = !earlier.any(|write| write.rank == rank && Self::is_waiting(write));
        let bytes: u32 = self.qp.iter().map(|i| LENGTHS[self.writes[*i].rank]).sum();
        let Room {
            writes,
            bytes: most_bytes,
        } = LIMITS.on_qp;
        self.require(
            SHALLOW,
            self.qp.len() < writes as usize && u64::from(bytes) < most_bytes,
        );
        self.require(CONSISTENT, count == self.count && !self.has_failed);
        self.require(ORDERED, in_order);
        self.writes[index].sent += 1;
        self.qp.push_back(index);
    }

    fn send_waiting(&mut self) {
        while let Some(index) = (!self.has_failed)
            .then(|| self.queue.next(&mut self.credits))
            .flatten()
        {
            self.send(index);
        }
    }

    fn end_badly(&mut self, index: usize) {
        self.writes[index].events += 1;
        self.require(
            PROGRESS,
            self.has_failed || self.closed[self.writes[index].rank],
        );
    }

    fn take_back(&mut self, search: &mut Search, rank: Option<usize>) -> bool {
        let wanted = |index: &usize| rank.is_none_or(|rank| self.writes[*index].rank == rank);
        let taken = self.queue.take_back(search, wanted);
        taken.inspect(|index| self.end_badly(*index)).is_some()
    }

    fn peer_replenishes(&mut self) {
        self.peer.take_repost();
        self.grant = self.grant.or(self.peer.take_grant());
    }
}

impl SendQueueModel {
    fn has(&self, defect: Defect) -> bool {
        self.defect == Some(defect)
    }

    fn post(&self, lane: &mut Lane, rank: usize) {
        let (index, len) = (lane.writes.len(), LENGTHS[rank]);
        let admission = lane.queue.admit(rank as u32, &lane.credits);
        let is_full = matches!(admission, Admission::Full);
        if let Admission::Wait(bytes) = admission {
            let is_own = |write: &Write| write.rank == rank && Lane::is_waiting(write);
            lane.require(ORDERED, bytes == 0 || lane.writes.iter().any(is_own));
        }
        lane.require(
            DEPTH,
            is_full == (lane.unfinished() == LIMITS.accepted as usize),
        );
        if is_full {
            return;
        }
        lane.writes.push(Write {
            rank,
            count: lane.count,
            sent: 0,
            events: 0,
        });
        let jumps = self.has(Defect::PostsJumpTheQueue) && lane.qp.len() < 2;
        if let Admission::Post(mut room) = admission {
            room.take(len);
            lane.require(SHALLOW, room.writes < lane.credits.available());
        }
        if jumps || matches!(admission, Admission::Post(_)) {
            lane.queue.on_posted(len, &mut lane.credits);
            lane.send(index);
        } else {
            lane.queue
                .push(rank as u32, len, index, Spare::new(()).unwrap());
        }
    }

    fn complete(&self, lane: &mut Lane, index: usize) {
        if !self.has(Defect::EndsAreNotCounted) {
            lane.queue.on_ended(LENGTHS[lane.writes[index].rank]);
        }
        if lane.has_failed {
            return lane.end_badly(index);
        }
        lane.writes[index].events += 1;
        if lane.writes[index].rank == 0 {
            lane.peer.note_long_write();
        }
        lane.peer.on_write();
        lane.peer_replenishes();
        lane.send_waiting();
    }

    /// The move of a failed lane whose QP has drained.
    fn recovery_move(&self, lane: &Lane) -> Move {
        match lane.queue.waiting() == 0 || self.has(Defect::WaitingWritesOutliveTheQp) {
            true => Move::Reconnect,
            false => Move::FlushWaiting,
        }
    }

    /// The moves that the system is bound to make sooner or later.
    fn sure_moves(&self, lane: &Lane) -> impl Iterator<Item = Move> {
        let moves = [
            (!lane.qp.is_empty(), Move::Complete),
            (lane.grant.is_some() && !lane.has_failed, Move::GrantArrives),
            (
                lane.qp.is_empty() && lane.has_failed,
                self.recovery_move(lane),
            ),
        ];
        moves.into_iter().filter(|m| m.0).map(|m| m.1)
    }
}

impl Model for SendQueueModel {
    type State = Lane;
    type Action = Move;

    fn init_states(&self) -> Vec<Lane> {
        vec![Lane {
            writes: Vec::new(),
            queue: SendQueue::new(LIMITS),
            qp: VecDeque::new(),
            credits: SendCredits::new(Some(window(RECEIVES))),
            peer: Receives::new(RECEIVES, true),
            grant: None,
            count: 0,
            has_failed: false,
            closed: [false; 2],
            broken: None,
        }]
    }

    fn actions(&self, lane: &Lane, moves: &mut Vec<Move>) {
        moves.extend(self.sure_moves(lane));
        for rank in (0..2).filter(|rank| !lane.closed[*rank]) {
            let posted = lane.writes.iter().filter(|write| write.rank == rank);
            if posted.count() < self.writes.into() && !lane.has_failed {
                moves.push(Move::Post(rank));
            }
            moves.extend((lane.closed == [false; 2]).then_some(Move::Close(rank)));
        }
        moves.extend((!lane.has_failed && lane.count < self.failures).then_some(Move::Fail));
    }

    fn next_state(&self, before: &Lane, what: Move) -> Option<Lane> {
        let mut lane = before.clone();
        match what {
            Move::Post(rank) => self.post(&mut lane, rank),
            Move::Close(rank) => {
                lane.closed[rank] = true;
                let whose = (!self.has(Defect::CloseTakesAllWrites)).then_some(rank);
                let mut search = Search::default();
                while !self.has(Defect::CloseLeavesItsWrites) && lane.take_back(&mut search, whose)
                {
                }
            }
            Move::Complete => {
                let index = lane.qp.pop_front()?;
                self.complete(&mut lane, index);
            }
            Move::GrantArrives => {
                lane.credits.on_grant(lane.grant.take()?);
                lane.peer.on_grant_sent();
                lane.peer_replenishes();
                if !self.has(Defect::GrantsStartNoWrite) {
                    lane.send_waiting();
                }
            }
            Move::Fail => lane.has_failed = true,
            Move::FlushWaiting => {
                lane.take_back(&mut Search::default(), None);
            }
            Move::Reconnect => {
                let Lane { credits, peer, .. } = self.init_states().pop()?;
                (lane.credits, lane.peer, lane.grant) = (credits, peer, None);
                (lane.count, lane.has_failed) = (lane.count + 1, false);
                lane.send_waiting();
            }
        }
        Some(lane)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            // Every move uses something up, so each run reaches a state with no sure move.
            Property::<Self>::always(ONE_EVENT, |model, lane| {
                let at_most_once = |write: &Write| write.sent <= 1 && write.events <= 1;
                lane.writes.iter().all(at_most_once)
                    && (lane.unfinished() == 0 || model.sure_moves(lane).next().is_some())
            }),
            Property::<Self>::always(BARRIER, |_, lane| {
                lane.writes
                    .iter()
                    .all(|write| write.count == lane.count || write.events != 0)
            }),
            Property::<Self>::always(CLOSE, |_, lane| {
                !lane
                    .writes
                    .iter()
                    .any(|write| lane.closed[write.rank] && Lane::is_waiting(write))
            }),
            Property::<Self>::always(CONSISTENT, |_, lane| lane.broken != Some(CONSISTENT)),
            Property::<Self>::always(PROGRESS, |_, lane| lane.broken != Some(PROGRESS)),
            Property::<Self>::always(DEPTH, |_, lane| lane.broken != Some(DEPTH)),
            Property::<Self>::always(SHALLOW, |_, lane| lane.broken != Some(SHALLOW)),
            Property::<Self>::always(ORDERED, |_, lane| lane.broken != Some(ORDERED)),
            Property::<Self>::sometimes(NO_CREDITS, |_, lane| {
                lane.queue.waits_for_grant() && !lane.has_failed
            }),
            Property::<Self>::sometimes(OVERTAKES, |_, lane| {
                let mut later = lane
                    .writes
                    .iter()
                    .skip_while(|write| !Lane::is_waiting(write));
                later.any(|write| write.sent != 0)
            }),
        ]
    }
}

const USUAL: SendQueueModel = SendQueueModel {
    writes: 4,
    failures: 1,
    defect: None,
};

#[test]
fn holds_across_failures_and_a_close() {
    let larger = SendQueueModel {
        writes: 5,
        failures: 2,
        ..USUAL
    };
    verify("send queue", bound(USUAL, larger));
}

#[test]
fn each_property_fails_when_the_queue_is_misused() {
    for (property, defect) in [
        (ONE_EVENT, Defect::GrantsStartNoWrite),
        (CONSISTENT, Defect::WaitingWritesOutliveTheQp),
        (BARRIER, Defect::WaitingWritesOutliveTheQp),
        (PROGRESS, Defect::CloseTakesAllWrites),
        (DEPTH, Defect::EndsAreNotCounted),
        (SHALLOW, Defect::PostsJumpTheQueue),
        (ORDERED, Defect::PostsJumpTheQueue),
        (CLOSE, Defect::CloseLeavesItsWrites),
    ] {
        let defect = Some(defect);
        refute(property, SendQueueModel { defect, ..USUAL });
    }
}
