// SPDX-License-Identifier: GPL-2.0

//! What the lane's work item does to its channel, in the order of a QP's life.

use super::{
    phase::{Flow, Phase, Queues},
    Channel, Fault, Refusal,
};
use crate::{
    abstractions::rdma::{cq::Status, qp::QueuePair},
    rv_rdma::{
        credits::{Receives, SendCredits},
        dispatch, RankSet,
    },
};
use core::mem::{replace, take};
use kernel::prelude::*;

impl Channel {
    /// Takes the queues of a new QP. It must have none.
    pub(in crate::rv_rdma) fn install(&self, queues: Queues) {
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
        let sent = state.counters.writes.posted - u64::from(state.sends.waiting());
        let traffic = sent + state.counters.writes_received;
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

    /// Makes posts, and the question for the connection count, fail from now on.
    pub(crate) fn fail(&self) {
        let state = &mut *self.state.lock();
        state.refusal = Refusal::Failed;
        state.phase = match take(&mut state.phase) {
            Phase::Open(queues, flow) => Phase::Finishing(queues, flow),
            other => other,
        };
    }

    /// Whether every request has been retired. Their events may still be on their way.
    pub(in crate::rv_rdma) fn is_idle(&self) -> bool {
        let mut state = self.state.lock();
        state.phase.queues().is_none_or(|queues| queues.is_idle())
    }

    /// Ends the writes that wait for a QP which has stopped, once `is_drained`. Sleeps.
    ///
    /// Their events then follow those of the earlier writes, and do not wait for a new QP.
    pub(crate) fn flush_waiting(&self, is_drained: impl FnOnce() -> bool) {
        let state = self.state.lock();
        let is_due = matches!(state.phase, Phase::Stopped(..)) && state.sends.waiting() != 0;
        drop(state);
        if is_due && is_drained() {
            self.take_back(|_| true);
        }
    }

    /// Destroys `qp`, and ends as flushed the writes that it never completed or never got. Sleeps.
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
        self.take_back(|_| true);
    }
}
