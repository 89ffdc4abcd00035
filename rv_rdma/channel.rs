// SPDX-License-Identifier: GPL-2.0

//! The part of a lane that posts and completions share: its queues, credits and counters.

use super::{
    counters::Counters,
    credits::{Receives, SendCredits},
    dispatch::{Outbox, SentWrite},
    Sender, Size, Write,
};
use crate::{
    abstractions::{
        actor::Waker,
        lock::{new_spinlock_bh, SpinLockBh},
        rdma::{
            cq::{Status, WorkCompletion},
            work_queues::{self, Request, WorkQueues},
        },
        shared::Shared,
        trace::LaneId,
        uapi::rv_conn_get_stats_params_out,
    },
    rv_mr_cache::Entries,
    rv_ring::Backlog,
};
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
    /// The completion queue has failed, so no other QP would do better.
    QueueFailed,
}

/// Why a lane takes no write. Of several lanes' answers, the greatest is the caller's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Refusal {
    NeverConnected,
    Full,
    NotNow,
    Failed,
}

/// What a send in flight is for.
pub(super) enum Purpose {
    Write(SentWrite),
    Heartbeat,
    Grant,
}

struct State {
    queues: Option<WorkQueues<Purpose>>,
    /// `None` while the lane is open.
    refusal: Option<Refusal>,
    conn_count: u32,
    /// Writes that can still be posted before the lane is full.
    room: u32,
    credits: SendCredits,
    /// `Some` while used receives are replaced.
    receives: Option<Receives>,
    /// The lane waits for the queues to empty, and expects errors.
    draining: bool,
    fault: Option<Fault>,
    /// The peer has sent something before the lane was open.
    early_data: bool,
    heartbeat_in_flight: bool,
    /// Writes sent and received by the time of the last heartbeat tick.
    traffic_seen: u64,
    counters: Counters,
}

/// One lane's way for data. It outlives each of the lane's QPs.
#[pin_data]
pub(crate) struct Channel {
    #[pin]
    state: SpinLockBh<State>,
    size: Size,
    id: LaneId,
    backlog: Arc<Backlog>,
    lane: Waker,
}

impl Channel {
    /// A channel without queues, whose events carry the `conn_handle` in `id`.
    ///
    /// `lane` is woken for a fault, early data, the end of a drain, and a change of the backlog.
    pub(crate) fn new(size: Size, id: LaneId, lane: Waker) -> Result<Shared<Self>> {
        let backlog = Backlog::new(lane.clone())?;
        Shared::pin_init(pin_init!(Self {
            state <- new_spinlock_bh!(State {
                queues: None,
                refusal: Some(Refusal::NeverConnected),
                conn_count: 0,
                room: size.writes,
                credits: SendCredits::new(None),
                receives: None,
                draining: false,
                fault: None,
                early_data: false,
                heartbeat_in_flight: false,
                traffic_seen: 0,
                counters: Counters::default(),
            }),
            size,
            id,
            backlog,
            lane,
        }))
    }

    #[inline]
    pub(super) fn conn_handle(&self) -> u64 {
        self.id.conn_handle
    }

    /// The lane's receive events that are not in their rings yet.
    #[inline]
    pub(crate) fn backlog(&self) -> &Arc<Backlog> {
        &self.backlog
    }

    /// Posts some of `writes`, from the first on. Returns how many, and the connection count.
    ///
    /// The outer error is the first write's own fault, which no other lane would mend.
    #[inline]
    pub(super) fn post(
        &self,
        sender: &Shared<Sender>,
        entries: &mut Entries,
        writes: &[Write],
    ) -> Result<Result<(usize, u32), Refusal>> {
        let state = &mut *self.state.lock();
        let (None, Some(queues)) = (state.refusal, &mut state.queues) else {
            return Ok(Err(state.refusal.unwrap_or(Refusal::NotNow)));
        };
        let allowed = match (state.room, state.credits.available()) {
            (0, _) => return Ok(Err(Refusal::Full)),
            (_, 0) => return Ok(Err(Refusal::NotNow)),
            (room, credits) => room.min(credits),
        };
        let chain = writes.iter().take(allowed as usize).map_while(|write| {
            let (entry, source) =
                entries.source(write.mr_handle, write.local_address, write.len)?;
            Some(work_queues::Write {
                source: source.clone(),
                local_address: write.local_address,
                len: write.len,
                remote_address: write.remote_address,
                remote_key: write.remote_key,
                immediate: write.immediate,
                context: Purpose::Write(SentWrite {
                    sender: sender.clone(),
                    wr_id: write.wr_id,
                    entry,
                    len: write.len,
                }),
            })
        });
        let (posted, result) = queues.post_writes(chain);
        let counters = &mut state.counters;
        if posted == 0 {
            counters.writes_refused += u64::from(result.is_err());
            return Err(result.err().unwrap_or(EINVAL));
        }
        for write in writes.iter().take(posted) {
            entries.begin_write(write.mr_handle);
            self.id.trace_post(write.wr_id, write.len, write.immediate);
            counters.bytes_posted = counters.bytes_posted.wrapping_add(write.len.into());
        }
        counters.writes_posted += posted as u64;
        state.room -= posted as u32;
        state.credits.spend(posted as u32);
        Ok(Ok((posted, state.conn_count)))
    }

