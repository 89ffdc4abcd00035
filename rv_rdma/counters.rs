// SPDX-License-Identifier: GPL-2.0

//! What a lane's data path counts.

use super::timing::WriteTimes;
use crate::abstractions::rdma::cq::Status;

/// What has become of one kind of send.
#[derive(Clone, Copy, Default)]
pub(crate) struct SendCounters {
    pub(crate) posted: u64,
    /// By the driver.
    pub(crate) refused: u64,
    pub(crate) succeeded: u64,
    pub(crate) failed: u64,
}

impl SendCounters {
    /// Those that have been posted and have not ended.
    #[inline]
    pub(crate) fn in_flight(&self) -> u64 {
        self.posted - self.succeeded - self.failed
    }

    #[inline]
    pub(super) fn count_end(&mut self, status: Status) {
        match status {
            Status::SUCCESS => self.succeeded += 1,
            _ => self.failed += 1,
        }
    }
}

/// A lane's traffic, over all of its QPs.
#[derive(Clone, Copy, Default)]
pub(crate) struct TrafficCounters {
    pub(crate) writes: SendCounters,
    pub(crate) heartbeats: SendCounters,
    pub(crate) bytes_posted: u64,
    pub(crate) writes_received: u64,
    pub(crate) bytes_received: u64,
    pub(crate) heartbeats_received: u64,
    pub(crate) receives_failed: u64,
    pub(crate) write_times: WriteTimes,
}
