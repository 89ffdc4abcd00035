// SPDX-License-Identifier: GPL-2.0

//! What `top` shows, worked out from two readings.

use crate::{
    model::{Device, Health, Job, Node, Peer, Rank, Traffic},
    module::Unavailable,
    table::Column,
    text::{age, bytes, count, or_dash, percent, plural, seconds},
};
use std::collections::HashMap;

const JOB_COLUMNS: &[Column] = &[
    Column::number("JOB"),
    Column::text("USER"),
    Column::text("DEVICE").optional(),
    Column::number("RANKS"),
    Column::number("PEERS"),
    Column::number("SEND/s"),
    Column::number("RECV/s"),
    Column::number("CACHE").optional(),
    Column::text("ADDRESS"),
];

const PEER_COLUMNS: &[Column] = &[
    Column::number("JOB"),
    Column::text("PEER"),
    Column::text("LANES"),
    Column::number("SEND/s"),
    Column::number("RECV/s"),
    Column::number("WRITE"),
    Column::number("RECOV"),
    Column::text("FEATURES").optional(),
    Column::number("WRITES/s").optional(),
    Column::text("LAST ERROR").at_least(24),
];

const RANK_COLUMNS: &[Column] = &[
    Column::number("JOB"),
    Column::number("RANK"),
    Column::number("PID"),
    Column::number("SEND/s"),
    Column::number("RECV/s"),
    Column::number("CACHE"),
    Column::number("HITS"),
    Column::number("HELD"),
    Column::number("LOST").optional(),
    Column::number("MISSES/s").optional(),
    Column::number("GPU").optional(),
    Column::text("COMMAND").at_least(15),
];

pub struct Sample {
    pub summary: [String; 2],
    /// Jobs, peers and ranks.
    pub tables: [Table; 3],
}

pub struct Table {
    pub name: &'static str,
    pub columns: &'static [Column],
    pub rows: Vec<Row>,
}

pub struct Row {
    pub cells: Vec<String>,
    pub health: Health,
    /// Bytes per second, in both directions.
    pub load: u64,
}

impl Sample {
    pub fn between(earlier: &Node, node: &Node) -> Self {
        let rates = Rates {
            seconds: node.monotonic_seconds - earlier.monotonic_seconds,
            peers: earlier.peers().map(|(_, j, p)| ((j.id, p.id), p)).collect(),
            ranks: earlier.ranks().map(|(_, _, r)| (r.id, r)).collect(),
        };
        let jobs = node.jobs().map(|(device, job)| rates.job_row(device, job));
        let peers = node.peers().map(|(_, job, peer)| rates.peer_row(job, peer));
        let ranks = node
            .ranks()
            .map(|(_, job, rank)| rates.rank_row(node, job, rank));
        let summary = [rates.node_summary(node), lane_summary(node)];
        Self::new(summary, [jobs.collect(), peers.collect(), ranks.collect()])
    }

    pub fn without_module(why: Unavailable) -> Self {
        Self::new([why.to_string(), String::new()], Default::default())
    }

    fn new(summary: [String; 2], [jobs, peers, ranks]: [Vec<Row>; 3]) -> Self {
        let tables = [
            ("Jobs", JOB_COLUMNS, jobs),
            ("Peers", PEER_COLUMNS, peers),
            ("Ranks", RANK_COLUMNS, ranks),
        ];
        Self {
            summary,
            tables: tables.map(|(name, columns, rows)| Table {
                name,
                columns,
                rows,
            }),
        }
    }
}

/// The earlier reading. Whatever it lacks has started from zero since.
struct Rates<'a> {
    seconds: f64,
    peers: HashMap<(u64, u64), &'a Peer>,
    ranks: HashMap<u64, &'a Rank>,
}

