// SPDX-License-Identifier: GPL-2.0

//! A cache whose memory comes from dma-bufs: MRs, and mappings for the CPU.
//!
//! An address is only a name here, and nothing tells when an allocation is freed. So each entry
//! has the ID of its allocation, and is stale once a request brings another for the same address.

use super::{
    entries::{Entries, GpuCounters, Keys},
    file_cache::GPU_HANDLE,
    miss::no_backend,
    mr::Mr,
    reclaim::{Limit, Reclaimer, Refusal, Sharers},
    state::{CacheState, Memory},
    Backend, Cache, CacheCounters, MrParams, Owner,
};
use crate::{
    abstractions::{
        actor::Actor,
        dma_buf::{self, DmaBuf, UserMapping},
        interval_tree::{Interval, Node},
        rdma::{
            device::Device,
            dma_buf_mr::{DmaBufPages, ImportedBuffer, RevocationObserver},
            virtual_dma::DirectDevice,
        },
    },
    rv_error::{ExtError, ExtResult, Obstacle},
    rv_quota::{Charge, Resource, UserQuota},
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// The most that a driver allocates for each page of an MR.
const PAGE_LIST_ENTRY: usize = 16;

/// How a request names an allocation.
#[derive(Clone, Copy)]
pub(crate) struct Allocation {
    pub(crate) id: u64,
    /// The descriptor of its dma-buf.
    pub(crate) fd: u32,
    /// The address of that buffer's first byte.
    pub(crate) base: usize,
}

impl Allocation {
    /// Its buffer, if that holds `range` and was opened for this access.
    fn open(self, range: Interval, is_writable: bool) -> ExtResult<DmaBuf> {
        let unknown = |_| ExtError::invalid("ipc_handle is not a dma-buf").value(self.fd);
        let buffer = DmaBuf::get(self.fd).map_err(unknown)?;
        if self.base % PAGE_SIZE != 0
            || !self.span(&buffer).is_some_and(|span| span.contains(range))
        {
            let message =
                "base_addr is not on a page, or the range is not within the dma-buf's bytes";
            return Err(ExtError::invalid(message).value(buffer.size()));
        }
        let denied = Obstacle::Pages.error(EACCES, "the dma-buf was not opened for that access");
        buffer.allows(is_writable).then_some(buffer).ok_or(denied)
    }

    /// The addresses of `buffer`, unless they reach the end of all.
    fn span(self, buffer: &DmaBuf) -> Option<Interval> {
        let last = self.base.checked_add(buffer.size())?.checked_sub(1)?;
        let start = self.base;
        Some(Interval { start, last })
    }
}

/// What goes with a buffer that the MRs of one cache have pinned.
pub(super) struct Import {
    state: Actor<CacheState>,
    /// Where those MRs are.
    pub(super) span: Interval,
    _charge: Charge,
}

impl RevocationObserver for Import {
    fn revoked(&self) {
        CacheState::update(&self.state, |entries| entries.invalidate_revoked(self.span));
    }
}

/// Some writes that have been posted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Writes<T = u64> {
    pub(crate) count: T,
    pub(crate) bytes: T,
}

/// A call that a signal has cut short starts again. PSM3 would take `EINTR` for a failure.
fn restart_if_interrupted(error: ExtError) -> ExtError {
    match error.errno {
        EINTR | ERESTARTSYS => error.with_errno(ERESTARTNOINTR),
        _ => error,
    }
}

/// The errors that the ABI has for an exporter's.
fn exporter_error(refusal: dma_buf::Refusal) -> ExtError {
    let (errno, in_abi, message) = match refusal {
        dma_buf::Refusal::Attach(errno) => (
            errno,
            EINVAL,
            "the exporter does not attach the device, with errno",
        ),
        dma_buf::Refusal::Pin(errno) => (
            errno,
            errno,
            "the exporter does not pin the dma-buf, with errno",
        ),
        dma_buf::Refusal::Map(errno) => (
            errno,
            EFAULT,
            "the dma-buf cannot be mapped for the device, with errno",
        ),
    };
    let error = Obstacle::Pages
        .error(errno, message)
        .value(-errno.to_errno());
    match errno {
        ENOMEM | EINTR | ERESTARTSYS => error,
        _ => error.with_errno(in_abi),
    }
}

/// Mappings that have left the cache. They are dropped once its `backend` is unlocked.
#[derive(Default)]
struct Unmapped(KVec<UserMapping>);

