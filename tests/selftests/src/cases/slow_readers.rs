// SPDX-License-Identifier: GPL-2.0

//! Rings that are full, because their readers are slow, stopped or up to no good.

use super::prelude::*;
use crate::fixture::system::Setting;
use rv::Errno;
use std::{
    ops::Range,
    sync::atomic::Ordering::Release,
    thread,
    time::{Duration, Instant},
};

pub const TESTS: &[Test] = tests![
    thousand_events_are_held_in_order,
    senders_are_pushed_back,
    senders_are_pushed_back_without_credits.group(Group::Disruptive),
    own_events_push_back_on_the_poster,
    barrier_follows_writes_that_succeeded,
    barrier_holds_up_only_its_senders,
    barrier_outlasts_further_failures,
    slow_reader_outlasts_the_deadline,
    barrier_waits_for_held_events.group(Group::Disruptive),
    own_deadline_waits_for_the_reader.group(Group::Disruptive),
    req_outlasts_a_long_drain
        .group(Group::Disruptive)
        .soak_only(),
    close_releases_the_barrier,
    stopped_rank_is_cut_off.group(Group::Disruptive),
    stopped_rank_cannot_block_recovery.group(Group::Disruptive),
    stall_timeout_can_change_under_a_job.group(Group::Disruptive),
    lone_rank_is_never_cut_off.group(Group::Disruptive),
    scribbling_harms_only_the_scribbler.campaign(),
];

/// How many events a ring holds back before senders feel it.
const HOLD_LIMIT: u32 = 4096;
const SLOTS: u32 = 128;
/// Long enough for something that must not happen to have had its chance.
const QUIET_PERIOD: Duration = Duration::from_millis(1500);

/// One lane, so that writes arrive in the order they were posted.
fn ordered_job(env: &Env) -> Config {
    Config {
        lanes: 1,
        ring_slots: SLOTS,
        ..env.new_job()
    }
}

fn ordered_pair(env: &Env) -> Pair {
    Pair::connect(&env.ports, &ordered_job(env))
}

/// Posts writes for as long as any is accepted or completes within `limit`, taking their send
/// events. Gives the numbers posted and completed.
fn post_until_blocked(from: &End, to: &End, ids: Range<u32>, limit: Duration) -> (u32, u32) {
    let (mut posted, mut completed, mut progress) = (0, 0, Instant::now());
    while completed < ids.len() as u32 && progress.elapsed() < limit {
        let before = posted + completed;
        while let Some(id) = ids.clone().nth(posted as usize) {
            match from.file.post(from.write(to.inbox(), 8, id)) {
                Err(Errno::EAGAIN | Errno::ENOMEM) => break,
                result => result.unwrap(),
            };
            posted += 1;
        }
        while let Some(event) = from.try_event() {
            assert_fields!(event, status: 0, wr_id: u64::from(ids.start + completed));
            completed += 1;
        }
        if posted + completed == before {
            thread::sleep(Duration::from_millis(2));
        } else {
            progress = Instant::now();
        }
    }
    (posted, completed)
}

#[track_caller]
fn send_all(from: &End, to: &End, ids: Range<u32>) {
    let count = ids.len() as u32;
    assert_eq!(post_until_blocked(from, to, ids, PATIENCE), (count, count));
}

/// Reads with no call into the module.
#[track_caller]
fn receive_all(end: &End, ids: Range<u32>) {
    for id in ids {
        let immed = end.immediate(end.attached.rv_index, id);
        assert_fields!(end.expect_received(), immed: immed);
    }
}

#[track_caller]
fn assert_drained(end: &End) {
    assert_eq!((end.try_event(), end.ring.lost()), (None, 0));
}

fn thousand_events_are_held_in_order(env: &Env) {
    let Pair { server, client } = &ordered_pair(env);
    let count = SLOTS + 1000;
    send_all(client, server, 0..count);
    assert_eq!(server.ring.unread().count() as u32, SLOTS - 1);
    receive_all(server, 0..count);
    assert_drained(server);
}

