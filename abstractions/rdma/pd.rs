// SPDX-License-Identifier: GPL-2.0

//! Protection domains.
//!
//! C header: `include/rdma/ib_verbs.h`

use super::device::Device;
use crate::abstractions::{bindings, compat::not_supported, shared::Shared};
use kernel::{error::from_err_ptr, prelude::*};

/// A kernel protection domain, in which peers can reach only what is registered.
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
    /// Allocates a domain. `EOPNOTSUPP` if there is a [`Device::kernel_domain_obstacle`].
    pub(crate) fn new(device: &Device) -> Result<Shared<Self>> {
        if device.kernel_domain_obstacle().is_some() {
            return Err(not_supported());
        }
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
        // SAFETY: By the invariant it is valid and empty.
        unsafe { bindings::ib_dealloc_pd(self.raw) };
    }
}
