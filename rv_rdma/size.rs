// SPDX-License-Identifier: GPL-2.0

//! How deep a lane's queues are.

use super::{
    credits,
    send_queue::{Room, SendLimits},
};
use crate::{
    abstractions::rdma::{device::Device, qp::Depth},
    rv_params,
};

/// Sends that are not writes: one heartbeat and one grant.
const CONTROL_SENDS: u32 = 2;
/// PSM3 cuts a message into writes of this length.
const USUAL_WRITE: u64 = 128 << 10;
/// The bounds of how many such writes a QP is made for.
const FEWEST_USUAL_WRITES: u32 = 16;
const MOST_USUAL_WRITES: u32 = 1 << 10;
/// Where rv cannot make the wait after an RNR NAK short, a peer without credits must rarely get one.
const RECEIVES_TO_AVOID_RNR: u32 = 256;

/// How much a lane holds.
#[derive(Clone, Copy)]
pub(crate) struct LaneSize {
    pub(super) sends: SendLimits,
    pub(super) receives: u16,
}

impl LaneSize {
    /// The most that [`Self::writes`] can be.
    pub(crate) const MOST_WRITES: u32 = 1 << 14;

    /// The size for a lane's share of `q_depth` writes, and of the parameter `in_flight_size`.
    pub(crate) fn new(q_depth: u32, lanes: u8, device: &Device) -> Self {
        let (lanes, limits) = (lanes.max(1), device.limits());
        let accepted = q_depth.div_ceil(lanes.into()).clamp(1, Self::MOST_WRITES);
        let bytes = u64::from(rv_params::in_flight_size.get()) << 20;
        let bytes = bytes.div_ceil(lanes.into()).max(1);
        let usual = (bytes.div_ceil(USUAL_WRITE).min(accepted.into()) as u32)
            .clamp(FEWEST_USUAL_WRITES, MOST_USUAL_WRITES)
            .next_power_of_two();
        // Drivers round up to a power of two, and some keep one entry empty.
        let entries = |power: u32| (power - 1).min(limits.queue_depth.min(limits.cq_entries / 2));
        let writes = entries(2 * usual).saturating_sub(CONTROL_SENDS);
        let writes = writes.clamp(1, accepted);
        // The peer then has credits for twice `usual` long writes when a grant is due.
        let receives = match device.quirks().ignores_rnr_timer {
            true => (4 * usual).max(RECEIVES_TO_AVOID_RNR),
            false => 4 * usual,
        };
        Self {
            sends: SendLimits {
                accepted,
                on_qp: Room { writes, bytes },
            },
            receives: entries(receives) as u16,
        }
    }

    /// The most writes that the lane has accepted and not yet ended.
    pub(crate) fn writes(self) -> u32 {
        self.sends.accepted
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
            sends: self.sends.on_qp.writes + CONTROL_SENDS,
            receives: self.receives.into(),
        }
    }
}
