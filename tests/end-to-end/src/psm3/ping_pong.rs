// SPDX-License-Identifier: GPL-2.0

//! A program of libfabric between the two guests. n1 sends first.

use super::{Counters, IDLE_PRIORITY, log_tail};
use crate::shell::{HOSTS, listens, new_directory, read, start_on, try_on};
use std::{process::Child, sync::mpsc, thread, time::Duration};

/// Far above what a run needs, even on a busy host.
const TIME_LIMIT_SECONDS: u32 = 600;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    /// `fi_pingpong`, on host memory.
    Host,
    /// fabtests' tagged ping-pong. This and those below use GPU memory, and need `scripts/vm --gpu`.
    Gpu,
    /// fabtests' tagged bandwidth test, in which n2 only acknowledges each window of messages.
    GpuBandwidth,
    /// `tests/level-zero/reallocate.c`, which always checks its data.
    GpuReallocating,
}

pub struct PingPong {
    pub program: Program,
    pub size: u64,
    pub rounds: u64,
    /// Where each end runs. Counters call the ends n1 and n2 all the same.
    pub hosts: [&'static str; 2],
    /// What each end adds to PSM3's environment.
    pub settings: [String; 2],
    /// The command that it runs under, if any.
    pub prefix: String,
    /// The TCP port over which the two ends meet.
    pub port: u16,
    pub checks_data: bool,
    pub directory: String,
}

impl PingPong {
    pub fn new(size: u64, rounds: u64, settings: &str) -> Self {
        Self {
            program: Program::Host,
            size,
            rounds,
            hosts: HOSTS,
            settings: [settings.into(), settings.into()],
            prefix: IDLE_PRIORITY.into(),
            port: 7471,
            checks_data: true,
            directory: new_directory(&HOSTS),
        }
    }

    /// The bytes that RDMA must carry each way. PSM3 may copy the first message, if it is quicker
    /// than the connection.
    pub fn rdma_bytes(&self) -> u64 {
        self.size * (self.rounds - 1)
    }

    /// The second end is the server.
    fn command(&self, end: usize) -> String {
        let (port, server) = (self.port, if end == 0 { self.hosts[1] } else { "" });
        let check = |option| if self.checks_data { option } else { "" };
        let common = format!("-p psm3 -S {} -I {}", self.size, self.rounds);
        let fabtests = format!("{common} -D ze -w 0 -E={port}");
        let command = match self.program {
            Program::Host => {
                let role = if end == 0 { "-P" } else { "-B" };
                format!(
                    "fi_pingpong {common} -e rdm -m tagged {} {role} {port}",
                    check("-c")
                )
            }
            // Its buffers are as large as a window of messages, though it sends one at a time.
            Program::Gpu => format!("fi_rdm_tagged_pingpong {fabtests} {} -W 1", check("-v")),
            Program::GpuBandwidth => format!("fi_rdm_tagged_bw {fabtests} {} -W 4", check("-v")),
            Program::GpuReallocating => format!("fi_reallocate {fabtests}"),
        };
        format!("{command} {server}")
    }

    fn start(&self, end: usize) -> Child {
        let Self {
            prefix, directory, ..
        } = self;
        let command = format!(
            "mkdir -m 777 {directory}/{end} && cd {directory}/{end} && \
             echo $$ >pid && exec timeout {TIME_LIMIT_SECONDS} {prefix} \
             env {} PSM3_DEVICES=self,nic {} {}",
            super::settings(),
            self.settings[end],
            self.command(end),
        );
        start_on(self.hosts[end], &command, &self.log_path(end))
    }

    /// Gives the end of the output if either end fails.
    pub fn try_run(&self) -> Result<(), String> {
        let Self {
            port, directory, ..
        } = self;
        let (report, statuses) = mpsc::channel();
        let watch = |mut end: Child| {
            let report = report.clone();
            thread::spawn(move || report.send(end.wait().unwrap()));
        };
        watch(self.start(1));
        while !try_on(self.hosts[1], &listens(*port)).succeeded() {
            if statuses.recv_timeout(Duration::from_millis(500)).is_ok() {
                return Err(format!("no server:\n{}", read(&self.log_path(1))));
            }
        }
        watch(self.start(0));
        drop(report);
        let Some(status) = statuses.iter().find(|status| !status.success()) else {
            return Ok(());
        };
        // The end that is left would poll until its time is up.
        for (end, host) in self.hosts.into_iter().enumerate() {
            try_on(host, &format!("kill $(cat {directory}/{end}/pid)"));
        }
        statuses.iter().for_each(drop);
        let [n1, n2] = self.logs().map(|log| log_tail(&log));
        Err(format!(
            "the program ended with {status}\nn1:\n{n1}\nn2:\n{n2}"
        ))
    }

    #[track_caller]
    pub fn run(&self) -> Counters {
        if let Err(failure) = self.try_run() {
            panic!("{failure}");
        }
        self.counters()
    }

    /// Of the run that has ended.
    #[track_caller]
    pub fn counters(&self) -> Counters {
        Counters::collect([0, 1].map(|end| (self.hosts[end], format!("{}/{end}", self.directory))))
    }

    fn log_path(&self, end: usize) -> String {
        format!("{}/{end}.log", self.directory)
    }

    pub fn logs(&self) -> [String; 2] {
        [0, 1].map(|end| read(&self.log_path(end)))
    }

    /// What one message took in the run that has ended.
    pub fn microseconds_one_way(&self) -> f64 {
        let [log, _] = self.logs();
        column(&log, "usec/xfer").expect(&log)
    }
}

/// The figure under `heading` in the program's table.
fn column(log: &str, heading: &str) -> Option<f64> {
    let mut lines = log.lines().skip_while(|line| !line.contains(heading));
    let (headings, figures) = (lines.next()?, lines.next()?);
    let mut pairs = headings.split_whitespace().zip(figures.split_whitespace());
    pairs.find(|pair| pair.0 == heading)?.1.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::column;

    #[test]
    fn the_time_is_read_from_its_column() {
        let headings =
            "bytes   #sent   #ack     total       time     MB/sec    usec/xfer   Mxfers/sec\n";
        let figures =
            "1m      6       =6       12m         2.93s      4.30  244120.50       0.00\n";
        let log = format!("n1:pid7: PSM3_IDENTIFY\n{headings}{figures}");
        assert_eq!(column(&log, "usec/xfer"), Some(244120.5));
        assert_eq!(column(headings, "usec/xfer"), None);
    }
}
