// SPDX-License-Identifier: GPL-2.0

//! The stand-in for InfiniBand: LIDs and P_Keys, and a subnet manager that changes them.

use super::{prelude::*, teardown::sink};
use crate::fixture::stand_in::{add_device, control, device_counter};
use rv::Port;
use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    time::Duration,
};

pub const TESTS: &[Test] = tests![
    rvctl_ping.group(Group::StandIn),
    path_with_a_grh.group(Group::StandIn),
    partition_other_than_the_default.group(Group::StandIn),
    wrong_lid_reaches_nobody.group(Group::StandIn),
    wrong_pkey_reaches_nobody.group(Group::StandIn),
    subnet_manager_restarts_and_changes_nothing.group(Group::StandIn),
    pkey_moves_in_the_table.group(Group::StandIn),
    pkey_goes_and_returns.group(Group::StandIn),
    lid_of_the_client_changes.group(Group::StandIn),
    lid_of_the_server_changes.group(Group::StandIn),
    lids_of_both_change.group(Group::StandIn),
];

const PARTITION: u16 = 0x8012;

fn set_pkeys(port: &Port, pkeys: &[u16]) {
    let table = Vec::from_iter(pkeys.iter().map(|pkey| format!("{pkey:x}")));
    control(port, "set_pkeys", &table.join(" "));
}

/// The two ports share a cable, so the other follows.
fn set_link(port: &Port, state: &str) {
    run(&format!("ip link set {} {state}", port.device));
    let path = format!("/sys/class/infiniband/{}/ports/1/state", port.device);
    wait_until("the port's state", || {
        fs::read_to_string(&path).unwrap().contains("ACTIVE") == (state == "up")
    });
}

fn start_in_partition(end: &End) {
    let mut path = raw::path_record(&end.port, &end.peer);
    path.pkey = PARTITION.to_be();
    end.file.conn_connect(end.conn.handle, path).unwrap();
}

/// The P_Key has another index at each end.
fn connect_in_partition(env: &Env, ports: &[Port; 2]) -> Pair {
    set_pkeys(&ports[0], &[0xffff, PARTITION, 0]);
    set_pkeys(&ports[1], &[0xffff, 0, PARTITION]);
    let pair = Pair::create(ports, &impatient(env));
    for end in [&pair.server, &pair.client] {
        start_in_partition(end);
    }
    pair.server.wait_connected(pair.server.conn);
    pair.client.wait_connected(pair.client.conn);
    pair
}

/// With PSM3's heartbeats, by which an idle lane learns that its packets are lost.
fn impatient(env: &Env) -> Config {
    changed(env.new_job(), |job| job.heartbeat = Duration::from_secs(1))
}

/// Waits until writes succeed on every lane both ways, and then checks their data.
#[track_caller]
fn assert_recovers(pair: &Pair) {
    wait_until("every lane to carry writes", || {
        pair.both_ways().iter().all(|(from, to)| {
            let write = from.write(sink(to), 8, 0);
            (0..from.config.lanes).all(|_| {
                from.post(write);
                from.next_event().status == 0
            })
        })
    });
    pair.check_traffic();
}

fn rvctl_ping(_: &Env) {
    let device = add_device("infiniband");
    let [low, high] = device.ports.each_ref().map(|port| port.gid);
    let serve = format!("serve --once --bind 127.0.0.1 --timeout 90 --from {low}");
    let mut server = Command::new("rvctl");
    server.args(serve.split(' ')).stdout(Stdio::piped());
    let mut server = server.spawn().unwrap();
    let mut said = BufReader::new(server.stdout.take().unwrap()).lines();
    assert!(said.next().unwrap().unwrap().starts_with("listening"));

    let report = run(&format!(
        "rvctl ping -c 10 -s 5000 --timeout 90 --from {high} 127.0.0.1"
    ));
    assert!(report.contains("all data was correct"), "{report}");
    assert!(report.contains(&device.ports[1].device), "{report}");
    assert!(server.wait().unwrap().success());
}

fn path_with_a_grh(env: &Env) {
    let device = add_device("infiniband");
    let config = env.new_job();
    let [low, high] = &device.ports;
    let [server, client] = [(low, high), (high, low)].map(|(port, other)| {
        let (rank, peer, buffer) = (Rank::attach(port, &config), other.as_peer(), pages(1));
        let mut params = raw::create_params(port, &peer);
        (params.ah.is_global, params.ah.grh.hop_limit) = (1, 2);
        let conn = rank.file.conn_create(params).unwrap();
        let path = changed(raw::path_record(port, &peer), |path| path.hop_limit = 2);
        rank.file.conn_connect(conn.handle, path).unwrap();
        End {
            mr: rank.register(&buffer),
            rank,
            peer,
            conn,
            buffer,
        }
    });
    server.wait_connected(server.conn);
    client.wait_connected(client.conn);
    Pair { server, client }.check_traffic();
}

