// SPDX-License-Identifier: GPL-2.0

//! The stand-in for mlx5: its large registrations, its events and its keys.

use super::{
    dead_keys::{assert_dead, expose},
    nic::overtake_the_rtu,
    prelude::*,
    teardown::{assert_detached, flood_until},
};
use crate::fixture::{
    fabric::{Cache, Fabric},
    stand_in::{add_device, control},
    system::Footprint,
    user_mrs::{UserMrs, new_pd},
};
use rv::Errno;

pub const TESTS: &[Test] = tests![
    registration_far_above_2_mib.group(Group::StandIn),
    atomic_right_is_left_out.group(Group::StandIn),
    data_overtakes_the_rtu_with_an_event.group(Group::StandIn),
    fatal_error_under_traffic.group(Group::StandIn),
    reused_user_key_reaches_only_its_new_memory.group(Group::StandIn),
];

fn registration_far_above_2_mib(env: &Env) {
    const SIZE: u64 = 16 * MIB + PAGE;
    let device = add_device("mlx5");
    let Pair { server, client } = &Pair::connect(&device.ports, &env.new_job());
    assert_fields!(client.attached, max_fmr_size: 256 * MIB);
    let (source, destination) = (pages(SIZE / PAGE), pages(SIZE / PAGE));
    let (local, remote) = (client.register(&source), server.register(&destination));

    let places = [(2 * MIB - 5, 9), (7 * MIB, 2 * MIB + 1), (SIZE - 77, 77)];
    for (offset, len) in places {
        let data = pattern(offset, len as usize);
        source.write_at(offset as usize, &data);
        let target = server.target(&remote).slice(offset..offset + len).unwrap();
        let mut write = client.write_params(client.conn, &local, target, 0);
        write.loc_addr += offset;
        client.post(write);
        client.expect_sent();
        assert_eq!(u64::from(server.expect_received().len), len);
        assert_holds(&destination, offset as usize, &data);
    }
}

fn atomic_right_is_left_out(env: &Env) {
    const REMOTE_ATOMIC: u32 = 1 << 3;
    let device = add_device("mlx5");
    let (rank, buffer) = (Rank::attach(&device.ports[0], &env.new_job()), pages(1));
    register(&rank.file, address(&buffer), PAGE, WRITABLE | REMOTE_ATOMIC).unwrap();
}

fn data_overtakes_the_rtu_with_an_event(env: &Env) {
    assert_eq!(overtake_the_rtu(env, "mlx5"), 1);
}

/// Unlike a bare event, this leaves a device that refuses posts and makes nothing new.
fn fatal_error_under_traffic(env: &Env) {
    let footprint = Footprint::of_idle_host();
    let device = add_device("mlx5");
    let pair = Pair::connect(&device.ports, &env.new_job());
    for errno in flood_until(&pair, || control(&device.ports[0], "fault", "1")) {
        let expected = [Errno::EINVAL, Errno::EIO, Errno::EFAULT];
        assert!(expected.contains(&errno), "{errno}");
    }
    for end in [&pair.server, &pair.client] {
        end.wait_failed();
        wait_until("the writes to end", || {
            end.conn_stats().outstand_send_write == 0
        });
        assert_fields!(end.conn_stats(), conn_recovery: 0);
    }
    let new_job = raw::attach_params(&device.ports[0], &env.new_job()).unwrap();
    assert!(open().attach(new_job).is_err());

    device.remove();
    assert_detached(&pair.server);
    drop((pair, device));
    footprint.assert_restored();
}

fn reused_user_key_reaches_only_its_new_memory(env: &Env) {
    env.require(RV_CAP_USER_MR);
    let device = add_device("mlx5");
    let fabric = UserMrs::in_pd(new_pd(&device.ports[0]), &device.ports[0]);
    let (cache, old, new) = (fabric.attach(), pages(1), pages(1));
    let evicted = expose(&fabric, &cache, &old);
    cache.deregister(&evicted);
    cache.file().evict_range(evicted.addr, PAGE).unwrap();
    assert_dead(&fabric, &evicted, &old);

    let heir = expose(&fabric, &cache, &new);
    assert_eq!(heir.rkey, evicted.rkey);
    assert_ne!(heir.handle, evicted.handle);
    assert_dead(&fabric, &evicted, &old);
}
