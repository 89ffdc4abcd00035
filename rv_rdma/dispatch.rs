// SPDX-License-Identifier: GPL-2.0

//! Handling a completion queue's batches: first lane by lane, then ring by ring.

use super::{
    router::{index_of, Router},
    vectors::Vector,
    Channel, WriteContext,
};
use crate::{
    abstractions::{
        actor::Actor,
        lock::SpinLockBh,
        process::MemoryCgroup,
        rdma::cq::{Handler, Status, Urgency, WorkCompletion, BATCH},
        shared::Shared,
    },
    rv_quota::Charge,
    rv_ring::{EventKind, HeldEventPool, Reader, Ring, RingEvent},
};
use core::mem::take;
use kernel::{prelude::*, sync::Arc};

/// The most lanes on one completion queue.
pub(super) const MAX_LANES: usize = 16;

/// This many completions after one report of the driver count as a burst.
const BURST: usize = 3;

/// Gives back the source of a write, so that whoever reads the event finds its cache entry free.
#[inline]
fn finish(write: WriteContext, conn_handle: u64, status: Status) -> (Actor<Ring>, RingEvent) {
    let wr_id = write.wr_id;
    let event = RingEvent {
        kind: EventKind::Sent { wr_id, status },
        conn_handle,
        len: write.source.len(),
    };
    (write.ring, event)
}

/// Ends a write that no completion will come for. Sleeps.
pub(super) fn deliver_flushed(write: WriteContext, conn_handle: u64) {
    let (ring, event) = finish(write, conn_handle, Status::FLUSHED);
    Ring::deliver(
        &ring,
        [(event, None)].into_iter(),
        &mut HeldEventPool::one(),
    );
}

struct Received {
    immediate: u32,
    len: u32,
    tag: u8,
}

/// The events of one batch. Each list has room for all of them.
pub(super) struct EventBatch {
    sent: KVec<(Actor<Ring>, RingEvent)>,
    received: KVec<Received>,
    pool: HeldEventPool,
    /// Some ring that got events still had earlier ones.
    has_unread: bool,
}

impl EventBatch {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            sent: KVec::with_capacity(BATCH, GFP_KERNEL_ACCOUNT)?,
            received: KVec::with_capacity(BATCH, GFP_KERNEL_ACCOUNT)?,
            pool: HeldEventPool::new(BATCH)?,
            has_unread: false,
        })
    }

    #[inline]
    pub(super) fn push_sent(&mut self, write: WriteContext, conn_handle: u64, status: Status) {
        let _ = self
            .sent
            .push_within_capacity(finish(write, conn_handle, status));
    }

    #[inline]
    pub(super) fn push_received(&mut self, tag: u8, immediate: u32, len: u32) {
        let _ = self.received.push_within_capacity(Received {
            immediate,
            len,
            tag,
        });
    }

    #[inline]
    fn deliver_sent(&mut self) {
        for run in self.sent.chunk_by(|a, b| Actor::ptr_eq(&a.0, &b.0)) {
            let Some((ring, _)) = run.first() else {
                continue;
            };
            let events = run.iter().map(|(_, event)| (*event, None));
            self.has_unread |= Ring::deliver(ring, events, &mut self.pool) == Reader::HasUnread;
        }
        self.sent.clear();
    }

    #[inline]
    fn deliver_received(&mut self, router: &Router, lanes: &CqLanes) {
        let index = |received: &Received| index_of(received.immediate, router.index_bits);
        for run in self.received.chunk_by(|a, b| index(a) == index(b)) {
            let Some(ring) = run.first().and_then(|first| router.ring(index(first))) else {
                continue;
            };
            let events = run.iter().filter_map(
                |&Received {
                     immediate,
                     len,
                     tag,
                 }| {
                    let channel = lanes.get(tag)?;
                    let event = RingEvent {
                        kind: EventKind::Received { immediate },
                        conn_handle: channel.id.conn_handle,
                        len,
                    };
                    Some((event, Some(channel.backlog())))
                },
            );
            self.has_unread |= Ring::deliver(&ring, events, &mut self.pool) == Reader::HasUnread;
        }
        self.received.clear();
    }
}

/// The lanes of one completion queue. A request's tag is its lane's index here.
#[derive(Default)]
pub(super) struct CqLanes {
    pub(super) channels: [Option<Shared<Channel>>; MAX_LANES],
    pub(super) cq_failed: bool,
}

impl CqLanes {
    #[inline]
    fn get(&self, tag: u8) -> Option<&Channel> {
        self.channels.get(usize::from(tag))?.as_deref()
    }
}

/// The handler of one completion queue.
pub(super) struct Dispatcher {
    /// Held for the whole of a batch.
    pub(super) lanes: Pin<KBox<SpinLockBh<CqLanes>>>,
    pub(super) router: Arc<Router>,
    pub(super) memcg: Arc<MemoryCgroup>,
    /// The device's `reports_completions_from_thread`.
    pub(super) can_batch: bool,
    pub(super) _resources: (Vector, Charge),
}

impl Handler for Dispatcher {
    type Scratch = EventBatch;

    /// A completion stays in the queue until there is memory to hold its event back.
    #[inline]
    fn capacity(&self, events: &mut EventBatch) -> usize {
        if events.pool.len() < BATCH {
            self.memcg.charge(|| events.pool.refill());
        }
        events.pool.len()
    }

    /// The next batch may gather unless a rank seems to be waiting for it.
    #[inline]
    fn completed(
        &self,
        events: &mut EventBatch,
        batch: &mut [WorkCompletion],
        earlier: usize,
    ) -> Urgency {
        let lanes = self.lanes.lock();
        for run in batch.chunk_by_mut(|a, b| a.tag() == b.tag()) {
            if let Some(channel) = run.first().and_then(|first| lanes.get(first.tag())) {
                channel.complete(run, events);
            }
        }
        events.deliver_sent();
        events.deliver_received(&self.router, &lanes);
        let is_busy = take(&mut events.has_unread) || earlier + batch.len() >= BURST;
        match self.can_batch && is_busy {
            true => Urgency::Batched,
            false => Urgency::AtOnce,
        }
    }

    fn failed(&self) {
        let mut lanes = self.lanes.lock();
        lanes.cq_failed = true;
        lanes.channels.iter().flatten().for_each(|c| c.lane.wake());
    }
}
