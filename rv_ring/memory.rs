// SPDX-License-Identifier: GPL-2.0

//! The ring as the process sees it.

use super::cursor::Cursor;
use crate::abstractions::{rdma::cq::Status, user_buffer::UserBuffer};
use kernel::{
    mm::virt::VmaNew,
    prelude::*,
    sync::atomic::{Acquire, Relaxed, Release},
};

/// Where the header has the reader's slot, the writer's, and the count of lost events.
pub(crate) const HEAD: usize = 0;
pub(crate) const TAIL: usize = 4;
pub(crate) const LOST: usize = 8;

/// Lays out an event, as the ABI has it, in the slot at an offset.
pub(crate) type SlotWriter = fn(&mut UserBuffer, usize, RingEvent);

/// Something to tell a process.
#[derive(Clone, Copy)]
pub(crate) struct RingEvent {
    pub(crate) kind: EventKind,
    pub(crate) conn_handle: u64,
    pub(crate) len: u32,
}

/// What an [`RingEvent`] is about.
#[derive(Clone, Copy)]
pub(crate) enum EventKind {
    /// One of the process's writes has ended.
    Sent { wr_id: u64, status: Status },
    /// A peer's write has arrived.
    Received { immediate: u32 },
}

/// A file's events. The first five count those that have been stored.
#[derive(Clone, Copy, Default)]
pub(crate) struct EventCounters {
    pub(crate) sent: u64,
    pub(crate) bytes_sent: u64,
    pub(crate) failed: u64,
    pub(crate) received: u64,
    pub(crate) bytes_received: u64,
    pub(crate) lost: u64,
    pub(crate) held: u32,
}

/// A mapped ring.
pub(super) struct Memory {
    buffer: UserBuffer,
    cursor: Cursor,
    writer: SlotWriter,
    pub(super) counters: EventCounters,
}

impl Memory {
    /// Makes a ring of `slots` slots, and maps it at `vma`.
    pub(super) fn map(slots: u32, writer: SlotWriter, vma: &VmaNew) -> Result<Self> {
        let cursor = Cursor::new(slots).ok_or(EINVAL)?;
        let buffer = UserBuffer::new(cursor.ring_size())?;
        buffer.map(vma)?;
        Ok(Self {
            buffer,
            cursor,
            writer,
            counters: EventCounters::default(),
        })
    }

    /// How many events can be stored now.
    #[inline]
    pub(super) fn room(&self) -> u32 {
        self.cursor.room(self.buffer.u32_at::<HEAD>().load(Acquire))
    }

    /// Whether the process has events to read.
    #[inline]
    pub(super) fn has_unread(&self) -> bool {
        self.buffer.u32_at::<HEAD>().load(Relaxed) != self.cursor.tail()
    }

    /// Fills the next slot, which must be free. The process sees it after [`Self::publish`].
    #[inline]
    pub(super) fn store(&mut self, event: RingEvent) {
        let (counters, len) = (&mut self.counters, event.len.into());
        match event.kind {
            EventKind::Sent { status, .. } if status != Status::SUCCESS => counters.failed += 1,
            EventKind::Sent { .. } => {
                counters.sent += 1;
                counters.bytes_sent = counters.bytes_sent.wrapping_add(len);
            }
            EventKind::Received { .. } => {
                counters.received += 1;
                counters.bytes_received = counters.bytes_received.wrapping_add(len);
            }
        }
        (self.writer)(&mut self.buffer, self.cursor.advance(), event);
    }

    /// Shows the process what has been stored.
    #[inline]
    pub(super) fn publish(&self) {
        let tail = self.cursor.tail();
        self.buffer.u32_at::<TAIL>().store(tail, Release);
    }

    /// Tells the process that `count` more events are lost.
    pub(super) fn lose(&mut self, count: u64) {
        self.counters.lost += count;
        self.buffer
            .u64_at::<LOST>()
            .store(self.counters.lost, Release);
    }
}
