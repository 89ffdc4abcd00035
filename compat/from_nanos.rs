// SPDX-License-Identifier: GPL-2.0

//! `Delta::from_nanos`.

use kernel::time::Delta;

pub trait FromNanos {
    fn from_nanos(nanos: i64) -> Self;
}

impl FromNanos for Delta {
    #[inline]
    fn from_nanos(nanos: i64) -> Self {
        // SAFETY: A `Delta` is any count of nanoseconds and nothing else, and `transmute` checks
        // its size.
        unsafe { core::mem::transmute(nanos) }
    }
}
