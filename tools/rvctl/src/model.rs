// SPDX-License-Identifier: GPL-2.0

//! The node as every command shows it. These types are the JSON, which
//! `docs/rvctl-json.md` describes. Every string in them is [`printable`].

#[cfg(test)]
pub mod examples;
mod holders;
mod summary;
mod trouble;

pub use holders::{OpenFile, UserTotal};
pub use summary::Summary;
pub use trouble::{Fault, FaultCounts, Refusal};

use crate::{
    clock::{Clock, UnixTime},
    slurm,
    text::printable,
};
use nix::unistd::User;
use rv::{
    counters::CacheCounters,
    snapshot::{self, LaneState, PeerAddress},
};
use serde::{Serialize, Serializer};
use std::{cell::RefCell, collections::HashMap, ffi::OsStr, net::Ipv6Addr, time::Duration};

#[derive(Serialize)]
pub struct Node {
    pub version: Option<String>,
    pub abi: String,
    pub all_users: bool,
    pub monotonic_seconds: f64,
    pub recoveries: u64,
    pub failures: u64,
    pub killed_ranks: Option<u64>,
    pub faults: Vec<FaultCounts>,
    pub devices: Vec<Device>,
    pub gpu_caches: Vec<GpuCache>,
    pub user_limit_bytes: Option<u64>,
    pub users: Vec<UserTotal>,
    pub open_files: Vec<OpenFile>,
}

#[derive(Serialize)]
pub struct Device {
    pub name: String,
    pub jobs: Vec<Job>,
    pub user_mode_ranks: Vec<Rank>,
}

#[derive(Serialize)]
pub struct Job {
    pub id: u64,
    pub uid: u32,
    pub user: String,
    pub cgroup: Option<String>,
    pub slurm_job: Option<u32>,
    pub start_time: Option<UnixTime>,
    pub pinned_bytes: u64,
    pub port: u32,
    pub address: String,
    pub lanes_per_peer: u32,
    pub queue_depth: u32,
    pub reconnect_timeout_seconds: u64,
    pub heartbeat_milliseconds: u128,
    pub ranks: Vec<Rank>,
    pub peers: Vec<Peer>,
}

#[derive(Serialize)]
pub struct Rank {
    pub id: u64,
    pub index: Option<u32>,
    pub pid: Option<u32>,
    pub uid: u32,
    pub command: String,
    pub slurm_job: Option<u32>,
    pub held_events: u32,
    pub lost_events: u64,
    pub traffic: Traffic,
    pub cache: Cache,
    pub last_refusal: Option<Refusal>,
}

#[derive(Serialize)]
pub struct GpuCache {
    pub id: u64,
    pub pid: Option<u32>,
    pub uid: u32,
    pub command: String,
    pub mappings: u32,
    pub sent_writes: u64,
    pub sent_bytes: u64,
    pub cache: Cache,
}

#[derive(Serialize)]
pub struct Cache {
    pub bytes: u64,
    pub in_use_bytes: u64,
    pub limit_bytes: u64,
    pub entries: u32,
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
    pub invalidations: u64,
    pub refusals: u64,
}

#[derive(Serialize)]
pub struct Peer {
    pub id: u64,
    pub address: String,
    pub write_time: WriteTime,
    pub lanes: Vec<Lane>,
}

/// From post to completion, for a sample of the writes.
#[derive(Clone, Copy, Default, Serialize)]
pub struct WriteTime {
    pub timed_writes: u64,
    pub total_seconds: f64,
    pub max_seconds: f64,
}

#[derive(Serialize)]
pub struct Lane {
    pub index: usize,
    pub role: &'static str,
    pub state: &'static str,
    pub health: Health,
    pub features: Vec<&'static str>,
    pub recoveries: u32,
    pub writes_in_flight: u32,
    pub traffic: Traffic,
    pub last_error: Option<LaneError>,
}

#[derive(Serialize)]
pub struct LaneError {
    pub message: String,
    pub age_seconds: f64,
}

/// What a lane's state means for its job, from the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Closed,
    Up,
    Starting,
    Recovering,
    Failed,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Traffic {
    pub sent_writes: u64,
    pub sent_bytes: u64,
    pub failed_writes: u64,
    pub received_writes: u64,
    pub received_bytes: u64,
}

impl Node {
    pub fn new(node: &snapshot::Node, abi: &str) -> Self {
        let clock = Clock::new(node.time);
        let user_mode_rank = |rank: &snapshot::Rank| {
            Rank::new(rank, rank.pid.and_then(slurm::job_of_process), clock)
        };
        let device = |device: &snapshot::Device| Device {
            name: name(&device.name),
            jobs: device.jobs.iter().map(|job| Job::new(job, clock)).collect(),
            user_mode_ranks: device.user_mode_ranks.iter().map(user_mode_rank).collect(),
        };
        let mut devices: Vec<_> = node.devices.iter().map(device).collect();
        devices.sort_by(|a, b| a.name.cmp(&b.name));
        for device in &mut devices {
            device.jobs.sort_by_key(|job| job.id);
        }
        let mut gpu_caches: Vec<_> = node.gpu_caches.iter().map(GpuCache::new).collect();
        gpu_caches.sort_by_key(|cache| cache.id);
        let others = node.files.iter().filter(|file| !file.is_caller);
        let faults = node.faults.iter().map(|it| FaultCounts::new(it, clock));
        let mut node = Self {
            version: None,
            abi: abi.into(),
            all_users: node.all_users,
            monotonic_seconds: clock.now.as_secs_f64(),
            recoveries: node.recoveries,
            failures: node.failures,
            killed_ranks: Some(node.killed_ranks),
            faults: faults.collect(),
            devices,
            gpu_caches,
            user_limit_bytes: node.user_limit_bytes,
            users: Vec::new(),
            open_files: others.map(|file| OpenFile::new(file, clock)).collect(),
        };
        node.users = holders::totals(&node);
        node
    }

