// SPDX-License-Identifier: GPL-2.0

//! What can be seen of a lane from outside: its state, its last trouble, and its counters.

use super::{machine::State, wire::Agreement, Cause, PeerId};
use crate::{
    abstractions::{trace::LaneId, uapi::rv_conn_get_stats_params_out as Stats},
    rv_clock::now,
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_spinlock, Arc, SpinLock,
    },
    time::Delta,
};

static RECOVERIES: Atomic<u64> = Atomic::new(0);
static FAILURES: Atomic<u64> = Atomic::new(0);

/// What has happened to all lanes since the module was loaded.
pub(crate) struct History {
    pub(crate) recoveries: u64,
    pub(crate) failures: u64,
}

impl History {
    /// The counts now.
    pub(crate) fn so_far() -> Self {
        Self {
            recoveries: RECOVERIES.load(Relaxed),
            failures: FAILURES.load(Relaxed),
        }
    }

    fn count_recovery() {
        RECOVERIES.add(1, Relaxed);
    }

    pub(super) fn count_failure() {
        FAILURES.add(1, Relaxed);
    }
}

/// Picks one of a lane's counters.
pub(super) type Counter = fn(&mut Stats) -> &mut u32;

/// The contents of a [`Record`].
pub(super) struct Facts {
    id: LaneId,
    pub(super) state: State,
    since: Delta,
    pub(super) was_connected: bool,
    pub(super) agreement: Agreement,
    pub(super) last_cause: Option<Cause>,
    /// The last cause that was not routine, and its time.
    pub(super) last_error: Option<(Cause, Delta)>,
    /// The counters of the data path are the channel's.
    pub(super) stats: Stats,
}

/// A lane's facts, which its work item and its CM callbacks write.
pub(super) type Record = SpinLock<Facts>;

impl Facts {
    pub(super) fn record(id: LaneId, state: State) -> Result<Arc<Record>> {
        let facts = Self {
            id,
            state,
            since: now(),
            was_connected: false,
            agreement: Agreement::default(),
            last_cause: None,
            last_error: None,
            stats: Stats::default(),
        };
        Arc::pin_init(new_spinlock!(facts), GFP_KERNEL_ACCOUNT)
    }

    /// Books the time spent in the present state, and goes on to `state`.
    pub(super) fn enter(&mut self, state: State) {
        let now = now();
        let micros = (now - core::mem::replace(&mut self.since, now)).as_micros_ceil() as u64;
        let s = &mut self.stats;
        let (first, total, longest) = match core::mem::replace(&mut self.state, state) {
            State::Waiting => (&mut s.wait_time, &mut s.rewait_time, &mut s.max_rewait_time),
            State::Resolving => (
                &mut s.resolve_time,
                &mut s.reresolve_time,
                &mut s.max_reresolve_time,
            ),
            State::Connecting => (
                &mut s.connect_time,
                &mut s.reconnect_time,
                &mut s.max_reconnect_time,
            ),
            State::Connected => return s.connected_time += micros,
            _ => return,
        };
        if self.was_connected {
            *total += micros;
            *longest = micros.max(*longest);
        } else {
            *first += micros;
        }
    }

    /// Traces the step that [`Self::enter`] is about to book.
    pub(super) fn trace_step(&self, peer: &PeerId, to: State, cause: Option<Cause>) {
        let states = [self.state, to].map(name_of);
        match cause {
            Some(cause) => self.id.trace_state(fmt!("{peer}"), states, fmt!("{cause}")),
            None => self.id.trace_state(fmt!("{peer}"), states, fmt!("")),
        }
    }

    /// Books why the lane has left a state.
    pub(super) fn note(&mut self, cause: Cause) {
        self.last_cause = Some(cause);
        if !cause.is_routine() {
            self.last_error = Some((cause, now()));
        }
    }

    /// Counts and traces a message that the CM has taken.
    pub(super) fn sent(&mut self, message: &CStr, counter: Counter) {
        self.id.trace_cm_send(message);
        bump(counter(&mut self.stats));
    }

    /// Counts and traces an event from the CM.
    pub(super) fn received(&mut self, message: &CStr, counter: Counter) {
        self.id.trace_cm_receive(message);
        bump(counter(&mut self.stats));
    }

    /// Books that the lane has been opened, on these terms.
    pub(super) fn opened(&mut self, agreement: Agreement) {
        if core::mem::replace(&mut self.was_connected, true) {
            bump(&mut self.stats.conn_recovery);
            History::count_recovery();
        }
        self.agreement = agreement;
    }

    pub(super) fn lookup_started(&mut self) {
        bump(match self.was_connected {
            false => &mut self.stats.resolve,
            true => &mut self.stats.reresolve,
        });
    }

    pub(super) fn lookup_failed(&mut self) {
        bump(match self.was_connected {
            false => &mut self.stats.resolve_fail,
            true => &mut self.stats.reresolve_fail,
        });
    }
}

fn name_of(state: State) -> &'static CStr {
    match state {
        State::Init => c"init",
        State::Waiting => c"waiting",
        State::Resolving => c"resolving",
        State::Connecting => c"connecting",
        State::Connected => c"connected",
        State::Disconnecting => c"disconnecting",
        State::Delay => c"delay",
        State::Error => c"error",
        State::Closing => c"closing",
        State::Closed => c"closed",
    }
}

/// Counts something that a peer can repeat without end.
fn bump(counter: &mut u32) {
    *counter = counter.wrapping_add(1);
}
