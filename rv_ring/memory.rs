// SPDX-License-Identifier: GPL-2.0

//! The ring as the process sees it.

use super::cursor::{Cursor, HEADER_SIZE, SLOT_SIZE};
use crate::abstractions::{
    rdma::cq::Status,
    uapi::{self, rv_event, rv_event_stats_params_out, rv_ring_header, rv_wc},
    user_buffer::UserBuffer,
};
use core::mem::offset_of;
use kernel::{
    mm::virt::VmaNew,
    prelude::*,
    sync::atomic::{Acquire, Relaxed, Release},
};

static_assert!(size_of::<rv_ring_header>() == HEADER_SIZE && size_of::<rv_event>() == SLOT_SIZE);
const HEAD: usize = offset_of!(rv_ring_header, head);
const TAIL: usize = offset_of!(rv_ring_header, tail);
const LOST: usize = offset_of!(rv_ring_header, overflow_cnt);

/// Something to tell a process.
#[derive(Clone, Copy)]
pub(crate) struct Event {
    pub(crate) kind: EventKind,
    pub(crate) conn_handle: u64,
    pub(crate) len: u32,
}

/// What an [`Event`] is about.
#[derive(Clone, Copy)]
pub(crate) enum EventKind {
    /// One of the process's writes has ended.
    Sent { wr_id: u64, status: Status },
    /// A peer's write has arrived.
    Received { immediate: u32 },
}

/// A mapped ring. Dropping may sleep.
pub(super) struct Memory {
    buffer: UserBuffer,
    cursor: Cursor,
    lost: u64,
    stats: rv_event_stats_params_out,
}

impl Memory {
    /// Makes a ring of `slots` slots, and maps it at `vma`.
    pub(super) fn map(slots: u32, vma: &VmaNew) -> Result<Self> {
        let cursor = Cursor::new(slots).ok_or(EINVAL)?;
        let buffer = UserBuffer::new(cursor.ring_size())?;
        buffer.map(vma)?;
        Ok(Self {
            buffer,
            cursor,
            lost: 0,
            stats: Default::default(),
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
    pub(super) fn store(&mut self, event: Event) {
        let stats = &mut self.stats;
        let mut wc = rv_wc {
            conn_handle: event.conn_handle,
            byte_len: event.len,
            ..Default::default()
        };
        let event_type = match event.kind {
            EventKind::Sent { wr_id, status } => {
                (wc.wr_id, wc.status) = (wr_id, status.code());
                if status == Status::SUCCESS {
                    stats.send_write_cqe += 1;
                    stats.send_write_bytes = stats.send_write_bytes.wrapping_add(event.len.into());
                } else {
                    stats.send_write_cqe_fail += 1;
                }
                uapi::RV_WC_RDMA_WRITE as u8
            }
            EventKind::Received { immediate } => {
                wc.imm_data = immediate;
                stats.recv_write_cqe += 1;
                stats.recv_write_bytes = stats.recv_write_bytes.wrapping_add(event.len.into());
                uapi::RV_WC_RECV_RDMA_WITH_IMM as u8
            }
        };
        let offset = self.cursor.advance();
        self.buffer.write(offset, rv_event { event_type, wc });
    }

    /// Shows the process what has been stored.
    #[inline]
    pub(super) fn publish(&self) {
        let tail = self.cursor.tail();
        self.buffer.u32_at::<TAIL>().store(tail, Release);
    }

    /// Tells the process that `count` more events are lost.
    pub(super) fn lose(&mut self, count: u64) {
        self.lost += count;
        self.buffer.u64_at::<LOST>().store(self.lost, Release);
    }

    /// How many events have been lost.
    pub(super) fn lost(&self) -> u64 {
        self.lost
    }

    /// Counts of the events stored.
    pub(super) fn stats(&self) -> rv_event_stats_params_out {
        self.stats
    }
}
