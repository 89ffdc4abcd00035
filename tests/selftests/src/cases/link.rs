// SPDX-License-Identifier: GPL-2.0

//! Ports and GIDs that go and return. These jobs send no heartbeats and have no write in flight, so
//! only the device's event can tell a lane.

use super::prelude::*;
use rv::Errno;
use std::time::Duration;

pub const TESTS: &[Test] = tests![
    port_goes_down_and_returns.group(Group::Disruptive),
    gid_goes_and_returns.group(Group::Disruptive),
];

/// Checks that a fault, from `cause` until `cure`, is noticed at the near end and then overcome.
fn ride_out(env: &Env, wire: &Wire, cause: impl Fn(), cure: impl Fn()) {
    let ports = wire.ipv4();
    let connect = |timeout| {
        let mut config = env.new_job();
        config.reconnect_timeout = timeout;
        wire.connect(&ports, &config)
    };
    let [patient, impatient, brittle] =
        [PATIENCE, Duration::from_secs(1), Duration::ZERO].map(connect);
    let bystander = Pair::new(env);

    cause();
    brittle.server.wait_failed();
    impatient.server.wait_failed();
    let Pair { server, client } = &patient;
    wait_until("both lanes to notice", || {
        let left_connected = |lane| {
            server
                .file
                .conn_stats(1, Some(lane))
                .unwrap()
                .connected_time
                != 0
        };
        left_connected(0) && left_connected(1)
    });
    wait_until("posts to be refused for now", || {
        // The source is invalid, so that nothing is sent even if the lane is still open.
        let write = changed(server.write(client.inbox(), 1, 1), |write| {
            write.loc_addr = 0
        });
        server.file.post(write) == Err(Errno::EAGAIN)
    });
    assert_eq!(server.file.conn_connected(1), Ok(true));
    assert_eq!(server.file.conn_count(1, 0), Ok(1));

    cure();
    server.wait_counts(2);
    client.wait_counts(2);
    patient.check_traffic();
    assert_errno!(impatient.server.file.conn_connected(1), EIO);
    assert_fields!(bystander.client.conn_stats(), connected_time: 0);
}

fn port_goes_down_and_returns(env: &Env) {
    let wire = Wire::add();
    let set = |state| wire.far.run(&format!("ip link set {} {state}", Wire::NAME));
    ride_out(env, &wire, || set("down"), || set("up"));
}

fn gid_goes_and_returns(env: &Env) {
    let wire = Wire::add();
    let ([near, far], name) = (Wire::IPV4, Wire::NAME);
    let change = |verb| {
        run(&format!("ip address {verb} {near} dev {name}"));
        wire.far.run(&format!("ip address {verb} {far} dev {name}"));
    };
    ride_out(env, &wire, || change("delete"), || change("add"));
}
