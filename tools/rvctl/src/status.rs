// SPDX-License-Identifier: GPL-2.0

//! `rvctl status`, as text, and its `--check`.

use crate::{
    model::{GpuCache, Health, Job, Lane, Node, OpenFile, Peer, Rank, Refusal, UserTotal},
    table::{Column, lay_out},
    text::{age, bytes, or_dash, percent, plural, seconds},
};
use anyhow::{Result, ensure};
use std::{
    collections::HashSet,
    fmt::{self, Display, Formatter},
};

const RANK_COLUMNS: &[Column] = &[
    Column::number("RANK"),
    Column::number("PID"),
    Column::number("SENT"),
    Column::number("RECV"),
    Column::number("CACHE"),
    Column::number("LIMIT"),
    Column::number("HITS"),
    Column::number("HELD"),
    Column::number("LOST"),
    Column::text("COMMAND"),
];

const REFUSAL_COLUMNS: &[Column] = &[
    Column::number("RANK"),
    Column::number("PID"),
    Column::number("REFUSED"),
    Column::text("LAST REFUSAL"),
];

const WRITE_TIME_COLUMNS: &[Column] = &[
    Column::text("PEER"),
    Column::number("WRITE TIME"),
    Column::number("SLOWEST"),
    Column::number("SAMPLES"),
];

const LANE_COLUMNS: &[Column] = &[
    Column::text("PEER"),
    Column::number("LANE"),
    Column::text("STATE"),
    Column::text("FEATURES"),
    Column::number("SENT"),
    Column::number("RECV"),
    Column::number("RECOV"),
    Column::text("LAST ERROR"),
];

const GPU_COLUMNS: &[Column] = &[
    Column::number("PID"),
    Column::number("SENT"),
    Column::number("CACHE"),
    Column::number("LIMIT"),
    Column::number("HITS"),
    Column::number("REFUSED"),
    Column::text("COMMAND"),
];

const PINNED_COLUMNS: &[Column] = &[
    Column::text("USER"),
    Column::number("JOB"),
    Column::number("SLURM"),
    Column::text("DEVICE"),
    Column::number("RANKS"),
    Column::number("PINNED"),
];

const FILE_COLUMNS: &[Column] = &[
    Column::number("PID"),
    Column::text("USER"),
    Column::text("STATE"),
    Column::text("COMMAND"),
    Column::text("LAST REFUSAL"),
];

/// Fails if a lane has, for good.
pub fn check(node: &Node) -> Result<()> {
    let peers = node.peers();
    let lost = peers.filter(|(_, _, peer)| peer.lanes_that_are(Health::Failed) > 0);
    let lost = lost.map(|(_, job, peer)| format!("job {} to {}", job.id, peer.address));
    let lost: Vec<_> = lost.collect();
    ensure!(
        lost.is_empty(),
        "lanes have failed for good: {}",
        lost.join(", ")
    );
    Ok(())
}

impl Display for Node {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let whose = if self.all_users { "all" } else { "your" };
        let version = self.version.as_ref();
        let name = version.map_or("rv".into(), |version| format!("rv {version}"));
        writeln!(f, "{name}, ABI {}, showing {whose} jobs", self.abi)?;
        let (recoveries, failures) = (self.recoveries, self.failures);
        writeln!(
            f,
            "lanes since loading: {recoveries} recovered, {failures} failed"
        )?;
        for counts in self.faults.iter().filter(|counts| counts.peer.is_none()) {
            let (cause, recoveries, failures) = (counts.cause, counts.recoveries, counts.failures);
            if (recoveries, failures) != (0, 0) {
                writeln!(
                    f,
                    "  cause {cause}: {recoveries} recovered, {failures} failed"
                )?;
            }
        }
        if let Some(killed) = self.killed_ranks {
            writeln!(f, "ranks since loading: {killed} killed")?;
        }
        if self.devices.is_empty() {
            writeln!(f, "\nno RDMA device")?;
        }
        for device in &self.devices {
            let (name, jobs) = (&device.name, plural(device.jobs.len(), "job"));
            writeln!(f, "\ndevice {name}: {jobs}")?;
            for job in &device.jobs {
                write_job(f, job)?;
            }
            if !device.user_mode_ranks.is_empty() {
                writeln!(f, "\n  ranks that use only the cache")?;
                write_ranks(f, &device.user_mode_ranks)?;
            }
        }
        if !self.gpu_caches.is_empty() {
            writeln!(f, "\nGPU memory")?;
        }
        write_table(f, GPU_COLUMNS, self.gpu_caches.iter().map(gpu_row))?;
        write_pinned(f, self)?;
        write_open_files(f, self)
    }
}

