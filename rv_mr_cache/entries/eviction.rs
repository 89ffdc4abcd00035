// SPDX-License-Identifier: GPL-2.0

//! Which entries go, and what is known of them until they have been released.
//!
//! Nothing here depends on where an entry's pages come from.

use super::{Entries, EntryState};
use crate::{
    abstractions::{interval_tree::Interval, rv::trace, shared::Shared},
    rv_error::{ExtError, ExtResult, Obstacle},
    rv_mr_cache::mr::Mr,
    rv_table::SlotId,
};
use kernel::prelude::*;

/// The most entries in one cache.
const MAX_ENTRIES: u32 = 1 << 18;
/// The most mappings among them. Small ones could otherwise use up the owner's `vm.max_map_count`.
const MAX_MAPPINGS: u32 = 1 << 10;

/// An entry that has left the table. Whoever has it releases its MR, and then says so.
pub(crate) struct Victim {
    pub(crate) id: SlotId,
    pub(crate) range: Interval,
    pub(crate) mr: Shared<Mr>,
}

/// Some entries.
#[derive(Clone, Copy, Default)]
pub(crate) struct Amount {
    pub(crate) bytes: u64,
    pub(crate) count: u64,
}

impl Amount {
    pub(crate) fn add(&mut self, range: Interval) {
        self.bytes = self.bytes.saturating_add(range.len() as u64);
        self.count += 1;
    }
}

impl Entries {
    fn fits_beside(&self, range: Interval, bytes: u64, count: u32) -> bool {
        let limit = u64::from(self.counters.limit_cache_size) << 20;
        bytes.saturating_add(range.len() as u64) <= limit && count < MAX_ENTRIES
    }

    /// Whether an entry for `range` fits now.
    pub(crate) fn has_room_for(&self, range: Interval) -> bool {
        self.fits_beside(range, self.counters.cache_size, self.counters.count)
    }

    /// Whether it would fit without the idle entries.
    pub(crate) fn could_make_room_for(&self, range: Interval) -> bool {
        self.fits_beside(range, self.counters.inuse_bytes, self.counters.inuse)
    }

    /// Refuses, and counts, a range for which it could not make room.
    pub(crate) fn admit(&mut self, range: Interval) -> ExtResult {
        let could_fit = self.could_make_room_for(range);
        self.counters.full += u64::from(!could_fit);
        could_fit
            .then_some(())
            .ok_or_else(|| self.no_room_for(range))
    }

    /// The error for a range for which it could not make room.
    #[cold]
    pub(crate) fn no_room_for(&self, range: Interval) -> ExtError {
        let (counters, len) = (&self.counters, range.len() as u64);
        let limit = u64::from(counters.limit_cache_size) << 20;
        if len > limit {
            let message =
                "the range has more bytes than the whole cache (mr_cache_size, or gpu_cache_size)";
            Obstacle::CacheSize.error(ENOMEM, message).above(len, limit)
        } else if counters.inuse >= MAX_ENTRIES {
            let error =
                Obstacle::OwnLimit.error(ENOMEM, "the cache would have too many entries in use");
            error.above(MAX_ENTRIES + 1, MAX_ENTRIES)
        } else {
            let message = "more bytes would be in use than the cache holds (mr_cache_size, or gpu_cache_size)";
            let error = Obstacle::CacheInUse.error(ENOMEM, message);
            error.above(counters.inuse_bytes.saturating_add(len), limit)
        }
    }

    /// The entries that are idle, dead or being released.
    pub(crate) fn reclaimable(&self) -> Amount {
        let counters = &self.counters;
        Amount {
            bytes: self.leaving.bytes + counters.cache_size - counters.inuse_bytes,
            count: self.leaving.count + u64::from(counters.count - counters.inuse),
        }
    }

    /// Takes an entry without references out of use.
    fn retire(&mut self, id: SlotId, is_evicted: bool) -> Option<()> {
        let (_, entry) = self.table.get(id)?;
        let (state, range, older, newer) = (entry.state, entry.range, entry.older, entry.newer);
        if state != EntryState::Invalidated {
            self.unlink_idle(older, newer);
        }
        self.counters.count -= 1;
        self.counters.cache_size -= range.len() as u64;
        self.leaving.add(range);
        self.retire_mapping(id, is_evicted);
        Some(())
    }

    /// Leaves an entry without references for the background to release.
    #[cold]
    pub(super) fn mark_dead(&mut self, id: SlotId) {
        self.retire(id, false);
        self.set_state(id, EntryState::Dead);
        self.has_new_work = true;
    }

    fn begin_release(&mut self, id: SlotId) -> Option<Victim> {
        self.set_state(id, EntryState::Releasing);
        let entry = self.table.remove(id)?;
        let (range, mr) = (entry.range, entry.mr);
        Some(Victim { id, range, mr })
    }

