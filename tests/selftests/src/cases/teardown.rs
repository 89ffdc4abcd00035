// SPDX-License-Identifier: GPL-2.0

//! Ranks, devices and the module going away under traffic.

use super::prelude::*;
use crate::fixture::{
    mock_peer::MockPeer,
    system::{Footprint, KernelLog, figure, pinned_bytes},
};
use rv::Errno;
use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

pub const TESTS: &[Test] = tests![
    killed_rank_leaves_the_connection_usable.campaign(),
    close_does_not_wait_for_a_silent_peer.group(Group::Disruptive),
    device_deleted_under_traffic
        .group(Group::Disruptive)
        .campaign(),
    device_fails_under_traffic.group(Group::Disruptive),
    device_deleted_with_writes_stuck.group(Group::Disruptive),
    reloading_leaves_nothing_behind.group(Group::Disruptive),
    a_hundred_reloads_leave_nothing_behind
        .group(Group::Disruptive)
        .soak_only(),
];

/// Several times what the module allows itself, for a busy host.
const PROMPTLY: Duration = Duration::from_secs(20);

#[track_caller]
fn promptly(work: impl FnOnce()) {
    let start = Instant::now();
    work();
    assert!(start.elapsed() < PROMPTLY, "{:?}", start.elapsed());
}

/// Keeps the lanes full, with other calls in between, until a call fails for good.
fn flood(from: &End, target: RemoteBuffer) -> Errno {
    let spare = pages(1);
    loop {
        let result = from.file.post(from.write(target, PAGE, 0)).map(drop);
        let result = result.or_else(|errno| match errno {
            Errno::EAGAIN | Errno::ENOMEM => {
                let _ = rv::status::Node::read(&from.file);
                replace_pages(&spare, 0, 1);
                let mr = register(&from.file, address(&spare), PAGE, WRITABLE)?;
                from.file.dereg_mem(mr.dereg_params())
            }
            _ => Err(errno),
        });
        if let Err(errno) = result {
            return errno;
        }
        while from.try_event().is_some() {}
    }
}

/// The buffer of `end`, with an index that no file has, so that arrivals need no reader.
pub fn sink(end: &End) -> RemoteBuffer {
    RemoteBuffer {
        rank: 500,
        ..end.inbox()
    }
}

fn wait_for_traffic(end: &End) {
    let before = end.conn_stats().send_write_cqe;
    wait_until("traffic", || {
        let stats = end.conn_stats();
        stats.send_write_cqe > before && stats.outstand_send_write > 0
    });
}

/// Causes `fault` under traffic both ways, and gives the error that stopped each end.
pub fn flood_until(pair: &Pair, fault: impl FnOnce()) -> [Errno; 2] {
    thread::scope(|scope| {
        let floods = pair
            .both_ways()
            .map(|(from, to)| scope.spawn(|| flood(from, sink(to))));
        wait_for_traffic(&pair.client);
        fault();
        floods.map(|it| it.join().unwrap())
    })
}

fn killed_rank_leaves_the_connection_usable(env: &Env) {
    let (pair, mut rng) = (Pair::new(env), env.rng());
    for round in env.rounds(4) {
        let (from, to) = pair.both_ways()[round as usize % 2];
        let victim = Process::spawn(|_| panic!("{}", flood(&from.sibling(), sink(to))));
        wait_for_traffic(from);
        thread::sleep(Duration::from_millis(rng.u64(..50)));
        promptly(|| victim.kill());
        assert_fields!(from.conn_stats(), outstand_send_write: 0);
        from.send_checked(to, 1);
        to.send_checked(from, 2);
    }
}

/// A rank whose writes will never be acknowledged.
fn stuck_rank(env: &Env, mock: &MockPeer) -> End {
    let config = Config {
        lanes: 1,
        ..env.new_job()
    };
    let end = mock.rank(&mock.server_port, &config);
    mock.connect_with_no_timeout(&end);
    for id in 0..8 {
        end.post(end.write(end.inbox(), PAGE, id));
    }
    end
}

