// SPDX-License-Identifier: GPL-2.0

//! The state of the whole node, for monitoring. [`status`] has the same as the header's records.
//!
//! ```no_run
//! let node = rv::Module::open()?.snapshot()?;
//! for job in node.devices.iter().flat_map(|device| &device.jobs) {
//!     println!("job {} has {} ranks", job.id, job.ranks.len());
//! }
//! # Ok::<(), rv::Error>(())
//! ```

use crate::{
    ConnectionId,
    counters::{CacheCounters, ConnectionCounters, EventCounters, GpuCacheCounters},
    status,
    sys::*,
};
use std::{
    ffi::{OsString, c_char},
    net::Ipv6Addr,
    os::unix::ffi::OsStringExt,
    time::Duration,
};

/// What the caller may see. The module stops nothing to take it, so its parts are from slightly
/// different moments.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Node {
    /// Whether other users' jobs are included, which takes `CAP_NET_ADMIN`.
    pub all_users: bool,
    /// When it was taken, since boot.
    pub time: Duration,
    /// Lanes of any user that have recovered since the module was loaded.
    pub recoveries: u64,
    /// Those that have failed for good.
    pub failures: u64,
    /// Idle ones included.
    pub devices: Vec<Device>,
    /// Of every file that has one, on any device or on none.
    pub gpu_caches: Vec<GpuCache>,
}

/// The GPU cache of an attached file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GpuCache {
    /// The file's [`Rank::id`]. A file that only maps GPU memory has no rank.
    pub id: u64,
    /// See [`Rank::pid`].
    pub pid: Option<u32>,
    /// See [`Rank::uid`].
    pub uid: u32,
    /// See [`Rank::command`].
    pub command: OsString,
    /// What it holds, and has done.
    pub counters: GpuCacheCounters,
}

/// An RDMA device that the module can use.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Device {
    /// It may hold any bytes.
    pub name: OsString,
    /// On all of its ports.
    pub jobs: Vec<Job>,
    /// Files in USER mode, which have a cache and no job.
    pub user_mode_ranks: Vec<Rank>,
}

/// One job on one local address.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// Not used again while the module is loaded.
    pub id: u64,
    /// Its owner, in the caller's user namespace.
    pub uid: u32,
    /// The device's port, from 1.
    pub port: u32,
    /// The local address.
    pub gid: Ipv6Addr,
    /// See [`Config::lanes`](crate::Config::lanes).
    pub lanes: u32,
    /// See [`Config::queue_depth`](crate::Config::queue_depth).
    pub queue_depth: u32,
    /// See [`Config::reconnect_timeout`](crate::Config::reconnect_timeout).
    pub reconnect_timeout: Duration,
    /// See [`Config::heartbeat`](crate::Config::heartbeat).
    pub heartbeat: Duration,
    /// Its endpoints.
    pub ranks: Vec<Rank>,
    /// A peer has two while a failed connection is being replaced.
    pub connections: Vec<Connection>,
}

/// An attached file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Rank {
    /// Not used again while the module is loaded.
    pub id: u64,
    /// Its [number in the job](crate::Endpoint::rank). `None` in USER mode.
    pub index: Option<u32>,
    /// The process that attached. `None` if it is outside the caller's PID namespace.
    pub pid: Option<u32>,
    /// Its owner, in the caller's user namespace.
    pub uid: u32,
    /// Its name when it attached, which may hold any bytes.
    pub command: OsString,
    /// Events that wait for room in its ring.
    pub held_events: u32,
    /// Events that were dropped.
    pub lost_events: u64,
    /// Its registration cache.
    pub cache: CacheCounters,
    /// Its event ring.
    pub events: EventCounters,
}

/// How a connection reaches its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerAddress {
    /// On InfiniBand, without a global route header.
    Lid(u32),
    /// On RoCE, this is the IP address.
    Gid(Ipv6Addr),
}

/// A job's connection to one peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Connection {
    /// What its events carry.
    pub id: ConnectionId,
    /// The remote port.
    pub peer: PeerAddress,
    /// In order.
    pub lanes: Vec<Lane>,
}

/// One QP of a connection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lane {
    /// Where it is in connecting.
    pub state: LaneState,
    /// Whether the two ends last agreed to use credits.
    pub uses_credits: bool,
    /// It stays after a recovery.
    pub last_error: Option<LaneError>,
    /// Of this lane alone.
    pub counters: ConnectionCounters,
}

/// The states that `docs/protocol.md` describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum LaneState {
    Init,
    Waiting,
    Resolving,
    Connecting,
    Connected,
    Disconnecting,
    Delay,
    Error,
    /// By either end, in good order.
    Closed,
    /// One that a later module has added.
    Unknown,
}

