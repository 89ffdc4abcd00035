// SPDX-License-Identifier: GPL-2.0

//! The data path: posting writes, and turning completions into events.
//!
//! Nothing on it sleeps or allocates, except for a write that has to wait for its QP, and an event
//! that finds its ring full.

mod barrier;
mod channel;
mod counters;
mod cq_pool;
mod credits;
mod dispatch;
mod fair_queue;
mod router;
mod send_queue;
mod size;
mod timing;
mod vectors;

pub(crate) use barrier::RankSet;
pub(crate) use channel::{Channel, Fault};
pub(crate) use counters::TrafficCounters;
pub(crate) use cq_pool::{CqPool, CqReservation};
pub(crate) use router::Router;
pub(crate) use size::LaneSize;
pub(crate) use vectors::Vectors;

use crate::{
    abstractions::{
        actor::Actor,
        rdma::{
            mr::Region,
            work_queues::{RdmaWrite, WriteSource},
        },
        shared::Shared,
    },
    rv_mr_cache::Source,
    rv_ring::Ring,
};
use channel::Refusal;
use core::ops::Deref;
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, AtomicFlag, Relaxed},
};
use send_queue::WaitingSlot;

/// Up to this length, a write costs the CPU more time than it takes a link.
const SHORT_WRITE: u32 = 4096;

/// What is kept of a write until it has completed.
pub(crate) struct WriteContext {
    pub(crate) source: Source,
    /// Where its event goes.
    pub(crate) ring: Actor<Ring>,
    pub(crate) wr_id: u64,
    /// The file's `rv_index`.
    pub(crate) sender: u32,
    pub(crate) immediate: u32,
}

impl WriteSource for WriteContext {
    #[inline]
    fn region(&self) -> Option<&Region> {
        self.source.region()
    }
}

/// A write to post.
pub(crate) type Write = RdmaWrite<WriteContext>;

/// Where some writes went.
pub(crate) struct Posted {
    /// How many, counted from the first. Never 0.
    pub(crate) writes: usize,
    pub(crate) lane: u8,
    /// The connection count of the only QP that can carry them.
    pub(crate) conn_count: u32,
}

/// The channels of a connection, in the order of their lanes.
pub(crate) struct Channels {
    channels: KVec<Shared<Channel>>,
    /// The lane to try first. Posts that race may take the same one, which does no harm.
    next: Atomic<u32>,
    /// A short write has found another rank's writes on the next lane.
    is_contended: AtomicFlag,
}

impl Channels {
    /// None yet, with room for `count`.
    pub(crate) fn with_capacity(count: usize) -> Result<Self> {
        Ok(Self {
            channels: KVec::with_capacity(count, GFP_KERNEL_ACCOUNT)?,
            next: Atomic::new(0),
            is_contended: AtomicFlag::new(false),
        })
    }

    /// Adds the next lane's.
    pub(crate) fn push(&mut self, channel: Shared<Channel>) -> Result {
        Ok(self.channels.push_within_capacity(channel)?)
    }

    /// The lane that `sender` keeps to with a write of `len` bytes, if it does.
    ///
    /// Short writes gain little from more QPs, so ranks that have met stay out of each other's.
    #[inline]
    pub(crate) fn own_lane(&self, sender: u32, len: u32) -> Option<usize> {
        if len > SHORT_WRITE {
            return None;
        }
        if !self.is_contended.load(Relaxed) {
            let next = self.get(self.next.load(Relaxed) as usize)?;
            if !next.is_used_by_another(sender) {
                return None;
            }
            self.is_contended.store(true, Relaxed);
        }
        (sender as usize).checked_rem(self.len())
    }

    /// Posts one or more of `writes` as one chain on the next lane whose QP has room. If none has,
    /// the first waits, where `sender` has least waiting. `EINVAL` for no write. An `own_lane` is
    /// used whenever it can be, even if that means waiting.
    ///
    /// They are taken only by that lane, under its lock.
    #[inline]
    pub(crate) fn post(
        &self,
        sender: u32,
        own_lane: Option<usize>,
        mut writes: impl Iterator<Item = Write>,
    ) -> Result<Posted> {
        let mut lane = own_lane.unwrap_or_else(|| self.next.load(Relaxed) as usize);
        let mut slot = None;
        // With a slot no lane is busy, so this goes round at most twice.
        loop {
            let (mut error, mut least_busy) = (EINVAL, None);
            for _ in 0..self.len() {
                let (tried, channel) = (lane, self.get(lane).ok_or(EINVAL)?);
                let result = channel.post(sender, &mut writes, &mut slot);
                lane = if lane + 1 < self.len() { lane + 1 } else { 0 };
                match result {
                    Ok(_) | Err(Refusal::Failed) => {
                        if own_lane.is_none() {
                            self.next.store(lane as u32, Relaxed);
                        }
                        return result.map_err(|_| EIO);
                    }
                    Err(Refusal::BadWrite(error)) => return Err(error),
                    Err(Refusal::Busy(bytes)) if least_busy.is_none_or(|(b, _)| bytes < b) => {
                        least_busy = Some((bytes, tried));
                        if own_lane == Some(tried) {
                            break;
                        }
                    }
                    Err(Refusal::NotNow) => error = EAGAIN,
                    Err(Refusal::Full) if error != EAGAIN => error = ENOMEM,
                    Err(Refusal::Busy(_) | Refusal::Full | Refusal::NeverConnected) => {}
                }
            }
            (_, lane) = least_busy.ok_or(error)?;
            slot = Some(WaitingSlot::new(GFP_KERNEL_ACCOUNT)?);
        }
    }
}

impl Deref for Channels {
    type Target = [Shared<Channel>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.channels
    }
}