    /// Retires `completions`, leaves their events in `outbox`, and replaces the used receives.
    #[inline]
    pub(super) fn complete(&self, completions: &mut [WorkCompletion], outbox: &mut Outbox) {
        let state = &mut *self.state.lock();
        let withhold = self.backlog.is_excessive();
        for completion in completions {
            let tag = completion.tag();
            let Some(request) = state.queues.as_mut().and_then(|q| q.retire(completion)) else {
                continue;
            };
            let status = completion.status();
            match request {
                Request::Send(send) => state.sent(&self.id, send, status, tag, outbox),
                Request::Receive => state.received(&self.id, completion, withhold, tag, outbox),
            }
            if status != Status::SUCCESS {
                self.note_fault(state, Fault::Completion(status));
            }
        }
        self.replenish(state);
        if state.refusal.is_some() {
            state.early_data = state.receives.is_some();
            let is_idle = state.queues.as_ref().is_some_and(WorkQueues::is_idle);
            if state.early_data || (state.draining && is_idle) {
                self.lane.wake();
            }
        }
    }

    /// Posts the receives that are due, and the grant that they earn.
    #[inline]
    fn replenish(&self, state: &mut State) {
        let (Some(receives), Some(queues)) = (&mut state.receives, &mut state.queues) else {
            return;
        };
        let mut result = match receives.take_repost() {
            0 => Ok(()),
            count => queues.post_receives(count),
        };
        if result.is_ok() && state.refusal.is_none() {
            if let Some(limit) = receives.take_grant() {
                result = queues.post_empty_send(Some(limit), Purpose::Grant);
            }
        }
        if let Err(error) = result {
            self.note_fault(state, Fault::Refused(error));
        }
    }

    #[cold]
    fn note_fault(&self, state: &mut State, fault: Fault) {
        // Only the first fault of a QP says anything: the others follow from it.
        let is_news = !state.draining && state.fault.is_none();
        if is_news || matches!(fault, Fault::QueueFailed) {
            state.pause();
            state.fault = Some(fault);
            self.lane.wake();
        }
    }

    /// Tells the lane that its completion queue has failed.
    pub(super) fn queue_failed(&self) {
        self.note_fault(&mut self.state.lock(), Fault::QueueFailed);
    }

    /// Fails the QP if it has writes of `sender`, which is the only way to get them back.
    pub(crate) fn abandon_writes_of(&self, sender: &Shared<Sender>) {
        let state = &mut *self.state.lock();
        let is_theirs = |send: &Purpose| match send {
            Purpose::Write(write) => Shared::ptr_eq(&write.sender, sender),
            _ => false,
        };
        if state.queues.iter().any(|q| q.in_flight().any(is_theirs)) {
            self.note_fault(state, Fault::Abandoned);
        }
    }

    /// How often the lane has become connected. `EIO` once it has failed for good.
    pub(crate) fn conn_count(&self) -> Result<u32> {
        let state = self.state.lock();
        match state.refusal {
            Some(Refusal::Failed) => Err(EIO),
            _ => Ok(state.conn_count),
        }
    }

    /// How many writes are in flight.
    pub(crate) fn writes(&self) -> u32 {
        self.size.writes - self.state.lock().room
    }

    /// Fills in the counters of the data path.
    pub(crate) fn report(&self, stats: &mut rv_conn_get_stats_params_out) {
        let state = self.state.lock();
        state.counters.report(stats);
        stats.outstand_send_write = self.size.writes - state.room;
    }
}

/// What the lane's work item does to its channel, in the order of a QP's life.
impl Channel {
    pub(super) fn size(&self) -> Size {
        self.size
    }

    pub(super) fn lane(&self) -> &Waker {
        &self.lane
    }

    /// Takes fresh queues. It must have none.
    pub(super) fn install(&self, queues: WorkQueues<Purpose>) {
        let mut state = self.state.lock();
        let replaced = state.queues.replace(queues);
        state.draining = false;
        drop(state);
        drop(replaced);
    }

    /// Fills the receive queue of a QP in RTR. `send_window` is the peer's, if credits hold.
    pub(crate) fn start_receiving(&self, send_window: Option<u16>) -> Result {
        let state = &mut *self.state.lock();
        // The peer may soon count as connected, and prompt a post here, which must not be fatal.
        state.pause();
        state.credits = SendCredits::new(send_window);
        state.receives = Some(Receives::new(self.size.receives, send_window.is_some()));
        let queues = state.queues.as_mut().ok_or(EINVAL)?;
        queues.post_receives(self.size.receives.into())
    }

    /// Raises the connection count, which it returns, and admits posts.
    pub(crate) fn open(&self) -> u32 {
        let state = &mut *self.state.lock();
        state.conn_count = state.conn_count.checked_add(1).unwrap_or(1);
        if state.fault.is_none() {
            state.refusal = None;
            self.replenish(state);
        }
        state.conn_count
    }

