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
    history::{FaultCounts, RefusedCall, Summary},
    status,
    sys::*,
};
use std::{
    collections::HashMap,
    ffi::{OsString, c_char},
    net::Ipv6Addr,
    os::unix::ffi::OsStringExt,
    time::Duration,
};

/// What the caller may see. The module stops nothing to take it, so its parts are from slightly
/// different moments. What an older module does not report is zero, empty or `None`.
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
    /// Ranks of any user that a signal has ended since the module was loaded.
    pub killed_ranks: u64,
    /// The most host memory that one user may pin, if the administrator has set that.
    pub user_limit_bytes: Option<u64>,
    /// Those that have not attached included.
    pub files: Vec<OpenFile>,
    /// [`Node::recoveries`] and [`Node::failures`], by cause and by peer.
    pub faults: Vec<FaultCounts>,
}

/// An open `/dev/rv`. Each keeps the module loaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpenFile {
    /// Its [`Rank::id`], if it has attached.
    pub id: Option<u64>,
    /// The process that opened it. `None` if that is outside the caller's PID namespace.
    pub pid: Option<u32>,
    /// That process's owner, in the caller's user namespace.
    pub uid: u32,
    /// Its name, which may hold any bytes.
    pub command: OsString,
    /// Whether the snapshot was taken through this file.
    pub is_caller: bool,
    /// Whether it is a [`Watcher`](crate::watch::Watcher)'s.
    pub is_watching: bool,
    /// It stays after calls that succeed.
    pub last_refusal: Option<RefusedCall>,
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
    /// What its history will say, so far.
    pub summary: Option<Summary>,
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
    /// That of its [`OpenFile`].
    pub last_refusal: Option<RefusedCall>,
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
    /// How long its writes take.
    pub write_times: WriteTimes,
}

/// The time from the QP's post to the completion, for a sample of the writes that succeeded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WriteTimes {
    /// The writes that were timed.
    pub writes: u64,
    /// Of all of those together.
    pub total: Duration,
    /// Of the slowest.
    pub max: Duration,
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

pub(crate) fn text(field: &[c_char]) -> OsString {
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
            killed_ranks: record.killed_ranks,
            user_limit_bytes: Some(record.mr_user_limit).filter(|&limit| limit != 0),
            ..Self::default()
        }
    }
}

impl From<&status::Series> for Node {
    fn from(series: &status::Series) -> Self {
        let mut node = Self {
            gpu_caches: series.gpu_caches.iter().map(GpuCache::new).collect(),
            files: series.files.iter().map(OpenFile::new).collect(),
            faults: series.faults.iter().map(FaultCounts::new).collect(),
            ..Self::from(&series.node)
        };
        let summaries: HashMap<_, _> = series.summaries.iter().map(|it| (it.id, it)).collect();
        let files = node.files.iter();
        let refusals = files.filter_map(|file| file.id.zip(file.last_refusal));
        let refusals: HashMap<_, _> = refusals.collect();
        let add_refusal = |rank: &mut Rank| rank.last_refusal = refusals.get(&rank.id).copied();
        for device in &mut node.devices {
            device.user_mode_ranks.iter_mut().for_each(add_refusal);
            for job in &mut device.jobs {
                job.ranks.iter_mut().for_each(add_refusal);
                job.summary = summaries.get(&job.id).map(|&record| record.into());
            }
        }
        node
    }
}

impl OpenFile {
    fn new(record: &rv_status_file) -> Self {
        Self {
            id: Some(record.id).filter(|&id| id != 0),
            pid: Some(record.pid).filter(|&pid| pid != 0),
            uid: record.uid,
            command: text(&record.comm),
            is_caller: record.flags & RV_FILE_CALLER != 0,
            is_watching: record.flags & RV_FILE_WATCHING != 0,
            last_refusal: RefusedCall::new(&record.refusal),
        }
    }
}

impl PeerAddress {
    pub(crate) fn new(gid: [u8; 16], lid: u32) -> Self {
        match gid.into() {
            Ipv6Addr::UNSPECIFIED => Self::Lid(lid),
            gid => Self::Gid(gid),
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
            summary: None,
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
            last_refusal: None,
        }
    }
}

impl Connection {
    fn new(status::Connection { record, lanes }: &status::Connection) -> Self {
        Self {
            id: ConnectionId(record.id),
            peer: PeerAddress::new(record.rem_gid, record.rem_lid),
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
            write_times: WriteTimes {
                writes: record.timed_writes,
                total: Duration::from_nanos(record.write_time_ns),
                max: Duration::from_nanos(record.max_write_time_ns),
            },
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

    #[test]
    fn summaries_and_refusals_find_their_jobs_and_ranks() {
        let mut series = status::Series::default();
        let mut jobs = vec![status::Job::default(); 2];
        for (job, id) in jobs.iter_mut().zip(1..) {
            job.record.id = id;
            job.ranks.push(rv_status_rank::default());
            job.ranks[0].id = 10 + id;
        }
        series.node.devices.push(status::Device {
            jobs,
            ..Default::default()
        });
        series.summaries.push(rv_status_summary::default());
        series.files.push(rv_status_file::default());
        series.summaries[0].id = 2;
        (series.files[0].id, series.files[0].refusal.count) = (11, 3);

        let node = Node::from(&series);
        let found = node.devices[0].jobs.iter().map(|job| {
            let refusals = job.ranks[0].last_refusal.map(|call| call.count);
            (job.summary.as_ref().map(|it| it.id), refusals)
        });
        assert_eq!(Vec::from_iter(found), [(None, Some(3)), (Some(2), None)]);
    }
}
