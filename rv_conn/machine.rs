// SPDX-License-Identifier: GPL-2.0

//! The state machine of one lane: from an [`Event`] to the [`Actions`] that answer it.
//!
//! Every decision about connecting, draining, recovering and closing is made here. It makes no
//! kernel calls, so the host tests model-check this very file. `docs/protocol.md` has the reasons.
//!
//! # The executor's contract
//!
//! - One work item per lane feeds events, and performs each list of actions in order before it
//!   feeds the next. The lane's first QP exists before the machine runs.
//! - If an action marked *fallible* fails, the executor drops the rest of the list and feeds
//!   [`Event::Failed`] before any other event. Otherwise it calls [`Machine::commit`].
//! - A [`Timer`] runs for as long as [`Machine::runs`] it, and starts again when it has expired.
//! - A [`Condition`] is fed when it holds and the machine [awaits](Machine::awaits) it.
//! - Events of one CM ID keep their order. Events of a CM ID, QP or lookup that has been destroyed
//!   or cancelled are never fed.
//! - A REQ that matches the lane puts its new CM ID in the lane's one *pending* slot. An older ID
//!   in that slot is destroyed first, after a recoverable REJ.
//!
//! # Half-open CM IDs
//!
//! Destroying an ID sends a REJ or DREQ without private data, which the peer may take as final.
//! Sending our own REJ first is no cure while a REQ or REP awaits its answer: the CM goes on
//! resending that message, and destroying the ID blocks until it gives up. So a lane that means
//! to recover stays in [`State::Connecting`] until the CM has ended the exchange.

use super::{
    events::{Action, Actions, Condition, Event, State, Timer},
    wire::{DreqReason, RejReason, Role},
};
use core::mem::{replace, take};

/// The pause before each attempt at reconnecting, in ms. The last one repeats.
const BACK_OFF_MS: [u16; 6] = [0, 4, 16, 64, 250, 500];
/// The value at which the count of failed attempts stops.
const LAST_ATTEMPT: u8 = BACK_OFF_MS.len() as u8 - 1;
/// The time limit of a lookup while no deadline runs.
const FIRST_LOOKUP_MS: u16 = 10_000;
/// The time limit of a lookup under the deadline. Only a new lookup probes the neighbour again.
const RETRY_LOOKUP_MS: u16 = 1_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Qp {
    Usable,
    /// Failed during a handshake, whose end the lane awaits.
    FailedInHandshake,
    /// Takes no more posts, but may complete those that it has.
    Finishing,
    /// Has sent its last DREQ, and acknowledges what the peer still has in flight.
    Lingering,
    Flushing,
    /// The driver has refused to flush it. It may have failed before, or the device may be dead.
    FlushRefused,
    Flushed,
    Gone,
}

/// The current CM ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Id {
    None,
    Held,
    /// A recoverable DREQ waits for the port. The peer would never get it, and soft-RoCE would lose
    /// the QP that carries all CM messages. Destroying the ID would send a final one in its place.
    OwesDreq(DreqReason),
    /// The peer has closed, and keeps its QP until it gets the DREP.
    OwesDrep,
}

/// The decisions of one lane.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Machine {
    role: Role,
    recovery_enabled: bool,
    state: State,
    qp: Qp,
    id: Id,
    holds_req: bool,
    /// From a failure until the lane is connected again.
    recovering: bool,
    /// A client's failed attempts since it was last connected, up to [`LAST_ATTEMPT`].
    attempts: u8,
    /// Writes that a flushed QP received have yet to reach their rings: the barrier.
    events_held: bool,
    /// The peer holds back the counts of those who need the barrier, so the lane need not wait.
    peer_keeps_barrier: bool,
    /// The last REQ or REP has said that events are held, and the peer has not been told otherwise.
    owes_notice: bool,
    /// So many events are held that the lane takes no more writes from its peer.
    backed_up: bool,
    /// A rank has held up the barrier or the receives for [`Timer::Stall`].
    stalled: bool,
}

