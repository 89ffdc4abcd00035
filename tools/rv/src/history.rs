// SPDX-License-Identifier: GPL-2.0

//! What the module remembers of jobs, and of the faults of their lanes.
//!
//! ```no_run
//! for job in rv::Module::open()?.history()?.jobs {
//!     if let Some(fault) = job.first_failure {
//!         println!("job {} lost {:?}: {:?}", job.id, fault.peer, fault.cause);
//!     }
//! }
//! # Ok::<(), rv::Error>(())
//! ```
//!
//! Every time here is since boot, on the clock of [`History::time`].

use crate::{
    Errno, Refusal,
    snapshot::{PeerAddress, text},
    status,
    sys::*,
};
use std::{ffi::OsString, net::Ipv6Addr, time::Duration};

/// The jobs that have ended lately, of those that the caller may see.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct History {
    /// Whether other users' jobs are included, which takes `CAP_NET_ADMIN`.
    pub all_users: bool,
    /// When it was read.
    pub time: Duration,
    /// In the order in which they ended.
    pub jobs: Vec<Summary>,
}

/// One job on one local address, which may still run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// See [`Job::id`](crate::snapshot::Job::id).
    pub id: u64,
    /// Its owner, in the caller's user namespace.
    pub uid: u32,
    /// It may hold any bytes.
    pub device: OsString,
    /// The device's port, from 1.
    pub port: u32,
    /// The local address.
    pub gid: Ipv6Addr,
    /// The name of its first rank, which may hold any bytes.
    pub command: OsString,
    /// The path of that rank's cgroup, which may hold any bytes and be cut short.
    pub cgroup: OsString,
    /// When that rank attached.
    pub start: Duration,
    /// `None` while it runs.
    pub end: Option<Duration>,
    /// Whether its device was removed under it.
    pub device_removed: bool,
    /// Those that have ever attached.
    pub ranks: u32,
    /// The most host memory that they have pinned at once.
    pub max_pinned_bytes: u64,
    /// Those that have closed.
    pub connections: u64,
    /// Over those connections, so it is complete once the job has ended.
    pub traffic: Traffic,
    /// Lanes that have recovered.
    pub recoveries: u64,
    /// Lanes that have failed for good.
    pub failures: u64,
    /// Ranks that a signal has ended.
    pub killed_ranks: u32,
    /// The first of those.
    pub first_kill: Option<Kill>,
    /// Why the first lane failed for good.
    pub first_failure: Option<Fault>,
    /// The latest fault that a lane tried to recover from.
    pub last_fault: Option<Fault>,
    /// Of any rank.
    pub last_refusal: Option<RefusedCall>,
}

/// Writes and their payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Traffic {
    pub sent_writes: u64,
    pub sent_bytes: u64,
    pub failed_writes: u64,
    pub received_writes: u64,
    pub received_bytes: u64,
}

/// The end of a rank by a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Kill {
    pub signal: u32,
    pub time: Duration,
}

/// Why a lane has lost its connection, or has not got one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fault {
    /// When.
    pub time: Duration,
    /// The other end of the lane.
    pub peer: PeerAddress,
    /// Where to look.
    pub cause: FaultCause,
    /// As in the kernel's log. The wording may change.
    pub message: OsString,
}

/// Where the cause of a fault lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum FaultCause {
    /// The peer does not answer.
    Unreachable,
    /// This node's port, device or driver.
    Local,
    /// The peer has reported a fault of its own.
    Peer,
    /// Any other error of the QP.
    Qp,
    /// The job is not, or no longer, at the peer.
    NoJob,
    /// The two ends were started with different settings.
    Settings,
    /// A process has used a bad key or address.
    Program,
    /// One that a later module has added.
    Unknown,
}

/// The lanes of any user that have recovered or failed for one cause, since the module was loaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FaultCounts {
    /// `None` for all peers together. Single peers are shown only with `CAP_NET_ADMIN`.
    pub peer: Option<PeerAddress>,
    /// What they have in common.
    pub cause: FaultCause,
    /// Lanes that have recovered.
    pub recoveries: u64,
    /// Lanes that have failed for good.
    pub failures: u64,
    /// The time of the latest recovery.
    pub last_recovery: Option<Duration>,
    /// The time of the latest failure.
    pub last_failure: Option<Duration>,
}

/// The latest call that was refused to a file or a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RefusedCall {
    /// How many have been refused in all.
    pub count: u64,
    /// When this one was.
    pub time: Duration,
    /// Its `RV_IOCTL_*` of [`sys`](crate::sys).
    pub command: u32,
    /// What it gave.
    pub errno: Errno,
    /// Why.
    pub refusal: Refusal,
}

