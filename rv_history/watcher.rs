// SPDX-License-Identifier: GPL-2.0

//! Files that are told of jobs as things happen to them. Each has a queue of its own, so that no
//! user's jobs can crowd out what another user watches for.

use super::{Fault, History, Summary, View};
use crate::{
    abstractions::actor::Actor, rv_clock::now, rv_quota::Charge, rv_ring::Ring, rv_table::collect,
};
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
    time::Delta,
};

/// The most notices that wait for one file. Half of that room is kept for failures.
const MOST_WAITING: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NoticeKind {
    Started,
    Ended,
    Recovered,
    Failed,
}

/// Something that has happened to a job.
pub(crate) struct Notice {
    number: u64,
    pub(crate) time: Delta,
    pub(crate) kind: NoticeKind,
    pub(crate) fault: Option<Fault>,
    pub(crate) job: Summary,
}

#[derive(Default)]
struct Queue {
    notices: KVec<Arc<Notice>>,
    lost: u64,
}

#[pin_data]
struct Watcher {
    #[pin]
    queue: Mutex<Queue>,
    /// Its wait queue is the one that `epoll` has, even from before the subscription.
    ring: Actor<Ring>,
    view: View,
}

impl Watcher {
    fn push(&self, notice: Option<&Arc<Notice>>) {
        let queue = &mut *self.queue.lock();
        let fits = |notice: &&Arc<Notice>| match notice.kind {
            NoticeKind::Failed => queue.notices.len() < MOST_WAITING,
            _ => queue.notices.len() < MOST_WAITING / 2,
        };
        let notice = notice.filter(fits).cloned();
        if notice.is_none_or(|notice| queue.notices.push(notice, GFP_KERNEL).is_err()) {
            queue.lost += 1;
        }
        self.ring.wake_pollers();
    }
}

#[derive(Default)]
pub(super) struct Watchers {
    all: RBTree<u64, Arc<Watcher>>,
    last_number: u64,
}

impl Watchers {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Gives a notice to those who may see `job`.
    #[inline(never)]
    pub(super) fn tell(&mut self, kind: NoticeKind, job: &Summary, fault: Option<&Fault>) {
        let number = self.next_number();
        let make = || Notice {
            number,
            time: now(),
            kind,
            fault: fault.copied(),
            job: job.clone(),
        };
        let mut notice = None;
        for watcher in self.all.values().filter(|w| w.view.shows(job)) {
            notice = notice.or_else(|| Arc::new(make(), GFP_KERNEL).ok());
            watcher.push(notice.as_ref());
        }
    }
}

/// A file's subscription. Everything here sleeps. Dropping ends it.
pub(crate) struct Watch {
    watcher: Arc<Watcher>,
    number: u64,
    history: History,
    _charge: Charge,
}

impl Watch {
    /// Subscribes the file with `ring` to the jobs that the calling process may see.
    pub(crate) fn new(history: &History, ring: &Actor<Ring>, charge: Charge) -> Result<Self> {
        let watcher = pin_init!(Watcher {
            queue <- new_mutex!(Queue::default()),
            ring: ring.clone(),
            view: View::current(),
        });
        let watcher = Arc::pin_init(watcher, GFP_KERNEL_ACCOUNT)?;
        let watchers = &mut history.0.lock().watchers;
        let number = watchers.next_number();
        let all = &mut watchers.all;
        all.try_create_and_insert(number, watcher.clone(), GFP_KERNEL_ACCOUNT)?;
        Ok(Self {
            watcher,
            number,
            history: history.clone(),
            _charge: charge,
        })
    }

    /// The oldest notices, which go on waiting, and how many have been lost so far.
    pub(crate) fn peek(&self, most: usize) -> Result<(KVVec<Arc<Notice>>, u64)> {
        let queue = self.watcher.queue.lock();
        let oldest = collect(queue.notices.iter().take(most).cloned())?;
        Ok((oldest, queue.lost))
    }

    /// Removes `notice`, and those before it.
    pub(crate) fn consume(&self, notice: &Notice) {
        let notices = &mut self.watcher.queue.lock().notices;
        notices.retain(|other| other.number > notice.number);
    }

    /// Whether a notice waits.
    pub(crate) fn is_readable(&self) -> bool {
        !self.watcher.queue.lock().notices.is_empty()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.history.0.lock().watchers.all.remove(&self.number);
    }
}
