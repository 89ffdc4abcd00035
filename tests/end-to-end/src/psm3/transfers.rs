// SPDX-License-Identifier: GPL-2.0

//! One job on a healthy network: in each of PSM3's modes, and between nodes that differ.

use super::{PingPong, RENDEZVOUS_SIZE};
use crate::{
    harness::note,
    network, rvctl,
    shell::{Undo, run},
};

const ROUNDS: u64 = 4;
/// Several windows, for cases in which the size does not matter.
const SIZE: u64 = 300_001;

/// `mode` is `default`, `rdma1`, `rdma2`, `rdma3`, `rdma0+sdma` or `rdma1+sdma`.
pub fn in_mode(mode: &str, size: u64) {
    check_mode(mode, size, |settings| PingPong::new(size, ROUNDS, settings));
}

fn check_mode(mode: &str, size: u64, job_with: impl Fn(&str) -> PingPong) {
    let (settings, rdma, sdma) = match mode {
        // PSM3 takes 1 if it can open /dev/rv.
        "default" => ("", 1, false),
        "rdma1" => ("PSM3_RDMA=1", 1, false),
        "rdma2" => ("PSM3_RDMA=2", 2, false),
        "rdma3" => ("PSM3_RDMA=3", 3, false),
        "rdma0+sdma" => ("PSM3_RDMA=0 PSM3_SDMA=1", 0, true),
        "rdma1+sdma" => ("PSM3_RDMA=1 PSM3_SDMA=1", 1, true),
        _ => panic!("there is no mode '{mode}'"),
    };
    let mut settings = settings.to_owned();
    let is_small = size <= RENDEZVOUS_SIZE;
    if is_small && !sdma {
        // Or PSM3 would copy the message, and leave rv out.
        settings += &format!(" PSM3_MQ_RNDV_NIC_THRESH={}", size.saturating_sub(1));
    }
    let job = job_with(&settings);
    let (counters, bytes) = (job.run(), job.rdma_bytes());

    counters.expect_both("rv_limit", 1..);
    counters.expect_both("rv_failed", 0..=0);
    if rdma == 1 {
        counters.expect_both("conn.num_conn", 1..);
    }
    if sdma && (is_small || rdma == 0) {
        counters.expect_both("eager_dma_cpu_isend_bytes", bytes..);
    } else if rdma == 1 {
        counters.expect_rv_writes(bytes);
    } else {
        counters.expect_both("rndv_rdma_cpu_send_bytes", bytes..);
    }
    // The buffers were registered by rv, and found in its cache afterwards.
    counters.expect_both("rv_miss", 1..);
    counters.expect_both("rv_hit", 1..);
}

/// PSM3 gives CONN_CREATE its own link's rate, and CONN_CONNECT the lower of the two.
pub fn between_speeds(gigabits: [u64; 2]) {
    let _speeds = network::set_speeds(gigabits);
    in_mode("rdma1", SIZE);
}

pub fn between_mtus(mtus: [u64; 2]) {
    let _mtus = network::set_different_mtus(mtus);
    in_mode("rdma1", SIZE);
}

/// Each node's packet life time follows from its own setting.
pub fn between_timeouts(microseconds: [u64; 2]) {
    let job = PingPong {
        settings: microseconds.map(|timeout| format!("PSM3_RDMA=1 PSM3_QP_TIMEOUT={timeout}")),
        ..PingPong::new(SIZE, ROUNDS, "")
    };
    job.run().expect_rv_writes(job.rdma_bytes());
}

/// For a device on which rv refuses KERNEL mode: a job with PSM3's defaults fails, `doctor` says
/// why, and each of its remedies works.
pub fn without_kernel_mode() {
    // The stand-in for hfi1 joins the devices of one guest.
    let job_with = |settings: &str| PingPong {
        hosts: ["n1", "n1"],
        settings: ["rxe0", "rxe1"].map(|device| format!("PSM3_NIC={device} {settings}")),
        ..PingPong::new(SIZE, ROUNDS, "")
    };
    let failure = job_with("").try_run();
    let failure = failure.expect_err("the device has KERNEL mode");
    note(&failure);
    assert!(failure.contains("Operation not supported"));
    for command in ["rvctl doctor", "PSM3_RDMA=1 rvctl doctor"] {
        let found = rvctl::finds("PROBLEM", "mode", "rxe0/1 has no KERNEL mode", command);
        found.prints("^ {20}.*PSM3_RDMA=0.*/etc/psm3.conf");
    }

    for mode in [0, 2, 3] {
        run(&format!("PSM3_RDMA={mode} rvctl doctor")).prints("^ok +mode");
    }
    check_mode("rdma2", SIZE, job_with);
    check_mode("rdma3", SIZE, job_with);

    let _file = Undo(&["n1"], "rm /etc/psm3.conf".into());
    run("echo PSM3_RDMA=0 >/etc/psm3.conf");
    run("rvctl doctor").prints("^ok +mode");
    let counters = job_with("").run();
    counters.expect_both("eager_copy_cpu_isend_bytes", SIZE * ROUNDS..);
}
