// SPDX-License-Identifier: GPL-2.0

//! Tables of what one lane state machine does, event by event.

use std::collections::HashSet;
use std::mem::discriminant;

use crate::events::Action::{self, *};
use crate::events::Event::{self, *};
use crate::events::{Condition, State, Timer};
use crate::machine::Machine;
use crate::wire::{DreqReason, RejReason, Role};

const FIRST_LOOKUP: Action = StartLookup { timeout_ms: 10_000 };
const RETRY_LOOKUP: Action = StartLookup { timeout_ms: 1_000 };
const GOOD_REP: Event = Rep { valid: true };
const RETRY_REJ: Event = Rej { recoverable: true };
const FINAL_REJ: Event = Rej { recoverable: false };
const RETRY_DREQ: Event = Dreq { recoverable: true };
const FINAL_DREQ: Event = Dreq { recoverable: false };
const QP_FAILED: Event = Met(Condition::QpFailed);
const CAN_SEND: Event = Met(Condition::PortCanSend);
const FLUSHED: Event = Met(Condition::Flushed { events_held: false });
const FLUSHED_BUT_HELD: Event = Met(Condition::Flushed { events_held: true });
const IN_RINGS: Event = Met(Condition::EventsInRings);
const SENDS_ENDED: Event = Met(Condition::SendsEnded);
const RELEASED: Event = Met(Condition::Released);
const RETRY_QP_ERROR: Action = SendDreq(DreqReason::QpError, true);

#[derive(Clone)]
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

    /// The actions of the step before have succeeded, unless this says that one has not.
    fn step(&mut self, event: Event) -> Vec<Action> {
        if !matches!(event, Failed(_)) {
            self.0.commit(false);
        }
        self.0.step(event).iter().collect()
    }

    fn after(mut self, events: &[Event]) -> Self {
        for event in events {
            self.step(*event);
        }
        self
    }

    #[track_caller]
    fn on(mut self, event: Event, actions: &[Action], next: State) -> Self {
        assert_eq!(self.step(event), actions);
        assert_eq!(self.0.state(), next);
        self
    }

    #[track_caller]
    fn runs(self, timers: &[Timer]) -> Self {
        let mut machine = self.0.clone();
        machine.commit(false);
        let running = Timer::ALL.into_iter().filter(|timer| machine.runs(*timer));
        assert_eq!(Vec::from_iter(running), timers);
        self
    }
}

#[test]
fn a_client_connects_and_recovers_without_a_delay() {
    let renew = [DestroyId, DestroyQp, CreateQp, RETRY_LOOKUP];
    Lane::new(Role::Client, true)
        .on(Connect, &[FIRST_LOOKUP], State::Resolving)
        .on(Connect, &[], State::Resolving)
        .on(Resolved, &[SendReq], State::Connecting)
        .runs(&[])
        .on(GOOD_REP, &[AcceptRep, Open], State::Connected)
        .on(QP_FAILED, &[Flush], State::Disconnecting)
        .on(CAN_SEND, &[RETRY_QP_ERROR], State::Disconnecting)
        .runs(&[Timer::Deadline, Timer::Flush])
        .on(QP_FAILED, &[], State::Disconnecting)
        .on(FLUSHED, &renew, State::Resolving)
        .on(Resolved, &[SendReq], State::Connecting)
        .runs(&[Timer::Deadline])
        .on(GOOD_REP, &[AcceptRep, Open], State::Connected)
        .runs(&[Timer::Heartbeat])
        .on(RETRY_REJ, &[Flush], State::Disconnecting)
        .on(FLUSHED, &renew, State::Resolving);
}

#[test]
fn a_server_connects_and_recovers() {
    Lane::new(Role::Server, true)
        .on(Connect, &[], State::Waiting)
        .on(Req, &[AcceptReq], State::Connecting)
        .on(Rtu, &[ReadyToSend, Open], State::Connected)
        .on(Rtu, &[], State::Connected)
        .on(RETRY_DREQ, &[SendDrep, Flush], State::Disconnecting)
        .on(FLUSHED, &[DestroyId, DestroyQp, CreateQp], State::Waiting)
        .runs(&[Timer::Deadline])
        .on(Req, &[AcceptReq], State::Connecting)
        .on(Rtu, &[ReadyToSend, Open], State::Connected)
        .runs(&[Timer::Heartbeat]);
}

const RENEW_AND_ACCEPT: &[Action] = &[DestroyId, DestroyQp, CreateQp, AcceptReq];

