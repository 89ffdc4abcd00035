// SPDX-License-Identifier: GPL-2.0

//! When to give up on writes in flight.

use crate::rv_clock::now;
use kernel::time::Delta;

/// How long to wait for writes whose owner has gone. They cannot be cancelled one by one, and
/// failing their lane disturbs other ranks, so they get time for as long as they make progress.
pub(crate) struct Grace {
    left: u32,
    progress_due: Delta,
    end: Delta,
}

impl Grace {
    const WITHOUT_PROGRESS: Delta = Delta::from_secs(1);
    const IN_ALL: Delta = Delta::from_secs(5);

    /// Starts waiting.
    pub(crate) fn start() -> Self {
        let now = now();
        Self {
            left: u32::MAX,
            progress_due: now + Self::WITHOUT_PROGRESS,
            end: now + Self::IN_ALL,
        }
    }

    /// Notes that `left` writes are still in flight, and tells whether to give up on them.
    pub(crate) fn is_over(&mut self, left: u32) -> bool {
        let now = now();
        if core::mem::replace(&mut self.left, left) != left {
            self.progress_due = now + Self::WITHOUT_PROGRESS;
        }
        now >= self.progress_due.min(self.end)
    }
}