fn senders_are_pushed_back(env: &Env) {
    let Pair { server, client } = &ordered_pair(env);
    let free = SLOTS - 1 + HOLD_LIMIT;
    send_all(client, server, 0..free);
    let (posted, completed) = post_until_blocked(client, server, free..2 * free, QUIET_PERIOD);
    assert!(posted < 1000, "{posted} more writes were accepted");

    receive_all(server, 0..free + posted);
    for _ in completed..posted {
        client.expect_sent();
    }
    assert_drained(server);
    assert_fields!(client.send_checked(server, 1), conn_count: 1);
}

fn senders_are_pushed_back_without_credits(env: &Env) {
    let _module = Reloaded::with("negotiate=0");
    senders_are_pushed_back(env);
}

fn own_events_push_back_on_the_poster(env: &Env) {
    let Pair { server, client } = &ordered_pair(env);
    // An index that no file has, so that the arrivals need no reader.
    let nobody = RemoteBuffer {
        rank: 1,
        ..server.inbox()
    };
    let post = |id| client.file.post(client.write(nobody, 8, id));
    let mut posted = 0;
    while posted < SLOTS - 1 + HOLD_LIMIT {
        client.post(client.write(nobody, 8, posted));
        posted += 1;
    }
    wait_until("the writes to end", || {
        client.conn_stats().send_write_cqe == u64::from(posted)
    });
    wait_until("a refusal", || {
        let result = post(posted);
        posted += u32::from(result.is_ok());
        assert!(posted < 2 * HOLD_LIMIT);
        result == Err(Errno::EAGAIN)
    });
    client.sibling().send_checked(server, 1);

    for id in 0..posted {
        assert_fields!(client.expect_sent(), wr_id: u64::from(id));
    }
    assert_drained(client);
    client.send_checked(server, 2);
}

fn count(end: &End) -> u32 {
    end.file.conn_count(end.conn.handle, 0).unwrap()
}

/// Leaves `to` with a full ring and `held` more events, and breaks the lane.
fn break_with_events_held(from: &End, to: &End, held: u32) -> rv_post_write_params_out {
    send_all(from, to, 0..SLOTS - 1 + held);
    from.break_lane(to.inbox())
}

fn drain_slowly(pair: &Pair, from: &End, to: &End, pause: Duration) {
    const HELD: u32 = 5;
    let (before, stats) = ([count(from), count(to)], pair.server.conn_stats());
    let posted = break_with_events_held(from, to, HELD);
    if std::ptr::eq(to, &pair.server) {
        wait_until("a REQ to reach the draining lane", || {
            to.conn_stats().req_recv > stats.req_recv
        });
    }
    // Room for all but one.
    receive_all(to, 0..HELD - 1);
    thread::sleep(pause);
    assert_eq!([count(from), count(to)], before, "an event is still held");
    assert_fields!(pair.server.conn_stats(), rep_sent: stats.rep_sent);

    receive_all(to, HELD - 1..HELD);
    from.wait_recovered(posted);
    assert_eq!(to.ring.unread().count() as u32, SLOTS - 1);
    receive_all(to, HELD..SLOTS - 1 + HELD);
    assert_drained(to);
    to.send_checked(from, 1);
}

/// The lane comes back for all but the rank that wrote to the slow reader.
fn barrier_holds_up_only_its_senders(env: &Env) {
    let pair = ordered_pair(env);
    for ((from, to), before) in pair.both_ways().into_iter().zip(1..) {
        let others = Pair {
            server: from.sibling(),
            client: to.sibling(),
        };
        let posted = break_with_events_held(from, to, 5);
        others.server.wait_counts(before + 1);
        others.check_traffic();

        receive_all(to, 0..4);
        thread::sleep(QUIET_PERIOD);
        assert_eq!(count(from), before, "an event is still held");
        assert_errno!(from.file.post(from.write(to.inbox(), 8, 0)), EAGAIN);
        receive_all(to, 4..5);
        from.wait_recovered(posted);
        assert_eq!(to.ring.unread().count() as u32, SLOTS - 1);
        receive_all(to, 5..SLOTS - 1 + 5);
        assert_drained(to);
        assert_fields!(from.send_checked(to, 1), conn_count: before + 1);
    }
}

