// SPDX-License-Identifier: GPL-2.0

//! The caches of one file, and which of them a call is for.

use super::{Cache, GpuCache, Limit, Source};
use crate::{
    abstractions::{interval_tree::Interval, rv::uapi::IBV_ACCESS_IS_GPU_ADDR},
    rv_clock::now,
    rv_params::GPU_ENABLED,
};
use kernel::{prelude::*, time::Delta};

/// Is set in the handles of the GPU cache. No table has a slot with so high a number.
pub(super) const GPU_HANDLE: u64 = 1 << 31;

/// A cache of the process's memory, and perhaps one of GPU memory. Dropping sleeps.
#[pin_data]
pub(crate) struct FileCache {
    #[pin]
    pub(crate) host: Cache,
    gpu: Option<Pin<KBox<GpuCache>>>,
}

impl FileCache {
    /// Puts them together.
    pub(crate) fn new(
        host: impl PinInit<Cache>,
        gpu: Option<Pin<KBox<GpuCache>>>,
    ) -> impl PinInit<Self> {
        pin_init!(Self { host <- host, gpu })
    }

    /// The GPU cache. `EINVAL` if there is none.
    #[inline]
    pub(crate) fn gpu(&self) -> Result<&GpuCache> {
        self.gpu.as_deref().filter(|_| GPU_ENABLED).ok_or(EINVAL)
    }

    /// The GPU cache if `is_gpu`, and else the other.
    #[inline(always)]
    pub(crate) fn select(&self, is_gpu: bool) -> Result<&Cache> {
        match is_gpu {
            true => Ok(&self.gpu()?.cache),
            false => Ok(&self.host),
        }
    }

    fn all(&self) -> impl Iterator<Item = &Cache> {
        [false, true]
            .into_iter()
            .filter_map(|is_gpu| self.select(is_gpu).ok())
    }

    /// Calls `visit` for those whose entries can count against `limit`, until it returns true.
    pub(crate) fn any(&self, limit: Limit, visit: &mut dyn FnMut(&Cache) -> bool) -> bool {
        self.all()
            .any(|cache| cache.counts_against(limit) && visit(cache))
    }

    /// Whether the caller runs in the address space that the caches follow.
    #[inline]
    pub(crate) fn is_owner(&self) -> bool {
        self.host.is_owner()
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
        let cache = self.select(handle & GPU_HANDLE != 0).ok()?;
        cache.source(handle & !GPU_HANDLE, address, len, registered)
    }

    /// Counts a write from the MR that `handle` names, for the GPU cache's statistics.
    #[inline]
    pub(crate) fn count_write(&self, handle: u64, len: u32) {
        if let Ok(gpu) = self.gpu() {
            gpu.count_write(handle & GPU_HANDLE != 0, len);
        }
    }

    /// Drops a user reference on an entry that holds `range` and has that `access`.
    #[inline(always)]
    pub(crate) fn deregister(&self, handle: u64, range: Interval, access: u32) -> Result {
        let (cache, handle) = match access & IBV_ACCESS_IS_GPU_ADDR {
            0 => (&self.host, handle),
            _ => (&self.gpu()?.cache, handle ^ GPU_HANDLE),
        };
        cache.deregister(handle, range, access)
    }

    /// Gives out no more sources, and waits for those in use: for at most `idle_limit` between two
    /// that come back to a cache, and `limit` in all. Returns whether all have.
    pub(crate) fn wait_for_writes(&self, idle_limit: Delta, limit: Delta) -> bool {
        let end = now() + limit;
        self.all().for_each(Cache::refuse_writes);
        self.all()
            .all(|cache| cache.wait_for_writes(idle_limit, end))
    }

    /// Releases every entry, whatever references it has, and admits no more.
    pub(crate) fn close(&self) {
        self.all().for_each(Cache::close);
    }
}