#[test]
fn a_req_for_a_connected_lane_is_held_until_it_has_drained() {
    Lane::connected(Role::Server, true)
        .on(Req, &[Flush], State::Disconnecting)
        .on(CAN_SEND, &[RETRY_QP_ERROR], State::Disconnecting)
        .on(ReqWithdrawn, &[DropReq], State::Disconnecting)
        .on(Req, &[], State::Disconnecting)
        .on(FLUSHED, RENEW_AND_ACCEPT, State::Connecting);
}

#[test]
fn a_dreq_and_its_id_wait_for_the_port() {
    let waiting = Lane::connected(Role::Server, true)
        .on(PortDown, &[Flush], State::Disconnecting)
        .on(FLUSHED, &[], State::Disconnecting)
        .runs(&[Timer::Deadline, Timer::PortRecheck]);
    let sent = [RETRY_QP_ERROR, DestroyId, DestroyQp, CreateQp];
    waiting.clone().on(CAN_SEND, &sent, State::Waiting);
    let answered = [SendDrep, DestroyId, DestroyQp, CreateQp];
    waiting.on(RETRY_DREQ, &answered, State::Waiting);
}

#[test]
fn the_barrier_waits_for_a_reader_with_no_deadline_but_cuts_off_one_that_stalls() {
    let cut_off = [CutOffStalledReaders];
    Lane::connected(Role::Server, true)
        .after(&[RETRY_DREQ, Req])
        .on(FLUSHED_BUT_HELD, &[SetBarrier], State::Disconnecting)
        .runs(&[Timer::Stall])
        .on(Expired(Timer::Stall), &cut_off, State::Disconnecting)
        .runs(&[Timer::StallRecheck])
        .on(Expired(Timer::StallRecheck), &cut_off, State::Disconnecting)
        .on(IN_RINGS, RENEW_AND_ACCEPT, State::Connecting)
        .runs(&[Timer::Deadline]);
}

#[test]
fn an_overloaded_lane_cuts_off_a_reader_that_stalls() {
    let cut_off = [CutOffStalledReaders];
    Lane::connected(Role::Server, true)
        .on(Met(Condition::BackedUp(true)), &[], State::Connected)
        .on(Expired(Timer::Stall), &cut_off, State::Connected)
        .on(Met(Condition::BackedUp(false)), &[], State::Connected)
        .runs(&[Timer::Heartbeat]);
}

#[test]
fn a_flush_that_never_ends_fails_the_lane() {
    Lane::connected(Role::Server, true)
        .after(&[RETRY_DREQ])
        .on(Expired(Timer::Flush), &[DestroyId, DestroyQp], State::Error)
        .runs(&[]);
}

#[test]
fn a_handshake_is_left_to_the_cm_to_end() {
    let holding = || Lane::connecting(Role::Server, true).on(Req, &[], State::Connecting);
    let try_again = RejectReq(RejReason::Reconnecting, true);
    holding().on(Rtu, &[try_again, ReadyToSend, Open], State::Connected);
    holding().on(Unanswered, &[Flush], State::Disconnecting).on(
        FLUSHED,
        RENEW_AND_ACCEPT,
        State::Connecting,
    );

    let failed = |role| {
        Lane::connecting(role, true)
            .on(PortDown, &[], State::Connecting)
            .on(QP_FAILED, &[], State::Connecting)
    };
    failed(Role::Server)
        .on(Rtu, &[Flush], State::Disconnecting)
        .on(CAN_SEND, &[RETRY_QP_ERROR], State::Disconnecting);
    let leave = [SendRej(RejReason::LocalFailure, true), Flush];
    failed(Role::Client).on(GOOD_REP, &leave, State::Disconnecting);
}

#[test]
fn the_back_off_grows_to_its_bound_and_a_port_cuts_it_short() {
    let mut lane = Lane::connected(Role::Client, true).after(&[PortDown, CAN_SEND, FLUSHED]);
    for ms in [4, 16, 64, 250, 500, 500, 500] {
        lane = lane
            .on(Failed(RETRY_LOOKUP), &[], State::Delay { ms })
            .runs(&[Timer::Deadline, Timer::Delay])
            .on(Expired(Timer::Delay), &[RETRY_LOOKUP], State::Resolving);
    }
    lane.on(LookupFailed, &[], State::Delay { ms: 500 })
        .on(PortUp, &[RETRY_LOOKUP], State::Resolving)
        .on(Failed(RETRY_LOOKUP), &[], State::Delay { ms: 4 })
        .on(Expired(Timer::Deadline), &[Flush], State::Error)
        .on(FLUSHED, &[DestroyQp], State::Error)
        .runs(&[]);
}

