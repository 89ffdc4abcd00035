// SPDX-License-Identifier: GPL-2.0

//! A job's table from `rv_index` to ring.

use super::RankSet;
use crate::{
    abstractions::{
        actor::Actor,
        lock::{new_spinlock_bh, SpinLockBh},
    },
    rv_error::{ExtResult, Obstacle},
    rv_ring::{Backlog, Ring},
};
use kernel::{prelude::*, sync::Arc, time::Delta};

/// The `rv_index` in a write's immediate data.
#[inline]
pub(super) fn index_of(immediate: u32, index_bits: u8) -> usize {
    ((u64::from(immediate) << index_bits) >> u32::BITS) as usize
}

struct Ranks {
    rings: KVVec<Option<Actor<Ring>>>,
    count: usize,
    /// Where the search for a free index starts, so that each is reused as late as possible.
    next: usize,
}

/// Finds the file that a peer's write is for.
#[pin_data]
pub(crate) struct Router {
    #[pin]
    ranks: SpinLockBh<Ranks>,
    pub(super) index_bits: u8,
}

impl Router {
    /// An empty table for indexes of `index_bits`, at most `RV_MAX_INDEX_BITS`.
    pub(crate) fn new(index_bits: u8) -> Result<Arc<Self>> {
        let rings = KVVec::from_elem(None, 1 << index_bits, GFP_KERNEL_ACCOUNT)?;
        let router = pin_init!(Self {
            ranks <- new_spinlock_bh!(Ranks {
                rings,
                count: 0,
                next: 0,
            }),
            index_bits,
        });
        Arc::pin_init(router, GFP_KERNEL_ACCOUNT)
    }

    /// Gives `ring` an index. `ENOMEM` if all are taken.
    pub(crate) fn join(&self, ring: &Actor<Ring>) -> ExtResult<u32> {
        let ranks = &mut *self.ranks.lock();
        let mask = (1 << self.index_bits) - 1;
        let mut indexes = (0..=mask).map(|step| (ranks.next + step) & mask);
        let is_free = |index: &usize| ranks.rings.get(*index).is_some_and(Option::is_none);
        let index = indexes.find(is_free).ok_or_else(|| {
            let message = "the job would have more ranks on this node than index_bits allows";
            Obstacle::OwnLimit
                .error(ENOMEM, message)
                .above(mask + 2, mask + 1)
        })?;
        *ranks.rings.get_mut(index).ok_or(ENOMEM)? = Some(ring.clone());
        ranks.count += 1;
        ranks.next = index + 1;
        Ok(index as u32)
    }

    /// Frees an index.
    pub(crate) fn leave(&self, index: u32) {
        let ranks = &mut *self.ranks.lock();
        let ring = ranks.rings.get_mut(index as usize).and_then(Option::take);
        ranks.count -= usize::from(ring.is_some());
    }

    /// How many indexes are taken.
    pub(crate) fn count(&self) -> usize {
        self.ranks.lock().count
    }

    #[inline]
    pub(super) fn ring(&self, index: usize) -> Option<Actor<Ring>> {
        self.ranks.lock().rings.get(index)?.clone()
    }

    /// The ranks that have events behind the barrier of the lane with `backlog`.
    pub(crate) fn ranks_behind(&self, backlog: &Arc<Backlog>) -> RankSet {
        let mut behind = RankSet::default();
        for index in 0..usize::from(!backlog.has_passed_barrier()) << self.index_bits {
            if self
                .ring(index)
                .is_some_and(|ring| ring.is_behind_barrier(backlog))
            {
                behind.insert(index);
            }
        }
        behind
    }

    /// Applies [`Ring::cut_off_if_stalled`] to each ring, and yields the indexes that it cut off.
    ///
    /// A rank that is alone in its job holds up nobody else, and is left alone.
    pub(crate) fn cut_off_stalled<'a>(
        &'a self,
        backlog: &'a Arc<Backlog>,
        stall_limit: Delta,
    ) -> impl Iterator<Item = usize> + 'a {
        let indexes = usize::from(self.count() > 1) << self.index_bits;
        (0..indexes).filter(move |index| {
            let ring = self.ring(*index);
            ring.is_some_and(|ring| ring.cut_off_if_stalled(backlog, stall_limit))
        })
    }
}
