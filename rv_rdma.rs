// SPDX-License-Identifier: GPL-2.0

//! The data path: posting writes, and turning completions into events.
//!
//! Nothing on it sleeps or allocates, except that an event which finds its ring full uses up a
//! spare.

mod channel;
mod counters;
mod cq_pool;
mod credits;
mod dispatch;
mod grace;
mod router;
mod size;
mod vectors;

pub(crate) use channel::{Channel, Fault};
pub(crate) use cq_pool::{CqPool, Seat};
pub(crate) use grace::Grace;
pub(crate) use router::Router;
pub(crate) use size::Size;
pub(crate) use vectors::Vectors;

use crate::{
    abstractions::{actor::Actor, shared::Shared},
    rv_mr_cache::{Entries, Store},
    rv_ring::Ring,
};
use channel::Refusal;
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// What a write in flight needs of the file that posted it.
pub(crate) struct Sender {
    pub(crate) ring: Actor<Ring>,
    pub(crate) store: Actor<Store>,
}

/// A write that a process has asked for. None of it is trusted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Write {
    pub(crate) mr_handle: u64,
    pub(crate) local_address: u64,
    pub(crate) remote_address: u64,
    pub(crate) wr_id: u64,
    pub(crate) len: u32,
    pub(crate) remote_key: u32,
    pub(crate) immediate: u32,
}

/// Where some writes went.
pub(crate) struct Posted {
    /// How many, counted from the first. Never 0.
    pub(crate) writes: usize,
    pub(crate) lane: u8,
    /// The connection count of the QP that has them.
    pub(crate) conn_count: u32,
}

/// The lanes of a connection, as those who post see them.
pub(crate) struct Link {
    channels: KVec<Shared<Channel>>,
    /// The lane to try first. Posts that race may take the same one, which does no harm.
    turn: Atomic<u32>,
}

impl Link {
    /// Takes the channels in the order of their lanes.
    pub(crate) fn new(channels: KVec<Shared<Channel>>) -> Self {
        Self {
            channels,
            turn: Atomic::new(0),
        }
    }

    /// The channels, in the order of their lanes.
    #[inline]
    pub(crate) fn channels(&self) -> &[Shared<Channel>] {
        &self.channels
    }

    /// Posts one or more of `writes`, from the first on, as one chain on the next lane with room.
    ///
    /// `entries` are those of the sender's store.
    #[inline]
    pub(crate) fn post(
        &self,
        sender: &Shared<Sender>,
        entries: &mut Entries,
        writes: &[Write],
    ) -> Result<Posted> {
        if sender.ring.is_backed_up() {
            return Err(EAGAIN);
        }
        let mut refusal = Refusal::NeverConnected;
        let mut lane = self.turn.load(Relaxed) as usize;
        for _ in 0..self.channels.len() {
            let channel = self.channels.get(lane).ok_or(EINVAL)?;
            let next = if lane + 1 < self.channels.len() {
                lane + 1
            } else {
                0
            };
            match channel.post(sender, entries, writes)? {
                Ok((writes, conn_count)) => {
                    self.turn.store(next as u32, Relaxed);
                    return Ok(Posted {
                        writes,
                        lane: lane as u8,
                        conn_count,
                    });
                }
                Err(Refusal::Failed) => {
                    self.turn.store(next as u32, Relaxed);
                    return Err(EIO);
                }
                Err(other) => refusal = refusal.max(other),
            }
            lane = next;
        }
        Err(match refusal {
            Refusal::NeverConnected => EINVAL,
            Refusal::Full => ENOMEM,
            Refusal::NotNow => EAGAIN,
            Refusal::Failed => EIO,
        })
    }
}
