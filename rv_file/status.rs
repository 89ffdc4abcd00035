// SPDX-License-Identifier: GPL-2.0

//! STATUS.

use super::{
    gpu::encode_gpu_cache,
    refusal::encode_refusal,
    series::Series,
    stats::{encode_cache, encode_events, ConnTotals},
    File,
};
use crate::{
    abstractions::{
        process,
        rdma::address::Gid,
        rv::trace::c_text,
        rv::uapi::{
            self, rv_status_conn, rv_status_device, rv_status_file, rv_status_gpu_cache,
            rv_status_job, rv_status_lane, rv_status_rank,
        },
        shared::Shared,
    },
    rv_attachment::{Attachment, FileId},
    rv_conn::{Connection, LaneStats, State},
    rv_device::Adapter,
    rv_history::{FaultKind, View},
    rv_job::{self, Job},
    rv_open_files::OpenFile,
};
use kernel::{prelude::*, sync::Arc};

impl Series {
    fn add_file(&mut self, file: &OpenFile, is_caller: bool) -> Result {
        let activity = *file.activity.lock();
        self.add(uapi::RV_STATUS_FILE, |record| rv_status_file {
            record,
            id: activity.attached_as.unwrap_or(0),
            comm: file.opener.name(),
            pid: file.opener.pid_for_caller(),
            uid: process::uid_for_caller(file.opener.uid()),
            flags: (u32::from(is_caller) * uapi::RV_FILE_CALLER)
                | (u32::from(activity.is_watching) * uapi::RV_FILE_WATCHING),
            resv: 0,
            refusal: encode_refusal(activity.refused),
        })
    }

    fn add_rank(&mut self, type_: u32, file: &Attachment) -> Result {
        self.add(type_, |record| {
            let (events, owner) = (file.ring.counters(), &file.owner);
            rv_status_rank {
                record,
                id: file.id.serial,
                comm: owner.name(),
                pid: owner.pid_for_caller(),
                uid: process::uid_for_caller(owner.uid()),
                rv_index: file.rank.map_or(0, |rank| rank.index),
                held: events.held,
                overflow_cnt: events.lost,
                cache: encode_cache(file.cache.host.counters()),
                events: encode_events(events),
            }
        })
    }

    fn add_gpu_cache(&mut self, file: &Attachment) -> Result {
        let Ok(cache) = file.cache.gpu() else {
            return Ok(());
        };
        self.add(uapi::RV_STATUS_GPU_CACHE, |record| rv_status_gpu_cache {
            record,
            id: file.id.serial,
            comm: file.owner.name(),
            pid: file.owner.pid_for_caller(),
            uid: process::uid_for_caller(file.owner.uid()),
            cache: encode_gpu_cache(cache),
        })
    }

    fn add_job(&mut self, job: &Job, files: &[Shared<Attachment>]) -> Result {
        let endpoint = &job.endpoint;
        self.add(uapi::RV_STATUS_JOB, |record| rv_status_job {
            record,
            id: endpoint.serial,
            loc_gid: endpoint.address.gid().0,
            uid: process::uid_for_caller(job.id.uid),
            q_depth: job.q_depth(),
            reconnect_timeout: endpoint.settings.reconnect_timeout,
            hb_interval: endpoint.settings.hb_interval,
            port_num: job.id.port.into(),
            num_conn: endpoint.settings.num_conn.into(),
        })?;
        self.add_summary(&*endpoint.record.summary()?)?;
        for file in files_of(files, Some(endpoint.serial)) {
            self.add_rank(uapi::RV_STATUS_RANK, file)?;
        }
        job.connections()?
            .iter()
            .try_for_each(|c| self.add_connection(c))
    }

    fn add_connection(&mut self, connection: &Connection) -> Result {
        let (Gid(rem_gid), rem_lid) = connection.peer.id().port.gid_and_lid();
        self.add(uapi::RV_STATUS_CONN, |record| rv_status_conn {
            record,
            id: connection.conn_handle,
            rem_gid,
            rem_lid,
            resv: 0,
        })?;
        for ((lane, data), index) in connection.lane_stats().zip(0..) {
            let mut totals = ConnTotals::new(index);
            totals.add_lane(connection.role, &lane, &data);
            self.add(uapi::RV_STATUS_LANE, |record| rv_status_lane {
                record,
                stats: totals.0,
                timed_writes: data.write_times.count,
                write_time_ns: data.write_times.total_nanos,
                max_write_time_ns: data.write_times.longest_nanos,
                ..encode_lane(&lane)
            })?;
        }
        Ok(())
    }
}

