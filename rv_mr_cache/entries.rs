// SPDX-License-Identifier: GPL-2.0

//! The bookkeeping of a cache: lookup, references, the order of eviction, and the counters.
//!
//! All of it runs under a spinlock, also in softirqs and in memory reclaim. So an entry that leaves
//! the cache only changes its state, until a caller that may sleep takes its MR.

mod changes;
mod eviction;
mod gpu;

pub(super) use changes::Unconfirmed;
pub(crate) use eviction::Amount;
pub(super) use eviction::Victim;
pub(crate) use gpu::GpuCounters;

use super::{mr::Mr, MrParams};
use crate::{
    abstractions::{
        interval_tree::{Interval, IntervalTree, Node},
        rv::trace,
        shared::Shared,
    },
    rv_table::{SlotId, Storage, Table},
};
use kernel::prelude::*;

/// An entry without references is on the idle list if its state is one of [`Self::USABLE`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum EntryState {
    /// Gives hits.
    Cached,
    /// A change of its range may be under way. It gives a hit once its pages have been compared.
    Changing,
    /// The same after a change, so the background compares them.
    Changed,
    /// Its memory has been replaced. It serves those who hold it, and goes with the last of them.
    Invalidated,
    /// Waits to be released.
    Dead,
    /// Is being released, and has left the table.
    Releasing,
}

impl EntryState {
    /// Those in which an entry may yet give a hit.
    const USABLE: [Self; 3] = [Self::Cached, Self::Changing, Self::Changed];
}

/// The entries in each state, by address.
#[derive(Default)]
struct Trees {
    cached: IntervalTree<SlotId>,
    changing: IntervalTree<SlotId>,
    changed: IntervalTree<SlotId>,
    invalidated: IntervalTree<SlotId>,
    dead: IntervalTree<SlotId>,
    releasing: IntervalTree<SlotId>,
}

impl Trees {
    #[inline(always)]
    fn get(&self, state: EntryState) -> &IntervalTree<SlotId> {
        match state {
            EntryState::Cached => &self.cached,
            EntryState::Changing => &self.changing,
            EntryState::Changed => &self.changed,
            EntryState::Invalidated => &self.invalidated,
            EntryState::Dead => &self.dead,
            EntryState::Releasing => &self.releasing,
        }
    }

    fn get_mut(&mut self, state: EntryState) -> &mut IntervalTree<SlotId> {
        match state {
            EntryState::Cached => &mut self.cached,
            EntryState::Changing => &mut self.changing,
            EntryState::Changed => &mut self.changed,
            EntryState::Invalidated => &mut self.invalidated,
            EntryState::Dead => &mut self.dead,
            EntryState::Releasing => &mut self.releasing,
        }
    }
}

pub(super) struct Entry {
    range: Interval,
    access: u32,
    state: EntryState,
    users: u32,
    /// Counts the changes that have ended while it was not trusted.
    changes: u32,
    older: Option<SlotId>,
    newer: Option<SlotId>,
    /// Each other reference to it is a write in flight. They come and go only under the lock.
    mr: Shared<Mr>,
}

impl Entry {
    fn new(range: Interval, access: u32, state: EntryState, users: u32, mr: Shared<Mr>) -> Self {
        Self {
            range,
            access,
            state,
            users,
            changes: 0,
            older: None,
            newer: None,
            mr,
        }
    }

    /// Its length. It fits in the cache, so unlike `Interval::len` this needs no check.
    #[inline]
    fn bytes(&self) -> u64 {
        let Interval { start, last } = self.range;
        last.wrapping_sub(start).wrapping_add(1) as u64
    }

    #[inline]
    fn references(&self) -> u32 {
        self.users.saturating_add(Shared::count(&self.mr) - 1)
    }

    #[inline]
    fn is_idle(&self) -> bool {
        self.users == 0 && Shared::count(&self.mr) == 1
    }
}

/// What a process needs to use an entry.
pub(crate) struct Keys {
    pub(crate) handle: u64,
    pub(crate) local: u32,
    pub(crate) remote: u32,
}

/// What a cache holds and has done, under the names that GET_CACHE_STATS has for it.
#[derive(Clone, Copy, Default)]
pub(crate) struct CacheCounters {
    pub(crate) limit_cache_size: u32,
    pub(crate) cache_size: u64,
    pub(crate) max_cache_size: u64,
    pub(crate) count: u32,
    pub(crate) max_count: u32,
    pub(crate) inuse: u32,
    pub(crate) max_inuse: u32,
    pub(crate) inuse_bytes: u64,
    pub(crate) max_inuse_bytes: u64,
    pub(crate) max_refcount: u32,
    pub(crate) hit: u64,
    pub(crate) miss: u64,
    pub(crate) full: u64,
    pub(crate) failed: u64,
    pub(crate) remove: u64,
    pub(crate) evict: u64,
}

