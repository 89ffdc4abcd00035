// SPDX-License-Identifier: GPL-2.0

//! Credits: a sender's writes wait, so that it cannot outrun its receiver.

use super::prelude::*;
use crate::{fixture::filter::Filter, harness::skip};
use rv::{Errno, Port};
use std::{fs, thread, time::Duration};

pub const TESTS: &[Test] = tests![
    overloaded_receiver_causes_no_rnr,
    both_ends_can_run_out_at_once,
    window_is_whole_after_a_recovery.group(Group::Disruptive),
];

fn one_lane(env: &Env, queue_depth: u32) -> Config {
    Config {
        lanes: 1,
        index_bits: 0,
        queue_depth,
        ring_slots: 256,
        ..env.new_job()
    }
}

/// How often the port has been told that a receiver was not ready.
fn rnr_count(port: &Port) -> u64 {
    // The RDMA core reads the counters again only if its copy is older than 10 ms.
    thread::sleep(Duration::from_millis(30));
    let directory = format!(
        "/sys/class/infiniband/{}/ports/{}/hw_counters",
        port.device, port.number
    );
    let read = |name| fs::read_to_string(format!("{directory}/{name}")).ok();
    let Some(text) = ["rcvd_rnr_err", "rnr_nak_retry_err"]
        .into_iter()
        .find_map(read)
    else {
        skip("the device does not count RNR NAKs");
    };
    text.trim().parse().unwrap()
}

/// Uses all 32 bits, and differs for each number.
fn immediate(number: u32) -> u32 {
    !number.wrapping_mul(0x9e37_79b9)
}

/// Posts what it can of the writes from `first` up to `end`, and gives how many.
fn post_some(from: &End, to: &End, first: u32, end: u32) -> u32 {
    let write = |number| from.batch_write(to.inbox(), immediate(number));
    let writes: Vec<_> = (first..end).take(128).map(write).collect();
    match from.post_batch(&writes) {
        Err(Errno::EAGAIN | Errno::ENOMEM) => 0,
        other => other.unwrap().0 as u32,
    }
}

/// A receiver that reads nothing takes 4096 events more than its ring holds, and then no more.
fn overloaded_receiver_causes_no_rnr(env: &Env) {
    const TAKEN: u32 = 4096 + 255;
    env.require(RV_CAP_POST_BATCH);
    let Pair { server, client } = &Pair::connect(&env.ports, &one_lane(env, 128));
    let rnr_before = rnr_count(&client.port);
    let (mut sent, mut ended, mut refusals) = (0, 0, 0);
    let take_event = || {
        client
            .try_event()
            .inspect(|event| assert_fields!(event, status: 0))
    };
    while ended < TAKEN || refusals < 5 {
        let before = sent + ended;
        wait_until("room at the receiver", || {
            ended += std::iter::from_fn(take_event).count() as u32;
            sent += post_some(client, server, sent, u32::MAX);
            sent + ended != before || ended >= TAKEN
        });
        refusals = if sent + ended == before {
            refusals + 1
        } else {
            0
        };
        assert!(sent < 2 * TAKEN, "the sender is never refused");
        if refusals != 0 {
            thread::sleep(Duration::from_millis(20));
        }
    }
    // The job has asked for none, but nothing else would end these writes if the peer died now.
    wait_until("a heartbeat", || client.conn_stats().post_hb != 0);
    assert_fields!(client.conn_stats(), outstand_send_write: 128, conn_recovery: 0);
    assert_eq!(rnr_count(&client.port), rnr_before);

    for number in 0..sent {
        assert_fields!(server.expect_received(), immed: immediate(number));
    }
    for _ in ended..sent {
        client.expect_sent();
    }
    client.send_checked(server, u32::MAX);
    assert_eq!(server.ring.lost(), 0);
}

/// Each end spends its window as fast as it can.
fn both_ends_can_run_out_at_once(env: &Env) {
    const WRITES: u32 = 200;
    env.require(RV_CAP_POST_BATCH);
    let pair = Pair::connect(&env.ports, &one_lane(env, 32));
    let rnr_before = rnr_count(&pair.client.port);
    thread::scope(|scope| {
        for (from, to) in pair.both_ways() {
            scope.spawn(move || {
                let (mut posted, mut sent, mut received) = (0, 0, 0);
                while sent < WRITES || received < WRITES {
                    let event = wait_for("progress", || {
                        if posted < WRITES {
                            posted += post_some(from, to, posted, WRITES);
                        }
                        from.try_event()
                    });
                    if event.is_send() {
                        assert_fields!(event, status: 0, wr_id: u64::from(immediate(sent)));
                        sent += 1;
                    } else {
                        assert_fields!(event, immed: immediate(received));
                        received += 1;
                    }
                }
            });
        }
    });
    assert_eq!(rnr_count(&pair.client.port), rnr_before);
}

fn window_is_whole_after_a_recovery(env: &Env) {
    let wire = Wire::add();
    let deep = changed(one_lane(env, 100), |job| job.index_bits = 1);
    let shallow = changed(deep.clone(), |job| job.queue_depth = 1);
    let ports = wire.ipv4();
    wire.far.enter(|| Filter::prepare(&ports[1]));
    let pair = wire.connect_unlike(&ports, [&deep, &shallow]);
    let Pair { server, client } = &pair;
    let latecomer = server.sibling();
    let credits = || {
        let post = || post_with_latecomer(server, &latecomer, client.inbox(), 60);
        wire.losing_writes(&ports[1], post);
        for _ in 0..60 {
            server.expect_sent();
        }
        latecomer.expect_sent();
        writes_ahead_of_latecomer(client, 60)
    };
    assert_eq!(credits(), 47);

    // A write that fails has spent a credit which no grant will return.
    pair.break_and_recover(server, client);
    assert_eq!(credits(), 47);
}