/// The barrier is for every write, and for no rank that has sent the slow reader none.
fn barrier_follows_writes_that_succeeded(env: &Env) {
    let Pair { server, client } = &ordered_pair(env);
    let (slow, its_sender) = (server.sibling(), client.sibling());
    send_all(&its_sender, &slow, 0..SLOTS + 5);
    client.wait_recovered(client.break_lane(server.inbox()));
    client.send_checked(server, 1);
    assert_eq!(count(&its_sender), 1, "its events are still held");
    receive_all(&slow, 0..SLOTS + 5);
    its_sender.wait_counts(2);
    assert_drained(&slow);
}

fn barrier_outlasts_further_failures(env: &Env) {
    let Pair { server, client } = &ordered_pair(env);
    let others = Pair {
        server: server.sibling(),
        client: client.sibling(),
    };
    let posted = break_with_events_held(client, server, 1);
    for ((from, to), before) in others.both_ways().into_iter().zip(2..) {
        // A server does not count a connection that breaks before its RTU is handled.
        from.wait_counts(before);
        to.wait_counts(before);
        assert_fields!(others.break_and_recover(from, to), conn_count: before);
        assert_eq!(count(client), 1);
    }
    // Events of the new QP are no part of the barrier.
    send_all(&others.client, server, SLOTS..SLOTS + 9);
    receive_all(server, 0..1);
    client.wait_recovered(posted);
    assert_eq!(count(client), 4);
}

/// Has a write fail, and reads the held events at a pace that takes well over [`TIMEOUT`].
fn read_past_the_deadline(from: &End, to: &End) {
    const HELD: u32 = 60;
    let posted = break_with_events_held(from, to, HELD);
    for id in 0..HELD {
        thread::sleep(TIMEOUT * 3 / 2 / HELD);
        receive_all(to, id..id + 1);
    }
    from.wait_recovered(posted);
    receive_all(to, HELD..SLOTS - 1 + HELD);
    assert_drained(to);
    from.send_checked(to, 1);
}

const TIMEOUT: Duration = Duration::from_secs(6);

fn hurried(config: &Config) -> Config {
    changed(config.clone(), |job| job.reconnect_timeout = TIMEOUT)
}

fn slow_reader_outlasts_the_deadline(env: &Env) {
    let pair = Pair::connect(&env.ports, &hurried(&ordered_job(env)));
    read_past_the_deadline(&pair.client, &pair.server);
}

/// Without the feature only the reader's own end knows what the lane waits for.
fn own_deadline_waits_for_the_reader(env: &Env) {
    let (_module, config) = (Reloaded::with("negotiate=0"), ordered_job(env));
    let pair = Pair::create_unlike(&env.ports, [&config, &hurried(&config)]);
    pair.start();
    read_past_the_deadline(&pair.server, &pair.client);
}

fn barrier_waits_for_held_events(env: &Env) {
    let _module = Reloaded::with("negotiate=0");
    let pair = ordered_pair(env);
    for (from, to) in pair.both_ways() {
        drain_slowly(&pair, from, to, QUIET_PERIOD);
    }
}

/// The client's CM gives up the REQ that the server holds, and the client sends another.
fn req_outlasts_a_long_drain(env: &Env) {
    let _module = Reloaded::with("negotiate=0");
    let pair = ordered_pair(env);
    drain_slowly(&pair, &pair.client, &pair.server, Duration::from_secs(40));
}

