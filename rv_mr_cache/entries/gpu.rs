// SPDX-License-Identifier: GPL-2.0

//! What only the entries of a GPU cache have: allocations, revocation, and mappings.
//!
//! A mapping is always idle. Only the owner's threads can unmap one, so none is left to the
//! background unless the process has unmapped it itself.

use super::{CacheCounters, Entries, Entry, EntryState, Keys, Victim};
use crate::{
    abstractions::{
        dma_buf::DmaBuf,
        interval_tree::{Interval, Node},
        rdma::dma_buf_mr::ImportedBuffer,
        rv::trace,
        shared::Shared,
    },
    rv_mr_cache::{gpu::Import, mr::Mr, MrParams},
    rv_table::SlotId,
};
use kernel::prelude::*;

/// What a GPU cache counts besides its [`CacheCounters`].
#[derive(Clone, Copy, Default)]
pub(crate) struct GpuCounters {
    /// The part of those that is due to mappings. Their failures are counted only here.
    pub(crate) mappings: CacheCounters,
    pub(crate) max_mr_bytes: u64,
    pub(crate) max_mr_count: u32,
    pub(crate) failed_pin: u64,
    /// MRs that were found stale, or were revoked, while they had references.
    pub(crate) invalidated_in_use: u64,
}

impl Entries {
    /// The first entry that gives hits in `range`, and is `wanted`.
    fn find_cached(&self, range: Interval, wanted: impl Fn(&Entry) -> bool) -> Option<SlotId> {
        let is_wanted = |id: &SlotId| self.table.get(*id).is_some_and(|(_, entry)| wanted(entry));
        self.trees.cached.overlapping(range).find(is_wanted)
    }

    /// The same, and moves the start of `rest` up to it, so that the next search is short.
    fn find_next(&self, rest: &mut Interval, wanted: impl Fn(&Entry) -> bool) -> Option<SlotId> {
        let id = self.find_cached(*rest, wanted)?;
        rest.start = rest.start.max(self.table.get(id)?.1.range.start);
        Some(id)
    }

    /// A mapping, or else an MR, of that allocation which holds `range` and has that `access`.
    #[inline(always)]
    fn find_serving(
        &self,
        range: Interval,
        access: u32,
        allocation: u64,
        is_mapping: bool,
    ) -> Option<(SlotId, &Entry)> {
        self.trees.cached.containing(range).find_map(|id| {
            let (_, entry) = self.table.get(id)?;
            let serves = entry.access == access
                && entry.mr.allocation == allocation
                && entry.mr.as_mapping().is_some() == is_mapping;
            serves.then_some((id, entry))
        })
    }

    /// Takes a user reference on an MR of that allocation which can serve the request, if any can.
    #[inline(always)]
    pub(crate) fn hit_mr(&mut self, range: Interval, access: u32, allocation: u64) -> Option<Keys> {
        let (id, _) = self.find_serving(range, access, allocation, false)?;
        self.hit_on(id, range)
    }

    /// Where the process has `range` of that allocation mapped, if it has.
    #[inline(always)]
    pub(crate) fn hit_mapping(
        &mut self,
        range: Interval,
        access: u32,
        allocation: u64,
    ) -> Option<usize> {
        let (id, entry) = self.find_serving(range, access, allocation, true)?;
        let address = entry.mr.as_mapping()?.range().start + (range.start - entry.range.start);
        if entry.newer.is_some() {
            self.unlink_idle(entry.older, entry.newer);
            self.link_idle(id);
        }
        self.counters.hit += 1;
        self.gpu.mappings.hit += 1;
        trace::cache_hit(self.file, range);
        Some(address)
    }

    fn link_idle(&mut self, id: SlotId) {
        if let Some(entry) = self.table.get_mut(id) {
            (entry.older, entry.newer) = (self.newest_idle, None);
            self.append_idle(id);
        }
    }

