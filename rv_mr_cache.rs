// SPDX-License-Identifier: GPL-2.0

//! A file's cache of memory registrations.
//!
//! One MMU notifier follows the owner's whole address space. A notifier for each entry would cost
//! an allocation and a sleeping removal on every miss and eviction.

mod entries;
mod mr;
mod pool;
#[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
mod user;

pub(crate) use entries::{CacheCounters, Keys};
pub(crate) use mr::{Backend, MrParams};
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
        rdma::mr::Region,
        shared::Shared,
        wait::TimedCompletion,
    },
    rv_clock::now,
    rv_log::limited,
    rv_table::{SlotId, Storage},
};
use entries::Entries;
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex},
    task::might_sleep,
    time::Delta,
};
use mr::{Mr, Pinned};

/// How often a miss pins pages that change meanwhile, before it settles for an invalidated entry.
const PIN_ATTEMPTS: u32 = 3;

/// The part of a cache that completions and the MMU notifier reach.
#[pin_data]
struct CacheState {
    #[pin]
    entries: SpinLockBh<Entries>,
    /// Held while dead entries are released, so that whoever needs them gone can wait for that.
    #[pin]
    releasing: Mutex<()>,
    /// Signalled for each write that ends once the cache has stopped giving out sources.
    #[pin]
    write_ended: TimedCompletion,
}

impl CacheState {
    #[inline]
    fn lock(&self) -> SpinLockBhGuard<'_, Entries> {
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

    /// Returns once every entry that is dead by now has been released.
    fn release_dead(&self) {
        let _releasing = self.releasing.lock();
        core::iter::from_fn(|| self.lock().take_dead()).for_each(Mr::release);
    }
}

impl Task for CacheState {
    fn run(this: &Actor<Self>) {
        this.release_dead();
    }
}

impl Observer for Actor<CacheState> {
    fn invalidate(&self, range: Interval) {
        CacheState::update(self, |entries| entries.invalidate(range));
    }
}

/// One write's reference on a cache entry. Dropping never sleeps, and gives it back.
pub(crate) struct Source {
    /// `None` only while it is being dropped.
    mr: Option<Shared<Mr>>,
    state: Actor<CacheState>,
    entry: SlotId,
    len: u32,
}

impl Source {
    /// The memory.
    #[inline]
    pub(crate) fn region(&self) -> Option<&Region> {
        self.mr.as_ref()?.region()
    }

    /// The bytes to send.
    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.len
    }
}

impl Drop for Source {
    #[inline]
    fn drop(&mut self) {
        CacheState::update(&self.state, |entries| {
            entries.end_write(self.entry, self.mr.take());
            if entries.is_closing {
                self.state.write_ended.complete();
            }
        });
    }
}

/// What an eviction has freed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Evicted {
    pub(crate) bytes: u64,
    pub(crate) count: u32,
}

/// Unpins idle memory in the caller's other caches. Gets the bytes wanted, and returns whether it
/// found any.
pub(crate) type EvictElsewhere<'a> = &'a dyn Fn(u64) -> bool;

/// A cache. Dropping sleeps.
#[pin_data]
pub(crate) struct Cache {
    space: AddressSpace<Actor<CacheState>>,
    /// Held for the whole of a miss. `None` once the cache is closed.
    #[pin]
    backend: Mutex<Option<Backend>>,
}

impl Cache {
    /// Makes an empty cache for the calling process.
    pub(crate) fn new(file: u64, limit_mib: u32, backend: Backend) -> Result<impl PinInit<Self>> {
        let state = Actor::new(pin_init!(CacheState {
            entries <- new_spinlock_bh!(Entries::new(file, limit_mib)),
            releasing <- new_mutex!(()),
            write_ended <- TimedCompletion::new(),
        }))?;
        let space = AddressSpace::follow_current(state).map_err(|error| match error {
            EINTR => ERESTARTNOINTR,
            _ => error,
        })?;
        Ok(pin_init!(Self {
            space,
            backend <- new_mutex!(Some(backend)),
        }))
    }

    #[inline]
    fn state(&self) -> &Actor<CacheState> {
        self.space.observer()
    }

    /// Whether the caller runs in the address space that the cache follows.
    #[inline]
    pub(crate) fn is_owner(&self) -> bool {
        self.space.is_current()
    }

    /// Takes a user reference on an entry that can serve `request`, if there is one.
    #[inline]
    pub(crate) fn hit(&self, request: &MrParams) -> Option<Keys> {
        self.state().lock().hit(request)
    }

    /// Takes a reference on the kernel MR that `handle` names, if that holds `len` bytes from
    /// `address` and, if that is given, was `registered` with that range and access.
    #[inline]
    pub(crate) fn source(
        &self,
        handle: u64,
        address: u64,
        len: u32,
        registered: Option<(Interval, u32)>,
    ) -> Option<Source> {
        let mut entries = self.state().lock();
        if registered.is_some_and(|(range, access)| !entries.matches(handle, range, access)) {
            return None;
        }
        let (entry, mr) = entries.begin_write(handle, address, len)?;
        Some(Source {
            mr: Some(mr),
            state: self.state().clone(),
            entry,
            len,
        })
    }

