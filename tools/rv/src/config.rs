// SPDX-License-Identifier: GPL-2.0

//! The settings of an endpoint.

use std::time::Duration;

/// The settings of an [`Endpoint`](crate::Endpoint).
///
/// All endpoints of a job must agree on everything but `ring_slots`, `cache_mib` and
/// `pooled_mr_pages`. Peers must agree on `job_key`, `service_id`, `lanes` and `index_bits`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// Up to 16 bytes that tell this job from the user's others. It travels in the clear.
    pub job_key: Vec<u8>,
    /// The connection manager's service ID, or 0 for the module's default.
    pub service_id: u64,
    /// Queue pairs in each connection, up to 16, or 0 for the module's default.
    pub lanes: u8,
    /// A job has up to 2^`index_bits` endpoints, and a tag has 32 − `index_bits` bits. Up to 12.
    pub index_bits: u8,
    /// Writes in flight on each connection, from the whole job, or 0 for the module's default.
    pub queue_depth: u32,
    /// How long a broken lane may try to recover, in whole seconds. Zero disables recovery.
    pub reconnect_timeout: Duration,
    /// How often an idle lane is probed, which must be less than the above. Zero is never.
    pub heartbeat: Duration,
    /// Slots in the event ring, up to 10,000. It holds one event fewer.
    pub ring_slots: u32,
    /// The limit of the registration cache in MiB, or 0 for the module's default.
    pub cache_mib: u32,
    /// A hint of the usual size of a registration in pages, or 0 for the module's default.
    pub pooled_mr_pages: u32,
}

impl Config {
    /// Settings that suit most programs, for the job with this key.
    pub fn new(job_key: &[u8]) -> Self {
        Self {
            job_key: job_key.to_vec(),
            service_id: 0,
            lanes: 0,
            index_bits: 9,
            queue_depth: 0,
            reconnect_timeout: Duration::from_secs(30),
            heartbeat: Duration::from_secs(1),
            ring_slots: 1024,
            cache_mib: 0,
            pooled_mr_pages: 0,
        }
    }
}