/// Why a lane last broke.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaneError {
    /// As in the kernel's log. The wording may change.
    pub message: OsString,
    /// When, on the clock of [`Node::time`].
    pub time: Duration,
}

fn text(field: &[c_char]) -> OsString {
    OsString::from_vec(status::name_bytes(field))
}

impl From<&status::Node> for Node {
    fn from(status::Node { record, devices }: &status::Node) -> Self {
        Self {
            all_users: record.all_users != 0,
            time: Duration::from_nanos(record.time_ns),
            recoveries: record.recoveries,
            failures: record.failures,
            devices: devices.iter().map(Device::new).collect(),
            gpu_caches: Vec::new(),
        }
    }
}

impl From<&status::Series> for Node {
    fn from(series: &status::Series) -> Self {
        Self {
            gpu_caches: series.gpu_caches.iter().map(GpuCache::new).collect(),
            ..Self::from(&series.node)
        }
    }
}

impl GpuCache {
    fn new(record: &rv_status_gpu_cache) -> Self {
        Self {
            id: record.id,
            pid: Some(record.pid).filter(|&pid| pid != 0),
            uid: record.uid,
            command: text(&record.comm),
            counters: record.cache.into(),
        }
    }
}

impl Device {
    fn new(device: &status::Device) -> Self {
        Self {
            name: text(&device.record.name),
            jobs: device.jobs.iter().map(Job::new).collect(),
            user_mode_ranks: device.caches.iter().map(|it| Rank::new(it, None)).collect(),
        }
    }
}

impl Job {
    fn new(job: &status::Job) -> Self {
        let record = &job.record;
        let rank = |record: &rv_status_rank| Rank::new(record, Some(record.rv_index));
        Self {
            id: record.id,
            uid: record.uid,
            port: record.port_num,
            gid: record.loc_gid.into(),
            lanes: record.num_conn,
            queue_depth: record.q_depth,
            reconnect_timeout: Duration::from_secs(record.reconnect_timeout.into()),
            heartbeat: Duration::from_millis(record.hb_interval.into()),
            ranks: job.ranks.iter().map(rank).collect(),
            connections: job.connections.iter().map(Connection::new).collect(),
        }
    }
}

impl Rank {
    fn new(record: &rv_status_rank, index: Option<u32>) -> Self {
        Self {
            id: record.id,
            index,
            pid: Some(record.pid).filter(|&pid| pid != 0),
            uid: record.uid,
            command: text(&record.comm),
            held_events: record.held,
            lost_events: record.overflow_cnt,
            cache: record.cache.into(),
            events: record.events.into(),
        }
    }
}

impl Connection {
    fn new(status::Connection { record, lanes }: &status::Connection) -> Self {
        Self {
            id: ConnectionId(record.id),
            peer: match record.rem_gid.into() {
                Ipv6Addr::UNSPECIFIED => PeerAddress::Lid(record.rem_lid),
                gid => PeerAddress::Gid(gid),
            },
            lanes: lanes.iter().map(Lane::new).collect(),
        }
    }
}

impl Lane {
    fn new(record: &rv_status_lane) -> Self {
        Self {
            state: match record.state {
                RV_LANE_INIT => LaneState::Init,
                RV_LANE_WAITING => LaneState::Waiting,
                RV_LANE_RESOLVING => LaneState::Resolving,
                RV_LANE_CONNECTING => LaneState::Connecting,
                RV_LANE_CONNECTED => LaneState::Connected,
                RV_LANE_DISCONNECTING => LaneState::Disconnecting,
                RV_LANE_DELAY => LaneState::Delay,
                RV_LANE_ERROR => LaneState::Error,
                RV_LANE_CLOSED => LaneState::Closed,
                _ => LaneState::Unknown,
            },
            uses_credits: record.features & RV_LANE_FEATURE_CREDITS != 0,
            last_error: (record.error_time_ns != 0).then(|| LaneError {
                message: text(&record.error),
                time: Duration::from_nanos(record.error_time_ns),
            }),
            counters: record.stats.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_that_mean_nothing_is_there_become_none() {
        let mut connection = status::Connection::default();
        connection.record.rem_lid = 0x1a;
        connection.lanes.push(rv_status_lane {
            state: 99,
            ..Default::default()
        });
        let Connection { peer, lanes, .. } = Connection::new(&connection);
        assert_eq!(
            (peer, lanes[0].state),
            (PeerAddress::Lid(0x1a), LaneState::Unknown)
        );
        assert!(lanes[0].last_error.is_none());

        let device = Device::new(&status::Device {
            caches: vec![rv_status_rank::default()],
            ..Default::default()
        });
        let Rank { index, pid, .. } = device.user_mode_ranks[0];
        assert_eq!((index, pid), (None, None));
    }
}
