// SPDX-License-Identifier: GPL-2.0

//! The part of a lane that posts and completions share: its queues, credits and counters.

mod control;
mod phase;
mod writes;

pub(crate) use phase::Fault;
pub(super) use writes::Refusal;

use super::{
    barrier::Barrier, dispatch::EventBatch, router::index_of, send_queue::SendQueue,
    timing::WriteTimer, LaneSize, TrafficCounters, Write, WriteContext, SHORT_WRITE,
};
use crate::{
    abstractions::{
        actor::Waker,
        lock::{new_spinlock_bh, SpinLockBh},
        rdma::{
            cq::{Status, WorkCompletion},
            work_queues::Completed,
        },
        rv::trace::LaneId,
        shared::Shared,
    },
    rv_ring::Backlog,
};
use kernel::{prelude::*, sync::Arc};
use phase::{Flow, Phase};

struct ChannelState {
    phase: Phase,
    /// The answer to a post while the phase is not [`Phase::Open`].
    refusal: Refusal,
    sends: SendQueue<Write>,
    timer: WriteTimer,
    /// The `rv_index` of the latest post.
    last_sender: u32,
    conn_count: u32,
    barrier: Barrier,
    /// The peer has sent something in [`Phase::Receiving`].
    early_data: bool,
    /// Writes sent and received by the time of the last heartbeat tick.
    traffic_seen: u64,
    counters: TrafficCounters,
}

/// One lane's way for data. It outlives each of the lane's QPs.
#[pin_data]
pub(crate) struct Channel {
    #[pin]
    state: SpinLockBh<ChannelState>,
    size: LaneSize,
    index_bits: u8,
    has_heartbeats: bool,
    pub(super) id: LaneId,
    backlog: Arc<Backlog>,
    pub(super) lane: Waker,
}

impl Channel {
    /// A channel without a QP, whose events carry the `conn_handle` in `id`.
    ///
    /// `lane` is woken for a change of the backlog, for completions while it is not open, and,
    /// unless it `has_heartbeats`, when it comes to [wait for a grant](Self::waits_for_grant).
    pub(crate) fn new(
        size: LaneSize,
        index_bits: u8,
        has_heartbeats: bool,
        id: LaneId,
        lane: Waker,
    ) -> Result<Shared<Self>> {
        let backlog = Backlog::new(lane.clone())?;
        Shared::pin_init(pin_init!(Self {
            state <- new_spinlock_bh!(ChannelState {
                phase: Phase::NoQp,
                refusal: Refusal::NeverConnected,
                sends: SendQueue::new(size.sends),
                timer: WriteTimer::IDLE,
                last_sender: 0,
                conn_count: 0,
                barrier: Barrier::EMPTY,
                early_data: false,
                traffic_seen: 0,
                counters: TrafficCounters::default(),
            }),
            size,
            index_bits,
            has_heartbeats,
            id,
            backlog,
            lane,
        }))
    }

    /// The lane's receive events that are not in their rings yet.
    #[inline]
    pub(crate) fn backlog(&self) -> &Arc<Backlog> {
        &self.backlog
    }

    /// Retires `completions`, adds their events to `events`, and refills both queues.
    #[inline]
    pub(super) fn complete(&self, completions: &mut [WorkCompletion], events: &mut EventBatch) {
        let state = &mut *self.state.lock();
        for completion in completions {
            let (tag, status) = (completion.tag(), completion.status());
            match state
                .phase
                .queues()
                .and_then(|queues| queues.retire(completion))
            {
                None => continue,
                Some(Completed::Receive) => self.received(state, completion, tag, events),
                Some(send) => {
                    if let Some(write) = self.sent(state, send, status) {
                        events.push_sent(write, self.id.conn_handle, status);
                    }
                }
            }
            if status != Status::SUCCESS {
                state.phase.stop(Some(Fault::Completion(status)));
            }
        }
        self.replenish(state);
        if state.sends.waiting() != 0 {
            self.post_waiting(state);
            self.report_wait_for_grant(state);
        }
        if !matches!(state.phase, Phase::Open(..)) {
            state.early_data = matches!(state.phase, Phase::Receiving(..));
            self.lane.wake();
        }
    }

