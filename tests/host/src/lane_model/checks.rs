// SPDX-License-Identifier: GPL-2.0

//! The runs of the lane model: the real machine keeps every property, and broken ones do not.

use super::Fault::{Reader, *};
use super::*;
use crate::checker::{bound, refute, verify};
use crate::wire::RejReason;

const EVERY_FAULT: &[Fault] = &[
    Loss,
    Repeat,
    EarlyTimer,
    QpFailure,
    LookupFailure,
    LocalFailure,
    CmReject,
    PortChange,
    Reader,
    Close,
    Fatal,
];
/// What an outage does, to both ends, and to messages that it holds up rather than drops.
const OUTAGE: &[Fault] = &[Loss, EarlyTimer, QpFailure];
const NETWORK: &[Fault] = &[Loss, Repeat, EarlyTimer, QpFailure, LookupFailure, CmReject];

fn real_step(machine: &mut Machine, event: Event) -> Vec<Action> {
    machine.step(event).iter().collect()
}

fn from_the_start(faults: &'static [Fault], budget: u8) -> LaneModel {
    LaneModel {
        client: Node::Ours,
        server: Node::Ours,
        faults,
        budget,
        starts_connected: false,
        timers: true,
        stepper: real_step,
        deadline_ignores_readers: false,
    }
}

fn once_connected(faults: &'static [Fault], budget: u8) -> LaneModel {
    LaneModel {
        starts_connected: true,
        ..from_the_start(faults, budget)
    }
}

fn between(client: Node, server: Node, model: LaneModel) -> LaneModel {
    LaneModel {
        client,
        server,
        ..model
    }
}

#[test]
fn holds_under_every_fault() {
    let budget = bound(4, 5);
    verify("every fault", from_the_start(EVERY_FAULT, budget));
}

#[test]
fn holds_across_an_outage() {
    let budget = bound(6, 9);
    verify("outage", once_connected(OUTAGE, budget));
}

#[test]
fn holds_without_features() {
    let faults = &[Loss, EarlyTimer, QpFailure, Reader];
    let model = once_connected(faults, bound(4, 6));
    verify(
        "no features",
        between(Node::Ours, Node::OursWithoutFeatures, model),
    );
}

#[test]
fn holds_with_slow_readers() {
    let faults = &[Loss, EarlyTimer, QpFailure, Reader];
    verify("slow readers", once_connected(faults, bound(5, 7)));
}

#[test]
fn holds_across_an_orderly_close() {
    verify(
        "orderly close",
        once_connected(&[Write, Close, Loss, Repeat], 6),
    );
}

#[test]
fn holds_without_recovery() {
    let budget = bound(4, 6);
    let (on, off) = (Node::Ours, Node::OursWithoutRecovery);
    for (name, client, server) in [
        ("no recovery at the client", off, on),
        ("no recovery at the server", on, off),
        ("no recovery at either", off, off),
    ] {
        let model = from_the_start(EVERY_FAULT, budget);
        verify(name, between(client, server, model));
    }
}

#[test]
fn holds_against_the_reference() {
    let budget = bound(5, 7);
    for (name, client, server) in [
        ("reference client", Node::Reference, Node::Ours),
        ("reference server", Node::Ours, Node::Reference),
    ] {
        let model = from_the_start(NETWORK, budget);
        verify(name, between(client, server, model));
    }
}

#[test]
fn a_failed_write_is_recovered_without_a_timer() {
    let model = LaneModel {
        timers: false,
        ..once_connected(&[QpFailure], 1)
    };
    verify("no timers", model);
}

fn broken(stepper: Stepper) -> LaneModel {
    LaneModel {
        stepper,
        ..from_the_start(EVERY_FAULT, 2)
    }
}

fn without(unwanted: fn(&Action) -> bool, machine: &mut Machine, event: Event) -> Vec<Action> {
    let mut actions = real_step(machine, event);
    actions.retain(|action| !unwanted(action));
    actions
}

#[test]
fn not_waiting_for_the_drain_breaks_the_barrier() {
    let model = broken(|machine, event| {
        let mut actions = real_step(machine, event);
        if actions.contains(&Action::Flush) {
            actions.extend(real_step(
                machine,
                Event::Met(Condition::Flushed { events_held: false }),
            ));
        }
        actions
    });
    refute(BARRIER, model);
}

#[test]
fn opening_before_the_rep_breaks_the_barrier() {
    let model = LaneModel {
        stepper: |machine, event| {
            let mut actions = real_step(machine, event);
            if actions.contains(&Action::SendReq) && machine.runs(crate::events::Timer::Deadline) {
                actions.push(Action::Open);
            }
            actions
        },
        ..once_connected(EVERY_FAULT, 2)
    };
    refute(BARRIER, model);
}

