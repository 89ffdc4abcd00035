// SPDX-License-Identifier: GPL-2.0

//! STATUS.
//!
//! The records are gathered in kernel memory, with each lock held only to copy from under it. The
//! caller's buffer is written last, so a page fault there cannot hold up a job or a device.

use super::{attachment::Attachment, File};
use crate::{
    abstractions::{
        process,
        shared::Shared,
        uapi::{
            self, rv_status_device, rv_status_job, rv_status_lane, rv_status_node,
            rv_status_params, rv_status_rank, rv_status_record,
        },
    },
    rv_clock::now,
    rv_conn::History,
    rv_device::Adapter,
    rv_job::{self, Job},
};
use kernel::prelude::*;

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
            let (ring, owner) = (&file.sender.ring, &file.owner);
            let (held, overflow_cnt) = ring.held_and_lost();
            rv_status_rank {
                record,
                id: file.id.serial,
                comm: owner.name(),
                pid: owner.pid_for_caller(),
                uid: process::uid_for_caller(owner.uid()),
                rv_index: file.place.map_or(0, |place| place.index),
                held,
                overflow_cnt,
                cache: file.cache.stats(),
                events: ring.stats(),
            }
        })
    }

    fn add_job(&mut self, job: &Job, files: &[Shared<Attachment>]) -> Result {
        let endpoint = job.endpoint();
        self.add(uapi::RV_STATUS_JOB, |record| rv_status_job {
            record,
            id: endpoint.serial,
            loc_gid: endpoint.address.gid().0,
            uid: process::uid_for_caller(job.id().uid),
            q_depth: job.q_depth(),
            reconnect_timeout: endpoint.settings.reconnect_timeout,
            hb_interval: endpoint.settings.hb_interval,
            port_num: job.id().port.into(),
            num_conn: endpoint.settings.num_conn.into(),
        })?;
        for file in files_of(files, Some(endpoint.serial)) {
            self.add_rank(uapi::RV_STATUS_RANK, file)?;
        }
        for connection in job.connections()? {
            self.add(uapi::RV_STATUS_CONN, |record| connection.status(record))?;
            for lane in connection.lane_statuses() {
                self.add(uapi::RV_STATUS_LANE, |record| rv_status_lane {
                    record,
                    ..lane
                })?;
            }
        }
        Ok(())
    }
}

/// Those of `files` that are in the job with this serial number, or in none.
fn files_of(files: &[Shared<Attachment>], job: Option<u64>) -> impl Iterator<Item = &Attachment> {
    let files = files.iter().map(|file| &**file);
    files.filter(move |file| file.place.map(|place| place.job) == job)
}

/// Whose jobs the caller may see.
#[derive(Clone, Copy)]
enum View {
    All,
    User(u32),
}

impl View {
    fn shows_user(self, uid: u32) -> bool {
        match self {
            Self::All => true,
            Self::User(own) => own == uid,
        }
    }

    /// Containers often share a user ID, so a job's address must be the caller's too.
    fn shows_job(self, job: &Job) -> bool {
        self.shows_user(job.id().uid)
            && (matches!(self, Self::All)
                || rv_job::is_in_callers_namespace(&job.endpoint().address))
    }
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
        let view = match process::is_network_admin() {
            true => View::All,
            false => View::User(process::uid()),
        };
        let History {
            recoveries,
            failures,
        } = History::so_far();
        series.add(uapi::RV_STATUS_NODE, |record| rv_status_node {
            record,
            version: uapi::RV_STATUS_VERSION,
            all_users: matches!(view, View::All).into(),
            time_ns: now().as_nanos() as u64,
            recoveries,
            failures,
        })?;
        for (number, adapter) in self.node.visible_devices()? {
            self.describe_device(series, view, number, &adapter)?;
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
        let is_shown = |file: &Attachment| view.shows_user(file.owner.uid());
        let files = self.node.files_on(number, is_shown)?;
        for file in files_of(&files, None) {
            series.add_rank(uapi::RV_STATUS_CACHE, file)?;
        }
        for job in adapter.jobs(|job| view.shows_job(job))? {
            series.add_job(&job, &files)?;
        }
        Ok(())
    }
}
