// SPDX-License-Identifier: GPL-2.0

//! Writes that stay in flight, because their packets are being lost.

use super::prelude::*;
use crate::fixture::system::pinned_bytes;

pub const TESTS: &[Test] = tests![
    writes_hold_their_slots_and_their_source.group(Group::Disruptive),
    release_lets_writes_finish.group(Group::Disruptive),
    device_goes_from_under_them.group(Group::Disruptive),
];

fn writes_hold_their_slots_and_their_source(env: &Env) {
    let wire = Wire::add();
    let config = changed(env.new_job(), |job| job.queue_depth = 5);
    let Pair { server, client } = &wire.connect(&wire.ipv4(), &config);
    let write = |id| server.write(client.inbox(), 8, id);
    let sibling = server.sibling();

    let muted = DroppedSends::new(&server.port);
    let mut lanes = [0, 1, 2, 3, 4, 5].map(|id| server.file.post(write(id)).unwrap().sconn_index);
    assert_errno!(server.file.post(write(6)), ENOMEM);
    assert_errno!(
        sibling.file.post(sibling.write(client.inbox(), 8, 6)),
        ENOMEM
    );
    assert_errno!(
        server.post_batch(&[server.batch_write(client.inbox(), 6)]),
        ENOMEM
    );
    lanes.sort();
    assert_eq!(lanes, [0, 0, 0, 1, 1, 1], "5 over 2 lanes, rounded up");
    assert_fields!(server.conn_stats(), outstand_send_write: 6, post_write: 6);

    server.deregister(&server.mr);
    assert_errno!(server.file.dereg_mem(server.mr.dereg_params()), EINVAL);
    assert_errno!(server.file.evict_amount(0, 1), ENOENT);
    replace_pages(&server.buffer, 0, 1);
    assert_fields!(server.cache_stats(), inuse: 1, max_refcount: 7, remove: 0);

    drop(muted);
    let mut ended = [(); 6].map(|()| server.next_event().wr_id);
    ended.sort();
    assert_eq!(ended, [0, 1, 2, 3, 4, 5]);
    assert_fields!(server.cache_stats(), count: 0, evict: 1);
    assert_fields!(server.conn_stats(), outstand_send_write: 0);
}

fn release_lets_writes_finish(env: &Env) {
    env.require(RV_CAP_CONN_RELEASE);
    let wire = Wire::add();
    let Pair { server, client } = &wire.connect(&wire.ipv4(), &env.new_job());
    let _muted = DroppedSends::new(&server.port);
    server.post(server.write(client.inbox(), 8, 3));
    server.file.conn_release(server.conn.handle).unwrap();
    let event = server.next_event();
    assert_fields!(event, wr_id: 3, conn_handle: server.conn.conn_handle);
    assert_ne!(event.status, 0);
    assert_fields!(server.cache_stats(), inuse: 1);
}

fn device_goes_from_under_them(env: &Env) {
    let wire = Wire::add();
    let Pair { server, client } = wire.connect(&wire.ipv4(), &env.new_job());
    let target = client.inbox();
    let _muted = DroppedSends::new(&server.port);
    for id in 0..4 {
        server.post(server.write(target, 8, id));
    }
    run(&format!("rdma link delete {}", Wire::NAME));
    let events = Vec::from_iter(std::iter::from_fn(|| server.try_event()));
    assert_eq!(events.len(), 4, "{events:?}");
    assert!(events.iter().all(|event| event.status != 0), "{events:?}");
    assert_eq!(pinned_bytes(), client.mr.length);
}
