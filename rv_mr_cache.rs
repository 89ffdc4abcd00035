// SPDX-License-Identifier: GPL-2.0

//! A file's cache of memory registrations.
//!
//! One MMU notifier follows the owner's whole address space. A notifier for each entry would cost
//! an allocation and a sleeping removal on every miss and eviction.

mod entries;
mod memory;
mod pool;
#[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
mod user;

pub(crate) use entries::{Entries, Keys};
pub(crate) use memory::{Backend, Request};
pub(crate) use pool::Pool;
#[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
pub(crate) use user::UserPd;

use crate::{
    abstractions::{
        actor::{Actor, Task},
        interval_tree::{Interval, Node},
        lock::{new_spinlock_bh, SpinLockBh, SpinLockBhGuard},
        mmu_notifier::{AddressSpace, Observer},
        process::Memlock,
        uapi::{rv_cache_stats_params_out, rv_evict_params_out},
    },
    rv_log::limited,
    rv_table::{Room, SlotId},
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex},
    task::might_sleep,
};
use memory::{Memory, Pinned};

/// How often a miss pins pages that change meanwhile, before it settles for a doomed entry.
const PIN_ATTEMPTS: u32 = 3;

/// The part of a cache that completions and the MMU notifier reach.
#[pin_data]
pub(crate) struct Store {
    #[pin]
    entries: SpinLockBh<Entries>,
    /// Held while dead entries are released, so that whoever needs them gone can wait for that.
    #[pin]
    reaping: Mutex<()>,
}

impl Store {
    /// Locks the entries.
    #[inline]
    pub(crate) fn lock(&self) -> SpinLockBhGuard<'_, Entries> {
        self.entries.lock()
    }

    /// Changes the entries, and has any that die released in the background.
    #[inline(always)]
    fn update<R>(this: &Actor<Self>, change: impl FnOnce(&mut Entries) -> R) -> R {
        let mut entries = this.lock();
        let result = change(&mut entries);
        if entries.has_dead() {
            this.wake();
        }
        result
    }

    /// Gives back the references of writes that have completed.
    #[inline]
    pub(crate) fn end_writes(this: &Actor<Self>, ids: impl Iterator<Item = SlotId>) {
        Self::update(this, |entries| ids.for_each(|id| entries.end_write(id)));
    }

    /// Returns once every entry that is dead by now has been released.
    fn reap(&self) {
        let _reaping = self.reaping.lock();
        core::iter::from_fn(|| self.lock().take_dead()).for_each(Memory::release);
    }
}

impl Task for Store {
    fn run(this: &Actor<Self>) {
        this.reap();
    }
}

impl Observer for Actor<Store> {
    fn invalidate(&self, range: Interval) {
        Store::update(self, |entries| entries.invalidate(range));
    }
}

/// Unpins idle memory in the caller's other caches. Gets the bytes wanted, and returns whether it
/// found any.
pub(crate) type Siblings<'a> = &'a dyn Fn(u64) -> bool;

/// A cache. Dropping sleeps.
#[pin_data]
pub(crate) struct Cache {
    space: AddressSpace<Actor<Store>>,
    /// Held for the whole of a miss. `None` once the cache is closed.
    #[pin]
    backend: Mutex<Option<Backend>>,
}

impl Cache {
    /// Makes an empty cache for the calling process, and returns it with its store.
    pub(crate) fn new(
        file: u64,
        limit_mib: u32,
        backend: Backend,
    ) -> Result<(impl PinInit<Self>, Actor<Store>)> {
        let store = Actor::new(pin_init!(Store {
            entries <- new_spinlock_bh!(Entries::new(file, limit_mib)),
            reaping <- new_mutex!(()),
        }))?;
        let space = AddressSpace::follow_current(store.clone()).map_err(|error| match error {
            EINTR => ERESTARTNOINTR,
            _ => error,
        })?;
        let cache = pin_init!(Self {
            space,
            backend <- new_mutex!(Some(backend)),
        });
        Ok((cache, store))
    }

    /// The part that writes in flight hold on to.
    #[inline]
    pub(crate) fn store(&self) -> &Actor<Store> {
        self.space.observer()
    }

    /// Whether the caller runs in the address space that the cache follows.
    #[inline]
    pub(crate) fn is_owner(&self) -> bool {
        self.space.is_current()
    }

    /// Takes a user reference on an entry that can serve `request`, if there is one.
    #[inline]
    pub(crate) fn hit(&self, request: &Request) -> Option<Keys> {
        self.store().lock().hit(request)
    }

