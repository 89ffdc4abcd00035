// SPDX-License-Identifier: GPL-2.0

//! Points in time, as the time since boot. Unlike an `Instant`, that can be ordered.

use kernel::time::*;

/// The time since boot.
pub(crate) fn now() -> Delta {
    Delta::from_nanos(Monotonic::ktime_get())
}
