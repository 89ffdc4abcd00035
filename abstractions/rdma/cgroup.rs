// SPDX-License-Identifier: GPL-2.0

//! Charging verbs objects to the RDMA cgroup, as uverbs does for those that a process makes.
//!
//! C header: `include/linux/cgroup_rdma.h`

use super::device::Device;
#[cfg(CONFIG_CGROUP_RDMA)]
use crate::abstractions::bindings;
use kernel::prelude::*;

/// Names an RDMA cgroup. No other one ever gets the same name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CgroupId(u64);

impl CgroupId {
    /// The one that is charged for the caller's objects.
    pub(crate) fn current() -> Self {
        #[cfg(CONFIG_CGROUP_RDMA)]
        // SAFETY: There are no preconditions.
        return Self(unsafe { bindings::current_rdma_cgroup_id() });
        #[cfg(not(CONFIG_CGROUP_RDMA))]
        Self(0)
    }
}

/// One `hca_object` of a cgroup. Dropping sleeps, and gives it back.
///
/// # Invariants
///
/// `cgroup` has been charged for one object on `device`.
pub(crate) struct ObjectCharge {
    #[cfg(CONFIG_CGROUP_RDMA)]
    cgroup: *mut bindings::rdma_cgroup,
    #[cfg(CONFIG_CGROUP_RDMA)]
    device: Device,
}

// SAFETY: Any thread may give the charge back.
unsafe impl Send for ObjectCharge {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl Sync for ObjectCharge {}

impl ObjectCharge {
    /// Charges the caller's cgroup. `ENOMEM` if that is at its limit.
    #[cfg(CONFIG_CGROUP_RDMA)]
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let mut cgroup = core::ptr::null_mut();
        // SAFETY: The device is valid, and registered with the controller for as long as it is.
        let status = unsafe {
            bindings::rdmacg_try_charge(
                &mut cgroup,
                &raw mut (*device.as_raw()).cg_device,
                bindings::RDMACG_RESOURCE_HCA_OBJECT,
            )
        };
        if status != 0 {
            return Err(ENOMEM);
        }
        // INVARIANT: It has just been charged.
        Ok(Self {
            cgroup,
            device: device.clone(),
        })
    }

    /// Without the controller there is nothing to charge.
    #[cfg(not(CONFIG_CGROUP_RDMA))]
    pub(crate) fn new(_device: &Device) -> Result<Self> {
        Ok(Self {})
    }
}

#[cfg(CONFIG_CGROUP_RDMA)]
impl Drop for ObjectCharge {
    fn drop(&mut self) {
        kernel::task::might_sleep();
        // SAFETY: By the invariant there is such a charge, and it holds the cgroup.
        unsafe {
            bindings::rdmacg_uncharge(
                self.cgroup,
                &raw mut (*self.device.as_raw()).cg_device,
                bindings::RDMACG_RESOURCE_HCA_OBJECT,
            )
        };
    }
}
