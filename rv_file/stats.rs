// SPDX-License-Identifier: GPL-2.0

//! The commands that report counters, and the same structures for STATUS.

use super::File;
use crate::{
    abstractions::{
        interval_tree::Interval,
        rdma::cm::CmEventKind as Cm,
        rv::uapi::{
            self, rv_cache_stats_params_out, rv_conn_get_stats_params_in,
            rv_conn_get_stats_params_out, rv_event_stats_params_out,
        },
    },
    rv_conn::{Connection, LaneStats, Role},
    rv_mr_cache::CacheCounters,
    rv_rdma::TrafficCounters,
    rv_ring::EventCounters,
};
use kernel::prelude::*;

const ALL_LANES: u8 = uapi::RV_CONN_STATS_AGGREGATE as u8;

pub(super) fn encode_cache(counters: CacheCounters) -> rv_cache_stats_params_out {
    macro_rules! copy {
        ($($field:ident)*) => {
            rv_cache_stats_params_out { $($field: counters.$field,)* resv1: 0, resv2: 0 }
        };
    }
    copy! {
        limit_cache_size cache_size max_cache_size count max_count inuse max_inuse inuse_bytes
        max_inuse_bytes max_refcount hit miss full failed remove evict
    }
}

pub(super) fn encode_events(counters: EventCounters) -> rv_event_stats_params_out {
    rv_event_stats_params_out {
        send_write_cqe: counters.sent,
        send_write_cqe_fail: counters.failed,
        send_write_bytes: counters.bytes_sent,
        recv_write_cqe: counters.received,
        recv_write_cqe_fail: 0,
        recv_write_bytes: counters.bytes_received,
    }
}

/// The answer to CONN_GET_STATS, as lanes are added to it.
pub(super) struct ConnTotals(pub(super) rv_conn_get_stats_params_out);

impl ConnTotals {
    /// The totals of no lanes.
    pub(super) fn new(index: u8) -> Self {
        Self(rv_conn_get_stats_params_out {
            index,
            flags: uapi::RV_CONN_STAT_FLAG_WAS_CONNECTED as u8,
            ..Default::default()
        })
    }

    pub(super) fn add_lane(&mut self, role: Role, lane: &LaneStats, data: &TrafficCounters) {
        let (total, cm) = (&mut self.0, &lane.counters);
        total.flags |= match role {
            Role::Server => uapi::RV_CONN_STAT_FLAG_SERVER,
            Role::Client => uapi::RV_CONN_STAT_FLAG_CLIENT,
        } as u8;
        if !lane.was_connected {
            total.flags &= !(uapi::RV_CONN_STAT_FLAG_WAS_CONNECTED as u8);
        }
        macro_rules! combine {
            ($how:ident; $($field:ident: $value:expr,)*) => {
                $(total.$field = total.$field.$how($value);)*
            };
        }
        let (got, sent) = (|kind| cm.received(kind), |kind| cm.sent(kind));
        let ([first, later], [first_failed, later_failed]) = (cm.lookups, cm.failed_lookups);
        let (writes, heartbeats) = (data.writes, data.heartbeats);
        combine! { wrapping_add;
            num_conn: 1, conn_recovery: cm.recoveries,
            req_sent: sent(Cm::Req), req_recv: got(Cm::Req), req_error: got(Cm::ReqUnanswered),
            rep_sent: sent(Cm::Rep), rep_recv: got(Cm::Rep), rep_error: got(Cm::RepUnanswered),
            rtu_sent: sent(Cm::Rtu), rtu_recv: got(Cm::Rtu), established: got(Cm::Established),
            rej_sent: sent(Cm::Rej), rej_recv: got(Cm::Rej), mra_recv: got(Cm::Mra),
            dreq_sent: sent(Cm::Dreq), dreq_recv: got(Cm::Dreq), dreq_error: got(Cm::DreqUnanswered),
            drep_sent: sent(Cm::Drep), drep_recv: got(Cm::Drep), timewait: got(Cm::TimewaitOver),
            lap_recv: got(Cm::Lap), lap_error: got(Cm::LapUnanswered), apr_recv: got(Cm::Apr),
            unexp_event: got(Cm::Other),
            resolve: first, resolve_fail: first_failed, reresolve: later, reresolve_fail: later_failed,
            post_write: writes.posted, post_write_fail: writes.refused,
            send_write_cqe: writes.succeeded, send_write_cqe_fail: writes.failed,
            post_write_bytes: data.bytes_posted, outstand_send_write: writes.in_flight() as u32,
            recv_write_cqe: data.writes_received, recv_write_bytes: data.bytes_received,
            recv_cqe_fail: data.receives_failed, recv_hb_cqe: data.heartbeats_received,
            post_hb: heartbeats.posted, post_hb_fail: heartbeats.refused,
            send_hb_cqe: heartbeats.succeeded, send_hb_cqe_fail: heartbeats.failed,
        }
        combine! { max;
            wait_time: cm.waiting.first, rewait_time: cm.waiting.later,
            resolve_time: cm.resolving.first, reresolve_time: cm.resolving.later,
            connect_time: cm.connecting.first, reconnect_time: cm.connecting.later,
            max_rewait_time: cm.waiting.longest_later,
            max_reresolve_time: cm.resolving.longest_later,
            max_reconnect_time: cm.connecting.longest_later,
            connected_time: cm.connected.first + cm.connected.later,
        }
    }

    /// Adds the lane that was asked for, or all.
    fn add(&mut self, connection: &Connection) {
        for ((lane, data), index) in connection.lane_stats().zip(0..) {
            if [index, ALL_LANES].contains(&self.0.index) {
                self.add_lane(connection.role, &lane, &data);
            }
        }
    }
}

impl File {
    pub(super) fn conn_stats(&self, argument: UserPtr) -> Result {
        let input: rv_conn_get_stats_params_in = uapi::read(argument)?;
        let handles = &self.in_job()?.handles;
        let mut totals = ConnTotals::new(ALL_LANES);
        if input.handle == 0 {
            handles.for_each(|connection| totals.add(connection));
        } else {
            totals.0.index = input.index;
            totals.add(&*handles.get(input.handle)?);
            if totals.0.num_conn == 0 {
                return Err(EINVAL);
            }
        }
        uapi::write(argument, &totals.0)
    }

    pub(super) fn cache_stats(&self, argument: UserPtr) -> Result {
        let counters = self.attached().map(|file| {
            file.cache.host.catch_up(Interval::ALL);
            file.cache.host.counters()
        });
        uapi::write(argument, &encode_cache(counters.unwrap_or_default()))
    }

    pub(super) fn event_stats(&self, argument: UserPtr) -> Result {
        let counters = self.attached().map(|file| file.ring.counters());
        uapi::write(argument, &encode_events(counters.unwrap_or_default()))
    }
}