    pub fn jobs(&self) -> impl Iterator<Item = (&Device, &Job)> {
        let devices = self.devices.iter();
        devices.flat_map(|device| device.jobs.iter().map(move |job| (device, job)))
    }

    pub fn peers(&self) -> impl Iterator<Item = (&Device, &Job, &Peer)> {
        let jobs = self.jobs();
        jobs.flat_map(|(device, job)| job.peers.iter().map(move |peer| (device, job, peer)))
    }

    pub fn gpu_cache_of(&self, rank: &Rank) -> Option<&GpuCache> {
        let found = self
            .gpu_caches
            .binary_search_by_key(&rank.id, |cache| cache.id);
        self.gpu_caches.get(found.ok()?)
    }

    /// Those of jobs, and then those in USER mode.
    pub fn ranks(&self) -> impl Iterator<Item = (&Device, Option<&Job>, &Rank)> {
        let in_jobs = self
            .jobs()
            .flat_map(|(device, job)| job.ranks.iter().map(move |rank| (device, Some(job), rank)));
        in_jobs.chain(self.devices.iter().flat_map(|device| {
            let ranks = device.user_mode_ranks.iter();
            ranks.map(move |rank| (device, None, rank))
        }))
    }
}

impl Job {
    fn new(job: &snapshot::Job, clock: Clock) -> Self {
        let summary = job.summary.as_ref();
        let cgroup = summary.map(|summary| name(&summary.cgroup));
        let slurm_job = cgroup.as_deref().and_then(slurm::job_of_cgroup);
        let ranks = job.ranks.iter().map(|it| Rank::new(it, slurm_job, clock));
        let mut ranks: Vec<_> = ranks.collect();
        ranks.sort_by_key(|rank| rank.index);
        let mut peers: Vec<_> = job.connections.iter().collect();
        peers.sort_by_key(|connection| connection.peer);
        Self {
            id: job.id,
            uid: job.uid,
            user: user_name(job.uid),
            cgroup,
            slurm_job,
            start_time: summary.map(|summary| clock.unix(summary.start)),
            pinned_bytes: ranks.iter().map(|rank| rank.cache.bytes).sum(),
            port: job.port,
            address: address(job.gid),
            lanes_per_peer: job.lanes,
            queue_depth: job.queue_depth,
            reconnect_timeout_seconds: job.reconnect_timeout.as_secs(),
            heartbeat_milliseconds: job.heartbeat.as_millis(),
            ranks,
            peers: peers.into_iter().map(|it| Peer::new(it, clock)).collect(),
        }
    }
}

impl Rank {
    fn new(rank: &snapshot::Rank, slurm_job: Option<u32>, clock: Clock) -> Self {
        let snapshot::Rank { cache, events, .. } = rank;
        Self {
            id: rank.id,
            index: rank.index,
            pid: rank.pid,
            uid: rank.uid,
            command: name(&rank.command),
            slurm_job,
            held_events: rank.held_events,
            lost_events: rank.lost_events,
            traffic: Traffic {
                sent_writes: events.sent.writes,
                sent_bytes: events.sent.bytes,
                failed_writes: events.sent.failures,
                received_writes: events.received.writes,
                received_bytes: events.received.bytes,
            },
            cache: Cache::new(cache),
            last_refusal: rank.last_refusal.map(|call| Refusal::new(call, clock)),
        }
    }
}

impl GpuCache {
    fn new(gpu: &snapshot::GpuCache) -> Self {
        let counters = &gpu.counters;
        Self {
            id: gpu.id,
            pid: gpu.pid,
            uid: gpu.uid,
            command: name(&gpu.command),
            mappings: counters.mappings.now,
            sent_writes: counters.writes,
            sent_bytes: counters.bytes_posted,
            cache: Cache::new(&counters.cache),
        }
    }
}

impl Cache {
    fn new(cache: &CacheCounters) -> Self {
        Self {
            bytes: cache.bytes.now,
            in_use_bytes: cache.bytes_in_use.now,
            limit_bytes: cache.limit_bytes,
            entries: cache.entries.now,
            hits: cache.hits,
            misses: cache.misses,
            evictions: cache.evictions,
            invalidations: cache.invalidations,
            refusals: cache.refusals + cache.failures,
        }
    }
}

