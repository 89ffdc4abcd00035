// SPDX-License-Identifier: GPL-2.0

//! What rv does on any device that has DMA and interrupts, and never on soft-RoCE.

use super::{
    dead_keys::{assert_dead, expose},
    prelude::*,
    teardown::sink,
};
use crate::fixture::{
    fabric::{Cache, Fabric, KernelMrs},
    filter::Filter,
    mock_peer::Kind,
    stand_in::{add_device, choose_profile, device_counter},
};
use std::collections::HashSet;

pub const TESTS: &[Test] = tests![
    completions_come_by_interrupt.group(Group::StandIn),
    exposed_mr_is_reused_under_a_new_key.group(Group::StandIn),
    exposed_mr_never_repeats_a_key.group(Group::StandIn),
    eviction_stops_a_write_in_progress
        .group(Group::StandIn)
        .campaign(),
];

fn completions_come_by_interrupt(env: &Env) {
    let device = add_device("mlx5");
    let pair = Pair::connect(&device.ports, &env.new_job());
    let before = device_counter(&device.ports[0], "interrupts");
    pair.check_traffic();
    assert!(device_counter(&device.ports[0], "interrupts") > before);
}

/// Ends the registration of one page, so that its MR goes to the job's spares.
fn evict(cache: &impl Cache, mr: Mr) -> Mr {
    cache.deregister(&mr);
    assert_fields!(cache.file().evict_range(mr.addr, PAGE).unwrap(), count: 1);
    mr
}

fn exposed_mr_is_reused_under_a_new_key(env: &Env) {
    let device = add_device("irdma");
    let fabric = KernelMrs(Pair::connect(&device.ports, &env.new_job()));
    let (cache, buffer) = (fabric.attach(), pages(1));
    let first = evict(&cache, expose(&fabric, &cache, &buffer));
    assert_dead(&fabric, &first, &buffer);
    let second = expose(&fabric, &cache, &buffer);
    assert_eq!(second.rkey >> 8, first.rkey >> 8, "it is another MR");
    assert_dead(&fabric, &first, &buffer);
}

fn exposed_mr_never_repeats_a_key(env: &Env) {
    const USES: usize = 260;
    let device = add_device("mlx5");
    let fabric = KernelMrs(Pair::connect(&device.ports, &env.new_job()));
    let (cache, buffer) = (fabric.attach(), pages(1));
    let cycle = |_| evict(&cache, cache.register(address(&buffer), PAGE).unwrap()).rkey;
    let keys: HashSet<u32> = (0..USES).map(cycle).collect();
    assert_eq!(keys.len(), USES, "a key was given out twice");
    let mrs: HashSet<u32> = keys.iter().map(|key| key >> 8).collect();
    assert_eq!(mrs.len(), 2);
}

fn eviction_stops_a_write_in_progress(env: &Env) {
    const PAGES: u64 = 64;
    let device = add_device("mlx5");
    let config = changed(env.new_job(), |job| job.lanes = 1);
    let Pair { server, client } = &Pair::connect(&device.ports, &config);
    let (source, destination) = (pages(PAGES), pages(PAGES));
    source.write_at(0, &vec![0xee; source.len()]);
    let (local, zeros) = (client.register(&source), destination.to_vec());

    for _ in env.rounds(3) {
        let exposed = server.register(&destination);
        server.deregister(&exposed);
        let target = RemoteBuffer {
            rank: sink(server).rank,
            ..server.target(&exposed)
        };
        let write = client.write_params(client.conn, &local, target, 0);
        let (mut posted, mut unfinished) = (client.post(write), 1);
        let mut first_byte = [0];
        wait_until("the write to begin", || {
            destination.read_at(0, &mut first_byte);
            first_byte != [0]
        });
        // More, so that the device is still at it however slow this thread is.
        for _ in 0..16 {
            (posted, unfinished) = (client.post(write), unfinished + 1);
        }
        server.file.evict_range(exposed.addr, PAGE).unwrap();
        destination.write_at(0, &zeros);

        let failed = (0..unfinished).filter(|_| client.next_event().status != 0);
        if failed.count() > 0 {
            client.wait_recovered(posted);
        }
        assert_holds(&destination, 0, &zeros);
    }
}

/// Connects a server that loses every RTU, and gives how many events its device then raised.
pub fn overtake_the_rtu(env: &Env, profile: &str) -> u64 {
    let _profile = choose_profile(profile);
    let wire = Wire::add();
    let [near, far] = &wire.ipv4();
    Filter::prepare(near);
    let _filter = Filter::message(near, Kind::Rtu);
    let config = changed(env.new_job(), |job| job.lanes = 1);
    let server = End::create(near, far.as_peer(), &config);
    let client = wire.far.enter(|| End::create(far, near.as_peer(), &config));
    server.start();
    client.start();
    client.wait_connected(client.conn);

    client.send_checked(&server, 1);
    server.wait_connected(server.conn);
    assert_fields!(server.conn_stats(), rtu_recv: 0, established: 1);
    server.send_checked(&client, 2);
    device_counter(near, "established_events")
}
