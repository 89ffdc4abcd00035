// SPDX-License-Identifier: GPL-2.0

//! What can be seen of a lane from outside: its state, its counters, its trace and its log lines.

use super::{cause::Failure, events::State, health::Turn, lane::Context, wire::Agreement, Cause};
use crate::{
    abstractions::{rdma::cm::CmEventKind, rv::trace::LaneId},
    rv_clock::now,
    rv_history::FaultKind,
    rv_log::limited,
};
use core::mem::replace;
use kernel::{prelude::*, time::Delta};

/// The microseconds spent in one state.
#[derive(Clone, Copy, Default)]
pub(crate) struct StateTime {
    /// Before the first connection.
    pub(crate) first: u64,
    /// Since then, and the longest stay of those.
    pub(crate) later: u64,
    pub(crate) longest_later: u64,
}

/// What a lane's connections have counted.
#[derive(Clone, Copy, Default)]
pub(crate) struct ConnCounters {
    received: [u32; CmEventKind::COUNT],
    sent: [u32; CmEventKind::COUNT],
    /// Before the first connection, and since.
    pub(crate) lookups: [u32; 2],
    pub(crate) failed_lookups: [u32; 2],
    pub(crate) recoveries: u32,
    pub(crate) waiting: StateTime,
    pub(crate) resolving: StateTime,
    pub(crate) connecting: StateTime,
    pub(crate) connected: StateTime,
}

impl ConnCounters {
    /// How many such events the CM has reported.
    pub(crate) fn received(&self, kind: CmEventKind) -> u32 {
        self.received.get(kind as usize).copied().unwrap_or(0)
    }

    /// How many such messages the CM has taken.
    pub(crate) fn sent(&self, kind: CmEventKind) -> u32 {
        self.sent.get(kind as usize).copied().unwrap_or(0)
    }
}

/// Counts something that a peer can repeat without end.
fn increment(counters: &mut [u32], index: usize) {
    if let Some(counter) = counters.get_mut(index) {
        *counter = counter.wrapping_add(1);
    }
}

/// What a lane's work item and its CM callbacks record.
#[derive(Clone, Copy)]
pub(crate) struct LaneStats {
    id: LaneId,
    pub(crate) state: State,
    since: Delta,
    pub(crate) was_connected: bool,
    pub(crate) agreement: Agreement,
    pub(crate) last_cause: Option<Cause>,
    /// The last cause that was not routine, and its time.
    pub(crate) last_error: Option<(Cause, Delta)>,
    /// What began the trouble that the lane is in.
    trouble: Option<Cause>,
    pub(crate) counters: ConnCounters,
}

impl LaneStats {
    pub(super) fn new(id: LaneId, state: State) -> Self {
        Self {
            id,
            state,
            since: now(),
            was_connected: false,
            agreement: Agreement::default(),
            last_cause: None,
            last_error: None,
            trouble: None,
            counters: ConnCounters::default(),
        }
    }

    /// Records, traces and logs that `lane` is in `state`, unless it already was.
    pub(super) fn enter(
        &mut self,
        lane: &Context,
        state: State,
        cause: Option<Cause>,
    ) -> Option<Turn> {
        if self.state == state {
            return None;
        }
        let states = [self.state, state].map(state_name);
        match cause {
            Some(cause) => self
                .id
                .trace_state(fmt!("{}", lane.peer), states, fmt!("{cause}")),
            None => self.id.trace_state(fmt!("{}", lane.peer), states, fmt!("")),
        }
        self.add_time();
        self.state = state;
        let error = cause.filter(|cause| !cause.is_routine() && state != State::Closed);
        let turn = error.and_then(|cause| self.log(lane, cause));
        self.last_error = error.map(|cause| (cause, now())).or(self.last_error);
        self.last_cause = cause.or(self.last_cause);
        turn
    }