impl CacheCounters {
    fn count_miss(&mut self, range: Interval) {
        self.miss += 1;
        self.count += 1;
        self.cache_size += range.len() as u64;
        self.max_count = self.max_count.max(self.count);
        self.max_cache_size = self.max_cache_size.max(self.cache_size);
    }
}

/// The state of one cache.
pub(super) struct Entries {
    /// Names the cache in the trace.
    file: u64,
    table: Table<Entry>,
    trees: Trees,
    /// The mappings that give hits, by where the process has them.
    mappings: IntervalTree<SlotId>,
    oldest_idle: Option<SlotId>,
    newest_idle: Option<SlotId>,
    /// Those that are dead or being released.
    leaving: Amount,
    /// The background has yet to hear of an entry that has changed or died.
    pub(super) has_new_work: bool,
    /// The writes in flight from all entries.
    writes: u32,
    /// No more may begin.
    pub(super) is_closing: bool,
    pub(super) counters: CacheCounters,
    pub(super) gpu: GpuCounters,
}

impl Entries {
    pub(super) fn new(file: u64, limit_mib: u32) -> Self {
        Self {
            file,
            table: Table::default(),
            trees: Trees::default(),
            mappings: IntervalTree::default(),
            gpu: GpuCounters::default(),
            oldest_idle: None,
            newest_idle: None,
            leaving: Amount::default(),
            has_new_work: false,
            writes: 0,
            is_closing: false,
            counters: CacheCounters {
                limit_cache_size: limit_mib,
                ..Default::default()
            },
        }
    }

    pub(super) fn storage_needed(&self) -> Option<usize> {
        self.table.storage_needed()
    }

    pub(super) fn grow(&mut self, storage: Storage<Entry>) -> Storage<Entry> {
        self.table.grow(storage)
    }

    pub(super) fn into_mrs(self) -> impl Iterator<Item = Shared<Mr>> {
        self.table.into_values().map(|entry| entry.mr)
    }