impl Peer {
    fn new(connection: &snapshot::Connection, clock: Clock) -> Self {
        let lanes = connection.lanes.iter().enumerate();
        Self {
            id: connection.id.into(),
            address: peer_address(connection.peer),
            write_time: WriteTime::new(&connection.lanes),
            lanes: lanes.map(|(i, lane)| Lane::new(i, lane, clock)).collect(),
        }
    }

    pub fn traffic(&self) -> Traffic {
        self.lanes.iter().map(|lane| lane.traffic).sum()
    }

    pub fn recoveries(&self) -> u64 {
        let lanes = self.lanes.iter();
        lanes.map(|lane| u64::from(lane.recoveries)).sum()
    }

    pub fn lanes_that_are(&self, health: Health) -> usize {
        let lanes = self.lanes.iter();
        lanes.filter(|lane| lane.health == health).count()
    }
}

impl WriteTime {
    fn new(lanes: &[snapshot::Lane]) -> Self {
        let times = || lanes.iter().map(|lane| lane.write_times);
        let total: Duration = times().map(|times| times.total).sum();
        let max = times().map(|times| times.max).max();
        Self {
            timed_writes: times().map(|times| times.writes).sum(),
            total_seconds: total.as_secs_f64(),
            max_seconds: max.unwrap_or_default().as_secs_f64(),
        }
    }

    /// Of the writes that were timed after `earlier`, if there were any.
    pub fn mean_seconds_since(self, earlier: Self) -> Option<f64> {
        let writes = self.timed_writes.saturating_sub(earlier.timed_writes);
        (writes > 0).then(|| (self.total_seconds - earlier.total_seconds).max(0.0) / writes as f64)
    }
}

impl Lane {
    fn new(index: usize, lane: &snapshot::Lane, clock: Clock) -> Self {
        let counters = &lane.counters;
        let between = if counters.was_connected {
            Health::Recovering
        } else {
            Health::Starting
        };
        let (state, health) = match lane.state {
            LaneState::Init => ("init", between),
            LaneState::Waiting => ("waiting", between),
            LaneState::Resolving => ("resolving", between),
            LaneState::Connecting => ("connecting", between),
            LaneState::Connected => ("connected", Health::Up),
            LaneState::Disconnecting => ("disconnecting", between),
            LaneState::Delay => ("delay", between),
            LaneState::Error => ("error", Health::Failed),
            LaneState::Closed => ("closed", Health::Closed),
            _ => ("unknown", between),
        };
        Self {
            index,
            role: if counters.is_server {
                "server"
            } else {
                "client"
            },
            state,
            health,
            features: lane.uses_credits.then_some("credits").into_iter().collect(),
            recoveries: counters.recoveries,
            writes_in_flight: counters.writes_in_flight,
            traffic: Traffic {
                sent_writes: counters.writes.posted,
                sent_bytes: counters.bytes_posted,
                failed_writes: counters.writes.failed,
                received_writes: counters.received.writes,
                received_bytes: counters.received.bytes,
            },
            last_error: lane.last_error.as_ref().map(|error| LaneError {
                message: name(&error.message),
                age_seconds: clock.age_seconds(error.time),
            }),
        }
    }
}

impl Health {
    pub const ALL: [Self; 5] = [
        Self::Up,
        Self::Starting,
        Self::Recovering,
        Self::Failed,
        Self::Closed,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Up => "up",
            Self::Starting => "starting",
            Self::Recovering => "recovering",
            Self::Failed => "failed",
        }
    }
}

impl Serialize for Health {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl Traffic {
    /// Applies `operation` to each counter and its like in `other`.
    pub fn combine(self, other: Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            sent_writes: operation(self.sent_writes, other.sent_writes),
            sent_bytes: operation(self.sent_bytes, other.sent_bytes),
            failed_writes: operation(self.failed_writes, other.failed_writes),
            received_writes: operation(self.received_writes, other.received_writes),
            received_bytes: operation(self.received_bytes, other.received_bytes),
        }
    }
}

impl std::iter::Sum for Traffic {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let add = |sum: Self, part| sum.combine(part, u64::saturating_add);
        parts.fold(Self::default(), add)
    }
}

fn name(name: &OsStr) -> String {
    printable(name.as_encoded_bytes())
}

/// On RoCE, the IP address.
pub fn address(gid: impl Into<Ipv6Addr>) -> String {
    gid.into().to_canonical().to_string()
}

pub fn peer_address(peer: PeerAddress) -> String {
    match peer {
        PeerAddress::Lid(lid) => format!("lid {lid:#x}"),
        PeerAddress::Gid(gid) => address(gid),
    }
}

/// The number, if it has no name. On a cluster a lookup may go to a server, so each is made once.
fn user_name(uid: u32) -> String {
    thread_local!(static KNOWN: RefCell<HashMap<u32, String>> = RefCell::default());
    let look_up = || match User::from_uid(uid.into()) {
        Ok(Some(user)) => printable(user.name.as_bytes()),
        _ => uid.to_string(),
    };
    KNOWN.with_borrow_mut(|known| known.entry(uid).or_insert_with(look_up).clone())
}
