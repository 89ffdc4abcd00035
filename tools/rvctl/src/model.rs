// SPDX-License-Identifier: GPL-2.0

//! The node as every command shows it. These types are the JSON of `status`, which
//! `docs/rvctl-json.md` describes. Every string in them is [`printable`].

use crate::text::printable;
use nix::unistd::User;
use rv::{status, sys::*};
use serde::{Serialize, Serializer};
use std::{cell::RefCell, collections::HashMap, ffi::c_char, net::Ipv6Addr};

#[derive(Serialize)]
pub struct Node {
    pub abi: String,
    pub all_users: bool,
    pub monotonic_seconds: f64,
    pub recoveries: u64,
    pub failures: u64,
    pub devices: Vec<Device>,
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
    pub port: u32,
    pub address: String,
    pub lanes_per_peer: u32,
    pub queue_depth: u32,
    pub reconnect_timeout_seconds: u32,
    pub heartbeat_milliseconds: u32,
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
    pub held_events: u32,
    pub lost_events: u64,
    pub traffic: Traffic,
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
    pub lanes: Vec<Lane>,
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
    pub fn new(node: &status::Node, abi: &str) -> Self {
        let now = node.record.time_ns;
        let device = |device: &status::Device| Device {
            name: name(&device.record.name),
            jobs: device.jobs.iter().map(|job| Job::new(job, now)).collect(),
            user_mode_ranks: device.caches.iter().map(|r| Rank::new(r, None)).collect(),
        };
        let mut devices: Vec<_> = node.devices.iter().map(device).collect();
        devices.sort_by(|a, b| a.name.cmp(&b.name));
        for device in &mut devices {
            device.jobs.sort_by_key(|job| job.id);
        }
        Self {
            abi: abi.into(),
            all_users: node.record.all_users != 0,
            monotonic_seconds: seconds(now),
            recoveries: node.record.recoveries,
            failures: node.record.failures,
            devices,
        }
    }

    pub fn jobs(&self) -> impl Iterator<Item = (&Device, &Job)> {
        let devices = self.devices.iter();
        devices.flat_map(|device| device.jobs.iter().map(move |job| (device, job)))
    }

    pub fn peers(&self) -> impl Iterator<Item = (&Device, &Job, &Peer)> {
        let jobs = self.jobs();
        jobs.flat_map(|(device, job)| job.peers.iter().map(move |peer| (device, job, peer)))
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
    fn new(job: &status::Job, now: u64) -> Self {
        let record = &job.record;
        let rank = |rank: &rv_status_rank| Rank::new(rank, Some(rank.rv_index));
        let mut ranks: Vec<_> = job.ranks.iter().map(rank).collect();
        ranks.sort_by_key(|rank| rank.index);
        let mut peers: Vec<_> = job.connections.iter().collect();
        peers.sort_by_key(|peer| (peer.record.rem_gid, peer.record.rem_lid));
        Self {
            id: record.id,
            uid: record.uid,
            user: user_name(record.uid),
            port: record.port_num,
            address: address(record.loc_gid),
            lanes_per_peer: record.num_conn,
            queue_depth: record.q_depth,
            reconnect_timeout_seconds: record.reconnect_timeout,
            heartbeat_milliseconds: record.hb_interval,
            ranks,
            peers: peers.into_iter().map(|peer| Peer::new(peer, now)).collect(),
        }
    }
}

impl Rank {
    fn new(rank: &rv_status_rank, index: Option<u32>) -> Self {
        let rv_status_rank { cache, events, .. } = rank;
        Self {
            id: rank.id,
            index,
            pid: Some(rank.pid).filter(|&pid| pid != 0),
            uid: rank.uid,
            command: name(&rank.comm),
            held_events: rank.held,
            lost_events: rank.overflow_cnt,
            traffic: Traffic {
                sent_writes: events.send_write_cqe,
                sent_bytes: events.send_write_bytes,
                failed_writes: events.send_write_cqe_fail,
                received_writes: events.recv_write_cqe,
                received_bytes: events.recv_write_bytes,
            },
            cache: Cache {
                bytes: cache.cache_size,
                in_use_bytes: cache.inuse_bytes,
                limit_bytes: u64::from(cache.limit_cache_size) << 20,
                entries: cache.count,
                hits: cache.hit,
                misses: cache.miss,
                evictions: cache.evict,
                invalidations: cache.remove,
                refusals: cache.full + cache.failed,
            },
        }
    }
}

impl Peer {
    fn new(connection: &status::Connection, now: u64) -> Self {
        let record = &connection.record;
        let lanes = connection.lanes.iter().enumerate();
        Self {
            id: record.id,
            address: match record.rem_gid {
                gid if gid == [0; 16] => format!("lid {:#x}", record.rem_lid),
                gid => address(gid),
            },
            lanes: lanes.map(|(i, lane)| Lane::new(i, lane, now)).collect(),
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

impl Lane {
    fn new(index: usize, lane: &rv_status_lane, now: u64) -> Self {
        let stats = &lane.stats;
        let flag = |bit| u32::from(stats.flags) & bit != 0;
        let (server, was_up) = (
            flag(RV_CONN_STAT_FLAG_SERVER),
            flag(RV_CONN_STAT_FLAG_WAS_CONNECTED),
        );
        let between = if was_up {
            Health::Recovering
        } else {
            Health::Starting
        };
        let (state, health) = match lane.state {
            RV_LANE_INIT => ("init", between),
            RV_LANE_WAITING => ("waiting", between),
            RV_LANE_RESOLVING => ("resolving", between),
            RV_LANE_CONNECTING => ("connecting", between),
            RV_LANE_CONNECTED => ("connected", Health::Up),
            RV_LANE_DISCONNECTING => ("disconnecting", between),
            RV_LANE_DELAY => ("delay", between),
            RV_LANE_ERROR => ("error", Health::Failed),
            RV_LANE_CLOSED => ("closed", Health::Closed),
            _ => ("unknown", between),
        };
        let credits = lane.features & RV_LANE_FEATURE_CREDITS != 0;
        Self {
            index,
            role: if server { "server" } else { "client" },
            state,
            health,
            features: credits.then_some("credits").into_iter().collect(),
            recoveries: stats.conn_recovery,
            writes_in_flight: stats.outstand_send_write,
            traffic: Traffic {
                sent_writes: stats.post_write,
                sent_bytes: stats.post_write_bytes,
                failed_writes: stats.send_write_cqe_fail,
                received_writes: stats.recv_write_cqe,
                received_bytes: stats.recv_write_bytes,
            },
            last_error: (lane.error_time_ns != 0).then(|| LaneError {
                message: name(&lane.error),
                age_seconds: seconds(now.saturating_sub(lane.error_time_ns)),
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

fn name(field: &[c_char]) -> String {
    printable(&status::name_bytes(field))
}

/// On RoCE, the IP address.
pub fn address(gid: impl Into<Ipv6Addr>) -> String {
    gid.into().to_canonical().to_string()
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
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