impl Machine {
    /// Makes the machine of a new lane. `recovery_enabled` is `reconnect_timeout != 0`.
    pub(crate) const fn new(role: Role, recovery_enabled: bool) -> Self {
        Self {
            role,
            recovery_enabled,
            state: match role {
                Role::Client => State::Init,
                Role::Server => State::Waiting,
            },
            qp: Qp::Usable,
            id: Id::None,
            holds_req: false,
            recovering: false,
            attempts: 0,
            events_held: false,
            peer_keeps_barrier: false,
            owes_notice: false,
            backed_up: false,
            stalled: false,
        }
    }

    /// Returns the state that the lane is in once the last step's actions have succeeded.
    pub(crate) fn state(&self) -> State {
        self.state
    }

    /// Tells whether `timer` should be running.
    pub(crate) fn runs(&self, timer: Timer) -> bool {
        match timer {
            // The wait for a local reader is not the peer's fault.
            Timer::Deadline => self.recovering && !self.waits_at_barrier(),
            Timer::Delay => matches!(self.state, State::Delay { .. }),
            Timer::Heartbeat => self.state == State::Connected,
            Timer::Finish => self.qp == Qp::Finishing,
            Timer::Linger => self.qp == Qp::Lingering,
            Timer::Flush => matches!(self.qp, Qp::Flushing | Qp::FlushRefused),
            Timer::RefusedFlush => self.qp == Qp::FlushRefused && self.state.is_final(),
            Timer::Stall => self.waits_for_reader() && !self.stalled,
            Timer::StallRecheck => self.stalled,
            Timer::PortRecheck => self.awaits(Condition::PortCanSend),
        }
    }

    /// Tells whether the machine wants to hear that `condition` holds.
    pub(crate) fn awaits(&self, condition: Condition) -> bool {
        match condition {
            Condition::CqFailed => !self.state.is_final(),
            Condition::QpFailed => matches!(self.qp, Qp::Usable | Qp::Finishing | Qp::Lingering),
            Condition::PortCanSend => matches!(self.id, Id::OwesDreq(_)),
            Condition::SendsEnded => self.qp == Qp::Finishing,
            Condition::Flushed { .. } => self.runs(Timer::Flush),
            Condition::FlushRefused => self.qp == Qp::Flushing,
            Condition::EventsInRings => self.events_held,
            Condition::BackedUp(now) => self.state == State::Connected && self.backed_up != now,
            Condition::Released => !matches!(self.state, State::Closing | State::Closed),
        }
    }

    fn waits_at_barrier(&self) -> bool {
        self.events_held && !self.peer_keeps_barrier
    }

    fn waits_for_reader(&self) -> bool {
        self.events_held || self.backed_up
    }

    /// Takes one event. One that means nothing in the present state is ignored.
    #[must_use]
    pub(crate) fn step(&mut self, event: Event) -> Actions {
        let mut actions = Actions::default();
        let out = &mut actions;
        match event {
            Event::Met(condition) if self.awaits(condition) => self.on_condition(condition, out),
            Event::Expired(timer) if self.runs(timer) => self.on_timer(timer, out),
            Event::Req => self.on_req(out),
            Event::ReqWithdrawn if take(&mut self.holds_req) => out.push(Action::DropReq),
            Event::Failed(action) => self.on_failed(action, out),
            _ if self.state.is_final() => self.on_event_while_finishing(event, out),
            _ => self.on_event(event, out),
        }
        self.destroy_qp_if_due(out);
        if self.state == State::Connected && !self.events_held && take(&mut self.owes_notice) {
            out.push(Action::SendBarrierNotice);
        }
        self.backed_up &= self.state == State::Connected;
        self.stalled &= self.waits_for_reader();
        actions
    }

    /// Notes that all actions of the last step have succeeded, and what the peer has offered.
    pub(crate) fn commit(&mut self, peer_keeps_barrier: bool) {
        self.peer_keeps_barrier |= peer_keeps_barrier;
        if self.state == State::Connected {
            self.recovering = false;
            self.attempts = 0;
        }
    }

