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
    shared::Shared,
    uapi,
};
use kernel::{page::PAGE_SIZE, prelude::*};

/// What a file registers memory with.
pub(crate) struct Backend {
    pub(crate) device: Device,
    /// The pool of the file's job. A USER-mode file has none.
    pub(crate) pool: Option<Shared<Pool>>,
    /// The largest MR, in pages, that is worth keeping in the pool.
    pub(crate) most_pooled_pages: u32,
}

/// A registration that a process has asked for.
pub(crate) struct Request {
    /// Whole pages.
    pub(crate) range: Interval,
    /// Verbs access bits, and `IBV_ACCESS_KERNEL`.
    pub(crate) access: u32,
}

/// Pinned pages, which may have no keys yet. Dropping sleeps.
pub(super) enum Pinned {
    Kernel(PinnedPages),
}

impl Backend {
    fn pool(&self) -> Result<&Shared<Pool>> {
        self.pool.as_ref().ok_or(EINVAL)
    }

    /// Refuses what could never be registered.
    pub(super) fn check(&self, request: &Request) -> Result {
        self.pool()?;
        Access::new(request.access & !uapi::IBV_ACCESS_KERNEL)?;
        let most = self.device.limits().fast_reg_pages as usize;
        if request.range.len() / PAGE_SIZE > most {
            return Err(EINVAL);
        }
        Ok(())
    }

    /// Pins the pages of the calling process. `ENOMEM` or `EPERM` may mean `RLIMIT_MEMLOCK`.
    pub(super) fn pin(&self, request: &Request) -> Result<Pinned> {
        let access = Access::new(request.access & !uapi::IBV_ACCESS_KERNEL)?;
        let range = request.range;
        PinnedPages::new(&self.device, range.start, range.len(), access)
            .map(Pinned::Kernel)
            .map_err(|error| match error {
                ENOMEM | EPERM => error,
                _ => EFAULT,
            })
    }

    /// Gives pinned pages their keys.
    pub(super) fn register(&self, pinned: Pinned, request: &Request) -> Result<Memory> {
        let charge = ObjectCharge::new(&self.device)?;
        let Pinned::Kernel(pages) = pinned;
        let pool = self.pool()?;
        let count = (request.range.len() / PAGE_SIZE).try_into()?;
        let region = pool.register(pages, count).map_err(|error| match error {
            ENOMEM => error,
            _ => EFAULT,
        })?;
        Ok(Memory {
            local_key: region.local_key(),
            remote_key: region.remote_key(),
            kind: Kind::Kernel {
                region: Shared::new(region)?,
                pool: pool.clone(),
                most_pooled_pages: self.most_pooled_pages,
            },
            _charge: charge,
        })
    }
}

enum Kind {
    Kernel {
        region: Shared<Region>,
        pool: Shared<Pool>,
        most_pooled_pages: u32,
    },
}

/// Pinned pages with keys. Let go of it with [`Memory::release`], where sleeping is allowed.
pub(super) struct Memory {
    pub(super) local_key: u32,
    pub(super) remote_key: u32,
    kind: Kind,
    _charge: ObjectCharge,
}

impl Memory {
    /// The region, if the job's lanes can send from it.
    #[inline]
    pub(super) fn region(&self) -> Option<&Shared<Region>> {
        let Kind::Kernel { region, .. } = &self.kind;
        Some(region)
    }

    /// Kills the keys and unpins the pages, before it returns unless a write still holds them.
    pub(super) fn release(self) {
        let Kind::Kernel {
            region,
            pool,
            most_pooled_pages,
        } = self.kind;
        if let Some(region) = Shared::into_inner(region) {
            pool.release(region, most_pooled_pages);
        }
    }
}
