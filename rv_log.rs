// SPDX-License-Identifier: GPL-2.0

//! Log lines that a user or a peer can cause, and so must not be able to repeat at will.

use crate::rv_clock::now;
use kernel::sync::atomic::{Atomic, Relaxed};

const WINDOW_MS: i64 = 5000;
const LINES_PER_WINDOW: u64 = 10;

/// The allowance of one place in the code.
pub(crate) struct RateLimit {
    window_end: Atomic<i64>,
    lines: Atomic<u64>,
}

impl RateLimit {
    /// For [`limited`].
    pub(crate) const fn new() -> Self {
        Self {
            window_end: Atomic::new(0),
            lines: Atomic::new(0),
        }
    }

    /// Whether one more line may be logged now.
    pub(crate) fn allows(&self) -> bool {
        let (now, end) = (now().as_millis(), self.window_end.load(Relaxed));
        if now >= end
            && self
                .window_end
                .cmpxchg(end, now + WINDOW_MS, Relaxed)
                .is_ok()
        {
            self.lines.store(0, Relaxed);
        }
        self.lines.fetch_add(1, Relaxed) < LINES_PER_WINDOW
    }
}

/// Wraps a `pr_*!` call in a [`RateLimit`] of its own.
macro_rules! limited {
    ($print:expr) => {{
        static LIMIT: $crate::rv_log::RateLimit = $crate::rv_log::RateLimit::new();
        if LIMIT.allows() {
            $print;
        }
    }};
}
pub(crate) use limited;
