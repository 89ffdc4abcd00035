// SPDX-License-Identifier: GPL-2.0

//! Which completion vectors jobs get, as soft-RoCE's driver is told. It has one for each CPU.

use super::prelude::*;
use crate::fixture::system::{Footprint, rv_resources};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use std::{
    fs::{self, File},
    io::Write,
};

pub const TESTS: &[Test] = tests![
    spread_over_the_jobs_node.group(Group::Numa),
    a_freed_vector_is_taken_first.group(Group::Numa),
    lanes_of_a_connection_differ.group(Group::Numa),
];

/// A kprobe on the driver's creation of a CQ.
struct Probe;

impl Probe {
    const TRACING: &str = "/sys/kernel/tracing";

    fn insert() -> Self {
        Footprint::of_idle_host();
        // `comp_vector` is the second field of `struct ib_cq_init_attr`.
        Self::define("p:rv_test/cq rxe_create_cq vector=+4($arg2):u32");
        Self::set("events/rv_test/enable", "1");
        Self
    }

    fn define(line: &str) {
        let path = format!("{}/kprobe_events", Self::TRACING);
        let mut events = File::options().append(true).open(path).unwrap();
        events.write_all(line.as_bytes()).unwrap();
    }

    fn set(file: &str, value: &str) {
        fs::write(format!("{}/{file}", Self::TRACING), value).unwrap();
    }

    /// Starts a job on `cpu` with one lane, and gives the vector of its CQ.
    fn start_job(&self, env: &Env, cpu: usize) -> (Rank, usize) {
        let (rank, [vector]) = self.start_lanes(env, cpu);
        (rank, vector)
    }

    fn start_lanes<const LANES: usize>(&self, env: &Env, cpu: usize) -> (Rank, [usize; LANES]) {
        let mut only = CpuSet::new();
        only.set(cpu).unwrap();
        sched_setaffinity(Pid::from_raw(0), &only).unwrap();
        let [local, peer] = &env.ports;
        let rank = Rank::attach(
            local,
            &changed(env.new_job(), |job| job.lanes = LANES as u8),
        );
        Self::set("trace", "");
        rank.create(&peer.as_peer());
        let trace = fs::read_to_string(format!("{}/trace", Self::TRACING)).unwrap();
        let vectors = trace.lines().filter_map(|line| line.split_once(" vector="));
        let vectors = Vec::from_iter(vectors.map(|(_, vector)| vector.parse().unwrap()));
        (rank, vectors.try_into().expect("a CQ for each lane"))
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        Self::set("events/rv_test/enable", "0");
        Self::define("-:rv_test/cq");
    }
}

fn cpus_of(node: u32) -> Vec<usize> {
    let entries = fs::read_dir(format!("/sys/devices/system/node/node{node}")).unwrap();
    let number = |entry: fs::DirEntry| {
        entry
            .file_name()
            .to_str()?
            .strip_prefix("cpu")?
            .parse()
            .ok()
    };
    let mut cpus: Vec<_> = entries.flatten().filter_map(number).collect();
    cpus.sort_unstable();
    assert!(cpus.len() > 1, "node {node} needs several CPUs");
    cpus
}

/// The second round stays on the node, although the other's vectors may be idle.
fn spread_over_the_jobs_node(env: &Env) {
    let (probe, mut jobs) = (Probe::insert(), Vec::new());
    for node in [1, 1, 0, 1, 0] {
        let cpus = cpus_of(node);
        let (ranks, mut vectors): (Vec<_>, Vec<_>) =
            cpus.iter().map(|_| probe.start_job(env, cpus[0])).unzip();
        vectors.sort_unstable();
        assert_eq!(vectors, cpus);
        jobs.push(ranks);
    }
}

fn lanes_of_a_connection_differ(env: &Env) {
    let (_rank, [first, second]) = Probe::insert().start_lanes(env, cpus_of(0)[0]);
    assert_ne!(first, second);
}

fn a_freed_vector_is_taken_first(env: &Env) {
    let (probe, cpus) = (Probe::insert(), cpus_of(0));
    let mut jobs: Vec<_> = cpus.iter().map(|&cpu| probe.start_job(env, cpu)).collect();
    for place in (0..jobs.len()).rev() {
        let (rank, freed) = jobs.remove(place);
        drop(rank);
        wait_until("the job to go", || rv_resources("pd") == jobs.len());
        let job = probe.start_job(env, cpus[0]);
        assert_eq!(job.1, freed);
        jobs.push(job);
    }
}