fn write_pinned(f: &mut Formatter<'_>, node: &Node) -> fmt::Result {
    match node.user_limit_bytes.map(bytes) {
        Some(limit) => writeln!(f, "\npinned host memory, up to {limit} for each user")?,
        None if node.users.is_empty() => {}
        None => writeln!(f, "\npinned host memory")?,
    }
    write_table(f, PINNED_COLUMNS, node.users.iter().flat_map(pinned_rows))
}

/// The ranks have been listed already.
fn write_open_files(f: &mut Formatter<'_>, node: &Node) -> fmt::Result {
    if node.open_files.is_empty() {
        return Ok(());
    }
    let ids: HashSet<_> = node.ranks().map(|(_, _, rank)| Some(rank.id)).collect();
    let files = node.open_files.iter();
    let (ranks, others): (Vec<_>, Vec<_>) = files.partition(|file| ids.contains(&file.id));
    let (ranks, files) = (
        plural(ranks.len(), "rank"),
        plural(others.len(), "other file"),
    );
    writeln!(f, "\nthe module is held by {ranks} and {files}")?;
    write_table(f, FILE_COLUMNS, others.into_iter().map(file_row))
}

fn write_job(f: &mut Formatter<'_>, job: &Job) -> fmt::Result {
    let slurm_job = job.slurm_job.map(|id| format!(" (Slurm {id})"));
    writeln!(
        f,
        "\n  job {}{} of {} on port {}, {}: {}, {}",
        job.id,
        slurm_job.unwrap_or_default(),
        job.user,
        job.port,
        job.address,
        plural(job.ranks.len(), "rank"),
        plural(job.peers.len(), "peer"),
    )?;
    write_ranks(f, &job.ranks)?;
    let peers = job.peers.iter();
    let lanes = peers.flat_map(|peer| peer.lanes.iter().map(|lane| lane_row(peer, lane)));
    write_table(f, LANE_COLUMNS, lanes)?;
    let times = job.peers.iter().filter_map(write_time_row);
    write_table(f, WRITE_TIME_COLUMNS, times)
}

fn write_ranks(f: &mut Formatter<'_>, ranks: &[Rank]) -> fmt::Result {
    write_table(f, RANK_COLUMNS, ranks.iter().map(rank_row))?;
    write_table(f, REFUSAL_COLUMNS, ranks.iter().filter_map(refusal_row))
}

fn refusal_row(rank: &Rank) -> Option<Vec<String>> {
    let refusal = rank.last_refusal.as_ref()?;
    Some(vec![
        or_dash(rank.index),
        or_dash(rank.pid),
        refusal.count.to_string(),
        with_age(refusal),
    ])
}

fn with_age(refusal: &Refusal) -> String {
    format!("{} ago: {refusal}", age(refusal.age_seconds))
}

fn write_time_row(peer: &Peer) -> Option<Vec<String>> {
    let time = peer.write_time;
    Some(vec![
        peer.address.clone(),
        seconds(time.mean_seconds_since(Default::default())?),
        seconds(time.max_seconds),
        time.timed_writes.to_string(),
    ])
}

