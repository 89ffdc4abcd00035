// SPDX-License-Identifier: GPL-2.0

//! A job's means of fast registration: spare MRs, and the queue pairs that load them.

use crate::{
    abstractions::{
        rdma::{
            address::Address,
            dma_buf_mr::{DmaBufPages, DmaBufRegion, RevocationObserver},
            mr::{FastMr, MappedPages, PageRegion},
            pd::ProtectionDomain,
            registration_qp::RegistrationQp,
        },
        shared::Shared,
    },
    rv_params,
};
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Mutex, MutexGuard},
    time::Delta,
};

/// The most registrations of one job that can be under way at once.
const REGISTRATION_QPS: usize = 4;
/// A local operation that takes this long means a dead device.
pub(super) const TIMEOUT: Delta = Delta::from_secs(10);
/// Only 8 bits of a key vary, and an MR is destroyed before it would repeat one.
const KEYS_PER_MR: u32 = 255;

#[derive(Default)]
struct SpareMrs {
    /// By capacity, then by age. Reusing the oldest keeps a dead key dead for longest.
    mrs: RBTree<(u32, u64), FastMr>,
    count: u32,
    returned: u64,
}

/// Registers memory in a job's PD. Everything here sleeps.
#[pin_data]
pub(crate) struct Pool {
    #[pin]
    spares: Mutex<SpareMrs>,
    /// All but the first are made when ranks contend, and any again after it has broken.
    #[pin]
    qps: [Mutex<Option<RegistrationQp>>; REGISTRATION_QPS],
    pd: Shared<ProtectionDomain>,
    address: Address,
}

impl Pool {
    /// Makes a pool that has no spare MRs yet.
    pub(crate) fn new(pd: &Shared<ProtectionDomain>, address: &Address) -> Result<Shared<Self>> {
        let mut first = Some(RegistrationQp::new(pd, address, TIMEOUT)?);
        Shared::pin_init(pin_init!(Self {
            spares <- new_mutex!(SpareMrs::default()),
            qps <- pin_init::pin_init_array_from_fn(|_| new_mutex!(first.take())),
            pd: pd.clone(),
            address: address.clone(),
        }))
    }

    fn with_qp<R>(&self, work: impl FnOnce(&mut RegistrationQp) -> R) -> Result<R> {
        let [first, ..] = &self.qps;
        let free = self.qps.iter().find_map(Mutex::try_lock);
        let mut slot = free.unwrap_or_else(|| first.lock());
        if self.repair(&mut slot).is_err() {
            // While the job's GID is away none can be made, but the first may still work.
            drop(slot);
            slot = first.lock();
            self.repair(&mut slot)?;
        }
        (*slot).as_mut().map(work).ok_or(EIO)
    }

    fn repair(&self, slot: &mut MutexGuard<'_, Option<RegistrationQp>>) -> Result {
        if slot.as_ref().is_none_or(RegistrationQp::is_broken) {
            **slot = Some(RegistrationQp::new(&self.pd, &self.address, TIMEOUT)?);
        }
        Ok(())
    }

    /// The oldest spare of `capacity`. A full pool that has none loses one of another size, or
    /// sizes that are no longer used would keep the present ones out for good.
    fn take_spare(&self, capacity: u32) -> Option<FastMr> {
        let mut spares = self.spares.lock();
        let cursor = spares.mrs.cursor_lower_bound(&(capacity, 0));
        let key = match cursor.map(|cursor| *cursor.current().0) {
            Some(key) if key.0 == capacity => key,
            _ if spares.count < rv_params::fr_batch_size.get() => return None,
            _ => *spares.mrs.keys().min_by_key(|(_, age)| *age)?,
        };
        spares.count -= 1;
        let mr = spares.mrs.remove(&key);
        drop(spares);
        mr.filter(|mr| mr.capacity() == capacity)
    }

    /// A spare or new MR for `count` pages.
    pub(super) fn get(&self, count: u32) -> Result<FastMr> {
        let most = self.pd.device().limits().fast_reg_pages;
        let capacity = count.checked_next_power_of_two().unwrap_or(most).min(most);
        match self.take_spare(capacity) {
            Some(mr) => Ok(mr),
            None => FastMr::new(&self.pd, capacity),
        }
    }

    /// Gives `pages` keys that are usable at once.
    pub(super) fn register(&self, mr: FastMr, pages: MappedPages) -> Result<PageRegion> {
        self.with_qp(|qp| qp.register(mr, pages))?
    }

    /// The same for pages of a dma-buf, at `address`. Their MR will not come back.
    pub(super) fn register_dma_buf<O: RevocationObserver>(
        &self,
        mr: FastMr,
        pages: DmaBufPages<O>,
        address: usize,
    ) -> Result<DmaBufRegion<O>> {
        self.with_qp(|qp| DmaBufRegion::new(qp, mr, pages, address))?
    }

    /// Gives the spare MRs back to the device. Returns whether there were any.
    pub(crate) fn destroy_spares(&self) -> bool {
        // Under the lock, so that whoever finds none here can have what they took up.
        let mut spares = self.spares.lock();
        spares.mrs = RBTree::new();
        core::mem::take(&mut spares.count) != 0
    }

    /// Kills the keys of `region` and unpins it. Keeps its MR if that has up to `most_pages`.
    pub(super) fn release(&self, region: PageRegion, most_pages: u32) {
        let limit = rv_params::fr_batch_size.get();
        if !region.is_recyclable()
            || region.registrations() >= KEYS_PER_MR
            || region.capacity() > most_pages
            || self.spares.lock().count >= limit
        {
            return;
        }
        let Ok(Some(mr)) = self.with_qp(|qp| qp.invalidate(region)) else {
            return;
        };
        let spares = &mut *self.spares.lock();
        spares.returned += 1;
        let key = (mr.capacity(), spares.returned);
        let kept = spares
            .mrs
            .try_create_and_insert(key, mr, GFP_KERNEL_ACCOUNT);
        spares.count += u32::from(kept.is_ok());
    }
}
