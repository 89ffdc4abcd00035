// SPDX-License-Identifier: GPL-2.0

//! Posting writes.

use crate::{
    Connection, Endpoint, Errno, Error, Registration, RemoteBuffer, Result, error::Doing, raw,
    registration::Owner, sys::*,
};
use std::ops::Range;

const POST: &str = "post a write";

/// One RDMA write. Writes take different lanes, so they may arrive in any order.
#[derive(Clone)]
pub struct Write<'a> {
    /// The way to the peer.
    pub connection: &'a Connection,
    /// The memory to send from.
    pub source: &'a Registration<'a>,
    /// The bytes of `source` to send.
    pub range: Range<usize>,
    /// They land at the start of this, which must be long enough.
    pub destination: RemoteBuffer,
    /// Goes to the receiver in its event. At most [`Endpoint::max_tag`].
    pub tag: u32,
    /// Comes back to the sender in its event.
    pub id: u64,
}

impl<'a> Write<'a> {
    /// A write of all of `source`, with a tag and an ID of 0.
    pub fn new(
        connection: &'a Connection,
        source: &'a Registration<'a>,
        destination: RemoteBuffer,
    ) -> Self {
        Self {
            connection,
            source,
            range: 0..source.entry.length as usize,
            destination,
            tag: 0,
            id: 0,
        }
    }

    /// The module's form of this write, without its `wr_id`, or `None` if it is invalid.
    fn encode(&self, endpoint: &Endpoint) -> Option<rv_batch_write> {
        let entry = &self.source.entry;
        let length = self.range.end.checked_sub(self.range.start)?;
        let valid = endpoint.is(&self.connection.endpoint)
            && endpoint.is(&self.source.endpoint)
            && self.range.end as u64 <= entry.length
            && length as u64 <= self.destination.len;
        if !valid {
            return None;
        }
        Some(rv_batch_write {
            handle: self.connection.handle(),
            mr_handle: entry.mr_handle,
            loc_addr: entry.addr + self.range.start as u64,
            rem_addr: self.destination.address,
            length: length.try_into().ok()?,
            rkey: self.destination.key,
            immed: raw::immediate(endpoint.index_bits(), self.destination.rank, self.tag)?,
            ..Default::default()
        })
    }

    fn in_flight(&self) -> InFlight {
        InFlight {
            id: self.id,
            _source: self.source.owner.clone(),
        }
    }
}

/// Where an accepted write went. [`Connection::has_recovered`] needs it if the write fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Posted {
    /// The lane that took it.
    pub lane: u8,
    /// How many times that lane had been connected.
    pub connection_count: u32,
}

/// The outcome of [`Endpoint::post_batch`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use = "some of the writes may have been refused"]
pub struct Batch {
    /// One for each write that was accepted. Those are always the first ones.
    pub posted: Vec<Posted>,
    /// Why the next write was refused, unless all were accepted. Those after it were not tried.
    pub refused: Option<Error>,
}

/// A write whose event has not been read. Its key in the endpoint's table is its `wr_id`.
pub(crate) struct InFlight {
    pub(crate) id: u64,
    _source: Owner,
}

impl Endpoint {
    /// Posts one write, which ends with one [`Event::Sent`](crate::Event::Sent).
    ///
    /// A refused write has no event. If the error [is retryable](Error::is_retryable), read some
    /// events and try again. `EIO` means that the connection has failed for good.
    pub fn post(&self, write: &Write<'_>) -> Result<Posted> {
        let encoded = write.encode(self).ok_or(Errno::EINVAL).doing(POST)?;
        // The entry is made first, because another thread may read the event at once.
        let key = self.in_flight().insert(write.in_flight());
        let entry = &write.source.entry;
        let result = self.file().post(rv_post_write_params_in {
            handle: encoded.handle,
            loc_addr: encoded.loc_addr,
            loc_mr_handle: entry.mr_handle,
            loc_mr_addr: entry.addr,
            loc_mr_length: entry.length,
            loc_mr_access: entry.access,
            rkey: encoded.rkey,
            rem_addr: encoded.rem_addr,
            length: encoded.length.into(),
            wr_id: key as u64,
            immed: encoded.immed,
            resv: 0,
        });
        if result.is_err() {
            self.in_flight().try_remove(key);
        }
        result.doing(POST).map(|out| Posted {
            lane: out.sconn_index,
            connection_count: out.conn_count,
        })
    }

    /// Posts writes in order until one is refused, with one system call for up to 1024 of them.
    ///
    /// With a module that lacks `RV_CAP_POST_BATCH`, it posts them one by one.
    pub fn post_batch(&self, writes: &[Write<'_>]) -> Batch {
        let mut posted = Vec::with_capacity(writes.len());
        let result = if self.supports(RV_CAP_POST_BATCH) {
            let mut chunks = writes.chunks(RV_MAX_BATCH as usize);
            chunks.try_for_each(|chunk| self.post_chunk(chunk, &mut posted).doing(POST))
        } else {
            let mut writes = writes.iter();
            writes.try_for_each(|write| self.post(write).map(|place| posted.push(place)))
        };
        Batch {
            posted,
            refused: result.err(),
        }
    }

    fn post_chunk(&self, writes: &[Write<'_>], posted: &mut Vec<Posted>) -> raw::Result<()> {
        let mut encoded = Vec::with_capacity(writes.len());
        let mut in_flight = self.in_flight();
        encoded.extend(writes.iter().map_while(|write| {
            let mut encoded = write.encode(self)?;
            encoded.wr_id = in_flight.insert(write.in_flight()) as u64;
            Some(encoded)
        }));
        drop(in_flight);

        let mut results = vec![rv_batch_result::default(); encoded.len()];
        let outcome = self.file().post_batch(&encoded, &mut results);
        let accepted = outcome.unwrap_or(0);
        posted.extend(results[..accepted].iter().map(|result| Posted {
            lane: result.sconn_index as u8,
            connection_count: result.conn_count,
        }));
        if accepted == writes.len() {
            return Ok(());
        }

        let mut in_flight = self.in_flight();
        for refused in &encoded[accepted..] {
            in_flight.try_remove(refused.wr_id as usize);
        }
        outcome?;
        // Without a result, it was `encode` that stopped at this write.
        let errno = |result: &rv_batch_result| Errno::from_raw(result.error as i32);
        Err(results.get(accepted).map_or(Errno::EINVAL, errno))
    }
}
