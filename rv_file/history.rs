// SPDX-License-Identifier: GPL-2.0

//! HISTORY and WATCH, and the same records for STATUS.

use super::{refusal::encode_refusal, series::Series, File};
use crate::{
    abstractions::{
        process,
        rdma::address::Gid,
        rv::uapi::{
            self, rv_fault, rv_status_faults, rv_status_node, rv_status_notice, rv_status_summary,
        },
    },
    rv_history::{Fault, FaultCount, FaultKind, Notice, NoticeKind, Summary, Watch},
    rv_quota::Resource,
};
use kernel::{
    prelude::*,
    sync::atomic::{Full, Release},
    time::Delta,
};

fn encode_time(time: Option<Delta>) -> u64 {
    time.map_or(0, |time| time.as_nanos() as u64)
}

fn encode_kind(kind: FaultKind) -> u32 {
    match kind {
        FaultKind::Unreachable => uapi::RV_FAULT_UNREACHABLE,
        FaultKind::Local => uapi::RV_FAULT_LOCAL,
        FaultKind::Peer => uapi::RV_FAULT_PEER,
        FaultKind::Qp => uapi::RV_FAULT_QP,
        FaultKind::NoJob => uapi::RV_FAULT_NO_JOB,
        FaultKind::Settings => uapi::RV_FAULT_SETTINGS,
        FaultKind::Program => uapi::RV_FAULT_PROGRAM,
    }
}

fn encode_fault(fault: &Option<Fault>) -> rv_fault {
    let encode = |fault: &Fault| {
        let (gid, rem_lid, kind) = fault.key;
        rv_fault {
            time_ns: encode_time(Some(fault.time)),
            rem_gid: gid.0,
            rem_lid,
            cause: encode_kind(kind),
            message: fault.message,
        }
    };
    fault.as_ref().map(encode).unwrap_or_default()
}

impl Series {
    #[inline(never)]
    pub(super) fn add_summary(&mut self, job: &Summary) -> Result {
        self.add(uapi::RV_STATUS_SUMMARY, |record| rv_status_summary {
            record,
            id: job.serial,
            loc_gid: job.gid.0,
            uid: process::uid_for_caller(job.uid),
            port_num: job.port,
            device: job.device,
            comm: job.command,
            cgroup: job.cgroup,
            start_time_ns: encode_time(Some(job.start)),
            end_time_ns: encode_time(job.end),
            flags: u32::from(job.device_removed) * uapi::RV_SUMMARY_DEVICE_REMOVED,
            ranks: job.ranks,
            max_pinned: job.peak_pinned as u64,
            connections: job.traffic.connections,
            sent_writes: job.traffic.writes_sent,
            sent_bytes: job.traffic.bytes_sent,
            failed_writes: job.traffic.writes_failed,
            recv_writes: job.traffic.writes_received,
            recv_bytes: job.traffic.bytes_received,
            recoveries: job.recoveries,
            failures: job.failures,
            killed_ranks: job.killed_ranks,
            kill_signal: job.first_kill.map_or(0, |(signal, _)| signal),
            kill_time_ns: encode_time(job.first_kill.map(|(_, time)| time)),
            first_failure: encode_fault(&job.first_failure),
            last_fault: encode_fault(&job.last_fault),
            refusal: encode_refusal(job.refused),
        })
    }

    pub(super) fn add_faults(
        &mut self,
        (gid, rem_lid, kind): (Gid, u32, FaultKind),
        counts: &FaultCount,
    ) -> Result {
        self.add(uapi::RV_STATUS_FAULTS, |record| rv_status_faults {
            record,
            rem_gid: gid.0,
            rem_lid,
            cause: encode_kind(kind),
            recoveries: counts.recoveries.count,
            failures: counts.failures.count,
            recovery_time_ns: encode_time(counts.recoveries.last),
            failure_time_ns: encode_time(counts.failures.last),
        })
    }

    fn add_notice(&mut self, notice: &Notice, lost: u64) -> Result {
        self.add(uapi::RV_STATUS_NOTICE, |record| rv_status_notice {
            record,
            time_ns: encode_time(Some(notice.time)),
            lost,
            kind: match notice.kind {
                NoticeKind::Started => uapi::RV_NOTICE_STARTED,
                NoticeKind::Ended => uapi::RV_NOTICE_ENDED,
                NoticeKind::Recovered => uapi::RV_NOTICE_RECOVERED,
                NoticeKind::Failed => uapi::RV_NOTICE_FAILED,
            },
            resv: 0,
            fault: encode_fault(&notice.fault),
        })?;
        self.add_summary(&notice.job)
    }
}

impl File {
    /// Returns the length of the series.
    #[inline(never)]
    pub(super) fn history(&self, argument: UserPtr) -> Result<isize> {
        let history = &self.node.history;
        let mut series = Series::new(argument, &history.totals())?;
        let jobs = history.ended_jobs(series.view)?;
        jobs.iter().try_for_each(|job| series.add_summary(job))?;
        series.finish()
    }

    /// The file's subscription, which the first call makes.
    fn subscribe(&self) -> Result<&Watch> {
        if self.watch.as_ref().is_none() && !self.claimed.xchg(true, Full) {
            let quota = self.node.quotas.of_accountable_user();
            let charge = quota.charge(Resource::Watches, 1).map_err(|e| e.errno);
            let watch =
                charge.and_then(|charge| Watch::new(&self.node.history, &self.ring, charge));
            let watch = watch.inspect_err(|_| self.claimed.store(false, Release))?;
            self.watch.populate(watch);
            self.entry.file.activity.lock().is_watching = true;
        }
        self.watch.as_ref().ok_or(EBUSY)
    }

    /// Returns the length of the series.
    #[inline(never)]
    pub(super) fn watch(&self, argument: UserPtr) -> Result<isize> {
        const NODE: usize = size_of::<rv_status_node>();
        const EACH: usize = size_of::<rv_status_notice>() + size_of::<rv_status_summary>();
        const { assert!(NODE + EACH <= uapi::RV_MIN_WATCH_SIZE as usize) };

        let mut series = Series::new(argument, &self.node.history.totals())?;
        if series.room() < uapi::RV_MIN_WATCH_SIZE as usize {
            return Err(EINVAL);
        }
        let watch = self.subscribe()?;
        let (notices, lost) = watch.peek((series.room() - NODE) / EACH)?;
        notices
            .iter()
            .try_for_each(|n| series.add_notice(n, lost))?;
        let len = series.finish()?;
        // Only now, so that a bad buffer loses none.
        notices.last().inspect(|last| watch.consume(last));
        Ok(len)
    }
}
