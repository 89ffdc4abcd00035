// SPDX-License-Identifier: GPL-2.0

//! Which ended jobs are remembered.

use super::{Summary, View};
use crate::rv_table::collect;
use kernel::{prelude::*, rbtree::RBTree, sync::Arc};

/// The most of one user and one [`Class`].
const JOBS_PER_CLASS: usize = 16;
/// The most in all, which it takes hundreds of users to reach.
const MOST_JOBS: usize = 1 << 14;
/// A job that has moved fewer bytes was probably a check of the node. `rvctl doctor` moves 48 KiB.
const LITTLE_TRAFFIC: u64 = 64 << 10;

/// Jobs push out only their like, so that last night's failure outlasts the morning's checks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Troubled,
    LittleTraffic,
    Ordinary,
}

impl Class {
    fn of(job: &Summary) -> Self {
        let traffic = &job.traffic;
        if job.had_trouble() {
            Self::Troubled
        } else if traffic.bytes_sent.saturating_add(traffic.bytes_received) < LITTLE_TRAFFIC {
            Self::LittleTraffic
        } else {
            Self::Ordinary
        }
    }
}

/// The accountable user, the class, and the order of ending.
type Key = (u32, Class, u64);

#[derive(Default)]
pub(super) struct EndedJobs {
    jobs: RBTree<Key, Arc<Summary>>,
    count: usize,
    added: u64,
}

impl EndedJobs {
    pub(super) fn add(&mut self, job: Arc<Summary>) -> Result {
        self.added += 1;
        let (user, class) = (job.accountable_uid, Class::of(&job));
        // Not accounted, or each would keep its job's memory cgroup alive.
        self.jobs
            .try_create_and_insert((user, class, self.added), job, GFP_KERNEL)?;
        self.count += 1;
        let is_too_many = self.count > MOST_JOBS;
        let oldest = self
            .surplus_of(user, class)
            .or_else(|| is_too_many.then(|| self.jobs.keys().min_by_key(|key| key.2).copied())?);
        if let Some(key) = oldest {
            self.jobs.remove(&key);
            self.count -= 1;
        }
        Ok(())
    }

    /// The oldest of a user's class, if that has one too many.
    fn surplus_of(&mut self, user: u32, class: Class) -> Option<Key> {
        let mut cursor = self.jobs.cursor_lower_bound_mut(&(user, class, 0))?;
        let oldest = *cursor.current().0;
        for _ in 0..JOBS_PER_CLASS {
            cursor = cursor.move_next()?;
        }
        let last = cursor.current().0;
        ((last.0, last.1) == (user, class)).then_some(oldest)
    }

    pub(super) fn all(&self, view: View) -> Result<KVVec<Arc<Summary>>> {
        collect(self.jobs.values().filter(|job| view.shows(job)).cloned())
    }
}
