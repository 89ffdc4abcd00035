// SPDX-License-Identifier: GPL-2.0

//! A job as `history` and `watch` show it.

use super::{Fault, Refusal, Traffic, address, name, user_name};
use crate::{
    clock::{Clock, UnixTime},
    slurm,
};
use nix::sys::signal::Signal;
use rv::history;
use serde::Serialize;

#[derive(Serialize)]
pub struct Summary {
    pub id: u64,
    pub uid: u32,
    pub user: String,
    pub command: String,
    pub cgroup: String,
    pub slurm_job: Option<u32>,
    pub device: String,
    pub port: u32,
    pub address: String,
    pub start_time: UnixTime,
    pub end_time: Option<UnixTime>,
    pub outcome: &'static str,
    pub rank_count: u32,
    pub connections: u64,
    pub traffic: Traffic,
    pub max_pinned_bytes: u64,
    pub recoveries: u64,
    pub failures: u64,
    pub killed_ranks: u32,
    pub device_removed: bool,
    pub first_kill: Option<Kill>,
    pub first_failure: Option<Fault>,
    pub last_fault: Option<Fault>,
    pub last_refusal: Option<Refusal>,
}

#[derive(Serialize)]
pub struct Kill {
    pub time: UnixTime,
    pub signal: u32,
}

impl Summary {
    pub fn new(job: &history::Summary, clock: Clock) -> Self {
        let (cgroup, traffic) = (name(&job.cgroup), job.traffic);
        let fault = |fault| Fault::new(fault, clock);
        Self {
            id: job.id,
            uid: job.uid,
            user: user_name(job.uid),
            command: name(&job.command),
            slurm_job: slurm::job_of_cgroup(&cgroup),
            cgroup,
            device: name(&job.device),
            port: job.port,
            address: address(job.gid),
            start_time: clock.unix(job.start),
            end_time: job.end.map(|end| clock.unix(end)),
            outcome: outcome(job),
            rank_count: job.ranks,
            connections: job.connections,
            traffic: Traffic {
                sent_writes: traffic.sent_writes,
                sent_bytes: traffic.sent_bytes,
                failed_writes: traffic.failed_writes,
                received_writes: traffic.received_writes,
                received_bytes: traffic.received_bytes,
            },
            max_pinned_bytes: job.max_pinned_bytes,
            recoveries: job.recoveries,
            failures: job.failures,
            killed_ranks: job.killed_ranks,
            device_removed: job.device_removed,
            first_kill: job.first_kill.map(|kill| Kill {
                time: clock.unix(kill.time),
                signal: kill.signal,
            }),
            first_failure: job.first_failure.as_ref().map(fault),
            last_fault: job.last_fault.as_ref().map(fault),
            last_refusal: job.last_refusal.map(|call| Refusal::new(call, clock)),
        }
    }
}

/// Whatever went wrong first: a failed job is then killed, and a killed one may then fail.
fn outcome(job: &history::Summary) -> &'static str {
    let failed = job.first_failure.as_ref().map(|it| (it.time, "failed"));
    let killed = job.first_kill.map(|it| (it.time, "killed"));
    match failed.into_iter().chain(killed).min() {
        Some((_, outcome)) => outcome,
        None if job.device_removed => "failed",
        None => "ok",
    }
}

impl Kill {
    pub fn signal_name(&self) -> String {
        match Signal::try_from(self.signal as i32) {
            Ok(signal) => signal.to_string(),
            Err(_) => format!("signal {}", self.signal),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::examples::{fault, troubled_job};
    use rv::sys::*;

    #[test]
    fn the_outcome_is_what_went_wrong_first() {
        let of = |record| outcome(&history::Summary::from(&record));
        let (mut troubled, mut quiet) = (troubled_job(), rv_status_summary::default());
        assert_eq!([of(troubled), of(quiet)], ["failed", "ok"]);
        troubled.first_failure = fault(61);
        quiet.flags = RV_SUMMARY_DEVICE_REMOVED;
        assert_eq!([of(troubled), of(quiet)], ["killed", "failed"]);
    }
}
