// SPDX-License-Identifier: GPL-2.0

//! STATUS.
//!
//! The records are gathered in kernel memory, with each lock held only to copy from under it. The
//! caller's buffer is written last, so a page fault there cannot hold up a job or a device.

use super::{
    gpu::encode_gpu_cache,
    stats::{encode_cache, encode_events, ConnTotals},
    File,
};
use crate::{
    abstractions::{
        process,
        rv::trace::c_text,
        rv::uapi::{
            self, rv_status_conn, rv_status_device, rv_status_gpu_cache, rv_status_job,
            rv_status_lane, rv_status_node, rv_status_params, rv_status_rank, rv_status_record,
        },
        shared::Shared,
    },
    rv_attachment::{Attachment, FileId},
    rv_clock::now,
    rv_conn::{Connection, LaneStats, Port, State, FAILURES, RECOVERIES},
    rv_device::Adapter,
    rv_job::{self, Job},
};
use kernel::{prelude::*, sync::atomic::Relaxed};

/// The series so far. Once it has outgrown the caller's buffer, it is only measured.
struct Series {
    bytes: KVVec<u8>,
    len: usize,
    room: usize,
}

impl Series {
    /// Adds the record that `make` builds around its header.
    fn add<T: IntoBytes>(
        &mut self,
        type_: u32,
        make: impl FnOnce(rv_status_record) -> T,
    ) -> Result {
        const { assert!(size_of::<T>() % 8 == 0) };
        self.len = self.len.saturating_add(size_of::<T>());
        if self.len <= self.room {
            let size = size_of::<T>() as u32;
            let mut record = make(rv_status_record { type_, size });
            self.bytes
                .extend_from_slice(uapi::bytes_of(&mut record), GFP_KERNEL_ACCOUNT)?;
        }
        Ok(())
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
        for file in files_of(files, Some(endpoint.serial)) {
            self.add_rank(uapi::RV_STATUS_RANK, file)?;
        }
        job.connections()?
            .iter()
            .try_for_each(|c| self.add_connection(c))
    }

    fn add_connection(&mut self, connection: &Connection) -> Result {
        let (rem_gid, rem_lid) = match connection.peer.id().port {
            Port::Gid(gid) => (gid.0, 0),
            Port::Lid(lid) => ([0; 16], lid),
        };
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

/// The only user whose jobs the caller may see, or `None` for all.
type View = Option<u32>;

fn is_shown(view: View, file: &Attachment) -> bool {
    view.is_none_or(|uid| uid == file.owner.uid())
}

impl File {
    /// Returns the length of the series.
    pub(super) fn status(&self, argument: UserPtr) -> Result<isize> {
        let input: rv_status_params = uapi::read(argument)?;
        if input.flags != 0 {
            return Err(EINVAL);
        }
        let mut series = Series {
            bytes: KVVec::new(),
            len: 0,
            room: input.size.min(i32::MAX as u32) as usize,
        };
        self.describe_node(&mut series)?;
        let len = i32::try_from(series.len).map_err(|_| EOVERFLOW)?;
        if series.len <= series.room {
            let buffer = UserPtr::from_addr(input.buffer as usize);
            uapi::write(buffer, series.bytes.as_slice())?;
        }
        Ok(len as isize)
    }

    fn describe_node(&self, series: &mut Series) -> Result {
        let view = (!process::is_network_admin()).then(process::uid);
        series.add(uapi::RV_STATUS_NODE, |record| rv_status_node {
            record,
            version: uapi::RV_STATUS_VERSION,
            all_users: view.is_none().into(),
            time_ns: now().as_nanos() as u64,
            recoveries: RECOVERIES.load(Relaxed),
            failures: FAILURES.load(Relaxed),
            ..Default::default()
        })?;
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
        for job in adapter.jobs(|job| view.is_none_or(|uid| uid == job.id.uid && is_local(job)))? {
            series.add_job(&job, &files)?;
        }
        Ok(())
    }
}