/// A row for each job, and one for the whole.
fn pinned_rows(user: &UserTotal) -> impl Iterator<Item = Vec<String>> {
    let jobs = user.jobs.iter().map(|job| {
        vec![
            user.user.clone(),
            or_dash(job.id),
            or_dash(job.slurm_job),
            job.device.clone(),
            job.rank_count.to_string(),
            bytes(job.pinned_bytes),
        ]
    });
    let total = [&user.user, "all", "", "", "", &bytes(user.pinned_bytes)];
    jobs.chain([total.map(String::from).into()])
}

fn file_row(file: &OpenFile) -> Vec<String> {
    vec![
        or_dash(file.pid),
        file.user.clone(),
        file.state.into(),
        file.command.clone(),
        or_dash(file.last_refusal.as_ref().map(with_age)),
    ]
}

fn rank_row(rank: &Rank) -> Vec<String> {
    let cache = &rank.cache;
    vec![
        or_dash(rank.index),
        or_dash(rank.pid),
        bytes(rank.traffic.sent_bytes),
        bytes(rank.traffic.received_bytes),
        bytes(cache.bytes),
        bytes(cache.limit_bytes),
        percent(cache.hits, cache.hits + cache.misses),
        rank.held_events.to_string(),
        rank.lost_events.to_string(),
        rank.command.clone(),
    ]
}

fn gpu_row(gpu: &GpuCache) -> Vec<String> {
    let cache = &gpu.cache;
    vec![
        or_dash(gpu.pid),
        bytes(gpu.sent_bytes),
        bytes(cache.bytes),
        bytes(cache.limit_bytes),
        percent(cache.hits, cache.hits + cache.misses),
        cache.refusals.to_string(),
        gpu.command.clone(),
    ]
}

fn lane_row(peer: &Peer, lane: &Lane) -> Vec<String> {
    let error = lane.last_error.as_ref();
    vec![
        peer.address.clone(),
        lane.index.to_string(),
        lane.state.into(),
        or_dash(Some(lane.features.join(",")).filter(|list| !list.is_empty())),
        bytes(lane.traffic.sent_bytes),
        bytes(lane.traffic.received_bytes),
        lane.recoveries.to_string(),
        or_dash(error.map(|error| format!("{} ago: {}", age(error.age_seconds), error.message))),
    ]
}

/// Writes nothing if there are no rows.
fn write_table(
    f: &mut Formatter<'_>,
    columns: &[Column],
    rows: impl Iterator<Item = Vec<String>>,
) -> fmt::Result {
    let rows: Vec<_> = rows.collect();
    if rows.is_empty() {
        return Ok(());
    }
    let rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();
    let lines = lay_out(columns, &rows, usize::MAX);
    lines.iter().try_for_each(|line| writeln!(f, "    {line}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::examples;

    #[test]
    fn refusals_times_totals_and_holders_are_shown() {
        let text = examples::node().to_string();
        let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
        for line in [
            "cause unreachable: 0 recovered, 4 failed",
            "job 1 (Slurm 4711) of 70001 on port 0, ::: 1 rank, 1 peer",
            "0 - 2 3s ago: register: EINVAL: too large: 9, with a limit of 8",
            "192.0.2.2 4.0 ms 9.0 ms 4",
            "70001 - - rxe0 2 24.0K",
            "70001 1 4711 rxe0 1 4.0K",
            "70001 all 28.0K",
            "the module is held by 4 ranks and 1 other file",
            "- 70001 watching holder -",
        ] {
            let is_there = text.lines().any(|found| words(found) == line);
            assert!(is_there, "no '{line}' in\n{text}");
        }
    }

    #[test]
    fn the_check_names_only_jobs_with_a_failed_lane() {
        let mut node = examples::node();
        let complaint = check(&node).unwrap_err().to_string();
        assert_eq!(complaint, "lanes have failed for good: job 1 to 192.0.2.2");
        node.devices[0].jobs.remove(0);
        assert!(check(&node).is_ok());
    }
}
