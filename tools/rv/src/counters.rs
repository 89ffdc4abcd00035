// SPDX-License-Identifier: GPL-2.0

//! What the module counts for an endpoint and for a connection.

use crate::{Connection, Endpoint, Result, error::Doing, sys::*};
use std::time::Duration;

/// An amount, and the most that it has been.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Gauge<T> {
    pub now: T,
    pub peak: T,
}

/// The registration cache of one endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheCounters {
    /// The most that `bytes` may be.
    pub limit_bytes: u64,
    /// In all entries.
    pub bytes: Gauge<u64>,
    /// Idle or not.
    pub entries: Gauge<u32>,
    /// In the entries that a registration or a write uses.
    pub bytes_in_use: Gauge<u64>,
    /// The number of those.
    pub entries_in_use: Gauge<u32>,
    /// The most users that one entry has had, writes included.
    pub most_references: u32,
    /// Registrations that found an entry.
    pub hits: u64,
    /// Registrations that added one.
    pub misses: u64,
    /// Registrations refused for lack of room.
    pub refusals: u64,
    /// Registrations that went wrong.
    pub failures: u64,
    /// Idle entries removed because their pages were replaced.
    pub invalidations: u64,
    /// Entries removed for any other reason.
    pub evictions: u64,
}

/// The GPU cache of one file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuCacheCounters {
    /// MRs and mappings together. Invalidations are of entries whose allocation was replaced.
    pub cache: CacheCounters,
    /// The entries that are mappings for the CPU.
    pub mappings: Gauge<u32>,
    /// Writes that were posted from GPU memory.
    pub writes: u64,
    /// Their payload.
    pub bytes_posted: u64,
}

/// The events of one kind that have entered an endpoint's ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completions {
    /// Writes that succeeded.
    pub writes: u64,
    /// Their payload.
    pub bytes: u64,
    /// Those that ended in error.
    pub failures: u64,
}

/// The event ring of one endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct EventCounters {
    pub sent: Completions,
    pub received: Completions,
}

/// Requests of one kind on the send queues of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sends {
    /// Accepted.
    pub posted: u64,
    /// Not accepted.
    pub refused: u64,
    /// Ended well.
    pub completed: u64,
    /// Ended in error.
    pub failed: u64,
}

/// Messages of the connection manager, by kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct CmMessages {
    pub req: u32,
    pub rep: u32,
    pub rtu: u32,
    pub rej: u32,
    pub dreq: u32,
    pub drep: u32,
}

/// The connection manager's other events, by kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct CmEvents {
    pub req_errors: u32,
    pub rep_errors: u32,
    pub dreq_errors: u32,
    pub lap_errors: u32,
    pub established: u32,
    pub timewait_exits: u32,
    pub mra: u32,
    pub lap: u32,
    pub apr: u32,
    pub unexpected: u32,
}

/// The time spent in each step of connecting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct ConnectTimes {
    pub waiting: Duration,
    pub resolving: Duration,
    pub connecting: Duration,
}

/// The cost of bringing lanes up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectCounters {
    /// In all.
    pub times: ConnectTimes,
    /// Look-ups of the route.
    pub resolutions: u32,
    /// Those that failed.
    pub failed_resolutions: u32,
}

/// One lane or several, for the whole job. Over several, counts add up and times are the longest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionCounters {
    /// How many are counted.
    pub lanes: u32,
    /// Whether this end listens, on any of them.
    pub is_server: bool,
    /// Whether this end connects, on any of them.
    pub is_client: bool,
    /// Whether all of them have been connected.
    pub was_connected: bool,
    /// Since the first connection, without the recoveries.
    pub time_connected: Duration,
    /// The first connection.
    pub first: ConnectCounters,
    /// Times that a lane was connected again.
    pub recoveries: u32,
    /// All recoveries.
    pub recovering: ConnectCounters,
    /// The longest that each step of a recovery has taken.
    pub longest_recovery: ConnectTimes,
    /// Handed to the connection manager.
    pub cm_sent: CmMessages,
    /// Reported by it.
    pub cm_received: CmMessages,
    /// What else it reported.
    pub cm_events: CmEvents,
    /// The job's writes.
    pub writes: Sends,
    /// The payload of those that were posted.
    pub bytes_posted: u64,
    /// Posted, and not yet ended.
    pub writes_in_flight: u32,
    /// The peer's writes.
    pub received: Completions,
    /// This end's heartbeats.
    pub heartbeats: Sends,
    /// The peer's.
    pub heartbeats_received: u64,
}

impl Endpoint {
    /// The counters of the registration cache.
    pub fn cache_counters(&self) -> Result<CacheCounters> {
        self.cache_stats().map(Into::into)
    }

    /// The counters of the GPU cache. Fails with `EINVAL` if there is none.
    pub fn gpu_cache_counters(&self) -> Result<GpuCacheCounters> {
        let stats = self.file().gpu_cache_stats();
        stats.map(Into::into).doing("read GPU cache counters")
    }

    /// The counters of the event ring.
    pub fn event_counters(&self) -> Result<EventCounters> {
        self.event_stats().map(Into::into)
    }
}

impl Connection {
    /// The counters of one lane, or of all.
    pub fn counters(&self, lane: Option<u8>) -> Result<ConnectionCounters> {
        self.stats(lane).map(Into::into)
    }
}

fn gauge<T>(now: T, peak: T) -> Gauge<T> {
    Gauge { now, peak }
}

