// SPDX-License-Identifier: GPL-2.0

//! One end of a lane: a machine, and an executor that keeps the contract of `machine.rs` and notes
//! every action that does not fit what the lane holds.

use std::mem::{replace, take};

use super::cm::{self, Channel, Cm, Id, IdState, Kind};
use super::reference::Reference;
use super::{Move, Node, Stepper, Timer, Verdict};
use crate::machine::{Action, Event, Machine, State};
use crate::wire::Role;

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) enum Brain {
    Ours(Machine),
    Reference(Reference),
}

impl Brain {
    pub(super) fn new(role: Role, node: Node) -> Self {
        match node {
            Node::Ours => Self::Ours(Machine::new(role, true)),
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
    Draining,
    Drained,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct Qp {
    number: u8,
    state: QpState,
    peer: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct End {
    pub(super) role: Role,
    brain: Brain,
    pub(super) cm: Cm,
    qp: Option<Qp>,
    pub(super) qps_made: u8,
    /// The connection count, up to 2.
    pub(super) count: u8,
    open: bool,
    looking_up: bool,
    delay_armed: bool,
    deadline_armed: bool,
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
    pub(super) fn new(role: Role, brain: Brain) -> Self {
        let mut end = Self {
            role,
            brain,
            cm: Cm::default(),
            qp: None,
            qps_made: 0,
            count: 0,
            open: false,
            looking_up: false,
            delay_armed: false,
            deadline_armed: false,
            last_target: None,
            events_missing: false,
        };
        end.create_qp();
        end
    }

    pub(super) fn state(&self) -> State {
        match &self.brain {
            Brain::Ours(machine) => machine.state(),
            Brain::Reference(reference) => reference.state,
        }
    }

    fn is_reference(&self) -> bool {
        matches!(self.brain, Brain::Reference(_))
    }

    fn qp_state(&self) -> Option<QpState> {
        self.qp.map(|qp| qp.state)
    }

    fn qp_is_connected(&self) -> bool {
        matches!(self.qp_state(), Some(QpState::Receiving | QpState::Sending))
    }

    pub(super) fn is_open(&self) -> bool {
        self.open && self.state() == State::Connected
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
        let draining = self.qp_state() == Some(QpState::Draining);
        let is_over = matches!(state, State::Error | State::Closing | State::Closed);
        let between_ids = !matches!(
            state,
            State::Connecting | State::Connected | State::Disconnecting
        );
        (self.looking_up && state != State::Resolving)
            || (self.delay_armed && state != State::Delay)
            || (self.open && state != State::Connected)
            || (self.deadline_armed && (is_over || state == State::Connected))
            || (self.cm.current.is_some() && between_ids)
            || (self.cm.pending.is_some() && (between_ids || state == State::Connected))
            || (self.qp.is_some() && is_over && (!draining || state == State::Closed))
    }

    pub(super) fn lacks_deadline(&self) -> bool {
        let recovering = match self.state() {
            State::Disconnecting | State::Delay => true,
            State::Waiting | State::Resolving | State::Connecting => self.qps_made > 1,
            _ => false,
        };
        recovering && !self.deadline_armed
    }

    pub(super) fn prompt_moves(&self, moves: &mut Vec<Move>) {
        let feed = |event| Move::Feed(self.role, event);
        let withdrawn = self.cm.pending.as_ref().is_some_and(Id::has_event);
        let draining = self.qp_state() == Some(QpState::Draining);
        let candidates = [
            (self.state() == State::Init, feed(Event::Connect)),
            (self.looking_up, feed(Event::Resolved)),
            (draining, feed(Event::Drained)),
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
        let sending = self.open && self.qp_state() == Some(QpState::Sending);
        let timers = [
            (self.delay_armed, Timer::Delay),
            (resend_matters, Timer::Resend),
            (sending && !self.reaches(peer), Timer::Heartbeat),
            (asking.is_some(), unanswered),
            (self.deadline_armed, Timer::Deadline),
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
            Move::Fire(_, Timer::Delay) => self.feed(Event::DelayOver, around),
            Move::Fire(_, Timer::Resend) => self.current_id().resend(around.channel),
            Move::Fire(_, Timer::Heartbeat) => self.feed(Event::QpFailed, around),
            Move::Fire(_, Timer::RepUnanswered | Timer::ReqUnanswered) => {
                self.current_id().give_up();
            }
            Move::Fire(_, Timer::Deadline) => self.feed(Event::Deadline, around),
        }
        // The reference decides inside the CM's callback.
        if self.is_reference() && !self.cm.arrived.is_empty() {
            self.make_move(Move::TakeReq, around);
        } else if self.is_reference() && self.cm.next_event().is_some() {
            self.make_move(Move::TakeCmEvent(self.role), around);
        }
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
        });
    }

    fn feed(&mut self, event: Event, around: &mut Surroundings) {
        match event {
            Event::Resolved | Event::LookupFailed => self.looking_up = false,
            Event::DelayOver => self.delay_armed = false,
            Event::Deadline => self.deadline_armed = false,
            Event::QpFailed => self.set_qp_state(QpState::Failed),
            Event::Drained => self.set_qp_state(QpState::Drained),
            _ => {}
        }
        around.verdict.doomed |= match event {
            Event::Close | Event::Fatal | Event::Rep { valid: false } => true,
            Event::Failed(Action::CreateQp) => true,
            Event::Failed(Action::StartLookup { .. } | Action::SendReq) => !self.deadline_armed,
            _ => false,
        };
        let actions = match &mut self.brain {
            Brain::Ours(machine) => (around.stepper)(machine, event),
            Brain::Reference(reference) => {
                let shares_id = self.cm.current.as_ref().is_some_and(|id| {
                    id.state == IdState::Established && around.peer.cm.knows(id.link.client)
                });
                around.verdict.doomed |= reference.is_known_to_fail(event, shares_id);
                reference.step(event)
            }
        };
        for action in actions {
            if self.perform(action, around).is_none() {
                return self.feed(Event::Failed(action), around);
            }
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
            Action::ArmDelay { .. } => {
                around.require(!replace(&mut self.delay_armed, true), "second delay");
            }
            Action::CancelDelay => around.require(take(&mut self.delay_armed), "no delay"),
            Action::ArmDeadline => {
                around.require(!replace(&mut self.deadline_armed, true), "second deadline");
            }
            Action::CancelDeadline => around.require(take(&mut self.deadline_armed), "no deadline"),
            Action::CreateQp => {
                around.require(self.qp.is_none(), "second QP");
                around.attempt()?;
                self.create_qp();
            }
            Action::Drain => {
                let fits = self
                    .qp_state()
                    .is_some_and(|state| !matches!(state, QpState::Draining | QpState::Drained));
                around.require(fits, "nothing to drain");
                self.open = false;
                self.set_qp_state(QpState::Draining);
            }
            Action::DestroyQp => {
                let drained = self.qp_state() == Some(QpState::Drained);
                around.require(drained, "no drained QP");
                self.events_missing |=
                    self.qp.take().is_some_and(|qp| qp.peer.is_some()) && !drained;
            }
            Action::Open => self.open(around),
            Action::SendReq => {
                self.require_unused(around);
                around.attempt()?;
                self.set_qp_state(QpState::Offered);
                self.cm.current = Some(Id::send_req(self.qps_made, around.channel));
            }
            Action::AcceptReq | Action::RejectReq { .. } | Action::DropReq => {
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
            Action::SendRej { recoverable, .. } => {
                let blocks = self.current_id().awaits_answer() && !self.is_reference();
                around.require(!blocks, "a REJ that leaves the CM resending");
                self.current_id().send_rej(recoverable, around.channel);
            }
            Action::SendDreq { recoverable, .. } => {
                self.current_id().send_dreq(recoverable, around.channel);
            }
            Action::SendDrep => self.current_id().send_drep(),
        }
        Some(())
    }

    fn answer_req(&mut self, action: Action, mut id: Id, around: &mut Surroundings) -> Option<()> {
        if action != Action::AcceptReq {
            if let Action::RejectReq { recoverable, .. } = action {
                id.send_rej(recoverable, around.channel);
            }
            id.destroy(around.channel);
            return Some(());
        }
        self.require_unused(around);
        let Id { state, link, .. } = *self.cm.current.insert(id);
        (state == IdState::ReqReceived).then(|| around.attempt())??;
        self.connect_qp(QpState::Receiving, Some(link.client));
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
            Some(theirs.number) == self.last_target && theirs.state != QpState::Drained
        });
        around.verdict.barrier_broken |=
            old_qp_delivers || self.events_missing || around.peer.events_missing;
        self.last_target = self.qp.and_then(|qp| qp.peer);
        self.count = (self.count + 1).min(2);
    }
}
