// SPDX-License-Identifier: GPL-2.0

//! The state machine of one lane: from an [`Event`] to the [`Actions`] that answer it.
//!
//! It makes no kernel calls, so the host tests model-check this very file. `docs/protocol.md`
//! has the reasoning behind the transitions.
//!
//! # The executor's contract
//!
//! - One work item per lane feeds events, and performs each list of actions in order before it
//!   feeds the next. The lane's first QP exists before the machine runs.
//! - If an action marked *fallible* fails, the executor drops the rest of the list and feeds
//!   [`Event::Failed`] before any other event. Other actions cannot fail, or are best effort.
//! - Events of one CM ID keep their order. Events from a CM ID, QP, lookup or timer that has been
//!   destroyed, cancelled or replaced are never fed.
//! - A REQ that matches the lane puts its new CM ID in the lane's one *pending* slot. An older ID
//!   in that slot is destroyed first, after a recoverable REJ.
//! - [`Action::Drain`] is always answered by [`Event::Drained`]; the executor bounds that wait.
//! - Posts are admitted from [`Action::Open`] to [`Action::Drain`], whatever [`Machine::state`]
//!   says in between.
//!
//! # Half-open CM IDs
//!
//! Destroying an ID sends a REJ or DREQ without private data, which the peer may take as final.
//! Sending our own REJ first is no cure while a REQ or REP awaits its answer: the CM goes on
//! resending that message, and destroying the ID blocks until it gives up. So a lane that means
//! to recover stays in [`State::Connecting`] until the CM has ended the exchange.

use super::wire::{DreqReason, RejReason, Role};

/// The pause before each attempt at reconnecting, in ms. The last one repeats.
const BACK_OFF_MS: [u16; 6] = [0, 4, 16, 64, 250, 500];
/// The value at which the count of failed attempts stops.
const LAST_ATTEMPT: u8 = BACK_OFF_MS.len() as u8 - 1;
/// The time limit of a lookup while no deadline runs.
const PATIENT_LOOKUP_MS: u16 = 10_000;
/// The time limit of a lookup under the deadline. Only a new lookup probes the neighbour again.
const HURRIED_LOOKUP_MS: u16 = 1_000;
/// More than the longest list that a step returns.
const MAX_ACTIONS: usize = 8;

/// Where a lane stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum State {
    /// A client that has no path yet.
    Init,
    /// A server with a fresh QP, waiting for a REQ.
    Waiting,
    /// A client looking up the peer's address.
    Resolving,
    /// The REQ or REP has been sent.
    Connecting,
    /// Usable.
    Connected,
    /// Draining, ahead of another attempt.
    Disconnecting,
    /// A client with a fresh QP, pausing between attempts.
    Delay,
    /// Failed for good. The QP may still be draining.
    Error,
    /// Draining after [`Event::Close`].
    Closing,
    /// Holds nothing any more.
    Closed,
}

/// Something that happened to a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Event {
    /// CONN_CONNECT has recorded the path.
    Connect,
    /// The lookup succeeded, or the link layer needs none.
    Resolved,
    /// The lookup ended without an address.
    LookupFailed,
    /// A REQ matched the lane, and its CM ID is in the pending slot.
    Req,
    /// A REJ or an error arrived on the pending CM ID.
    ReqWithdrawn,
    /// A REP arrived.
    Rep {
        /// Its private data, SRQ bit and feature block are acceptable.
        valid: bool,
    },
    /// The RTU arrived, or data established the connection.
    Rtu,
    /// The CM gave up resending the REQ or REP. An unanswered DREQ is not an event.
    Unanswered,
    /// A REJ arrived on the current CM ID.
    Rej {
        /// As [`super::wire::Rej::decode`] judges it.
        recoverable: bool,
    },
    /// A DREQ arrived.
    Dreq {
        /// As [`super::wire::Dreq::decode`] judges it.
        recoverable: bool,
    },
    /// The QP raised an error event, gave a failed completion or holds abandoned writes.
    QpFailed,
    /// A CQ or the device failed.
    Fatal,
    /// The port went down, or the job's GID was removed.
    PortDown,
    /// The port or the GID is back.
    PortUp,
    /// The QP can deliver no more, and all of its events are in their rings.
    Drained,
    /// The delay timer fired.
    DelayOver,
    /// The recovery deadline passed.
    Deadline,
    /// Nothing refers to the connection any more.
    Close,
    /// This fallible action of the last list failed.
    Failed(Action),
}