/// The structures of the two caches give their totals the same names.
macro_rules! cache_counters {
    ($stats:ident, failures: $failures:expr) => {
        CacheCounters {
            limit_bytes: u64::from($stats.limit_cache_size) << 20,
            bytes: gauge($stats.cache_size, $stats.max_cache_size),
            entries: gauge($stats.count, $stats.max_count),
            bytes_in_use: gauge($stats.inuse_bytes, $stats.max_inuse_bytes),
            entries_in_use: gauge($stats.inuse, $stats.max_inuse),
            most_references: $stats.max_refcount,
            hits: $stats.hit,
            misses: $stats.miss,
            refusals: $stats.full,
            failures: $failures,
            invalidations: $stats.remove,
            evictions: $stats.evict,
        }
    };
}

impl From<rv_cache_stats_params_out> for CacheCounters {
    fn from(stats: rv_cache_stats_params_out) -> Self {
        cache_counters!(stats, failures: stats.failed)
    }
}

impl From<rv_gpu_cache_stats_params_out> for GpuCacheCounters {
    fn from(stats: rv_gpu_cache_stats_params_out) -> Self {
        let failures = stats.failed_pin + stats.failed_reg + stats.failed_mmap;
        Self {
            cache: cache_counters!(stats, failures: failures),
            mappings: gauge(stats.count_mmap, stats.max_count_mmap),
            writes: stats.gpu_post_write,
            bytes_posted: stats.gpu_post_write_bytes,
        }
    }
}

impl From<rv_event_stats_params_out> for EventCounters {
    fn from(stats: rv_event_stats_params_out) -> Self {
        Self {
            sent: Completions {
                writes: stats.send_write_cqe,
                bytes: stats.send_write_bytes,
                failures: stats.send_write_cqe_fail,
            },
            received: Completions {
                writes: stats.recv_write_cqe,
                bytes: stats.recv_write_bytes,
                failures: stats.recv_write_cqe_fail,
            },
        }
    }
}

fn times(waiting: u64, resolving: u64, connecting: u64) -> ConnectTimes {
    ConnectTimes {
        waiting: Duration::from_micros(waiting),
        resolving: Duration::from_micros(resolving),
        connecting: Duration::from_micros(connecting),
    }
}

impl From<rv_conn_get_stats_params_out> for ConnectionCounters {
    fn from(stats: rv_conn_get_stats_params_out) -> Self {
        let flag = |bit| u32::from(stats.flags) & bit != 0;
        Self {
            lanes: stats.num_conn,
            is_server: flag(RV_CONN_STAT_FLAG_SERVER),
            is_client: flag(RV_CONN_STAT_FLAG_CLIENT),
            was_connected: flag(RV_CONN_STAT_FLAG_WAS_CONNECTED),
            time_connected: Duration::from_micros(stats.connected_time),
            first: ConnectCounters {
                times: times(stats.wait_time, stats.resolve_time, stats.connect_time),
                resolutions: stats.resolve,
                failed_resolutions: stats.resolve_fail,
            },
            recoveries: stats.conn_recovery,
            recovering: ConnectCounters {
                times: times(
                    stats.rewait_time,
                    stats.reresolve_time,
                    stats.reconnect_time,
                ),
                resolutions: stats.reresolve,
                failed_resolutions: stats.reresolve_fail,
            },
            longest_recovery: times(
                stats.max_rewait_time,
                stats.max_reresolve_time,
                stats.max_reconnect_time,
            ),
            cm_sent: CmMessages {
                req: stats.req_sent,
                rep: stats.rep_sent,
                rtu: stats.rtu_sent,
                rej: stats.rej_sent,
                dreq: stats.dreq_sent,
                drep: stats.drep_sent,
            },
            cm_received: CmMessages {
                req: stats.req_recv,
                rep: stats.rep_recv,
                rtu: stats.rtu_recv,
                rej: stats.rej_recv,
                dreq: stats.dreq_recv,
                drep: stats.drep_recv,
            },
            cm_events: CmEvents {
                req_errors: stats.req_error,
                rep_errors: stats.rep_error,
                dreq_errors: stats.dreq_error,
                lap_errors: stats.lap_error,
                established: stats.established,
                timewait_exits: stats.timewait,
                mra: stats.mra_recv,
                lap: stats.lap_recv,
                apr: stats.apr_recv,
                unexpected: stats.unexp_event,
            },
            writes: Sends {
                posted: stats.post_write,
                refused: stats.post_write_fail,
                completed: stats.send_write_cqe,
                failed: stats.send_write_cqe_fail,
            },
            bytes_posted: stats.post_write_bytes,
            writes_in_flight: stats.outstand_send_write,
            received: Completions {
                writes: stats.recv_write_cqe,
                bytes: stats.recv_write_bytes,
                failures: stats.recv_cqe_fail,
            },
            heartbeats: Sends {
                posted: stats.post_hb,
                refused: stats.post_hb_fail,
                completed: stats.send_hb_cqe,
                failed: stats.send_hb_cqe_fail,
            },
            heartbeats_received: stats.recv_hb_cqe,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_abis_units_and_flags_become_types() {
        let cache = CacheCounters::from(rv_cache_stats_params_out {
            limit_cache_size: 8192,
            ..Default::default()
        });
        assert_eq!(cache.limit_bytes, 8 << 30);

        let connection = ConnectionCounters::from(rv_conn_get_stats_params_out {
            flags: (RV_CONN_STAT_FLAG_CLIENT | RV_CONN_STAT_FLAG_WAS_CONNECTED) as u8,
            max_reconnect_time: 3000,
            ..Default::default()
        });
        assert!(connection.is_client && connection.was_connected && !connection.is_server);
        assert_eq!(
            connection.longest_recovery.connecting,
            Duration::from_millis(3)
        );
    }
}
