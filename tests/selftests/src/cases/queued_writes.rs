// SPDX-License-Identifier: GPL-2.0

//! Writes that wait in the kernel for room on their lane's QP.
//!
//! No write ends while a filter drops the packets, so which of them wait is certain.

use super::prelude::*;
use crate::fixture::{
    cgroup::Cgroup,
    filter::Filter,
    system::{figure, pinned_bytes},
};
use rv::{Errno, Port};
use std::ops::Range;

pub const TESTS: &[Test] = tests![
    q_depth_writes_are_accepted_and_arrive.group(Group::Disruptive),
    qp_gets_no_more_than_in_flight_size.group(Group::Disruptive),
    ranks_get_equal_shares_of_bytes.group(Group::Disruptive),
    only_short_writes_keep_to_a_lane.group(Group::Disruptive),
    they_fail_with_their_qp.group(Group::Disruptive),
    close_takes_them_back.group(Group::Disruptive),
    they_outlast_a_release_at_either_end.group(Group::Disruptive),
    they_are_charged_to_the_memory_cgroup.group(Group::Disruptive),
];

/// What each of the default four lanes puts on its QP.
const ON_QP: u32 = 29;

/// A link whose far end, the client's, can lose the writes that come to it.
struct Link {
    ports: [Port; 2],
    wire: Wire,
}

impl Link {
    fn new() -> Self {
        let wire = Wire::add();
        let ports = wire.ipv4();
        wire.far.enter(|| Filter::prepare(&ports[1]));
        Self { ports, wire }
    }

    fn connect(&self, env: &Env, lanes: u8, queue_depth: u32) -> Pair {
        let config = Config {
            lanes,
            queue_depth,
            ring_slots: 1024,
            ..env.new_job()
        };
        self.wire.connect(&self.ports, &config)
    }

    fn losing_writes<T>(&self, body: impl FnOnce() -> T) -> T {
        self.wire.losing_writes(&self.ports[1], body)
    }
}

/// One lane that is as shallow as each of the default four.
fn shallow_lane(env: &Env) -> (Pair, Link, Reloaded) {
    let module = Reloaded::with("in_flight_size=2");
    let link = Link::new();
    (link.connect(env, 1, 400), link, module)
}

fn post_all(from: &End, to: &End, len: u64, ids: Range<u32>) {
    for id in ids {
        from.file.post(from.write(to.inbox(), len, id)).unwrap();
    }
}

/// The tags of the next `count` writes to arrive.
fn arrivals(end: &End, count: u32) -> Vec<u32> {
    Vec::from_iter((0..count).map(|_| end.expect_received().immed & 0xffff))
}

fn expect_sent_in_order(end: &End, ids: Range<u32>) {
    for id in ids {
        assert_fields!(end.expect_sent(), wr_id: u64::from(id));
    }
}

fn q_depth_writes_are_accepted_and_arrive(env: &Env) {
    const DEPTH: u32 = 400;
    let link = Link::new();
    let Pair { server, client } = &link.connect(env, 4, DEPTH);
    assert_fields!(server.attached, q_depth: DEPTH);
    let data = fill(&server.buffer, 1);
    let post = |id: u32| {
        let mut write = server.write(client.inbox(), 8, id);
        write.loc_addr += 8 * u64::from(id);
        write.rem_addr += 8 * u64::from(id);
        server.file.post(write)
    };
    let lanes = link.losing_writes(|| {
        let lanes = Vec::from_iter((0..DEPTH).map(|id| post(id).unwrap().sconn_index));
        assert_eq!(post(DEPTH).map(drop), Err(Errno::ENOMEM));
        assert_fields!(server.conn_stats(), outstand_send_write: DEPTH);
        lanes
    });

    let mut ended = Vec::from_iter((0..DEPTH).map(|_| server.expect_sent().wr_id as u32));
    let mut arrived = arrivals(client, DEPTH);
    for ids in [&mut ended, &mut arrived] {
        // Each lane keeps a rank's order, so this shows that each write took the one that it was told.
        ids.sort_by_key(|id| lanes[*id as usize]);
        assert!(
            ids.is_sorted_by_key(|id| (lanes[*id as usize], *id)),
            "{ids:?}"
        );
        ids.sort();
        assert!(ids.iter().copied().eq(0..DEPTH), "{ids:?}");
    }
    assert_holds(&client.buffer, 0, &data[..8 * DEPTH as usize]);
    assert_fields!(server.conn_stats(), outstand_send_write: 0, conn_recovery: 0);
}

fn qp_gets_no_more_than_in_flight_size(env: &Env) {
    const LEN: u64 = 128 << 10;
    let _module = Reloaded::with("in_flight_size=1");
    let link = Link::new();
    let Pair { server, client } = &link.connect(env, 1, 400);
    let (neighbour, buffer) = (server.sibling(), pages(LEN / PAGE));
    let (source, target) = (
        server.register(&buffer),
        client.target(&client.register(&buffer)),
    );
    link.losing_writes(|| {
        for id in 0..12 {
            server
                .file
                .post(server.write_params(server.conn, &source, target, id))
                .unwrap();
        }
        post_all(&neighbour, client, 64, 99..100);
    });
    assert_eq!(
        arrivals(client, 13),
        [0, 1, 2, 3, 4, 5, 6, 7, 99, 8, 9, 10, 11]
    );
}