#[test]
fn a_first_connection_retries_what_was_lost_but_not_a_bad_path() {
    for event in [Unanswered, RETRY_REJ] {
        Lane::connecting(Role::Client, true)
            .on(event, &[Flush], State::Disconnecting)
            .runs(&[Timer::Deadline, Timer::Flush]);
    }
    let resolving = || Lane::new(Role::Client, true).after(&[Connect]);
    resolving()
        .on(LookupFailed, &[RETRY_LOOKUP], State::Resolving)
        .runs(&[Timer::Deadline]);
    resolving().on(Failed(FIRST_LOOKUP), &[Flush], State::Error);
    Lane::connecting(Role::Client, true).on(Failed(SendReq), &[Flush], State::Error);
}

#[test]
fn without_recovery_a_lookup_has_six_tries() {
    let mut lane = Lane::new(Role::Client, false).after(&[Connect]);
    for _ in 0..5 {
        lane = lane.on(LookupFailed, &[FIRST_LOOKUP], State::Resolving);
    }
    lane.on(LookupFailed, &[Flush], State::Error);
}

#[test]
fn a_failed_last_step_does_not_restart_the_deadline() {
    let rej = SendRej(RejReason::LocalFailure, true);
    let client =
        Lane::connected(Role::Client, true).after(&[RETRY_DREQ, FLUSHED, Resolved, GOOD_REP]);
    assert!(client.0.runs(Timer::Deadline));
    client.on(Failed(AcceptRep), &[rej, Flush], State::Disconnecting);
    Lane::connected(Role::Server, true)
        .on(Failed(ReadyToSend), &[Flush], State::Disconnecting)
        .on(
            CAN_SEND,
            &[SendDreq(DreqReason::BadRtu, true)],
            State::Disconnecting,
        );
}

#[test]
fn a_failed_lane_drains_and_lets_go_of_everything() {
    let cq_error = SendDreq(DreqReason::CqError, false);
    let qp_error = SendDreq(DreqReason::QpError, false);
    let table: [(bool, Event, &[Action]); 6] = [
        (true, FINAL_REJ, &[DestroyId, Flush]),
        (true, FINAL_DREQ, &[SendDrep, DestroyId, Flush]),
        (true, Fatal, &[cq_error, DestroyId, Flush]),
        (
            true,
            Met(Condition::CqFailed),
            &[cq_error, DestroyId, Flush],
        ),
        (false, RETRY_DREQ, &[SendDrep, DestroyId, Flush]),
        (false, QP_FAILED, &[qp_error, DestroyId, Flush]),
    ];
    for (recovery, event, actions) in table {
        Lane::connected(Role::Server, recovery)
            .on(event, actions, State::Error)
            .on(
                Req,
                &[RejectReq(RejReason::LaneFailed, false)],
                State::Error,
            )
            .on(FLUSHED_BUT_HELD, &[DestroyQp], State::Error)
            .on(RELEASED, &[], State::Closed);
    }
}

#[test]
fn an_invalid_rep_is_final() {
    let actions = [SendRej(RejReason::InvalidRep, false), DestroyId, Flush];
    Lane::connecting(Role::Client, true).on(Rep { valid: false }, &actions, State::Error);
}

#[test]
fn a_lane_that_gets_no_new_qp_rejects_the_held_req() {
    Lane::connected(Role::Server, true)
        .after(&[Req, CAN_SEND, FLUSHED])
        .on(
            Failed(CreateQp),
            &[RejectReq(RejReason::LaneFailed, false)],
            State::Error,
        )
        .runs(&[]);
}

#[test]
fn an_unwanted_req_disturbs_nothing() {
    let not_server = RejectReq(RejReason::NotServer, false);
    Lane::connected(Role::Client, true).on(Req, &[not_server], State::Connected);
    let cannot = RejectReq(RejReason::LocalFailure, false);
    Lane::connected(Role::Server, false).on(Req, &[cannot], State::Connected);
}

#[test]
fn without_recovery_a_port_may_come_and_go() {
    Lane::connecting(Role::Client, false)
        .on(PortDown, &[], State::Connecting)
        .on(GOOD_REP, &[AcceptRep, Open], State::Connected)
        .on(PortDown, &[], State::Connected);
}