    /// Sends a heartbeat, unless there have been writes since the last call or one is in flight.
    pub(crate) fn heartbeat(&self) {
        let state = &mut *self.state.lock();
        let traffic = state.counters.writes_posted + state.counters.writes_received;
        let was_quiet = core::mem::replace(&mut state.traffic_seen, traffic) == traffic;
        let is_due = was_quiet && !state.heartbeat_in_flight && state.refusal.is_none();
        let Some(queues) = state.queues.as_mut().filter(|_| is_due) else {
            return;
        };
        match queues.post_empty_send(None, Purpose::Heartbeat) {
            Ok(()) => {
                state.heartbeat_in_flight = true;
                state.counters.heartbeats_posted += 1;
            }
            Err(error) => {
                state.counters.heartbeats_refused += 1;
                self.note_fault(state, Fault::Refused(error));
            }
        }
    }

    /// Posts the receives that were withheld, if the backlog allows that again.
    pub(crate) fn resume_receiving(&self) {
        let state = &mut *self.state.lock();
        if let (Some(receives), false) = (&mut state.receives, self.backlog.is_excessive()) {
            receives.release(u32::MAX);
            self.replenish(state);
        }
    }

    /// The fault that has come up since the last call.
    pub(crate) fn take_fault(&self) -> Option<Fault> {
        self.state.lock().fault.take()
    }

    /// Whether data has overtaken the peer's RTU since the last call.
    ///
    /// Verbs has an event for that, but irdma and rxe never raise it.
    pub(crate) fn take_early_data(&self) -> bool {
        core::mem::take(&mut self.state.lock().early_data)
    }

    /// Stops posting anything. The caller then flushes the QP.
    pub(crate) fn start_draining(&self) {
        let state = &mut *self.state.lock();
        state.pause();
        state.draining = true;
        state.fault = state.fault.filter(|f| matches!(f, Fault::QueueFailed));
    }

    /// Makes posts, and the question for the connection count, fail from now on.
    pub(crate) fn fail(&self) {
        self.state.lock().refusal = Some(Refusal::Failed);
    }

    /// Whether every request has been retired. Their events may still be on their way.
    pub(super) fn is_idle(&self) -> bool {
        let state = self.state.lock();
        state.queues.as_ref().is_none_or(WorkQueues::is_idle)
    }

    /// Destroys the queues, and ends as flushed the sends that the driver never completed. Sleeps.
    pub(super) fn destroy_queues(&self) {
        let Some(queues) = self.state.lock().queues.take() else {
            return;
        };
        for send in queues.destroy() {
            let write = self.state.lock().retire_send(send, Status::FLUSHED);
            if let Some(write) = write {
                self.id
                    .trace_send_done(write.wr_id, write.len, Status::FLUSHED);
                write.flush(self.id.conn_handle);
            }
        }
    }
}

impl State {
    /// Takes no posts and replaces no receives, for now.
    fn pause(&mut self) {
        self.refusal = self.refusal.max(Some(Refusal::NotNow));
        self.receives = None;
        self.early_data = false;
    }

    /// Books the end of a send, and returns it if it was a write.
    #[inline]
    fn retire_send(&mut self, send: Purpose, status: Status) -> Option<SentWrite> {
        let counters = &mut self.counters;
        let count = |done: &mut u64, failed: &mut u64| match status {
            Status::SUCCESS => *done += 1,
            _ => *failed += 1,
        };
        match send {
            Purpose::Write(write) => {
                count(&mut counters.writes_done, &mut counters.writes_failed);
                self.room += 1;
                return Some(write);
            }
            Purpose::Heartbeat => {
                count(
                    &mut counters.heartbeats_done,
                    &mut counters.heartbeats_failed,
                );
                self.heartbeat_in_flight = false;
            }
            Purpose::Grant => self.receives.iter_mut().for_each(Receives::on_grant_sent),
        }
        None
    }

    #[inline]
    fn sent(&mut self, id: &LaneId, send: Purpose, status: Status, tag: u16, outbox: &mut Outbox) {
        if let Some(write) = self.retire_send(send, status) {
            id.trace_send_done(write.wr_id, write.len, status);
            outbox.push_sent(tag, write, status);
        }
    }

    #[inline]
    fn received(
        &mut self,
        id: &LaneId,
        wc: &WorkCompletion,
        withhold: bool,
        tag: u16,
        outbox: &mut Outbox,
    ) {
        let counters = &mut self.counters;
        if wc.status() != Status::SUCCESS {
            counters.receives_failed += u64::from(wc.status() != Status::FLUSHED);
            return;
        }
        let book = match wc.immediate() {
            Some(immediate) if wc.is_write() => {
                counters.writes_received += 1;
                counters.bytes_received = counters.bytes_received.wrapping_add(wc.len().into());
                id.trace_receive(wc.len(), immediate);
                outbox.push_received(tag, immediate, wc.len());
                if withhold {
                    Receives::on_write_withheld
                } else {
                    Receives::on_write
                }
            }
            Some(limit) => {
                self.credits.on_grant(limit);
                Receives::on_control
            }
            None => {
                counters.heartbeats_received += 1;
                Receives::on_control
            }
        };
        self.receives.iter_mut().for_each(book);
    }
}
