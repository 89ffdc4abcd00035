// SPDX-License-Identifier: GPL-2.0

//! The memory behind a cache entry.

use super::{gpu::Import, pool::Pool};
#[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
use crate::abstractions::rdma::uverbs::UserRegion;
use crate::abstractions::{
    dma_buf::UserMapping,
    rdma::{
        cgroup::ObjectCharge,
        dma_buf_mr::{DmaBufRegion, ImportedBuffer},
        mr::{PageRegion, Region},
    },
    shared::Shared,
    user_pages::PageId,
};
use crate::{rv_pinned::PinnedCharge, rv_quota::Charge};
use kernel::prelude::*;

pub(super) enum Kind {
    Kernel {
        region: PageRegion,
        pool: Shared<Pool>,
        most_pooled_pages: u32,
    },
    #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
    User {
        region: UserRegion,
        pages: KVVec<PageId>,
    },
    DmaBuf {
        region: DmaBufRegion<Import>,
        is_user_mr: bool,
        _page_list: Charge,
    },
    Mapping(UserMapping),
}

/// Pinned memory with keys, or else a mapping of GPU memory for the CPU. Dropping sleeps.
pub(super) struct Mr {
    pub(super) local_key: u32,
    pub(super) remote_key: u32,
    /// The ID of its allocation, if it is GPU memory.
    pub(super) allocation: u64,
    pub(super) kind: Kind,
    pub(super) _charge: Option<ObjectCharge>,
    /// `None` for GPU memory.
    pub(super) _pinned: Option<PinnedCharge>,
}

impl Mr {
    /// One that has no keys.
    pub(super) fn mapping(mapping: UserMapping, allocation: u64) -> Result<Shared<Self>> {
        Shared::new(Self {
            local_key: 0,
            remote_key: 0,
            allocation,
            kind: Kind::Mapping(mapping),
            _charge: None,
            _pinned: None,
        })
    }

    /// The region, if the job's lanes can send from it. A revoked key may be another MR's by now.
    #[inline]
    pub(super) fn region(&self) -> Option<&Region> {
        match &self.kind {
            Kind::Kernel { region, .. } => Some(region),
            Kind::DmaBuf {
                region,
                is_user_mr: false,
                ..
            } if !region.buffer().is_revoked() => Some(region),
            _ => None,
        }
    }

    /// Which pages of the process it has, or none if that is not known.
    pub(super) fn pages(&self) -> &[PageId] {
        match &self.kind {
            Kind::Kernel { region, .. } => region.pages().ids(),
            #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
            Kind::User { pages, .. } => pages,
            _ => &[],
        }
    }

    #[inline]
    pub(super) fn as_mapping(&self) -> Option<&UserMapping> {
        match &self.kind {
            Kind::Mapping(mapping) => Some(mapping),
            _ => None,
        }
    }

    /// The dma-buf that it has pinned, if any.
    pub(super) fn import(&self) -> Option<&ImportedBuffer<Import>> {
        match &self.kind {
            Kind::DmaBuf { region, .. } => Some(region.buffer()),
            _ => None,
        }
    }

    /// Whether an exporter has taken its memory back.
    pub(super) fn is_revoked(&self) -> bool {
        self.import().is_some_and(ImportedBuffer::is_revoked)
    }

    /// Kills the keys and unpins the memory, before it returns unless a write still holds them.
    ///
    /// A mapping is returned instead. Dropping it waits for the process's `mmap_lock`, which
    /// whoever keeps a device must not do.
    pub(super) fn release(this: Shared<Self>) -> Option<UserMapping> {
        let mr = Shared::into_inner(this)?;
        match mr.kind {
            Kind::Kernel {
                region,
                pool,
                most_pooled_pages,
            } => pool.release(region, most_pooled_pages),
            #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
            Kind::User { region, .. } => drop(region),
            Kind::DmaBuf { region, .. } => region.release(),
            Kind::Mapping(mapping) => return Some(mapping),
        }
        None
    }
}
