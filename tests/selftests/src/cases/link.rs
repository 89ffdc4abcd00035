// SPDX-License-Identifier: GPL-2.0

//! Ports and GIDs that go and return. These jobs send no heartbeats and have no write in flight, so
//! only the device's event can tell a lane.

use super::prelude::*;
use rv::{Errno, Port};
use std::{thread, time::Duration};

pub const TESTS: &[Test] = tests![
    port_goes_down_and_returns.group(Group::Disruptive),
    dreq_waits_for_the_port.group(Group::Disruptive),
    lane_without_recovery_outlasts_a_flap.group(Group::Disruptive),
    job_follows_its_gid_to_another_index.group(Group::Disruptive),
    gid_is_removed.group(Group::Disruptive),
];

/// Waits until both lanes are recovering, and checks how the connection answers meanwhile.
#[track_caller]
fn assert_recovering(end: &End, count: u32) {
    // The source is invalid, so that nothing is sent even while a lane is still open.
    let write = changed(end.write(end.inbox(), 1, 1), |write| write.loc_addr = 0);
    wait_until("both lanes to refuse posts for now", || {
        end.file.post(write) == Err(Errno::EAGAIN)
    });
    assert_eq!(end.file.conn_connected(end.conn.handle), Ok(true));
    assert_eq!(end.file.conn_count(end.conn.handle, 0), Ok(count));
}

fn job_with_timeout(env: &Env, seconds: u64) -> Config {
    Config {
        reconnect_timeout: Duration::from_secs(seconds),
        ..env.new_job()
    }
}

fn set_cable(wire: &Wire, far: bool, state: &str) {
    let command = format!("ip link set {} {state}", Wire::CABLE);
    if far {
        wire.far.run(&command)
    } else {
        _ = run(&command)
    }
}

fn port_goes_down_and_returns(env: &Env) {
    let (wire, bystander) = (Wire::with_cable(), Pair::new(env));
    let ports = wire.ipv4();
    let pair = wire.connect(&ports, &env.new_job());
    let set = |far, state| set_cable(&wire, far, state);
    for (far, count) in [(true, 1), (false, 2)] {
        set(far, "down");
        assert_recovering(&pair.server, count);
        assert_recovering(&pair.client, count);
        set(far, "up");
        pair.server.wait_counts(count + 1);
        pair.client.wait_counts(count + 1);
        pair.check_traffic();
    }

    let Pair { server, client } = wire.connect(&ports, &job_with_timeout(env, 2));
    set(true, "down");
    server.wait_failed();
    client.wait_failed();
    assert_fields!(bystander.client.conn_stats(), connected_time: 0);
}

fn dreq_waits_for_the_port(env: &Env) {
    let wire = Wire::with_cable();
    let pair = wire.connect(&wire.ipv4(), &env.new_job());
    let dreqs = || [&pair.server, &pair.client].map(|end| end.conn_stats().dreq_sent);
    set_cable(&wire, true, "down");
    assert_recovering(&pair.server, 1);
    assert_recovering(&pair.client, 1);
    thread::sleep(Duration::from_millis(500));
    assert_eq!(dreqs(), [0, 0]);

    set_cable(&wire, true, "up");
    pair.server.wait_counts(2);
    pair.client.wait_counts(2);
    // An end that hears the other's first need send none.
    assert!(dreqs().iter().sum::<u32>() >= 2, "{:?}", dreqs());
    pair.check_traffic();
}

fn lane_without_recovery_outlasts_a_flap(env: &Env) {
    let wire = Wire::with_cable();
    let ports = wire.ipv4();
    let [pair, witness] =
        [0, 90].map(|seconds| wire.connect(&ports, &job_with_timeout(env, seconds)));
    set_cable(&wire, true, "down");
    assert_recovering(&witness.server, 1);
    assert_recovering(&witness.client, 1);
    set_cable(&wire, true, "up");
    witness.server.wait_counts(2);
    witness.client.wait_counts(2);
    for (from, to) in pair.both_ways() {
        assert_fields!(from.send_checked(to, 1), conn_count: 1);
    }
}

fn change_address(verb: &str, port: &Port) {
    let (address, name) = (port.ip().unwrap(), port.interface.as_ref().unwrap());
    run(&format!("ip address {verb} {address}/24 dev {name}"));
}

/// The job's registration QP holds on to the old entry, so the GID cannot return to its index.
#[track_caller]
fn move_gid(port: &Port) -> Port {
    change_address("delete", port);
    wait_until("the GID to go", || Port::find(port.ip().unwrap()).is_err());
    change_address("add", port);
    let moved = wait_for("the GID", || Port::find(port.ip().unwrap()).ok());
    assert_ne!(moved.gid_index, port.gid_index);
    moved
}

fn job_follows_its_gid_to_another_index(env: &Env) {
    let device = SpareDevice::add();
    let first = Pair::create(&device.ports, &env.new_job());
    let (old, peer, config) = (&first.client.port, first.client.peer, &first.client.config);
    let moved = move_gid(old);
    // One rank has looked its GID up since the move, and one before it.
    let later = [&moved, old].map(|port| End::create(port, peer, config));
    first.start();
    for (end, index) in later.iter().zip(1..) {
        assert_fields!(end.attached, rv_index: index);
        assert_eq!(end.conn.conn_handle, first.client.conn.conn_handle);
        end.start();
        end.send_checked(&first.server, 1);
        first.server.send_checked(end, 2);
    }
    assert_fields!(first.server.conn_stats(), req_recv: 2, conn_recovery: 0);
}

fn gid_is_removed(env: &Env) {
    let device = SpareDevice::add();
    // A job whose GID went and came back before it connected finds it again.
    let pair = Pair::create(&device.ports, &env.new_job());
    let port = &pair.client.port;
    move_gid(port);
    pair.start();
    pair.check_traffic();

    change_address("delete", port);
    assert_recovering(&pair.client, 1);
}
