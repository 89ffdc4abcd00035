// SPDX-License-Identifier: GPL-2.0

//! The remote end of a connection, and which paths lead to it.

use super::{wire::Role, Endpoint};
use crate::abstractions::rdma::{address::Gid, path::Path};
use kernel::{fmt, prelude::*};

/// A remote port, as the fabric knows it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Port {
    Gid(Gid),
    Lid(u32),
}

/// Two requests with equal IDs mean the same peer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PeerId {
    pub(crate) port: Port,
    rem_addr: u32,
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Port::Gid(gid) => f.write_fmt(fmt!("{gid}")),
            Port::Lid(lid) => f.write_fmt(fmt!("LID {lid:#x}")),
        }
    }
}

/// The fields of a global route header. Numbers are in host order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct GlobalRoute {
    pub(crate) gid: Gid,
    pub(crate) flow_label: u32,
    pub(crate) hop_limit: u8,
    pub(crate) traffic_class: u8,
}

/// A peer, as CONN_CREATE describes it.
///
/// It has no rate and no source path bits, which follow the local link as it was when a rank began.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Peer {
    pub(crate) rem_addr: u32,
    pub(crate) global: Option<GlobalRoute>,
    pub(crate) lid: u16,
    pub(crate) service_level: u8,
}

impl Peer {
    /// What tells it from other peers.
    pub(crate) fn id(&self) -> PeerId {
        let by_lid = Port::Lid(self.lid.into());
        PeerId {
            port: self.global.map_or(by_lid, |route| Port::Gid(route.gid)),
            rem_addr: self.rem_addr,
        }
    }

    /// The role of `endpoint` towards it. `None` if it is `endpoint` itself.
    pub(crate) fn local_role(&self, endpoint: &Endpoint) -> Option<Role> {
        match self.global {
            Some(route) => Role::between(endpoint.address.gid(), route.gid),
            None => Role::between(endpoint.loc_addr, self.rem_addr),
        }
    }

    /// Whether the path of a CONN_CONNECT says the same as this.
    pub(crate) fn is_reached_by(&self, path: &Path) -> bool {
        let same_way =
            |route: GlobalRoute| (route.gid, route.hop_limit) == (path.remote_gid, path.hop_limit);
        path.remote_lid == u32::from(self.lid)
            && self.global.is_none_or(same_way)
            && self.has_service_of(path)
    }

    /// Whether `path` has the quality of service that was asked for.
    pub(super) fn has_service_of(&self, path: &Path) -> bool {
        let same_route = |route: GlobalRoute| {
            (route.traffic_class, route.flow_label) == (path.traffic_class, path.flow_label)
        };
        self.service_level == path.service_level && self.global.is_none_or(same_route)
    }
}

/// Whether two paths are in one partition, whichever of their ends are full members.
pub(super) fn in_same_partition(a: &Path, b: &Path) -> bool {
    const FULL_MEMBER: u16 = 0x8000;
    a.pkey | FULL_MEMBER == b.pkey | FULL_MEMBER
}

/// Whether two ranks' paths can share a connection. They may differ in what each rank reads from
/// its link or its environment: the rate, the MTU, the packet lifetime and the local LID.
pub(super) fn can_share(a: &Path, b: &Path) -> bool {
    let compared = |path: &Path| {
        let class = (path.service_level, path.traffic_class, path.flow_label);
        (path.remote_gid, path.remote_lid, path.hop_limit, class)
    };
    compared(a) == compared(b) && in_same_partition(a, b)
}
