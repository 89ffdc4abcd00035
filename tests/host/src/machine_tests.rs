// SPDX-License-Identifier: GPL-2.0

//! Tables of what one lane state machine does, event by event.

use std::collections::HashSet;

use crate::machine::Action::{self, *};
use crate::machine::Event::{self, *};
use crate::machine::{Machine, State};
use crate::wire::{DreqReason, RejReason, Role};

const PATIENT_LOOKUP: Action = StartLookup { timeout_ms: 10_000 };
const HURRIED_LOOKUP: Action = StartLookup { timeout_ms: 1_000 };
const GOOD_REP: Event = Rep { valid: true };
const RETRY_REJ: Event = Rej { recoverable: true };
const FINAL_REJ: Event = Rej { recoverable: false };
const RETRY_DREQ: Event = Dreq { recoverable: true };
const FINAL_DREQ: Event = Dreq { recoverable: false };

fn dreq(reason: DreqReason, recoverable: bool) -> Action {
    SendDreq {
        reason,
        recoverable,
    }
}

fn rej(reason: RejReason, recoverable: bool) -> Action {
    SendRej {
        reason,
        recoverable,
    }
}

fn reject(reason: RejReason, recoverable: bool) -> Action {
    RejectReq {
        reason,
        recoverable,
    }
}

struct Lane(Machine);

impl Lane {
    fn new(role: Role, recovery: bool) -> Self {
        Self(Machine::new(role, recovery))
    }

    fn connecting(role: Role, recovery: bool) -> Self {
        Self::new(role, recovery).after(match role {
            Role::Client => &[Connect, Resolved],
            Role::Server => &[Req],
        })
    }

    fn connected(role: Role, recovery: bool) -> Self {
        Self::connecting(role, recovery).after(match role {
            Role::Client => &[GOOD_REP],
            Role::Server => &[Rtu],
        })
    }

    fn after(mut self, events: &[Event]) -> Self {
        for event in events {
            let _ = self.0.step(*event);
        }
        self
    }

    #[track_caller]
    fn on(mut self, event: Event, actions: &[Action], next: State) -> Self {
        assert_eq!(Vec::from_iter(self.0.step(event)), actions);
        assert_eq!(self.0.state(), next);
        self
    }
}

#[test]
fn a_client_connects_and_recovers_without_a_delay() {
    let qp_error = dreq(DreqReason::QpError, true);
    let renew = [DestroyId, DestroyQp, CreateQp, HURRIED_LOOKUP];
    Lane::new(Role::Client, true)
        .on(Connect, &[PATIENT_LOOKUP], State::Resolving)
        .on(Connect, &[], State::Resolving)
        .on(Resolved, &[SendReq], State::Connecting)
        .on(GOOD_REP, &[AcceptRep, Open], State::Connected)
        .on(
            QpFailed,
            &[qp_error, Drain, ArmDeadline],
            State::Disconnecting,
        )
        .on(QpFailed, &[], State::Disconnecting)
        .on(Drained, &renew, State::Resolving)
        .on(Resolved, &[SendReq], State::Connecting)
        .on(
            GOOD_REP,
            &[AcceptRep, CancelDeadline, Open],
            State::Connected,
        )
        .on(RETRY_REJ, &[Drain, ArmDeadline], State::Disconnecting)
        .on(Drained, &renew, State::Resolving);
}

#[test]
fn a_server_connects_and_recovers() {
    Lane::new(Role::Server, true)
        .on(Connect, &[], State::Waiting)
        .on(Req, &[AcceptReq], State::Connecting)
        .on(Rtu, &[ReadyToSend, Open], State::Connected)
        .on(Rtu, &[], State::Connected)
        .on(
            RETRY_DREQ,
            &[SendDrep, Drain, ArmDeadline],
            State::Disconnecting,
        )
        .on(Drained, &[DestroyId, DestroyQp, CreateQp], State::Waiting)
        .on(Req, &[AcceptReq], State::Connecting)
        .on(Rtu, &[ReadyToSend, CancelDeadline, Open], State::Connected);
}

