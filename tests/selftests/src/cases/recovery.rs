// SPDX-License-Identifier: GPL-2.0

//! What follows a failed write, or the peer's close.

use super::prelude::*;
use rv::{Errno, Status};
use std::time::Duration;

pub const TESTS: &[Test] = tests![
    only_the_broken_lane_recovers,
    each_kind_of_bad_destination,
    writes_behind_a_failed_one_are_flushed,
    arrivals_are_in_the_ring_before_the_count_rises,
    without_recovery_a_failed_lane_stays_failed,
    both_ends_must_allow_recovery,
    peer_closing_is_final,
    between_two_hosts.group(Group::TwoNode),
];

fn one_lane(env: &Env) -> Config {
    changed(env.new_job(), |job| job.lanes = 1)
}

fn only_the_broken_lane_recovers(env: &Env) {
    let pair = Pair::new(env);
    let mut counts = [1, 1];
    for (from, to) in pair.both_ways() {
        let broken = pair.break_and_recover(from, to);
        counts[usize::from(broken.sconn_index)] += 1;
        for (from, to) in pair.both_ways() {
            for lane in 0..2 {
                assert_eq!(from.file.conn_count(1, lane), Ok(counts[usize::from(lane)]));
                let posted = from.send_checked(to, 1);
                assert_fields!(posted, conn_count: counts[usize::from(posted.sconn_index)]);
            }
        }
    }
}

fn each_kind_of_bad_destination(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let (good, data) = (server.inbox(), fill(&server.buffer, 1));
    let local_only = IBV_ACCESS_KERNEL | raw::ACCESS_LOCAL_WRITE;
    let unwritable = register(&server.file, server.mr.addr, PAGE, local_only).unwrap();
    for target in [
        changed(good, |target| target.key ^= 0x80),
        changed(good, |target| target.address -= 1),
        changed(good, |target| target.address += target.len - 99),
        server.target(&unwritable),
    ] {
        let posted = client.post(client.write(target, 100, 7));
        let event = client.next_event();
        // The peer's DREQ can overtake its NAK.
        let causes = [Status::REMOTE_ACCESS_ERROR, Status::FLUSHED];
        assert!(causes.contains(&Status(event.status)), "{event:?}");
        assert_fields!(
            event,
            kind: RV_WC_RDMA_WRITE,
            wr_id: 7,
            len: 100,
            conn_handle: client.conn.conn_handle,
        );
        client.wait_recovered(posted);
        assert_holds(&server.buffer, 0, &data);
        assert_eq!(server.try_event(), None);
    }
}

/// Posts writes `0..count` in one call, so that all take the same QP. Write `bad` has a wrong key.
fn post_with_failure(from: &End, to: &End, count: u32, bad: usize) {
    let mut writes: Vec<_> = (0..count)
        .map(|id| from.batch_write(to.inbox(), id))
        .collect();
    writes[bad].rkey ^= 0x80;
    writes[bad].length = 8;
    assert_eq!(from.post_batch(&writes).unwrap().0, writes.len());
}

fn writes_behind_a_failed_one_are_flushed(env: &Env) {
    env.require(RV_CAP_POST_BATCH);
    let Pair { server, client } = &Pair::connect(&env.ports, &one_lane(env));
    post_with_failure(client, server, 8, 3);
    for id in 0..8 {
        let event = client.next_event();
        assert_fields!(event, wr_id: id);
        // The peer's DREQ can overtake the acknowledgements, so earlier writes may fail too.
        assert!(id < 3 || event.status != 0, "{event:?}");
    }
    server.wait_counts(2);
    assert_eq!(server.ring.unread().count(), 3, "nothing is sent again");
    assert_eq!(client.try_event(), None);
}

fn arrivals_are_in_the_ring_before_the_count_rises(env: &Env) {
    env.require(RV_CAP_POST_BATCH);
    let pair = Pair::connect(&env.ports, &one_lane(env));
    for ((from, to), count) in pair.both_ways().into_iter().zip(1..) {
        from.wait_counts(count);
        post_with_failure(from, to, 32, 31);
        while from.file.conn_count(1, 0) == Ok(count) {
            std::thread::yield_now();
        }
        assert_eq!(std::iter::from_fn(|| to.try_event()).count(), 31);
        assert_eq!(std::iter::from_fn(|| from.try_event()).count(), 32);
        to.wait_counts(count + 1);
    }
}

fn without_recovery_a_failed_lane_stays_failed(env: &Env) {
    let config = changed(env.new_job(), |job| job.reconnect_timeout = Duration::ZERO);
    let pair = Pair::connect(&env.ports, &config);
    let broken = pair.client.break_lane(pair.server.inbox()).sconn_index;
    for end in [&pair.server, &pair.client] {
        end.wait_failed();
        assert_errno!(end.file.conn_count(1, broken), EIO);
        assert_eq!(end.file.conn_count(1, 1 - broken), Ok(1));
    }
    let write = pair.client.write(pair.server.inbox(), 8, 1);
    let errors = [(); 2].map(|()| pair.client.file.post(write).err());
    assert!(errors.contains(&Some(Errno::EIO)), "{errors:?}");
    assert_fields!(pair.client.conn_stats(), req_sent: 2, conn_recovery: 0);
}

fn both_ends_must_allow_recovery(env: &Env) {
    for unwilling in 0..2 {
        let mut configs = vec![one_lane(env); 2];
        configs[unwilling].reconnect_timeout = Duration::ZERO;
        // If the DREQs cross, the willing server learns only from its deadline.
        configs[1 - unwilling].reconnect_timeout = Duration::from_secs(3);
        let pair = Pair::create_unlike(&env.ports, [&configs[0], &configs[1]]);
        pair.start();
        pair.client.break_lane(pair.server.inbox());
        pair.server.wait_failed();
        pair.client.wait_failed();
    }
}

fn peer_closing_is_final(env: &Env) {
    let Pair { server, client } = Pair::connect(&env.ports, &one_lane(env));
    let (target, config) = (client.inbox(), client.config.clone());
    drop(client);
    server.wait_failed();
    assert_errno!(server.file.post(server.write(target, 8, 1)), EIO);

    let successor = End::create(&env.ports[1], server.port.as_peer(), &config);
    successor.start();
    successor.wait_failed();
    assert_fields!(server.conn_stats(), rej_sent: 1, rep_sent: 1);
}

fn between_two_hosts(env: &Env) {
    let remote = env.remote();
    let (end, target) = End::across(env, &one_lane(env));
    for (server_breaks, count) in [(true, 2), (false, 3)] {
        if server_breaks == remote.is_server() {
            end.break_lane(target);
        }
        end.wait_counts(count);
        end.exchange_checked(env, target);
    }
}
