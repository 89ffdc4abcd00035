// SPDX-License-Identifier: GPL-2.0

//! How much host memory the caches of each user, and of each job, have pinned.
//!
//! Every miss of every rank comes here, so unlike a quota this takes no lock.

use crate::{abstractions::process, rv_params};
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, Arc, Mutex,
    },
};

/// The most bytes that a user may pin, if there is a limit.
pub(crate) fn user_limit() -> Option<usize> {
    Some((rv_params::mr_user_limit.get() as usize) << 20).filter(|limit| *limit != 0)
}

/// The bytes of one job.
pub(crate) struct JobPinned {
    now: Atomic<usize>,
    peak: Atomic<usize>,
}

impl JobPinned {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let (now, peak) = (Atomic::new(0), Atomic::new(0));
        Ok(Arc::new(Self { now, peak }, GFP_KERNEL_ACCOUNT)?)
    }

    /// The most that there have been.
    pub(crate) fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }
}

struct User {
    bytes: Arc<Atomic<usize>>,
    accounts: usize,
}

/// The users that have an [`Account`].
#[derive(Clone)]
pub(crate) struct PinnedByUser(Arc<Mutex<RBTree<u32, User>>>);

impl PinnedByUser {
    pub(crate) fn new() -> Result<Self> {
        Arc::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL).map(Self)
    }

    /// An account for a cache of the calling process.
    pub(crate) fn open(&self, job: Option<Arc<JobPinned>>) -> Result<Arc<Account>> {
        let (uid, mut users) = (process::accountable_uid(), self.0.lock());
        if users.get(&uid).is_none() {
            let bytes = Arc::new(Atomic::new(0), GFP_KERNEL)?;
            users.try_create_and_insert(uid, User { bytes, accounts: 0 }, GFP_KERNEL)?;
        }
        let user = users.get_mut(&uid).ok_or(ENOMEM)?;
        user.accounts += 1;
        let account = Account {
            user: user.bytes.clone(),
            job,
            uid,
            users: self.clone(),
        };
        drop(users);
        Ok(Arc::new(account, GFP_KERNEL_ACCOUNT)?)
    }
}

/// What one cache's pages count against. Dropping sleeps.
pub(crate) struct Account {
    user: Arc<Atomic<usize>>,
    job: Option<Arc<JobPinned>>,
    uid: u32,
    users: PinnedByUser,
}

/// What a user would have pinned with `len` more bytes, and may.
#[derive(Clone, Copy)]
pub(crate) struct Excess {
    pub(crate) len: usize,
    pub(crate) total: usize,
    pub(crate) limit: usize,
}

impl Account {
    /// The accountable user.
    pub(crate) fn uid(&self) -> u32 {
        self.uid
    }

    /// By how much `len` more bytes would exceed the limit now.
    pub(crate) fn excess(&self, len: usize) -> usize {
        let total = self.user.load(Relaxed).saturating_add(len);
        total.saturating_sub(user_limit().unwrap_or(usize::MAX))
    }

    /// Counts `len` bytes against the user. It never overshoots, so a refusal causes no other.
    #[inline]
    pub(crate) fn charge(this: &Arc<Self>, len: usize) -> Result<PinnedCharge, Excess> {
        let (limit, mut before) = (user_limit().unwrap_or(usize::MAX), this.user.load(Relaxed));
        loop {
            let total = before.checked_add(len);
            let Some(total) = total.filter(|total| *total <= limit) else {
                let total = total.unwrap_or(usize::MAX);
                return Err(Excess { len, total, limit });
            };
            match this.user.cmpxchg(before, total, Relaxed) {
                Ok(_) => break,
                Err(now) => before = now,
            }
        }
        Ok(PinnedCharge {
            account: this.clone(),
            len,
            is_in_job: false,
        })
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let mut users = self.users.0.lock();
        match users.get_mut(&self.uid) {
            Some(user) if user.accounts > 1 => user.accounts -= 1,
            _ => drop(users.remove(&self.uid)),
        }
    }
}

/// Bytes that are pinned, or about to be. Dropping sleeps, and gives them back.
pub(crate) struct PinnedCharge {
    account: Arc<Account>,
    len: usize,
    is_in_job: bool,
}

impl PinnedCharge {
    /// Counts them for the job too, now that they are pinned.
    #[inline]
    pub(crate) fn confirm(mut self) -> Self {
        if let Some(job) = &self.account.job {
            self.is_in_job = true;
            let (now, mut peak) = (job.now.fetch_add(self.len, Relaxed) + self.len, job.peak());
            while peak < now {
                peak = job.peak.cmpxchg(peak, now, Relaxed).err().unwrap_or(now);
            }
        }
        self
    }
}

impl Drop for PinnedCharge {
    #[inline]
    fn drop(&mut self) {
        self.account.user.add(self.len.wrapping_neg(), Relaxed);
        if let (Some(job), true) = (&self.account.job, self.is_in_job) {
            job.now.add(self.len.wrapping_neg(), Relaxed);
        }
    }
}
