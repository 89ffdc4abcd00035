// SPDX-License-Identifier: GPL-2.0

//! GIDs, and the table of them that each port has.
//!
//! C header: `include/rdma/ib_cache.h`

use super::device::Device;
use crate::abstractions::{bindings, process::NetNamespace};
use core::net::Ipv6Addr;
use kernel::{
    error::{from_err_ptr, to_result},
    fmt,
    prelude::*,
    sync::rcu,
};

/// A port's address, in network order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Gid(pub(crate) [u8; 16]);

impl Gid {
    pub(super) fn from_raw(raw: bindings::ib_gid) -> Self {
        // SAFETY: Every member of the union is 16 bytes of plain data.
        Self(unsafe { raw.raw })
    }

    pub(super) fn to_raw(self) -> bindings::ib_gid {
        bindings::ib_gid { raw: self.0 }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        core::fmt::Display::fmt(&Ipv6Addr::from(self.0).to_canonical(), f)
    }
}

/// The network interface behind a RoCE GID.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Interface {
    pub(crate) namespace: NetNamespace,
    index: i32,
}

impl Interface {
    /// The interface of a GID table entry, if it has one.
    ///
    /// # Safety
    ///
    /// `attr` must be an entry that is not freed during the call.
    pub(super) unsafe fn of(attr: *const bindings::ib_gid_attr) -> Option<Self> {
        let _rcu = rcu::read_lock();
        // SAFETY: The entry is valid, and RCU protects its network device and that one's
        // namespace.
        unsafe {
            let ndev = from_err_ptr(bindings::rdma_read_gid_attr_ndev_rcu(attr)).ok()?;
            Some(Self {
                namespace: NetNamespace(bindings::net_cookie(bindings::dev_net_rcu(ndev))),
                index: bindings::dev_ifindex(ndev),
            })
        }
    }
}

/// Whether some task is changing the network's configuration now.
pub(crate) fn rtnl_is_locked() -> bool {
    // SAFETY: It may be called at any time.
    unsafe { bindings::rtnl_is_locked() != 0 }
}

/// What a port's link has come up with.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub(crate) lid: u32,
    /// How many low bits of a LID pick a path, and not a port.
    pub(crate) lmc: u8,
    /// An `ib_mtu`.
    pub(crate) mtu: u8,
}

/// A local address: a GID on one port.
///
/// It names the GID by value, because one that is removed and added again changes its index.
/// Dropping never sleeps.
///
/// # Invariants
///
/// `port` is a port of `device`, and has a connection manager.
#[derive(Clone)]
pub(crate) struct Address {
    device: Device,
    port: u32,
    gid: Gid,
    gid_type: bindings::ib_gid_type,
    interface: Option<Interface>,
}

impl Address {
    /// The address that is now at `index` of a port's table. `ENOENT` if there is none.
    pub(crate) fn at(device: &Device, port: u32, index: u16) -> Result<Self> {
        if !device.has_cm_port(port) {
            return Err(ENOENT);
        }
        let entry = GidEntry::at(device, port, index).map_err(|_| ENOENT)?;
        let (gid, gid_type, interface) = entry.contents();
        // INVARIANT: The port was checked above.
        let address = Self {
            device: device.clone(),
            port,
            gid,
            gid_type,
            interface,
        };
        // An entry that is being removed loses its interface first.
        if address.is_roce() && interface.is_none() {
            return Err(ENOENT);
        }
        Ok(address)
    }

    /// The device.
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// The port, counted from 1.
    pub(crate) fn port(&self) -> u32 {
        self.port
    }

    /// The GID.
    pub(crate) fn gid(&self) -> Gid {
        self.gid
    }

    /// The network interface. Only RoCE has one.
    pub(crate) fn interface(&self) -> Option<Interface> {
        self.interface
    }

    /// Where the port's table has the GID now. `ENOENT` if it has gone.
    pub(crate) fn index(&self) -> Result<u16> {
        let entry = self.entry()?;
        // SAFETY: `entry` keeps it alive, and its index does not change.
        Ok(unsafe { (*entry.as_raw()).index })
    }

    /// Where the port's table has the partition of `pkey` now.
    pub(crate) fn pkey_index(&self, pkey: u16) -> Result<u16> {
        let mut index = 0;
        // SAFETY: By the invariant the port is valid, and `index` is writable.
        to_result(unsafe {
            bindings::ib_find_cached_pkey(self.device.as_raw(), self.port, pkey, &mut index)
        })?;
        Ok(index)
    }