    fn on_event(&mut self, event: Event, out: &mut Actions) {
        use State::*;

        match (self.state, event) {
            (Init, Event::Connect) => self.resolve(out),
            (Resolving, Event::Resolved) => self.start_handshake(Action::SendReq, out),
            (Resolving, Event::LookupFailed) => self.on_lookup_failed(out),
            (Connecting, Event::Rep { valid }) if self.role == Role::Client => {
                self.on_rep(valid, out);
            }
            (Connecting, Event::Rtu) if self.role == Role::Server => self.on_rtu(out),
            (Connecting, Event::Unanswered) => self.retry(out),
            (Connecting | Connected | Disconnecting, Event::Rej { recoverable }) => {
                self.on_peer_left(recoverable, out);
            }
            (Connecting | Connected | Disconnecting, Event::Dreq { recoverable }) => {
                out.push(Action::SendDrep);
                self.on_peer_left(recoverable, out);
            }
            // Its DREQ can overtake the acknowledgements of writes that it has received.
            (Connected, Event::PeerClosed) => {
                self.id = Id::OwesDrep;
                self.finish(Error);
            }
            (Connecting | Disconnecting, Event::PeerClosed) => {
                out.push(Action::SendDrep);
                self.fail(out);
            }
            // A lane that cannot recover does better to leave it to the QP's own retries.
            (Connected, Event::PortDown) if self.recovery_enabled => {
                self.disconnect(DreqReason::QpError, out);
            }
            (_, Event::PortUp) => {
                self.attempts = 0;
                if let Delay { .. } = self.state {
                    self.resolve(out);
                }
            }
            (_, Event::Fatal) => self.on_fatal(out),
            _ => {}
        }
    }

    fn on_event_while_finishing(&mut self, event: Event, out: &mut Actions) {
        match (self.qp, event) {
            (Qp::Finishing, Event::PeerClosed) => self.id = Id::OwesDrep,
            (Qp::Finishing | Qp::Lingering, Event::PeerClosed | Event::Dreq { .. }) => {
                self.id = Id::OwesDrep;
                self.release(self.state, out);
            }
            (Qp::Finishing | Qp::Lingering, Event::Rej { .. } | Event::Fatal)
            | (Qp::Lingering, Event::DreqEnded) => self.release(self.state, out),
            _ => {}
        }
    }

    fn on_condition(&mut self, condition: Condition, out: &mut Actions) {
        match condition {
            Condition::CqFailed => self.on_fatal(out),
            Condition::QpFailed => self.on_qp_failed(out),
            Condition::PortCanSend => {
                if let Id::OwesDreq(reason) = replace(&mut self.id, Id::Held) {
                    out.push(Action::SendDreq(reason, true));
                }
            }
            Condition::SendsEnded if self.id == Id::Held => {
                self.qp = Qp::Lingering;
                out.push(Action::SendDreq(DreqReason::Close, false));
            }
            Condition::SendsEnded => self.release(self.state, out),
            Condition::FlushRefused => self.qp = Qp::FlushRefused,
            Condition::Flushed { events_held } => {
                self.qp = Qp::Flushed;
                // A lane that will never count another connection needs no barrier.
                self.events_held = events_held && !self.state.is_final();
                if self.events_held {
                    out.push(Action::SetBarrier);
                }
            }
            Condition::EventsInRings => self.events_held = false,
            Condition::BackedUp(now) => self.backed_up = now,
            Condition::Released if self.state == State::Connected || self.qp == Qp::Finishing => {
                self.finish(State::Closing);
            }
            Condition::Released => self.release(State::Closing, out),
        }
    }

    fn on_timer(&mut self, timer: Timer, out: &mut Actions) {
        match timer {
            Timer::Deadline => self.fail(out),
            Timer::Delay => self.resolve(out),
            Timer::Heartbeat => out.push(Action::SendHeartbeat),
            Timer::Finish | Timer::Linger => self.release(self.state, out),
            // A flush is a local matter, so the device is dead.
            Timer::Flush | Timer::RefusedFlush => {
                self.qp = Qp::Flushed;
                if !self.state.is_final() {
                    self.fail(out);
                }
            }
            Timer::Stall | Timer::StallRecheck => {
                self.stalled = true;
                out.push(Action::CutOffStalledReaders);
            }
            Timer::PortRecheck => {}
        }
    }