/// Something for the executor to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    /// Start looking up the peer's address. *Fallible.*
    StartLookup {
        /// When to give up with [`Event::LookupFailed`].
        timeout_ms: u16,
    },
    /// Cancel the lookup.
    CancelLookup,
    /// Create the current CM ID and send the REQ. *Fallible;* a failure leaves no ID.
    SendReq,
    /// Make the pending CM ID the current one, move the QP to INIT and RTR, post receives and
    /// send the REP. *Fallible;* the ID is the current one even after a failure.
    AcceptReq,
    /// Send a REJ on the pending CM ID, and destroy it.
    RejectReq {
        /// For the peer's log.
        reason: RejReason,
        /// Whether the peer should try again.
        recoverable: bool,
    },
    /// Destroy the pending CM ID, whose REQ has been withdrawn.
    DropReq,
    /// Move the QP to INIT and RTR, post receives, move it to RTS and send the RTU. *Fallible.*
    AcceptRep,
    /// Move the server's QP to RTS. *Fallible.*
    ReadyToSend,
    /// Send a REJ on the current CM ID, if the CM still allows it.
    SendRej {
        /// For the peer's log.
        reason: RejReason,
        /// Whether the peer should try again.
        recoverable: bool,
    },
    /// Send a DREQ, if the CM still allows it.
    SendDreq {
        /// For the peer's log.
        reason: DreqReason,
        /// Whether the peer should reconnect.
        recoverable: bool,
    },
    /// Send a DREP, if the CM still allows it.
    SendDrep,
    /// Raise the connection count, admit posts, and start the heartbeat.
    Open,
    /// Undo [`Action::Open`], if it was done, and start draining the QP, which may be in RESET.
    Drain,
    /// Destroy the current CM ID.
    DestroyId,
    /// Destroy the drained QP.
    DestroyQp,
    /// Create a QP. *Fallible.*
    CreateQp,
    /// Start the timer for [`Event::Deadline`], of `reconnect_timeout` seconds.
    ArmDeadline,
    /// Cancel that timer.
    CancelDeadline,
    /// Start the timer for [`Event::DelayOver`].
    ArmDelay {
        /// Its length, never 0.
        ms: u16,
    },
    /// Cancel that timer.
    CancelDelay,
}

/// What one step asks for, in order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Actions([Option<Action>; MAX_ACTIONS]);

impl Actions {
    fn push(&mut self, action: Action) {
        if let Some(slot) = self.0.iter_mut().find(|slot| slot.is_none()) {
            *slot = Some(action);
        }
    }
}

