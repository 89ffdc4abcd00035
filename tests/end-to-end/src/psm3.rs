// SPDX-License-Identifier: GPL-2.0

//! Unmodified PSM3, under libfabric's ping-pong.
//!
//! PSM3 falls back to plain datagrams without a word, so a run proves nothing until the counters
//! that it writes at exit show that rv did the work.

mod counters;
mod faults;
pub mod gpu;
mod jobs;
mod ping_pong;
mod transfers;

pub use counters::Counters;
pub use ping_pong::{PingPong, Program};

use crate::{
    harness::number,
    shell::{matching, run},
};

pub(crate) const LANES: usize = 4;
pub(crate) const JOB_KEY: &str = "FI_PSM3_UUID=0f0e0d0c-0b0a-0908-0706-050403020100";
/// PSM3 polls, which must not take the CPU from soft-RoCE's threads.
pub(crate) const IDLE_PRIORITY: &str = "chrt --idle 0";
/// Above this size PSM3 uses rendezvous by default, which is when it uses RDMA.
pub(crate) const RENDEZVOUS_SIZE: u64 = 64000;

/// The environment of every run. The mask has counters written even if they are 0.
pub(crate) fn settings() -> String {
    format!(
        "FI_PROVIDER=psm3 PSM3_HAL=verbs PSM3_NIC='rxe*' PSM3_NIC_SPEED=any PSM3_IDENTIFY=1 \
         PSM3_PRINT_STATS=-1 PSM3_PRINT_STATSMASK=0x1fffff PSM3_RV_QP_PER_CONN={LANES}"
    )
}

/// The end of a program's output, without PSM3's description of itself.
pub(crate) fn log_tail(log: &str) -> String {
    let lines = Vec::from_iter(log.lines().filter(|line| !line.contains("PSM3_IDENTIFY")));
    lines[lines.len().saturating_sub(40)..].join("\n")
}

pub fn run_case(words: &[&str], seed: u64) {
    match *words {
        ["transfer", mode, size] => transfers::in_mode(mode, number(size)),
        ["speeds", first, second] => transfers::between_speeds([first, second].map(number)),
        ["mtus", first, second] => transfers::between_mtus([first, second].map(number)),
        ["qp-timeouts", first, second] => transfers::between_timeouts([first, second].map(number)),
        ["no-kernel-mode"] => transfers::without_kernel_mode(),
        ["same-key"] => jobs::same_key(),
        ["two-users"] => jobs::two_users(),
        ["multi-rail"] => jobs::multi_rail(),
        ["cgroup"] => jobs::in_a_cgroup(),
        [
            "outage",
            kind @ ("silence" | "link-down"),
            sender @ ("n1" | "n2"),
            victim,
        ] => {
            faults::outage(kind, sender, victim, seed);
        }
        ["loss", percent] => faults::loss(number(percent), seed),
        ["gpu", ref words @ ..] => gpu::run_case(words, seed),
        _ => panic!("there is no such case"),
    }
}

/// Moves checked data through rv, and says so.
pub fn demo() {
    let job = PingPong::new(1 << 20, 10, "PSM3_RDMA=1");
    let counters = run_and_show("fi_pingpong", &job);
    let names = [
        "conn.num_conn",
        "rv_miss",
        "rv_hit",
        "event.send_write_cqe",
        "event.send_write_bytes",
        "event.send_write_cqe_fail",
        "event.recv_write_cqe",
        "event.recv_write_bytes",
        "event.recv_write_cqe_fail",
    ];
    println!("{}", counters.table(&names));
    counters.expect_rv_writes(job.rdma_bytes());
    println!("\nThe data was correct, and it went through rv.");
}

/// Runs a job, and prints its output with the versions that PSM3 found.
fn run_and_show(name: &str, job: &PingPong) -> Counters {
    let release = run("uname -r").text;
    println!(
        "{name} over PSM3 on Linux {}: {} round trips of {} bytes, data checked",
        release.trim_end(),
        job.rounds,
        job.size
    );
    let counters = job.run();
    for log in job.logs() {
        let versions = matching(&log, "rv interface|run-time rv");
        assert!(!versions.is_empty(), "PSM3 does not mention rv:\n{log}");
        println!("{}", versions.join("\n"));
    }
    println!("\n{}\n", log_tail(&job.logs()[0]));
    counters
}
