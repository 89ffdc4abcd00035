// SPDX-License-Identifier: GPL-2.0

//! A job's completion queues. They cannot grow, so each serves a fixed number of lanes.
//!
//! The lanes of one connection are on different ones, so that several CPUs can serve one peer.

use super::{
    dispatch::{CqLanes, Dispatcher, EventBatch, MAX_LANES},
    Channel, LaneSize, Router, Vectors,
};
use crate::{
    abstractions::{
        lock::new_spinlock_bh,
        process::{self, MemoryCgroup},
        rdma::{cq::CompletionQueue, pd::ProtectionDomain, qp::QueuePair},
        shared::Shared,
    },
    rv_error::ExtResult,
    rv_quota::{Charge, Resource, UserQuota},
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

/// A number that loses nothing by being [`rounded`].
const PREFERRED_ENTRIES: u32 = (1 << 10) - 1;

/// What a user is charged for an entry of a queue. The driver does not tell.
const BYTES_PER_COMPLETION: usize = 128;
const BYTES_PER_REQUEST: usize = 256;

/// How many entries a driver makes when it is asked for `entries`.
fn rounded(entries: u32) -> usize {
    (entries as usize + 1).next_power_of_two()
}

type Cq = Shared<CompletionQueue<Dispatcher>>;

/// Reserves CQ entries for a job's lanes, and makes CQs as needed. Everything here sleeps.
#[pin_data]
pub(crate) struct CqPool {
    /// The CQs that have a lane and room for another, each with the number that its lanes have.
    #[pin]
    with_room: Mutex<KVec<(u8, Cq)>>,
    pd: Shared<ProtectionDomain>,
    size: LaneSize,
    lanes_per_cq: usize,
    router: Arc<Router>,
    vectors: Arc<Vectors>,
    numa_node: i32,
    memcg: Arc<MemoryCgroup>,
    quota: UserQuota,
}

impl CqPool {
    /// An empty pool for lanes of `size`, on the NUMA node and in the cgroup of the caller.
    pub(crate) fn new(
        pd: Shared<ProtectionDomain>,
        size: LaneSize,
        router: Arc<Router>,
        vectors: Arc<Vectors>,
        quota: UserQuota,
    ) -> Result<Arc<Self>> {
        let entries = PREFERRED_ENTRIES.min(pd.device().limits().cq_entries);
        let lanes = entries.checked_div(size.completions()).unwrap_or(1);
        let lanes_per_cq = (lanes as usize).clamp(1, MAX_LANES);
        let memcg = Arc::new(MemoryCgroup::current(), GFP_KERNEL_ACCOUNT)?;
        let pool = pin_init!(Self {
            with_room <- new_mutex!(KVec::new()),
            pd,
            size,
            lanes_per_cq,
            router,
            vectors,
            numa_node: process::numa_node(),
            memcg,
            quota,
        });
        Arc::pin_init(pool, GFP_KERNEL_ACCOUNT)
    }

    fn new_cq(&self) -> ExtResult<Cq> {
        let entries = self.size.completions() * self.lanes_per_cq as u32;
        let bytes = rounded(entries) * BYTES_PER_COMPLETION;
        let charge = self.quota.charge(Resource::QueueBytes, bytes)?;
        let vector = Vectors::least_used(&self.vectors, self.numa_node);
        let (device, number) = (self.pd.device(), vector.number);
        let dispatcher = Dispatcher {
            lanes: KBox::pin_init(new_spinlock_bh!(CqLanes::default()), GFP_KERNEL_ACCOUNT)?,
            router: self.router.clone(),
            memcg: self.memcg.clone(),
            can_batch: device.quirks().reports_completions_from_thread,
            _resources: (vector, charge),
        };
        let events = EventBatch::new()?;
        Ok(CompletionQueue::new(
            device, entries, number, dispatcher, events,
        )?)
    }

    /// Has a CQ keep room for all completions of `channel`, and report them to it.
    pub(crate) fn reserve(this: &Arc<Self>, channel: &Shared<Channel>) -> ExtResult<CqReservation> {
        let depth = this.size.depth();
        // Writes take memory only while they wait, but nothing else bounds how many may.
        let waiting = this.size.writes() as usize;
        let requests = rounded(depth.sends) + rounded(depth.receives) + waiting;
        let charge = this
            .quota
            .charge(Resource::QueueBytes, requests * BYTES_PER_REQUEST)?;
        let mut with_room = this.with_room.lock();
        with_room.retain(|(_, cq)| !cq.handler().lanes.lock().cq_failed);
        let cq = match with_room
            .iter()
            .rfind(|(lane, _)| *lane == channel.id.index)
        {
            Some((_, cq)) => cq.clone(),
            None => {
                let cq = this.new_cq()?;
                with_room.push((channel.id.index, cq.clone()), GFP_KERNEL_ACCOUNT)?;
                cq
            }
        };

        let mut lanes = cq.handler().lanes.lock();
        let slots = lanes.channels.iter_mut().take(this.lanes_per_cq).zip(0..);
        let mut free = slots.filter(|(slot, _)| slot.is_none());
        let (slot, tag) = free.next().ok_or(ENOMEM)?;
        *slot = Some(channel.clone());
        let is_full = free.next().is_none();
        drop(lanes);
        if is_full {
            with_room.retain(|(_, other)| !Shared::ptr_eq(other, &cq));
        }
        Ok(CqReservation {
            pool: this.clone(),
            cq,
            channel: channel.clone(),
            tag,
            _charge: charge,
        })
    }
}

/// A lane's entries in a CQ, on which it makes its QPs. Dropping sleeps.
pub(crate) struct CqReservation {
    pool: Arc<CqPool>,
    cq: Cq,
    channel: Shared<Channel>,
    tag: u8,
    _charge: Charge,
}

impl CqReservation {
    /// Gives the channel a QP in the RESET state.
    pub(crate) fn create_qp(&self) -> Result<QueuePair> {
        let (pool, lane) = (&self.pool, self.channel.lane.clone());
        let create = || QueuePair::new(&pool.pd, &self.cq, pool.size.depth(), self.tag, lane);
        let (qp, queues) = pool.memcg.charge(create)?;
        self.channel.install(queues);
        Ok(qp)
    }

    /// Whether every request has completed, and its event has been handed to its ring.
    pub(crate) fn is_drained(&self) -> bool {
        // The lock keeps out a batch that has retired requests but not yet delivered their events.
        let _lanes = self.cq.handler().lanes.lock();
        self.channel.is_idle()
    }

    /// Whether the CQ has overflowed or broken.
    pub(crate) fn has_failed(&self) -> bool {
        self.cq.handler().lanes.lock().cq_failed
    }
}

impl Drop for CqReservation {
    fn drop(&mut self) {
        let mut with_room = self.pool.with_room.lock();
        let mut lanes = self.cq.handler().lanes.lock();
        if let Some(slot) = lanes.channels.get_mut(usize::from(self.tag)) {
            *slot = None;
        }
        let taken = lanes.channels.iter().flatten().count();
        drop(lanes);
        if taken == 0 {
            with_room.retain(|(_, cq)| !Shared::ptr_eq(cq, &self.cq));
        } else if taken + 1 == self.pool.lanes_per_cq {
            // If this fails, the entries only stay unused.
            let _ = with_room.push((self.channel.id.index, self.cq.clone()), GFP_KERNEL);
        }
    }
}
