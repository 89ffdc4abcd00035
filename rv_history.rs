// SPDX-License-Identifier: GPL-2.0

//! What outlives jobs: a summary of each, and counts of their faults. Watchers hear of it at once.

mod ended;
mod faults;
mod record;
mod watcher;

pub(crate) use faults::{Fault, FaultCount, FaultKind, FaultTotals};
pub(crate) use record::{JobRecord, Summary};
pub(crate) use watcher::{Notice, NoticeKind, Watch};

use crate::abstractions::process::{self, NetNamespace};
use ended::EndedJobs;
use faults::FaultCounters;
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use watcher::Watchers;

/// Whose jobs a process may see.
#[derive(Clone, Copy)]
pub(crate) enum View {
    All,
    /// Containers often share a user ID, so the namespace counts too.
    Own(u32, NetNamespace),
}

impl View {
    /// The caller's.
    pub(crate) fn current() -> Self {
        match process::is_network_admin() {
            true => Self::All,
            false => Self::Own(process::uid(), NetNamespace::current()),
        }
    }

    pub(crate) fn is_all(self) -> bool {
        matches!(self, Self::All)
    }

    /// Whether it shows what is this user's.
    pub(crate) fn shows_user(self, uid: u32) -> bool {
        !matches!(self, Self::Own(own, _) if own != uid)
    }

    /// Whether it shows what this user has in this namespace.
    pub(crate) fn shows_user_in(self, uid: u32, namespace: NetNamespace) -> bool {
        !matches!(self, Self::Own(own, of_own) if (own, of_own) != (uid, namespace))
    }

    fn shows(self, job: &Summary) -> bool {
        self.shows_user_in(job.uid, job.namespace)
    }
}

#[derive(Default)]
struct State {
    ended: EndedJobs,
    faults: FaultCounters,
    watchers: Watchers,
}

/// The node's history since the module was loaded. Everything here sleeps.
#[derive(Clone)]
pub(crate) struct History(Arc<Mutex<State>>);

impl History {
    pub(crate) fn new() -> Result<Self> {
        Arc::pin_init(new_mutex!(State::default()), GFP_KERNEL).map(Self)
    }

    /// The jobs in `view` that have ended.
    pub(crate) fn ended_jobs(&self, view: View) -> Result<KVVec<Arc<Summary>>> {
        self.0.lock().ended.all(view)
    }

    /// The counters of all users and peers together.
    pub(crate) fn totals(&self) -> FaultTotals {
        self.0.lock().faults.totals
    }

    /// The counters of single peers.
    pub(crate) fn faults_by_peer(&self) -> Result<KVVec<(faults::PeerKey, FaultCount)>> {
        self.0.lock().faults.by_peer()
    }
}