    /// Registers what [`Self::hit`] did not find, and takes a user reference on it.
    pub(crate) fn miss(&self, request: &Request, siblings: Siblings<'_>) -> Result<Keys> {
        let store = self.store();
        let backend = self.backend.lock();
        let backend = backend.as_ref().ok_or(ENXIO)?;
        backend.check(request)?;
        let mut entries = store.lock();
        // Another thread may have registered it while this one waited.
        if let Some(keys) = entries.hit(request) {
            return Ok(keys);
        }
        let (has_dead, room_needed) = (entries.has_dead(), entries.room_needed());
        drop(entries);
        if has_dead {
            store.reap();
        }

        let prepare = || {
            if let Some(slots) = room_needed {
                let room = Room::new(slots)?;
                let _left_over = store.lock().grow(room);
            }
            let node = Node::new()?;
            let pinned = self.pin(backend, request, siblings)?;
            Ok((backend.register(pinned, request)?, node))
        };
        let (memory, node) = prepare().inspect_err(|_: &Error| store.lock().stats().failed += 1)?;

        // Only a miss takes up room, so what is made here stays free.
        let fits = |entries: &Entries| entries.has_room_for(request.range.len() as u64);
        let mut entries = store.lock();
        if !fits(&entries) {
            drop(entries);
            self.evict(|entries, _| (!fits(entries)).then(|| entries.evict_oldest())?);
            entries = store.lock();
        }
        let inserted = if fits(&entries) {
            entries.insert(request, memory, node)
        } else {
            entries.stats().full += 1;
            Err(memory)
        };
        drop(entries);
        inserted.map_err(|memory| {
            memory.release();
            ENOMEM
        })
    }

    /// Pins the pages, and leaves their range watched unless they keep changing.
    fn pin(&self, backend: &Backend, request: &Request, siblings: Siblings<'_>) -> Result<Pinned> {
        let mut attempts = 1;
        loop {
            self.store().lock().watch(request.range);
            // A change that began before the watch is not reported again, so it has to end first.
            self.space.wait_for_changes();
            match backend.pin(request) {
                // Pinning can itself replace pages, as when it breaks copy-on-write.
                Ok(_) if attempts < PIN_ATTEMPTS && !self.store().lock().is_undisturbed() => {
                    attempts += 1;
                }
                Err(ENOMEM | EPERM) => self.make_memlock_room(request.range.len(), siblings)?,
                result => return result,
            }
        }
    }

    /// After a failure to pin `len` bytes: unpins some idle memory, if that can help.
    fn make_memlock_room(&self, len: usize, siblings: Siblings<'_>) -> Result {
        let Memlock { pinned, limit } = Memlock::current().ok_or(ENOMEM)?;
        // The background may have unpinned something since the failure.
        self.store().reap();
        let missing = pinned.saturating_add(len).saturating_sub(limit) as u64;
        if len <= limit {
            let unpinned = Memlock::current().is_some_and(|now| now.pinned < pinned);
            if unpinned || self.evict_oldest(missing, 1).count != 0 || siblings(missing) {
                return Ok(());
            }
        }
        if missing != 0 {
            limited!(pr_warn!(
                "process {}: cannot pin {} KiB more, with {} KiB in use and an RLIMIT_MEMLOCK \
                 (ulimit -l) of {} KiB\n",
                current!().group_leader().pid(),
                len >> 10,
                pinned >> 10,
                limit >> 10
            ));
        }
        Err(ENOMEM)
    }

    /// Drops a user reference on an entry that holds `range` and has that `access`.
    #[inline]
    pub(crate) fn deregister(&self, handle: u64, range: Interval, access: u32) -> Result {
        Store::update(
            self.store(),
            #[inline(always)]
            |entries| entries.deregister(handle, range, access),
        )
    }

    /// Runs `step`, which is told the totals so far, until it evicts nothing. Unpins what it has.
    ///
    /// The lock is dropped after each entry, since a process decides how many there are.
    fn evict(
        &self,
        mut step: impl FnMut(&mut Entries, &rv_evict_params_out) -> Option<Interval>,
    ) -> rv_evict_params_out {
        let mut evicted = rv_evict_params_out::default();
        loop {
            let range = step(&mut self.store().lock(), &evicted);
            let Some(range) = range else { break };
            evicted.bytes = evicted.bytes.saturating_add(range.len() as u64);
            evicted.count = evicted.count.saturating_add(1);
            might_sleep();
        }
        self.store().reap();
        evicted
    }

    /// Evicts one idle entry that holds `range` and has that `access`. Returns whether it did.
    pub(crate) fn evict_one(&self, range: Interval, access: u32) -> bool {
        let evicted = self.store().lock().evict_holding(range, access);
        self.store().reap();
        evicted.is_some()
    }

    /// Evicts every idle entry that overlaps `range`.
    pub(crate) fn evict_range(&self, mut range: Interval) -> rv_evict_params_out {
        self.evict(|entries, _| {
            let evicted = entries.evict_overlapping(range)?;
            // Whatever starts lower is in use.
            range.start = range.start.max(evicted.start);
            Some(evicted)
        })
    }

    /// Evicts the longest idle entries: at least one, and then until both targets are met.
    pub(crate) fn evict_oldest(&self, bytes: u64, count: u32) -> rv_evict_params_out {
        self.evict(|entries, evicted| {
            let is_short = evicted.bytes < bytes || evicted.count < count.max(1);
            is_short.then(|| entries.evict_oldest())?
        })
    }

    /// The counters.
    pub(crate) fn stats(&self) -> rv_cache_stats_params_out {
        *self.store().lock().stats()
    }

    /// How many writes from this cache's memory are in flight.
    pub(crate) fn writes(&self) -> u32 {
        self.store().lock().writes()
    }

    /// Releases every entry, whatever references it has, and admits no more.
    pub(crate) fn close(&self) {
        let store = self.store();
        *self.backend.lock() = None;
        let _reaping = store.reaping.lock();
        let entries = core::mem::replace(&mut *store.lock(), Entries::new(0, 0));
        entries.into_memory().for_each(Memory::release);
    }
}
