// SPDX-License-Identifier: GPL-2.0

//! CONN_GET_STATS and GET_EVENT_STATS.

use super::prelude::*;
use std::time::{Duration, Instant};

pub const TESTS: &[Test] = tests![
    first_connection,
    writes,
    recoveries,
    heartbeats,
    peer_closes,
    lanes_add_up,
    handle_0_covers_the_files_connections,
];

type Stats = rv_conn_get_stats_params_out;

const SERVER: u8 = RV_CONN_STAT_FLAG_SERVER as u8;
const CLIENT: u8 = RV_CONN_STAT_FLAG_CLIENT as u8;
const WAS_CONNECTED: u8 = RV_CONN_STAT_FLAG_WAS_CONNECTED as u8;

fn first_connection(env: &Env) {
    const PAUSE: Duration = Duration::from_millis(50);
    let start = Instant::now();
    let pair = Pair::create(&env.ports, &env.new_job());
    let blank = Stats {
        index: 255,
        num_conn: 2,
        ..Default::default()
    };
    assert_eq!(
        pair.server.conn_stats(),
        Stats {
            flags: SERVER,
            ..blank
        }
    );
    assert_eq!(
        pair.client.conn_stats(),
        Stats {
            flags: CLIENT,
            ..blank
        }
    );
    std::thread::sleep(PAUSE);
    pair.start();

    let (server, client) = (pair.server.conn_stats(), pair.client.conn_stats());
    let micros = |time: Duration| time.as_micros() as u64;
    let elapsed = micros(start.elapsed());
    assert!(
        (micros(PAUSE)..elapsed).contains(&server.wait_time),
        "{server:?}"
    );
    for time in [
        server.connect_time,
        client.connect_time,
        client.resolve_time,
    ] {
        assert!((1..elapsed).contains(&time), "{server:?} {client:?}");
    }
    let expected = Stats {
        flags: SERVER | WAS_CONNECTED,
        req_recv: 2,
        rep_sent: 2,
        rtu_recv: 2,
        wait_time: server.wait_time,
        connect_time: server.connect_time,
        ..blank
    };
    assert_eq!(server, expected);
    let expected = Stats {
        flags: CLIENT | WAS_CONNECTED,
        resolve: 2 * lookups(env),
        req_sent: 2,
        rep_recv: 2,
        rtu_sent: 2,
        resolve_time: client.resolve_time,
        connect_time: client.connect_time,
        ..blank
    };
    assert_eq!(client, expected);
}

/// A connection counts for the whole job, and a ring for its own file.
fn writes(env: &Env) {
    let pair = Pair::new(env);
    let Pair { server, client } = &pair;
    let sibling = client.sibling();
    for (from, to, len) in [
        (client, server, 100),
        (&sibling, server, 20),
        (server, client, 3),
    ] {
        from.post(from.write(to.inbox(), len, 1));
        from.expect_sent();
        to.expect_received();
    }
    pair.break_and_recover(client, server);
    assert_fields!(
        sibling.conn_stats(),
        post_write: 3,
        post_write_bytes: 128,
        post_write_fail: 0,
        outstand_send_write: 0,
        send_write_cqe: 2,
        send_write_cqe_fail: 1,
        recv_write_cqe: 1,
        recv_write_bytes: 3,
        recv_cqe_fail: 0,
    );
    assert_fields!(server.conn_stats(), recv_write_cqe: 2, recv_write_bytes: 120);
    let expected = rv_event_stats_params_out {
        send_write_cqe: 1,
        send_write_cqe_fail: 1,
        send_write_bytes: 100,
        recv_write_cqe: 1,
        recv_write_cqe_fail: 0,
        recv_write_bytes: 3,
    };
    assert_eq!(client.file.event_stats(), Ok(expected));
    assert_fields!(sibling.file.event_stats().unwrap(), send_write_bytes: 20, recv_write_cqe: 0);
}

/// How many routes a lane looks up to connect for the first time. InfiniBand needs none.
fn lookups(env: &Env) -> u32 {
    env.ports[0].lid.is_none().into()
}

