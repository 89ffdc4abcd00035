// SPDX-License-Identifier: GPL-2.0

//! Programs under `mpirun`.

use crate::{
    network::connected_qps,
    psm3::{self, Counters, log_tail},
    shell::{HOSTS, new_directory, read, start_on},
};
use std::{thread, time::Duration};

const TIME_LIMIT_SECONDS: u32 = 1800;
/// Neighbouring ranks are in different guests, so that their messages cross the wire.
const MPIRUN: &str = "mpirun --allow-run-as-root --prtemca plm_ssh_agent on \
    --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include psm3 --mca btl self \
    --mca mpi_yield_when_idle 1 --bind-to none --map-by node";

pub struct Job {
    hosts: &'static [&'static str],
    /// The value of `PSM3_RDMA`.
    mode: u8,
    pub directory: String,
    /// The longest list of connected QPs that n1 had while it ran.
    pub qps: Vec<String>,
}

impl Job {
    pub fn new() -> Self {
        Self::on(&HOSTS, 1)
    }

    pub fn on(hosts: &'static [&'static str], mode: u8) -> Self {
        Self {
            hosts,
            mode,
            directory: new_directory(hosts),
            qps: Vec::new(),
        }
    }

    /// Those of n1 and n2, of the runs that have ended.
    pub fn counters(&self) -> Counters {
        Counters::collect(HOSTS.map(|host| (host, self.directory.clone())))
    }

    /// Runs `copies` of `mpirun` at once, each with so many `ranks` in each guest. Gives their output.
    pub fn run(&mut self, copies: usize, ranks: u32, settings: &str, program: &str) -> Vec<String> {
        let settings = format!("{} PSM3_RDMA={} {settings}", psm3::settings(), self.mode);
        let hosts =
            Vec::from_iter(self.hosts.iter().map(|host| format!("{host}:{ranks}"))).join(",");
        let exports = Vec::from_iter(settings.split_whitespace()).join(" -x ");
        let command = format!(
            "cd {} && exec timeout {TIME_LIMIT_SECONDS} {MPIRUN} \
             -H {hosts} -x {exports} {program}",
            self.directory
        );
        let paths = Vec::from_iter((0..copies).map(|n| format!("{}/{n}.log", self.directory)));
        let mut runs = Vec::from_iter(paths.iter().map(|path| start_on("n1", &command, path)));
        while runs.iter_mut().any(|run| run.try_wait().unwrap().is_none()) {
            let qps = connected_qps();
            if qps.len() > self.qps.len() {
                self.qps = qps;
            }
            thread::sleep(Duration::from_secs(1));
        }
        let logs = runs.iter_mut().zip(&paths).map(|(run, path)| {
            let (status, log) = (run.wait().unwrap(), read(path));
            assert!(
                status.success(),
                "mpirun ended with {status}:\n{}",
                log_tail(&log)
            );
            log
        });
        logs.collect()
    }
}
