// SPDX-License-Identifier: GPL-2.0

//! POST_RDMA_WR_IMMED: its checks, its choice of lane, and its events.

use super::prelude::*;

pub const TESTS: &[Test] = tests![
    events_carry_what_was_posted,
    lanes_are_taken_in_rotation,
    refused_write_has_no_event,
    source_may_be_anywhere_in_its_entry,
    idle_entry_serves_until_evicted,
    source_needs_no_access_bits,
    slot_and_reference_are_free_before_the_event,
    all_32_bits_without_an_index,
    top_bits_choose_the_receiver,
    write_for_nobody_is_stored_without_an_event,
];

fn events_carry_what_was_posted(env: &Env) {
    let pair = Pair::new(env);
    for (from, to) in pair.both_ways() {
        let mut write = from.write(to.inbox(), 300, 0x7f_0102);
        write.wr_id = 0xf1f2_f3f4_f5f6_f7f8;
        assert_fields!(from.post(write), conn_count: 1);
        let (ours, theirs) = (from.conn.conn_handle, to.conn.conn_handle);
        assert_fields!(from.expect_sent(), wr_id: write.wr_id, immed: 0, len: 300, conn_handle: ours);
        assert_fields!(to.expect_received(), wr_id: 0, immed: 0x7f_0102, len: 300, conn_handle: theirs);
    }
}

fn lanes_are_taken_in_rotation(env: &Env) {
    let config = changed(env.new_job(), |job| job.lanes = 3);
    let Pair { server, client } = &Pair::connect(&env.ports, &config);
    let senders = [client, &client.sibling()];
    let first = client.send_checked(server, 0).sconn_index;
    for step in 1..=6 {
        let posted = senders[step % 2].send_checked(server, 0);
        assert_fields!(posted, sconn_index: (first + step as u8) % 3);
    }
}

fn refused_write_has_no_event(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let write = client.write(server.inbox(), 8, 1);
    for (what, change) in changes![rv_post_write_params_in:
        |p| p.handle = 0,
        |p| p.handle += 1,
        |p| p.loc_mr_handle = 0,
        |p| p.loc_mr_handle += 1,
        |p| p.loc_mr_addr -= 1,
        |p| p.loc_mr_length += 1,
        |p| p.loc_mr_access ^= raw::ACCESS_REMOTE_READ,
        |p| p.loc_mr_access ^= IBV_ACCESS_KERNEL,
        |p| p.loc_addr -= 1,
        |p| p.loc_addr += p.loc_mr_length - 7,
        |p| p.length = p.loc_mr_length + 1,
        |p| p.length += 1 << 32,
        |p| p.length = u64::MAX,
    ] {
        assert_errno!(client.file.post(changed(write, change)), EINVAL, "{what}");
    }
    client.send_checked(server, 2);
    assert_eq!((client.try_event(), server.try_event()), (None, None));
    assert_fields!(client.conn_stats(), post_write: 1, post_write_fail: 0);
    assert_fields!(client.cache_stats(), hit: 0);
}

fn source_may_be_anywhere_in_its_entry(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let data = fill(&client.buffer, 1);
    let mut write = client.write(server.inbox(), 8, 1);
    write.loc_mr_length = 1;
    write.loc_addr += 3 * PAGE;
    client.post(write);
    server.expect_received();
    assert_holds(&server.buffer, 0, &data[3 * PAGE as usize..][..8]);
}

fn idle_entry_serves_until_evicted(env: &Env) {
    let pair = Pair::new(env);
    for end in [&pair.server, &pair.client] {
        end.deregister(&end.mr);
    }
    pair.check_traffic();
    let Pair { server, client } = &pair;
    client.file.evict_amount(0, 1).unwrap();
    client.register(&client.buffer);
    assert_errno!(client.file.post(client.write(server.inbox(), 8, 1)), EINVAL);
}

/// The pages are untouched when they are pinned, and must not be taken for the zero page.
fn source_needs_no_access_bits(env: &Env) {
    let Pair { server, mut client } = Pair::new(env);
    client.buffer = pages(1);
    client.mr = register(
        &client.file,
        address(&client.buffer),
        PAGE,
        IBV_ACCESS_KERNEL,
    )
    .unwrap();
    client.send_checked(&server, 1);
}

fn slot_and_reference_are_free_before_the_event(env: &Env) {
    let config = changed(env.new_job(), |job| (job.lanes, job.queue_depth) = (1, 1));
    let Pair { server, client } = &Pair::connect(&env.ports, &config);
    client.deregister(&client.mr);
    for id in 0..40 {
        client
            .file
            .post(client.write(server.inbox(), 8, id))
            .unwrap();
        // Sleeping would give the module time to catch up.
        while client.try_event().is_none() {
            std::thread::yield_now();
        }
        if id % 2 == 0 {
            assert_fields!(client.cache_stats(), inuse: 0);
        }
    }
}

fn all_32_bits_without_an_index(env: &Env) {
    let config = changed(env.new_job(), |job| job.index_bits = 0);
    let Pair { server, client } = &Pair::connect(&env.ports, &config);
    for immed in [0, 1, 0x0102_0304, 0x8000_0000, u32::MAX] {
        client.send_checked(server, immed);
    }
}

fn top_bits_choose_the_receiver(env: &Env) {
    for index_bits in [1, RV_MAX_INDEX_BITS as u8] {
        let mut config = env.new_job();
        config.index_bits = index_bits;
        let Pair { server, client } = &Pair::connect(&env.ports, &config);
        // It has no handle for the connection.
        let second = Rank::attach(&server.port, &config);
        let mut write = client.write(server.inbox(), 8, 0);
        write.immed = 1 << (32 - index_bits);
        client.post(write);
        let conn_handle = server.conn.conn_handle;
        assert_fields!(second.expect_received(), immed: write.immed, conn_handle: conn_handle);
        client.expect_sent();
        client.send_checked(server, write.immed - 1);
        assert_eq!(second.try_event(), None);
    }
}

fn write_for_nobody_is_stored_without_an_event(env: &Env) {
    let config = changed(env.new_job(), |job| job.lanes = 1);
    let Pair { server, client } = &Pair::connect(&env.ports, &config);
    let ringless = open();
    let params = raw::attach_params(&server.port, &config).unwrap();
    assert_fields!(ringless.attach(params).unwrap(), rv_index: 1);
    for rank in [1, 2, 511] {
        let data = fill(&client.buffer, rank.into());
        client.post(client.write(
            RemoteBuffer {
                rank,
                ..server.inbox()
            },
            8,
            1,
        ));
        client.expect_sent();
        assert_holds(&server.buffer, 0, &data[..8]);
    }
    client.send_checked(server, 2);
    let ring = raw::Ring::map(&ringless, config.ring_slots).unwrap();
    assert_eq!((ring.unread().count(), ring.lost()), (0, 0));
    assert_eq!(ringless.event_stats(), Ok(Default::default()));
    assert_fields!(server.conn_stats(), recv_write_cqe: 4);
}
