// SPDX-License-Identifier: GPL-2.0

//! REG_MEM, when it does not get a hit at once. `gpu.rs` takes the same steps with other pages.
//!
//! Pages are pinned with no lock held and no device kept. So a page fault delays only those misses
//! of the same file that the new entry will serve.

use super::{
    entries::{Entries, Keys},
    mr::Mr,
    reclaim::{Limit, Reclaimer, Refusal, Sharers},
    state::CacheState,
    Cache, MrParams,
};
use crate::{
    abstractions::{
        dma_buf::UserMapping,
        interval_tree::{Interval, Node},
        mmu_notifier::Epoch,
        shared::Shared,
        user_pages::PinnedPages,
    },
    rv_error::{ExtError, ExtResult, Obstacle},
    rv_pinned::{Account, PinnedCharge},
    rv_table::{SlotId, Storage},
};
use kernel::{
    prelude::*,
    sync::{new_condvar, new_mutex, CondVar, Mutex},
    types::ScopeGuard,
};

/// How often a user MR's pages are faulted in, if the process keeps replacing them, before the
/// driver is left to do that.
const PIN_ATTEMPTS: u32 = 8;

#[derive(Default)]
struct UnderWay {
    /// Each with its range and access.
    misses: KVec<(Interval, u32)>,
    is_awaited: bool,
}

/// The misses of a file that are under way.
#[pin_data]
pub(super) struct Misses {
    #[pin]
    all: Mutex<UnderWay>,
    #[pin]
    ended: CondVar,
}

impl Misses {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            all <- new_mutex!(UnderWay::default()),
            ended <- new_condvar!(),
        })
    }

    /// Waits for any miss that will serve this one. Then lists it, until the result is dropped.
    pub(super) fn begin(&self, range: Interval, access: u32) -> Result<impl Sized + '_> {
        let own = (range, access);
        let serves = |other: &(Interval, u32)| other.0.contains(own.0) && other.1 == own.1;
        let mut all = self.all.lock();
        while all.misses.iter().any(serves) {
            all.is_awaited = true;
            if self.ended.wait_interruptible(&mut all) {
                return Err(ERESTARTNOINTR);
            }
        }
        all.misses.push(own, GFP_KERNEL_ACCOUNT)?;
        Ok(ScopeGuard::new(move || {
            let all = &mut *self.all.lock();
            all.misses.retain(|other| *other != own);
            if core::mem::take(&mut all.is_awaited) {
                self.ended.notify_all();
            }
        }))
    }
}

/// The error for a cache that has no backend, or none any more.
#[cold]
pub(super) fn no_backend(errno: &Error) -> ExtError {
    match *errno {
        EINVAL => Obstacle::State.error(EINVAL, "a file in GPU_ONLY mode has no device"),
        errno => errno.into(),
    }
}

impl Cache {
    /// Finds or registers what [`Self::hit`] did not find, and takes a user reference on it.
    pub(crate) fn miss(&self, request: &MrParams, sharers: &dyn Sharers) -> ExtResult<Keys> {
        let _listed = self.misses.begin(request.range, request.access)?;
        if let Some(keys) = self.find_unchanged(request) {
            return Ok(keys);
        }
        self.check(request)?;
        self.admit(request.range)?;

        let own = Some(self);
        let reclaimer = Reclaimer { own, sharers };
        let pinned = self.pin(request, reclaimer);
        let pinned = pinned.inspect_err(|_| self.count_failure());
        let backend = self.backend.lock();
        let backend = backend.as_ref().map_err(no_backend)?;
        let (pages, charge, epoch) = pinned?;
        let register = || -> ExtResult<_> {
            let node = self.reserve()?;
            Ok((node, backend.register(pages, charge, request, reclaimer)?))
        };
        let (node, mr) = register().inspect_err(|_| self.count_failure())?;
        self.insert(request.range, drop, |entries| {
            let is_unchanged = self.state.space.is_unchanged_since(epoch);
            entries.insert(request, mr, node, is_unchanged)
        })
    }

    #[cold]
    pub(super) fn count_failure(&self) {
        self.state.lock().counters.failed += 1;
    }

    /// Refuses what could never be registered.
    pub(super) fn check(&self, request: &MrParams) -> ExtResult {
        let backend = self.backend.lock();
        let backend = backend.as_ref().map_err(no_backend)?;
        backend.check(request)?;
        backend
            .check_pd(request)
            .inspect_err(|_| self.count_failure())
    }

    /// Refuses what would not fit even without the idle entries.
    pub(super) fn admit(&self, range: Interval) -> ExtResult {
        let mut admitted = Ok(());
        // One for each that is made keeps them from piling up, however slow the background is.
        self.state.release(|entries| {
            admitted = entries.admit(range);
            admitted.ok()?;
            entries.take_dead(Interval::ALL)
        });
        admitted
    }

    /// Allocates what an entry needs. The caller keeps other misses from adding any.
    pub(super) fn reserve(&self) -> Result<Node<SlotId>> {
        let storage_needed = self.state.lock().storage_needed();
        if let Some(slots) = storage_needed {
            let storage = Storage::new(slots)?;
            let _left_over = self.state.lock().grow(storage);
        }
        Node::new()
    }

    /// Looks again for a hit, also among the entries whose pages may have been replaced.
    fn find_unchanged(&self, request: &MrParams) -> Option<Keys> {
        loop {
            let mut entries = self.state.lock();
            if let Some(keys) = entries.hit(request.range, request.access) {
                return Some(keys);
            }
            let entry = entries.find_unconfirmed(request)?;
            drop(entries);
            if CacheState::confirm(&self.state, entry) {
                return self.state.lock().hit_confirmed(entry, request);
            }
        }
    }

    /// Returns the pages, their charge, and a moment before they were looked up.
    fn pin(
        &self,
        request: &MrParams,
        reclaimer: Reclaimer<'_>,
    ) -> ExtResult<(PinnedPages, PinnedCharge, Option<Epoch>)> {
        let (account, len) = (self.account.as_ref().ok_or(EINVAL)?, request.range.len());
        let full = |excess| Refusal::Full(Limit::UserPinned(excess));
        let charge = reclaimer.retry(|| Account::charge(account, len).map_err(full))?;
        let (space, mut attempts) = (&self.state.space, 1);
        loop {
            let epoch = space.epoch();
            let pages = request.pin(reclaimer)?;
            let driver_would_fault =
                request.is_user_mr() && !space.is_unchanged_since(epoch) && !pages.are_mapped();
            if !driver_would_fault || attempts == PIN_ATTEMPTS {
                return Ok((pages, charge, epoch));
            }
            attempts += 1;
        }
    }

    /// Evicts what has to go, and has `add` add the entry. The caller keeps other misses from
    /// adding any, and gets the mappings that go.
    pub(super) fn insert<R>(
        &self,
        range: Interval,
        mut unmap: impl FnMut(Option<UserMapping>),
        add: impl FnOnce(&mut Entries) -> Result<R, Shared<Mr>>,
    ) -> ExtResult<R> {
        let evict = |entries: &mut Entries| {
            let helps = !entries.has_room_for(range) && entries.could_make_room_for(range);
            helps.then(|| entries.evict_for_room())?
        };
        while let Some((_, mapping)) = self.state.release_keeping_mapping(evict) {
            unmap(mapping);
        }
        CacheState::update(&self.state, add).map_err(|mr| {
            unmap(Mr::release(mr));
            self.state.lock().no_room_for(range)
        })
    }
}
