// SPDX-License-Identifier: GPL-2.0

//! Fast-registration memory regions in dma-bufs, whose keys die when the exporter revokes them.
//!
//! An exporter can only map a whole buffer, so all regions in one share an attachment.
//! `ib_umem_dmabuf_get_pinned` would make one for each, and fails on software devices.

use super::{
    device::Device,
    mr::{Access, FastMr, Region},
    registration_qp::{RegistrationQp, REMOVAL_CHECK},
    virtual_dma::DirectDevice,
};
use crate::abstractions::{
    bindings,
    dma_buf::{Attachment, DmaBuf, Importer, Refusal, Segment, Stop},
};
use core::{mem, ops::Deref};
use kernel::{
    device::{self, Bound},
    page::PAGE_SIZE,
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{
        atomic::{AtomicFlag, Relaxed},
        new_mutex, Arc, Mutex,
    },
};

/// Is told when an [`ImportedBuffer`] is revoked.
pub(crate) trait RevocationObserver: Send + Sync + 'static {
    /// Its keys are about to die. This runs under the buffer's reservation lock.
    fn revoked(&self);
}

/// The MRs that are loaded with parts of a buffer.
#[derive(Default)]
struct LoadedMrs {
    by_number: RBTree<u64, FastMr>,
    last_number: u64,
    /// The device has refused to destroy one.
    has_lost_one: bool,
}

impl LoadedMrs {
    fn destroy(&mut self, number: u64) {
        if let Some(mut mr) = self.by_number.remove(&number) {
            self.has_lost_one |= !mr.destroy();
        }
    }
}

/// An RDMA device, as the importer of one buffer.
///
/// # Invariants
///
/// Every MR that may have a valid key for the mapping is in `mrs`, unless that has lost one. None
/// is added once `is_stopped` is set.
#[pin_data]
struct RdmaImporter<O> {
    #[pin]
    mrs: Mutex<LoadedMrs>,
    is_stopped: AtomicFlag,
    observer: O,
    device: Device,
    /// What is attached in place of a software device.
    direct: Option<Arc<DirectDevice>>,
}

impl<O> RdmaImporter<O> {
    /// Whole pages of the mapping as an MR takes them, unless the device would get only a copy.
    fn for_device(&self, part: Segment) -> Option<Segment> {
        match &self.direct {
            Some(direct) => direct.to_virtual(part),
            // SAFETY: The device is valid, and not a software one. Any address is allowed.
            None => unsafe { bindings::ib_dma_is_coherent(self.device.as_raw(), part.address) }
                .then_some(part),
        }
    }
}

impl<O: RevocationObserver> Importer for RdmaImporter<O> {
    fn device(&self) -> &device::Device<Bound> {
        match &self.direct {
            Some(direct) => direct.device(),
            // SAFETY: It is not a software device, so it has a DMA device. That stays bound until
            // the RDMA device has been removed, which waits for `self.device`.
            None => unsafe { device::Device::from_raw((*self.device.as_raw()).dma_device.cast()) },
        }
    }

    fn allows_peer_to_peer(&self) -> bool {
        self.direct.is_none()
    }

    fn stop(&self, reason: Stop) -> bool {
        // Whoever takes the lock after this function does, sees it.
        self.is_stopped.store(true, Relaxed);
        if reason == Stop::Revoked {
            self.observer.revoked();
        }
        // Unlike a local invalidation, this needs no queue pair, and waits for any device.
        let mrs = &mut *self.mrs.lock();
        for mr in mem::take(&mut mrs.by_number).values_mut() {
            mrs.has_lost_one |= !mr.destroy();
        }
        if mrs.has_lost_one {
            kernel::pr_err_once!("cannot deregister a dma-buf, so it stays pinned\n");
        }
        !mrs.has_lost_one
    }
}

