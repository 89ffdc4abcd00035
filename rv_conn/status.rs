// SPDX-License-Identifier: GPL-2.0

//! Connections and lanes, as STATUS and CONN_GET_STATS report them.

use super::{machine::State, peer::Port, record::Record, wire::Role, Connection};
use crate::{
    abstractions::{
        trace::c_text,
        uapi::{
            self, rv_conn_get_stats_params_out as Stats, rv_status_conn, rv_status_lane,
            rv_status_record,
        },
    },
    rv_rdma::Channel,
};
use kernel::prelude::*;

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

/// The answer to CONN_GET_STATS, as lanes are added to it.
pub(crate) struct Totals(pub(crate) Stats);

impl Totals {
    /// The totals of no lanes.
    pub(crate) fn new(index: u8) -> Self {
        Self(Stats {
            index,
            flags: uapi::RV_CONN_STAT_FLAG_WAS_CONNECTED as u8,
            ..Default::default()
        })
    }

    pub(super) fn add(&mut self, role: Role, record: &Record, channel: &Channel) {
        let (mut lane, was_connected) = {
            let facts = record.lock();
            (facts.stats, facts.was_connected)
        };
        channel.report(&mut lane);
        lane.num_conn = 1;

        let total = &mut self.0;
        total.flags |= match role {
            Role::Server => uapi::RV_CONN_STAT_FLAG_SERVER,
            Role::Client => uapi::RV_CONN_STAT_FLAG_CLIENT,
        } as u8;
        if !was_connected {
            total.flags &= !(uapi::RV_CONN_STAT_FLAG_WAS_CONNECTED as u8);
        }
        macro_rules! combine {
            ($how:ident: $($field:ident)*) => { $(total.$field = total.$field.$how(lane.$field);)* };
        }
        combine! { wrapping_add:
            num_conn req_error req_recv rep_error rep_recv rtu_recv established dreq_error dreq_recv
            drep_recv timewait mra_recv rej_recv lap_error lap_recv apr_recv unexp_event
            req_sent rep_sent rtu_sent rej_sent dreq_sent drep_sent
            resolve resolve_fail conn_recovery reresolve reresolve_fail
            post_write post_write_fail post_write_bytes outstand_send_write send_write_cqe
            send_write_cqe_fail recv_write_cqe recv_write_bytes recv_cqe_fail
            post_hb post_hb_fail send_hb_cqe send_hb_cqe_fail recv_hb_cqe
        }
        combine! { max:
            wait_time resolve_time connect_time connected_time
            rewait_time reresolve_time reconnect_time
            max_rewait_time max_reresolve_time max_reconnect_time
        }
    }
}
