// SPDX-License-Identifier: GPL-2.0

//! The registered memory behind a cache entry.

use super::{
    pool::Pool,
    reclaim::{Limit, Reclaimer, Refusal},
};
use crate::abstractions::{
    interval_tree::Interval,
    rdma::{
        cgroup::ObjectCharge,
        device::Device,
        mr::{Access, MappedPages, Region},
    },
    rv::uapi::IBV_ACCESS_KERNEL,
    shared::Shared,
    user_pages::{MemlockCharge, PageId, PinnedPages},
};
use kernel::{page::PAGE_SIZE, prelude::*};
#[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
use {
    super::UserPd,
    crate::abstractions::{rdma::uverbs::UserRegion, user_pages::Memlock},
};

/// What a file registers memory with.
pub(crate) struct Backend {
    pub(crate) device: Device,
    /// The pool of the file's job. A USER-mode file has none.
    pub(crate) pool: Option<Shared<Pool>>,
    /// The largest MR, in pages, that is worth keeping in the pool.
    pub(crate) most_pooled_pages: u32,
}

/// A registration that a process has asked for.
pub(crate) struct MrParams {
    /// Whole pages.
    pub(crate) range: Interval,
    /// Verbs access bits, and `IBV_ACCESS_KERNEL`.
    pub(crate) access: u32,
    #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
    pub(crate) user_pd: UserPd,
}

impl MrParams {
    /// Whether the device's driver has to pin the pages itself.
    pub(super) fn is_user_mr(&self) -> bool {
        cfg!(CONFIG_INFINIBAND_RV_USER_MR) && self.access & IBV_ACCESS_KERNEL == 0
    }

    fn verbs_access(&self) -> Result<Access> {
        Access::new(self.access & !IBV_ACCESS_KERNEL)
    }

    /// Reads all that the registration needs of the process's memory, and pins its pages. That can
    /// take for ever, so the caller must not be keeping a device.
    pub(super) fn pin(&self, reclaimer: Reclaimer<'_>) -> Result<PinnedPages> {
        #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
        if self.is_user_mr() {
            self.user_pd.input.check()?;
        }
        let refusal = || Refusal::Full(Limit::Memlock(self.range.len()));
        let charge = reclaimer.retry(|| MemlockCharge::new(self.range).ok_or_else(refusal))?;
        PinnedPages::new(charge, self.verbs_access()?.is_writable()).map_err(memory_error)
    }
}

/// The few errors that REG_MEM has for memory that it cannot register.
fn memory_error(error: Error) -> Error {
    match error {
        ENOMEM | ENXIO => error,
        _ => EFAULT,
    }
}

impl Backend {
    fn pool(&self) -> Result<&Shared<Pool>> {
        self.pool.as_ref().ok_or(EINVAL)
    }

    /// Refuses an access or a size that could never be registered.
    pub(super) fn check(&self, request: &MrParams) -> Result {
        request.verbs_access()?;
        if request.is_user_mr() {
            return Ok(());
        }
        self.pool()?;
        let most = self.device.limits().fast_reg_pages as usize;
        if request.range.len() / PAGE_SIZE > most {
            return Err(EINVAL);
        }
        Ok(())
    }

    /// Refuses a user MR that names no PD.
    #[cfg_attr(not(CONFIG_INFINIBAND_RV_USER_MR), expect(unused_variables))]
    pub(super) fn check_pd(&self, request: &MrParams) -> Result {
        #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
        if request.is_user_mr() {
            return request.user_pd.check(&self.device);
        }
        Ok(())
    }

    /// Gives pinned pages their keys.
    pub(super) fn register(
        &self,
        pages: PinnedPages,
        request: &MrParams,
        reclaimer: Reclaimer<'_>,
    ) -> Result<Shared<Mr>> {
        let charge = reclaimer.charge_object(&self.device)?;
        let (local_key, remote_key, kind) = match request {
            #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
            _ if request.is_user_mr() => self.register_in_user_pd(pages, request, reclaimer)?,
            _ => self.register_in_pool(pages, request, reclaimer)?,
        };
        Shared::new(Mr {
            local_key,
            remote_key,
            kind,
            _charge: charge,
        })
    }

