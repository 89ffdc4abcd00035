// SPDX-License-Identifier: GPL-2.0

//! An ACK that arrives while soft-RoCE resends its write, and a second timeout after it.
//!
//! An unpatched rxe then sends that write once more, without data, under the PSN of the next one.
//! The tests with plain verbs fail on it, so they are in the group of the debug kernel.

use super::prelude::*;
use crate::fixture::user_mrs::new_pd;
use rv::Port;
use std::fs;
use verbs::{CompletionQueue, Operation, QueuePair, ReceiveChain, Work, sys::*};

pub const TESTS: &[Test] = tests![
    cause_no_invalid_request.group(Group::Debug),
    cause_no_second_delivery.group(Group::Debug),
    lose_no_write_of_a_lane.group(Group::Disruptive),
];

/// 4.096 µs × 2^n: about 4, 9 and 17 s. A run of `tc` must fit into one.
const ACK_TIMEOUTS: [u8; 3] = [20, 21, 22];
/// The path MTU of a [`Wire`].
const PACKET: u32 = 1024;
/// rxe stops sending when the interface holds this many packets of a QP.
const MOST_QUEUED: u64 = 65;
/// More packets than that, but fewer than the 128 that may be unacknowledged.
const LONG_WRITE: u32 = 100 * PACKET;
const BUFFER_PAGES: u64 = 32;

/// A counter of the near device, from the time of its making.
struct Counter {
    path: String,
    start: u64,
}

impl Counter {
    fn new(name: &str) -> Self {
        let device = Wire::NAME;
        let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/{name}");
        fs::write(path.replace(name, "lifespan"), "0").unwrap();
        let mut counter = Self { path, start: 0 };
        counter.start = counter.get();
        counter
    }

    fn get(&self) -> u64 {
        let text = fs::read_to_string(&self.path).unwrap();
        text.trim().parse::<u64>().unwrap() - self.start
    }
}

/// Calls `deliver`, which sends a [`LONG_WRITE`] and another from the near end, and waits for both
/// to arrive. Their ACKs come in the middle of the first retry, and no more until after the second.
///
/// Returns false if the host was too slow to keep that order.
fn delay_acks(wire: &Wire, deliver: impl FnOnce()) -> bool {
    let plug = |verb, action| format!("tc qdisc {verb} dev {} root plug {action}", Wire::NAME);
    let data = |action| run(&plug("change", action));
    let acks = |action| wire.far.run(&plug("change", action));
    run(&plug("add", "limit 10000000"));
    wire.far.run(&plug("add", "limit 10000000"));
    data("release_indefinite");

    let retries = Counter::new("completer_retry_err");
    deliver();
    let sent = Counter::new("sent_pkts");
    data("block");
    acks("block");
    wait_until("the first retry to stall", || sent.get() >= MOST_QUEUED);
    acks("release");
    let in_order = retries.get() == 1;
    data("release_indefinite");

    let most_in_first_retry = u64::from(LONG_WRITE / PACKET) + 2;
    wait_until("the second retry", || {
        !in_order || (retries.get() > 1 && sent.get() > most_in_first_retry)
    });
    acks("release_indefinite");
    in_order
}

/// Calls `attempt` with ever longer timeouts, until [`delay_acks`] keeps its order. All must pass.
fn until_in_order(attempt: impl Fn(&Wire, [Port; 2], u8) -> bool) {
    let in_order = ACK_TIMEOUTS.into_iter().any(|timeout| {
        let wire = Wire::add();
        attempt(&wire, wire.ipv4(), timeout)
    });
    assert!(in_order, "the host is too slow for every ACK timeout");
}