fn recoveries(env: &Env) {
    let pair = Pair::connect(&env.ports, &changed(env.new_job(), |job| job.lanes = 1));
    let first = pair.client.conn_stats();
    for (from, to) in pair.both_ways() {
        pair.break_and_recover(from, to);
    }
    let (server, client) = (pair.server.conn_stats(), pair.client.conn_stats());
    assert_fields!(client, resolve: lookups(env), connect_time: first.connect_time, reresolve_fail: 0);
    assert_fields!(client, rtu_sent: 3, rewait_time: 0);
    if lookups(env) != 0 {
        assert_fields!(client, reresolve: client.req_sent - 1);
    }
    assert!(
        server.dreq_sent + client.dreq_sent >= 2,
        "{server:?} {client:?}"
    );
    assert!(server.max_rewait_time <= server.rewait_time, "{server:?}");
    assert!(
        (1..client.reresolve_time).contains(&client.max_reresolve_time),
        "{client:?}"
    );
    for end in [server, client] {
        assert_fields!(end, conn_recovery: 2, unexp_event: 0);
        assert!(end.connected_time > 0, "{end:?}");
        assert!(
            (1..end.reconnect_time).contains(&end.max_reconnect_time),
            "{end:?}"
        );
    }
}

fn heartbeats(env: &Env) {
    let quiet = Pair::new(env);
    let config = changed(env.new_job(), |job| {
        job.heartbeat = Duration::from_millis(20)
    });
    let pair = Pair::connect(&env.ports, &config);
    for end in [&pair.server, &pair.client] {
        // An end that hears the other's heartbeats need send none.
        wait_until("heartbeats", || {
            let stats = end.conn_stats();
            stats.send_hb_cqe + stats.recv_hb_cqe >= 10
        });
        let stats = end.conn_stats();
        assert!(stats.post_hb >= stats.send_hb_cqe, "{stats:?}");
        assert_fields!(stats, post_hb_fail: 0, send_hb_cqe_fail: 0, post_write: 0, recv_write_cqe: 0);
        assert_eq!(end.try_event(), None);
    }
    let both = [pair.server.conn_stats(), pair.client.conn_stats()];
    assert!(
        both.iter().any(|end| end.send_hb_cqe > 0) && both.iter().any(|end| end.recv_hb_cqe > 0)
    );
    pair.check_traffic();
    assert_fields!(quiet.client.conn_stats(), post_hb: 0, recv_hb_cqe: 0);
}

fn peer_closes(env: &Env) {
    let Pair { server, client } = Pair::new(env);
    drop(client);
    wait_until("both answers", || server.conn_stats().drep_sent == 2);
    assert_fields!(server.conn_stats(), dreq_recv: 2, dreq_sent: 0, flags: SERVER | WAS_CONNECTED);
}

fn lanes_add_up(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let used = client.send_checked(server, 1).sconn_index;
    let [a, b] = [used, 1 - used].map(|lane| {
        let stats = client.file.conn_stats(client.conn.handle, Some(lane));
        assert_fields!(stats.unwrap(), index: lane, num_conn: 1, req_sent: 1);
        stats.unwrap()
    });
    assert_eq!((a.post_write, b.post_write), (1, 0));
    assert_fields!(
        client.conn_stats(),
        post_write: 1,
        connect_time: a.connect_time.max(b.connect_time),
        resolve_time: a.resolve_time.max(b.resolve_time),
    );
}

fn handle_0_covers_the_files_connections(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    client.send_checked(server, 1);
    assert_eq!(client.file.conn_stats(0, Some(77)), Ok(client.conn_stats()));

    let without_handles = Rank::attach(&client.port, &client.config);
    let stats = without_handles.file.conn_stats(0, None).unwrap();
    assert_fields!(stats, index: 255, num_conn: 0, flags: WAS_CONNECTED, post_write: 0);

    // The client serves a higher address, which never calls.
    client.create(&changed(client.peer, |peer| {
        peer.gid = [0xfd; 16].into();
        peer.lid = peer.lid.and(Some(0xbfff));
    }));
    let stats = client.file.conn_stats(0, None).unwrap();
    assert_fields!(stats, num_conn: 4, flags: SERVER | CLIENT, post_write: 1);
}
