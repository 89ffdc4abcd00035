// SPDX-License-Identifier: GPL-2.0

//! Lets software devices, such as soft-RoCE, use dma-bufs.
//!
//! They have no device to attach, and take each DMA address for a kernel address without a check.
//! So a buffer is mapped for a device that has no IOMMU, whose addresses are physical, and those
//! are converted. That bends the rule that an importer never looks for the pages of a buffer, and
//! nothing else does.
//!
//! C header: `include/linux/device/faux.h`

use crate::abstractions::{bindings, dma_buf::Segment};
use kernel::{
    device::{Bound, Device},
    error::from_err_ptr,
    page::PAGE_SIZE,
    prelude::*,
    task::might_sleep,
};

/// A faux device that can address all memory directly. Dropping sleeps.
///
/// # Invariants
///
/// The pointer is ours, and comes from `create_direct_dma_device`.
pub(crate) struct DirectDevice(*mut bindings::device);

// SAFETY: A device may be used and destroyed on any thread.
unsafe impl Send for DirectDevice {}
// SAFETY: As above.
unsafe impl Sync for DirectDevice {}

impl DirectDevice {
    /// Registers one under a `name` that no other faux device has.
    pub(crate) fn new(name: &CStr) -> Result<Self> {
        // SAFETY: `name` is a C string, and is copied.
        // INVARIANT: It has just been created.
        from_err_ptr(unsafe { bindings::create_direct_dma_device(name.as_char_ptr()) }).map(Self)
    }

    pub(super) fn device(&self) -> &Device<Bound> {
        // SAFETY: A faux device is bound from its creation until it is destroyed.
        unsafe { Device::from_raw(self.0.cast()) }
    }

    /// Converts whole pages that are mapped for this device. `None` unless all are system memory
    /// that it reaches directly.
    pub(super) fn to_virtual(&self, segment: Segment) -> Option<Segment> {
        // SAFETY: The device is valid, and any address is allowed.
        let convert = |address| unsafe { bindings::direct_dma_to_virt(self.0, address) } as u64;
        let address = convert(segment.address);
        let is_linear = |offset| {
            let found = segment.address.checked_add(offset).map(convert);
            address != 0 && found == address.checked_add(offset)
        };
        let mut offsets = (0..u64::from(segment.len)).step_by(PAGE_SIZE);
        offsets
            .all(is_linear)
            .then_some(Segment { address, ..segment })
    }
}

impl Drop for DirectDevice {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: By the invariant it is ours.
        unsafe { bindings::destroy_direct_dma_device(self.0) };
    }
}