#[test]
fn a_req_for_a_connected_lane_is_held_until_it_has_drained() {
    let leave = [dreq(DreqReason::QpError, true), Drain, ArmDeadline];
    Lane::connected(Role::Server, true)
        .on(Req, &leave, State::Disconnecting)
        .on(ReqWithdrawn, &[DropReq], State::Disconnecting)
        .on(Req, &[], State::Disconnecting)
        .on(
            Drained,
            &[DestroyId, DestroyQp, CreateQp, AcceptReq],
            State::Connecting,
        );
}

#[test]
fn a_handshake_is_left_to_the_cm_to_end() {
    let holding = || Lane::connecting(Role::Server, true).on(Req, &[], State::Connecting);
    let try_again = reject(RejReason::Reconnecting, true);
    holding().on(Rtu, &[try_again, ReadyToSend, Open], State::Connected);
    holding()
        .on(Unanswered, &[Drain, ArmDeadline], State::Disconnecting)
        .on(
            Drained,
            &[DestroyId, DestroyQp, CreateQp, AcceptReq],
            State::Connecting,
        );

    let spoiled = |role| {
        Lane::connecting(role, true)
            .on(PortDown, &[], State::Connecting)
            .on(QpFailed, &[], State::Connecting)
    };
    let leave = [dreq(DreqReason::QpError, true), Drain, ArmDeadline];
    spoiled(Role::Server).on(Rtu, &leave, State::Disconnecting);
    let leave = [rej(RejReason::LocalFailure, true), Drain, ArmDeadline];
    spoiled(Role::Client).on(GOOD_REP, &leave, State::Disconnecting);
}

#[test]
fn the_back_off_grows_to_its_bound_and_a_port_cuts_it_short() {
    let mut lane = Lane::connected(Role::Client, true).after(&[PortDown, Drained]);
    for ms in [4, 16, 64, 250, 500, 500, 500] {
        lane = lane
            .on(Failed(HURRIED_LOOKUP), &[ArmDelay { ms }], State::Delay)
            .on(DelayOver, &[HURRIED_LOOKUP], State::Resolving);
    }
    lane.on(LookupFailed, &[ArmDelay { ms: 500 }], State::Delay)
        .on(PortUp, &[CancelDelay, HURRIED_LOOKUP], State::Resolving)
        .on(Failed(HURRIED_LOOKUP), &[ArmDelay { ms: 4 }], State::Delay)
        .on(Deadline, &[CancelDelay, Drain], State::Error)
        .on(Drained, &[DestroyQp], State::Error);
}

#[test]
fn a_first_connection_retries_what_was_lost_but_not_a_bad_path() {
    for event in [Unanswered, RETRY_REJ] {
        Lane::connecting(Role::Client, true).on(event, &[Drain, ArmDeadline], State::Disconnecting);
    }
    let resolving = || Lane::new(Role::Client, true).after(&[Connect]);
    resolving().on(
        LookupFailed,
        &[ArmDeadline, HURRIED_LOOKUP],
        State::Resolving,
    );
    resolving().on(Failed(PATIENT_LOOKUP), &[Drain], State::Error);
    Lane::connecting(Role::Client, true).on(Failed(SendReq), &[Drain], State::Error);
}

#[test]
fn without_recovery_a_lookup_has_six_tries() {
    let mut lane = Lane::new(Role::Client, false).after(&[Connect]);
    for _ in 0..5 {
        lane = lane.on(LookupFailed, &[PATIENT_LOOKUP], State::Resolving);
    }
    lane.on(LookupFailed, &[Drain], State::Error);
}

#[test]
fn a_failed_last_step_does_not_count_as_connected() {
    for (role, action, farewell) in [
        (Role::Client, AcceptRep, rej(RejReason::LocalFailure, true)),
        (Role::Server, ReadyToSend, dreq(DreqReason::BadRtu, true)),
    ] {
        let leave = [farewell, Drain, ArmDeadline];
        let lane = Lane::connected(role, true).on(Failed(action), &leave, State::Disconnecting);
        assert!(!lane.0.was_connected());
        assert!(Lane::connected(role, true).0.was_connected());
        assert!(Lane::connected(role, true)
            .after(&[Fatal])
            .0
            .was_connected());
    }
}

