// SPDX-License-Identifier: GPL-2.0

//! Giving a channel writes, and taking them back.

use super::{phase::Phase, Channel, ChannelState, Fault};
use crate::{
    abstractions::{actor::Actor, rdma::cq::Status},
    rv_rdma::{
        dispatch,
        fair_queue::Search,
        send_queue::{Admission, WaitingSlot},
        Posted, Write, WriteContext,
    },
    rv_ring::Ring,
};
use core::iter::from_fn;
use kernel::prelude::*;

/// Why a lane takes no write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::rv_rdma) enum Refusal {
    NeverConnected,
    /// With a [`WaitingSlot`] it would, behind so many bytes of the same sender.
    Busy(u64),
    Full,
    NotNow,
    Failed,
    /// No other lane would take it either.
    BadWrite(Error),
}

impl Channel {
    /// Posts some of `writes`, from the first on. If the QP has no room, the first waits in `slot`.
    #[inline]
    pub(in crate::rv_rdma) fn post(
        &self,
        sender: u32,
        mut writes: impl Iterator<Item = Write>,
        slot: &mut Option<WaitingSlot<Write>>,
    ) -> Result<Posted, Refusal> {
        let state = &mut *self.state.lock();
        let Phase::Open(queues, flow) = &mut state.phase else {
            return Err(state.refusal);
        };
        if state.barrier.count_for(sender).is_some() {
            return Err(Refusal::NotNow);
        }
        let (sends, counters) = (&mut state.sends, &mut state.counters);
        let mut count_accepted = |write: &WriteContext| {
            let len = write.source.len();
            self.id.trace_post(write.wr_id, len, write.immediate);
            counters.writes.posted += 1;
            counters.bytes_posted = counters.bytes_posted.wrapping_add(len.into());
        };
        let accepted = match sends.admit(sender, &flow.credits) {
            Admission::Post(mut room) => {
                let mut taken = 0;
                let fitting = from_fn(|| {
                    let write = room.is_left().then(|| writes.next())??;
                    room.take(write.len);
                    taken += 1;
                    Some(write)
                });
                let posted = queues.post_writes(fitting, |write| {
                    sends.on_posted(write.source.len(), &mut flow.credits);
                    count_accepted(write);
                });
                if posted.unwrap_or(0) != taken {
                    queues.drop_refused();
                    counters.writes.refused += u64::from(posted.is_err());
                }
                let posted = posted.map_err(Refusal::BadWrite)?;
                state.timer.on_posted(sends.on_qp());
                posted
            }
            Admission::Wait(bytes) => {
                let slot = slot.take().ok_or(Refusal::Busy(bytes))?;
                let write = writes.next().ok_or(Refusal::BadWrite(EINVAL))?;
                count_accepted(&write.source);
                sends.push(sender, write.len, write, slot);
                self.report_wait_for_grant(state);
                1
            }
            Admission::Full => return Err(Refusal::Full),
        };
        state.last_sender = sender;
        Ok(Posted {
            writes: accepted,
            lane: self.id.index,
            conn_count: state.conn_count,
        })
    }

    /// Gives the QP as many waiting writes as it has room for.
    #[inline(never)]
    pub(super) fn post_waiting(&self, state: &mut ChannelState) {
        let (Phase::Open(queues, flow) | Phase::Finishing(queues, flow)) = &mut state.phase else {
            return;
        };
        while state.sends.has_next(&flow.credits) {
            let mut taken = 0;
            let writes = from_fn(|| state.sends.next(&mut flow.credits)).inspect(|_| taken += 1);
            let posted = queues.post_writes(writes, |_| {});
            if posted != Ok(taken) {
                // They have been accepted, so they end with their QP, and the count rises.
                return self.stop_for(state, Fault::Refused(posted.err().unwrap_or(EINVAL)));
            }
            state.timer.on_posted(state.sends.on_qp());
        }
    }

    /// Ends as flushed the waiting writes that are `wanted`, and says if there were any. Sleeps.
    pub(super) fn take_back(&self, wanted: impl Fn(&WriteContext) -> bool) -> bool {
        let mut search = Search::default();
        let next = || {
            let state = &mut *self.state.lock();
            let write = state.sends.take_back(&mut search, |w| wanted(&w.source))?;
            self.count_end(state, &write.source, Status::FLUSHED);
            Some(write.source)
        };
        let end = |write| dispatch::deliver_flushed(write, self.id.conn_handle);
        from_fn(next).map(end).count() != 0
    }

    /// Ends the waiting writes of the closing file with `ring`, which disturbs nobody else. Sleeps.
    pub(crate) fn take_back_writes_of(&self, ring: &Actor<Ring>) {
        if self.take_back(|write| Actor::ptr_eq(&write.ring, ring)) {
            // It may be waiting for its last write.
            self.lane.wake();
        }
    }

    /// Fails the QP if it has writes of the file with `ring`: the only way to get them back.
    pub(crate) fn abandon_writes_of(&self, ring: &Actor<Ring>) {
        let state = &mut *self.state.lock();
        let is_theirs = |write: &WriteContext| Actor::ptr_eq(&write.ring, ring);
        let queues = state.phase.queues();
        if queues.is_some_and(|queues| queues.sources().any(is_theirs)) {
            self.stop_for(state, Fault::Abandoned);
        }
    }
}
