// SPDX-License-Identifier: GPL-2.0

//! The local end that all connections of a job share.

use super::{
    wire::{self, FeatureBlock, JobKey, RankBits},
    LaneList,
};
use crate::{
    abstractions::rdma::address::{rtnl_is_locked, Address, Link},
    rv_error::{check_equal, members, ExtResult, Obstacle},
    rv_history::JobRecord,
    rv_params,
    rv_quota::UserQuota,
    rv_rdma::{CqPool, LaneSize, Router},
};
use kernel::{
    prelude::*,
    sync::{atomic::Atomic, Arc},
    time::Delta,
};

/// A shorter period would let any user keep the CPUs busy with heartbeats.
const SHORTEST_HEARTBEAT_MS: u32 = 10;

/// What all files of a job must agree on, with the defaults applied.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) num_conn: u8,
    pub(crate) index_bits: u8,
    pub(crate) service_id: u64,
    pub(crate) q_depth: u32,
    /// In seconds. 0 turns recovery off.
    pub(crate) reconnect_timeout: u32,
    /// In milliseconds. 0 turns heartbeats off.
    pub(crate) hb_interval: u32,
}

impl Settings {
    /// `EBUSY` unless they are those of the `job`.
    pub(crate) fn check_same(&self, job: &Self) -> ExtResult {
        let members = members!(self, job, "that of the job's other ranks":
            num_conn index_bits service_id q_depth reconnect_timeout hb_interval);
        check_equal(Obstacle::Mismatch, EBUSY, &members)
    }

    /// How long a recovery may take, if there may be one.
    pub(super) fn recovery_time(&self) -> Option<Delta> {
        (self.reconnect_timeout != 0).then(|| Delta::from_secs(self.reconnect_timeout.into()))
    }

    pub(super) fn heartbeat_period(&self) -> Option<Delta> {
        let millis = self.hb_interval.max(SHORTEST_HEARTBEAT_MS);
        (self.hb_interval != 0).then(|| Delta::from_millis(millis.into()))
    }

    /// How long a rank that reads no events may hold up a lane, if there is a limit.
    ///
    /// It leaves a recovery half of its time.
    pub(super) fn stall_limit(&self) -> Option<Delta> {
        let limit = Delta::from_secs(rv_params::stall_timeout.get().into());
        let half = |time: Delta| Delta::from_micros(time.as_micros_ceil() / 2);
        let recovery = self.recovery_time().map_or(limit, half);
        (!limit.is_zero()).then(|| limit.min(recovery))
    }
}

/// Who a job is on the wire, and what its lanes are made from. Dropping sleeps.
pub(crate) struct Endpoint {
    /// Names the job in STATUS and in the trace, which must not show its key.
    pub(crate) serial: u64,
    pub(crate) record: Arc<JobRecord>,
    pub(crate) address: Address,
    /// The port's LID now, or 0 on RoCE.
    pub(crate) lid: Atomic<u32>,
    /// The port's link when the job began.
    pub(crate) link: Link,
    /// The number that picks the roles where there is no GRH.
    pub(crate) loc_addr: u32,
    pub(crate) key: JobKey,
    pub(crate) quota: UserQuota,
    pub(crate) settings: Settings,
    pub(crate) lane_size: LaneSize,
    pub(crate) cqs: Arc<CqPool>,
    pub(crate) lanes: LaneList,
    pub(crate) router: Arc<Router>,
}

impl Endpoint {
    /// Whether a CM message could leave now.
    pub(super) fn can_send(&self) -> bool {
        let needs_routes = self.address.device().quirks().sends_through_network_stack;
        // Routes change later than the port's state does, so they are looked at last.
        self.address.is_usable() && self.address.has_link() && !(needs_routes && rtnl_is_locked())
    }

    /// What this end offers to peers.
    pub(super) fn offer(&self, ranks_behind: RankBits) -> Option<FeatureBlock> {
        (rv_params::negotiate.get() != 0).then(|| FeatureBlock {
            features: wire::FEATURE_CREDITS | wire::FEATURE_BARRIER,
            ranks_behind,
            num_conn: self.settings.num_conn,
            index_bits: self.settings.index_bits,
            credit_window: self.lane_size.credit_window(),
        })
    }
}
