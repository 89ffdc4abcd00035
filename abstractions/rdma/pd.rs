// SPDX-License-Identifier: GPL-2.0

//! Protection domains.
//!
//! C header: `include/rdma/ib_verbs.h`

use super::device::Device;
use crate::abstractions::{bindings, shared::Shared};
use kernel::{error::from_err_ptr, prelude::*, task::might_sleep};

/// A kernel protection domain. Dropping sleeps.
///
/// # Invariants
///
/// `raw` is a domain on `device`. Every object in it holds a [`Shared`] reference to this value.
pub(crate) struct ProtectionDomain {
    raw: *mut bindings::ib_pd,
    device: Device,
}

// SAFETY: Verbs on a domain may be called from any thread, concurrently.
unsafe impl Send for ProtectionDomain {}
// SAFETY: As above.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    /// Allocates a domain, without a key for all of memory.
    pub(crate) fn new(device: &Device) -> Result<Shared<Self>> {
        // SAFETY: The device is valid.
        let raw = from_err_ptr(unsafe { bindings::ib_alloc_pd(device.as_raw()) })?;
        // INVARIANT: It has just been allocated.
        Shared::new(Self {
            raw,
            device: device.clone(),
        })
    }

    /// The device.
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(super) fn as_raw(&self) -> *mut bindings::ib_pd {
        self.raw
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: By the invariant it is valid and empty.
        unsafe { bindings::ib_dealloc_pd(self.raw) };
    }
}
