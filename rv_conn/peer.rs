// SPDX-License-Identifier: GPL-2.0

//! The remote end of a connection, and which paths lead to it.

use super::{wire::Role, Endpoint};
use crate::{
    abstractions::rdma::{address::Gid, path::Path},
    rv_error::{check_equal, members, ExtError, ExtResult, Obstacle},
};
use kernel::{fmt, prelude::*};

/// A remote port, as the fabric knows it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Port {
    Gid(Gid),
    Lid(u32),
}

impl Port {
    /// Its GID and its LID, of which the one that it is not known by is zero.
    pub(crate) fn gid_and_lid(self) -> (Gid, u32) {
        match self {
            Self::Gid(gid) => (gid, 0),
            Self::Lid(lid) => (Gid([0; 16]), lid),
        }
    }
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
#[derive(Clone, Copy)]
pub(crate) struct GlobalRoute {
    pub(crate) gid: Gid,
    pub(crate) flow_label: u32,
    pub(crate) hop_limit: u8,
    pub(crate) traffic_class: u8,
}

/// A peer, as CONN_CREATE describes it.
///
/// It has no rate and no source path bits, which follow the local link as it was when a rank began.
#[derive(Clone, Copy)]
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

    /// `EEXIST` unless `first`, which has the same ID, is described alike.
    pub(crate) fn check_same(&self, first: &Self) -> ExtResult {
        let check = |members: &[_]| check_equal(Obstacle::Mismatch, EEXIST, members);
        check(&members!(self, first, "another rank's for this peer": lid service_level))?;
        self.global.zip(first.global).map_or(Ok(()), |(own, first)| {
            check(&members!(own, first, "another rank's for this peer": flow_label hop_limit traffic_class))
        })
    }

    /// `EINVAL` unless the path of a CONN_CONNECT says the same as this.
    pub(crate) fn check_path(&self, path: &Path) -> ExtResult {
        let check = |members: &[_]| check_equal(Obstacle::Argument, EINVAL, members);
        let message = "the path's dlid differs from that of CONN_CREATE";
        check(&[(message, path.remote_lid.into(), self.lid.into())])?;
        check(&members!(path, self, "that of CONN_CREATE": service_level))?;
        match self.global {
            Some(route) if route.gid != path.remote_gid => Err(ExtError::invalid(
                "the path's dgid differs from that of CONN_CREATE",
            )),
            Some(route) => check(
                &members!(path, route, "that of CONN_CREATE": flow_label hop_limit traffic_class),
            ),
            None => Ok(()),
        }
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

/// `EEXIST` unless two ranks' paths can share a connection. They may differ in what each rank reads
/// from its link or its environment: the rate, the MTU, the packet lifetime and the local LID.
pub(super) fn check_can_share(path: &Path, first: &Path) -> ExtResult {
    let check = |members: &[_]| check_equal(Obstacle::Mismatch, EEXIST, members);
    if path.remote_gid != first.remote_gid {
        let message = "the path's dgid differs from another rank's for this peer";
        return Err(Obstacle::Mismatch.error(EEXIST, message));
    }
    if !in_same_partition(path, first) {
        check(&members!(path, first, "another rank's for this peer": pkey))?;
    }
    check(&members!(path, first, "another rank's for this peer":
        remote_lid hop_limit service_level traffic_class flow_label))
}
