// SPDX-License-Identifier: GPL-2.0

//! Kinds of address, each with traffic and a recovery, on a wire into another network namespace.

use super::prelude::*;
use rv::Port;

pub const TESTS: &[Test] = tests![
    ipv6_global_and_link_local.group(Group::Disruptive),
    vlan.group(Group::Disruptive),
    namespace_has_only_its_own_addresses.group(Group::Disruptive),
];

#[track_caller]
fn exercise(pair: &Pair) {
    pair.check_traffic();
    for (from, to) in pair.both_ways() {
        pair.break_and_recover(from, to);
    }
    pair.check_traffic();
}

fn ipv6_global_and_link_local(env: &Env) {
    let wire = Wire::add();
    // The whole GID picks the server, even where its low 32 bits say the opposite.
    let global = ["2001:db8::1:0:9/64", "2001:db8::2:0:3/64"];
    for addresses in [global, ["fe80::1/64", "fe80::2/64"]] {
        let pair = wire.connect(&wire.address(Wire::NAME, addresses), &env.new_job());
        assert_fields!(pair.server.conn_stats(), req_sent: 0, rep_sent: 2);
        exercise(&pair);
    }
}

/// Both VLANs have the same two addresses and the same job key, so only the tag tells them apart.
fn vlan(env: &Env) {
    let (wire, config) = (Wire::add(), env.new_job());
    let pairs = [5, 6].map(|id| {
        let name = format!("rv_vlan{id}");
        let add = format!(
            "ip link add {name} link {} up type vlan id {id}",
            Wire::NAME
        );
        run(&add);
        wire.far.run(&add);
        wire.connect(&wire.address(&name, ["fe80::1/64", "fe80::2/64"]), &config)
    });
    exercise(&pairs[0]);
    pairs[1].check_traffic();
    assert_fields!(pairs[1].server.conn_stats(), req_recv: 2, recv_write_cqe: 2);

    let ports = wire.address("rv_vlan5", Wire::IPV4);
    exercise(&wire.connect(&ports, &env.new_job()));
}

fn namespace_has_only_its_own_addresses(env: &Env) {
    let wire = Wire::add();
    let ([near, far], config) = (&wire.ipv4(), env.new_job());
    let attach = |port: &Port| open().attach(raw::attach_params(port, &config).unwrap());
    let assert_apart = |what: &str| {
        assert_errno!(attach(far), ENOENT, "{what}");
        assert_errno!(wire.far.enter(|| attach(near)), ENOENT, "{what}");
    };
    assert_apart("starting a job");
    let pair = wire.connect(&[near.clone(), far.clone()], &config);
    assert_apart("joining a job");
    assert_fields!(wire.far.enter(|| attach(far)).unwrap(), rv_index: 1);
    exercise(&pair);
}