    fn on_qp_failed(&mut self, out: &mut Actions) {
        match self.state {
            State::Connected => self.disconnect(DreqReason::QpError, out),
            State::Connecting if self.recovery_enabled => self.qp = Qp::FailedInHandshake,
            State::Init => self.fail(out),
            state if state.is_final() => self.release(state, out),
            _ => self.retry(out),
        }
    }

    fn on_fatal(&mut self, out: &mut Actions) {
        if self.state == State::Connected {
            out.push(Action::SendDreq(DreqReason::CqError, false));
        }
        self.fail(out);
    }

    fn on_req(&mut self, out: &mut Actions) {
        self.holds_req = true;
        match self.state {
            _ if self.role == Role::Client => self.reject(RejReason::NotServer, false, out),
            State::Waiting => self.accept(out),
            state if state.is_final() => self.reject_for_good(out),
            _ if !self.recovery_enabled => self.reject(RejReason::LocalFailure, false, out),
            // The REQ may be a stale one, so the client may still be on the current ID and must
            // not get the empty DREQ that destroying it would send.
            State::Connected => self.disconnect(DreqReason::QpError, out),
            // Held until the handshake or the drain ends.
            _ => {}
        }
    }

    fn on_rep(&mut self, valid: bool, out: &mut Actions) {
        if !valid {
            out.push(Action::SendRej(RejReason::InvalidRep, false));
            self.fail(out);
        } else if self.qp == Qp::FailedInHandshake {
            self.abandon_handshake(out);
        } else {
            self.open(Action::AcceptRep, out);
        }
    }

    fn on_rtu(&mut self, out: &mut Actions) {
        if self.qp == Qp::FailedInHandshake {
            self.disconnect(DreqReason::QpError, out);
        } else {
            // A REQ held meanwhile is most likely stale. If it is not, the client asks again.
            self.reject(RejReason::Reconnecting, true, out);
            self.open(Action::ReadyToSend, out);
        }
    }

    fn on_peer_left(&mut self, recoverable: bool, out: &mut Actions) {
        // It needs no DREQ any more.
        self.id = Id::Held;
        if recoverable {
            self.retry(out);
        } else {
            self.fail(out);
        }
    }

    fn on_lookup_failed(&mut self, out: &mut Actions) {
        if self.recovery_enabled {
            self.recovering = true;
            self.back_off(out);
        } else if self.attempts < LAST_ATTEMPT {
            self.attempts += 1;
            self.resolve(out);
        } else {
            self.fail_without_lookup(out);
        }
    }

    /// Takes back what the dropped actions would have done, and deals with the failure.
    fn on_failed(&mut self, action: Action, out: &mut Actions) {
        match action {
            Action::StartLookup { .. } | Action::SendReq => {
                self.id = Id::None;
                // Outside a recovery, this is a bad path rather than a link that is down.
                if self.recovering {
                    self.attempts = self.attempts.max(1);
                    self.back_off(out);
                } else {
                    self.fail_without_lookup(out);
                }
            }
            Action::AcceptReq | Action::AcceptRep => self.abandon_handshake(out),
            Action::ReadyToSend => self.disconnect(DreqReason::BadRtu, out),
            Action::CreateQp => {
                self.qp = Qp::Gone;
                // The only ID that the dropped actions can have claimed is the pending one.
                self.holds_req = replace(&mut self.id, Id::None) != Id::None;
                self.fail_without_lookup(out);
            }
            _ => {}
        }
    }

    /// Destroys a flushed QP once nothing more is owed for it, and goes on with a new one.
    fn destroy_qp_if_due(&mut self, out: &mut Actions) {
        if self.qp == Qp::Flushed
            && !self.waits_at_barrier()
            && !self.awaits(Condition::PortCanSend)
        {
            self.destroy_id(out);
            self.qp = Qp::Gone;
            out.push(Action::DestroyQp);
        }
        match (self.qp, self.state) {
            (Qp::Gone, State::Disconnecting) => {
                self.qp = Qp::Usable;
                out.push(Action::CreateQp);
                match self.role {
                    Role::Client => self.back_off(out),
                    Role::Server if self.holds_req => self.accept(out),
                    Role::Server => self.state = State::Waiting,
                }
            }
            (Qp::Gone, State::Closing) => self.state = State::Closed,
            _ => {}
        }
    }

