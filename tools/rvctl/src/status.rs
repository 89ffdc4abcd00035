// SPDX-License-Identifier: GPL-2.0

//! `rvctl status`, as text.

use crate::{
    model::{GpuCache, Job, Lane, Node, Peer, Rank},
    table::{Column, lay_out},
    text::{age, bytes, or_dash, percent, plural},
};
use std::fmt::{self, Display, Formatter};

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
                write_table(f, RANK_COLUMNS, device.user_mode_ranks.iter().map(rank_row))?;
            }
        }
        if !self.gpu_caches.is_empty() {
            writeln!(f, "\nGPU memory")?;
        }
        write_table(f, GPU_COLUMNS, self.gpu_caches.iter().map(gpu_row))
    }
}

fn write_job(f: &mut Formatter<'_>, job: &Job) -> fmt::Result {
    writeln!(
        f,
        "\n  job {} of {} on port {}, {}: {}, {}",
        job.id,
        job.user,
        job.port,
        job.address,
        plural(job.ranks.len(), "rank"),
        plural(job.peers.len(), "peer"),
    )?;
    write_table(f, RANK_COLUMNS, job.ranks.iter().map(rank_row))?;
    let peers = job.peers.iter();
    let lanes = peers.flat_map(|peer| peer.lanes.iter().map(|lane| lane_row(peer, lane)));
    write_table(f, LANE_COLUMNS, lanes)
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
