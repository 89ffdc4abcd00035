// SPDX-License-Identifier: GPL-2.0

//! A file's caches of memory registrations: one of its process's memory, and one of GPU memory.
//! They differ only in where a miss gets its pages, and in what makes an entry stale.
//!
//! One MMU notifier follows the owner's whole address space. A notifier for each entry would cost
//! an allocation and a sleeping removal on every miss and eviction.

mod backend;
mod entries;
mod file_cache;
mod gpu;
mod miss;
mod mr;
mod pool;
mod reclaim;
mod state;
#[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
mod user;

pub(crate) use backend::{Backend, MrParams};
pub(crate) use entries::{Amount, CacheCounters, Keys};
pub(crate) use file_cache::FileCache;
pub(crate) use gpu::{Allocation, GpuCache};
pub(crate) use pool::Pool;
pub(crate) use reclaim::{Limit, Reclaimer, Sharers};
#[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
pub(crate) use user::UserPd;

use crate::{
    abstractions::{
        actor::Actor,
        interval_tree::Interval,
        mmu_notifier::{AddressSpace, Subscription},
        rdma::mr::Region,
        shared::Shared,
    },
    rv_clock::now,
    rv_pinned::Account,
    rv_table::SlotId,
};
use entries::Entries;
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
    time::Delta,
};
use miss::Misses;
use mr::Mr;
use state::{CacheState, Memory};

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

/// The address space that a cache is to follow. Dropping never sleeps.
pub(crate) struct Owner(AddressSpace<Actor<CacheState>>);

impl Owner {
    /// The caller's. This waits for its `mmap_lock`, and may have the system call start again. So
    /// it should come before the caller keeps a device, or does anything that it would have to undo.
    pub(crate) fn current() -> Result<Self> {
        match AddressSpace::current() {
            Err(EINTR) => Err(ERESTARTNOINTR),
            space => space.map(Self),
        }
    }
}

/// A cache. Dropping sleeps.
#[pin_data]
pub(crate) struct Cache {
    state: Actor<CacheState>,
    _subscription: Subscription<Actor<CacheState>>,
    /// `None` for GPU memory.
    account: Option<Arc<Account>>,
    #[pin]
    misses: Misses,
    /// Held from when a miss has its pages until it has its entry. `EINVAL` if the file has no
    /// device, and `ENXIO` once the cache is closed.
    #[pin]
    backend: Mutex<Result<Backend>>,
}

impl Cache {
    /// Makes an empty cache of the owner's memory. Without a `backend` it stays empty.
    pub(crate) fn new(
        file: u64,
        limit_mib: u32,
        owner: Owner,
        backend: Option<Backend>,
        account: Arc<Account>,
    ) -> Result<impl PinInit<Self>> {
        Self::of(Memory::Host, file, limit_mib, owner, backend, Some(account))
    }

    fn of(
        memory: Memory,
        file: u64,
        limit_mib: u32,
        owner: Owner,
        backend: Option<Backend>,
        account: Option<Arc<Account>>,
    ) -> Result<impl PinInit<Self>> {
        let state = CacheState::new(memory, Entries::new(file, limit_mib), owner.0)?;
        let subscription = state.space.subscribe(state.clone())?;
        Ok(pin_init!(Self {
            state,
            _subscription: subscription,
            account,
            misses <- Misses::new(),
            backend <- new_mutex!(backend.ok_or(EINVAL)),
        }))
    }

    /// Whether the caller runs in the address space that the cache follows.
    #[inline]
    pub(crate) fn is_owner(&self) -> bool {
        self.state.space.is_current()
    }

    /// The user whose `mr_user_limit` its pages count against.
    pub(crate) fn accountable_uid(&self) -> Option<u32> {
        self.account.as_ref().map(|account| account.uid())
    }

    fn counts_against(&self, limit: Limit) -> bool {
        match limit {
            Limit::Memlock(_) | Limit::UserPinned(_) => self.state.memory == Memory::Host,
            Limit::DmaBufs { .. } => self.state.memory == Memory::Gpu,
            Limit::Cgroup | Limit::Device => true,
        }
    }