impl Unmapped {
    fn add(&mut self, mapping: Option<UserMapping>) {
        // Without memory it is unmapped at once.
        let _ = mapping.map(|mapping| self.0.push(mapping, GFP_KERNEL_ACCOUNT));
    }
}

/// A file's cache of GPU memory. Dropping sleeps.
#[pin_data]
pub(crate) struct GpuCache {
    #[pin]
    pub(super) cache: Cache,
    quota: UserQuota,
    direct: Arc<DirectDevice>,
    host_writes: Writes<Atomic<u64>>,
    gpu_writes: Writes<Atomic<u64>>,
}

impl GpuCache {
    /// Makes an empty one. Without a `backend` it can only map.
    pub(crate) fn new(
        file: u64,
        limit_mib: u32,
        owner: Owner,
        backend: Option<Backend>,
        quota: UserQuota,
        direct: Arc<DirectDevice>,
    ) -> Result<Pin<KBox<Self>>> {
        let cache = Cache::of(Memory::Gpu, file, limit_mib, owner, backend, None)?;
        let none = || Writes {
            count: Atomic::new(0),
            bytes: Atomic::new(0),
        };
        let this = pin_init!(Self {
            cache <- cache,
            quota,
            direct,
            host_writes: none(),
            gpu_writes: none(),
        });
        KBox::pin_init(this, GFP_KERNEL_ACCOUNT)
    }

    /// Takes a user reference on an MR of that allocation which can serve the request, if any can.
    #[inline(always)]
    pub(crate) fn hit(&self, range: Interval, access: u32, allocation: u64) -> Option<Keys> {
        let keys = self.cache.state.lock().hit_mr(range, access, allocation);
        keys.map(Self::mark)
    }

    #[inline]
    fn mark(keys: Keys) -> Keys {
        let handle = keys.handle | GPU_HANDLE;
        Keys { handle, ..keys }
    }

    /// Finds or registers what [`Self::hit`] did not find, and takes a user reference on it.
    pub(crate) fn miss(
        &self,
        request: &MrParams,
        allocation: Allocation,
        sharers: &dyn Sharers,
    ) -> ExtResult<Keys> {
        let (cache, range) = (&self.cache, request.range);
        let _listed = cache.misses.begin(range, request.access)?;
        if let Some(keys) = self.hit(range, request.access, allocation.id) {
            return Ok(keys);
        }
        cache.check(request)?;
        let failed_pin = |error| self.fail(error, |counters| counters.failed_pin += 1);
        let access = request.verbs_access()?.without_atomics();
        let buffer = allocation.open(range, access.is_writable());
        let buffer = buffer.map_err(failed_pin)?;
        self.remove_stale(range, allocation.id);
        cache.admit(range)?;

        let own = Some(cache);
        let reclaimer = Reclaimer { own, sharers };
        let mut unmapped = Unmapped::default();
        let mut backend = cache.backend.lock();
        let backend = (*backend).as_mut().map_err(|errno| no_backend(errno))?;
        let pin = || {
            let buffer = self.import(buffer, allocation, &backend.device, reclaimer)?;
            let offset = range.start - allocation.base;
            DmaBufPages::new(buffer, offset, range.len(), access).map_err(|errno| match errno {
                ENOMEM | ENXIO => errno.into(),
                _ => Obstacle::Pages.error(errno, "the device cannot reach the dma-buf's pages"),
            })
        };
        let pages = pin().map_err(failed_pin)?;
        let register = || -> ExtResult<_> {
            let node = cache.reserve()?;
            // A buffer counts once, however many MRs overlap in it.
            let bytes = range.len() / PAGE_SIZE * PAGE_LIST_ENTRY;
            let list = self.quota.charge(Resource::QueueBytes, bytes)?;
            let mr = backend.register_dma_buf(pages, request, allocation.id, list, reclaimer)?;
            Ok((node, mr))
        };
        let (node, mr) = register().inspect_err(|_| cache.count_failure())?;
        let insert = |entries: &mut Entries| entries.insert_mr(request, mr, node);
        let keys = cache.insert(range, |mapping| unmapped.add(mapping), insert);
        keys.map(Self::mark)
    }

    /// Counts a failure, unless the call will start again.
    fn fail(&self, error: ExtError, count: impl FnOnce(&mut GpuCounters)) -> ExtError {
        let error = restart_if_interrupted(error);
        if error.errno != ERESTARTNOINTR {
            count(&mut self.cache.state.lock().gpu);
        }
        error
    }