fn close_releases_the_barrier(env: &Env) {
    let Pair { server, client } = &ordered_pair(env);
    let leaver = server.sibling();
    let posted = break_with_events_held(client, &leaver, 5);
    drop(leaver);
    client.wait_recovered(posted);
    client.send_checked(server, 1);
}

/// What was in the ring stays, the rest is counted as lost, and a rank that reads again is served.
#[track_caller]
fn assert_cut_off(from: &End, stopped: &End, sent: u32) {
    wait_until("the count of lost events", || {
        stopped.ring.lost() == u64::from(sent - (SLOTS - 1))
    });
    receive_all(stopped, 0..SLOTS - 1);
    assert_eq!(stopped.try_event(), None);
    from.send_checked(stopped, 1);
}

fn stopped_rank_is_cut_off(env: &Env) {
    let _module = Reloaded::with("stall_timeout=1");
    let Pair { server, client } = &ordered_pair(env);
    let (stopped, sent) = (server.sibling(), HOLD_LIMIT + 1000);
    send_all(client, &stopped, 0..sent);
    assert_fields!(client.send_checked(server, 1), conn_count: 1);
    assert_cut_off(client, &stopped, sent);
    assert_drained(server);
}

fn stopped_rank_cannot_block_recovery(env: &Env) {
    let _module = Reloaded::with("stall_timeout=1");
    let Pair { server, client } = &ordered_pair(env);
    let (stopped, harmless) = (server.sibling(), client.sibling());
    // A rank that holds up no lane loses nothing, however long it sleeps.
    send_all(&harmless, &stopped, 0..SLOTS);
    thread::sleep(QUIET_PERIOD);
    receive_all(&stopped, 0..SLOTS);
    assert_drained(&stopped);

    client.wait_recovered(break_with_events_held(client, &stopped, 5));
    client.send_checked(server, 1);
    assert_cut_off(client, &stopped, SLOTS - 1 + 5);
}

fn stall_timeout_can_change_under_a_job(env: &Env) {
    let set = |seconds| Setting::new("/sys/module/rv/parameters/stall_timeout", seconds);
    let (_module, pair) = (Reloaded::with("stall_timeout=1"), ordered_pair(env));
    let (client, stopped) = (&pair.client, pair.server.sibling());
    let _no_limit = set("0");
    let posted = break_with_events_held(client, &stopped, 5);
    thread::sleep(2 * QUIET_PERIOD);
    assert_eq!(stopped.ring.lost(), 0);
    let _limit = set("1");
    client.wait_recovered(posted);
    assert_cut_off(client, &stopped, SLOTS - 1 + 5);
}

fn lone_rank_is_never_cut_off(env: &Env) {
    let _module = Reloaded::with("stall_timeout=1 negotiate=0");
    let pair = ordered_pair(env);
    drain_slowly(&pair, &pair.client, &pair.server, 2 * QUIET_PERIOD);
}

fn scribbling_harms_only_the_scribbler(env: &Env) {
    let Pair { server, client } = &ordered_pair(env);
    let mut rng = env.rng();
    for _ in env.rounds(2) {
        let scribbler = server.sibling();
        for head in [
            SLOTS - 1,
            SLOTS,
            u32::MAX,
            1 << 31,
            1,
            rng.u32(..),
            rng.u32(..SLOTS),
        ] {
            let junk = pattern(rng.u64(..), raw::Ring::size(SLOTS));
            let ring = scribbler.ring.as_ptr().cast::<u8>();
            // SAFETY: The junk is as long as the ring, which nothing borrows.
            unsafe { ring.copy_from(junk.as_ptr(), junk.len()) };
            scribbler.ring.head().store(head, Release);
            send_all(client, &scribbler, 0..10);
            scribbler.post(scribbler.write(client.inbox(), 8, 0));
            client.expect_received();
            scribbler.file.poll(Some(Duration::ZERO)).unwrap();
            assert_fields!(client.send_checked(server, 1), conn_count: 1);
        }
    }
    assert_drained(server);
}
