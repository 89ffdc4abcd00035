// SPDX-License-Identifier: GPL-2.0

//! POST_BATCH.

use super::prelude::*;
use crate::fixture::mapping::Mapping;
use rv::Errno;

pub const TESTS: &[Test] = tests![
    each_write_has_its_data_and_its_event,
    results_name_the_lane_and_its_count,
    largest_batch,
    may_span_connections,
    stops_at_the_first_bad_write,
    reports_exactly_what_fitted,
    refuses_bad_arguments,
    faults_lose_no_accepted_write,
];

/// `count` writes of no bytes from the client, numbered from 0.
fn numbered(pair: &Pair, count: u32) -> Vec<rv_batch_write> {
    let write = |id| pair.client.batch_write(pair.server.inbox(), id);
    (0..count).map(write).collect()
}

fn pair_with(env: &Env, change: fn(&mut Config)) -> Pair {
    env.require(RV_CAP_POST_BATCH);
    Pair::connect(&env.ports, &changed(env.new_job(), change))
}

/// Checks that writes `0..count`, and no others, end at the client and arrive at the server.
#[track_caller]
fn assert_delivered(Pair { server, client }: &Pair, count: usize) {
    let mut sent = Vec::from_iter((0..count).map(|_| client.expect_sent().wr_id));
    let mut received =
        Vec::from_iter((0..count).map(|_| u64::from(server.expect_received().immed)));
    sent.sort();
    received.sort();
    assert_eq!(sent, Vec::from_iter(0..count as u64));
    assert_eq!(received, sent);
    assert_fields!(client.conn_stats(), outstand_send_write: 0);
    assert_eq!((client.try_event(), server.try_event()), (None, None));
}

fn each_write_has_its_data_and_its_event(env: &Env) {
    let pair = pair_with(env, |_| {});
    let data = fill(&pair.client.buffer, 1);
    let mut expected = fill(&pair.server.buffer, 2);
    let mut writes = numbered(&pair, 50);
    for (number, write) in writes.iter_mut().enumerate() {
        let (from, to, len) = (number * 7, number * 301, number * 5 + 1);
        write.loc_addr += from as u64;
        write.rem_addr += to as u64;
        write.length = len as u32;
        expected[to..][..len].copy_from_slice(&data[from..][..len]);
    }
    assert_eq!(pair.client.post_batch(&writes).unwrap().0, 50);
    assert_delivered(&pair, 50);
    assert_holds(&pair.server.buffer, 0, &expected);
    let bytes = writes.iter().map(|write| u64::from(write.length)).sum();
    assert_fields!(pair.client.conn_stats(), post_write: 50, post_write_bytes: bytes, send_write_cqe: 50);
    assert_fields!(pair.client.file.event_stats().unwrap(), send_write_bytes: bytes);
}

fn results_name_the_lane_and_its_count(env: &Env) {
    let pair = pair_with(env, |_| {});
    let Pair { server, client } = &pair;
    pair.break_and_recover(client, server);
    let posted_on = |lane| client.file.conn_stats(1, Some(lane)).unwrap().post_write;
    let before = [0, 1].map(posted_on);
    let (accepted, results) = client.post_batch(&numbered(&pair, 50)).unwrap();
    assert_eq!(accepted, 50);
    for lane in 0..2 {
        let expected = rv_batch_result {
            sconn_index: lane.into(),
            conn_count: client.file.conn_count(1, lane).unwrap(),
            ..Default::default()
        };
        let reported = results.iter().filter(|result| **result == expected).count();
        assert_ne!(reported, 0, "50 writes do not fit one lane");
        assert_eq!(posted_on(lane) - before[usize::from(lane)], reported as u64);
    }
}

fn largest_batch(env: &Env) {
    let pair = pair_with(env, |job| job.queue_depth = 1024);
    let writes = numbered(&pair, RV_MAX_BATCH + 1);
    assert_errno!(pair.client.post_batch(&writes), EINVAL);
    assert_eq!(pair.client.post_batch(&writes[..1024]).unwrap().0, 1024);
    assert_delivered(&pair, 1024);
}

