// SPDX-License-Identifier: GPL-2.0

//! Two hosts, and a network that loses what matters most.

use super::prelude::*;
use crate::fixture::{filter::Filter, mock_peer::Kind};
use std::{
    thread,
    time::{Duration, Instant},
};

pub const TESTS: &[Test] = tests![
    req.group(Group::TwoNode),
    rep.group(Group::TwoNode),
    rtu.group(Group::TwoNode),
    dreq.group(Group::TwoNode),
    data_stands_in_for_the_rtu.group(Group::TwoNode),
    every_copy_until_the_cm_gives_up
        .group(Group::TwoNode)
        .soak_only(),
    every_rtu_until_the_cm_gives_up
        .group(Group::TwoNode)
        .soak_only(),
    peer_never_returns.group(Group::TwoNode),
    peer_reloads_its_module.group(Group::TwoNode),
    rank_dies_with_writes_stuck.group(Group::TwoNode),
];

/// What a busy host may add to a time limit of the module.
const SLACK: Duration = Duration::from_secs(20);

fn one_lane(env: &Env) -> Config {
    Config {
        lanes: 1,
        ..env.new_job()
    }
}

/// Breaks the lane from one side, once both hosts are ready.
fn break_from(env: &Env, end: &End, target: RemoteBuffer, server: bool) {
    env.remote().channel.barrier();
    if env.remote().is_server() == server {
        end.break_lane(target);
    }
}

/// Loses a kind of message, in the first connection and in a recovery from each side, until
/// `enough` holds on either host.
fn lose(env: &Env, kind: Kind, enough: impl Fn(&Filter, &End) -> bool) {
    let remote = env.remote();
    let end = End::create(&remote.port, remote.peer, &one_lane(env));
    let target = remote.channel.swap(end.inbox());
    for breaker in [None, Some(true), Some(false)] {
        let count = end.file.conn_count(end.conn.handle, 0).unwrap();
        let filter = Filter::message(&remote.port, kind);
        remote.channel.barrier();
        match breaker {
            Some(server) => break_from(env, &end, target, server),
            None => end.start(),
        }
        wait_until("the losses", || {
            let here = enough(&filter, &end);
            remote.channel.swap(u64::from(here)) == 1 || here
        });
        drop(filter);
        end.wait_counts(count + 1);
        end.exchange_checked(env, target);
    }
}

fn req(env: &Env) {
    lose(env, Kind::Req, |filter, _| filter.count() > 0);
}

fn rep(env: &Env) {
    lose(env, Kind::Rep, |filter, _| filter.count() > 0);
}

fn rtu(env: &Env) {
    lose(env, Kind::Rtu, |filter, _| filter.count() > 0);
}

/// Recovery must not depend on a DREQ at all, so none ever arrives.
fn dreq(env: &Env) {
    let remote = env.remote();
    let (end, target) = End::across(env, &one_lane(env));
    let filter = Filter::message(&remote.port, Kind::Dreq);
    for (server, count) in [(true, 2), (false, 3)] {
        break_from(env, &end, target, server);
        end.wait_counts(count);
        end.exchange_checked(env, target);
    }
    let lost = filter.count();
    assert!(lost + remote.channel.swap(lost) >= 2);
}

fn data_stands_in_for_the_rtu(env: &Env) {
    let remote = env.remote();
    let _filter = Filter::message(&remote.port, Kind::Rtu);
    let end = End::create(&remote.port, remote.peer, &one_lane(env));
    let target = remote.channel.swap(end.inbox());
    end.start();
    if remote.is_server() {
        end.expect_received();
        end.wait_connected(end.conn);
        assert_fields!(end.conn_stats(), rtu_recv: 0, established: 1);
    } else {
        end.wait_connected(end.conn);
        end.post(end.write(target, 8, 0));
        end.expect_sent();
    }
    end.exchange_checked(env, target);
}

fn every_copy_until_the_cm_gives_up(env: &Env) {
    for kind in [Kind::Req, Kind::Rep] {
        let seen = std::cell::Cell::new(0);
        lose(env, kind, |_, end| {
            let stats = end.conn_stats();
            let given_up = stats.req_error + stats.rep_error;
            seen.replace(given_up) < given_up
        });
    }
}

