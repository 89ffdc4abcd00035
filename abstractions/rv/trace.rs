// SPDX-License-Identifier: GPL-2.0

//! The tracepoints of `trace.h`. Any may be called in any context.
//!
//! While one is off it costs one load and one branch, and its arguments are not formatted.

#![cfg_attr(not(CONFIG_TRACEPOINTS), allow(unused_unsafe))]

use crate::abstractions::{interval_tree::Interval, rdma::cq::Status};
use kernel::{
    fmt::{self, Write},
    prelude::*,
    str::Formatter,
};

/// Calls a tracepoint if it is on, and only then evaluates the arguments. Needs an `unsafe` block.
///
/// `declare_trace!` looks for its symbols in the kernel's own bindings, which lack a module's, and
/// its patched branch needs an assembly template that Debian's headers leave out. So this reads the
/// count behind the static key, as `READ_ONCE` would: `Atomic::load` is a call to a C helper.
#[cfg(CONFIG_TRACEPOINTS)]
macro_rules! trace {
    ($name:ident($($argument:expr),*)) => {
        kernel::macros::paste! {{
            extern "C" {
                #[allow(improper_ctypes)]
                static mut [<__tracepoint_ $name>]: kernel::bindings::tracepoint;
            }
            let count = &raw const [<__tracepoint_ $name>].key.key.enabled.counter;
            if count.read_volatile() != 0 {
                cold();
                crate::abstractions::bindings::[<rust_do_trace_ $name>]($($argument),*);
            }
        }}
    };
}

#[cfg(not(CONFIG_TRACEPOINTS))]
macro_rules! trace {
    ($name:ident($($argument:expr),*)) => {
        if false {
            let _ = ($($argument),*);
        }
    };
}

/// Moves the code that follows it out of the hot path.
#[cfg(CONFIG_TRACEPOINTS)]
#[cold]
fn cold() {}

/// Formats into an array. What does not fit is cut off, and the last byte is always NUL.
pub(crate) fn c_text<const N: usize>(text: fmt::Arguments<'_>) -> [u8; N] {
    let mut bytes = [0; N];
    if let Some((_nul, room)) = bytes.split_last_mut() {
        let _ = Formatter::new(room).write_fmt(text);
    }
    bytes
}

/// Room for an address or the cause of a fault.
const TEXT_SIZE: usize = 96;

/// Names a lane with the numbers that STATUS shows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LaneId {
    pub(crate) job: u64,
    pub(crate) conn_handle: u64,
    pub(crate) index: u8,
}

impl LaneId {
    /// The lane has gone from one state to another.
    pub(crate) fn trace_state(
        &self,
        peer: fmt::Arguments<'_>,
        [from, to]: [&CStr; 2],
        cause: fmt::Arguments<'_>,
    ) {
        // SAFETY: The strings end in NUL, and the temporaries outlive the call.
        unsafe {
            trace!(rv_lane_state(
                self.job,
                self.conn_handle,
                self.index,
                c_text::<TEXT_SIZE>(peer).as_ptr(),
                from.as_char_ptr(),
                to.as_char_ptr(),
                c_text::<TEXT_SIZE>(cause).as_ptr()
            ));
        }
    }

    /// The CM has taken a message from the lane.
    pub(crate) fn trace_cm_send(&self, message: &CStr) {
        let (job, conn, lane) = (self.job, self.conn_handle, self.index);
        // SAFETY: The string ends in NUL.
        unsafe { trace!(rv_cm_send(job, conn, lane, message.as_char_ptr())) };
    }

    /// The CM has reported a message, or the lack of one, to the lane.
    pub(crate) fn trace_cm_receive(&self, message: &CStr) {
        let (job, conn, lane) = (self.job, self.conn_handle, self.index);
        // SAFETY: The string ends in NUL.
        unsafe { trace!(rv_cm_receive(job, conn, lane, message.as_char_ptr())) };
    }

    /// A write has been posted.
    #[inline(always)]
    pub(crate) fn trace_post(&self, wr_id: u64, len: u32, imm: u32) {
        // SAFETY: The arguments are only numbers.
        unsafe {
            trace!(rv_post(
                self.job,
                self.conn_handle,
                self.index,
                wr_id,
                len,
                imm
            ))
        };
    }

    /// A posted write has ended.
    #[inline(always)]
    pub(crate) fn trace_send_done(&self, wr_id: u64, len: u32, status: Status) {
        let code = status.code();
        // SAFETY: The arguments are only numbers.
        unsafe {
            trace!(rv_send_done(
                self.job,
                self.conn_handle,
                self.index,
                wr_id,
                len,
                code
            ))
        };
    }

    /// The peer's write has arrived.
    #[inline(always)]
    pub(crate) fn trace_receive(&self, len: u32, imm: u32) {
        // SAFETY: The arguments are only numbers.
        unsafe { trace!(rv_receive(self.job, self.conn_handle, self.index, len, imm)) };
    }
}

/// A REQ has been rejected before it reached a lane.
pub(crate) fn cm_refuse(peer: fmt::Arguments<'_>, reason: fmt::Arguments<'_>) {
    // SAFETY: The strings end in NUL, and the temporaries outlive the call.
    unsafe {
        trace!(rv_cm_refuse(
            c_text::<TEXT_SIZE>(peer).as_ptr(),
            c_text::<TEXT_SIZE>(reason).as_ptr()
        ));
    }
}

macro_rules! cache_events {
    ($($(#[$doc:meta])* $function:ident = $name:ident;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $function(rank: u64, range: Interval) {
            // SAFETY: The arguments are only numbers.
            unsafe { trace!($name(rank, range.start as u64, range.len() as u64)) };
        }
    )*};
}
cache_events! {
    /// A registration was found in the cache of this file.
    cache_hit = rv_cache_hit;
    /// A registration was added to it.
    cache_miss = rv_cache_miss;
    /// An idle entry was removed from it.
    cache_evict = rv_cache_evict;
    /// Pages of an entry were unmapped or replaced.
    cache_invalidate = rv_cache_invalidate;
}