/// A write counts as 1 KiB longer than it is, so four of the short ones make a long one.
fn ranks_get_equal_shares_of_bytes(env: &Env) {
    let (Pair { server, client }, link, _module) = &shallow_lane(env);
    let neighbour = server.sibling();
    link.losing_writes(|| {
        post_all(server, client, 0, 0..ON_QP);
        post_all(server, client, 7 << 10, 100..110);
        post_all(&neighbour, client, 1 << 10, 200..240);
    });
    assert!(arrivals(client, ON_QP).into_iter().eq(0..ON_QP));
    for round in 0..10 {
        let short = 200 + 4 * round;
        assert_eq!(
            arrivals(client, 5),
            [short, short + 1, short + 2, 100 + round, short + 3]
        );
    }
}

fn only_short_writes_keep_to_a_lane(env: &Env) {
    let link = Link::new();
    let Pair { server, client } = &link.connect(env, 4, 400);
    let neighbour = server.sibling();
    let lane = |from: &End, len| {
        from.file
            .post(from.write(client.inbox(), len, 0))
            .unwrap()
            .sconn_index
    };
    link.losing_writes(|| {
        assert_eq!([(); 6].map(|()| lane(server, PAGE + 1)), [0, 1, 2, 3, 0, 1]);
        // The second rank's own lane is 1, even when its QP is full.
        for _ in 0..ON_QP + 1 {
            assert_eq!(lane(&neighbour, PAGE), 1);
        }
        // From then on the first keeps to its own too, though the next lane has only its writes.
        assert_eq!([(); 6].map(|()| lane(server, PAGE)), [0; 6]);
        // These take turns, and pass over the full QP.
        assert_eq!([(); 4].map(|()| lane(&neighbour, PAGE + 1)), [2, 3, 0, 2]);
    });
}

fn they_fail_with_their_qp(env: &Env) {
    let (pair, link, _module) = &shallow_lane(env);
    let Pair { server, client } = pair;
    let mut bad = server.write(client.inbox(), 8, 0);
    bad.rkey ^= 0x80;
    let posted = link.losing_writes(|| {
        let posted = server.file.post(bad).unwrap();
        for id in 1..100 {
            let result = server.file.post(server.write(client.inbox(), 8, id));
            assert_fields!(result.unwrap(), conn_count: posted.conn_count);
        }
        posted
    });
    server.wait_recovered(posted);
    for id in 0..100 {
        let event = server
            .try_event()
            .expect("the count rose before a write had ended");
        assert!(event.wr_id == id && event.status != 0, "{id}: {event:?}");
    }
    // Its events would come after those of any write that had gone on the new QP.
    pair.check_traffic();
    assert_fields!(server.conn_stats(), outstand_send_write: 0, send_write_cqe_fail: 100);
}

fn close_takes_them_back(env: &Env) {
    let (pair, link, _module) = &shallow_lane(env);
    let Pair { server, client } = pair;
    let (pinned, leaver) = (pinned_bytes(), server.sibling());
    link.losing_writes(|| {
        post_all(server, client, 8, 0..ON_QP + 10);
        post_all(&leaver, client, 8, 100..150);
        drop(leaver);
        assert_eq!(pinned_bytes(), pinned);
        assert_fields!(server.conn_stats(), outstand_send_write: ON_QP + 10);
    });
    expect_sent_in_order(server, 0..ON_QP + 10);
    assert!(arrivals(client, ON_QP + 10).into_iter().eq(0..ON_QP + 10));
    assert_fields!(server.send_checked(client, 1), conn_count: 1);
}

/// There are more than the first credits cover, so the closing lane must go on granting.
fn they_outlast_a_release_at_either_end(env: &Env) {
    env.require(RV_CAP_CONN_RELEASE);
    let (first, link, _module) = &shallow_lane(env);
    let second = &link.connect(env, 1, 400);
    for (Pair { server, client }, leaver) in [(first, &first.server), (second, &second.client)] {
        link.losing_writes(|| {
            post_all(server, client, 8, 0..100);
            leaver.file.conn_release(leaver.conn.handle).unwrap();
        });
        expect_sent_in_order(server, 0..100);
        assert!(arrivals(client, 100).into_iter().eq(0..100));
    }
}

fn they_are_charged_to_the_memory_cgroup(env: &Env) {
    const WRITES: u32 = 8192;
    /// Less than a write's addresses, keys and ID take, and more than the cgroup's figure can lag.
    const LEAST: u64 = 64 * WRITES as u64;
    env.require(RV_CAP_POST_BATCH);
    let link = Link::new();
    let cgroup = Cgroup::enter("memory");
    let charged = || figure(&cgroup.file("memory.stat"), "kernel");
    let Pair { server, client } = link.connect(env, 4, WRITES);
    let (idle, leaver) = (charged(), server.sibling());
    let batch = vec![leaver.batch_write(client.inbox(), 0); RV_MAX_BATCH as usize];
    link.losing_writes(|| {
        for _ in 0..WRITES / RV_MAX_BATCH {
            assert_eq!(leaver.post_batch(&batch).unwrap().0, batch.len());
        }
        wait_until("the writes to be charged", || charged() > idle + LEAST);
        drop(leaver);
    });
    wait_until("the charge to go", || charged() < idle + LEAST);
}
