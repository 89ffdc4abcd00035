// SPDX-License-Identifier: GPL-2.0

//! Ports and GIDs that go and return. These jobs send no heartbeats and have no write in flight, so
//! only the device's event can tell a lane.

use super::prelude::*;
use rv::{Errno, Port};
use std::time::Duration;

pub const TESTS: &[Test] = tests![
    port_goes_down_and_returns.group(Group::Disruptive),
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

fn port_goes_down_and_returns(env: &Env) {
    let (wire, bystander) = (Wire::with_cable(), Pair::new(env));
    let ports = wire.ipv4();
    let pair = wire.connect(&ports, &env.new_job());
    let set = |far: bool, state| {
        let command = format!("ip link set {} {state}", Wire::CABLE);
        if far {
            wire.far.run(&command)
        } else {
            _ = run(&command)
        }
    };
    for (far, count) in [(true, 1), (false, 2)] {
        set(far, "down");
        assert_recovering(&pair.server, count);
        assert_recovering(&pair.client, count);
        set(far, "up");
        pair.server.wait_counts(count + 1);
        pair.client.wait_counts(count + 1);
        pair.check_traffic();
    }

    let doomed = [0, 2].map(|seconds| wire.connect(&ports, &job_with_timeout(env, seconds)));
    set(true, "down");
    for Pair { server, client } in &doomed {
        server.wait_failed();
        client.wait_failed();
    }
    assert_fields!(bystander.client.conn_stats(), connected_time: 0);
}

fn gid_is_removed(env: &Env) {
    let device = SpareDevice::add();
    let change = |verb, port: &Port| {
        let (address, name) = (port.ip().unwrap(), port.interface.as_ref().unwrap());
        run(&format!("ip address {verb} {address}/24 dev {name}"));
    };
    // A job whose GID went and came back before it connected finds it again.
    let pair = Pair::create(&device.ports, &env.new_job());
    let port = &pair.client.port;
    change("delete", port);
    wait_until("the GID to go", || Port::find(port.ip().unwrap()).is_err());
    change("add", port);
    let returned = wait_for("the GID", || Port::find(port.ip().unwrap()).ok());
    pair.start();
    pair.check_traffic();

    let brittle = Pair::connect(
        &[pair.server.port.clone(), returned],
        &job_with_timeout(env, 0),
    );
    change("delete", port);
    brittle.client.wait_failed();
    assert_recovering(&pair.client, 1);
}
