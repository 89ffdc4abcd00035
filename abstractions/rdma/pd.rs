// SPDX-License-Identifier: GPL-2.0

//! Protection domains.
//!
//! C header: `include/rdma/ib_verbs.h`

use super::device::Device;
#[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
use super::uverbs::BorrowedPd;
use crate::abstractions::{bindings, shared::Shared};
use kernel::{error::from_err_ptr, prelude::*, task::might_sleep};

/// A protection domain for kernel verbs. Dropping sleeps.
///
/// # Invariants
///
/// `raw` is a domain on `device`, which is ours unless it is `borrowed`. Every object that is made
/// through this value holds a [`Shared`] reference to it.
pub(crate) struct ProtectionDomain {
    raw: *mut bindings::ib_pd,
    device: Device,
    #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
    borrowed: Option<BorrowedPd>,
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
            #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
            borrowed: None,
        })
    }

    /// Wraps the domain of a process.
    #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
    pub(super) fn borrowed(pd: BorrowedPd) -> Result<Shared<Self>> {
        // INVARIANT: `pd` keeps it alive.
        Shared::new(Self {
            raw: pd.as_raw(),
            device: pd.device().clone(),
            borrowed: Some(pd),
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
        #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
        if self.borrowed.is_some() {
            return;
        }
        // SAFETY: By the invariant it is ours, and empty.
        unsafe { bindings::ib_dealloc_pd(self.raw) };
    }
}