    /// Registers what [`Self::hit`] did not find, and takes a user reference on it.
    pub(crate) fn miss(
        &self,
        request: &MrParams,
        evict_elsewhere: EvictElsewhere<'_>,
    ) -> Result<Keys> {
        let state = self.state();
        let backend = self.backend.lock();
        let backend = backend.as_ref().ok_or(ENXIO)?;
        backend.check(request)?;
        let mut entries = state.lock();
        // Another thread may have registered it while this one waited.
        if let Some(keys) = entries.hit(request) {
            return Ok(keys);
        }
        let (has_dead, storage_needed) = (entries.has_dead(), entries.storage_needed());
        drop(entries);
        if has_dead {
            state.release_dead();
        }

        let prepare = || {
            if let Some(slots) = storage_needed {
                let storage = Storage::new(slots)?;
                let _left_over = state.lock().grow(storage);
            }
            let node = Node::new()?;
            let pinned = self.pin(backend, request, evict_elsewhere)?;
            Ok((backend.register(pinned, request)?, node))
        };
        let (mr, node) = prepare().inspect_err(|_: &Error| state.lock().counters.failed += 1)?;

        // Only a miss takes up room, so what is made here stays free.
        let fits = |entries: &Entries| entries.has_room_for(request.range.len() as u64);
        let mut entries = state.lock();
        if !fits(&entries) {
            drop(entries);
            self.evict(|entries, _| (!fits(entries)).then(|| entries.evict_oldest())?);
            entries = state.lock();
        }
        let inserted = if fits(&entries) {
            entries.insert(request, mr, node)
        } else {
            entries.counters.full += 1;
            Err(mr)
        };
        drop(entries);
        inserted.map_err(|mr| {
            Mr::release(mr);
            ENOMEM
        })
    }

    /// Pins the pages, and leaves their range watched unless they keep changing.
    fn pin(
        &self,
        backend: &Backend,
        request: &MrParams,
        evict_elsewhere: EvictElsewhere<'_>,
    ) -> Result<Pinned> {
        let mut attempts = 1;
        loop {
            self.state().lock().watch(request.range);
            // A change that began before the watch is not reported again, so it has to end first.
            self.space.wait_for_changes();
            match backend.pin(request) {
                // Pinning can itself replace pages, as when it breaks copy-on-write.
                Ok(_) if attempts < PIN_ATTEMPTS && !self.state().lock().is_undisturbed() => {
                    attempts += 1;
                }
                Err(ENOMEM | EPERM) => {
                    self.make_memlock_room(request.range.len(), evict_elsewhere)?
                }
                result => return result,
            }
        }
    }

    /// After a failure to pin `len` bytes: unpins some idle memory, if that can help.
    fn make_memlock_room(&self, len: usize, evict_elsewhere: EvictElsewhere<'_>) -> Result {
        let Memlock { pinned, limit } = Memlock::current().ok_or(ENOMEM)?;
        // The background may have unpinned something since the failure.
        self.state().release_dead();
        let missing = pinned.saturating_add(len).saturating_sub(limit) as u64;
        if len <= limit {
            let unpinned = Memlock::current().is_some_and(|now| now.pinned < pinned);
            if unpinned || self.evict_oldest(missing, 1).count != 0 || evict_elsewhere(missing) {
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
        CacheState::update(
            self.state(),
            #[inline(always)]
            |entries| entries.deregister(handle, range, access),
        )
    }

    /// Runs `step`, which is told the totals so far, until it evicts nothing. Unpins what it has.
    ///
    /// The lock is dropped after each entry, since a process decides how many there are.
    fn evict(&self, mut step: impl FnMut(&mut Entries, &Evicted) -> Option<Interval>) -> Evicted {
        let mut evicted = Evicted::default();
        loop {
            let range = step(&mut self.state().lock(), &evicted);
            let Some(range) = range else { break };
            evicted.bytes = evicted.bytes.saturating_add(range.len() as u64);
            evicted.count = evicted.count.saturating_add(1);
            might_sleep();
        }
        self.state().release_dead();
        evicted
    }

    /// Evicts one idle entry that holds `range` and has that `access`. Returns whether it did.
    pub(crate) fn evict_one(&self, range: Interval, access: u32) -> bool {
        let evicted = self.state().lock().evict_holding(range, access);
        self.state().release_dead();
        evicted.is_some()
    }

    /// Evicts every idle entry that overlaps `range`.
    pub(crate) fn evict_range(&self, mut range: Interval) -> Evicted {
        self.evict(|entries, _| {
            let evicted = entries.evict_overlapping(range)?;
            // Whatever starts lower is in use.
            range.start = range.start.max(evicted.start);
            Some(evicted)
        })
    }

    /// Evicts the longest idle entries: at least one, and then until both targets are met.
    pub(crate) fn evict_oldest(&self, bytes: u64, count: u32) -> Evicted {
        self.evict(|entries, evicted| {
            let is_short = evicted.bytes < bytes || evicted.count < count.max(1);
            is_short.then(|| entries.evict_oldest())?
        })
    }

    /// The counters.
    pub(crate) fn counters(&self) -> CacheCounters {
        self.state().lock().counters
    }

    /// Gives out no more sources, and waits for those in use: for at most `idle_limit` between two
    /// that come back, and `limit` in all. Returns whether all have.
    pub(crate) fn wait_for_writes(&self, idle_limit: Delta, limit: Delta) -> bool {
        let (state, end) = (self.state(), now() + limit);
        state.lock().is_closing = true;
        while state.lock().has_writes() {
            if now() >= end || !state.write_ended.wait(idle_limit.min(end - now())) {
                return false;
            }
        }
        true
    }

    /// Releases every entry, whatever references it has, and admits no more.
    pub(crate) fn close(&self) {
        let state = self.state();
        *self.backend.lock() = None;
        let _releasing = state.releasing.lock();
        let entries = core::mem::replace(&mut *state.lock(), Entries::new(0, 0));
        entries.into_mrs().for_each(Mr::release);
    }
}