    /// Notes that the MR of a [`Victim`] has been released.
    pub(crate) fn end_release(&mut self, id: SlotId, range: Interval) {
        self.trees.releasing.remove(range, id);
        self.leaving.bytes -= range.len() as u64;
        self.leaving.count -= 1;
    }

    /// Whether there is a [`Victim`] that overlaps `range`.
    pub(crate) fn is_releasing(&self, range: Interval) -> bool {
        self.trees.releasing.overlapping(range).next().is_some()
    }

    /// A dead entry that overlaps `range`.
    pub(crate) fn take_dead(&mut self, range: Interval) -> Option<Victim> {
        let id = self.trees.dead.overlapping(range).next()?;
        self.begin_release(id)
    }

    /// The entry that has been idle longest, without counting it as evicted.
    pub(crate) fn take_oldest(&mut self) -> Option<Victim> {
        let id = self.oldest_idle?;
        self.retire(id, false)?;
        self.begin_release(id)
    }

    /// An idle entry whose memory has been replaced, for a caller that releases it at once.
    pub(super) fn remove_idle(&mut self, id: SlotId) -> Option<Victim> {
        self.retire(id, false)?;
        self.counters.remove += 1;
        let victim = self.begin_release(id)?;
        trace::cache_invalidate(self.file, victim.range);
        Some(victim)
    }

    fn evict(&mut self, id: SlotId) -> Option<Victim> {
        self.retire(id, true)?;
        self.counters.evict += 1;
        let victim = self.begin_release(id)?;
        trace::cache_evict(self.file, victim.range);
        Some(victim)
    }

    pub(super) fn is_idle(&self, id: &SlotId) -> bool {
        self.table
            .get(*id)
            .is_some_and(|(_, entry)| entry.is_idle())
    }

    /// Evicts one idle entry that holds `range` and has that `access`.
    pub(crate) fn evict_holding(&mut self, range: Interval, access: u32) -> Option<Victim> {
        let find = |state| {
            self.serving(state, range, access)
                .find(|id| self.is_idle(id))
        };
        self.evict(EntryState::USABLE.into_iter().find_map(find)?)
    }

    /// Evicts the idle entry that starts lowest of those that overlap `range`.
    pub(crate) fn evict_overlapping(&mut self, range: Interval) -> Option<Victim> {
        let find = |state| {
            let mut overlapping = self.trees.get(state).overlapping(range);
            overlapping.find(|id| self.is_idle(id))
        };
        let start = |id: &SlotId| self.table.get(*id).map(|(_, entry)| entry.range.start);
        let candidates = EntryState::USABLE.into_iter().filter_map(find);
        self.evict(candidates.min_by_key(start)?)
    }

    /// Evicts the entry that has been idle longest.
    pub(crate) fn evict_oldest(&mut self) -> Option<Victim> {
        self.evict(self.oldest_idle?)
    }

    /// Evicts an idle entry that has probably lost its pages if one is at hand, and else `other`.
    fn evict_changed_or(&mut self, other: Option<SlotId>) -> Option<Victim> {
        let changed = self.trees.changed.overlapping(Interval::ALL).next();
        self.evict(changed.filter(|id| self.is_idle(id)).or(other)?)
    }

    /// Evicts the idle entry that is least likely to give another hit.
    pub(crate) fn evict_for_room(&mut self) -> Option<Victim> {
        self.evict_changed_or(self.oldest_idle)
    }

    /// The mapping, or else the MR, that has been idle longest.
    fn oldest_of_kind(&self, is_mapping: bool) -> Option<SlotId> {
        let entry = |id| self.table.get(id).map(|(_, entry)| entry);
        let mut idle = core::iter::successors(self.oldest_idle, |id| entry(*id)?.newer);
        idle.find(|id| entry(*id).is_some_and(|e| e.mr.as_mapping().is_some() == is_mapping))
    }

    /// Like [`Self::evict_for_room`], among the MRs. Mappings count against no shared limit.
    pub(crate) fn evict_mr(&mut self) -> Option<Victim> {
        self.evict_changed_or(self.oldest_of_kind(false))
    }

    /// Evicts the mapping that the process has lowest.
    pub(crate) fn evict_mapping(&mut self) -> Option<Victim> {
        let id = self.mappings.overlapping(Interval::ALL).next()?;
        self.evict(id)
    }

    /// Evicts the oldest mapping if there may be no more.
    pub(crate) fn evict_for_mapping(&mut self) -> Option<Victim> {
        let is_full = self.gpu.mappings.count >= MAX_MAPPINGS;
        self.evict(is_full.then(|| self.oldest_of_kind(true))??)
    }
}
