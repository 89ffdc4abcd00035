// SPDX-License-Identifier: GPL-2.0

//! The bookkeeping of a cache: lookup, references, the order of eviction, and the counters.
//!
//! All of it runs under a spinlock, also in softirqs and in memory reclaim. So an entry that leaves
//! the cache is only put on a list, from which a caller that may sleep takes its memory.

use super::mr::{Mr, MrParams};
use crate::{
    abstractions::{
        interval_tree::{Interval, IntervalTree, Node},
        rv::trace,
        shared::Shared,
    },
    rv_table::{SlotId, Storage, Table},
};
use kernel::prelude::*;

/// The most entries in one cache.
const MAX_ENTRIES: u32 = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq)]
enum EntryState {
    /// Gives hits. Without a reference, it is on the idle list.
    Cached,
    /// Its pages have been replaced. It serves those who hold it, and goes with the last of them.
    Invalidated,
    /// On the list of the dead.
    Dead,
}

pub(super) struct Entry {
    range: Interval,
    access: u32,
    state: EntryState,
    users: u32,
    older: Option<SlotId>,
    newer: Option<SlotId>,
    /// Each other reference to it is a write in flight. They come and go only under the lock.
    mr: Shared<Mr>,
}

impl Entry {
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

/// The state of one cache.
pub(super) struct Entries {
    /// Names the cache in the trace.
    file: u64,
    table: Table<Entry>,
    /// The entries that are [`EntryState::Cached`].
    by_address: IntervalTree<SlotId>,
    oldest_idle: Option<SlotId>,
    newest_idle: Option<SlotId>,
    /// Linked through `older`.
    dead: Option<SlotId>,
    /// The range that is being registered, until it is invalidated.
    watched: Option<Interval>,
    /// The writes in flight from all entries.
    writes: u32,
    /// No more may begin.
    pub(super) is_closing: bool,
    pub(super) counters: CacheCounters,
}

impl Entries {
    pub(super) fn new(file: u64, limit_mib: u32) -> Self {
        Self {
            file,
            table: Table::default(),
            by_address: IntervalTree::new(),
            oldest_idle: None,
            newest_idle: None,
            dead: None,
            watched: None,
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

    /// Starts to watch a range that is about to be pinned.
    pub(super) fn watch(&mut self, range: Interval) {
        self.watched = Some(range);
    }

    /// Whether that range has been left alone since.
    pub(super) fn is_undisturbed(&self) -> bool {
        self.watched.is_some()
    }

    #[inline]
    fn find_cached(&self, range: Interval, access: u32) -> impl Iterator<Item = SlotId> + '_ {
        let matches = move |id: &SlotId| self.table.get(*id).is_some_and(|e| e.1.access == access);
        self.by_address.containing(range).filter(matches)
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

    /// Counts a reference that an entry is about to get.
    #[inline(always)]
    fn acquire(&mut self, id: SlotId) -> Option<&mut Entry> {
        let entry = self.table.get_mut(id)?;
        let references = entry.references();
        self.counters.max_refcount = self.counters.max_refcount.max(references.checked_add(1)?);
        if references == 0 {
            let (older, newer, bytes) = (entry.older, entry.newer, entry.range.len());
            self.unlink_idle(older, newer);
            self.count_in_use(bytes as u64);
        }
        self.table.get_mut(id)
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
        self.counters.inuse_bytes -= entry.range.len() as u64;
        if entry.state == EntryState::Invalidated {
            self.counters.evict += 1;
            self.mark_dead(id);
            return;
        }
        let older = self.newest_idle.replace(id);
        (entry.older, entry.newer) = (older, None);
        match older.and_then(|id| self.table.get_mut(id)) {
            Some(entry) => entry.newer = Some(id),
            None => self.oldest_idle = Some(id),
        }
    }

    /// Puts an entry without references on the list of the dead. Returns its range.
    #[cold]
    fn mark_dead(&mut self, id: SlotId) -> Option<Interval> {
        let entry = self.table.get_mut(id)?;
        let (state, range, older, newer) = (entry.state, entry.range, entry.older, entry.newer);
        entry.state = EntryState::Dead;
        entry.older = self.dead.replace(id);
        if state == EntryState::Cached {
            self.by_address.remove(range, id);
            self.unlink_idle(older, newer);
        }
        self.counters.count -= 1;
        self.counters.cache_size -= range.len() as u64;
        Some(range)
    }

    #[inline]
    pub(super) fn has_dead(&self) -> bool {
        self.dead.is_some()
    }

    pub(super) fn take_dead(&mut self) -> Option<Shared<Mr>> {
        let entry = self.table.remove(self.dead?)?;
        self.dead = entry.older;
        Some(entry.mr)
    }

    /// Takes a user reference on an entry that can serve `request`, if there is one.
    #[inline(always)]
    pub(super) fn hit(&mut self, request: &MrParams) -> Option<Keys> {
        let id = self.find_cached(request.range, request.access).next()?;
        self.acquire(id)?.users += 1;
        self.counters.hit += 1;
        trace::cache_hit(self.file, request.range);
        let (handle, entry) = self.table.get(id)?;
        Some(Keys {
            handle,
            local: entry.mr.local_key,
            remote: entry.mr.remote_key,
        })
    }

    /// Whether one more entry of `bytes` fits.
    pub(super) fn has_room_for(&self, bytes: u64) -> bool {
        let limit = u64::from(self.counters.limit_cache_size) << 20;
        self.counters.cache_size.saturating_add(bytes) <= limit && self.counters.count < MAX_ENTRIES
    }

    /// Adds the watched range with one user reference. It gives no hits if it has been disturbed.
    pub(super) fn insert(
        &mut self,
        request: &MrParams,
        mr: Shared<Mr>,
        node: Node<SlotId>,
    ) -> Result<Keys, Shared<Mr>> {
        let (local, remote) = (mr.local_key, mr.remote_key);
        let state = match self.watched.take() {
            Some(_) => EntryState::Cached,
            None => EntryState::Invalidated,
        };
        let entry = Entry {
            range: request.range,
            access: request.access,
            state,
            users: 1,
            older: None,
            newer: None,
            mr,
        };
        let (handle, id) = self.table.insert(entry).map_err(|entry| entry.mr)?;
        if state == EntryState::Cached {
            self.by_address.insert(node, request.range, id);
        }
        let bytes = request.range.len() as u64;
        self.count_in_use(bytes);
        trace::cache_miss(self.file, request.range);
        let counters = &mut self.counters;
        counters.miss += 1;
        counters.count += 1;
        counters.cache_size += bytes;
        counters.max_count = counters.max_count.max(counters.count);
        counters.max_cache_size = counters.max_cache_size.max(counters.cache_size);
        counters.max_refcount = counters.max_refcount.max(1);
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
        let end = address
            .checked_sub(entry.range.start as u64)?
            .checked_add(len.into())?;
        entry
            .mr
            .region()
            .filter(|_| end <= entry.range.len() as u64)?;
        let mr = self.acquire(id)?.mr.clone();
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

    /// Makes sure that no entry which overlaps `range` gives another hit.
    pub(super) fn invalidate(&mut self, range: Interval) {
        self.watched = self.watched.filter(|watched| !watched.overlaps(range));
        loop {
            let found = self.by_address.overlapping(range).next();
            let Some((id, entry)) = found.and_then(|id| Some((id, self.table.get_mut(id)?))) else {
                return;
            };
            trace::cache_invalidate(self.file, entry.range);
            if entry.is_idle() {
                self.counters.remove += 1;
                self.mark_dead(id);
            } else {
                entry.state = EntryState::Invalidated;
                self.by_address.remove(entry.range, id);
            }
        }
    }

    fn evict(&mut self, id: SlotId) -> Option<Interval> {
        let range = self.mark_dead(id)?;
        trace::cache_evict(self.file, range);
        self.counters.evict += 1;
        Some(range)
    }

    fn is_idle(&self, id: SlotId) -> bool {
        self.table.get(id).is_some_and(|(_, entry)| entry.is_idle())
    }

    /// Evicts one idle entry that holds `range` and has that `access`, and returns its range.
    pub(super) fn evict_holding(&mut self, range: Interval, access: u32) -> Option<Interval> {
        let found = self.find_cached(range, access).find(|id| self.is_idle(*id));
        self.evict(found?)
    }

    /// The same for the idle entry that starts lowest of those that overlap `range`.
    pub(super) fn evict_overlapping(&mut self, range: Interval) -> Option<Interval> {
        let is_idle = |id: &SlotId| self.is_idle(*id);
        let found = self.by_address.overlapping(range).find(is_idle);
        self.evict(found?)
    }

    /// The same for the entry that has been idle longest.
    pub(super) fn evict_oldest(&mut self) -> Option<Interval> {
        self.evict(self.oldest_idle?)
    }
}
