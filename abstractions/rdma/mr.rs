// SPDX-License-Identifier: GPL-2.0

//! Pages that are mapped for DMA, and the fast-registration memory regions that give them keys.
//!
//! C header: `include/rdma/ib_verbs.h`

use super::{device::Device, pd::ProtectionDomain};
use crate::abstractions::{bindings, shared::Shared, user_pages::PinnedPages};
use core::{
    mem::{self, ManuallyDrop},
    ops::Deref,
    ptr,
};
use kernel::{
    error::{from_err_ptr, to_result},
    page::PAGE_SIZE,
    prelude::*,
    task::might_sleep,
};

/// What a region's keys allow, as verbs access bits.
///
/// # Invariants
///
/// Only [`Access::KNOWN`] bits are set, and a peer may write only if the device may.
#[derive(Clone, Copy)]
pub(crate) struct Access(u32);

impl Access {
    const REMOTE_CHANGE: u32 = bindings::IB_ACCESS_REMOTE_WRITE | bindings::IB_ACCESS_REMOTE_ATOMIC;
    const REMOTE: u32 = Self::REMOTE_CHANGE | bindings::IB_ACCESS_REMOTE_READ;
    const KNOWN: u32 = Self::REMOTE | bindings::IB_ACCESS_LOCAL_WRITE;

    /// Lets peers write, and nothing else.
    pub(crate) const REMOTE_WRITE: Self =
        Self(bindings::IB_ACCESS_REMOTE_WRITE | bindings::IB_ACCESS_LOCAL_WRITE);

    /// Checks verbs access bits. Those that verbs calls optional are dropped.
    pub(crate) fn new(bits: u32) -> Result<Self> {
        let bits = bits & !bindings::IB_ACCESS_OPTIONAL_RANGE;
        let writable = bits & bindings::IB_ACCESS_LOCAL_WRITE != 0;
        if bits & !Self::KNOWN != 0 || (bits & Self::REMOTE_CHANGE != 0 && !writable) {
            return Err(EINVAL);
        }
        // INVARIANT: Checked above.
        Ok(Self(bits))
    }

    /// The same without remote atomics.
    pub(crate) fn without_atomics(self) -> Self {
        // INVARIANT: Fewer remote rights need no more local ones.
        Self(self.0 & !bindings::IB_ACCESS_REMOTE_ATOMIC)
    }

    /// Whether the device may write.
    pub(crate) fn is_writable(self) -> bool {
        self.0 & bindings::IB_ACCESS_LOCAL_WRITE != 0
    }

    pub(super) fn remote_bits(self) -> c_int {
        (self.0 & Self::REMOTE) as c_int
    }

    pub(super) fn bits(self) -> c_int {
        self.0 as c_int
    }
}

/// Pinned pages that are mapped for DMA. Dropping sleeps.
///
/// # Invariants
///
/// `table` is ours, and maps all of `pinned` for `device`. They are pinned for `access`.
pub(crate) struct MappedPages {
    table: bindings::sg_table,
    pinned: PinnedPages,
    access: Access,
    device: Device,
}

// SAFETY: Any thread may unmap the pages.
unsafe impl Send for MappedPages {}
// SAFETY: A shared reference changes nothing.
unsafe impl Sync for MappedPages {}

impl MappedPages {
    /// Maps pages. `EINVAL` if `access` allows writes and they were not pinned for that.
    pub(crate) fn new(device: &Device, pinned: PinnedPages, access: Access) -> Result<Self> {
        if access.is_writable() && !pinned.is_writable() {
            return Err(EINVAL);
        }
        let (mut table, count) = (Default::default(), pinned.ids().len().try_into()?);
        // SAFETY: The device is valid, and the array has that many pinned pages, which is not 0.
        to_result(unsafe {
            bindings::ib_dma_map_pages(device.as_raw(), &mut table, pinned.as_raw(), count)
        })?;
        // INVARIANT: They have just been mapped.
        Ok(Self {
            table,
            pinned,
            access,
            device: device.clone(),
        })
    }