/// A dma-buf that is pinned and mapped for an RDMA device. Dropping sleeps.
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::rdma::{
///     dma_buf_mr::{DmaBufPages, DmaBufRegion, ImportedBuffer, RevocationObserver},
///     mr::{Access, FastMr},
///     registration_qp::RegistrationQp,
/// };
/// use kernel::page::PAGE_SIZE;
///
/// /// Lets peers write to the buffer's first page, which they know by `address`.
/// fn expose<O: RevocationObserver>(
///     buffer: ImportedBuffer<O>,
///     address: usize,
///     qp: &mut RegistrationQp,
///     mr: FastMr,
/// ) -> Result<DmaBufRegion<O>> {
///     let pages = DmaBufPages::new(buffer, 0, PAGE_SIZE, Access::REMOTE_WRITE)?;
///     DmaBufRegion::new(qp, mr, pages, address)
/// }
/// ```
pub(crate) struct ImportedBuffer<O: RevocationObserver>(Arc<Attachment<RdmaImporter<O>>>);

impl<O: RevocationObserver> Clone for ImportedBuffer<O> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<O: RevocationObserver> ImportedBuffer<O> {
    /// Imports `buffer`. If `device` is a software one, it does so by way of `direct`.
    pub(crate) fn new(
        buffer: DmaBuf,
        device: &Device,
        direct: &Arc<DirectDevice>,
        observer: O,
    ) -> Result<Self, Refusal> {
        // SAFETY: The device is valid.
        let is_software = unsafe { bindings::ib_uses_virt_dma(device.as_raw()) };
        // INVARIANT: There are no MRs yet.
        let importer = pin_init!(RdmaImporter {
            mrs <- new_mutex!(LoadedMrs::default()),
            is_stopped: AtomicFlag::new(false),
            observer,
            device: device.clone(),
            direct: is_software.then(|| direct.clone()),
        });
        let attachment = Arc::new(Attachment::new(buffer, importer)?, GFP_KERNEL_ACCOUNT);
        Ok(Self(attachment.map_err(|_| Refusal::Attach(ENOMEM))?))
    }

    /// The buffer.
    pub(crate) fn buffer(&self) -> &DmaBuf {
        self.0.buffer()
    }

    /// What it was made with.
    pub(crate) fn observer(&self) -> &O {
        &self.0.observer
    }

    /// Whether the exporter has revoked it. That is so before the observer is told.
    pub(crate) fn is_revoked(&self) -> bool {
        self.0.is_stopped.load(Relaxed)
    }
}

/// Some whole pages of a buffer, as the device addresses them. Dropping sleeps.
///
/// # Invariants
///
/// Until `buffer` is revoked, `list` has the device's addresses for `len` bytes of it. It was
/// opened for `access`.
pub(crate) struct DmaBufPages<O: RevocationObserver> {
    list: KVVec<bindings::scatterlist>,
    len: usize,
    access: Access,
    buffer: ImportedBuffer<O>,
}

/// The parts of `segments` that make up `len` bytes from `offset`, if all of those are whole pages.
fn select(
    segments: &mut dyn Iterator<Item = Segment>,
    mut offset: usize,
    mut len: usize,
) -> Result<KVVec<Segment>> {
    let mut parts = KVVec::new();
    while len != 0 {
        let segment = segments.next().ok_or(EFAULT)?;
        let skipped = offset.min(segment.len as usize);
        let taken = len.min(segment.len as usize - skipped);
        (offset, len) = (offset - skipped, len - taken);
        if taken != 0 {
            let address = segment.address.checked_add(skipped as u64).ok_or(EFAULT)?;
            // The device would reach the rest of a page too.
            if (address as usize | taken) % PAGE_SIZE != 0 {
                return Err(EFAULT);
            }
            let len = taken as u32;
            parts.push(Segment { address, len }, GFP_KERNEL_ACCOUNT)?;
        }
    }
    Ok(parts)
}

impl<O: RevocationObserver> DmaBufPages<O> {
    /// Waits until the exporter has the contents in place, and finds `len` bytes from `offset`.
    ///
    /// `EACCES` if the buffer was not opened for `access`, and `EFAULT` if the device cannot reach
    /// those bytes in place as whole pages. A signal gives `ERESTARTSYS`, and the device's removal
    /// `ENXIO`.
    pub(crate) fn new(
        buffer: ImportedBuffer<O>,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let attachment = &*buffer.0;
        if !attachment.buffer().allows(access.is_writable()) {
            return Err(EACCES);
        }
        while !attachment.wait_for_contents(REMOVAL_CHECK)? {
            if attachment.device.is_being_removed() {
                return Err(ENXIO);
            }
        }
        let parts = attachment.with_segments(|segments| select(segments, offset, len));
        let parts = parts.ok_or(EFAULT)??;
        let count = u32::try_from(parts.len())?;
        if count == 0 {
            return Err(EINVAL);
        }
        let mut list = KVVec::from_elem(Default::default(), parts.len(), GFP_KERNEL_ACCOUNT)?;
        // SAFETY: The list has `count` entries, which is not 0.
        unsafe { bindings::sg_init_table(list.as_mut_ptr(), count) };
        for (entry, part) in list.iter_mut().zip(parts) {
            let part = attachment.for_device(part).ok_or(EFAULT)?;
            // SAFETY: The entry is ours.
            unsafe { bindings::sg_set_dma(entry, part.address, part.len) };
        }
        // INVARIANT: The list comes from the mapping, and the access was checked above.
        Ok(Self {
            list,
            len,
            access,
            buffer,
        })
    }
}

/// Makes sure that one of a buffer's MRs is destroyed. Dropping sleeps.
struct MrOwner<O: RevocationObserver> {
    buffer: ImportedBuffer<O>,
    number: u64,
}

impl<O: RevocationObserver> Drop for MrOwner<O> {
    fn drop(&mut self) {
        // Under the lock, so that a revocation waits for it.
        self.buffer.0.mrs.lock().destroy(self.number);
    }
}

/// Pages of a dma-buf with keys, which work until it is revoked.
///
/// Dropping sleeps, and kills the keys. The last region of a buffer then unpins it.
pub(crate) struct DmaBufRegion<O: RevocationObserver> {
    mr: MrOwner<O>,
    region: Region,
}

impl<O: RevocationObserver> DmaBufRegion<O> {
    /// Makes `pages` accessible through `mr`, at the page-aligned `address`.
    ///
    /// `EFAULT` if their buffer has been revoked.
    pub(crate) fn new(
        qp: &mut RegistrationQp,
        mut mr: FastMr,
        mut pages: DmaBufPages<O>,
        address: usize,
    ) -> Result<Self> {
        let importer = &**pages.buffer.0;
        let is_usable = address % PAGE_SIZE == 0 && address.checked_add(pages.len).is_some();
        if !is_usable || !importer.device.is(mr.pd().device()) {
            return Err(EINVAL);
        }
        let table = bindings::sg_table {
            sgl: pages.list.as_mut_ptr(),
            nents: pages.list.len() as c_uint,
            orig_nents: 0,
        };
        let node = RBTreeNodeReservation::new(GFP_KERNEL_ACCOUNT)?;
        let mut mrs = importer.mrs.lock();
        if pages.buffer.is_revoked() {
            return Err(EFAULT);
        }
        // SAFETY: The buffer is not revoked, so the addresses are good for the MR's device, and
        // were checked for that access. A revocation waits for the lock, and then finds the MR.
        let (region, activated) = unsafe {
            let region = mr.load(&table, address, pages.len)?;
            let activated = qp.activate(&mr, &region, pages.access);
            (region, activated)
        };
        mrs.last_number += 1;
        let number = mrs.last_number;
        // INVARIANT: Also after an error, which may have left the key valid.
        mrs.by_number.insert(node.into_node(number, mr));
        drop(mrs);
        let buffer = pages.buffer;
        let mr = MrOwner { buffer, number };
        activated.map(|()| Self { mr, region })
    }

    /// The buffer that it is in.
    pub(crate) fn buffer(&self) -> &ImportedBuffer<O> {
        &self.mr.buffer
    }

    /// Drops it. If that leaves its domain unused, the domain is gone before this returns.
    pub(crate) fn release(self) {
        drop(self.mr);
        self.region.release();
    }
}

impl<O: RevocationObserver> Deref for DmaBufRegion<O> {
    type Target = Region;

    #[inline]
    fn deref(&self) -> &Region {
        &self.region
    }
}
