// SPDX-License-Identifier: GPL-2.0

//! The network fails under PSM3.

use super::{Counters, PingPong};
use crate::{harness::note, network, shell::HOSTS};
use std::thread;

const RECOVERIES: &str = "conn.conn_recovery";
const FAILED_WRITES: &str = "event.send_write_cqe_fail";

/// `victim` is cut off while `sender` is inside a message. The addresses fix which end of a lane
/// listens, so the two senders cover both roles.
pub fn outage(kind: &str, sender: &str, victim: &str, seed: u64) {
    let rail = (kind == "link-down").then(network::add_second_rail);
    let device = if rail.is_some() { "rxe1" } else { "rxe0" };
    let job = PingPong::new(8 << 20, 2, &format!("PSM3_RDMA=1 PSM3_NIC={device}"));
    interrupt(&job, kind, sender, victim, seed).expect_rv_writes(job.rdma_bytes() / 2);
}

/// Runs `job` across an outage, which must fail a write and cause a recovery.
pub fn interrupt(job: &PingPong, kind: &str, sender: &str, victim: &str, seed: u64) -> Counters {
    let receiver = if sender == "n1" { "n2" } else { "n1" };
    let packets = 50 + seed.wrapping_mul(97) % 500;
    let counters = thread::scope(|scope| {
        scope.spawn(|| network::interrupt_write(kind, victim, receiver, packets));
        job.run()
    });
    note(counters.table(&[RECOVERIES, FAILED_WRITES, "rdma_rexmit_(*)"]));
    counters.expect(sender, FAILED_WRITES, 1..);
    counters.expect_both(RECOVERIES, 1..);
    counters
}

/// Retransmission usually hides this from rv, so no recovery is required.
pub fn loss(percent: u64, seed: u64) {
    let job = PingPong::new(256 << 10, 4, "PSM3_RDMA=1");
    let _loss = network::lose_packets(percent, seed);
    let before = HOSTS.map(network::packets_dropped);
    if let Err(failure) = job.try_run() {
        panic!("{failure}");
    }
    for (host, before) in HOSTS.into_iter().zip(before) {
        let dropped = network::packets_dropped(host) - before;
        note(format!("{host} dropped {dropped} packets"));
        assert!(dropped > 0, "nothing was lost");
    }
    let counters = job.counters();
    note(counters.table(&[RECOVERIES, FAILED_WRITES]));
    counters.expect_rv_writes(job.rdma_bytes());
}
