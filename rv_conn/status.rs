// SPDX-License-Identifier: GPL-2.0

//! Connections and lanes, as STATUS reports them.

use super::{machine::State, peer::Port, Connection, Totals};
use crate::abstractions::{
    trace::c_text,
    uapi::{self, rv_status_conn, rv_status_lane, rv_status_record},
};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

static RECOVERIES: Atomic<u64> = Atomic::new(0);
static FAILURES: Atomic<u64> = Atomic::new(0);

/// What has happened to all lanes since the module was loaded.
pub(crate) struct History {
    pub(crate) recoveries: u64,
    pub(crate) failures: u64,
}

impl History {
    /// The counts now.
    pub(crate) fn so_far() -> Self {
        Self {
            recoveries: RECOVERIES.load(Relaxed),
            failures: FAILURES.load(Relaxed),
        }
    }

    pub(super) fn count_recovery() {
        RECOVERIES.add(1, Relaxed);
    }

    pub(super) fn count_failure() {
        FAILURES.add(1, Relaxed);
    }
}

impl Connection {
    /// Its own record.
    pub(crate) fn status(&self, record: rv_status_record) -> rv_status_conn {
        let (rem_gid, rem_lid) = match self.peer.id().port {
            Port::Gid(gid) => (gid.0, 0),
            Port::Lid(lid) => ([0; 16], lid),
        };
        rv_status_conn {
            record,
            id: self.conn_handle,
            rem_gid,
            rem_lid,
            resv: 0,
        }
    }

    /// The record of each lane, without its header.
    pub(crate) fn lane_statuses(&self) -> impl Iterator<Item = rv_status_lane> + '_ {
        let lanes = self.lanes.iter().zip(self.link.channels()).zip(0..);
        lanes.map(|((lane, channel), index)| {
            let mut totals = Totals::new(index);
            totals.add(self.role, lane.record(), channel);
            let facts = lane.record().lock();
            let peer_closed = facts.last_cause.is_some_and(|cause| cause.is_routine());
            let (state, agreement, last_error) = (facts.state, facts.agreement, facts.last_error);
            drop(facts);

            let mut status = rv_status_lane {
                state: match state {
                    State::Init => uapi::RV_LANE_INIT,
                    State::Waiting => uapi::RV_LANE_WAITING,
                    State::Resolving => uapi::RV_LANE_RESOLVING,
                    State::Connecting => uapi::RV_LANE_CONNECTING,
                    State::Connected => uapi::RV_LANE_CONNECTED,
                    State::Disconnecting => uapi::RV_LANE_DISCONNECTING,
                    State::Delay => uapi::RV_LANE_DELAY,
                    State::Error if !peer_closed => uapi::RV_LANE_ERROR,
                    State::Error | State::Closing | State::Closed => uapi::RV_LANE_CLOSED,
                },
                stats: totals.0,
                ..Default::default()
            };
            if agreement.send_window.is_some() {
                status.features |= uapi::RV_LANE_FEATURE_CREDITS;
            }
            if let Some((cause, time)) = last_error {
                status.error = c_text(fmt!("{cause}"));
                status.error_time_ns = time.as_nanos() as u64;
            }
            status
        })
    }
}