    /// The entries in `state` that hold `range` and have that `access`.
    #[inline(always)]
    fn serving(
        &self,
        state: EntryState,
        range: Interval,
        access: u32,
    ) -> impl Iterator<Item = SlotId> + '_ {
        let matches = move |id: &SlotId| self.table.get(*id).is_some_and(|e| e.1.access == access);
        self.trees.get(state).containing(range).filter(matches)
    }

    fn set_state(&mut self, id: SlotId, state: EntryState) {
        let Some(entry) = self.table.get_mut(id) else {
            return;
        };
        let before = core::mem::replace(&mut entry.state, state);
        if let Some(node) = self.trees.get_mut(before).remove(entry.range, id) {
            self.trees.get_mut(state).insert(node, entry.range, id);
        }
    }

    /// The entry that `handle` names, unless it is dead.
    #[inline]
    fn find(&self, handle: u64) -> Option<(SlotId, &Entry)> {
        let found = self.table.find(handle);
        found.filter(|(_, entry)| entry.state != EntryState::Dead)
    }

    #[inline(always)]
    fn unlink_idle(&mut self, older: Option<SlotId>, newer: Option<SlotId>) {
        match older.and_then(|id| self.table.get_mut(id)) {
            Some(entry) => entry.newer = newer,
            None => self.oldest_idle = newer,
        }
        match newer.and_then(|id| self.table.get_mut(id)) {
            Some(entry) => entry.older = older,
            None => self.newest_idle = older,
        }
    }

    #[inline(always)]
    fn count_in_use(&mut self, bytes: u64) {
        let counters = &mut self.counters;
        counters.inuse += 1;
        counters.inuse_bytes += bytes;
        counters.max_inuse = counters.max_inuse.max(counters.inuse);
        counters.max_inuse_bytes = counters.max_inuse_bytes.max(counters.inuse_bytes);
    }

    /// Counts a reference on an entry, which `take` then takes.
    #[inline(always)]
    fn acquire<R>(&mut self, id: SlotId, take: impl FnOnce(&mut Entry) -> R) -> Option<R> {
        let entry = self.table.get_mut(id)?;
        let references = entry.references();
        self.counters.max_refcount = self.counters.max_refcount.max(references.checked_add(1)?);
        let taken = take(entry);
        if references == 0 {
            let (older, newer, bytes) = (entry.older, entry.newer, entry.bytes());
            self.unlink_idle(older, newer);
            self.count_in_use(bytes);
        }
        Some(taken)
    }

    /// Drops `users` references, and has the entry idle or dead if that leaves none.
    #[inline(always)]
    fn release(&mut self, id: SlotId, users: u32) {
        let Some(entry) = self.table.get_mut(id) else {
            return;
        };
        entry.users -= users;
        if !entry.is_idle() {
            return;
        }
        self.counters.inuse -= 1;
        self.counters.inuse_bytes -= entry.bytes();
        if entry.state == EntryState::Invalidated {
            self.counters.evict += 1;
            self.mark_dead(id);
            return;
        }
        (entry.older, entry.newer) = (self.newest_idle, None);
        self.append_idle(id);
    }

    /// Puts an entry at the end of the idle list. Its own links must say so already.
    #[inline(always)]
    fn append_idle(&mut self, id: SlotId) {
        let older = self.newest_idle.replace(id);
        match older.and_then(|id| self.table.get_mut(id)) {
            Some(entry) => entry.newer = Some(id),
            None => self.oldest_idle = Some(id),
        }
    }

    /// Takes a user reference on an entry that holds `range` and has that `access`, if there is one.
    #[inline(always)]
    pub(super) fn hit(&mut self, range: Interval, access: u32) -> Option<Keys> {
        let id = self.serving(EntryState::Cached, range, access).next()?;
        self.hit_on(id, range)
    }

    #[inline(always)]
    fn hit_on(&mut self, id: SlotId, range: Interval) -> Option<Keys> {
        let (handle, _) = self.table.get(id)?;
        let keys = self.acquire(id, |entry| {
            entry.users += 1;
            Keys {
                handle,
                local: entry.mr.local_key,
                remote: entry.mr.remote_key,
            }
        })?;
        self.counters.hit += 1;
        trace::cache_hit(self.file, range);
        Some(keys)
    }

    /// Adds `entry`, if it fits, and returns its handle and slot.
    fn add(&mut self, entry: Entry, node: Node<SlotId>) -> Result<(u64, SlotId), Shared<Mr>> {
        let (range, state) = (entry.range, entry.state);
        if !self.has_room_for(range) {
            self.counters.full += 1;
            return Err(entry.mr);
        }
        let (handle, id) = self.table.insert(entry).map_err(|entry| entry.mr)?;
        self.trees.get_mut(state).insert(node, range, id);
        self.counters.count_miss(range);
        trace::cache_miss(self.file, range);
        Ok((handle, id))
    }

    /// Adds an entry with one user reference, if it fits. Unless the address space `is_unchanged`
    /// since before its pages were pinned, they have to be compared.
    pub(super) fn insert(
        &mut self,
        request: &MrParams,
        mr: Shared<Mr>,
        node: Node<SlotId>,
        is_unchanged: bool,
    ) -> Result<Keys, Shared<Mr>> {
        let (local, remote) = (mr.local_key, mr.remote_key);
        let state = match is_unchanged {
            true => EntryState::Cached,
            false => EntryState::Changed,
        };
        let entry = Entry::new(request.range, request.access, state, 1, mr);
        let (handle, _) = self.add(entry, node)?;
        self.has_new_work |= !is_unchanged;
        self.count_in_use(request.range.len() as u64);
        self.counters.max_refcount = self.counters.max_refcount.max(1);
        Ok(Keys {
            handle,
            local,
            remote,
        })
    }

    /// Drops a user reference on an entry that holds `range` and has that `access`.
    #[inline(always)]
    pub(super) fn deregister(&mut self, handle: u64, range: Interval, access: u32) -> Result {
        let (id, entry) = self.find(handle).ok_or(EINVAL)?;
        if entry.users == 0 || entry.access != access || !entry.range.contains(range) {
            return Err(EINVAL);
        }
        self.release(id, 1);
        Ok(())
    }

    /// Whether `handle` names an entry that holds `range` and has that `access`.
    #[inline]
    pub(super) fn matches(&self, handle: u64, range: Interval, access: u32) -> bool {
        let found = self.find(handle);
        found.is_some_and(|(_, entry)| entry.access == access && entry.range.contains(range))
    }

    /// Lends the kernel MR that `handle` names to a write, if it holds `len` bytes from `address`.
    #[inline]
    pub(super) fn begin_write(
        &mut self,
        handle: u64,
        address: u64,
        len: u32,
    ) -> Option<(SlotId, Shared<Mr>)> {
        let (id, entry) = self.find(handle).filter(|_| !self.is_closing)?;
        // Only who holds an entry may go on using pages that the process has lost.
        if entry.state != EntryState::Cached && entry.is_idle() {
            return None;
        }
        let end = address
            .checked_sub(entry.range.start as u64)?
            .checked_add(len.into())?;
        entry.mr.region().filter(|_| end <= entry.bytes())?;
        let mr = self.acquire(id, |entry| entry.mr.clone())?;
        self.writes += 1;
        Some((id, mr))
    }

    /// Takes it back.
    #[inline]
    pub(super) fn end_write(&mut self, id: SlotId, mr: Option<Shared<Mr>>) {
        drop(mr);
        // A cache that was closed without waiting for its writes is empty.
        self.writes = self.writes.saturating_sub(1);
        self.release(id, 0);
    }

    pub(super) fn has_writes(&self) -> bool {
        self.writes != 0
    }
}
