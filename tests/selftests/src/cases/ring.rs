// SPDX-License-Identifier: GPL-2.0

//! The event ring: mapping it, its layout, and wrapping.

use super::prelude::*;
use crate::fixture::mapping::Mapping;
use libc::{MAP_LOCKED, MAP_POPULATE, MAP_SHARED};
use std::{os::fd::AsFd, sync::atomic::Ordering::Relaxed};

pub const TESTS: &[Test] = tests![
    mapping_is_checked,
    needs_slots,
    longer_mapping_is_accepted,
    slots_have_65_bytes,
    wraps_at_any_size,
    holds_one_event_fewer_than_its_slots,
    largest_ring_is_zeroed,
    mapping_keeps_the_file_open,
];

fn attach_with(env: &Env, cq_entries: u32) -> raw::File {
    let (file, mut params) = (open(), attach_params(env));
    params.cq_entries = cq_entries;
    file.attach(params).unwrap();
    file
}

/// Maps with the flags that PSM3 uses.
fn map(file: &raw::File, len: u64, offset: u64) -> raw::Result<Mapping> {
    let flags = MAP_SHARED | MAP_POPULATE | MAP_LOCKED;
    Mapping::new(0, len, flags, Some((file.as_fd(), offset)))
}

fn mapping_is_checked(env: &Env) {
    // 62 slots fill a page but for two bytes.
    map(&attach_with(env, 62), PAGE, 0).unwrap();
    let file = attach_with(env, 63);
    assert_errno!(map(&file, PAGE, 0), EINVAL, "too short");
    assert_errno!(map(&file, 2 * PAGE, PAGE), EINVAL, "not at the start");
    let ring = map(&file, PAGE + 1, 0).unwrap();
    assert_errno!(map(&file, 2 * PAGE, 0), EINVAL, "a second ring");
    drop(ring);
    assert_errno!(map(&file, 2 * PAGE, 0), EINVAL, "after unmapping");
}

fn needs_slots(env: &Env) {
    assert_errno!(map(&attach_with(env, 0), PAGE, 0), EINVAL);
}

fn longer_mapping_is_accepted(env: &Env) {
    let file = attach_with(env, 8);
    let ring = map(&file, 4 * PAGE, 0).unwrap();
    assert_holds_zeros(&ring, PAGE);
    // A system call meets the missing page with an error, where a load would raise a signal.
    // SAFETY: The argument is in our own mapping.
    let beyond = unsafe { file.ioctl(RV_IOCTL_QUERY_R2, ring.at(PAGE)) };
    assert_errno!(beyond, EFAULT);
}

#[track_caller]
fn assert_holds_zeros(ring: &Mapping, len: u64) {
    assert!(ring.read(0, len).iter().all(|&byte| byte == 0));
}

fn largest_ring_is_zeroed(env: &Env) {
    let len = 64 + 65 * 10_000;
    assert_holds_zeros(&map(&attach_with(env, 10_000), len, 0).unwrap(), len);
}

fn slots_have_65_bytes(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let start = client.ring.as_ptr().cast::<u8>();
    // SAFETY: The ring has more than two slots, and no event is on its way.
    unsafe { start.add(64).write_bytes(0xff, 2 * 65) };
    let mut write = client.write(server.inbox(), 0x123, 0);
    write.wr_id = 0x1122_3344_5566_7788;
    client.post(write);
    client.wait_unread(1);
    server.post(server.write(client.inbox(), 0x456, 0x7a_bcde));
    client.wait_unread(2);

    let mut expected = [0; 64 + 2 * 65];
    let mut put = |at: usize, bytes: &[u8]| expected[at..][..bytes.len()].copy_from_slice(bytes);
    let conn_handle = client.conn.conn_handle.to_le_bytes();
    put(4, &[2]);
    put(64 + 9, &write.wr_id.to_le_bytes());
    put(64 + 17, &conn_handle);
    put(64 + 25, &[0x23, 1]);
    put(129, &[1, 0, 0, 0, 0xde, 0xbc, 0x7a]);
    put(129 + 17, &conn_handle);
    put(129 + 25, &[0x56, 4]);
    // SAFETY: As above.
    assert_eq!(unsafe { start.cast::<[u8; 194]>().read() }, expected);
}

fn ordered_pair(env: &Env, slots: u32) -> Pair {
    let mut config = env.new_job();
    (config.lanes, config.ring_slots) = (1, slots);
    Pair::connect(&env.ports, &config)
}

/// With 64 slots, one of them straddles two pages.
fn wraps_at_any_size(env: &Env) {
    for slots in [2, 7, 64] {
        let Pair { server, client } = &ordered_pair(env, slots);
        let (burst, mut next) = (slots.div_ceil(3), 0);
        while next <= 2 * slots {
            let ids = next..next + burst;
            next = ids.end;
            for id in ids.clone() {
                client.post(client.write(server.inbox(), id.into(), id));
            }
            for id in ids {
                assert_fields!(client.expect_sent(), wr_id: u64::from(id), len: id);
                assert_fields!(server.expect_received(), immed: id, len: id);
            }
            for ring in [&server.ring, &client.ring] {
                assert_eq!((ring.tail().load(Relaxed), ring.lost()), (next % slots, 0));
            }
        }
    }
}

fn holds_one_event_fewer_than_its_slots(env: &Env) {
    let Pair { server, client } = &ordered_pair(env, 5);
    for id in 0..6 {
        client.post(client.write(server.inbox(), 1, id));
        client.expect_sent();
    }
    wait_until("the arrivals", || server.conn_stats().recv_write_cqe == 6);
    server.wait_unread(4);
    assert_fields!(server.file.event_stats().unwrap(), recv_write_cqe: 4);
    for id in 0..6 {
        assert_fields!(server.expect_received(), immed: id);
    }
    assert_eq!(server.ring.lost(), 0);
}

fn mapping_keeps_the_file_open(env: &Env) {
    let Pair { server, client } = Pair::new(env);
    let target = server.inbox();
    drop(server.rank.file);
    client.post(client.write(target, 8, 3));
    client.expect_sent();
    let event = wait_for("the arrival", || server.rank.ring.pop());
    assert_fields!(Event::from(event), immed: 3);
    drop(server.rank.ring);
    client.wait_failed();
}
