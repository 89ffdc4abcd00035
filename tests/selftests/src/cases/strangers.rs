// SPDX-License-Identifier: GPL-2.0

//! CM messages that no working peer of the job would send, and a peer that falls silent.

use super::prelude::*;
use crate::fixture::{
    mock_peer::{Kind, Mad, MockPeer},
    system::KernelLog,
};

pub const TESTS: &[Test] = tests![
    bad_requests_disturb_no_lane.group(Group::Disruptive),
    random_requests_disturb_no_lane
        .group(Group::Disruptive)
        .campaign(),
    bad_reply_fails_only_its_connection.group(Group::Disruptive),
    malformed_dreq_is_a_close.group(Group::Disruptive),
    endless_retries_are_cut_short.group(Group::Disruptive),
];

// The reasons of docs/protocol.md.
const INVALID_REQ: u8 = 1;
const INVALID_REP: u8 = 2;
const NO_LANE: u8 = 3;
const MISMATCH: u8 = 4;

/// One job with two connections of one lane: to the mock, and to a real peer.
struct Setup {
    end: End,
    neighbours: Pair,
    mock: MockPeer,
}

impl Setup {
    fn new(env: &Env, is_server: bool) -> Self {
        let config = Config {
            lanes: 1,
            ..env.new_job()
        };
        let mock = MockPeer::new();
        let ports = [mock.server_port.clone(), mock.client_port.clone()];
        Self {
            end: mock.rank(&ports[usize::from(!is_server)], &config),
            neighbours: Pair::connect(&ports, &config),
            mock,
        }
    }

    #[track_caller]
    fn assert_neighbours_undisturbed(&self) {
        for (from, to) in self.neighbours.both_ways() {
            assert_fields!(from.send_checked(to, 1), conn_count: 1);
        }
    }

    #[track_caller]
    fn assert_undisturbed(&self) {
        self.assert_neighbours_undisturbed();
        let end = &self.end;
        assert_fields!(end.conn_stats(), rep_sent: 1, dreq_sent: 0);
        let posted = end.file.post(end.write(end.inbox(), 8, 0));
        assert_fields!(posted.unwrap(), conn_count: 1);
    }
}

#[track_caller]
fn assert_final_rejection(mut answer: Mad, reason: u8, what: &str) {
    assert_eq!(answer.kind, Kind::Rej, "{what}");
    let data = answer.private_data();
    assert_eq!((data[12], data[16]), (reason, 0), "{what}");
}

fn bad_requests_disturb_no_lane(env: &Env) {
    type Alter = fn(&mut [u8]);
    let faults: [(&str, Alter, u8); 12] = [
        ("all zeros", |data| data.fill(0), INVALID_REQ),
        ("all ones", |data| data.fill(0xff), INVALID_REQ),
        ("the magic number", |data| data[7] ^= 1, INVALID_REQ),
        ("an old version", |data| data[8] = 1, INVALID_REQ),
        ("a long key", |data| data[15] = 17, INVALID_REQ),
        ("a short key", |data| data[15] = 15, NO_LANE),
        ("an empty key", |data| data[15] = 0, NO_LANE),
        ("another key", |data| data[31] ^= 0x80, NO_LANE),
        ("another user", |data| data[35] ^= 1, NO_LANE),
        ("the next lane", |data| data[14] = 1, NO_LANE),
        ("the highest lane", |data| data[14] = 255, NO_LANE),
        (
            "other settings",
            |data| data[40..47].copy_from_slice(b"RVFB\x01\x02\x09"),
            MISMATCH,
        ),
    ];
    let setup = Setup::new(env, true);
    let Setup { end, mock, .. } = &setup;
    // The lane must survive them while it waits, as well as once it is connected.
    for connected in [false, true] {
        if connected {
            mock.connect(end);
        }
        // Settings that differ also end a connection that has never been up.
        for (what, alter, reason) in faults
            .into_iter()
            .filter(|it| connected || it.2 != MISMATCH)
        {
            let mut req = mock.request(end);
            alter(req.private_data());
            assert_final_rejection(mock.ask(end, &req), reason, what);
        }
    }
    setup.assert_undisturbed();
}

fn random_requests_disturb_no_lane(env: &Env) {
    let setup = Setup::new(env, true);
    let Setup { end, mock, .. } = &setup;
    mock.connect(end);
    let (mut rng, mut log) = (env.rng(), KernelLog::follow());
    for _ in env.rounds(100) {
        let mut req = mock.request(end);
        let data = req.private_data();
        rng.fill(&mut data[rng.clone().usize(..32)..]);
        data[32..36].copy_from_slice(&u32::MAX.to_le_bytes());
        assert_eq!(mock.ask(end, &req).kind, Kind::Rej);
    }
    let lines = log.lines().len();
    assert!(lines <= 2 * log.allowance(), "{lines} log lines");
    setup.assert_undisturbed();
}

fn bad_reply_fails_only_its_connection(env: &Env) {
    let setup = Setup::new(env, false);
    let Setup { end, mock, .. } = &setup;
    let mut rep = mock.receive(Kind::Req).answer(Kind::Rep);
    rep.private_data()[0] ^= 1;
    assert_final_rejection(mock.ask(end, &rep), INVALID_REP, "the magic number");
    end.wait_failed();
    setup.assert_neighbours_undisturbed();
}

fn malformed_dreq_is_a_close(env: &Env) {
    let setup = Setup::new(env, true);
    let Setup { end, mock, .. } = &setup;
    let mut dreq = mock.connect(end).answer(Kind::Dreq);
    dreq.private_data().fill(0xff);
    assert_eq!(mock.ask(end, &dreq).kind, Kind::Drep);
    end.wait_failed();
    assert_fields!(end.conn_stats(), rewait_time: 0);
    setup.assert_neighbours_undisturbed();
}

/// Intel's module asks for a retry count that soft-RoCE takes as "for ever".
fn endless_retries_are_cut_short(env: &Env) {
    let setup = Setup::new(env, true);
    let Setup { end, mock, .. } = &setup;
    mock.connect(end);
    let posted = end.post(end.write(end.inbox(), 8, 5));
    let event = end.next_event();
    assert!(event.wr_id == 5 && event.status != 0, "{event:?}");
    let recoverable = mock.receive(Kind::Dreq).private_data()[16];
    assert_eq!(recoverable, 1);
    mock.connect(end);
    end.wait_recovered(posted);
    setup.assert_neighbours_undisturbed();
}