    /// What it means that the driver would not make an MR.
    fn refusal(&self, error: Error) -> Refusal {
        if self.device.is_exhaustion(error) {
            Refusal::Full(Limit::Device)
        } else {
            Refusal::Failed(error)
        }
    }

    fn register_in_pool(
        &self,
        pages: PinnedPages,
        request: &MrParams,
        reclaimer: Reclaimer<'_>,
    ) -> Result<(u32, u32, Kind)> {
        let (pool, count) = (self.pool()?, pages.ids().len().try_into()?);
        // No lane takes atomics, and mlx5 may refuse the right with a warning.
        let access = request.verbs_access()?.without_atomics();
        let register = || {
            let pages = MappedPages::new(&self.device, pages, access)?;
            let mr = reclaimer.retry(|| pool.get(count).map_err(|error| self.refusal(error)))?;
            pool.register(mr, pages)
        };
        let region = register().map_err(memory_error)?;
        let (local_key, remote_key) = (region.local_key(), region.remote_key());
        let kind = Kind::Kernel {
            region,
            pool: pool.clone(),
            most_pooled_pages: self.most_pooled_pages,
        };
        Ok((local_key, remote_key, kind))
    }

    /// The driver pins the range again. It takes no page fault unless `pages` have been replaced.
    #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
    fn register_in_user_pd(
        &self,
        mut pages: PinnedPages,
        request: &MrParams,
        reclaimer: Reclaimer<'_>,
    ) -> Result<(u32, u32, Kind)> {
        let (range, access) = (request.range, request.verbs_access()?);
        pages.uncharge();
        let region = reclaimer.retry(|| {
            let file = request.user_pd.open(&self.device)?;
            let region = request.user_pd.register(file, range, access);
            region.map_err(|error| match Memlock::current() {
                // The process has freed the PD since it was checked.
                _ if error == EBADF => Refusal::Failed(EINVAL),
                // Another thread has taken the room since it was given back.
                Some(memlock) if error == ENOMEM && memlock.excess(range.len()) != 0 => {
                    Refusal::Full(Limit::Memlock(range.len()))
                }
                _ => self.refusal(error),
            })
        })?;
        // Pages that are there before and after are the ones that the driver has.
        let pages = match pages.are_mapped() {
            true => pages.unpin(),
            false => KVVec::new(),
        };
        let (local_key, remote_key) = (region.local_key(), region.remote_key());
        Ok((local_key, remote_key, Kind::User { region, pages }))
    }
}

enum Kind {
    Kernel {
        region: Region,
        pool: Shared<Pool>,
        most_pooled_pages: u32,
    },
    #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
    User {
        region: UserRegion,
        pages: KVVec<PageId>,
    },
}

/// Pinned pages with keys. Dropping sleeps.
pub(super) struct Mr {
    pub(super) local_key: u32,
    pub(super) remote_key: u32,
    kind: Kind,
    _charge: ObjectCharge,
}

impl Mr {
    /// The region, if the job's lanes can send from it.
    #[inline]
    pub(super) fn region(&self) -> Option<&Region> {
        match &self.kind {
            Kind::Kernel { region, .. } => Some(region),
            #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
            Kind::User { .. } => None,
        }
    }

    /// Which pages it has, or none if that is not known.
    pub(super) fn pages(&self) -> &[PageId] {
        match &self.kind {
            Kind::Kernel { region, .. } => region.pages().ids(),
            #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
            Kind::User { pages, .. } => pages,
        }
    }

    /// Kills the keys and unpins the pages, before it returns unless a write still holds them.
    pub(super) fn release(this: Shared<Self>) {
        let Some(mr) = Shared::into_inner(this) else {
            return;
        };
        match mr.kind {
            Kind::Kernel {
                region,
                pool,
                most_pooled_pages,
            } => pool.release(region, most_pooled_pages),
            #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
            Kind::User { region, .. } => drop(region),
        }
    }
}