#[test]
fn a_peer_that_keeps_the_barrier_is_told_when_the_reader_has_caught_up() {
    let mut lane = Lane::connected(Role::Server, true);
    lane.0.commit(true);
    let renew = [SetBarrier, DestroyId, DestroyQp, CreateQp, AcceptReq];
    let lane = lane
        .after(&[RETRY_DREQ, Req])
        .on(FLUSHED_BUT_HELD, &renew, State::Connecting);
    lane.clone()
        .on(Rtu, &[ReadyToSend, Open], State::Connected)
        .runs(&[Timer::Heartbeat, Timer::Stall])
        .on(IN_RINGS, &[SendBarrierNotice], State::Connected);
    lane.on(IN_RINGS, &[], State::Connecting).on(
        Rtu,
        &[ReadyToSend, Open, SendBarrierNotice],
        State::Connected,
    );
}

#[test]
fn a_refused_flush_is_not_awaited_long_once_the_lane_is_over() {
    Lane::connected(Role::Server, true)
        .after(&[RETRY_DREQ, Met(Condition::FlushRefused)])
        .runs(&[Timer::Deadline, Timer::Flush])
        .on(Fatal, &[DestroyId], State::Error)
        .on(Expired(Timer::RefusedFlush), &[DestroyQp], State::Error);
}

#[test]
fn a_close_waits_for_its_own_writes_and_then_for_the_peers() {
    let finishing = Lane::connected(Role::Server, true)
        .on(RELEASED, &[], State::Closing)
        .runs(&[Timer::Finish]);
    let lingering = finishing
        .clone()
        .on(
            SENDS_ENDED,
            &[SendDreq(DreqReason::Close, false)],
            State::Closing,
        )
        .runs(&[Timer::Linger]);
    for (lane, last) in [
        (finishing, [Expired(Timer::Finish), RETRY_REJ]),
        (lingering, [Expired(Timer::Linger), DreqEnded]),
    ] {
        for end in [last, [QP_FAILED, Fatal]].concat() {
            lane.clone()
                .on(end, &[DestroyId, Flush], State::Closing)
                .on(FLUSHED, &[DestroyQp], State::Closed)
                .on(Req, &[RejectReq(RejReason::NoLane, false)], State::Closed);
        }
    }
}

#[test]
fn a_peers_close_is_answered_once_the_writes_to_it_have_ended() {
    Lane::connected(Role::Client, true)
        .on(PeerClosed, &[], State::Error)
        .on(RELEASED, &[], State::Closing)
        .on(SENDS_ENDED, &[SendDrep, DestroyId, Flush], State::Closing);
}

/// Goes beyond the executor's contract: any event but `Failed`, in any state.
#[test]
fn whatever_came_before_a_list_has_room_and_a_close_completes() {
    #[rustfmt::skip]
    let mut events = vec![
        Connect, Resolved, LookupFailed, Req, ReqWithdrawn, GOOD_REP, Rep { valid: false }, Rtu,
        Unanswered, RETRY_REJ, FINAL_REJ, RETRY_DREQ, FINAL_DREQ, Fatal, PortDown, PortUp,
        PeerClosed, DreqEnded,
    ];
    events.extend(Condition::ALL.map(Met));
    events.extend(Timer::ALL.map(Expired));
    let mut unvisited: Vec<_> = [Role::Client, Role::Server]
        .into_iter()
        .flat_map(|role| [false, true].map(|recovery| Lane::new(role, recovery)))
        .collect();
    let mut seen = HashSet::new();
    while let Some(lane) = unvisited.pop() {
        if !seen.insert(lane.0.clone()) {
            continue;
        }
        // Timers alone end it, whatever the peer and the driver do.
        let timeouts = [
            RELEASED,
            Expired(Timer::Finish),
            Expired(Timer::Linger),
            Expired(Timer::Flush),
        ];
        let closed = lane.clone().after(&timeouts);
        assert_eq!(closed.0.state(), State::Closed, "{:?}", lane.0);
        for event in &events {
            let mut next = lane.clone();
            next.0.commit(*event == Rtu);
            assert!(next.step(*event).len() < 8, "{:?}", lane.0);
            unvisited.push(next);
        }
    }
    let states: HashSet<_> = seen.iter().map(|m| discriminant(&m.state())).collect();
    assert_eq!(states.len(), 10);
}