fn close_does_not_wait_for_a_silent_peer(env: &Env) {
    let mock = MockPeer::new();
    let footprint = Footprint::of_idle_host();
    let end = stuck_rank(env, &mock);
    promptly(|| drop(end.rank));
    assert_eq!(pinned_bytes(), 0);
    footprint.assert_restored();
}

#[track_caller]
pub fn assert_detached(end: &End) {
    assert_errno!(end.file.conn_stats(0, None), ENXIO);
    assert_eq!(pinned_bytes(), 0);
}

fn device_deleted_under_traffic(env: &Env) {
    let footprint = Footprint::of_idle_host();
    for _ in env.rounds(1) {
        let device = SpareDevice::add();
        let pair = Pair::connect(&device.ports, &env.new_job());
        for errno in flood_until(&pair, || promptly(|| device.remove())) {
            assert!(
                matches!(errno, Errno::EINVAL | Errno::EIO | Errno::ENXIO),
                "{errno}"
            );
        }
        assert_detached(&pair.server);
        assert_detached(&pair.client);
    }
    footprint.assert_restored();
}

fn device_fails_under_traffic(env: &Env) {
    // The log's rate limits start afresh.
    let _module = Reloaded::with("");
    let (footprint, mut log) = (Footprint::of_idle_host(), KernelLog::follow());
    let (device, bystander) = (SpareDevice::add(), Pair::new(env));
    let [busy, idle] = [(); 2].map(|()| Pair::connect(&device.ports, &env.new_job()));
    for errno in flood_until(&busy, || device.report_failure()) {
        assert!(matches!(errno, Errno::EINVAL | Errno::EIO), "{errno}");
    }
    for end in [&busy.server, &busy.client, &idle.server, &idle.client] {
        end.wait_failed();
        wait_until("the writes to end", || {
            end.conn_stats().outstand_send_write == 0
        });
        assert_fields!(end.conn_stats(), conn_recovery: 0);
    }
    let names_cause = |line: &String| line.ends_with("the device failed");
    assert!(log.lines().iter().any(names_cause), "{:#?}", log.lines());
    bystander.check_traffic();
    assert_fields!(bystander.client.conn_stats(), conn_recovery: 0);

    // A driver may reset its device without removing it.
    Pair::connect(&device.ports, &env.new_job()).check_traffic();
    drop((busy, idle, bystander, device));
    footprint.assert_restored();
}

fn device_deleted_with_writes_stuck(env: &Env) {
    let mock = MockPeer::new();
    let end = stuck_rank(env, &mock);
    promptly(|| mock.device.remove());
    assert_detached(&end);
    for id in 0..8 {
        let event = end.next_event();
        assert!(event.wr_id == id && event.status != 0, "{event:?}");
    }
}

/// One life of the module, which ends with it unloaded.
fn load_traffic_unload(env: &Env) {
    run("modprobe rv");
    let pair = Pair::new(env);
    for (from, to) in pair.both_ways() {
        from.send_checked(to, 1);
    }
    pair.client.break_lane(pair.server.inbox());
    for (from, to) in pair.both_ways() {
        from.post(from.write(to.inbox(), 4 * PAGE, 2));
    }
    drop(pair);
    run("rmmod rv");
}

/// Gives how many KiB of the kernel's memory each round has cost.
fn reload(env: &Env, rounds: u64) -> u64 {
    let _module = Reloaded::with("");
    run("rmmod rv");
    let footprint = Footprint::now();
    let in_use =
        || figure("/proc/meminfo", "SUnreclaim:") + figure("/proc/meminfo", "VmallocUsed:");
    // The first round fills caches that stay.
    load_traffic_unload(env);
    let before = in_use();
    for _ in 1..rounds {
        load_traffic_unload(env);
        assert_eq!(Footprint::now(), footprint);
    }
    in_use().saturating_sub(before) / rounds
}

fn reloading_leaves_nothing_behind(env: &Env) {
    reload(env, 3);
}

fn a_hundred_reloads_leave_nothing_behind(env: &Env) {
    let growth = reload(env, 100);
    println!("{growth} KiB a round");
    // KASAN holds freed memory back, so there it is kmemleak that judges.
    assert!(growth < 16 || Path::new("/sys/kernel/debug/kmemleak").exists());
}
