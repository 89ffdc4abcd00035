// SPDX-License-Identifier: GPL-2.0

//! A job's completion queues. They cannot grow, so each has seats for a fixed number of lanes.

use super::{
    dispatch::{Dispatcher, Outbox, SEATS},
    Channel, Router, Size, Vectors,
};
use crate::{
    abstractions::{
        process::{self, MemoryCgroup},
        rdma::{cq::CompletionQueue, pd::ProtectionDomain, qp::QueuePair, work_queues::WorkQueues},
        shared::Shared,
    },
    rv_quota::{Account, Charge, Resource},
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

/// A number that loses nothing by being [`rounded`].
const PREFERRED_ENTRIES: u32 = (1 << 13) - 1;

/// What a user is charged for an entry of a queue. The driver does not tell.
const BYTES_PER_COMPLETION: usize = 128;
const BYTES_PER_REQUEST: usize = 256;

/// How many entries a driver makes when it is asked for `entries`.
fn rounded(entries: u32) -> usize {
    (entries as usize + 1).next_power_of_two()
}

type Queue = Shared<CompletionQueue<Dispatcher>>;

/// Seats a job's lanes, and makes queues as they are needed. Everything here sleeps.
#[pin_data]
pub(crate) struct CqPool {
    /// The queues that have both a lane and a free seat.
    #[pin]
    vacant: Mutex<KVec<Queue>>,
    pd: Shared<ProtectionDomain>,
    size: Size,
    seats: usize,
    router: Arc<Router>,
    vectors: Arc<Vectors>,
    numa_node: i32,
    memcg: Arc<MemoryCgroup>,
    account: Account,
}

impl CqPool {
    /// An empty pool for lanes of `size`, on the NUMA node and in the cgroup of the caller.
    pub(crate) fn new(
        pd: Shared<ProtectionDomain>,
        size: Size,
        router: Arc<Router>,
        vectors: Arc<Vectors>,
        account: Account,
    ) -> Result<Arc<Self>> {
        let entries = PREFERRED_ENTRIES.min(pd.device().limits().cq_entries);
        let seats = entries.checked_div(size.completions()).unwrap_or(1);
        let seats = (seats as usize).clamp(1, SEATS);
        let memcg = Arc::new(MemoryCgroup::current(), GFP_KERNEL_ACCOUNT)?;
        let pool = pin_init!(Self {
            vacant <- new_mutex!(KVec::new()),
            pd,
            size,
            seats,
            router,
            vectors,
            numa_node: process::numa_node(),
            memcg,
            account,
        });
        Arc::pin_init(pool, GFP_KERNEL_ACCOUNT)
    }

    fn new_queue(&self) -> Result<Queue> {
        let entries = self.size.completions() * self.seats as u32;
        let bytes = rounded(entries) * BYTES_PER_COMPLETION;
        let charge = self.account.charge(Resource::QueueBytes, bytes)?;
        let vector = Vectors::least_used(&self.vectors, self.numa_node);
        let number = vector.number();
        let dispatcher = Dispatcher::new(self.router.clone(), self.memcg.clone(), vector, charge)?;
        CompletionQueue::new(
            self.pd.device(),
            entries,
            number,
            dispatcher,
            Outbox::new()?,
        )
    }

    /// Finds a seat for `channel`.
    pub(crate) fn seat(this: &Arc<Self>, channel: &Shared<Channel>) -> Result<Seat> {
        let depth = this.size.depth();
        let bytes = (rounded(depth.sends) + rounded(depth.receives)) * BYTES_PER_REQUEST;
        let charge = this.account.charge(Resource::QueueBytes, bytes)?;
        let mut vacant = this.vacant.lock();
        vacant.retain(|queue| !queue.handler().seats.lock().queue_failed);
        if vacant.is_empty() {
            vacant.push(this.new_queue()?, GFP_KERNEL_ACCOUNT)?;
        }
        let queue = vacant.last().ok_or(ENOMEM)?.clone();

        let mut seats = queue.handler().seats.lock();
        let places = seats.channels.iter_mut().take(this.seats).zip(0..);
        let mut free = places.filter(|(place, _)| place.is_none());
        let (place, tag) = free.next().ok_or(ENOMEM)?;
        *place = Some(channel.clone());
        let is_full = free.next().is_none();
        drop(seats);
        if is_full {
            vacant.pop();
        }
        Ok(Seat {
            pool: this.clone(),
            queue,
            channel: channel.clone(),
            tag,
            _charge: charge,
        })
    }
}

/// A lane's share of a completion queue, on which it makes its QPs. Dropping sleeps.
pub(crate) struct Seat {
    pool: Arc<CqPool>,
    queue: Queue,
    channel: Shared<Channel>,
    tag: u16,
    _charge: Charge,
}

impl Seat {
    /// Gives the channel a QP in the RESET state.
    pub(crate) fn create_qp(&self) -> Result<Shared<QueuePair>> {
        let (depth, lane) = (self.channel.size().depth(), self.channel.lane().clone());
        let create = || WorkQueues::new(&self.pool.pd, &self.queue, depth, self.tag, lane);
        let queues = self.pool.memcg.charge(create)?;
        let qp = queues.qp().clone();
        self.channel.install(queues);
        Ok(qp)
    }

    /// Whether every request has completed, and its event has been handed to its ring.
    pub(crate) fn is_drained(&self) -> bool {
        // The lock keeps out a batch that has retired requests but not yet delivered their events.
        let _seats = self.queue.handler().seats.lock();
        self.channel.is_idle()
    }

    /// Destroys the QP, to which the caller must hold no reference. Every write gets its event.
    pub(crate) fn destroy_qp(&self) {
        self.channel.destroy_queues();
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.destroy_qp();
        let mut vacant = self.pool.vacant.lock();
        let mut seats = self.queue.handler().seats.lock();
        if let Some(place) = seats.channels.get_mut(usize::from(self.tag)) {
            *place = None;
        }
        let taken = seats.channels.iter().flatten().count();
        drop(seats);
        if taken == 0 {
            vacant.retain(|queue| !Shared::ptr_eq(queue, &self.queue));
        } else if taken + 1 == self.pool.seats {
            // If this fails, the seat only stays empty.
            let _ = vacant.push(self.queue.clone(), GFP_KERNEL);
        }
    }
}
