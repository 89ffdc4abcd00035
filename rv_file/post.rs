// SPDX-License-Identifier: GPL-2.0

//! The commands that post writes.

use super::{memory::pages, File};
use crate::{
    abstractions::{
        interval_tree::Interval,
        rdma::work_queues::{RdmaWrite, WRITE_CHAIN},
        rv::uapi::{
            self, rv_batch_result, rv_batch_write, rv_post_batch_params, rv_post_write_params_in,
            rv_post_write_params_out,
        },
    },
    rv_attachment::Attachment,
    rv_rdma::{Posted, Write, WriteContext},
};
use kernel::prelude::*;

/// As many writes as are copied from a process at once.
type Chunk<T> = [T; WRITE_CHAIN];

impl File {
    /// The owner check. As in the reference, a file in any wrong state has only unknown handles.
    #[inline]
    fn poster(&self) -> Result<&Attachment> {
        self.owned().map_err(|_| EINVAL)
    }

    #[inline]
    pub(super) fn post(&self, argument: UserPtr) -> Result {
        let input: rv_post_write_params_in = uapi::read(argument)?;
        let attachment = self.poster()?;
        let registered = pages(input.loc_mr_addr, input.loc_mr_length).ok_or(EINVAL)?;
        let write = rv_batch_write {
            mr_handle: input.loc_mr_handle,
            loc_addr: input.loc_addr,
            rem_addr: input.rem_addr,
            wr_id: input.wr_id,
            length: input.length.try_into()?,
            rkey: input.rkey,
            immed: input.immed,
            ..Default::default()
        };
        let registered = Some((registered, input.loc_mr_access));
        let writes = [write]
            .into_iter()
            .map_while(|w| prepare(attachment, &w, registered));
        let posted = post(attachment, input.handle, Some(write.length), writes)?;
        attachment.cache.count_write(write.mr_handle, write.length);
        let output = rv_post_write_params_out {
            sconn_index: posted.lane,
            resv: [0; 3],
            conn_count: posted.conn_count,
        };
        // The write is on its way, and an error would say that it is not.
        let _ = uapi::write(argument, &output);
        Ok(())
    }

    /// Returns how many writes were accepted, or the first one's error.
    #[inline(never)]
    pub(super) fn post_batch(&self, argument: UserPtr) -> Result<isize> {
        let input: rv_post_batch_params = uapi::read(argument)?;
        let attachment = self.poster()?;
        if input.flags != 0 || !(1..=uapi::RV_MAX_BATCH).contains(&input.count) {
            return Err(EINVAL);
        }
        let element = |base: u64, index: usize, size: usize| {
            UserPtr::from_addr((base as usize).saturating_add(index * size))
        };
        let (count, mut accepted) = (input.count as usize, 0);
        while accepted < count {
            let len = (count - accepted).min(WRITE_CHAIN);
            let from = element(input.writes, accepted, size_of::<rv_batch_write>());
            let to = element(input.results, accepted, size_of::<rv_batch_result>());
            let (posted, result) = post_chunk(attachment, from, to, len);
            accepted += posted;
            if let Err(error) = result {
                return (accepted != 0).then_some(accepted as isize).ok_or(error);
            }
        }
        Ok(accepted as isize)
    }
}

/// Takes a reference on the source of `write`, unless that is invalid.
#[inline]
fn prepare(
    file: &Attachment,
    write: &rv_batch_write,
    registered: Option<(Interval, u32)>,
) -> Option<Write> {
    let source = file
        .cache
        .source(write.mr_handle, write.loc_addr, write.length, registered)?;
    Some(RdmaWrite {
        source: WriteContext {
            source,
            ring: file.ring.clone(),
            wr_id: write.wr_id,
            sender: file.rank?.index,
            immediate: write.immed,
        },
        local_address: write.loc_addr,
        len: write.length,
        remote_address: write.rem_addr,
        remote_key: write.rkey,
        immediate: write.immed,
    })
}

/// `lone_len` is the length of a write that is not part of a batch.
#[inline]
fn post(
    attachment: &Attachment,
    handle: u64,
    lone_len: Option<u32>,
    writes: impl Iterator<Item = Write>,
) -> Result<Posted> {
    let connection = attachment.handles.get(handle)?;
    if attachment.ring.is_backed_up() {
        return Err(EAGAIN);
    }
    let (channels, sender) = (&connection.channels, attachment.rank.ok_or(EINVAL)?.index);
    let own_lane = lone_len.and_then(|len| channels.own_lane(sender, len));
    channels.post(sender, own_lane, writes)
}

/// Posts `len` writes of a batch, as far as they are accepted, and stores their results.
///
/// Returns how many were, and why the batch ends here if it does.
fn post_chunk(attachment: &Attachment, from: UserPtr, to: UserPtr, len: usize) -> (usize, Result) {
    let mut results = Chunk::<rv_batch_result>::default();
    let mut accepted = 0;
    let mut post_all = || {
        let writes: Chunk<rv_batch_write> =
            uapi::read_prefix(from, len * size_of::<rv_batch_write>())?;
        while let Some(rest @ [_, ..]) = writes.get(accepted..len) {
            let posted = post_chain(attachment, rest)?;
            for result in results.iter_mut().skip(accepted).take(posted.writes) {
                (result.sconn_index, result.conn_count) = (posted.lane.into(), posted.conn_count);
            }
            for write in rest.iter().take(posted.writes) {
                attachment.cache.count_write(write.mr_handle, write.length);
            }
            accepted += posted.writes;
        }
        Ok(())
    };
    let outcome: Result = post_all();
    if let (Err(error), Some(refused)) = (outcome, results.get_mut(accepted)) {
        refused.error = error.to_errno().unsigned_abs();
    }
    let known = accepted + usize::from(outcome.is_err());
    let stored = uapi::write_prefix(to, &results, known * size_of::<rv_batch_result>());
    (accepted, outcome.and(stored))
}

/// Posts the first of `writes`, and as many of those behind it as can go in the same chain.
fn post_chain(attachment: &Attachment, writes: &[rv_batch_write]) -> Result<Posted> {
    let handle = writes
        .first()
        .filter(|w| w.flags == 0)
        .ok_or(EINVAL)?
        .handle;
    let alike = writes
        .iter()
        .take_while(|w| (w.handle, w.flags) == (handle, 0));
    post(
        attachment,
        handle,
        None,
        alike.map_while(|w| prepare(attachment, w, None)),
    )
}
