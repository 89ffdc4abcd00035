// SPDX-License-Identifier: GPL-2.0

//! Events that wait for room in a ring, and what their lanes know of them.

use super::memory::RingEvent;
use crate::abstractions::{
    actor::Waker,
    lock::{new_spinlock_bh, SpinLockBh},
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{
        atomic::{Atomic, Full, Relaxed},
        Arc,
    },
};

/// How many events a ring holds back before it pushes back on their senders.
pub(super) const HOLD_LIMIT: u64 = 4096;

#[derive(Default)]
struct Counts {
    /// How many barriers have been set.
    epoch: u64,
    before_barrier: u32,
    since_barrier: u32,
}

/// The receive events of one lane that are being held back, in any ring.
#[pin_data]
pub(crate) struct Backlog {
    #[pin]
    counts: SpinLockBh<Counts>,
    /// Those that are behind [`HOLD_LIMIT`] others.
    excess: Atomic<u32>,
    lane: Waker,
}

impl Backlog {
    /// `lane` is woken when any of the answers below changes in a way that matters to it.
    pub(crate) fn new(lane: Waker) -> Result<Arc<Self>> {
        let backlog = pin_init!(Self {
            counts <- new_spinlock_bh!(Counts::default()),
            excess: Atomic::new(0),
            lane,
        });
        Arc::pin_init(backlog, GFP_KERNEL_ACCOUNT)
    }

    /// Whether all of the lane's events are in their rings.
    pub(crate) fn is_empty(&self) -> bool {
        let counts = self.counts.lock();
        counts.before_barrier == 0 && counts.since_barrier == 0
    }

    /// Sets the events that are held now apart from later ones.
    pub(crate) fn set_barrier(&self) {
        let counts = &mut *self.counts.lock();
        counts.epoch += 1;
        counts.before_barrier += core::mem::take(&mut counts.since_barrier);
    }

    /// Whether all events from before the last [`Self::set_barrier`] are in their rings.
    pub(crate) fn has_passed_barrier(&self) -> bool {
        self.counts.lock().before_barrier == 0
    }

    /// Whether the lane should stop taking writes from its peer.
    #[inline]
    pub(crate) fn is_backed_up(&self) -> bool {
        self.excess.load(Relaxed) != 0
    }
}

/// One event's share of a [`Backlog`].
struct BacklogEntry {
    backlog: Arc<Backlog>,
    epoch: u64,
    excess: bool,
}

impl BacklogEntry {
    fn new(backlog: &Arc<Backlog>, excess: bool) -> Self {
        if excess && backlog.excess.fetch_add(1, Full) == 0 {
            backlog.lane.wake();
        }
        let counts = &mut *backlog.counts.lock();
        counts.since_barrier += 1;
        Self {
            backlog: backlog.clone(),
            epoch: counts.epoch,
            excess,
        }
    }

    fn clear_excess(&mut self) {
        if core::mem::take(&mut self.excess) && self.backlog.excess.fetch_sub(1, Full) == 1 {
            self.backlog.lane.wake();
        }
    }
}

impl Drop for BacklogEntry {
    fn drop(&mut self) {
        self.clear_excess();
        let counts = &mut *self.backlog.counts.lock();
        let count = match self.epoch == counts.epoch {
            true => &mut counts.since_barrier,
            false => &mut counts.before_barrier,
        };
        *count -= 1;
        if *count == 0 {
            self.backlog.lane.wake();
        }
    }
}

struct Held {
    event: RingEvent,
    backlog: Option<BacklogEntry>,
}

/// Memory for events that may have to be held, set aside before their completions are taken.
pub(crate) struct HeldEventPool(KVec<RBTreeNodeReservation<u64, Held>>);

impl HeldEventPool {
    /// Storage for `count` spares, none of which is allocated yet.
    pub(crate) fn new(count: usize) -> Result<Self> {
        Ok(Self(KVec::with_capacity(count, GFP_KERNEL_ACCOUNT)?))
    }

    /// One spare, unless even waiting for memory does not help. Sleeps.
    pub(crate) fn one() -> Self {
        let mut spares = KVec::new();
        let _ = RBTreeNodeReservation::new(GFP_KERNEL).map(|spare| spares.push(spare, GFP_KERNEL));
        Self(spares)
    }

    /// How many there are.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Replaces those that have been used, as far as memory allows. Does not sleep.
    pub(crate) fn refill(&mut self) {
        let accounted = GFP_KERNEL_ACCOUNT & !GFP_KERNEL;
        while self.0.len() < self.0.capacity() {
            let Ok(spare) = RBTreeNodeReservation::new(GFP_ATOMIC | accounted | __GFP_NOWARN)
            else {
                return;
            };
            let _ = self.0.push_within_capacity(spare);
        }
    }
}

/// The events held for one ring, oldest first. Nothing here sleeps.
#[derive(Default)]
pub(super) struct Queue {
    events: RBTree<u64, Held>,
    first: u64,
    next: u64,
}

impl Queue {
    #[inline]
    pub(super) fn len(&self) -> u64 {
        self.next - self.first
    }

    /// Adds an event, from a lane if it has a `backlog`. Returns `false` if there is no spare.
    pub(super) fn push(
        &mut self,
        event: RingEvent,
        backlog: Option<&Arc<Backlog>>,
        pool: &mut HeldEventPool,
    ) -> bool {
        let Some(spare) = pool.0.pop() else {
            return false;
        };
        let backlog = backlog.map(|backlog| BacklogEntry::new(backlog, self.len() >= HOLD_LIMIT));
        let held = Held { event, backlog };
        self.events.insert(spare.into_node(self.next, held));
        self.next += 1;
        true
    }

    /// The oldest `count` events, or all if there are fewer.
    pub(super) fn oldest(&self, count: u32) -> impl Iterator<Item = RingEvent> + '_ {
        let events = self.events.values().map(|held| held.event);
        events.take(count as usize)
    }

    /// Forgets the oldest `count` events. Their lanes take that to mean that they are in the ring.
    pub(super) fn remove_oldest(&mut self, count: u32) {
        for _ in 0..self.len().min(count.into()) {
            self.events.remove(&self.first);
            let now_within_limit = self.events.get_mut(&(self.first + HOLD_LIMIT));
            if let Some(entry) = now_within_limit.and_then(|held| held.backlog.as_mut()) {
                entry.clear_excess();
            }
            self.first += 1;
        }
    }

    fn entries_of<'a>(
        &'a self,
        backlog: &'a Arc<Backlog>,
    ) -> impl Iterator<Item = &'a BacklogEntry> {
        let entries = self.events.values().filter_map(|e| e.backlog.as_ref());
        entries.filter(|entry| Arc::ptr_eq(&entry.backlog, backlog))
    }

    /// Whether any event came before the barrier of the lane with `backlog`.
    pub(super) fn is_behind_barrier(&self, backlog: &Arc<Backlog>) -> bool {
        let epoch = backlog.counts.lock().epoch;
        self.entries_of(backlog)
            .next()
            .is_some_and(|oldest| oldest.epoch != epoch)
    }

    /// Whether that lane waits for any event: at its barrier, or to receive again.
    pub(super) fn holds_up(&self, backlog: &Arc<Backlog>) -> bool {
        self.is_behind_barrier(backlog) || self.entries_of(backlog).any(|entry| entry.excess)
    }

    /// Keeps the events, but lets no lane wait for them.
    pub(super) fn release_lanes(&mut self) {
        self.events.values_mut().for_each(|e| e.backlog = None);
    }
}

#[cfg(CONFIG_INFINIBAND_RV_KUNIT_TEST)]
mod tests;
