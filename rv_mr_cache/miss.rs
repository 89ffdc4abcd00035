// SPDX-License-Identifier: GPL-2.0

//! REG_MEM, when it does not get a hit at once.
//!
//! Pages are pinned with no lock held and no device kept. So a page fault delays only those misses
//! of the same file that the new entry will serve.

use super::{
    entries::{Entries, Keys},
    mr::{Mr, MrParams},
    reclaim::{Reclaimer, Sharers},
    state::CacheState,
    Cache,
};
use crate::{
    abstractions::{
        interval_tree::{Interval, Node},
        mmu_notifier::Epoch,
        shared::Shared,
        user_pages::PinnedPages,
    },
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

/// The misses of a file that are under way, each with its range and access.
#[pin_data]
pub(super) struct Misses {
    #[pin]
    all: Mutex<KVec<(Interval, u32)>>,
    #[pin]
    ended: CondVar,
}

impl Misses {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            all <- new_mutex!(KVec::new()),
            ended <- new_condvar!(),
        })
    }

    /// Waits for any miss that will serve `request`. Then lists it, until the result is dropped.
    fn begin(&self, request: &MrParams) -> Result<impl Sized + '_> {
        let own = (request.range, request.access);
        let serves = |other: &(Interval, u32)| other.0.contains(own.0) && other.1 == own.1;
        let mut all = self.all.lock();
        while all.iter().any(serves) {
            if self.ended.wait_interruptible(&mut all) {
                return Err(ERESTARTNOINTR);
            }
        }
        all.push(own, GFP_KERNEL_ACCOUNT)?;
        Ok(ScopeGuard::new(move || {
            self.all.lock().retain(|other| *other != own);
            self.ended.notify_all();
        }))
    }
}

impl Cache {
    /// Finds or registers what [`Self::hit`] did not find, and takes a user reference on it.
    pub(crate) fn miss(&self, request: &MrParams, sharers: &dyn Sharers) -> Result<Keys> {
        let _listed = self.misses.begin(request)?;
        if let Some(keys) = self.find_unchanged(request) {
            return Ok(keys);
        }
        let count_failure = |_: &Error| self.state.lock().counters.failed += 1;
        {
            let backend = self.backend.lock();
            let backend = backend.as_ref().ok_or(ENXIO)?;
            backend.check(request)?;
            backend.check_pd(request).inspect_err(count_failure)?;
            self.state.lock().admit(request.range)?;
        }
        // One for each that is made keeps them from piling up, however slow the background is.
        self.state
            .release(|entries| entries.take_dead(Interval::ALL));

        let own = Some(self);
        let reclaimer = Reclaimer { own, sharers };
        let pinned = self.pin(request, reclaimer).inspect_err(count_failure);
        let backend = self.backend.lock();
        let backend = backend.as_ref().ok_or(ENXIO)?;
        let (pages, epoch) = pinned?;
        let register = || {
            let storage_needed = self.state.lock().storage_needed();
            if let Some(slots) = storage_needed {
                let storage = Storage::new(slots)?;
                let _left_over = self.state.lock().grow(storage);
            }
            Ok((Node::new()?, backend.register(pages, request, reclaimer)?))
        };
        let (node, mr) = register().inspect_err(count_failure)?;
        self.insert(request, mr, node, epoch)
    }

    /// Looks again for a hit, also among the entries whose pages may have been replaced.
    fn find_unchanged(&self, request: &MrParams) -> Option<Keys> {
        loop {
            let mut entries = self.state.lock();
            if let Some(keys) = entries.hit(request) {
                return Some(keys);
            }
            let entry = entries.find_unconfirmed(request)?;
            drop(entries);
            if CacheState::confirm(&self.state, entry) {
                return self.state.lock().hit_confirmed(entry, request);
            }
        }
    }

    /// Returns the pages, and a moment before they were looked up.
    fn pin(
        &self,
        request: &MrParams,
        reclaimer: Reclaimer<'_>,
    ) -> Result<(PinnedPages, Option<Epoch>)> {
        let (space, mut attempts) = (&self.state.space, 1);
        loop {
            let epoch = space.epoch();
            let pages = request.pin(reclaimer)?;
            let driver_would_fault =
                request.is_user_mr() && !space.is_unchanged_since(epoch) && !pages.are_mapped();
            if !driver_would_fault || attempts == PIN_ATTEMPTS {
                return Ok((pages, epoch));
            }
            attempts += 1;
        }
    }

    /// Evicts what has to go, and adds the entry. The caller keeps other misses from adding any.
    fn insert(
        &self,
        request: &MrParams,
        mr: Shared<Mr>,
        node: Node<SlotId>,
        epoch: Option<Epoch>,
    ) -> Result<Keys> {
        let (state, range) = (&self.state, request.range);
        let evict = |entries: &mut Entries| {
            let helps = !entries.has_room_for(range) && entries.could_make_room_for(range);
            helps.then(|| entries.evict_for_room())?
        };
        while state.release(evict).is_some() {}
        let inserted = CacheState::update(state, |entries| {
            entries.insert(request, mr, node, state.space.is_unchanged_since(epoch))
        });
        inserted.map_err(|mr| {
            Mr::release(mr);
            ENOMEM
        })
    }
}
