// SPDX-License-Identifier: GPL-2.0

//! The stand-in for irdma: its limits, its late flushes and its reset.

use super::{nic::overtake_the_rtu, prelude::*, teardown::sink};
use crate::fixture::{
    stand_in::{add_device, control, device_counter},
    system::{KernelLog, rv_resources},
};
use std::time::{Duration, Instant};
use verbs::sys::{IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR};

pub const TESTS: &[Test] = tests![
    queues_and_page_lists_stay_within_its_limits.group(Group::StandIn),
    late_flushes_end_every_write.group(Group::StandIn),
    close_outruns_the_flush.group(Group::StandIn).campaign(),
    data_overtakes_the_rtu_without_an_event.group(Group::StandIn),
    removal_during_a_reset.group(Group::StandIn),
];

fn queues_and_page_lists_stay_within_its_limits(env: &Env) {
    let _module = Reloaded::with("in_flight_size=4096");
    let device = add_device("irdma");
    let config = changed(env.new_job(), |job| {
        (job.lanes, job.queue_depth) = (1, 8000)
    });
    let pair = Pair::connect(&device.ports, &config);
    let attached = pair.client.attached;
    assert_fields!(attached, q_depth: 8000, max_fmr_size: 2 * MIB);
    pair.check_traffic();

    let buffer = pages(2 * MIB / PAGE + 1);
    let register = |len| register(&pair.client.file, address(&buffer), len, WRITABLE);
    assert_errno!(register(2 * MIB + 1), EINVAL);
    register(2 * MIB).unwrap();
}

/// A completion of the send queue's padding is among them, and ends none.
fn late_flushes_end_every_write(env: &Env) {
    const WRITES: u32 = 16;
    let device = add_device("irdma");
    let config = changed(env.new_job(), |job| job.lanes = 1);
    let pair = Pair::connect(&device.ports, &config);
    for (from, to) in pair.both_ways() {
        // Padding has the ID of a write only once the queue has gone round.
        for id in 0..300 {
            from.post(from.write(to.inbox(), 8, id));
            from.expect_sent();
            to.expect_received();
        }
        let before = device_counter(&from.port, "late_flushes");
        let mut writes = Vec::from_iter((0..WRITES).map(|id| from.batch_write(sink(to), id)));
        (writes[0].length, writes[0].rkey) = (8, writes[0].rkey ^ 0x80);
        let count = from.file.conn_count(from.conn.handle, 0).unwrap();
        let (accepted, _) = from.post_batch(&writes).unwrap();
        for id in 0..accepted as u64 {
            let event = from.next_event();
            let possible = [IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR];
            let has_failed = possible.contains(&event.status.into());
            assert!(event.wr_id == id && has_failed, "{event:?}");
        }
        from.wait_counts(count + 1);
        to.wait_counts(count + 1);
        assert!(device_counter(&from.port, "late_flushes") > before);
        pair.check_traffic();
    }
}

/// A flush completion points at its QP, so the QP must outlive the last of them.
fn close_outruns_the_flush(env: &Env) {
    let device = add_device("irdma");
    for _ in env.rounds(3) {
        let pair = Pair::connect(&device.ports, &env.new_job());
        let mut write = pair.client.write(pair.server.inbox(), 8, 0);
        write.rkey ^= 0x80;
        pair.client.post(write);
    }
    wait_until("every QP to go", || rv_resources("qp") == 0);
    assert!(device_counter(&device.ports[0], "late_flushes") > 0);
}

fn data_overtakes_the_rtu_without_an_event(env: &Env) {
    assert_eq!(overtake_the_rtu(env, "irdma"), 0);
}

/// No completion will come, so rv must not wait for one, which it would for ten seconds.
fn removal_during_a_reset(env: &Env) {
    const WRITES: u32 = 4;
    // What is logged only once is logged afresh.
    let _module = Reloaded::with("");
    let (device, mut log) = (add_device("irdma"), KernelLog::follow());
    let pair = Pair::connect(&device.ports, &env.new_job());
    pair.check_traffic();
    let Pair { server, client } = &pair;
    server.deregister(&server.mr);

    control(&client.port, "fault", "1");
    for id in 0..WRITES {
        client.post(client.write(server.inbox(), 8, id));
    }
    let start = Instant::now();
    device.remove();
    let took = start.elapsed();
    assert!(took < Duration::from_secs(9), "{took:?}");

    let events = Vec::from_iter(std::iter::from_fn(|| client.try_event()));
    assert_eq!(events.len(), WRITES as usize, "{events:?}");
    assert!(events.iter().all(|event| event.status != 0), "{events:?}");
    assert_errno!(client.file.conn_stats(0, None), ENXIO);
    let says_so = |line: &String| line.contains("stays pinned");
    assert!(log.lines().iter().any(says_so), "{:#?}", log.lines());

    // The driver adds the device again once it has been reset.
    drop((pair, device));
    Pair::connect(&add_device("irdma").ports, &env.new_job()).check_traffic();
}
