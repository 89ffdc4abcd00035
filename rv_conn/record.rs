// SPDX-License-Identifier: GPL-2.0

//! What can be seen of a lane from outside: its state, its last trouble, and its counters.

use super::{
    machine::State,
    wire::{Agreement, Role},
    Cause, History, PeerId,
};
use crate::{
    abstractions::{
        trace::LaneId,
        uapi::{self, rv_conn_get_stats_params_out as Stats},
    },
    rv_clock::now,
    rv_rdma::Channel,
};
use kernel::{
    prelude::*,
    sync::{new_spinlock, Arc, SpinLock},
    time::Delta,
};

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

/// The answer to CONN_GET_STATS, as lanes are added to it.
pub(crate) struct Totals(pub(crate) Stats);

impl Totals {
    /// The totals of no lanes.
    pub(crate) fn new(index: u8) -> Self {
        Self(Stats {
            index,
            flags: uapi::RV_CONN_STAT_FLAG_WAS_CONNECTED as u8,
            ..Default::default()
        })
    }

    pub(super) fn add(&mut self, role: Role, record: &Record, channel: &Channel) {
        let (mut lane, was_connected) = {
            let facts = record.lock();
            (facts.stats, facts.was_connected)
        };
        channel.report(&mut lane);
        lane.num_conn = 1;

        let total = &mut self.0;
        total.flags |= match role {
            Role::Server => uapi::RV_CONN_STAT_FLAG_SERVER,
            Role::Client => uapi::RV_CONN_STAT_FLAG_CLIENT,
        } as u8;
        if !was_connected {
            total.flags &= !(uapi::RV_CONN_STAT_FLAG_WAS_CONNECTED as u8);
        }
        macro_rules! combine {
            ($how:ident: $($field:ident)*) => { $(total.$field = total.$field.$how(lane.$field);)* };
        }
        combine! { wrapping_add:
            num_conn req_error req_recv rep_error rep_recv rtu_recv established dreq_error dreq_recv
            drep_recv timewait mra_recv rej_recv lap_error lap_recv apr_recv unexp_event
            req_sent rep_sent rtu_sent rej_sent dreq_sent drep_sent
            resolve resolve_fail conn_recovery reresolve reresolve_fail
            post_write post_write_fail post_write_bytes outstand_send_write send_write_cqe
            send_write_cqe_fail recv_write_cqe recv_write_bytes recv_cqe_fail
            post_hb post_hb_fail send_hb_cqe send_hb_cqe_fail recv_hb_cqe
        }
        combine! { max:
            wait_time resolve_time connect_time connected_time
            rewait_time reresolve_time reconnect_time
            max_rewait_time max_reresolve_time max_reconnect_time
        }
    }
}