fn may_span_connections(env: &Env) {
    let pair = pair_with(env, |_| {});
    let Pair { server, client } = &pair;
    // Another `rem_addr` at both ends makes another connection, here with a second rank.
    let other = Rank::attach(&server.port, &server.config);
    let target = other.target(&other.register(&server.buffer));
    let create = raw::create_params(&server.port, &server.peer);
    other
        .file
        .conn_create(changed(create, |create| create.rem_addr ^= 1))
        .unwrap();
    let create = raw::create_params(&client.port, &client.peer);
    let second = client
        .file
        .conn_create(changed(create, |create| create.rem_addr ^= 1))
        .unwrap();
    client.connect(second, &client.peer);
    client.wait_connected(second);

    let mut writes = numbered(&pair, 5);
    for (write, id) in writes[2..4].iter_mut().zip(2..) {
        *write = client.batch_write(target, id);
        write.handle = second.handle;
    }
    assert_eq!(client.post_batch(&writes).unwrap().0, 5);
    for _ in 0..5 {
        let event = client.expect_sent();
        let conn = if (2..4).contains(&event.wr_id) {
            second
        } else {
            client.conn
        };
        assert_fields!(event, conn_handle: conn.conn_handle);
    }
    server.wait_unread(3);
    other.wait_unread(2);
}

fn stops_at_the_first_bad_write(env: &Env) {
    let pair = pair_with(env, |_| {});
    let faults = changes![rv_batch_write:
        |w| w.handle += 1,
        |w| w.mr_handle += 1,
        |w| w.loc_addr -= 1,
        |w| w.loc_addr = u64::MAX,
        |w| w.length = u32::MAX,
        |w| w.flags = 1 << 31,
    ];
    for ((what, change), bad) in faults.into_iter().zip([1, 2, 15, 16, 17, 33]) {
        let mut writes = numbered(&pair, bad as u32 + 3);
        change(&mut writes[bad]);
        assert_errno!(pair.client.post_batch(&writes[bad..]), EINVAL, "{what}");
        let (accepted, results) = pair.client.post_batch(&writes).unwrap();
        assert_eq!(
            (accepted, results[bad].error),
            (bad, Errno::EINVAL as u32),
            "{what}"
        );
        assert!(results[..bad].iter().all(|result| result.error == 0));
        assert_eq!(results[bad + 1], Default::default(), "not tried");
        assert_delivered(&pair, bad);
    }
}

fn reports_exactly_what_fitted(env: &Env) {
    let pair = pair_with(env, |job| job.queue_depth = 6);
    let (accepted, results) = pair.client.post_batch(&numbered(&pair, 100)).unwrap();
    // Writes that complete during the call make room for more.
    assert!(accepted >= 6, "{accepted}");
    if let Some(refused) = results.get(accepted) {
        let errno = Errno::from_raw(refused.error as i32);
        assert!(matches!(errno, Errno::ENOMEM | Errno::EAGAIN), "{errno}");
    }
    assert_delivered(&pair, accepted);
}

fn call(end: &End, mut params: rv_post_batch_params) -> raw::Result<u32> {
    // SAFETY: The callers' arrays are long enough, or inaccessible where they are not.
    unsafe {
        end.file
            .ioctl(RV_IOCTL_POST_BATCH, (&raw mut params).cast())
    }
}

fn refuses_bad_arguments(env: &Env) {
    let pair = pair_with(env, |_| {});
    let (writes, mut result) = (numbered(&pair, 1), rv_batch_result::default());
    let params = rv_post_batch_params {
        writes: writes.as_ptr() as u64,
        results: &raw mut result as u64,
        count: 1,
        flags: 0,
    };
    let call = |change| call(&pair.client, changed(params, change));
    assert_errno!(call(|p| p.count = 0), EINVAL);
    assert_errno!(call(|p| p.count = u32::MAX), EINVAL);
    assert_errno!(call(|p| p.flags = 1), EINVAL);
    assert_errno!(call(|p| p.writes = UNMAPPED), EFAULT);
    assert_errno!(call(|p| p.writes = u64::MAX), EFAULT);
    Process::spawn(|_| assert_errno!(call(|_| {}), EINVAL, "not the owner")).join();
    assert_eq!(call(|_| {}), Ok(1));
    assert_delivered(&pair, 1);
}

fn faults_lose_no_accepted_write(env: &Env) {
    const READABLE: usize = 40;
    let pair = pair_with(env, |job| job.queue_depth = 128);
    let writes = numbered(&pair, READABLE as u32);
    let memory = Mapping::private(2);
    memory.protect(PAGE, PAGE, libc::PROT_NONE);
    let start = memory.at(PAGE - size_of_val(&writes[..]) as u64);
    // SAFETY: They fill the end of the first page, which is aligned for them.
    unsafe { writes.as_ptr().copy_to(start.cast(), READABLE) };
    let mut params = rv_post_batch_params {
        writes: start as u64,
        results: memory.addr,
        count: READABLE as u32 + 1,
        flags: 0,
    };
    let accepted = call(&pair.client, params).unwrap() as usize;
    assert!(accepted <= READABLE);
    assert_delivered(&pair, accepted);

    (params.results, params.count) = (UNMAPPED, 3);
    assert_eq!(call(&pair.client, params), Ok(3));
    assert_delivered(&pair, 3);
}
