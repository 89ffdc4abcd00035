// SPDX-License-Identifier: GPL-2.0

//! Tells a job's record what happens to its lanes. Watchers hear once for each connection.

use super::{cause::Failure, lane::Context, Cause};
use crate::{
    abstractions::rv::trace::c_text,
    rv_clock::now,
    rv_history::{Fault, FaultKind},
};
use kernel::{
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, AtomicFlag, Relaxed},
        Arc,
    },
};

/// A turn in a lane's life that outlives it.
#[derive(Clone, Copy)]
pub(super) enum Turn {
    /// It is in trouble, and was not before.
    Faulted(Cause),
    /// That trouble is over, and it had never been connected.
    ConnectedLate,
    /// It is connected again, after this trouble if that is known.
    Recovered(Option<Cause>),
    Failed(Failure),
}

/// What the lanes of one connection know of each other.
pub(super) struct Health {
    lanes_in_trouble: Atomic<i32>,
    has_failed: AtomicFlag,
}

impl Health {
    pub(super) fn new() -> Result<Arc<Self>> {
        let health = Self {
            lanes_in_trouble: Atomic::new(0),
            has_failed: AtomicFlag::new(false),
        };
        Ok(Arc::new(health, GFP_KERNEL_ACCOUNT)?)
    }
}

fn fault(lane: &Context, kind: FaultKind, message: fmt::Arguments<'_>) -> Fault {
    let (gid, lid) = lane.peer.port.gid_and_lid();
    Fault {
        time: now(),
        key: (gid, lid, kind),
        message: c_text(message),
    }
}

impl Turn {
    /// Sleeps.
    #[cold]
    pub(super) fn report(self, lane: &Context) {
        let (record, health) = (&lane.endpoint.record, &lane.health);
        let plain = |cause: Cause| fault(lane, cause.kind(), fmt!("{cause}"));
        match self {
            Self::Faulted(cause) => {
                health.lanes_in_trouble.add(1, Relaxed);
                record.lane_faulted(&plain(cause));
            }
            Self::ConnectedLate => health.lanes_in_trouble.add(-1, Relaxed),
            Self::Recovered(Some(cause)) => {
                let is_last = health.lanes_in_trouble.fetch_add(-1, Relaxed) == 1
                    && !health.has_failed.load(Relaxed);
                record.lane_recovered(&plain(cause), is_last);
            }
            Self::Recovered(None) => record.lane_recovered(&plain(Cause::PeerReconnects), false),
            Self::Failed(failure) => {
                let fault = fault(lane, failure.kind(), fmt!("{failure}"));
                record.lane_failed(&fault, !health.has_failed.xchg(true, Relaxed));
            }
        }
    }
}
