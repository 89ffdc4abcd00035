// SPDX-License-Identifier: GPL-2.0

//! The bookkeeping of a cache: lookup, references, the order of eviction, and the counters.
//!
//! All of it runs under a spinlock, also in softirqs and in memory reclaim. So an entry that leaves
//! the cache is only put on a list, from which a caller that may sleep takes its memory.

use super::memory::{Memory, Request};
use crate::{
    abstractions::{
        interval_tree::{Interval, IntervalTree, Node},
        rdma::mr::Region,
        shared::Shared,
        trace,
        uapi::rv_cache_stats_params_out,
    },
    rv_table::{Room, SlotId, Table},
};
use kernel::prelude::*;

/// The most entries in one cache.
const MAX_ENTRIES: u32 = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    /// Gives hits. Without a reference, it is on the idle list.
    Cached,
    /// Its pages have been replaced. It serves those who hold it, and goes with the last of them.
    Doomed,
    /// On the list of the dead.
    Dead,
}

pub(super) struct Entry {
    range: Interval,
    access: u32,
    life: Life,
    users: u32,
    writes: u32,
    older: Option<SlotId>,
    newer: Option<SlotId>,
    memory: Memory,
}

impl Entry {
    #[inline]
    fn is_idle(&self) -> bool {
        self.users == 0 && self.writes == 0
    }
}

/// What a process needs to use an entry.
pub(crate) struct Keys {
    pub(crate) handle: u64,
    pub(crate) local: u32,
    pub(crate) remote: u32,
}