impl IntoIterator for Actions {
    type Item = Action;
    type IntoIter = core::iter::Flatten<core::array::IntoIter<Option<Action>, MAX_ACTIONS>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter().flatten()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Qp {
    Usable,
    /// Failed during a handshake, whose end the lane awaits.
    Spoiled,
    Draining,
    Gone,
}

/// The decisions of one lane.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Machine {
    role: Role,
    recovery_enabled: bool,
    state: State,
    qp: Qp,
    has_id: bool,
    holds_req: bool,
    deadline_armed: bool,
    was_connected: bool,
    /// A client's failed attempts since it was last connected, up to [`LAST_ATTEMPT`].
    attempts: u8,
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
            has_id: false,
            holds_req: false,
            deadline_armed: false,
            was_connected: false,
            attempts: 0,
        }
    }

    /// Returns the state that the lane is in once the last step's actions have succeeded.
    pub(crate) fn state(&self) -> State {
        self.state
    }

    /// Tells whether the lane is, or has ever been, connected.
    pub(crate) fn was_connected(&self) -> bool {
        self.was_connected || self.state == State::Connected
    }

    /// Takes one event. One that means nothing in the present state is ignored.
    #[must_use]
    pub(crate) fn step(&mut self, event: Event) -> Actions {
        use State::*;

        // Only the next event shows whether the list that ends in `Open` ran to its end.
        if self.state == Connected && !matches!(event, Event::Failed(_)) {
            self.was_connected = true;
            self.deadline_armed = false;
            self.attempts = 0;
        }

        let mut actions = Actions::default();
        let out = &mut actions;
        match (self.state, event) {
            (_, Event::Req) => self.on_req(out),
            (_, Event::ReqWithdrawn) if self.holds_req => {
                self.holds_req = false;
                out.push(Action::DropReq);
            }
            (_, Event::Drained) if self.qp == Qp::Draining => self.on_drained(out),
            (Closing | Closed, _) => {}
            (_, Event::Close) => self.close(out),
            (Error, _) => {}

            (_, Event::Failed(action)) => self.on_failed(action, out),
            (Init, Event::Connect) | (Delay, Event::DelayOver) => self.resolve(out),
            (Resolving, Event::Resolved) => {
                self.state = Connecting;
                self.has_id = true;
                out.push(Action::SendReq);
            }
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

            (Connected, Event::QpFailed | Event::PortDown) => {
                self.disconnect(DreqReason::QpError, out);
            }
            (Connecting, Event::QpFailed) if self.recovery_enabled => self.qp = Qp::Spoiled,
            (Init, Event::QpFailed) => self.fail(out),
            (_, Event::QpFailed) => self.retry(out),
            (Resolving | Connecting, Event::PortDown) if !self.recovery_enabled => self.fail(out),
            (_, Event::PortUp) => {
                self.attempts = 0;
                if self.state == Delay {
                    out.push(Action::CancelDelay);
                    self.resolve(out);
                }
            }
            (_, Event::Fatal) => {
                if self.state == Connected {
                    out.push(Action::SendDreq {
                        reason: DreqReason::CqError,
                        recoverable: false,
                    });
                }
                self.fail(out);
            }
            (_, Event::Deadline) if self.deadline_armed => {
                self.deadline_armed = false;
                self.fail(out);
            }
            _ => {}
        }
        actions
    }

    fn on_req(&mut self, out: &mut Actions) {
        self.holds_req = true;
        match self.state {
            _ if self.role == Role::Client => self.reject(RejReason::NotServer, false, out),
            State::Waiting => self.accept(out),
            State::Error => self.reject(RejReason::LaneFailed, false, out),
            State::Closing | State::Closed => self.reject(RejReason::NoLane, false, out),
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
            out.push(Action::SendRej {
                reason: RejReason::InvalidRep,
                recoverable: false,
            });
            self.fail(out);
        } else if self.qp == Qp::Spoiled {
            self.abandon_handshake(out);
        } else {
            out.push(Action::AcceptRep);
            self.open(out);
        }
    }

    fn on_rtu(&mut self, out: &mut Actions) {
        if self.qp == Qp::Spoiled {
            self.disconnect(DreqReason::QpError, out);
        } else {
            // A REQ held meanwhile is most likely stale. If it is not, the client asks again.
            self.reject(RejReason::Reconnecting, true, out);
            out.push(Action::ReadyToSend);
            self.open(out);
        }
    }

    fn on_peer_left(&mut self, recoverable: bool, out: &mut Actions) {
        if recoverable {
            self.retry(out);
        } else {
            self.fail(out);
        }
    }

    fn on_lookup_failed(&mut self, out: &mut Actions) {
        if self.recovery_enabled {
            self.arm_deadline(out);
            self.back_off(out);
        } else if self.attempts < LAST_ATTEMPT {
            self.attempts += 1;
            self.resolve(out);
        } else {
            self.state = State::Error;
            self.fail(out);
        }
    }

    fn on_drained(&mut self, out: &mut Actions) {
        self.destroy_id(out);
        self.qp = Qp::Gone;
        out.push(Action::DestroyQp);
        match self.state {
            State::Disconnecting => {
                self.qp = Qp::Usable;
                out.push(Action::CreateQp);
                match self.role {
                    Role::Client => self.back_off(out),
                    Role::Server if self.holds_req => self.accept(out),
                    Role::Server => self.state = State::Waiting,
                }
            }
            State::Closing => self.state = State::Closed,
            _ => {}
        }
    }

    /// Takes back what the dropped actions would have done, and deals with the failure.
    fn on_failed(&mut self, action: Action, out: &mut Actions) {
        match action {
            Action::StartLookup { .. } | Action::SendReq => {
                self.has_id = false;
                // Outside a recovery, this is a bad path rather than a link that is down.
                if self.deadline_armed {
                    self.attempts = self.attempts.max(1);
                    self.back_off(out);
                } else {
                    self.state = State::Error;
                    self.fail(out);
                }
            }
            Action::AcceptReq | Action::AcceptRep => self.abandon_handshake(out),
            Action::ReadyToSend => self.disconnect(DreqReason::BadRtu, out),
            Action::CreateQp => {
                self.qp = Qp::Gone;
                // The only ID that the dropped actions can have claimed is the pending one.
                self.holds_req = core::mem::take(&mut self.has_id);
                self.state = State::Error;
                self.fail(out);
            }
            _ => {}
        }
    }

    fn resolve(&mut self, out: &mut Actions) {
        self.state = State::Resolving;
        let timeout_ms = if self.deadline_armed {
            HURRIED_LOOKUP_MS
        } else {
            PATIENT_LOOKUP_MS
        };
        out.push(Action::StartLookup { timeout_ms });
    }

    /// Starts a client's next attempt, after the pause that is due.
    fn back_off(&mut self, out: &mut Actions) {
        let pause = BACK_OFF_MS.get(usize::from(self.attempts));
        self.attempts = LAST_ATTEMPT.min(self.attempts + 1);
        match pause {
            Some(&ms) if ms != 0 => {
                self.state = State::Delay;
                out.push(Action::ArmDelay { ms });
            }
            _ => self.resolve(out),
        }
    }

    fn accept(&mut self, out: &mut Actions) {
        self.state = State::Connecting;
        self.holds_req = false;
        self.has_id = true;
        out.push(Action::AcceptReq);
    }

    /// Rejects the held REQ, if there is one.
    fn reject(&mut self, reason: RejReason, recoverable: bool, out: &mut Actions) {
        if core::mem::take(&mut self.holds_req) {
            out.push(Action::RejectReq {
                reason,
                recoverable,
            });
        }
    }

    fn open(&mut self, out: &mut Actions) {
        self.state = State::Connected;
        if self.deadline_armed {
            out.push(Action::CancelDeadline);
        }
        out.push(Action::Open);
    }

    /// Gives up an ID that owes the peer a REP or an RTU.
    fn abandon_handshake(&mut self, out: &mut Actions) {
        out.push(Action::SendRej {
            reason: RejReason::LocalFailure,
            recoverable: self.recovery_enabled,
        });
        self.retry(out);
    }

    /// Gives up an established ID.
    fn disconnect(&mut self, reason: DreqReason, out: &mut Actions) {
        out.push(Action::SendDreq {
            reason,
            recoverable: self.recovery_enabled,
        });
        self.retry(out);
    }

    /// Gives up the QP, and the lane too unless it may recover.
    fn retry(&mut self, out: &mut Actions) {
        if self.recovery_enabled {
            self.leave_for(State::Disconnecting, out);
            self.arm_deadline(out);
        } else {
            self.fail(out);
        }
    }

    fn fail(&mut self, out: &mut Actions) {
        self.release(State::Error, RejReason::LaneFailed, out);
    }

    fn close(&mut self, out: &mut Actions) {
        let next = match self.qp {
            Qp::Gone => State::Closed,
            _ => State::Closing,
        };
        self.release(next, RejReason::NoLane, out);
    }

    /// Lets go of everything but the QP, which follows once it has drained.
    fn release(&mut self, next: State, reason: RejReason, out: &mut Actions) {
        self.destroy_id(out);
        self.leave_for(next, out);
        self.reject(reason, false, out);
        if core::mem::take(&mut self.deadline_armed) {
            out.push(Action::CancelDeadline);
        }
    }

    /// Stops what the present state waits for, and drains the QP. A caller whose lookup or delay
    /// has already ended, or never began, leaves that state first.
    fn leave_for(&mut self, next: State, out: &mut Actions) {
        match core::mem::replace(&mut self.state, next) {
            State::Resolving => out.push(Action::CancelLookup),
            State::Delay => out.push(Action::CancelDelay),
            _ => {}
        }
        if matches!(self.qp, Qp::Usable | Qp::Spoiled) {
            self.qp = Qp::Draining;
            out.push(Action::Drain);
        }
    }

    fn destroy_id(&mut self, out: &mut Actions) {
        if core::mem::take(&mut self.has_id) {
            out.push(Action::DestroyId);
        }
    }

    fn arm_deadline(&mut self, out: &mut Actions) {
        if !core::mem::replace(&mut self.deadline_armed, true) {
            out.push(Action::ArmDeadline);
        }
    }
}