    /// The pin that an MR in `span` has on `buffer`, if that lies there.
    pub(crate) fn find_import(
        &self,
        span: Interval,
        buffer: &DmaBuf,
    ) -> Option<ImportedBuffer<Import>> {
        let is_same = |import: &ImportedBuffer<Import>| {
            import.buffer().is(buffer) && import.observer().span == span && !import.is_revoked()
        };
        let id = self.find_cached(span, |entry| entry.mr.import().is_some_and(is_same))?;
        self.table.get(id)?.1.mr.import().cloned()
    }

    /// Adds an MR with one user reference, if it fits.
    pub(crate) fn insert_mr(
        &mut self,
        request: &MrParams,
        mr: Shared<Mr>,
        node: Node<SlotId>,
    ) -> Result<Keys, Shared<Mr>> {
        let keys = self.insert(request, mr, node, true)?;
        let (all, gpu) = (&self.counters, &mut self.gpu);
        gpu.max_mr_bytes = (all.cache_size - gpu.mappings.cache_size).max(gpu.max_mr_bytes);
        gpu.max_mr_count = (all.count - gpu.mappings.count).max(gpu.max_mr_count);
        // A revocation may have come before there was an entry to find.
        if let Some((id, _)) = self.find(keys.handle).filter(|it| it.1.mr.is_revoked()) {
            self.invalidate_mr(id);
        }
        Ok(keys)
    }

    /// Adds a mapping, if it fits, and returns its address.
    pub(crate) fn insert_mapping(
        &mut self,
        range: Interval,
        access: u32,
        mr: Shared<Mr>,
        [node, second_node]: [Node<SlotId>; 2],
    ) -> Result<usize, Shared<Mr>> {
        let Some(mapped) = mr.as_mapping().map(|mapping| mapping.range()) else {
            return Err(mr);
        };
        let (_, id) = self.add(Entry::new(range, access, EntryState::Cached, 0, mr), node)?;
        self.link_idle(id);
        self.mappings.insert(second_node, mapped, id);
        self.gpu.mappings.count_miss(range);
        Ok(mapped.start)
    }

    /// Notes that an entry without references is leaving, in case it is a mapping.
    pub(super) fn retire_mapping(&mut self, id: SlotId, was_evicted: bool) -> Option<()> {
        let mapped = self.table.get(id)?.1.mr.as_mapping()?.range();
        self.mappings.remove(mapped, id);
        let counters = &mut self.gpu.mappings;
        counters.count -= 1;
        counters.cache_size -= mapped.len() as u64;
        counters.evict += u64::from(was_evicted);
        counters.remove += u64::from(!was_evicted);
        Some(())
    }

    /// Forgets the mappings of which the process is unmapping a part.
    pub(crate) fn disown_mappings(&mut self, unmapped: Interval) {
        let first = |entries: &Self| {
            let id = entries.mappings.overlapping(unmapped).next()?;
            entries.table.get(id)?.1.mr.as_mapping()?.disown();
            Some(id)
        };
        while let Some(id) = first(self) {
            self.invalidate_entry(id);
        }
    }

    fn invalidate_mr(&mut self, id: SlotId) {
        self.gpu.invalidated_in_use += u64::from(!self.is_idle(&id));
        self.invalidate_entry(id);
    }

    /// Makes sure that no MR in `range` whose buffer has been revoked gives another hit.
    pub(crate) fn invalidate_revoked(&mut self, mut range: Interval) {
        while let Some(id) = self.find_next(&mut range, |entry| entry.mr.is_revoked()) {
            self.invalidate_mr(id);
        }
    }

    /// An idle entry in `rest` that is of another allocation. Those in use give no more hits.
    pub(crate) fn take_stale(&mut self, rest: &mut Interval, allocation: u64) -> Option<Victim> {
        loop {
            let id = self.find_next(rest, |entry| entry.mr.allocation != allocation)?;
            if self.is_idle(&id) {
                return self.remove_idle(id);
            }
            self.invalidate_mr(id);
        }
    }
}