    fn resolve(&mut self, out: &mut Actions) {
        self.state = State::Resolving;
        let timeout_ms = match self.recovering {
            true => RETRY_LOOKUP_MS,
            false => FIRST_LOOKUP_MS,
        };
        out.push(Action::StartLookup { timeout_ms });
    }

    /// Starts a client's next attempt, after the pause that is due.
    fn back_off(&mut self, out: &mut Actions) {
        let pause = BACK_OFF_MS.get(usize::from(self.attempts));
        self.attempts = LAST_ATTEMPT.min(self.attempts + 1);
        match pause {
            Some(&ms) if ms != 0 => self.state = State::Delay { ms },
            _ => self.resolve(out),
        }
    }

    fn accept(&mut self, out: &mut Actions) {
        self.holds_req = false;
        self.start_handshake(Action::AcceptReq, out);
    }

    fn start_handshake(&mut self, action: Action, out: &mut Actions) {
        (self.state, self.id) = (State::Connecting, Id::Held);
        self.owes_notice = self.events_held;
        out.push(action);
    }

    /// Rejects the held REQ, if there is one.
    fn reject(&mut self, reason: RejReason, recoverable: bool, out: &mut Actions) {
        if take(&mut self.holds_req) {
            out.push(Action::RejectReq(reason, recoverable));
        }
    }

    fn reject_for_good(&mut self, out: &mut Actions) {
        match self.state {
            State::Error => self.reject(RejReason::LaneFailed, false, out),
            _ => self.reject(RejReason::NoLane, false, out),
        }
    }

    fn open(&mut self, last_step: Action, out: &mut Actions) {
        self.state = State::Connected;
        out.push(last_step);
        out.push(Action::Open);
    }

    /// Gives up an ID that owes the peer a REP or an RTU.
    fn abandon_handshake(&mut self, out: &mut Actions) {
        let recoverable = self.recovery_enabled;
        out.push(Action::SendRej(RejReason::LocalFailure, recoverable));
        self.retry(out);
    }

    /// Gives up an established ID.
    fn disconnect(&mut self, reason: DreqReason, out: &mut Actions) {
        match self.recovery_enabled {
            true => self.id = Id::OwesDreq(reason),
            false => out.push(Action::SendDreq(reason, false)),
        }
        self.retry(out);
    }

    /// Gives up the QP, and the lane too unless it may recover.
    fn retry(&mut self, out: &mut Actions) {
        if self.recovery_enabled {
            self.recovering = true;
            self.flush(State::Disconnecting, out);
        } else {
            self.fail(out);
        }
    }

    fn fail(&mut self, out: &mut Actions) {
        self.release(State::Error, out);
    }

    /// For a lane whose lookup has ended, or never began.
    fn fail_without_lookup(&mut self, out: &mut Actions) {
        self.state = State::Error;
        self.fail(out);
    }

    /// Enters a final state, but gives the writes in flight some time: none can be cancelled alone.
    fn finish(&mut self, next: State) {
        (self.state, self.qp, self.events_held) = (next, Qp::Finishing, false);
    }

    /// Lets go of everything but the QP, which follows once it is flushed.
    fn release(&mut self, next: State, out: &mut Actions) {
        (self.recovering, self.events_held) = (false, false);
        self.destroy_id(out);
        self.flush(next, out);
        self.reject_for_good(out);
    }

    /// Cancels any lookup, flushes the QP unless that has begun, and enters `next`.
    fn flush(&mut self, next: State, out: &mut Actions) {
        if replace(&mut self.state, next) == State::Resolving {
            out.push(Action::CancelLookup);
        }
        if !matches!(
            self.qp,
            Qp::Flushing | Qp::FlushRefused | Qp::Flushed | Qp::Gone
        ) {
            self.qp = Qp::Flushing;
            out.push(Action::Flush);
        }
    }

    fn destroy_id(&mut self, out: &mut Actions) {
        if self.id == Id::OwesDrep {
            out.push(Action::SendDrep);
        }
        if replace(&mut self.id, Id::None) != Id::None {
            out.push(Action::DestroyId);
        }
    }
}