#[test]
fn a_failed_lane_drains_and_lets_go_of_everything() {
    let cq_error = dreq(DreqReason::CqError, false);
    let qp_error = dreq(DreqReason::QpError, false);
    let table: [(bool, Event, &[Action]); 6] = [
        (true, FINAL_REJ, &[DestroyId, Drain]),
        (true, FINAL_DREQ, &[SendDrep, DestroyId, Drain]),
        (true, Fatal, &[cq_error, DestroyId, Drain]),
        (false, RETRY_DREQ, &[SendDrep, DestroyId, Drain]),
        (false, QpFailed, &[qp_error, DestroyId, Drain]),
        (false, PortDown, &[qp_error, DestroyId, Drain]),
    ];
    for (recovery, event, actions) in table {
        Lane::connected(Role::Server, recovery)
            .on(event, actions, State::Error)
            .on(Req, &[reject(RejReason::LaneFailed, false)], State::Error)
            .on(Drained, &[DestroyQp], State::Error)
            .on(Close, &[], State::Closed);
    }
}

#[test]
fn an_invalid_rep_is_final() {
    let actions = [rej(RejReason::InvalidRep, false), DestroyId, Drain];
    Lane::connecting(Role::Client, true).on(Rep { valid: false }, &actions, State::Error);
}

#[test]
fn a_lane_that_gets_no_new_qp_rejects_the_held_req() {
    let actions = [reject(RejReason::LaneFailed, false), CancelDeadline];
    Lane::connected(Role::Server, true)
        .after(&[Req, Drained])
        .on(Failed(CreateQp), &actions, State::Error);
}

#[test]
fn an_unwanted_req_disturbs_nothing() {
    let not_server = reject(RejReason::NotServer, false);
    Lane::connected(Role::Client, true).on(Req, &[not_server], State::Connected);
    let cannot = reject(RejReason::LocalFailure, false);
    Lane::connected(Role::Server, false).on(Req, &[cannot], State::Connected);
}

#[test]
fn a_close_leaves_the_dreq_to_the_cm() {
    Lane::connected(Role::Server, true)
        .on(Close, &[DestroyId, Drain], State::Closing)
        .on(Drained, &[DestroyQp], State::Closed)
        .on(Req, &[reject(RejReason::NoLane, false)], State::Closed);
}

/// Goes beyond the executor's contract: any event but `Failed`, in any state.
#[test]
fn whatever_came_before_a_list_has_room_and_a_close_completes() {
    #[rustfmt::skip]
    let events = [
        Connect, Resolved, LookupFailed, Req, ReqWithdrawn, GOOD_REP, Rep { valid: false }, Rtu,
        Unanswered, RETRY_REJ, FINAL_REJ, RETRY_DREQ, FINAL_DREQ, QpFailed, Fatal, PortDown, PortUp,
        Drained, DelayOver, Deadline, Close,
    ];
    let mut unvisited: Vec<_> = [Role::Client, Role::Server]
        .into_iter()
        .flat_map(|role| [false, true].map(|recovery| Machine::new(role, recovery)))
        .collect();
    let mut seen = HashSet::new();
    while let Some(machine) = unvisited.pop() {
        if !seen.insert(machine.clone()) {
            continue;
        }
        let closed = Lane(machine.clone()).after(&[Close, Drained]);
        assert_eq!(closed.0.state(), State::Closed, "{machine:?}");
        for event in events {
            let mut next = machine.clone();
            assert!(next.step(event).into_iter().count() < 8, "{machine:?}");
            unvisited.push(next);
        }
    }
    let states: HashSet<_> = seen.iter().map(Machine::state).collect();
    assert_eq!(states.len(), 10);
}
