// SPDX-License-Identifier: GPL-2.0

//! The part of a lane that posts and completions share: its queues, credits and counters.

use super::{
    barrier::Barrier,
    credits::{Receives, SendCredits},
    dispatch::{self, EventBatch},
    router::index_of,
    LaneSize, Posted, RankSet, TrafficCounters, Write, WriteContext,
};
use crate::{
    abstractions::{
        actor::{Actor, Waker},
        lock::{new_spinlock_bh, SpinLockBh},
        rdma::{
            cq::{Status, WorkCompletion},
            qp::QueuePair,
            work_queues::{Completed, WorkQueues},
        },
        rv::trace::LaneId,
        shared::Shared,
    },
    rv_ring::{Backlog, Ring},
};
use core::mem::{replace, take};
use kernel::{prelude::*, sync::Arc};

/// Why a lane's QP is of no more use.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    /// A request ended in error.
    Completion(Status),
    /// The driver refused a request of rv's own.
    Refused(Error),
    /// A file has closed, and its writes do not complete.
    Abandoned,
}

/// Why a lane takes no write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Refusal {
    NeverConnected,
    Full,
    NotNow,
    Failed,
    /// No other lane would take it either.
    BadWrite(Error),
}

type Queues = WorkQueues<WriteContext>;

/// The flow control of a connected QP.
struct Flow {
    credits: SendCredits,
    receives: Receives,
    /// Whether both ends send barrier notices.
    has_notices: bool,
}

/// Where a channel's QP stands, with what exists then.
#[derive(Default)]
enum Phase {
    #[default]
    NoQp,
    Reset(Queues),
    /// It replaces used receives, but takes no posts: ahead of the RTU, and while the lane closes.
    Receiving(Queues, Flow),
    Open(Queues, Flow),
    /// It posts nothing more. The fault is the first, from which any others follow.
    Stopped(Queues, Option<Fault>),
}

impl Phase {
    #[inline]
    fn queues(&mut self) -> Option<&mut Queues> {
        match self {
            Self::NoQp => None,
            Self::Reset(queues) | Self::Stopped(queues, _) => Some(queues),
            Self::Receiving(queues, _) | Self::Open(queues, _) => Some(queues),
        }
    }

    #[inline]
    fn flow(&mut self) -> Option<&mut Flow> {
        match self {
            Self::Receiving(_, flow) | Self::Open(_, flow) => Some(flow),
            _ => None,
        }
    }

    fn stop(&mut self, fault: Option<Fault>) {
        *self = match take(self) {
            Self::Reset(queues) | Self::Receiving(queues, _) | Self::Open(queues, _) => {
                Self::Stopped(queues, fault)
            }
            other => other,
        };
    }
}

struct ChannelState {
    phase: Phase,
    /// The answer to a post while the phase is not [`Phase::Open`].
    refusal: Refusal,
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
    pub(super) id: LaneId,
    backlog: Arc<Backlog>,
    pub(super) lane: Waker,
}