/// The server's CM then forgets the connection without a word, so the client learns by sending.
fn every_rtu_until_the_cm_gives_up(env: &Env) {
    let remote = env.remote();
    let filter = Filter::message(&remote.port, Kind::Rtu);
    let end = End::create(&remote.port, remote.peer, &one_lane(env));
    let target = remote.channel.swap(end.inbox());
    end.start();
    if remote.is_server() {
        wait_until("the CM to give up", || end.conn_stats().rep_error > 0);
    }
    remote.channel.barrier();
    drop(filter);
    if !remote.is_server() {
        let posted = end.post(end.write(target, 8, 0));
        assert_ne!(end.next_event().status, 0);
        end.wait_recovered(posted);
    }
    end.wait_connected(end.conn);
    end.exchange_checked(env, target);
}

/// Gives up on a peer quickly, and looks for it often.
fn impatient(env: &Env) -> Config {
    Config {
        reconnect_timeout: Duration::from_secs(3),
        heartbeat: Duration::from_millis(500),
        ..env.new_job()
    }
}

/// Waits for `EIO`, which must come soon after the deadline at the latest.
#[track_caller]
fn expect_failure(end: &End, target: RemoteBuffer) {
    let start = Instant::now();
    for lane in 0..end.config.lanes {
        wait_until("the lane to fail", || {
            end.file.conn_count(end.conn.handle, lane) == Err(rv::Errno::EIO)
        });
    }
    let took = start.elapsed();
    assert!(took < end.config.reconnect_timeout + SLACK, "{took:?}");
    assert_errno!(end.file.conn_connected(end.conn.handle), EIO);
    assert_errno!(end.file.post(end.write(target, 8, 0)), EIO);
}

fn peer_never_returns(env: &Env) {
    let remote = env.remote();
    let (end, target) = End::across(env, &impatient(env));
    let filter = Filter::all(&remote.port);
    remote.channel.barrier();
    let accepted = end.file.post(end.write(target, 8, 0)).is_ok();
    expect_failure(&end, target);
    if accepted {
        assert_ne!(end.next_event().status, 0);
    }

    // Longer than the pause between attempts, and than that between copies of a REQ.
    let quiet = Duration::from_secs(2);
    remote.channel.barrier();
    thread::sleep(quiet / 4);
    let heard = filter.count();
    thread::sleep(quiet);
    assert_eq!(filter.count(), heard, "the other host is still trying");
    assert_eq!(end.try_event(), None);
    remote.channel.barrier();
}

/// The host that stays hears no DREQ, as after a crash. Then the job starts again.
fn peer_reloads_its_module(env: &Env) {
    let remote = env.remote();
    for server_reloads in [true, false] {
        let config = impatient(env);
        let (end, target) = End::across(env, &config);
        if server_reloads == remote.is_server() {
            remote.channel.barrier();
            drop(end);
            run("rmmod rv");
            run("modprobe rv");
            remote.channel.barrier();
        } else {
            let _filter = Filter::message(&remote.port, Kind::Dreq);
            remote.channel.barrier();
            remote.channel.barrier();
            expect_failure(&end, target);
            drop(end);
        }
        remote.channel.barrier();
        let (end, target) = End::across(env, &config);
        end.exchange_checked(env, target);
    }
}

/// Its close has to fail the lane, which must come back for the rank that stays.
fn rank_dies_with_writes_stuck(env: &Env) {
    let remote = env.remote();
    let (end, target) = End::across(env, &one_lane(env));
    let filter = Filter::data(&remote.port);
    remote.channel.barrier();
    if remote.is_server() {
        let victim = Process::spawn(|parent| {
            let end = end.sibling();
            for id in 0..8 {
                end.post(end.write(target, PAGE, id));
            }
            parent.barrier();
            parent.barrier();
        });
        victim.channel.barrier();
        victim.kill();
        assert_fields!(end.conn_stats(), outstand_send_write: 0, send_write_cqe_fail: 8);
    }
    remote.channel.barrier();
    drop(filter);
    end.wait_counts(2);
    end.exchange_checked(env, target);
}
