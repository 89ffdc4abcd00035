// SPDX-License-Identifier: GPL-2.0

//! NetPIPE and HPC Challenge on Debian's Open MPI, over PSM3.

mod all_to_all;
mod job;
mod reports;

pub use all_to_all::AllToAll;

use crate::{
    harness::{note, number},
    network,
    psm3::{Counters, IDLE_PRIORITY, JOB_KEY, LANES, RENDEZVOUS_SIZE, log_tail},
    shell::{HOSTS, matching, on_both, read},
};
use job::Job;
use std::thread;

const LARGEST: u64 = 8 << 20;

pub fn run_case(words: &[&str], seed: u64) {
    match *words {
        ["netpipe"] => netpipe(LARGEST),
        ["netpipe", largest] => netpipe(number(largest)),
        ["netpipe-outage"] => netpipe_across_outage(seed),
        ["hpcc"] => hpcc(),
        _ => panic!("there is no such case"),
    }
}

/// All four ranks wrote through rv, and n1 had only one connection's QPs.
fn expect_shared_qps(job: &Job, counters: &Counters) {
    let sent = "event.send_write_bytes";
    note(counters.table(&["rv_miss", "rv_hit", sent, "event.recv_write_bytes"]));
    for host in HOSTS {
        let ranks = counters.each(host, sent);
        assert!(
            ranks.len() == 2 && !ranks.contains(&0),
            "the ranks of {host} wrote {ranks:?} through rv"
        );
    }
    note("Both ranks of n1 reached n2 through these QPs:");
    note(job.qps.join("\n"));
    let are_rvs = job.qps.iter().all(|qp| qp.contains("comm [rv]"));
    assert!(
        are_rvs && job.qps.len() == LANES,
        "expected {LANES} QPs, all of them rv's"
    );
}

/// NetPIPE's integrity check hangs with more than two ranks, so each pair has its own mpirun. One
/// key makes them one job to PSM3 and to rv.
fn check_integrity(pairs: usize, settings: &str, options: &str) -> (Job, Counters) {
    let settings = format!("{JOB_KEY} PSM3_DEVICES=self,nic {settings}");
    let program = format!("{IDLE_PRIORITY} NPopenmpi -i {options}");
    let mut job = Job::new();
    let mut total = 0;
    for log in job.run(pairs, 1, &settings, &program) {
        note(matching(&log, "Integrity check").join("\n"));
        let reached = reports::netpipe_largest_size(&log);
        let reached = reached.unwrap_or_else(|fault| panic!("{fault}:\n{}", log_tail(&log)));
        // It ends by itself after a size whose messages took a second each.
        assert!(
            reached > RENDEZVOUS_SIZE,
            "NetPIPE stopped early:\n{}",
            log_tail(&log)
        );
        total += reached;
    }
    let counters = job.counters();
    counters.expect_rv_writes(total);
    (job, counters)
}

/// NetPIPE first sends its smallest size a hundred times, unchecked.
fn sizes_up_to(largest: u64, repeats: u32) -> String {
    format!("-l 16384 -u {largest} -n {repeats}")
}

fn netpipe(largest: u64) {
    let (job, counters) = check_integrity(2, "", &sizes_up_to(largest, 2));
    expect_shared_qps(&job, &counters);
}

/// The outage comes at messages of 128 KiB, before NetPIPE would end even on a slow host.
fn netpipe_across_outage(seed: u64) {
    let packets = 150 + seed.wrapping_mul(97) % 100;
    let (_, counters) = thread::scope(|scope| {
        scope.spawn(|| network::interrupt_write("silence", "n1", "n2", packets));
        check_integrity(1, "", &sizes_up_to(LARGEST, 4))
    });
    note(counters.table(&["conn.conn_recovery", "event.send_write_cqe_fail"]));
    counters.expect("n1", "event.send_write_cqe_fail", 1..);
    counters.expect_both("conn.conn_recovery", 1..);
}

fn hpcc() {
    let mut job = Job::new();
    on_both(&format!("cp tests/mpi/hpccinf.txt {}", job.directory));
    job.run(1, 2, "", &format!("{IDLE_PRIORITY} hpcc"));
    let report = read(&format!("{}/hpccoutf.txt", job.directory));
    note(reports::hpcc_results(&report).join("\n"));
    reports::check_hpcc(&report).unwrap();
    let counters = job.counters();
    counters.expect_rv_writes(1 << 20);
    expect_shared_qps(&job, &counters);
}
