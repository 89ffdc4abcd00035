// SPDX-License-Identifier: GPL-2.0

//! Counting the recoveries and failures of lanes, by cause and by peer.

use crate::{
    abstractions::{rdma::address::Gid, rv::uapi::RV_MAX_FAULT_PEERS},
    rv_table::collect,
};
use kernel::{prelude::*, rbtree::RBTree, time::Delta};

/// Whose doing a fault probably is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FaultKind {
    Unreachable,
    Local,
    Peer,
    Qp,
    NoJob,
    Settings,
    Program,
}

impl FaultKind {
    pub(crate) const ALL: [Self; 7] = [
        Self::Unreachable,
        Self::Local,
        Self::Peer,
        Self::Qp,
        Self::NoJob,
        Self::Settings,
        Self::Program,
    ];
}

/// A peer's GID or its LID, with the other zero, and a cause.
pub(crate) type PeerKey = (Gid, u32, FaultKind);

/// The loss of a lane's connection, or its failure to get one.
#[derive(Clone, Copy)]
pub(crate) struct Fault {
    pub(crate) time: Delta,
    pub(crate) key: PeerKey,
    /// Ends in NUL.
    pub(crate) message: [u8; 160],
}

/// How often something has happened, and when it last did.
#[derive(Clone, Copy, Default)]
pub(crate) struct Occurrences {
    pub(crate) count: u64,
    pub(crate) last: Option<Delta>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct FaultCount {
    pub(crate) recoveries: Occurrences,
    pub(crate) failures: Occurrences,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct FaultTotals {
    /// In the order of [`FaultKind::ALL`].
    pub(crate) by_kind: [FaultCount; FaultKind::ALL.len()],
    pub(crate) killed_ranks: u64,
}

#[derive(Default)]
pub(super) struct FaultCounters {
    pub(super) totals: FaultTotals,
    by_peer: RBTree<PeerKey, FaultCount>,
    peers: u32,
}

impl FaultCounters {
    /// Counts `fault` in the member that `select` gives.
    pub(super) fn count(&mut self, fault: &Fault, select: fn(&mut FaultCount) -> &mut Occurrences) {
        // STATUS could not tell a peer without an address from all peers.
        let has_address = (fault.key.0, fault.key.1) != (Gid([0; 16]), 0);
        if has_address && self.by_peer.get(&fault.key).is_none() {
            // Without memory only the totals count it.
            let _ = self.add_peer(fault.key);
        }
        let total = self.totals.by_kind.get_mut(fault.key.2 as usize);
        for counts in [total, self.by_peer.get_mut(&fault.key)] {
            if let Some(occurrences) = counts.map(select) {
                occurrences.count += 1;
                occurrences.last = Some(fault.time);
            }
        }
    }

    fn add_peer(&mut self, key: PeerKey) -> Result {
        if self.peers == RV_MAX_FAULT_PEERS {
            let last = |counts: &FaultCount| counts.recoveries.last.max(counts.failures.last);
            let stalest = self.by_peer.iter().min_by_key(|(_, counts)| last(counts));
            let stalest = *stalest.ok_or(ENOMEM)?.0;
            self.by_peer.remove(&stalest);
            self.peers -= 1;
        }
        self.by_peer
            .try_create_and_insert(key, FaultCount::default(), GFP_KERNEL)?;
        self.peers += 1;
        Ok(())
    }

    pub(super) fn by_peer(&self) -> Result<KVVec<(PeerKey, FaultCount)>> {
        collect(self.by_peer.iter().map(|(key, counts)| (*key, *counts)))
    }
}
