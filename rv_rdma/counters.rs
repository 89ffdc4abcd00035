// SPDX-License-Identifier: GPL-2.0

//! What a lane's data path counts.

use crate::abstractions::uapi::rv_conn_get_stats_params_out;

#[derive(Default)]
pub(super) struct Counters {
    pub(super) writes_posted: u64,
    pub(super) writes_refused: u64,
    pub(super) bytes_posted: u64,
    pub(super) writes_done: u64,
    pub(super) writes_failed: u64,
    pub(super) writes_received: u64,
    pub(super) bytes_received: u64,
    pub(super) receives_failed: u64,
    pub(super) heartbeats_posted: u64,
    pub(super) heartbeats_refused: u64,
    pub(super) heartbeats_done: u64,
    pub(super) heartbeats_failed: u64,
    pub(super) heartbeats_received: u64,
}

impl Counters {
    pub(super) fn report(&self, stats: &mut rv_conn_get_stats_params_out) {
        stats.post_write = self.writes_posted;
        stats.post_write_fail = self.writes_refused;
        stats.post_write_bytes = self.bytes_posted;
        stats.send_write_cqe = self.writes_done;
        stats.send_write_cqe_fail = self.writes_failed;
        stats.recv_write_cqe = self.writes_received;
        stats.recv_write_bytes = self.bytes_received;
        stats.recv_cqe_fail = self.receives_failed;
        stats.post_hb = self.heartbeats_posted;
        stats.post_hb_fail = self.heartbeats_refused;
        stats.send_hb_cqe = self.heartbeats_done;
        stats.send_hb_cqe_fail = self.heartbeats_failed;
        stats.recv_hb_cqe = self.heartbeats_received;
    }
}