    /// Leaves them mapped and pinned for good, and frees the rest, so that the device can go.
    fn leak(self) {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: By the invariant the table is ours, and an MR has its own copy of the addresses.
        // `this` is neither used nor dropped afterwards.
        unsafe {
            bindings::sg_free_table(&mut this.table);
            ptr::read(&this.pinned).leak();
            ptr::drop_in_place(&mut this.device);
        }
    }
}

impl Drop for MappedPages {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: By the invariant it is ours. A region lets go of it only once its key is dead.
        unsafe { bindings::ib_dma_unmap_pages(self.device.as_raw(), &mut self.table) };
    }
}

/// A fast-registration MR. Outside of a region it has no valid key. Dropping sleeps.
///
/// # Invariants
///
/// `raw` is ours, is in `pd`, and has room for `capacity` pages.
pub(crate) struct FastMr {
    raw: *mut bindings::ib_mr,
    capacity: u32,
    registrations: u32,
    pd: Shared<ProtectionDomain>,
}

// SAFETY: Any thread may use or destroy it.
unsafe impl Send for FastMr {}
// SAFETY: It is changed only through `&mut self`.
unsafe impl Sync for FastMr {}

impl FastMr {
    /// Allocates an MR for up to `capacity` pages. `EINVAL` if the device cannot register those.
    pub(crate) fn new(pd: &Shared<ProtectionDomain>, capacity: u32) -> Result<Self> {
        let limits = pd.device().limits();
        // A device that took the pages for another size would reach memory that is not pinned.
        let is_able = limits.has_fast_reg && limits.has_page_size;
        if !is_able || !(1..=limits.fast_reg_pages).contains(&capacity) {
            return Err(EINVAL);
        }
        // SAFETY: The domain is valid.
        let raw = from_err_ptr(unsafe {
            bindings::ib_alloc_mr(pd.as_raw(), bindings::IB_MR_TYPE_MEM_REG, capacity)
        })?;
        // INVARIANT: It has just been allocated.
        Ok(Self {
            raw,
            capacity,
            registrations: 0,
            pd: pd.clone(),
        })
    }

    /// How many pages it can hold.
    pub(crate) fn capacity(&self) -> u32 {
        self.capacity
    }

    pub(super) fn pd(&self) -> &Shared<ProtectionDomain> {
        &self.pd
    }

    pub(super) fn as_raw(&self) -> *mut bindings::ib_mr {
        self.raw
    }

    /// Loads `len` bytes under its next key, which a `REG_MR` request has yet to make valid.
    ///
    /// # Safety
    ///
    /// It must have no valid key. `table` must have addresses of whole pages for its device, which
    /// the result's owner keeps mapped until that key is dead.
    #[inline]
    pub(super) unsafe fn load(
        &mut self,
        table: &bindings::sg_table,
        address: usize,
        len: usize,
    ) -> Result<Region> {
        if len / PAGE_SIZE > self.capacity as usize {
            return Err(EINVAL);
        }
        self.registrations = self.registrations.saturating_add(1);
        let (raw, segments) = (self.raw, table.nents as c_int);
        // SAFETY: The MR is ours, and the device is not using it. The caller answers for the table.
        unsafe {
            let page_size = PAGE_SIZE as c_uint;
            let mapped =
                bindings::ib_map_mr_sg(raw, table.sgl, segments, ptr::null_mut(), page_size);
            if mapped != segments || (*raw).length != len as u64 {
                return Err(EFAULT);
            }
            // The default, the DMA address, would give away a kernel address on some devices.
            (*raw).iova = address as u64;
            bindings::ib_update_fast_reg_key(raw, ((*raw).rkey as u8).wrapping_add(1));
            Ok(Region {
                local_key: (*raw).lkey,
                remote_key: (*raw).rkey,
                pd: self.pd.clone(),
            })
        }
    }