    /// Takes the entries of other allocations out of `range`.
    fn remove_stale(&self, mut range: Interval, allocation: u64) {
        let mut take = |entries: &mut Entries| entries.take_stale(&mut range, allocation);
        while self.cache.state.release(&mut take).is_some() {}
    }

    /// Pins `buffer` for `device`, unless an entry has done so already.
    fn import(
        &self,
        buffer: DmaBuf,
        allocation: Allocation,
        device: &Device,
        reclaimer: Reclaimer<'_>,
    ) -> ExtResult<ImportedBuffer<Import>> {
        let (span, size) = (allocation.span(&buffer).ok_or(EINVAL)?, buffer.size());
        let known = self.cache.state.lock().find_import(span, &buffer);
        if let Some(known) = known {
            return Ok(known);
        }
        let charge = || {
            let charge = self.quota.try_charge(Resource::DmaBufBytes, size)?;
            charge.map_err(|total| Refusal::Full(Limit::DmaBufs { size, total }))
        };
        let import = Import {
            state: self.cache.state.clone(),
            span,
            _charge: reclaimer.retry(charge)?,
        };
        ImportedBuffer::new(buffer, device, &self.direct, import).map_err(exporter_error)
    }

    /// Where the caller has `range` of that allocation mapped, if it has.
    #[inline(always)]
    pub(crate) fn hit_mapping(&self, range: Interval, access: u32, id: u64) -> Option<usize> {
        self.cache.state.lock().hit_mapping(range, access, id)
    }

    /// Finds or maps what [`Self::hit_mapping`] did not find. `range` must start the allocation.
    pub(crate) fn map(
        &self,
        range: Interval,
        access: u32,
        allocation: Allocation,
    ) -> ExtResult<usize> {
        let cache = &self.cache;
        let _listed = cache.misses.begin(range, access)?;
        if let Some(address) = self.hit_mapping(range, access, allocation.id) {
            return Ok(address);
        }
        let buffer = allocation.open(range, true);
        let buffer = buffer.map_err(|error| self.fail(error, |all| all.failed_pin += 1))?;
        self.remove_stale(range, allocation.id);
        let count_refusal = |_: &ExtError| cache.state.lock().gpu.mappings.full += 1;
        cache.admit(range).inspect_err(count_refusal)?;

        let failed =
            |errno: Error| self.fail(errno.into(), |counters| counters.mappings.failed += 1);
        // This waits for the process's `mmap_lock`, so it must not keep the device.
        let mapping = UserMapping::new(&buffer, range.len()).map_err(failed)?;
        let mr = Mr::mapping(mapping, allocation.id).map_err(failed)?;
        let mut unmapped = Unmapped::default();
        let backend = cache.backend.lock();
        let reserve = || Ok([cache.reserve()?, Node::new()?]);
        let nodes = match *backend {
            Err(ENXIO) => Err(ExtError::from(ENXIO).with_errno(EINVAL)),
            _ => reserve().map_err(failed),
        };
        let nodes = match nodes {
            Ok(nodes) => nodes,
            Err(error) => {
                unmapped.add(Mr::release(mr));
                return Err(error);
            }
        };
        let evict = Entries::evict_for_mapping;
        let evicted = cache.state.release_keeping_mapping(evict);
        unmapped.add(evicted.and_then(|(_, mapping)| mapping));
        let insert = |entries: &mut Entries| entries.insert_mapping(range, access, mr, nodes);
        let address = cache.insert(range, |mapping| unmapped.add(mapping), insert);
        address.inspect_err(count_refusal)
    }

    /// Evicts every mapping. A closing file does that first, so that no device's removal waits
    /// for the process's `mmap_lock`.
    pub(crate) fn unmap_all(&self) {
        while self.cache.state.release(Entries::evict_mapping).is_some() {}
    }

    pub(super) fn count_write(&self, is_from_gpu: bool, len: u32) {
        let writes = match is_from_gpu {
            true => &self.gpu_writes,
            false => &self.host_writes,
        };
        writes.count.fetch_add(1, Relaxed);
        writes.bytes.fetch_add(len.into(), Relaxed);
    }

    /// The file's writes from host memory, and those from GPU memory.
    pub(crate) fn writes(&self) -> [Writes; 2] {
        [&self.host_writes, &self.gpu_writes].map(|writes| Writes {
            count: writes.count.load(Relaxed),
            bytes: writes.bytes.load(Relaxed),
        })
    }

    /// The counters of all entries, and those that only this cache has.
    pub(crate) fn counters(&self) -> (CacheCounters, GpuCounters) {
        let entries = self.cache.state.lock();
        (entries.counters, entries.gpu)
    }
}
