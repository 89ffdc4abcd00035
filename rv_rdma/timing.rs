// SPDX-License-Identifier: GPL-2.0

//! How long a lane's QP takes over a write. Reading the clock for each would slow small ones.

use crate::rv_clock::now;
use kernel::time::Delta;

/// One post in so many is timed. A prime keeps step with no pattern of messages.
const POSTS_PER_SAMPLE: u32 = 7;

/// The writes that have been timed.
#[derive(Clone, Copy, Default)]
pub(crate) struct WriteTimes {
    pub(crate) count: u64,
    pub(crate) total_nanos: u64,
    pub(crate) longest_nanos: u64,
}

/// Times one write at a time. A QP completes in order, so its place in the queue identifies it.
pub(super) struct WriteTimer {
    posts_to_skip: u32,
    /// How many writes have to end, the timed one included, or 0.
    place: u32,
    start: Delta,
}

impl WriteTimer {
    pub(super) const IDLE: Self = Self {
        posts_to_skip: 0,
        place: 0,
        start: Delta::ZERO,
    };

    /// The QP has been given writes, and now has `on_qp`.
    #[inline]
    pub(super) fn on_posted(&mut self, on_qp: u32) {
        if self.posts_to_skip != 0 {
            self.posts_to_skip -= 1;
        } else if self.place == 0 {
            *self = Self {
                posts_to_skip: POSTS_PER_SAMPLE - 1,
                place: on_qp,
                start: now(),
            };
        }
    }

    /// Its oldest write has ended.
    #[inline]
    pub(super) fn on_ended(&mut self, succeeded: bool, times: &mut WriteTimes) {
        if self.place == 1 && succeeded {
            let nanos = (now() - self.start).as_nanos() as u64;
            times.count += 1;
            times.total_nanos = times.total_nanos.wrapping_add(nanos);
            times.longest_nanos = times.longest_nanos.max(nanos);
        }
        self.place = self.place.saturating_sub(1);
    }
}
