// SPDX-License-Identifier: GPL-2.0

//! How deep a lane's queues are.

use super::credits;
use crate::abstractions::rdma::{device::Limits, qp::Depth};

/// Sends that are not writes: one heartbeat and one grant.
const CONTROL_SENDS: u32 = 2;
const MOST_SENDS: u32 = 1 << 14;
/// Receives are reposted as they are used, so few are needed. The most is a power of two less
/// the entry that some drivers keep empty.
const FEWEST_RECEIVES: u32 = 64;
const MOST_RECEIVES: u32 = 255;

/// How much a lane holds.
#[derive(Clone, Copy)]
pub(crate) struct LaneSize {
    /// The most writes in flight.
    pub(crate) writes: u32,
    pub(super) receives: u16,
}

impl LaneSize {
    /// The size for a lane's share of `q_depth` writes, or for as many as the device allows.
    pub(crate) fn new(q_depth: u32, lanes: u8, limits: Limits) -> Self {
        let writes = q_depth
            .saturating_sub(1)
            .checked_div(lanes.into())
            .unwrap_or(0)
            + 1;
        let per_queue = limits.queue_depth.min(limits.cq_entries / 2);
        let most_writes = per_queue.min(MOST_SENDS).saturating_sub(CONTROL_SENDS);
        let writes = writes.min(most_writes).max(1);
        // Half as many again cover the writes whose grant is still on its way.
        let receives = writes + writes / 2 + u32::from(credits::RESERVE);
        let receives = receives.clamp(FEWEST_RECEIVES, MOST_RECEIVES);
        Self {
            writes,
            receives: receives.min(per_queue) as u16,
        }
    }

    /// The credits that a peer starts with.
    pub(crate) fn credit_window(self) -> u16 {
        credits::window(self.receives)
    }

    /// The most completions that can be waiting.
    pub(crate) fn completions(self) -> u32 {
        self.depth().sends + self.depth().receives
    }

    pub(super) fn depth(self) -> Depth {
        Depth {
            sends: self.writes + CONTROL_SENDS,
            receives: self.receives.into(),
        }
    }
}
