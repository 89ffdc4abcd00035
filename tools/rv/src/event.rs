// SPDX-License-Identifier: GPL-2.0

//! Reading events.

use crate::{ConnectionId, Endpoint, Errno, Error, Result, error::Doing, sys::*};
use nix::poll::PollFlags;
use std::{
    fmt,
    time::{Duration, Instant},
};

/// The end of a write, at the sender or at the receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// One of this endpoint's writes has ended, and its source is free again.
    Sent {
        /// The connection that it took.
        connection: ConnectionId,
        /// Its [`Write::id`](crate::Write::id).
        id: u64,
        /// Its length in bytes.
        len: u32,
        /// Whether it worked. One that failed may still have arrived.
        status: Status,
    },
    /// A peer's write has arrived in full.
    Received {
        /// The connection that it took. This endpoint need not have a handle for it.
        connection: ConnectionId,
        /// Its [`Write::tag`](crate::Write::tag).
        tag: u32,
        /// Its length in bytes.
        len: u32,
    },
}

/// How a write ended: a value of the kernel's `enum ib_wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u8);

impl Status {
    /// The peer has the data.
    pub const SUCCESS: Self = Self(0);
    /// The lane broke while the write was queued.
    pub const FLUSHED: Self = Self(5);
    /// The key was wrong, or did not cover the destination.
    pub const REMOTE_ACCESS_ERROR: Self = Self(10);
    /// The peer did not answer.
    pub const RETRIES_EXCEEDED: Self = Self(12);

    /// Whether the peer is known to have the data.
    pub fn is_success(self) -> bool {
        self == Self::SUCCESS
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::SUCCESS => f.write_str("success"),
            Self::FLUSHED => f.write_str("flushed"),
            Self::REMOTE_ACCESS_ERROR => f.write_str("remote access error"),
            Self::RETRIES_EXCEEDED => f.write_str("retries exceeded"),
            Self(other) => write!(f, "completion status {other}"),
        }
    }
}

impl Endpoint {
    /// Takes the oldest event, if there is one, without a system call.
    pub fn try_event(&self) -> Option<Event> {
        let mut in_flight = self.in_flight();
        loop {
            let rv_event { event_type, wc } = self.ring().pop()?;
            let connection = ConnectionId(wc.conn_handle);
            if u32::from(event_type) == RV_WC_RECV_RDMA_WITH_IMM {
                return Some(Event::Received {
                    connection,
                    tag: wc.imm_data & self.max_tag(),
                    len: wc.byte_len,
                });
            }
            // A write that is not in the table was posted behind our back, on the descriptor.
            if let Some(write) = in_flight.try_remove(wc.wr_id as usize) {
                // Freeing the source can run the caller's code.
                drop(in_flight);
                return Some(Event::Sent {
                    connection,
                    id: write.id,
                    len: wc.byte_len,
                    status: Status(wc.status),
                });
            }
        }
    }

    /// Sleeps until there is an event and takes it. Gives `None` if `timeout` passes first.
    ///
    /// Once the ring is empty, it fails with `EOVERFLOW` if events [were lost](Self::lost_events),
    /// and with `ENXIO` if the device has gone. With a module that lacks `RV_CAP_POLL`, it spins.
    pub fn wait_event(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        const ACTION: &str = "wait for an event";
        let start = Instant::now();
        let mut detached = false;
        loop {
            if let Some(event) = self.try_event() {
                return Ok(Some(event));
            }
            if detached {
                return Err(Error::new(ACTION, Errno::ENXIO));
            }
            if self.lost_events() != 0 {
                return Err(Error::new(ACTION, Errno::EOVERFLOW));
            }
            let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            match self.file().poll(left) {
                Err(Errno::EINTR) => continue,
                flags => detached = flags.doing(ACTION)?.contains(PollFlags::POLLHUP),
            }
            if left == Some(Duration::ZERO) && !detached {
                return Ok(self.try_event());
            }
        }
    }

    /// Whether a write with this tag has arrived, and its event is waiting to be read.
    pub fn has_unread(&self, tag: u32) -> bool {
        let _reader = self.in_flight();
        self.ring().unread().any(|event| {
            u32::from(event.event_type) == RV_WC_RECV_RDMA_WITH_IMM
                && event.wc.imm_data & self.max_tag() == tag
        })
    }

    /// How many events the module has dropped because this endpoint stopped reading them.
    pub fn lost_events(&self) -> u64 {
        self.ring().lost()
    }
}