    /// Takes a user reference on an entry that holds `range` and has that `access`, if there is one.
    #[inline]
    pub(crate) fn hit(&self, range: Interval, access: u32) -> Option<Keys> {
        self.state.lock().hit(range, access)
    }

    #[inline]
    fn source(
        &self,
        handle: u64,
        address: u64,
        len: u32,
        registered: Option<(Interval, u32)>,
    ) -> Option<Source> {
        let mut entries = self.state.lock();
        if registered.is_some_and(|(range, access)| !entries.matches(handle, range, access)) {
            return None;
        }
        let (entry, mr) = entries.begin_write(handle, address, len)?;
        Some(Source {
            mr: Some(mr),
            state: self.state.clone(),
            entry,
            len,
        })
    }

    #[inline(always)]
    fn deregister(&self, handle: u64, range: Interval, access: u32) -> Result {
        CacheState::update(
            &self.state,
            #[inline(always)]
            |entries| entries.deregister(handle, range, access),
        )
    }

    /// Finds out now which entries in `range` have lost their pages to a change that has ended.
    pub(crate) fn catch_up(&self, range: Interval) {
        // Other threads may keep changing them.
        let mut rounds = 0..self.counters().count;
        while rounds.next().is_some() && CacheState::confirm_changed(&self.state, range) {}
    }

    /// Leaves nothing in `range` pinned that is not in use or idle.
    fn release_dead(&self, range: Interval) {
        self.catch_up(range);
        while self.state.release_dead(range) {}
    }

    /// Evicts one idle entry that holds `range` and has that `access`. Returns whether it did.
    pub(crate) fn evict_one(&self, range: Interval, access: u32) -> bool {
        self.release_dead(range);
        let evict = |entries: &mut Entries| entries.evict_holding(range, access);
        self.state.release(evict).is_some()
    }

    /// Evicts every idle entry that overlaps `range`.
    pub(crate) fn evict_range(&self, range: Interval) -> Amount {
        self.catch_up(range);
        let (mut evicted, mut rest) = (Amount::default(), range);
        while let Some(freed) = self
            .state
            .release(|entries| entries.evict_overlapping(rest))
        {
            evicted.add(freed);
            // Whatever starts lower is in use.
            rest.start = rest.start.max(freed.start);
        }
        self.release_dead(range);
        evicted
    }

    /// Evicts the longest idle entries: at least one, and then until both targets are met. If they
    /// do not suffice, it makes up the rest with dead entries, which it does not count.
    pub(crate) fn evict_oldest(&self, bytes: u64, count: u32) -> Amount {
        let is_short = |freed: Amount| freed.bytes < bytes || freed.count < count.max(1).into();
        let (state, mut evicted) = (&self.state, Amount::default());
        while is_short(evicted) {
            let Some(range) = state.release(Entries::evict_oldest) else {
                break;
            };
            evicted.add(range);
        }
        let mut freed = evicted;
        while is_short(freed) {
            match state.release(|entries| entries.take_dead(Interval::ALL)) {
                Some(range) => freed.add(range),
                None if state.wait_for_release(Interval::ALL) => {}
                None => break,
            }
        }
        evicted
    }

    /// The counters.
    pub(crate) fn counters(&self) -> CacheCounters {
        self.state.lock().counters
    }

    fn refuse_writes(&self) {
        self.state.lock().is_closing = true;
    }

    /// Waits until `end` at most for the sources in use. Returns whether all have come back.
    fn wait_for_writes(&self, idle_limit: Delta, end: Delta) -> bool {
        let state = &self.state;
        while state.lock().has_writes() {
            if now() >= end || !state.write_ended.wait(idle_limit.min(end - now())) {
                return false;
            }
        }
        true
    }

    fn close(&self) {
        *self.backend.lock() = Err(ENXIO);
        self.state.close();
    }
}