fn partition_other_than_the_default(env: &Env) {
    let device = add_device("infiniband");
    let pair = connect_in_partition(env, &device.ports);
    pair.check_traffic();
    pair.break_and_recover(&pair.client, &pair.server);
    pair.check_traffic();
    for port in &device.ports {
        assert_eq!(device_counter(port, "wrong_pkey"), 0);
    }
}

/// Waits until `port` has dropped a REQ, and checks that the server has seen nothing.
#[track_caller]
fn assert_dropped(pair: &Pair, port: &Port, counter: &str) {
    wait_until("a packet to be dropped", || {
        device_counter(port, counter) > 0
    });
    assert_fields!(pair.server.conn_stats(), req_recv: 0);
    assert_ne!(
        pair.client.file.conn_connected(pair.client.conn.handle),
        Ok(true)
    );
}

fn wrong_lid_reaches_nobody(env: &Env) {
    let device = add_device("infiniband");
    let ([low, high], config) = (&device.ports, env.new_job());
    let astray = changed(low.as_peer(), |peer| peer.lid = Some(1));
    let pair = Pair {
        server: End::create(low, high.as_peer(), &config),
        client: End::create(high, astray, &config),
    };
    pair.client.start();
    assert_dropped(&pair, high, "wrong_lid");
}

fn wrong_pkey_reaches_nobody(env: &Env) {
    let device = add_device("infiniband");
    set_pkeys(&device.ports[1], &[0xffff, PARTITION, 0]);
    let pair = Pair::create(&device.ports, &env.new_job());
    start_in_partition(&pair.client);
    assert_dropped(&pair, &device.ports[0], "wrong_pkey");
}

fn subnet_manager_restarts_and_changes_nothing(env: &Env) {
    let device = add_device("infiniband");
    let pair = Pair::connect(&device.ports, &impatient(env));
    for port in &device.ports {
        control(port, "set_lid", &port.lid.unwrap().to_string());
        set_pkeys(port, &[0xffff]);
    }
    pair.check_traffic();
    assert_fields!(pair.client.conn_stats(), conn_recovery: 0);

    set_link(&device.ports[0], "down");
    set_link(&device.ports[0], "up");
    assert_recovers(&pair);
}

fn pkey_moves_in_the_table(env: &Env) {
    let device = add_device("infiniband");
    let pair = connect_in_partition(env, &device.ports);
    for port in &device.ports {
        set_pkeys(port, &[0xffff, 0, 0, PARTITION]);
        assert_recovers(&pair);
    }
}

fn pkey_goes_and_returns(env: &Env) {
    let device = add_device("infiniband");
    let pair = connect_in_partition(env, &device.ports);
    for (end, other) in pair.both_ways() {
        set_pkeys(&end.port, &[0xffff]);
        let posted = other.file.post(other.write(end.inbox(), 8, 0));
        assert!(posted.is_err() || other.next_event().status != 0);
        set_pkeys(&end.port, &[0xffff, PARTITION]);
        assert_recovers(&pair);
    }
}

/// Gives one end a LID above the other's and then one below, with its link down and then up.
fn change_lid(env: &Env, end: usize) {
    let device = add_device("infiniband");
    let (pair, port) = (
        Pair::connect(&device.ports, &impatient(env)),
        &device.ports[end],
    );
    set_link(port, "down");
    control(port, "set_lid", "0x3456");
    set_link(port, "up");
    assert_recovers(&pair);

    control(port, "set_lid", "0x78");
    assert_recovers(&pair);
}

fn lid_of_the_client_changes(env: &Env) {
    change_lid(env, 1);
}

fn lid_of_the_server_changes(env: &Env) {
    change_lid(env, 0);
}

/// First each port gets the other's LID, and then both get new ones.
fn lids_of_both_change(env: &Env) {
    let device = add_device("infiniband");
    let pair = Pair::connect(&device.ports, &impatient(env));
    let [low, high] = device.ports.each_ref().map(|port| port.lid.unwrap());
    for lids in [[high, low], [0x2001, 0x2002]] {
        set_link(&device.ports[0], "down");
        for (port, lid) in device.ports.iter().zip(lids) {
            control(port, "set_lid", &lid.to_string());
        }
        set_link(&device.ports[0], "up");
        assert_recovers(&pair);
    }
}