    /// Destroys the MR, unless that has been done. Returns whether its key is certainly dead.
    ///
    /// It may only be dropped afterwards.
    pub(super) fn destroy(&mut self) -> bool {
        let raw = mem::replace(&mut self.raw, ptr::null_mut());
        // SAFETY: By the invariant it is ours, and it is not used again.
        raw.is_null() || unsafe { bindings::ib_dereg_mr_user(raw, ptr::null_mut()) } == 0
    }
}

impl Drop for FastMr {
    fn drop(&mut self) {
        might_sleep();
        self.destroy();
    }
}

/// The keys of a registration, whatever its memory is.
///
/// It can only be borrowed from what owns the registration. Memory that the keys reach stays
/// mapped until they are dead.
pub(crate) struct Region {
    local_key: u32,
    remote_key: u32,
    pd: Shared<ProtectionDomain>,
}

impl Region {
    /// The key for local work requests.
    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        self.local_key
    }

    /// The key for peers.
    pub(crate) fn remote_key(&self) -> u32 {
        self.remote_key
    }

    #[inline]
    pub(super) fn pd(&self) -> &Shared<ProtectionDomain> {
        &self.pd
    }

    /// Drops it, and at once its domain too if nothing else uses that. Sleeps.
    pub(super) fn release(self) {
        Shared::release(self.pd);
    }
}

/// Pinned pages with keys. The device sees them at the address that the process does.
///
/// Dropping sleeps, kills the keys, and only then unpins the pages.
///
/// # Invariants
///
/// `mr` is loaded with `pages`, and `region` has its keys.
pub(crate) struct PageRegion {
    mr: FastMr,
    pages: ManuallyDrop<MappedPages>,
    region: Region,
}

impl PageRegion {
    /// Loads `pages` into `mr` under its next key, which a `REG_MR` request has yet to make valid.
    pub(super) fn prepare(mut mr: FastMr, pages: MappedPages) -> Result<Self> {
        if !pages.device.is(mr.pd.device()) {
            return Err(EINVAL);
        }
        // SAFETY: The MR is in no region, and the pages are mapped for its device until the result
        // has killed the key.
        let region = unsafe { mr.load(&pages.table, pages.pinned.address(), pages.pinned.len()) }?;
        // INVARIANT: It has just been loaded.
        Ok(Self {
            mr,
            pages: ManuallyDrop::new(pages),
            region,
        })
    }

    /// Its pages.
    pub(crate) fn pages(&self) -> &PinnedPages {
        &self.pages.pinned
    }

    /// How many pages its MR can hold.
    pub(crate) fn capacity(&self) -> u32 {
        self.mr.capacity
    }

    /// How many keys its MR has had, this one included. They repeat after 256.
    pub(crate) fn registrations(&self) -> u32 {
        self.mr.registrations
    }

    /// Whether invalidating the key is enough to make the MR and the pages free.
    pub(crate) fn is_recyclable(&self) -> bool {
        let quirks = self.pages.device.quirks();
        self.pages.access.remote_bits() == 0 || !quirks.invalidation_leaves_copies_running
    }

    pub(super) fn mr(&self) -> &FastMr {
        &self.mr
    }

    pub(super) fn access(&self) -> Access {
        self.pages.access
    }

    /// Unpins the pages, and returns the MR.
    ///
    /// # Safety
    ///
    /// The region must be recyclable, and its key must have been invalidated.
    pub(super) unsafe fn recycle(self) -> FastMr {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: The device is done with the pages, and `this` is not used or dropped again.
        unsafe {
            ManuallyDrop::drop(&mut this.pages);
            ptr::drop_in_place(&mut this.region);
            ptr::read(&this.mr)
        }
    }
}

impl Deref for PageRegion {
    type Target = Region;

    #[inline]
    fn deref(&self) -> &Region {
        &self.region
    }
}

impl Drop for PageRegion {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: The field is not used again.
        let pages = unsafe { ManuallyDrop::take(&mut self.pages) };
        if !self.mr.destroy() {
            // A device that is being reset refuses every region.
            kernel::pr_err_once!("cannot deregister memory, so it stays pinned\n");
            pages.leak();
        }
    }
}