#[test]
fn every_forgotten_release_is_found() {
    let steppers: [Stepper; 5] = [
        |m, e| without(|a| *a == Action::DestroyId, m, e),
        |m, e| without(|a| *a == Action::DestroyQp, m, e),
        |m, e| without(|a| *a == Action::CancelLookup, m, e),
        |m, e| without(|a| *a == Action::DropReq, m, e),
        |m, e| without(|a| matches!(a, Action::RejectReq(..)), m, e),
    ];
    for stepper in steppers {
        let model = LaneModel {
            budget: 3,
            ..broken(stepper)
        };
        refute(RESOURCES, model);
    }
}

#[test]
fn a_double_release_is_found() {
    let model = broken(|machine, event| {
        let mut actions = real_step(machine, event);
        if actions.contains(&Action::DestroyId) {
            actions.push(Action::DestroyId);
        }
        actions
    });
    refute(RESOURCES, model);
}

#[test]
fn ignoring_an_unanswered_req_leaves_the_pair_stuck() {
    let model = broken(|machine, event| match event {
        Event::Unanswered => vec![],
        _ => real_step(machine, event),
    });
    refute(NOT_STUCK, model);
}

#[test]
fn a_missing_deadline_is_found() {
    // It forgets that it is recovering.
    let model = broken(|machine, event| {
        let actions = real_step(machine, event);
        if machine.state() == State::Waiting {
            *machine = Machine::new(Role::Server, true);
        }
        actions
    });
    refute(BOUNDED, model);
}

#[test]
fn a_deadline_that_runs_while_a_rank_reads_is_found() {
    let model = LaneModel {
        deadline_ignores_readers: true,
        client: Node::OursWithoutFeatures,
        ..once_connected(&[QpFailure, Reader], 2)
    };
    refute(SLOW_READER, model);
}

#[test]
fn a_notice_that_is_early_or_missing_is_found() {
    let with = |stepper| LaneModel {
        stepper,
        ..once_connected(&[QpFailure, Reader], 2)
    };
    let early: Stepper = |machine, event| {
        let mut actions = real_step(machine, event);
        if actions.contains(&Action::Open) {
            actions.push(Action::SendBarrierNotice);
        }
        actions
    };
    refute(BARRIER, with(early));
    refute(
        NOT_STUCK,
        with(|m, e| without(|a| *a == Action::SendBarrierNotice, m, e)),
    );
}

#[test]
fn a_close_that_waits_for_no_acknowledgement_is_found() {
    let steppers: [Stepper; 2] = [
        |machine, event| match event {
            Event::PeerClosed => real_step(machine, Event::Dreq { recoverable: false }),
            _ => real_step(machine, event),
        },
        |machine, event| {
            let mut actions = real_step(machine, event);
            actions.extend(real_step(machine, Event::DreqEnded));
            actions
        },
    ];
    for stepper in steppers {
        let model = once_connected(&[Write, Close], 2);
        refute(ORDERLY, LaneModel { stepper, ..model });
    }
}

#[test]
fn not_waiting_for_held_events_breaks_the_barrier() {
    let model = broken(|machine, event| match event {
        Event::Met(Condition::Flushed { .. }) => real_step(
            machine,
            Event::Met(Condition::Flushed { events_held: false }),
        ),
        _ => real_step(machine, event),
    });
    refute(
        BARRIER,
        between(Node::Ours, Node::OursWithoutFeatures, model),
    );
}

#[test]
fn a_dreq_that_does_not_wait_for_the_port_is_found() {
    let model = broken(|machine, event| {
        let mut actions = real_step(machine, event);
        actions.extend(real_step(machine, Event::Met(Condition::PortCanSend)));
        actions
    });
    refute(RESOURCES, model);
}

#[test]
fn never_cutting_off_a_stopped_rank_fails_the_lane() {
    let model = broken(|m, e| without(|a| matches!(a, Action::CutOffStalledReaders), m, e));
    refute(
        SURVIVES,
        between(Node::Ours, Node::OursWithoutFeatures, model),
    );
}

#[test]
fn leaving_the_dreq_to_the_cm_kills_the_peer() {
    let model = broken(|m, e| without(|a| matches!(a, Action::SendDreq(..)), m, e));
    refute(SURVIVES, model);
}

#[test]
fn a_server_that_always_says_later_is_retried_without_end() {
    let model = broken(|machine, event| match event {
        Event::Req if machine.runs(crate::events::Timer::Deadline) => {
            vec![Action::RejectReq(RejReason::Disconnecting, true)]
        }
        _ => real_step(machine, event),
    });
    refute(SETTLES, model);
}

#[test]
fn rejecting_instead_of_holding_needs_a_timer() {
    let model = LaneModel {
        timers: false,
        ..once_connected(&[QpFailure], 1)
    };
    refute(NOT_STUCK, between(Node::Ours, Node::Reference, model));
}