/// The module gives 0 for a time that has not come.
fn time_if_any(nanoseconds: u64) -> Option<Duration> {
    (nanoseconds != 0).then(|| Duration::from_nanos(nanoseconds))
}

impl From<&status::Series> for History {
    fn from(series: &status::Series) -> Self {
        let mut jobs: Vec<_> = series.summaries.iter().map(Summary::from).collect();
        jobs.sort_by_key(|job| (job.end, job.id));
        Self {
            all_users: series.node.record.all_users != 0,
            time: Duration::from_nanos(series.node.record.time_ns),
            jobs,
        }
    }
}

impl From<&rv_status_summary> for Summary {
    fn from(record: &rv_status_summary) -> Self {
        Self {
            id: record.id,
            uid: record.uid,
            device: text(&record.device),
            port: record.port_num,
            gid: record.loc_gid.into(),
            command: text(&record.comm),
            cgroup: text(&record.cgroup),
            start: Duration::from_nanos(record.start_time_ns),
            end: time_if_any(record.end_time_ns),
            device_removed: record.flags & RV_SUMMARY_DEVICE_REMOVED != 0,
            ranks: record.ranks,
            max_pinned_bytes: record.max_pinned,
            connections: record.connections,
            traffic: Traffic {
                sent_writes: record.sent_writes,
                sent_bytes: record.sent_bytes,
                failed_writes: record.failed_writes,
                received_writes: record.recv_writes,
                received_bytes: record.recv_bytes,
            },
            recoveries: record.recoveries,
            failures: record.failures,
            killed_ranks: record.killed_ranks,
            first_kill: time_if_any(record.kill_time_ns).map(|time| Kill {
                signal: record.kill_signal,
                time,
            }),
            first_failure: Fault::new(&record.first_failure),
            last_fault: Fault::new(&record.last_fault),
            last_refusal: RefusedCall::new(&record.refusal),
        }
    }
}

impl Fault {
    pub(crate) fn new(record: &rv_fault) -> Option<Self> {
        time_if_any(record.time_ns).map(|time| Self {
            time,
            peer: PeerAddress::new(record.rem_gid, record.rem_lid),
            cause: FaultCause::new(record.cause),
            message: text(&record.message),
        })
    }
}

impl FaultCause {
    fn new(cause: u32) -> Self {
        match cause {
            RV_FAULT_UNREACHABLE => Self::Unreachable,
            RV_FAULT_LOCAL => Self::Local,
            RV_FAULT_PEER => Self::Peer,
            RV_FAULT_QP => Self::Qp,
            RV_FAULT_NO_JOB => Self::NoJob,
            RV_FAULT_SETTINGS => Self::Settings,
            RV_FAULT_PROGRAM => Self::Program,
            _ => Self::Unknown,
        }
    }
}

impl FaultCounts {
    pub(crate) fn new(record: &rv_status_faults) -> Self {
        let peer = PeerAddress::new(record.rem_gid, record.rem_lid);
        Self {
            peer: Some(peer).filter(|&peer| peer != PeerAddress::Lid(0)),
            cause: FaultCause::new(record.cause),
            recoveries: record.recoveries,
            failures: record.failures,
            last_recovery: time_if_any(record.recovery_time_ns),
            last_failure: time_if_any(record.failure_time_ns),
        }
    }
}

impl RefusedCall {
    pub(crate) fn new(record: &rv_refusal) -> Option<Self> {
        Refusal::from_record(record).map(|refusal| Self {
            count: record.count,
            time: Duration::from_nanos(record.time_ns),
            command: record.command,
            errno: Errno::from_raw(record.error as i32),
            refusal,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_mean_that_it_has_not_happened() {
        let job = Summary::from(&rv_status_summary::default());
        assert_eq!((job.end, job.first_kill), (None, None));
        assert_eq!(job.last_refusal, None);
        assert!(job.first_failure.is_none() && job.last_fault.is_none());
        let counts = FaultCounts::new(&rv_status_faults::default());
        assert_eq!((counts.peer, counts.last_failure), (None, None));
    }

    #[test]
    fn jobs_come_in_the_order_of_their_ends() {
        let ended = |(id, end_time_ns)| rv_status_summary {
            id,
            end_time_ns,
            ..Default::default()
        };
        let history = History::from(&status::Series {
            summaries: [(1, 30), (2, 10), (3, 20)].map(ended).into(),
            ..Default::default()
        });
        let ids: Vec<_> = history.jobs.iter().map(|job| job.id).collect();
        assert_eq!(ids, [2, 3, 1]);
    }
}
