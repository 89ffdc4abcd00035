// SPDX-License-Identifier: GPL-2.0

//! Events that wait for room in a ring, and what their lanes know of them.

use super::memory::RingEvent;
use crate::abstractions::actor::Waker;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed},
        Arc,
    },
};

/// How many events a ring holds back before it pushes back on their senders.
pub(super) const HOLD_LIMIT: u64 = 4096;

/// The receive events of one lane that are being held back, in any ring.
pub(crate) struct Backlog {
    held: Atomic<u32>,
    /// Those of them that are behind [`HOLD_LIMIT`] others.
    excess: Atomic<u32>,
    lane: Waker,
}

impl Backlog {
    /// `lane` is woken when either of the two answers below changes in a way that matters to it.
    pub(crate) fn new(lane: Waker) -> Result<Arc<Self>> {
        let backlog = Self {
            held: Atomic::new(0),
            excess: Atomic::new(0),
            lane,
        };
        Ok(Arc::new(backlog, GFP_KERNEL_ACCOUNT)?)
    }

    /// Whether all of the lane's events are in their rings.
    pub(crate) fn is_empty(&self) -> bool {
        self.held.load(Acquire) == 0
    }

    /// Whether the lane should stop taking writes from its peer.
    #[inline]
    pub(crate) fn is_excessive(&self) -> bool {
        self.excess.load(Relaxed) != 0
    }

    fn count_down(&self, count: &Atomic<u32>) {
        if count.fetch_sub(1, Full) == 1 {
            self.lane.wake();
        }
    }
}

/// One event's share of a [`Backlog`].
struct BacklogEntry {
    backlog: Arc<Backlog>,
    excess: bool,
}

impl BacklogEntry {
    fn new(backlog: &Arc<Backlog>, excess: bool) -> Self {
        backlog.held.add(1, Relaxed);
        if excess && backlog.excess.fetch_add(1, Full) == 0 {
            backlog.lane.wake();
        }
        Self {
            backlog: backlog.clone(),
            excess,
        }
    }

    fn clear_excess(&mut self) {
        if core::mem::take(&mut self.excess) {
            self.backlog.count_down(&self.backlog.excess);
        }
    }
}

impl Drop for BacklogEntry {
    fn drop(&mut self) {
        self.clear_excess();
        self.backlog.count_down(&self.backlog.held);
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

    /// Whether any event is from the lane with `backlog` and, if `only_excess`, past the limit.
    pub(super) fn has_from(&self, backlog: &Arc<Backlog>, only_excess: bool) -> bool {
        let mut entries = self.events.values().filter_map(|e| e.backlog.as_ref());
        entries.any(|r| Arc::ptr_eq(&r.backlog, backlog) && (r.excess || !only_excess))
    }

    /// Keeps the events, but lets no lane wait for them.
    pub(super) fn release_lanes(&mut self) {
        self.events.values_mut().for_each(|e| e.backlog = None);
    }
}