impl Channel {
    /// A channel without a QP, whose events carry the `conn_handle` in `id`.
    ///
    /// `lane` is woken for a change of the backlog, and for completions while it is not open.
    pub(crate) fn new(
        size: LaneSize,
        index_bits: u8,
        id: LaneId,
        lane: Waker,
    ) -> Result<Shared<Self>> {
        let backlog = Backlog::new(lane.clone())?;
        Shared::pin_init(pin_init!(Self {
            state <- new_spinlock_bh!(ChannelState {
                phase: Phase::NoQp,
                refusal: Refusal::NeverConnected,
                conn_count: 0,
                barrier: Barrier::EMPTY,
                early_data: false,
                traffic_seen: 0,
                counters: TrafficCounters::default(),
            }),
            size,
            index_bits,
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

    /// Posts some of `writes`, from the first on.
    #[inline]
    pub(super) fn post(
        &self,
        sender: u32,
        writes: impl Iterator<Item = Write>,
    ) -> Result<Posted, Refusal> {
        let state = &mut *self.state.lock();
        let Phase::Open(queues, flow) = &mut state.phase else {
            return Err(state.refusal);
        };
        if state.barrier.count_for(sender).is_some() {
            return Err(Refusal::NotNow);
        }
        let counters = &mut state.counters;
        let room = self.size.writes - counters.writes.in_flight() as u32;
        let allowed = match (room, flow.credits.available()) {
            (0, _) => return Err(Refusal::Full),
            (_, 0) => return Err(Refusal::NotNow),
            (room, credits) => room.min(credits),
        };
        let mut taken = false;
        let writes = writes.take(allowed as usize).inspect(|_| taken = true);
        let posted = queues.post_writes(writes, |write| {
            let len = write.source.len();
            self.id.trace_post(write.wr_id, len, write.immediate);
            counters.bytes_posted = counters.bytes_posted.wrapping_add(len.into());
        });
        counters.writes.refused += u64::from(taken && posted.is_err());
        let posted = posted.map_err(Refusal::BadWrite)?;
        counters.writes.posted += posted as u64;
        flow.credits.spend(posted as u32);
        Ok(Posted {
            writes: posted,
            lane: self.id.index,
            conn_count: state.conn_count,
        })
    }

    /// Retires `completions`, adds their events to `events`, and replaces the used receives.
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
                state.counters.writes.count_end(status);
                self.id
                    .trace_send_done(write.wr_id, write.source.len(), status);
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
    fn received(
        &self,
        state: &mut ChannelState,
        wc: &WorkCompletion,
        tag: u16,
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
                match flow {
                    Some(flow) if self.backlog.is_backed_up() => flow.receives.on_write_withheld(),
                    Some(flow) => flow.receives.on_write(),
                    None => {}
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

    /// Posts the receives that are due and, if the lane is open, the grant that they earn.
    #[inline]
    fn replenish(&self, state: &mut ChannelState) {
        let (queues, flow, is_open) = match &mut state.phase {
            Phase::Receiving(queues, flow) => (queues, flow, false),
            Phase::Open(queues, flow) => (queues, flow, true),
            _ => return,
        };
        let mut result = match flow.receives.take_repost() {
            0 => Ok(()),
            count => queues.post_receives(count),
        };
        if result.is_ok() && is_open {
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

    /// Fails the QP if it has writes of the file with `ring`: the only way to get them back.
    pub(crate) fn abandon_writes_of(&self, ring: &Actor<Ring>) {
        let state = &mut *self.state.lock();
        let is_theirs = |write: &WriteContext| Actor::ptr_eq(&write.ring, ring);
        if state
            .phase
            .queues()
            .is_some_and(|q| q.sources().any(is_theirs))
        {
            self.stop_for(state, Fault::Abandoned);
        }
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

    /// A copy of the counters.
    pub(crate) fn counters(&self) -> TrafficCounters {
        self.state.lock().counters
    }
}

/// What the lane's work item does to its channel, in the order of a QP's life.
impl Channel {
    /// Takes the queues of a new QP. It must have none.
    pub(super) fn install(&self, queues: Queues) {
        self.state.lock().phase = Phase::Reset(queues);
    }

    /// Fills the receive queue of a QP in RTR. The rest is what the peer has said, if it has.
    pub(crate) fn start_receiving(
        &self,
        send_window: Option<u16>,
        ranks_behind: Option<RankSet>,
    ) -> Result {
        let state = &mut *self.state.lock();
        // The peer may soon count as connected, and prompt a post here, which must not be fatal.
        state.refusal = Refusal::NotNow;
        let flow = Flow {
            credits: SendCredits::new(send_window),
            receives: Receives::new(self.size.receives, send_window.is_some()),
            has_notices: ranks_behind.is_some(),
        };
        state.barrier.behind = ranks_behind.unwrap_or_default();
        state.phase = match take(&mut state.phase) {
            Phase::Reset(queues) => Phase::Receiving(queues, flow),
            other => other,
        };
        let queues = state.phase.queues().ok_or(EINVAL)?;
        queues.post_receives(self.size.receives.into())
    }

    /// Whether data has overtaken the peer's RTU since the last call.
    ///
    /// Verbs has an event for that, but irdma and rxe never raise it.
    pub(crate) fn take_early_data(&self) -> bool {
        take(&mut self.state.lock().early_data)
    }

    /// Raises the connection count, which it returns, and admits posts.
    pub(crate) fn open(&self) -> u32 {
        let state = &mut *self.state.lock();
        state.phase = match take(&mut state.phase) {
            Phase::Receiving(queues, flow) => Phase::Open(queues, flow),
            other => other,
        };
        // Only now, since a REQ that is never completed may be out of date.
        state.barrier.hold(state.conn_count);
        state.conn_count = state.conn_count.checked_add(1).unwrap_or(1);
        self.replenish(state);
        state.conn_count
    }

    /// Tells the peer that no rank is behind any more.
    pub(crate) fn send_barrier_notice(&self) {
        let state = &mut *self.state.lock();
        if let Some(flow) = state.phase.flow().filter(|flow| flow.has_notices) {
            flow.receives.queue_notice();
            self.replenish(state);
        }
    }

    /// Sends a heartbeat, unless there have been writes since the last call or one is in flight.
    pub(crate) fn heartbeat(&self) {
        let state = &mut *self.state.lock();
        let traffic = state.counters.writes.posted + state.counters.writes_received;
        let heartbeats = &mut state.counters.heartbeats;
        let is_due =
            replace(&mut state.traffic_seen, traffic) == traffic && heartbeats.in_flight() == 0;
        let (Phase::Open(queues, _), true) = (&mut state.phase, is_due) else {
            return;
        };
        match queues.post_empty_send(None) {
            Ok(()) => heartbeats.posted += 1,
            Err(error) => {
                heartbeats.refused += 1;
                self.stop_for(state, Fault::Refused(error));
            }
        }
    }

    /// Posts the receives that were withheld, if the backlog allows that again.
    pub(crate) fn resume_receiving(&self) {
        let state = &mut *self.state.lock();
        if let (Some(flow), false) = (state.phase.flow(), self.backlog.is_backed_up()) {
            flow.receives.release(u32::MAX);
            self.replenish(state);
        }
    }

    /// Why the channel has stopped by itself, if it has.
    pub(crate) fn fault(&self) -> Option<Fault> {
        match self.state.lock().phase {
            Phase::Stopped(_, fault) => fault,
            _ => None,
        }
    }

    /// Stops posting anything. The caller then flushes the QP.
    pub(crate) fn stop(&self) {
        let state = &mut *self.state.lock();
        state.phase.stop(None);
        if state.refusal == Refusal::NeverConnected {
            state.refusal = Refusal::NotNow;
        }
    }

    /// Makes posts, and the question for the connection count, fail from now on. It still receives.
    pub(crate) fn fail(&self) {
        let state = &mut *self.state.lock();
        state.refusal = Refusal::Failed;
        state.phase = match take(&mut state.phase) {
            Phase::Open(queues, flow) => Phase::Receiving(queues, flow),
            other => other,
        };
    }

    /// Whether every request has been retired. Their events may still be on their way.
    pub(super) fn is_idle(&self) -> bool {
        let mut state = self.state.lock();
        state.phase.queues().is_none_or(|queues| queues.is_idle())
    }

    /// Destroys `qp`, and ends as flushed the sends that the driver never completed. Sleeps.
    pub(crate) fn destroy_qp(&self, qp: QueuePair) {
        self.stop();
        let Phase::Stopped(queues, _) = take(&mut self.state.lock().phase) else {
            return;
        };
        for send in qp.destroy(queues) {
            let write = self.sent(&mut self.state.lock(), send, Status::FLUSHED);
            if let Some(write) = write {
                dispatch::deliver_flushed(write, self.id.conn_handle);
            }
        }
    }
}
