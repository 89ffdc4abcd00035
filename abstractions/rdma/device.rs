// SPDX-License-Identifier: GPL-2.0

//! RDMA devices and their limits.
//!
//! C header: `include/rdma/ib_verbs.h`

use super::quirks::Quirks;
use crate::abstractions::bindings;
use kernel::{
    fmt,
    page::PAGE_SIZE,
    prelude::*,
    str::BStr,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        Arc, Completion,
    },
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
    /// Whether it has fast registration and local invalidation.
    pub(crate) has_fast_reg: bool,
    /// Whether it can register pages of the kernel's size.
    pub(crate) has_page_size: bool,
}

struct DeviceRef {
    raw: *mut bindings::ib_device,
    client_id: u32,
    quirks: Quirks,
    is_being_removed: AtomicFlag,
    released: Arc<Completion>,
}

// SAFETY: A device may be used from any thread, and the core does its own locking.
unsafe impl Send for DeviceRef {}
// SAFETY: As above.
unsafe impl Sync for DeviceRef {}

impl Drop for DeviceRef {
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
pub(crate) struct Device(Arc<DeviceRef>);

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
        // SAFETY: The device is usable, and so registered.
        let quirks = unsafe { Quirks::of(raw) };
        // INVARIANT: Guaranteed by the caller.
        Ok(Self(Arc::new(
            DeviceRef {
                raw,
                client_id,
                quirks,
                is_being_removed: AtomicFlag::new(false),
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

    /// Has waits for the device give up, since it may have stopped working and is being removed.
    pub(crate) fn begin_removal(&self) {
        self.0.is_being_removed.store(true, Relaxed);
    }

    pub(crate) fn is_being_removed(&self) -> bool {
        self.0.is_being_removed.load(Relaxed)
    }

    /// What its driver does differently.
    #[inline]
    pub(crate) fn quirks(&self) -> &Quirks {
        &self.0.quirks
    }

    /// The device's limits, as far as its driver keeps to them.
    #[allow(clippy::unnecessary_cast)] // The types in `ib_device_attr` are not stable.
    pub(crate) fn limits(&self) -> Limits {
        let raw = self.as_raw();
        // SAFETY: By the invariant the device is registered, after which these do not change.
        let (attrs, vectors) = unsafe { (&(*raw).attrs, (*raw).num_comp_vectors) };
        let fast_reg_pages = attrs.max_fast_reg_page_list_len;
        Limits {
            queue_depth: attrs.max_qp_wr as u32,
            cq_entries: attrs.max_cqe as u32,
            fast_reg_pages: fast_reg_pages.min(self.quirks().max_fast_reg_pages),
            vectors: vectors as u32,
            has_fast_reg: attrs.device_cap_flags & bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64
                != 0,
            has_page_size: attrs.page_size_cap & PAGE_SIZE as u64 != 0,
        }
    }

    /// Whether `error`, from making an object, may mean that the device has no room for it.
    pub(crate) fn is_exhaustion(&self, error: Error) -> bool {
        // mlx5's firmware can say `EAGAIN`, and irdma's resource bitmaps `EOVERFLOW`.
        matches!(error, ENOMEM | ENOSPC | EAGAIN | EOVERFLOW)
            || (error == EINVAL && self.quirks().calls_exhaustion_invalid)
    }

    /// The NUMA node that a completion vector is expected to interrupt.
    pub(crate) fn vector_node(&self, vector: u32) -> i32 {
        // SAFETY: By the invariant the device is valid. Any number is allowed.
        unsafe { bindings::vector_to_node(self.as_raw(), vector) }
    }

    /// Whether `port` exists and has an InfiniBand connection manager.
    pub(crate) fn has_cm_port(&self, port: u32) -> bool {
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
