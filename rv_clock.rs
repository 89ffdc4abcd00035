// SPDX-License-Identifier: GPL-2.0

//! Points in time, as the time since boot. Unlike an `Instant`, that can be ordered.

use kernel::time::{ClockSource, Delta, Monotonic};

/// The time since boot.
pub(crate) fn now() -> Delta {
    Delta::from_nanos(Monotonic::ktime_get())
}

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
        now >= self.deadline()
    }

    /// When it ends, unless there is progress first.
    pub(crate) fn deadline(&self) -> Delta {
        self.progress_due.min(self.end)
    }
}
