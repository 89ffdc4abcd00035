// SPDX-License-Identifier: GPL-2.0

//! The state table of Intel's module, with a non-zero `reconnect_timeout`, as a peer for ours.

use crate::events::{Action, Condition, Event, State, Timer};
use crate::wire::{DreqReason, RejReason, Role};

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct Reference {
    role: Role,
    pub(super) state: State,
    was_connected: bool,
}

const FLUSHED: Event = Event::Met(Condition::Flushed { events_held: false });

impl Reference {
    pub(super) fn new(role: Role) -> Self {
        Self {
            role,
            state: match role {
                Role::Client => State::Init,
                Role::Server => State::Waiting,
            },
            was_connected: false,
        }
    }

    pub(super) fn runs(&self, timer: Timer) -> bool {
        match timer {
            Timer::Deadline => {
                self.was_connected && !matches!(self.state, State::Connected | State::Error)
            }
            Timer::Delay => matches!(self.state, State::Delay { .. }),
            _ => false,
        }
    }

    /// Tells whether the table ends the lane on this event, as it would between two such nodes.
    /// `shares_id` says that its CM ID is established, and the peer still has the other end.
    pub(super) fn is_known_to_fail(&self, event: Event, shares_id: bool) -> bool {
        match (self.state, event) {
            // It has sent no DREQ of its own, so destroying the ID sends a final one.
            (State::Disconnecting, FLUSHED) => shares_id,
            (State::Disconnecting, Event::Unanswered) => true,
            // It retries nothing during the first connection.
            (State::Connecting, Event::Rep { .. } | Event::Rtu) => false,
            (State::Connecting, _) => !self.was_connected,
            _ => false,
        }
    }

    pub(super) fn step(&mut self, event: Event) -> Vec<Action> {
        use State::*;
        let lookup = Action::StartLookup { timeout_ms: 10_000 };
        let dreq = Action::SendDreq(DreqReason::QpError, self.was_connected);
        match (self.state, event) {
            (Waiting, Event::Req) => self.enter(Connecting, vec![Action::AcceptReq]),
            (Connecting | Connected, Event::Req) if self.was_connected => {
                self.retry(vec![Action::RejectReq(RejReason::Reconnecting, true)])
            }
            (Connecting, Event::Req) => vec![Action::RejectReq(RejReason::LocalFailure, false)],
            (Disconnecting, Event::Req) => vec![Action::RejectReq(RejReason::Disconnecting, true)],
            (_, Event::Req) => vec![Action::RejectReq(RejReason::LaneFailed, false)],
            (Error, Event::Dreq { .. }) => vec![Action::SendDrep],
            (Error, _) => vec![],

            (Init, Event::Connect) | (Delay { .. }, Event::Expired(Timer::Delay)) => {
                self.enter(Resolving, vec![lookup])
            }
            (Resolving, Event::Resolved) => self.enter(Connecting, vec![Action::SendReq]),
            (Resolving, Event::LookupFailed) => vec![lookup],
            (Connecting, Event::Rep { valid: true }) => self.open(Action::AcceptRep),
            (Connecting, Event::Rtu) => self.open(Action::ReadyToSend),
            (Disconnecting, Event::Rtu | Event::Rej { .. }) => vec![],
            (Connecting, Event::Unanswered | Event::Rej { recoverable: true }) => {
                self.retry(vec![])
            }
            (Connecting | Connected, Event::Dreq { recoverable: true }) => {
                self.retry(vec![Action::SendDrep])
            }
            (Disconnecting, Event::Dreq { .. }) => vec![Action::SendDrep],
            (_, Event::Dreq { .. }) => self.fail(vec![Action::SendDrep]),
            (Connecting | Connected, super::QP_FAILED) => self.retry(vec![dreq]),
            (Disconnecting, FLUSHED) => {
                let actions = vec![Action::DestroyId, Action::DestroyQp, Action::CreateQp];
                if self.role == Role::Server {
                    return self.enter(Waiting, actions);
                }
                self.enter(Delay { ms: 100 }, actions)
            }
            _ => self.fail(vec![]),
        }
    }

    fn enter(&mut self, state: State, actions: Vec<Action>) -> Vec<Action> {
        self.state = state;
        actions
    }

    fn open(&mut self, first: Action) -> Vec<Action> {
        self.was_connected = true;
        self.enter(State::Connected, vec![first, Action::Open])
    }

    fn retry(&mut self, mut actions: Vec<Action>) -> Vec<Action> {
        if !self.was_connected {
            return self.fail(actions);
        }
        actions.push(Action::Flush);
        self.enter(State::Disconnecting, actions)
    }

    /// It keeps its CM ID and QP until the connection is closed.
    fn fail(&mut self, mut actions: Vec<Action>) -> Vec<Action> {
        if self.state != State::Disconnecting {
            actions.push(Action::Flush);
        }
        self.enter(State::Error, actions)
    }
}