fn with_verbs(second_len: u32) {
    until_in_order(|wire, [near, far], timeout| {
        let create = |port: &Port| {
            let (pd, buffer) = (new_pd(port), pages(BUFFER_PAGES));
            let access = raw::ACCESS_LOCAL_WRITE | raw::ACCESS_REMOTE_WRITE;
            // SAFETY: A buffer's bytes may change at any time.
            let mr = unsafe { pd.register(buffer.as_ptr(), buffer.len(), access) }.unwrap();
            let cq = CompletionQueue::new(pd.context(), 16).unwrap();
            (QueuePair::new(&pd, &cq, 8).unwrap(), mr, buffer)
        };
        let connect = |qp: &QueuePair, port, other: &QueuePair, peer: &Port| {
            qp.connect_with_timeout(port, &peer.as_peer(), other.number(), timeout)
                .unwrap()
        };
        let (sender, source, _source_pages) = create(&near);
        let (receiver, target, _target_pages) = wire.far.enter(|| create(&far));
        connect(&sender, &near, &receiver, &far);
        wire.far.enter(|| connect(&receiver, &far, &sender, &near));
        receiver.post_receives(&ReceiveChain::new(8)).unwrap();

        let post = |len| {
            let write = Operation::WriteWithImmediate(target.remote(0), 0);
            sender.post(&Work::new(write, source.segment(0, len)))
        };
        let deliver = |lens: &[u32]| {
            lens.iter().for_each(|&len| post(len).unwrap());
            for &len in lens {
                let arrival = receiver.cq().wait(PATIENCE).unwrap();
                assert_eq!((arrival.status, arrival.byte_len), (IBV_WC_SUCCESS, len));
            }
        };
        let next_status = || sender.cq().wait(PATIENCE).unwrap().status;
        let in_order = delay_acks(wire, || deliver(&[LONG_WRITE, second_len]));
        assert_eq!([next_status(), next_status()], [IBV_WC_SUCCESS; 2]);
        // Anything that has arrived twice comes before this.
        deliver(&[1]);
        in_order
    });
}

/// Unpatched, the responder gets a last packet where it expects a first.
fn cause_no_invalid_request(_: &Env) {
    with_verbs(2 * PACKET);
}

/// Unpatched, the responder takes the second write's only packet for a new one.
fn cause_no_second_delivery(_: &Env) {
    with_verbs(PACKET);
}

/// The lane fails on an unpatched rxe, and not on a patched one. rv's promises hold on both.
fn lose_no_write_of_a_lane(env: &Env) {
    until_in_order(|wire, [near, far], timeout| {
        let config = changed(env.new_job(), |job| job.lanes = 1);
        let pair = Pair {
            server: End::create(&near, far.as_peer(), &config),
            client: wire
                .far
                .enter(|| End::create(&far, near.as_peer(), &config)),
        };
        for (end, _) in pair.both_ways() {
            let mut path = raw::path_record(&end.port, &end.peer);
            path.packet_life_time = timeout - 1;
            end.file.conn_connect(end.conn.handle, path).unwrap();
        }
        let Pair { server, client } = &pair;
        server.wait_connected(server.conn);
        client.wait_connected(client.conn);
        pair.check_traffic();

        let (outbox, inbox) = (pages(BUFFER_PAGES), pages(BUFFER_PAGES));
        let data = fill(&outbox, 1);
        let source = server.register(&outbox);
        let target = client.target(&client.register(&inbox));
        let lens = [LONG_WRITE, 2 * PACKET];
        let mut posted = None;
        let in_order = delay_acks(wire, || {
            for (id, len) in (0..).zip(lens.map(u64::from)) {
                let part = RemoteBuffer { len, ..target };
                posted = Some(server.post(server.write_params(server.conn, &source, part, id)));
            }
            for len in lens {
                assert_fields!(client.expect_received(), len: len);
            }
        });

        assert_fields!(server.expect_sent(), wr_id: 0);
        let second = server.next_event();
        println!("the second write ended with status {}", second.status);
        assert_fields!(second, kind: RV_WC_RDMA_WRITE, wr_id: 1);
        if second.status != 0 {
            // The receiver's lane fails too, and its DREQ may be handled before the NAK.
            let possible = [IBV_WC_REM_INV_REQ_ERR, IBV_WC_WR_FLUSH_ERR];
            assert!(possible.contains(&second.status.into()));
            server.wait_recovered(posted.unwrap());
            client.wait_recovered(posted.unwrap());
        }
        assert_holds(&inbox, 0, &data[..LONG_WRITE as usize]);
        // This would meet any further event of the two writes.
        pair.check_traffic();
        in_order
    });
}