    /// Asks the driver about the port's link. Sleeps, and on RoCE takes the RTNL.
    pub(crate) fn link(&self) -> Result<Link> {
        let mut attr = bindings::ib_port_attr::default();
        // SAFETY: By the invariant the port is valid, and `attr` is writable.
        to_result(unsafe { bindings::ib_query_port(self.device.as_raw(), self.port, &mut attr) })?;
        Ok(Link {
            lid: attr.lid,
            lmc: attr.lmc & 7,
            mtu: attr.active_mtu as u8,
        })
    }

    /// Whether both are the same kind of GID: InfiniBand, RoCE v1 or RoCE v2.
    pub(crate) fn has_type_of(&self, other: &Self) -> bool {
        self.gid_type == other.gid_type
    }

    /// Whether the port runs over Ethernet.
    pub(crate) fn is_roce(&self) -> bool {
        // SAFETY: By the invariant, the port is valid.
        unsafe { bindings::rdma_protocol_roce(self.device.as_raw(), self.port) }
    }

    /// Whether the port is active and still has the GID.
    pub(crate) fn is_usable(&self) -> bool {
        let mut state = bindings::IB_PORT_NOP;
        // SAFETY: The device is valid, and `state` is writable. It stays as it is on an error.
        unsafe { bindings::ib_get_cached_port_state(self.device.as_raw(), self.port, &mut state) };
        state == bindings::IB_PORT_ACTIVE && self.entry().is_ok()
    }

    /// Whether the network interface, if there is one, is up and has a carrier. This knows of a link
    /// going down before the port's event does.
    pub(crate) fn has_link(&self) -> bool {
        !self.is_roce() || self.entry().is_ok_and(|entry| entry.has_link())
    }

    pub(super) fn gid_type(&self) -> bindings::ib_gid_type {
        self.gid_type
    }

    /// The table entry that has this address now.
    pub(super) fn entry(&self) -> Result<GidEntry> {
        // The core's exported searches need a reference to the network device.
        let entries = (0..=u16::MAX).map(|index| GidEntry::at(&self.device, self.port, index));
        let entries = entries.take_while(|entry| !matches!(entry, Err(EINVAL)));
        let wanted = (self.gid, self.gid_type, self.interface);
        let found = entries.flatten().find(|entry| entry.contents() == wanted);
        found.ok_or(ENOENT)
    }
}

/// A reference to an entry of a GID table. Dropping never sleeps.
///
/// # Invariants
///
/// `attr` owns a reference to an entry of the device.
pub(super) struct GidEntry {
    attr: *const bindings::ib_gid_attr,
    _device: Device,
}

// SAFETY: An entry may be used and released on any thread.
unsafe impl Send for GidEntry {}

impl GidEntry {
    /// The entry at `index`. `EINVAL` past the end of the table, and another error for a gap.
    fn at(device: &Device, port: u32, index: u16) -> Result<Self> {
        // SAFETY: The device is valid, and the core checks the port and the index.
        let attr = unsafe { bindings::rdma_get_gid_attr(device.as_raw(), port, index.into()) };
        // INVARIANT: It returns a reference or an error.
        Ok(Self {
            attr: from_err_ptr(attr.cast_mut())?,
            _device: device.clone(),
        })
    }

    fn contents(&self) -> (Gid, bindings::ib_gid_type, Option<Interface>) {
        let attr = self.attr;
        // SAFETY: By the invariant the entry is alive. Its GID and type do not change.
        unsafe {
            (
                Gid::from_raw((*attr).gid),
                (*attr).gid_type,
                Interface::of(attr),
            )
        }
    }

    /// Whether it has a network interface, which is up and has a carrier.
    fn has_link(&self) -> bool {
        let _rcu = rcu::read_lock();
        // SAFETY: By the invariant the entry is alive, and RCU protects its network device.
        unsafe {
            from_err_ptr(bindings::rdma_read_gid_attr_ndev_rcu(self.attr))
                .is_ok_and(|ndev| bindings::dev_has_link(ndev))
        }
    }

    pub(super) fn as_raw(&self) -> *const bindings::ib_gid_attr {
        self.attr
    }
}

impl Drop for GidEntry {
    fn drop(&mut self) {
        // SAFETY: By the invariant the reference is ours.
        unsafe { bindings::rdma_put_gid_attr(self.attr) };
    }
}
