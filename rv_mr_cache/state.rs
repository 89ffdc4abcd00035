// SPDX-License-Identifier: GPL-2.0

//! The part of a cache that completions and the MMU notifier reach, and its background work.
//!
//! That work is to compare changed entries with what the process has mapped, and to release dead
//! ones. It goes one entry at a time and keeps no lock meanwhile, so a call that needs some of it
//! done can do just that part.

use super::{
    entries::{Entries, Unconfirmed, Victim},
    mr::Mr,
};
use crate::abstractions::{
    actor::{Actor, Task},
    dma_buf::UserMapping,
    interval_tree::Interval,
    lock::{new_spinlock_bh, SpinLockBh, SpinLockBhGuard},
    mmu_notifier::{AddressSpace, Change, Observer},
    user_pages::{self, PageId, LOOKUP_BATCH},
    wait::TimedCompletion,
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{new_condvar, CondVar},
};

/// What a cache holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Memory {
    /// The process's pages, by their addresses.
    Host,
    /// Parts of dma-bufs, by addresses that mean nothing to the process's page tables.
    Gpu,
}

#[pin_data]
pub(super) struct CacheState {
    pub(super) memory: Memory,
    #[pin]
    entries: SpinLockBh<Entries>,
    pub(super) space: AddressSpace<Actor<Self>>,
    /// Notified for each entry that has been released.
    #[pin]
    released: CondVar,
    /// Signalled for each write that ends once the cache has stopped giving out sources.
    #[pin]
    pub(super) write_ended: TimedCompletion,
}

impl CacheState {
    pub(super) fn new(
        memory: Memory,
        entries: Entries,
        space: AddressSpace<Actor<Self>>,
    ) -> Result<Actor<Self>> {
        Actor::new(pin_init!(Self {
            entries <- new_spinlock_bh!(entries),
            memory,
            space,
            released <- new_condvar!(),
            write_ended <- TimedCompletion::new(),
        }))
    }

    #[inline]
    pub(super) fn lock(&self) -> SpinLockBhGuard<'_, Entries> {
        self.entries.lock()
    }

    /// Changes the entries, and starts the background work if that makes any.
    #[inline(always)]
    pub(super) fn update<R>(this: &Actor<Self>, change: impl FnOnce(&mut Entries) -> R) -> R {
        let mut entries = this.lock();
        let result = change(&mut entries);
        if entries.has_new_work {
            entries.has_new_work = false;
            this.wake();
        }
        result
    }

    /// Releases the entry that `choose` takes out, if it does, and returns its range.
    pub(super) fn release(
        &self,
        choose: impl FnOnce(&mut Entries) -> Option<Victim>,
    ) -> Option<Interval> {
        self.release_keeping_mapping(choose).map(|(range, _)| range)
    }

    /// The same, but leaves a mapping for the caller to drop.
    pub(super) fn release_keeping_mapping(
        &self,
        choose: impl FnOnce(&mut Entries) -> Option<Victim>,
    ) -> Option<(Interval, Option<UserMapping>)> {
        let Victim { id, range, mr } = choose(&mut self.lock())?;
        let mapping = Mr::release(mr);
        self.lock().end_release(id, range);
        self.released.notify_all();
        Some((range, mapping))
    }

    /// If another thread is releasing an entry in `range`, waits a step and returns true.
    pub(super) fn wait_for_release(&self, range: Interval) -> bool {
        let mut entries = self.lock();
        let is_releasing = entries.is_releasing(range);
        if is_releasing {
            self.released.wait(&mut entries);
        }
        is_releasing
    }

    /// Gets a dead entry in `range` released, or nearer to that. Returns whether there was one.
    pub(super) fn release_dead(&self, range: Interval) -> bool {
        self.release(|entries| entries.take_dead(range)).is_some() || self.wait_for_release(range)
    }

    /// The same for any dead entry, or else for an idle MR.
    pub(super) fn free_one(&self) -> bool {
        self.release_dead(Interval::ALL) || self.release(Entries::evict_mr).is_some()
    }

    /// Releases every entry, whatever references it has.
    pub(super) fn close(&self) {
        // Until they are gone, a miss in another file may count on these to make way.
        while self.release_dead(Interval::ALL) || self.release(Entries::take_oldest).is_some() {}
        let mut entries = self.lock();
        while entries.is_releasing(Interval::ALL) {
            self.released.wait(&mut entries);
        }
        let rest = core::mem::replace(&mut *entries, Entries::new(0, 0));
        drop(entries);
        rest.into_mrs().filter_map(Mr::release).for_each(drop);
    }

    /// Whether the process still has the pages of `entry`. If not, the entry is invalidated.
    pub(super) fn confirm(this: &Actor<Self>, entry: Unconfirmed) -> bool {
        let (epoch, count) = (this.space.epoch(), entry.range.len() / PAGE_SIZE);
        let is_same = (0..count).step_by(LOOKUP_BATCH).all(|first| {
            let mut pages = [PageId::default(); LOOKUP_BATCH];
            let pages = pages.get_mut(..LOOKUP_BATCH.min(count - first));
            let pages = pages.unwrap_or_default();
            user_pages::find_mapped(
                this.space.mm(),
                entry.range.start + first * PAGE_SIZE,
                pages,
            ) && this.lock().has_pages(entry, first, pages)
        });
        Self::update(this, |entries| match is_same {
            true => entries.confirm(entry, this.space.is_unchanged_since(epoch)),
            false => entries.refute(entry),
        });
        is_same
    }

    /// Compares the pages of one changed entry in `range`. Returns whether there was one.
    pub(super) fn confirm_changed(this: &Actor<Self>, range: Interval) -> bool {
        let entry = this.lock().find_changed(range);
        entry.map(|entry| Self::confirm(this, entry)).is_some()
    }
}

impl Task for CacheState {
    fn run(this: &Actor<Self>) {
        let release_dead = || this.release(|entries| entries.take_dead(Interval::ALL));
        while release_dead().is_some() || Self::confirm_changed(this, Interval::ALL) {}
    }
}

impl Observer for Actor<CacheState> {
    fn change_begins(&self, change: Change, range: Interval) {
        CacheState::update(self, |entries| match (self.memory, change) {
            (Memory::Host, Change::Unmap) => entries.invalidate(range),
            (Memory::Host, Change::Clear) => entries.begin_change(range),
            (Memory::Gpu, Change::Unmap) => entries.disown_mappings(range),
            // The exporter serves the faults that follow.
            (Memory::Gpu, Change::Clear) => {}
        });
    }

    fn change_ended(&self, range: Interval) {
        if self.memory == Memory::Host {
            CacheState::update(self, |entries| entries.end_change(range));
        }
    }
}