    fn log(&mut self, lane: &Context, cause: Cause) -> Option<Turn> {
        if self.state == State::Error {
            // A node whose own port is down finds no route to its peers either.
            let own_fault = self
                .trouble
                .filter(|first| first.kind() == FaultKind::Local);
            let earlier = own_fault.or(self.last_cause);
            let failure = Failure { cause, earlier };
            limited!(pr_warn!("{lane}: failed: {failure}\n"));
            return Some(Turn::Failed(failure));
        }
        if self.trouble.is_some() {
            return None;
        }
        self.trouble = Some(cause);
        let next = match self.was_connected {
            true => "reconnecting",
            false => "trying again",
        };
        limited!(pr_warn!("{lane}: {next}: {cause}\n"));
        Some(Turn::Faulted(cause))
    }

    fn add_time(&mut self) {
        let now = now();
        let micros = (now - replace(&mut self.since, now)).as_micros_ceil() as u64;
        let time = match self.state {
            State::Waiting => &mut self.counters.waiting,
            State::Resolving => &mut self.counters.resolving,
            State::Connecting => &mut self.counters.connecting,
            State::Connected => &mut self.counters.connected,
            _ => return,
        };
        if self.was_connected {
            time.later += micros;
            time.longest_later = micros.max(time.longest_later);
        } else {
            time.first += micros;
        }
    }

    /// What it would mean if the lane were opened now.
    pub(super) fn turn_on_opening(&self) -> Option<Turn> {
        match self.was_connected {
            true => Some(Turn::Recovered(self.trouble)),
            false => self.trouble.map(|_| Turn::ConnectedLate),
        }
    }

    /// Records that `lane` has been opened for the `count`th time, on these terms.
    pub(super) fn opened(&mut self, lane: &Context, count: u32, agreement: Agreement) {
        if replace(&mut self.was_connected, true) {
            self.counters.recoveries = self.counters.recoveries.wrapping_add(1);
        }
        if self.trouble.take().is_some() {
            limited!(pr_info!("{lane}: connected, with a count of {count}\n"));
        }
        self.agreement = agreement;
    }

    pub(super) fn count_sent(&mut self, kind: CmEventKind) {
        self.id.trace_cm_send(event_name(kind));
        increment(&mut self.counters.sent, kind as usize);
    }

    pub(super) fn count_received(&mut self, kind: CmEventKind) {
        self.id.trace_cm_receive(event_name(kind));
        increment(&mut self.counters.received, kind as usize);
    }

    pub(super) fn count_lookup(&mut self) {
        increment(&mut self.counters.lookups, self.was_connected.into());
    }

    pub(super) fn count_failed_lookup(&mut self) {
        increment(&mut self.counters.failed_lookups, self.was_connected.into());
    }
}

fn state_name(state: State) -> &'static CStr {
    match state {
        State::Init => c"init",
        State::Waiting => c"waiting",
        State::Resolving => c"resolving",
        State::Connecting => c"connecting",
        State::Connected => c"connected",
        State::Disconnecting => c"disconnecting",
        State::Delay { .. } => c"delay",
        State::Error => c"error",
        State::Closing => c"closing",
        State::Closed => c"closed",
    }
}

fn event_name(kind: CmEventKind) -> &'static CStr {
    match kind {
        CmEventKind::Req => c"REQ",
        CmEventKind::ReqUnanswered => c"REQ_TIMEOUT",
        CmEventKind::Rep => c"REP",
        CmEventKind::RepUnanswered => c"REP_TIMEOUT",
        CmEventKind::Rtu => c"RTU",
        CmEventKind::Established => c"ESTABLISHED",
        CmEventKind::Rej => c"REJ",
        CmEventKind::Dreq => c"DREQ",
        CmEventKind::DreqUnanswered => c"DREQ_TIMEOUT",
        CmEventKind::Drep => c"DREP",
        CmEventKind::TimewaitOver => c"TIMEWAIT_EXIT",
        CmEventKind::Mra => c"MRA",
        CmEventKind::LapUnanswered => c"LAP_TIMEOUT",
        CmEventKind::Lap => c"LAP",
        CmEventKind::Apr => c"APR",
        CmEventKind::Other => c"UNKNOWN",
    }
}
