// SPDX-License-Identifier: GPL-2.0

//! The registered memory behind a cache entry.

use super::pool::Pool;
use crate::abstractions::{
    interval_tree::Interval,
    rdma::{
        cgroup::ObjectCharge,
        device::Device,
        mr::{Access, PinnedPages, Region},
    },
    rv::uapi::IBV_ACCESS_KERNEL,
    shared::Shared,
};
use kernel::{page::PAGE_SIZE, prelude::*};
#[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
use {super::UserPd, crate::abstractions::rdma::uverbs::UserRegion};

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
    fn is_kernel_mr(&self) -> bool {
        self.access & IBV_ACCESS_KERNEL != 0
    }

    fn verbs_access(&self) -> Result<Access> {
        Access::new(self.access & !IBV_ACCESS_KERNEL)
    }
}

/// Pinned pages, which may have no keys yet. Dropping sleeps.
pub(super) enum Pinned {
    Kernel(PinnedPages),
    #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
    User(UserRegion),
}

impl Backend {
    fn pool(&self) -> Result<&Shared<Pool>> {
        self.pool.as_ref().ok_or(EINVAL)
    }

    /// Refuses what could never be registered.
    pub(super) fn check(&self, request: &MrParams) -> Result {
        request.verbs_access()?;
        if cfg!(CONFIG_INFINIBAND_RV_USER_MR) && !request.is_kernel_mr() {
            return Ok(());
        }
        self.pool()?;
        let most = self.device.limits().fast_reg_pages as usize;
        if request.range.len() / PAGE_SIZE > most {
            return Err(EINVAL);
        }
        Ok(())
    }

    /// Pins the pages of the calling process. `ENOMEM` or `EPERM` may mean `RLIMIT_MEMLOCK`.
    pub(super) fn pin(&self, request: &MrParams) -> Result<Pinned> {
        let (range, access) = (request.range, request.verbs_access()?);
        #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
        if !request.is_kernel_mr() {
            let region = request.user_pd.register(&self.device, range, access);
            return region.map(Pinned::User);
        }
        // No lane takes atomics, and mlx5 may refuse the right with a warning.
        PinnedPages::new(
            &self.device,
            range.start,
            range.len(),
            access.without_atomics(),
        )
        .map(Pinned::Kernel)
        .map_err(|error| match error {
            ENOMEM | EPERM => error,
            _ => EFAULT,
        })
    }

    /// Gives pinned pages their keys.
    pub(super) fn register(&self, pinned: Pinned, request: &MrParams) -> Result<Shared<Mr>> {
        let charge = ObjectCharge::new(&self.device)?;
        let (local_key, remote_key, kind) = match pinned {
            Pinned::Kernel(pages) => self.register_in_pool(pages, request)?,
            #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
            Pinned::User(region) => (region.local_key(), region.remote_key(), Kind::User(region)),
        };
        Shared::new(Mr {
            local_key,
            remote_key,
            kind,
            _charge: charge,
        })
    }

    fn register_in_pool(&self, pages: PinnedPages, request: &MrParams) -> Result<(u32, u32, Kind)> {
        let pool = self.pool()?;
        let count = (request.range.len() / PAGE_SIZE).try_into()?;
        let region = pool.register(pages, count).map_err(|error| match error {
            ENOMEM | ENXIO => error,
            _ => EFAULT,
        })?;
        let (local_key, remote_key) = (region.local_key(), region.remote_key());
        let kind = Kind::Kernel {
            region,
            pool: pool.clone(),
            most_pooled_pages: self.most_pooled_pages,
        };
        Ok((local_key, remote_key, kind))
    }
}

enum Kind {
    Kernel {
        region: Region,
        pool: Shared<Pool>,
        most_pooled_pages: u32,
    },
    #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
    User(UserRegion),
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
            Kind::User(_) => None,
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
            Kind::User(region) => drop(region),
        }
    }
}