/// The state of one cache.
pub(crate) struct Entries {
    /// Names the cache in the trace.
    file: u64,
    table: Table<Entry>,
    /// The entries that are [`Life::Cached`].
    by_address: IntervalTree<SlotId>,
    oldest_idle: Option<SlotId>,
    newest_idle: Option<SlotId>,
    /// Linked through `older`.
    dead: Option<SlotId>,
    /// The range that is being registered, until it is invalidated.
    watched: Option<Interval>,
    writes: u32,
    stats: rv_cache_stats_params_out,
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
            stats: rv_cache_stats_params_out {
                limit_cache_size: limit_mib,
                ..Default::default()
            },
        }
    }

    pub(super) fn stats(&mut self) -> &mut rv_cache_stats_params_out {
        &mut self.stats
    }

    pub(super) fn room_needed(&self) -> Option<usize> {
        self.table.room_needed()
    }

    pub(super) fn grow(&mut self, room: Room<Entry>) -> Room<Entry> {
        self.table.grow(room)
    }

    pub(super) fn into_memory(self) -> impl Iterator<Item = Memory> {
        self.table.into_values().map(|entry| entry.memory)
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
        found.filter(|(_, entry)| entry.life != Life::Dead)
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
        let stats = &mut self.stats;
        stats.inuse += 1;
        stats.inuse_bytes += bytes;
        stats.max_inuse = stats.max_inuse.max(stats.inuse);
        stats.max_inuse_bytes = stats.max_inuse_bytes.max(stats.inuse_bytes);
    }

    /// Adds references to an entry. `None` if it cannot count that many.
    #[inline(always)]
    fn acquire(&mut self, id: SlotId, users: u32, writes: u32) -> Option<()> {
        let entry = self.table.get_mut(id)?;
        let was_idle = entry.is_idle();
        entry.users = entry.users.checked_add(users)?;
        entry.writes += writes;
        let references = entry.users.saturating_add(entry.writes);
        self.stats.max_refcount = self.stats.max_refcount.max(references);
        if was_idle {
            let (older, newer, bytes) = (entry.older, entry.newer, entry.range.len());
            self.unlink_idle(older, newer);
            self.count_in_use(bytes as u64);
        }
        Some(())
    }

    /// Drops references that the entry has.
    #[inline(always)]
    fn release(&mut self, id: SlotId, users: u32, writes: u32) {
        let Some(entry) = self.table.get_mut(id) else {
            return;
        };
        entry.users -= users;
        entry.writes -= writes;
        if !entry.is_idle() {
            return;
        }
        self.stats.inuse -= 1;
        self.stats.inuse_bytes -= entry.range.len() as u64;
        if entry.life == Life::Doomed {
            self.stats.evict += 1;
            self.bury(id);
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
    fn bury(&mut self, id: SlotId) -> Option<Interval> {
        let entry = self.table.get_mut(id)?;
        let (life, range, older, newer) = (entry.life, entry.range, entry.older, entry.newer);
        entry.life = Life::Dead;
        entry.older = self.dead.replace(id);
        if life == Life::Cached {
            self.by_address.remove(range, id);
            self.unlink_idle(older, newer);
        }
        self.stats.count -= 1;
        self.stats.cache_size -= range.len() as u64;
        Some(range)
    }

    #[inline]
    pub(super) fn has_dead(&self) -> bool {
        self.dead.is_some()
    }

    pub(super) fn take_dead(&mut self) -> Option<Memory> {
        let entry = self.table.remove(self.dead?)?;
        self.dead = entry.older;
        Some(entry.memory)
    }

    /// Takes a user reference on an entry that can serve `request`, if there is one.
    #[inline(always)]
    pub(super) fn hit(&mut self, request: &Request) -> Option<Keys> {
        let id = self.find_cached(request.range, request.access).next()?;
        self.acquire(id, 1, 0)?;
        self.stats.hit += 1;
        trace::cache_hit(self.file, request.range);
        let (handle, entry) = self.table.get(id)?;
        Some(Keys {
            handle,
            local: entry.memory.local_key,
            remote: entry.memory.remote_key,
        })
    }

    /// Whether one more entry of `bytes` fits.
    pub(super) fn has_room_for(&self, bytes: u64) -> bool {
        let limit = u64::from(self.stats.limit_cache_size) << 20;
        self.stats.cache_size.saturating_add(bytes) <= limit && self.stats.count < MAX_ENTRIES
    }

    /// Adds the watched range with one user reference. It is doomed if it has been disturbed.
    pub(super) fn insert(
        &mut self,
        request: &Request,
        memory: Memory,
        node: Node<SlotId>,
    ) -> Result<Keys, Memory> {
        let (local, remote) = (memory.local_key, memory.remote_key);
        let life = match self.watched.take() {
            Some(_) => Life::Cached,
            None => Life::Doomed,
        };
        let entry = Entry {
            range: request.range,
            access: request.access,
            life,
            users: 1,
            writes: 0,
            older: None,
            newer: None,
            memory,
        };
        let (handle, id) = self.table.insert(entry).map_err(|entry| entry.memory)?;
        if life == Life::Cached {
            self.by_address.insert(node, request.range, id);
        }
        let bytes = request.range.len() as u64;
        self.count_in_use(bytes);
        trace::cache_miss(self.file, request.range);
        let stats = &mut self.stats;
        stats.miss += 1;
        stats.count += 1;
        stats.cache_size += bytes;
        stats.max_count = stats.max_count.max(stats.count);
        stats.max_cache_size = stats.max_cache_size.max(stats.cache_size);
        stats.max_refcount = stats.max_refcount.max(1);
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
        self.release(id, 1, 0);
        Ok(())
    }

    /// Whether `handle` names an entry that holds `range` and has that `access`.
    #[inline]
    pub(crate) fn matches(&self, handle: u64, range: Interval, access: u32) -> bool {
        let found = self.find(handle);
        found.is_some_and(|(_, entry)| entry.access == access && entry.range.contains(range))
    }

    /// The kernel MR that `handle` names, if it holds `len` bytes from `address`.
    #[inline]
    pub(crate) fn source(
        &self,
        handle: u64,
        address: u64,
        len: u32,
    ) -> Option<(SlotId, &Shared<Region>)> {
        let (id, entry) = self.find(handle)?;
        let end = address.checked_sub(entry.range.start as u64)?;
        let fits = end.checked_add(len.into())? <= entry.range.len() as u64;
        Some((id, entry.memory.region().filter(|_| fits)?))
    }

    /// Books a write that has been posted from the entry with `handle`.
    #[inline]
    pub(crate) fn begin_write(&mut self, handle: u64) {
        if let Some((id, _)) = self.table.find(handle) {
            self.acquire(id, 0, 1);
            self.writes += 1;
        }
    }

    /// Books the completion of such a write.
    #[inline]
    pub(super) fn end_write(&mut self, id: SlotId) {
        // A cache that was closed without waiting for its writes is empty.
        if let Some(writes) = self.writes.checked_sub(1) {
            self.writes = writes;
            self.release(id, 0, 1);
        }
    }

    pub(super) fn writes(&self) -> u32 {
        self.writes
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
                self.stats.remove += 1;
                self.bury(id);
            } else {
                entry.life = Life::Doomed;
                self.by_address.remove(entry.range, id);
            }
        }
    }

    fn evict(&mut self, id: SlotId) -> Option<Interval> {
        let range = self.bury(id)?;
        trace::cache_evict(self.file, range);
        self.stats.evict += 1;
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
