// SPDX-License-Identifier: GPL-2.0

//! `rvctl history`.

use crate::{
    clock::Clock,
    filter::Filter,
    model::Summary,
    module::Module,
    table::{Column, lay_out},
    text::{age, bytes, or_dash, plural},
};
use anyhow::Result;
use serde::Serialize;
use std::fmt::{self, Display, Formatter};

const COLUMNS: &[Column] = &[
    Column::number("JOB"),
    Column::number("SLURM"),
    Column::text("USER"),
    Column::text("ENDED"),
    Column::number("RAN"),
    Column::text("OUTCOME"),
    Column::number("RANKS"),
    Column::number("SENT"),
    Column::number("RECV"),
    Column::number("PINNED"),
    Column::number("RECOV"),
    Column::text("COMMAND"),
    Column::text("CGROUP"),
];

#[derive(Serialize)]
pub struct History {
    all_users: bool,
    jobs: Vec<Summary>,
}

pub fn read(filter: &Filter) -> Result<History> {
    let history = Module::open()?.with_history()?.history()?;
    let clock = Clock::new(history.time);
    let jobs = history.jobs.iter().map(|job| Summary::new(job, clock));
    Ok(History {
        all_users: history.all_users,
        jobs: jobs.filter(|job| filter.shows(job)).collect(),
    })
}

impl Display for History {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.jobs.is_empty() {
            let whose = if self.all_users { "" } else { " of yours" };
            return writeln!(f, "no ended job{whose} is on record");
        }
        let rows: Vec<_> = self.jobs.iter().map(row).collect();
        let rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();
        let mut lines = lay_out(COLUMNS, &rows, usize::MAX).into_iter();
        writeln!(f, "{}", lines.next().unwrap_or_default())?;
        for (line, job) in lines.zip(&self.jobs) {
            writeln!(f, "{line}")?;
            for trouble in troubles(job) {
                writeln!(f, "     {trouble}")?;
            }
        }
        Ok(())
    }
}

fn row(job: &Summary) -> Vec<String> {
    vec![
        job.id.to_string(),
        or_dash(job.slurm_job),
        job.user.clone(),
        or_dash(job.end_time),
        or_dash(job.end_time.map(|end| age(end.0 - job.start_time.0))),
        job.outcome.into(),
        job.rank_count.to_string(),
        bytes(job.traffic.sent_bytes),
        bytes(job.traffic.received_bytes),
        bytes(job.max_pinned_bytes),
        job.recoveries.to_string(),
        job.command.clone(),
        job.cgroup.clone(),
    ]
}

/// A line for each thing that went wrong, oldest first.
fn troubles(job: &Summary) -> Vec<String> {
    let mut found = Vec::new();
    if let Some(fault) = &job.first_failure {
        let lanes = plural(job.failures as usize, "lane");
        let device = format!("{}/{}", job.device, job.port);
        found.push((fault.time, format!("{lanes} failed on {device}: {fault}")));
    } else if let Some(fault) = &job.last_fault {
        found.push((fault.time, format!("last fault: {fault}")));
    }
    if let Some(kill) = &job.first_kill {
        let ranks = plural(job.killed_ranks as usize, "rank");
        found.push((kill.time, format!("{ranks} killed: {}", kill.signal_name())));
    }
    if let Some(refusal) = &job.last_refusal {
        let calls = plural(refusal.count as usize, "call");
        found.push((refusal.time, format!("{calls} refused: {refusal}")));
    }
    if let Some(end) = job.end_time.filter(|_| job.device_removed) {
        found.push((end, format!("{} was removed", job.device)));
    }
    found.sort_by(|(a, _), (b, _)| a.0.total_cmp(&b.0));
    let lines = found.iter().map(|(time, text)| format!("{time} {text}"));
    lines.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::examples::troubled_job;
    use std::time::Duration;

    #[test]
    fn a_job_has_a_row_and_then_its_troubles_in_order() {
        let mut job = troubled_job();
        job.end_time_ns = 99_500_000_000;
        let job = Summary::new(&(&job).into(), Clock::new(Duration::from_secs(100)));
        let history = History {
            all_users: true,
            jobs: vec![job],
        };
        let text = history.to_string();
        let ends = [
            "COMMAND    CGROUP",
            r"89s  failed       3  2.0K    0B    4.0K      0  a\x1b\x0a  /slurm/uid_70001/job_4711/\x07",
            "4 lanes failed on /0: peer 192.0.2.2, cause unreachable: no answer",
            "2 ranks killed: SIGKILL",
            "2 calls refused: register: EINVAL: too large: 9, with a limit of 8",
        ];
        assert_eq!(text.lines().count(), ends.len(), "{text}");
        for (line, end) in text.lines().zip(ends) {
            assert!(line.ends_with(end), "no '{end}' in\n{text}");
        }
        assert!(text.contains("\n  1   4711  70001  "), "{text}");
    }
}
