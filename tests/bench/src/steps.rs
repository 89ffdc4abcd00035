// SPDX-License-Identifier: GPL-2.0

//! The steps of a rank that rows measure, with waits that cost the same however long they last.

use crate::{Result, machine::sleep_until};
use rv::{Buffer, Config, Peer, Port, RemoteBuffer, raw, sys::rv_post_write_params_in};
use rv_fixture::{Conn, Mr, PAGE, Rank, WRITABLE, address, pages};

/// Pages that have been touched, so that registering them takes no fault.
pub fn resident_pages(count: usize) -> Buffer {
    let buffer = pages(count as u64);
    (0..count).for_each(|page| buffer.write_at(page * PAGE as usize, &[1]));
    buffer
}

/// Part of a [`Buffer`].
#[derive(Clone, Copy)]
pub struct Span {
    pub addr: u64,
    pub length: u64,
}

impl Span {
    pub fn whole(buffer: &Buffer) -> Self {
        Self {
            addr: address(buffer),
            length: buffer.len() as u64,
        }
    }

    #[inline]
    pub fn page(self, index: usize) -> Self {
        Self {
            addr: self.addr + index as u64 * PAGE,
            length: PAGE,
        }
    }
}

/// A rank on each of `ports`.
pub fn attach_each(ports: &[Port], job: &Config) -> Vec<Rank> {
    ports.iter().map(|port| Rank::attach(port, job)).collect()
}

#[inline]
fn register(rank: &Rank, span: Span) -> raw::Result<Mr> {
    rv_fixture::register(&rank.file, span.addr, span.length, WRITABLE)
}

/// REG_MEM and DEREG_MEM, which leave an idle entry in the cache.
#[inline]
pub fn cache(rank: &Rank, span: Span) -> Result<()> {
    Ok(rank.file.dereg_mem(register(rank, span)?.dereg_params())?)
}

pub fn await_connected(rank: &Rank, conn: Conn) -> Result<()> {
    sleep_until("a connection", || {
        Ok(rank.file.conn_connected(conn.handle)?)
    })
}

/// Connects two ranks on different nodes, in PSM3's order. Gives the first one's handle.
pub fn connect(one: &Rank, other: &Rank) -> Result<Conn> {
    let (here, there) = (one.port.as_peer(), other.port.as_peer());
    let (ours, theirs) = (one.create(&there), other.create(&here));
    one.connect(ours, &there);
    other.connect(theirs, &here);
    await_connected(one, ours)?;
    await_connected(other, theirs)?;
    Ok(ours)
}

/// Takes a handle on a connection whose other end exists already.
pub fn share_connection(rank: &Rank, peer: &Peer) -> Result<Conn> {
    let conn = rank.create(peer);
    rank.connect(conn, peer);
    await_connected(rank, conn).map(|()| conn)
}

/// Connects two ranks, and prepares a write from `source` that fills `target`.
pub fn prepare_write(
    sender: &Rank,
    receiver: &Rank,
    source: Span,
    target: Span,
) -> Result<rv_post_write_params_in> {
    let target = receiver.target(&register(receiver, target)?);
    let conn = connect(sender, receiver)?;
    Ok(sender.write_params(conn, &register(sender, source)?, target, 1))
}

/// Sends a write of no bytes on each of the default four lanes, to a rank that does not exist.
pub fn write_on_each_lane(rank: &Rank, conn: Conn, source: &Mr) {
    let nobody = RemoteBuffer {
        address: 0,
        len: 0,
        key: 0,
        rank: 511,
    };
    for lane in 0..4 {
        rank.post(rank.write_params(conn, source, nobody, lane));
        rank.expect_sent();
    }
}

/// Reads an event, which must be a good one, and gives its `wr_id`.
#[inline]
pub fn good_event(rank: &Rank) -> Result<Option<u64>> {
    match rank.try_event() {
        None => Ok(None),
        Some(event) if event.status == 0 => Ok(Some(event.wr_id)),
        Some(event) => Err(format!("an event has status {}", event.status).into()),
    }
}
