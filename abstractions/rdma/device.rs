// SPDX-License-Identifier: GPL-2.0

//! RDMA devices and their limits.
//!
//! C header: `include/rdma/ib_verbs.h`

use crate::abstractions::{bindings, compat::device_limit};
use kernel::{
    fmt,
    page::PAGE_SIZE,
    prelude::*,
    str::BStr,
    sync::{Arc, Completion},
};

/// The size of a device name, with its NUL.
pub(crate) const NAME_SIZE: usize = 64;

/// What a device can do.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// Requests in one work queue.
    pub(crate) queue_depth: u32,
    /// Entries in one completion queue.
    pub(crate) cq_entries: u32,
    /// Pages in one fast registration.
    pub(crate) fast_reg_pages: u32,
    /// Completion vectors.
    pub(crate) vectors: u32,
}

struct Lease {
    raw: *mut bindings::ib_device,
    client_id: u32,
    released: Arc<Completion>,
}

// SAFETY: A device may be used from any thread, and the core does its own locking.
unsafe impl Send for Lease {}
// SAFETY: As above.
unsafe impl Sync for Lease {}

impl Drop for Lease {
    fn drop(&mut self) {
        self.released.complete_all();
    }
}

/// An RDMA device, whose removal waits for this value. Dropping never sleeps.
///
/// # Invariants
///
/// `raw` is a device on which this module's client may make verbs calls.
#[derive(Clone)]
pub(crate) struct Device(Arc<Lease>);

impl Device {
    /// Wraps a device. `released` completes when the result and its clones are gone.
    ///
    /// # Safety
    ///
    /// If this succeeds, `raw` must stay usable until then, and the client with `client_id` must
    /// not return from its `remove` callback earlier.
    pub(super) unsafe fn new(
        raw: *mut bindings::ib_device,
        client_id: u32,
        released: Arc<Completion>,
    ) -> Result<Self> {
        // INVARIANT: Guaranteed by the caller.
        Ok(Self(Arc::new(
            Lease {
                raw,
                client_id,
                released,
            },
            GFP_KERNEL,
        )?))
    }

    pub(super) fn as_raw(&self) -> *mut bindings::ib_device {
        self.0.raw
    }

    /// The client whose removal waits. Those with lower IDs hear of the removal only after that.
    #[cfg_attr(not(CONFIG_INFINIBAND_RV_USER_MR), expect(dead_code))]
    pub(super) fn client_id(&self) -> u32 {
        self.0.client_id
    }

    /// Whether both are the same device.
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.as_raw() == other.as_raw()
    }

    /// The current name, padded with NULs.
    pub(crate) fn name(&self) -> [u8; NAME_SIZE] {
        // SAFETY: By the invariant the device is valid. A rename can race, as it does with readers
        // in C, and then gives a mixture of two names.
        let mut name: [u8; NAME_SIZE] =
            unsafe { (&raw const (*self.as_raw()).name).read_volatile() };
        name.iter_mut()
            .skip_while(|byte| **byte != 0)
            .for_each(|byte| *byte = 0);
        name
    }

    /// Whether the caller's network namespace may use the device.
    pub(crate) fn is_visible(&self) -> bool {
        // SAFETY: By the invariant the device is valid, and the caller keeps its namespace alive.
        unsafe { bindings::rdma_dev_access_netns(self.as_raw(), bindings::current_net()) }
    }

    /// The device's limits.
    pub(crate) fn limits(&self) -> Limits {
        let raw = self.as_raw();
        // SAFETY: By the invariant the device is registered, after which these do not change.
        unsafe {
            // irdma may give a longer page list two levels, but tells the device that it has one.
            let safe_pages = match (*raw).ops.driver_id {
                bindings::RDMA_DRIVER_IRDMA => 512,
                _ => u32::MAX,
            };
            Limits {
                queue_depth: device_limit((*raw).attrs.max_qp_wr),
                cq_entries: device_limit((*raw).attrs.max_cqe),
                fast_reg_pages: (*raw).attrs.max_fast_reg_page_list_len.min(safe_pages),
                vectors: (*raw).num_comp_vectors as u32,
            }
        }
    }

    /// The NUMA node that a completion vector is expected to interrupt.
    pub(crate) fn vector_node(&self, vector: u32) -> i32 {
        // SAFETY: By the invariant the device is valid. Any number is allowed.
        unsafe { bindings::vector_to_node(self.as_raw(), vector) }
    }

    /// Whether the CPU copies the data, in place of DMA.
    pub(super) fn copies_in_software(&self) -> bool {
        // SAFETY: By the invariant the device is valid.
        unsafe { bindings::ib_uses_virt_dma(self.as_raw()) }
    }

    /// Why a kernel domain with fast registrations would be unsafe on this device, if it would.
    pub(crate) fn kernel_domain_obstacle(&self) -> Option<&'static str> {
        let raw = self.as_raw();
        // SAFETY: By the invariant the device is registered, after which these do not change.
        let (features, page_sizes) =
            unsafe { ((*raw).attrs.device_cap_flags, (*raw).attrs.page_size_cap) };
        // SAFETY: By the invariant the device is valid, and so is its first port.
        let is_roce = unsafe { bindings::rdma_protocol_roce(raw, bindings::rdma_start_port(raw)) };
        if self.copies_in_software() && !is_roce {
            // That is rdmavt, to which key 0 in a kernel domain means any kernel address.
            Some("it would let peers write to all of memory")
        } else if features & bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64 == 0 {
            Some("it has no fast registration")
        } else if page_sizes & PAGE_SIZE as u64 == 0 {
            Some("it cannot register pages of this kernel's size")
        } else {
            None
        }
    }

    /// Whether `port` exists and has an InfiniBand connection manager.
    pub(super) fn has_cm_port(&self, port: u32) -> bool {
        // SAFETY: By the invariant the device is valid, and the port is checked before its use.
        unsafe {
            bindings::rdma_is_port_valid(self.as_raw(), port)
                && bindings::rdma_cap_ib_cm(self.as_raw(), port)
        }
    }
}

/// The name, with what is not printable escaped.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name();
        let name = name.split(|byte| *byte == 0).next().unwrap_or_default();
        fmt::Display::fmt(BStr::from_bytes(name), f)
    }
}
