// SPDX-License-Identifier: GPL-2.0

//! One end of a lane: a machine, and an executor that keeps the contract of `machine.rs` and notes
//! every action that does not fit what the lane holds.

use std::mem::{replace, take};

use super::cm::{self, Channel, Cm, Id, IdState, Kind};
use super::reference::Reference;
use super::{Move, Node, Reader, Stepper, Timer, Verdict, QP_FAILED, RELEASED};
use crate::events::{self, Action, Condition, Event, State};
use crate::machine::Machine;
use crate::wire::Role;

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) enum Implementation {
    Ours(Machine),
    Reference(Reference),
}

impl Implementation {
    pub(super) fn new(role: Role, node: Node) -> Self {
        match node {
            Node::Ours | Node::OursWithoutFeatures => Self::Ours(Machine::new(role, true)),
            Node::OursWithoutRecovery => Self::Ours(Machine::new(role, false)),
            Node::Reference => Self::Reference(Reference::new(role)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum QpState {
    Fresh,
    /// Named in a REQ, but still in RESET.
    Offered,
    Receiving,
    Sending,
    Failed,
    Flushing,
    Flushed,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct Qp {
    number: u8,
    state: QpState,
    peer: Option<u8>,
    /// A barrier notice has been posted on it.
    has_notice: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct End {
    pub(super) role: Role,
    implementation: Implementation,
    pub(super) cm: Cm,
    qp: Option<Qp>,
    pub(super) qps_made: u8,
    /// The connection count, up to 2.
    pub(super) count: u8,
    open: bool,
    looking_up: bool,
    port_is_down: bool,
    /// The rank for which events of a flushed QP are held.
    reader: Option<Reader>,
    /// The number of the oldest such QP, or 0.
    held_from: u8,
    /// Both ends keep the barrier for each rank.
    has_features: bool,
    /// A bit for each QP whose REQ or REP has named a rank that is behind.
    named_ranks: u32,
    /// While the peer's ranks are behind, the last of its QPs on which writes from here have failed.
    awaits_notice_for: Option<u8>,
    /// A write has arrived at the peer, and has not completed here.
    has_unacknowledged: bool,
    deadline_ignores_readers: bool,
    /// The peer's QP that the last writes from here went to.
    last_target: Option<u8>,
    /// A connected QP was destroyed before its events were in their rings.
    events_missing: bool,
}

/// What a move at one end can see and touch beyond that end.
pub(super) struct Surroundings<'a> {
    pub(super) peer: &'a End,
    pub(super) channel: &'a mut Channel,
    pub(super) verdict: &'a mut Verdict,
    pub(super) is_fault: bool,
    /// How many fallible actions succeed before one fails. `None` once it has.
    pub(super) failing: Option<u8>,
    pub(super) stepper: Stepper,
}

impl Surroundings<'_> {
    fn require(&mut self, condition: bool, misuse: &'static str) {
        if !condition {
            self.verdict.misuse.get_or_insert(misuse);
        }
    }

    /// Gives the outcome of a fallible action.
    fn attempt(&mut self) -> Option<()> {
        let fails = self.failing == Some(0);
        self.failing = self.failing.and_then(|left| left.checked_sub(1));
        (!fails).then_some(())
    }
}

impl End {
    pub(super) fn new(
        role: Role,
        implementation: Implementation,
        has_features: bool,
        deadline_ignores_readers: bool,
    ) -> Self {
        let mut end = Self {
            role,
            implementation,
            cm: Cm::default(),
            qp: None,
            qps_made: 0,
            count: 0,
            open: false,
            looking_up: false,
            port_is_down: false,
            reader: None,
            held_from: 0,
            has_features,
            named_ranks: 0,
            awaits_notice_for: None,
            has_unacknowledged: false,
            deadline_ignores_readers,
            last_target: None,
            events_missing: false,
        };
        end.create_qp();
        end
    }

    pub(super) fn state(&self) -> State {
        match &self.implementation {
            Implementation::Ours(machine) => machine.state(),
            Implementation::Reference(reference) => reference.state,
        }
    }

    fn is_reference(&self) -> bool {
        matches!(self.implementation, Implementation::Reference(_))
    }

    fn runs(&self, timer: events::Timer) -> bool {
        let is_forced = self.deadline_ignores_readers && timer == events::Timer::Deadline;
        match &self.implementation {
            Implementation::Ours(machine) => {
                machine.runs(timer) || (is_forced && machine.state() == State::Disconnecting)
            }
            Implementation::Reference(reference) => reference.runs(timer),
        }
    }

    fn stall_timer(&self) -> Option<events::Timer> {
        let timers = [events::Timer::Stall, events::Timer::StallRecheck];
        timers.into_iter().find(|timer| self.runs(*timer))
    }

    fn awaits(&self, condition: Condition) -> bool {
        matches!(&self.implementation, Implementation::Ours(machine) if machine.awaits(condition))
    }

    pub(super) fn is_flushing(&self) -> bool {
        self.qp_state() == Some(QpState::Flushing)
    }

    /// The reference drops what does not fit in a ring.
    pub(super) fn can_hold_events(&self) -> bool {
        !self.is_reference() && self.qp.is_some_and(|qp| qp.peer.is_some())
    }

    fn qp_state(&self) -> Option<QpState> {
        self.qp.map(|qp| qp.state)
    }

    fn qp_is_connected(&self) -> bool {
        matches!(self.qp_state(), Some(QpState::Receiving | QpState::Sending))
    }

    pub(super) fn is_open(&self) -> bool {
        self.open && self.state() == State::Connected && self.awaits_notice_for.is_none()
    }

    pub(super) fn is_looking_up(&self) -> bool {
        self.looking_up
    }

    pub(super) fn qp_can_fail(&self) -> bool {
        self.qp_is_connected()
    }

    /// Tells whether a write from here would arrive.
    pub(super) fn reaches(&self, peer: &End) -> bool {
        let paired = |(ours, theirs): (Qp, Qp)| {
            ours.peer == Some(theirs.number) && theirs.peer == Some(ours.number)
        };
        self.qp_state() == Some(QpState::Sending)
            && peer.qp_is_connected()
            && self.qp.zip(peer.qp).is_some_and(paired)
    }

    /// Tells whether the lane is over, or is a server that may wait for ever for its first client.
    pub(super) fn is_at_rest(&self) -> bool {
        match self.state() {
            State::Error | State::Closed => true,
            state => state == State::Waiting && self.count == 0,
        }
    }

    /// Tells whether the lane holds something that its state has no use for.
    pub(super) fn leaks(&self) -> bool {
        if self.is_reference() {
            return false;
        }
        let state = self.state();
        let is_finishing = self.runs(events::Timer::Finish) || self.runs(events::Timer::Linger);
        let is_over = state.is_final() && !is_finishing;
        let between_ids = !matches!(
            state,
            State::Connecting | State::Connected | State::Disconnecting
        );
        (self.looking_up && state != State::Resolving)
            || (self.open && state != State::Connected)
            || (self.runs(events::Timer::Deadline)
                && (state.is_final() || state == State::Connected))
            || (self.cm.current.is_some() && between_ids && !is_finishing)
            || (self.cm.pending.is_some() && (between_ids || state == State::Connected))
            || (self.qp.is_some() && is_over && (!self.is_flushing() || state == State::Closed))
    }

    pub(super) fn lacks_deadline(&self) -> bool {
        let recovering = match self.state() {
            State::Disconnecting => self.has_features || !self.awaits(Condition::EventsInRings),
            State::Delay { .. } => true,
            State::Waiting | State::Resolving | State::Connecting => self.qps_made > 1,
            _ => false,
        };
        recovering && !self.runs(events::Timer::Deadline)
    }

    pub(super) fn prompt_moves(&self, peer: &End, moves: &mut Vec<Move>) {
        let feed = |event| Move::Feed(self.role, event);
        let withdrawn = self.cm.pending.as_ref().is_some_and(Id::has_event);
        let met =
            |condition, holds: bool| (holds && self.awaits(condition), feed(Event::Met(condition)));
        let events_held = self.reader.is_some();
        let has_notice = peer.reaches(self) && peer.qp.is_some_and(|qp| qp.has_notice);
        let candidates = [
            (self.state() == State::Init, feed(Event::Connect)),
            (self.looking_up, feed(Event::Resolved)),
            (
                self.is_flushing(),
                feed(Event::Met(Condition::Flushed { events_held })),
            ),
            met(Condition::EventsInRings, !events_held),
            met(Condition::PortCanSend, !self.port_is_down),
            met(Condition::SendsEnded, !self.has_unacknowledged),
            (
                self.has_unacknowledged && self.reaches(peer),
                Move::TakeAck(self.role),
            ),
            (
                self.awaits_notice_for.is_some() && self.open && has_notice,
                Move::TakeBarrierNotice(self.role),
            ),
            met(
                Condition::QpFailed,
                self.qp_state() == Some(QpState::Failed),
            ),
            (self.cm.next_event().is_some(), Move::TakeCmEvent(self.role)),
            (!self.cm.arrived.is_empty(), Move::TakeReq),
            (withdrawn, Move::TakeWithdrawal),
        ];
        moves.extend(candidates.iter().filter(|c| c.0).map(|c| c.1));
    }

    pub(super) fn running_timers(&self, peer: &End) -> impl Iterator<Item = Timer> {
        let asking = self.cm.current.as_ref().filter(|id| id.awaits_answer());
        let resend_matters = asking.is_some_and(|id| peer.cm.would_take_resend(id));
        let unanswered = match self.role {
            Role::Client => Timer::ReqUnanswered,
            Role::Server => Timer::RepUnanswered,
        };
        let peer_waits_for_reader = !peer.has_features
            && peer.awaits(Condition::EventsInRings)
            && peer.reader == Some(Reader::Slow);
        let sending = self.open && self.qp_state() == Some(QpState::Sending);
        let timers = [
            (self.runs(events::Timer::Delay), Timer::Delay),
            (self.port_is_down, Timer::PortReturns),
            (self.runs(events::Timer::Finish), Timer::Finish),
            (self.runs(events::Timer::Linger), Timer::Linger),
            (
                self.stall_timer().is_some() && self.reader == Some(Reader::Stopped),
                Timer::Stall,
            ),
            (self.reader == Some(Reader::Slow), Timer::ReaderCatchesUp),
            (resend_matters, Timer::Resend),
            (sending && !self.reaches(peer), Timer::Heartbeat),
            // The model has no clock, by which the deadline would come after a few attempts.
            (asking.is_some() && !peer_waits_for_reader, unanswered),
            (self.runs(events::Timer::Deadline), Timer::Deadline),
        ];
        timers.into_iter().filter(|t| t.0).map(|t| t.1)
    }

    pub(super) fn make_move(&mut self, what: Move, around: &mut Surroundings) {
        match what {
            Move::Deliver(message) => {
                around.channel.remove(message);
                self.make_move(Move::Repeat(message), around);
            }
            Move::Repeat(message) => {
                let is_reference = self.is_reference();
                self.cm.receive(message, is_reference, around.channel);
            }
            Move::Lose(message) => around.channel.remove(message),
            Move::RejectAsStale(req) => {
                around.channel.remove(req);
                cm::reject_as_stale(req, around.channel);
                around.verdict.doomed |= around.peer.is_reference();
            }
            Move::TakeCmEvent(_) => {
                let event = self.current_id().take_event();
                self.feed(event, around);
            }
            Move::TakeRepAsInvalid => {
                self.current_id().take_event();
                self.feed(Event::Rep { valid: false }, around);
            }
            Move::TakeReq => {
                if let Some(mut older) = self.cm.pending.replace(self.cm.arrived.remove(0)) {
                    older.send_rej(true, around.channel);
                }
                self.feed(Event::Req, around);
            }
            Move::TakeWithdrawal => {
                self.cm.pending.as_mut().unwrap().take_event();
                self.feed(Event::ReqWithdrawn, around);
            }
            Move::Feed(_, event) => self.feed(event, around),
            Move::FlushWithEventsHeld(_, reader) => {
                if self.reader.replace(reader).is_none() {
                    self.held_from = self.qps_made;
                }
                self.feed(Event::Met(Condition::Flushed { events_held: true }), around);
            }
            Move::Fire(_, Timer::Delay) => self.expire(events::Timer::Delay, around),
            Move::Fire(_, Timer::Finish) => self.expire(events::Timer::Finish, around),
            Move::Fire(_, Timer::Linger) => self.expire(events::Timer::Linger, around),
            Move::Write(_) => self.has_unacknowledged = true,
            Move::TakeAck(_) => self.has_unacknowledged = false,
            Move::TakeBarrierNotice(_) => {
                around.verdict.barrier_broken |=
                    around.peer.holds_events_of(self.awaits_notice_for.take());
            }
            Move::Fire(_, Timer::Stall) => {
                self.expire(self.stall_timer().unwrap(), around);
                self.reader = self.reader.and(Some(Reader::NotCutOff));
            }
            Move::Fire(_, Timer::PortReturns) => self.feed(Event::PortUp, around),
            Move::Fire(_, Timer::ReaderCatchesUp) => self.forget_held_events(),
            Move::Fire(_, Timer::Resend) => self.current_id().resend(around.channel),
            Move::Fire(_, Timer::Heartbeat) => self.feed(QP_FAILED, around),
            Move::Fire(_, Timer::RepUnanswered | Timer::ReqUnanswered) => {
                self.current_id().give_up();
            }
            Move::Fire(_, Timer::Deadline) => {
                // Without the feature, nothing tells this end what its peer waits for.
                let peer_reads = around.peer.reader == Some(Reader::Slow);
                let is_known = self.reader.is_some() || (peer_reads && self.has_features);
                around.verdict.reader_blamed |=
                    is_known && !around.is_fault && !around.verdict.doomed;
                around.verdict.doomed |= peer_reads;
                self.expire(events::Timer::Deadline, around);
            }
        }
        // The reference decides inside the CM's callback.
        if self.is_reference() && !self.cm.arrived.is_empty() {
            self.make_move(Move::TakeReq, around);
        } else if self.is_reference() && self.cm.next_event().is_some() {
            self.make_move(Move::TakeCmEvent(self.role), around);
        }
    }

    fn expire(&mut self, timer: events::Timer, around: &mut Surroundings) {
        self.feed(Event::Expired(timer), around);
    }

    /// Tells whether events are held of the QP with this number, or of an earlier one.
    fn holds_events_of(&self, qp: Option<u8>) -> bool {
        self.reader.is_some() && Some(self.held_from) <= qp
    }

    fn name_ranks_behind(&mut self) {
        self.named_ranks |= u32::from(self.has_features && self.reader.is_some()) << self.qps_made;
    }

    fn forget_held_events(&mut self) {
        (self.reader, self.held_from) = (None, 0);
    }

    fn current_id(&mut self) -> &mut Id {
        self.cm.current.as_mut().unwrap()
    }

    fn set_qp_state(&mut self, state: QpState) {
        if let Some(qp) = &mut self.qp {
            qp.state = state;
        }
    }

    fn create_qp(&mut self) {
        self.qps_made += 1;
        self.qp = Some(Qp {
            number: self.qps_made,
            state: QpState::Fresh,
            peer: None,
            has_notice: false,
        });
    }

    fn feed(&mut self, event: Event, around: &mut Surroundings) {
        match event {
            Event::Resolved | Event::LookupFailed => self.looking_up = false,
            Event::PortDown => self.port_is_down = true,
            Event::PortUp => self.port_is_down = false,
            QP_FAILED => self.set_qp_state(QpState::Failed),
            Event::Met(Condition::Flushed { .. }) | Event::Expired(events::Timer::Flush) => {
                self.set_qp_state(QpState::Flushed);
            }
            _ => {}
        }
        around.verdict.doomed |= match event {
            RELEASED | Event::Fatal | Event::Rep { valid: false } => true,
            Event::Expired(events::Timer::Flush) => true,
            Event::Failed(Action::CreateQp) => true,
            Event::Failed(Action::StartLookup { .. } | Action::SendReq) => {
                !self.runs(events::Timer::Deadline)
            }
            _ => false,
        };
        let actions = match &mut self.implementation {
            Implementation::Ours(machine) => (around.stepper)(machine, event),
            Implementation::Reference(reference) => {
                let shares_id = self.cm.current.as_ref().is_some_and(|id| {
                    id.state == IdState::Established && around.peer.cm.knows(id.link.client)
                });
                around.verdict.doomed |= reference.is_known_to_fail(event, shares_id);
                reference.step(event)
            }
        };
        self.open &= !self.state().is_final();
        for action in actions {
            if self.perform(action, around).is_none() {
                return self.feed(Event::Failed(action), around);
            }
        }
        let knows_features = self.has_features && self.qp_is_connected();
        if let Implementation::Ours(machine) = &mut self.implementation {
            machine.commit(knows_features);
        }
    }

    /// Returns `None` if the action fails.
    fn perform(&mut self, action: Action, around: &mut Surroundings) -> Option<()> {
        match action {
            Action::StartLookup { .. } => {
                around.attempt()?;
                around.require(!replace(&mut self.looking_up, true), "second lookup");
            }
            Action::CancelLookup => around.require(take(&mut self.looking_up), "no lookup"),
            Action::SendHeartbeat | Action::SetBarrier => {}
            Action::SendBarrierNotice => self.qp.iter_mut().for_each(|qp| qp.has_notice = true),
            Action::CutOffStalledReaders => {
                if self.reader == Some(Reader::Stopped) {
                    self.forget_held_events();
                }
            }
            Action::CreateQp => {
                around.require(self.qp.is_none(), "second QP");
                around.attempt()?;
                self.create_qp();
            }
            Action::Flush => {
                let fits = self
                    .qp_state()
                    .is_some_and(|state| !matches!(state, QpState::Flushing | QpState::Flushed));
                around.require(fits, "nothing to drain");
                self.open = false;
                around.verdict.arrived_write_flushed |= take(&mut self.has_unacknowledged);
                self.set_qp_state(QpState::Flushing);
            }
            Action::DestroyQp => {
                let drained = self.qp_state() == Some(QpState::Flushed);
                around.require(drained, "no drained QP");
                self.events_missing |=
                    self.qp.take().is_some_and(|qp| qp.peer.is_some()) && !drained;
            }
            Action::Open => self.open(around),
            Action::SendReq => {
                self.require_unused(around);
                around.attempt()?;
                self.set_qp_state(QpState::Offered);
                self.name_ranks_behind();
                self.cm.current = Some(Id::send_req(self.qps_made, around.channel));
            }
            Action::AcceptReq | Action::RejectReq(..) | Action::DropReq => {
                let id = self.cm.pending.take();
                around.require(id.is_some(), "no pending ID");
                return id.map_or(Some(()), |id| self.answer_req(action, id, around));
            }
            Action::DestroyId => match self.cm.current.take() {
                Some(id) => id.destroy(around.channel),
                None => around.require(false, "no ID to destroy"),
            },
            _ if self.cm.current.is_none() => around.require(false, "no current ID"),
            Action::AcceptRep => {
                let Id { state, link, .. } = *self.current_id();
                (state == IdState::RepReceived).then(|| around.attempt())??;
                self.connect_qp(QpState::Sending, link.server);
                self.current_id()
                    .send(Kind::Rtu, IdState::Established, around.channel);
            }
            Action::ReadyToSend => {
                let established = self.current_id().state == IdState::Established;
                (established && self.qp_is_connected()).then(|| around.attempt())??;
                self.set_qp_state(QpState::Sending);
            }
            Action::SendRej(_, recoverable) => {
                let blocks = self.current_id().awaits_answer() && !self.is_reference();
                around.require(!blocks, "a REJ that leaves the CM resending");
                self.current_id().send_rej(recoverable, around.channel);
            }
            Action::SendDreq(reason, recoverable) => {
                let is_lost = recoverable && self.port_is_down;
                around.require(!is_lost, "a recoverable DREQ on a port that is down");
                self.current_id()
                    .send_dreq(reason, recoverable, around.channel);
            }
            Action::SendDrep => self.current_id().send_drep(around.channel),
        }
        Some(())
    }

    fn answer_req(&mut self, action: Action, mut id: Id, around: &mut Surroundings) -> Option<()> {
        if action != Action::AcceptReq {
            if let Action::RejectReq(_, recoverable) = action {
                id.send_rej(recoverable, around.channel);
            }
            id.destroy(around.channel);
            return Some(());
        }
        self.require_unused(around);
        let Id { state, link, .. } = *self.cm.current.insert(id);
        (state == IdState::ReqReceived).then(|| around.attempt())??;
        self.connect_qp(QpState::Receiving, Some(link.client));
        self.name_ranks_behind();
        self.current_id().link.server = Some(self.qps_made);
        self.current_id()
            .send(Kind::Rep, IdState::RepSent, around.channel);
        Some(())
    }

    fn require_unused(&self, around: &mut Surroundings) {
        around.require(self.qp_state() == Some(QpState::Fresh), "no fresh QP");
        around.require(self.cm.current.is_none(), "second ID");
    }

    fn connect_qp(&mut self, state: QpState, peer: Option<u8>) {
        self.qp = self.qp.map(|qp| Qp { state, peer, ..qp });
    }

    fn open(&mut self, around: &mut Surroundings) {
        let ready = self.qp_state() == Some(QpState::Sending);
        around.require(ready && !replace(&mut self.open, true), "bad open");
        let old_qp_delivers = around.peer.qp.is_some_and(|theirs| {
            Some(theirs.number) == self.last_target && theirs.state != QpState::Flushed
        });
        let theirs = self.qp.and_then(|qp| qp.peer);
        let is_warned = theirs.is_some_and(|number| (around.peer.named_ranks >> number) & 1 != 0);
        self.awaits_notice_for = self.last_target.filter(|_| is_warned);
        let events_held = !is_warned && around.peer.holds_events_of(self.last_target);
        around.verdict.barrier_broken |=
            old_qp_delivers || events_held || self.events_missing || around.peer.events_missing;
        self.last_target = theirs;
        self.count = (self.count + 1).min(2);
    }
}
