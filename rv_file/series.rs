// SPDX-License-Identifier: GPL-2.0

//! The series of records with which STATUS, HISTORY and WATCH answer.
//!
//! The records are gathered in kernel memory, with each lock held only to copy from under it. The
//! caller's buffer is written last, so a page fault there cannot hold up a job or a device.

use crate::{
    abstractions::rv::uapi::{self, rv_status_node, rv_status_params, rv_status_record},
    rv_clock::now,
    rv_history::{FaultTotals, View},
    rv_pinned,
};
use kernel::prelude::*;

/// The series so far. Once it has outgrown the caller's buffer, it is only measured.
pub(super) struct Series {
    bytes: KVVec<u8>,
    len: usize,
    room: usize,
    buffer: UserPtr,
    /// The caller's.
    pub(super) view: View,
}

impl Series {
    /// Starts the answer to a call with the node's record.
    pub(super) fn new(argument: UserPtr, totals: &FaultTotals) -> Result<Self> {
        let input: rv_status_params = uapi::read(argument)?;
        if input.flags != 0 {
            return Err(EINVAL);
        }
        let view = View::current();
        let mut series = Self {
            bytes: KVVec::new(),
            len: 0,
            room: input.size.min(i32::MAX as u32) as usize,
            buffer: UserPtr::from_addr(input.buffer as usize),
            view,
        };
        series.add(uapi::RV_STATUS_NODE, |record| rv_status_node {
            record,
            version: uapi::RV_STATUS_VERSION,
            all_users: view.is_all().into(),
            time_ns: now().as_nanos() as u64,
            recoveries: totals.by_kind.iter().map(|c| c.recoveries.count).sum(),
            failures: totals.by_kind.iter().map(|c| c.failures.count).sum(),
            killed_ranks: totals.killed_ranks,
            mr_user_limit: rv_pinned::user_limit().unwrap_or(0) as u64,
        })?;
        Ok(series)
    }

    /// The size of the caller's buffer.
    pub(super) fn room(&self) -> usize {
        self.room
    }

    /// Adds the record that `make` builds around its header.
    pub(super) fn add<T: IntoBytes>(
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

    /// Stores it if it fits, and returns its length.
    pub(super) fn finish(self) -> Result<isize> {
        let len = i32::try_from(self.len).map_err(|_| EOVERFLOW)?;
        if self.len <= self.room {
            uapi::write(self.buffer, self.bytes.as_slice())?;
        }
        Ok(len as isize)
    }
}
