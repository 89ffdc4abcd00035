// SPDX-License-Identifier: GPL-2.0

//! The layout of the event ring.

use crate::{
    abstractions::{
        rv::uapi::{self, rv_event, rv_ring_header, rv_wc},
        user_buffer::UserBuffer,
    },
    rv_ring::{EventKind, RingEvent, HEAD, HEADER_SIZE, LOST, SLOT_SIZE, TAIL},
};
use core::mem::offset_of;
use kernel::prelude::*;

static_assert!(size_of::<rv_ring_header>() == HEADER_SIZE && size_of::<rv_event>() == SLOT_SIZE);
static_assert!(offset_of!(rv_ring_header, head) == HEAD);
static_assert!(offset_of!(rv_ring_header, tail) == TAIL);
static_assert!(offset_of!(rv_ring_header, overflow_cnt) == LOST);

pub(super) fn write_slot(ring: &mut UserBuffer, offset: usize, event: RingEvent) {
    let mut wc = rv_wc {
        conn_handle: event.conn_handle,
        byte_len: event.len,
        ..Default::default()
    };
    let event_type = match event.kind {
        EventKind::Sent { wr_id, status } => {
            (wc.wr_id, wc.status) = (wr_id, status.code());
            uapi::RV_WC_RDMA_WRITE as u8
        }
        EventKind::Received { immediate } => {
            wc.imm_data = immediate;
            uapi::RV_WC_RECV_RDMA_WITH_IMM as u8
        }
    };
    ring.write(offset, rv_event { event_type, wc });
}