fn encode_lane(lane: &LaneStats) -> rv_status_lane {
    let peer_closed = lane.last_cause.is_some_and(|cause| cause.is_routine());
    let mut status = rv_status_lane {
        state: match lane.state {
            State::Init => uapi::RV_LANE_INIT,
            State::Waiting => uapi::RV_LANE_WAITING,
            State::Resolving => uapi::RV_LANE_RESOLVING,
            State::Connecting => uapi::RV_LANE_CONNECTING,
            State::Connected => uapi::RV_LANE_CONNECTED,
            State::Disconnecting => uapi::RV_LANE_DISCONNECTING,
            State::Delay { .. } => uapi::RV_LANE_DELAY,
            State::Error if !peer_closed => uapi::RV_LANE_ERROR,
            State::Error | State::Closing | State::Closed => uapi::RV_LANE_CLOSED,
        },
        ..Default::default()
    };
    if lane.agreement.send_window.is_some() {
        status.features |= uapi::RV_LANE_FEATURE_CREDITS;
    }
    if let Some((cause, time)) = lane.last_error {
        status.error = c_text(fmt!("{cause}"));
        status.error_time_ns = time.as_nanos() as u64;
    }
    status
}

/// Those of `files` that are in the job with this serial number, or in none.
fn files_of(files: &[Shared<Attachment>], job: Option<u64>) -> impl Iterator<Item = &Attachment> {
    let files = files.iter().map(|file| &**file);
    files.filter(move |file| file.rank.map(|rank| rank.job) == job)
}

fn is_shown(view: View, file: &Attachment) -> bool {
    view.shows_user(file.owner.uid())
}

impl File {
    /// Returns the length of the series.
    #[inline(never)]
    pub(super) fn status(&self, argument: UserPtr) -> Result<isize> {
        let totals = self.node.history.totals();
        let mut series = Series::new(argument, &totals)?;
        self.describe_devices(&mut series)?;
        let view = series.view;
        for file in self
            .node
            .open_files
            .all(|file| view.shows_user_in(file.opener.uid(), file.namespace))?
        {
            series.add_file(&file, Arc::ptr_eq(&file, &self.entry.file))?;
        }
        for (kind, counts) in FaultKind::ALL.into_iter().zip(&totals.by_kind) {
            series.add_faults((Gid([0; 16]), 0, kind), counts)?;
        }
        // They tell where other users' jobs have run.
        if view.is_all() {
            for (key, counts) in self.node.history.faults_by_peer()? {
                series.add_faults(key, &counts)?;
            }
        }
        series.finish()
    }

    fn describe_devices(&self, series: &mut Series) -> Result {
        let view = series.view;
        let devices = self.node.visible_devices()?;
        for (number, adapter) in &devices {
            self.describe_device(series, view, *number, adapter)?;
        }
        let numbers = devices.iter().map(|(number, _)| *number);
        for number in Iterator::chain(numbers, [FileId::NO_DEVICE]) {
            let is_wanted = |file: &Attachment| file.cache.gpu().is_ok() && is_shown(view, file);
            let files = self.node.files_on(number, is_wanted)?;
            files.iter().try_for_each(|f| series.add_gpu_cache(f))?;
        }
        Ok(())
    }

    fn describe_device(
        &self,
        series: &mut Series,
        view: View,
        number: u64,
        adapter: &Adapter,
    ) -> Result {
        series.add(uapi::RV_STATUS_DEVICE, |record| rv_status_device {
            record,
            name: adapter.device().name(),
        })?;
        let files = self.node.files_on(number, |file| is_shown(view, file))?;
        for file in files_of(&files, None) {
            series.add_rank(uapi::RV_STATUS_CACHE, file)?;
        }
        // Containers often share a user ID, so a job's address must be the caller's too.
        let is_local = |job: &Job| rv_job::is_in_callers_namespace(&job.endpoint.address);
        for job in
            adapter.jobs(|job| view.is_all() || (view.shows_user(job.id.uid) && is_local(job)))?
        {
            series.add_job(&job, &files)?;
        }
        Ok(())
    }
}
