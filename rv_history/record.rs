// SPDX-License-Identifier: GPL-2.0

//! What is written down about a job while it runs.

use super::{Fault, History, NoticeKind};
use crate::{
    abstractions::{
        process::{self, Identity, NetNamespace},
        rdma::{
            address::{Address, Gid},
            device::NAME_SIZE,
        },
    },
    rv_clock::now,
    rv_open_files::RefusedCall,
    rv_pinned::JobPinned,
};
use kernel::{
    fmt,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
    time::Delta,
};

/// What a job's closed connections have carried.
#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    pub(crate) connections: u64,
    pub(crate) writes_sent: u64,
    pub(crate) bytes_sent: u64,
    pub(crate) writes_failed: u64,
    pub(crate) writes_received: u64,
    pub(crate) bytes_received: u64,
}

/// A job, at one time.
#[derive(Clone)]
pub(crate) struct Summary {
    pub(crate) serial: u64,
    pub(crate) uid: u32,
    pub(super) accountable_uid: u32,
    pub(super) namespace: NetNamespace,
    pub(crate) device: [u8; NAME_SIZE],
    pub(crate) port: u32,
    pub(crate) gid: Gid,
    pub(crate) command: [u8; 16],
    pub(crate) cgroup: [u8; 256],
    pub(crate) start: Delta,
    pub(crate) end: Option<Delta>,
    pub(crate) device_removed: bool,
    pub(crate) ranks: u32,
    pub(crate) peak_pinned: usize,
    pub(crate) traffic: Traffic,
    pub(crate) recoveries: u64,
    pub(crate) failures: u64,
    pub(crate) killed_ranks: u32,
    /// The signal and the time.
    pub(crate) first_kill: Option<(u32, Delta)>,
    pub(crate) first_failure: Option<Fault>,
    pub(crate) last_fault: Option<Fault>,
    pub(crate) refused: Option<RefusedCall>,
}

impl Summary {
    pub(super) fn had_trouble(&self) -> bool {
        self.device_removed
            || self.first_kill.is_some()
            || self.first_failure.is_some()
            || self.last_fault.is_some()
            || self.refused.is_some_and(|call| !call.error.is_routine())
    }
}

/// A running job's summary. Everything here sleeps. Without memory, something is only not remembered.
#[pin_data]
pub(crate) struct JobRecord {
    /// Held while watchers are told, so that they hear of a job's events in order.
    #[pin]
    summary: Mutex<Summary>,
    serial: u64,
    uid: u32,
    pub(crate) pinned: Arc<JobPinned>,
    history: History,
}

/// How the log names the job.
impl fmt::Display for JobRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_fmt(fmt!("job {} of user {}", self.serial, self.uid))
    }
}

impl JobRecord {
    /// For a job that the calling process is starting.
    #[inline(never)]
    pub(crate) fn new(history: &History, serial: u64, address: &Address) -> Result<Arc<Self>> {
        let (uid, pinned) = (process::uid(), JobPinned::new()?);
        let summary = Summary {
            serial,
            uid,
            accountable_uid: process::accountable_uid(),
            namespace: NetNamespace::current(),
            device: address.device().name(),
            port: address.port(),
            gid: address.gid(),
            command: Identity::current().name(),
            cgroup: process::cgroup_path(),
            start: now(),
            end: None,
            device_removed: false,
            ranks: 0,
            peak_pinned: 0,
            traffic: Traffic::default(),
            recoveries: 0,
            failures: 0,
            killed_ranks: 0,
            first_kill: None,
            first_failure: None,
            last_fault: None,
            refused: None,
        };
        let record = pin_init!(Self {
            summary <- new_mutex!(summary),
            serial,
            uid,
            pinned,
            history: history.clone(),
        });
        Arc::pin_init(record, GFP_KERNEL_ACCOUNT)
    }

    fn update<R>(&self, change: impl FnOnce(&mut Summary) -> R) -> R {
        let summary = &mut *self.summary.lock();
        summary.peak_pinned = self.pinned.peak();
        change(summary)
    }

    /// A copy of the summary as it is now.
    #[inline(never)]
    pub(crate) fn summary(&self) -> Result<KBox<Summary>> {
        let copy = self.update(|summary| summary.clone());
        Ok(KBox::new(copy, GFP_KERNEL_ACCOUNT)?)
    }

    fn announce(&self, kind: NoticeKind, job: &Summary, fault: Option<&Fault>) {
        self.history.0.lock().watchers.tell(kind, job, fault);
    }

    /// A file has joined the job.
    pub(crate) fn rank_joined(&self) {
        self.update(|job| {
            job.ranks = job.ranks.saturating_add(1);
            if job.ranks == 1 {
                self.announce(NoticeKind::Started, job, None);
            }
        });
    }

    /// A signal has ended the process of one.
    pub(crate) fn rank_killed(&self, signal: u32) {
        self.update(|job| {
            job.killed_ranks = job.killed_ranks.saturating_add(1);
            job.first_kill.get_or_insert((signal, now()));
        });
        self.history.0.lock().faults.totals.killed_ranks += 1;
    }

    /// One has been refused something. What is routine does not take the place of what is not.
    pub(crate) fn refused(&self, call: RefusedCall) {
        self.update(|job| match &mut job.refused {
            Some(kept) if call.error.is_routine() && !kept.error.is_routine() => kept.count += 1,
            latest => _ = call.follow(latest),
        });
    }

    /// Lets a connection that is closing `add` what it has carried.
    pub(crate) fn connection_closed(&self, add: impl FnOnce(&mut Traffic)) {
        self.update(|job| {
            job.traffic.connections += 1;
            add(&mut job.traffic);
        });
    }

    /// A lane is trying to get over `fault`.
    pub(crate) fn lane_faulted(&self, fault: &Fault) {
        self.update(|job| job.last_fault = Some(*fault));
    }

    /// It has, perhaps as the last of its connection.
    pub(crate) fn lane_recovered(&self, fault: &Fault, is_last: bool) {
        let mut state = self.history.0.lock();
        state.faults.count(fault, |counts| &mut counts.recoveries);
        drop(state);
        self.update(|job| {
            job.recoveries += 1;
            if is_last && job.end.is_none() {
                self.announce(NoticeKind::Recovered, job, Some(fault));
            }
        });
    }

    /// A lane has failed for good, perhaps as the first of its connection.
    pub(crate) fn lane_failed(&self, fault: &Fault, is_first: bool) {
        let mut state = self.history.0.lock();
        state.faults.count(fault, |counts| &mut counts.failures);
        drop(state);
        self.update(|job| {
            job.failures += 1;
            job.first_failure.get_or_insert(*fault);
            if is_first && job.end.is_none() {
                self.announce(NoticeKind::Failed, job, Some(fault));
            }
        });
    }

    /// The last file has left.
    pub(crate) fn ended(&self, device_removed: bool) {
        self.update(|job| {
            (job.end, job.device_removed) = (Some(now()), device_removed);
            if let Ok(copy) = Arc::new(job.clone(), GFP_KERNEL) {
                let _ = self.history.0.lock().ended.add(copy);
            }
            self.announce(NoticeKind::Ended, job, None);
        });
    }
}
