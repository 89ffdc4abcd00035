// SPDX-License-Identifier: GPL-2.0

//! An all-to-all of large messages among three guests with two ranks each, for the benchmark.

use super::job::Job;
use crate::{
    network,
    psm3::{IDLE_PRIORITY, log_tail},
    shell::matching,
};

const HOSTS: [&str; 3] = ["n1", "n2", "n3"];
const RANKS: u32 = 2;
const BYTES: u64 = 1 << 20;
const ROUNDS: u64 = 3;

/// What n1 spent.
pub struct AllToAll {
    /// For one exchange.
    pub milliseconds: f64,
    /// The connected RC QPs.
    pub qps: usize,
    /// Of one rank.
    pub resident_kib: f64,
}

impl AllToAll {
    /// Runs `program`, which is `tests/mpi/all_to_all.c`, with `PSM3_RDMA=mode`.
    pub fn run(program: &str, mode: u8) -> Self {
        network::prepare_on(&HOSTS);
        let mut job = Job::on(&HOSTS, mode);
        let logs = job.run(
            1,
            RANKS,
            "",
            &format!("{IDLE_PRIORITY} {program} {BYTES} {ROUNDS}"),
        );
        let remote_pairs = u64::from(RANKS * RANKS) * (HOSTS.len() as u64 - 1);
        job.counters()
            .expect_mode(mode, remote_pairs * BYTES * ROUNDS);

        let words = matching(&logs[0], "^all-to-all ")
            .into_iter()
            .flat_map(str::split_whitespace);
        let figures = Vec::from_iter(words.filter_map(|word| word.parse().ok()));
        let [milliseconds, resident_kib] = figures[..] else {
            panic!("there is no result in:\n{}", log_tail(&logs[0]));
        };
        Self {
            milliseconds,
            qps: job.qps.len(),
            resident_kib,
        }
    }
}