    /// Counts the end of a send, and returns it if it was a write.
    #[inline]
    fn sent(
        &self,
        state: &mut ChannelState,
        send: Completed<WriteContext>,
        status: Status,
    ) -> Option<WriteContext> {
        match send {
            Completed::Write(write) => {
                state.sends.on_ended(write.source.len());
                let times = &mut state.counters.write_times;
                state.timer.on_ended(status == Status::SUCCESS, times);
                self.count_end(state, &write, status);
                let receiver = index_of(write.immediate, self.index_bits);
                state.barrier.add(write.sender, receiver);
                return Some(write);
            }
            Completed::EmptySend => state.counters.heartbeats.count_end(status),
            _ => state.phase.flow()?.receives.on_grant_sent(),
        }
        None
    }

    #[inline]
    fn count_end(&self, state: &mut ChannelState, write: &WriteContext, status: Status) {
        state.counters.writes.count_end(status);
        self.id
            .trace_send_done(write.wr_id, write.source.len(), status);
    }

    #[inline]
    fn received(
        &self,
        state: &mut ChannelState,
        wc: &WorkCompletion,
        tag: u8,
        events: &mut EventBatch,
    ) {
        let (counters, flow) = (&mut state.counters, state.phase.flow());
        match wc.immediate() {
            _ if wc.status() != Status::SUCCESS => {
                counters.receives_failed += u64::from(wc.status() != Status::FLUSHED);
            }
            Some(immediate) if wc.is_write() => {
                counters.writes_received += 1;
                counters.bytes_received = counters.bytes_received.wrapping_add(wc.len().into());
                self.id.trace_receive(wc.len(), immediate);
                events.push_received(tag, immediate, wc.len());
                let Some(Flow { receives, .. }) = flow else {
                    return;
                };
                if wc.len() > SHORT_WRITE {
                    receives.note_long_write();
                }
                match self.backlog.is_backed_up() {
                    true => receives.on_write_withheld(),
                    false => receives.on_write(),
                }
            }
            grant => {
                counters.heartbeats_received += u64::from(grant.is_none());
                if let Some(flow) = flow {
                    match grant {
                        Some(value) if flow.has_notices && flow.credits.is_notice(value) => {
                            state.barrier.release();
                        }
                        Some(limit) => flow.credits.on_grant(limit),
                        None => {}
                    }
                    flow.receives.on_control();
                }
            }
        }
    }

    /// Posts the receives that are due and, if the QP can send, the grant that they earn.
    #[inline]
    fn replenish(&self, state: &mut ChannelState) {
        let (queues, flow, can_send) = match &mut state.phase {
            Phase::Receiving(queues, flow) => (queues, flow, false),
            Phase::Open(queues, flow) | Phase::Finishing(queues, flow) => (queues, flow, true),
            _ => return,
        };
        let mut result = match flow.receives.take_repost() {
            0 => Ok(()),
            count => queues.post_receives(count),
        };
        if result.is_ok() && can_send {
            if let Some(limit) = flow.receives.take_grant() {
                result = queues.post_empty_send(Some(limit));
            }
        }
        if let Err(error) = result {
            self.stop_for(state, Fault::Refused(error));
        }
    }

    #[cold]
    fn stop_for(&self, state: &mut ChannelState, fault: Fault) {
        state.phase.stop(Some(fault));
        self.lane.wake();
    }

    /// How often the lane has become connected, as far as the rank `asker` may know. `EIO` once it
    /// has failed for good.
    pub(crate) fn conn_count(&self, asker: Option<u32>) -> Result<u32> {
        let state = self.state.lock();
        match state.refusal {
            Refusal::Failed => Err(EIO),
            _ => Ok(asker
                .and_then(|rank| state.barrier.count_for(rank))
                .unwrap_or(state.conn_count)),
        }
    }

    /// Whether a write that it has accepted has yet to end.
    pub(crate) fn has_writes(&self) -> bool {
        self.state.lock().counters.writes.in_flight() != 0
    }

    /// Whether it has such writes, and the latest is not from `sender`.
    #[inline]
    pub(super) fn is_used_by_another(&self, sender: u32) -> bool {
        let state = self.state.lock();
        state.last_sender != sender && state.counters.writes.in_flight() != 0
    }

    /// Whether writes wait while the QP has none, which could fail and show that the peer has gone.
    pub(crate) fn waits_for_grant(&self) -> bool {
        self.state.lock().sends.waits_for_grant()
    }

    fn report_wait_for_grant(&self, state: &ChannelState) {
        if !self.has_heartbeats && state.sends.waits_for_grant() {
            self.lane.wake();
        }
    }

    /// A copy of the counters.
    pub(crate) fn counters(&self) -> TrafficCounters {
        self.state.lock().counters
    }
}