impl Rates<'_> {
    fn of(&self, now: u64, before: u64) -> u64 {
        (now.saturating_sub(before) as f64 / self.seconds).round() as u64
    }

    fn of_traffic(&self, now: Traffic, before: Option<Traffic>) -> Traffic {
        now.combine(before.unwrap_or_default(), |a, b| self.of(a, b))
    }

    fn of_peer(&self, job: &Job, peer: &Peer) -> Traffic {
        let before = self
            .peers
            .get(&(job.id, peer.id))
            .map(|peer| peer.traffic());
        self.of_traffic(peer.traffic(), before)
    }

    fn node_summary(&self, node: &Node) -> String {
        let rate: Traffic = node
            .peers()
            .map(|(_, job, peer)| self.of_peer(job, peer))
            .sum();
        let devices: Vec<_> = node.devices.iter().map(|d| d.name.as_str()).collect();
        format!(
            "rv: send {}/s, receive {}/s in {} jobs; {}: {}",
            bytes(rate.sent_bytes),
            bytes(rate.received_bytes),
            if node.all_users { "all" } else { "your" },
            plural(devices.len(), "device"),
            devices.join(" "),
        )
    }

    fn job_row(&self, device: &Device, job: &Job) -> Row {
        let rate: Traffic = job.peers.iter().map(|peer| self.of_peer(job, peer)).sum();
        let cells = vec![
            job.id.to_string(),
            job.user.clone(),
            format!("{}/{}", device.name, job.port),
            job.ranks.len().to_string(),
            job.peers.len().to_string(),
            bytes(rate.sent_bytes),
            bytes(rate.received_bytes),
            bytes(job.pinned_bytes),
            job.address.clone(),
        ];
        let health = job.peers.iter().map(worst_lane).max();
        Row::new(cells, health.unwrap_or(Health::Up), rate)
    }

    fn peer_row(&self, job: &Job, peer: &Peer) -> Row {
        let rate = self.of_peer(job, peer);
        let errors = peer.lanes.iter().flat_map(|lane| &lane.last_error);
        let error = errors.min_by(|a, b| a.age_seconds.total_cmp(&b.age_seconds));
        let features = peer.lanes.iter().map(|lane| lane.features.join(","));
        let before = self.peers.get(&(job.id, peer.id)).map(|it| it.write_time);
        let write_time = peer
            .write_time
            .mean_seconds_since(before.unwrap_or_default());
        let cells = vec![
            job.id.to_string(),
            peer.address.clone(),
            peer.lanes.iter().map(|lane| mark(lane.health)).collect(),
            bytes(rate.sent_bytes),
            bytes(rate.received_bytes),
            or_dash(write_time.map(seconds)),
            peer.recoveries().to_string(),
            or_dash(features.max().filter(|list| !list.is_empty())),
            count(rate.sent_writes + rate.received_writes),
            or_dash(error.map(|error| format!("{}: {}", age(error.age_seconds), error.message))),
        ];
        Row::new(cells, worst_lane(peer), rate)
    }

    fn rank_row(&self, node: &Node, job: Option<&Job>, rank: &Rank) -> Row {
        let before = self.ranks.get(&rank.id);
        let rate = self.of_traffic(rank.traffic, before.map(|rank| rank.traffic));
        let cache = &rank.cache;
        let cells = vec![
            or_dash(job.map(|job| job.id)),
            or_dash(rank.index),
            or_dash(rank.pid),
            bytes(rate.sent_bytes),
            bytes(rate.received_bytes),
            bytes(cache.bytes),
            percent(cache.hits, cache.hits + cache.misses),
            count(rank.held_events.into()),
            count(rank.lost_events),
            count(self.of(cache.misses, before.map_or(0, |rank| rank.cache.misses))),
            or_dash(node.gpu_cache_of(rank).map(|gpu| bytes(gpu.cache.bytes))),
            rank.command.clone(),
        ];
        let health = match rank.lost_events {
            0 => Health::Up,
            _ => Health::Failed,
        };
        Row::new(cells, health, rate)
    }
}

impl Row {
    fn new(cells: Vec<String>, health: Health, rate: Traffic) -> Self {
        Self {
            cells,
            health,
            load: rate.sent_bytes.saturating_add(rate.received_bytes),
        }
    }
}

/// It doubles as the legend of the marks.
fn lane_summary(node: &Node) -> String {
    let parts = Health::ALL.map(|health| {
        let lanes = node.peers().map(|(_, _, peer)| peer.lanes_that_are(health));
        format!(
            "{} {} {}",
            mark(health),
            lanes.sum::<usize>(),
            health.name()
        )
    });
    format!("lanes: {}", parts.join("   "))
}

fn worst_lane(peer: &Peer) -> Health {
    let lanes = peer.lanes.iter().map(|lane| lane.health);
    lanes.max().unwrap_or(Health::Up)
}

/// ASCII, and distinct without colour.
fn mark(health: Health) -> char {
    match health {
        Health::Up => '#',
        Health::Starting => '.',
        Health::Recovering => '~',
        Health::Failed => 'X',
        Health::Closed => '_',
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::examples;

    #[test]
    fn the_write_time_is_that_since_the_last_reading() {
        let (earlier, mut node) = (examples::node(), examples::node());
        let time = &mut node.devices[0].jobs[1].peers[0].write_time;
        time.timed_writes += 2;
        time.total_seconds += 1.0;
        let [_, peers, _] = Sample::between(&earlier, &node).tables;
        let times = peers.rows.iter().map(|row| row.cells[5].as_str());
        assert_eq!(Vec::from_iter(times), ["-", "500 ms"]);
    }
}
