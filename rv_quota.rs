// SPDX-License-Identifier: GPL-2.0

//! What one user may hold on this node.
//!
//! Cgroups and `RLIMIT_MEMLOCK` come on top. These limits also cover what those cannot see, such as
//! the queues that a device's driver allocates, and pinned dma-bufs.

use crate::{
    abstractions::process,
    rv_error::{ExtError, ExtResult, Obstacle},
    rv_params,
};
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
};

/// Something that is counted for each user.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    Files,
    Watches,
    Jobs,
    Lanes,
    QueueBytes,
    DmaBufBytes,
}

impl Resource {
    /// The most that a user may hold.
    pub(crate) fn limit(self) -> usize {
        match self {
            Self::Files => 8192,
            Self::Watches => 16,
            Self::Jobs => 256,
            Self::Lanes => 65536,
            Self::QueueBytes => process::total_memory() / 2,
            Self::DmaBufBytes => match rv_params::gpu_user_limit.get() {
                0 => process::total_memory() / 2,
                mib => (mib as usize) << 20,
            },
        }
    }

    /// The error for a user who would hold `total`.
    pub(crate) fn error(self, total: usize) -> ExtError {
        let message = match self {
            Self::Files => "the user would have too many open files",
            Self::Watches => "the user would have too many files that watch",
            Self::Jobs => "the user would have too many jobs",
            Self::Lanes => "the user would have too many lanes",
            Self::QueueBytes => "the user would have too many bytes of queues",
            Self::DmaBufBytes => "the user would pin more bytes of dma-bufs than gpu_user_limit",
        };
        let errno = match self {
            Self::Files | Self::Watches => EMFILE,
            _ => ENOMEM,
        };
        let error = Obstacle::OwnLimit.error(errno, message);
        error.above(total, self.limit())
    }
}

/// What each user holds now.
#[derive(Clone)]
pub(crate) struct Quotas(Arc<Mutex<RBTree<(u32, Resource), usize>>>);

impl Quotas {
    /// Nobody holds anything yet.
    pub(crate) fn new() -> Result<Self> {
        Arc::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL).map(Self)
    }

    /// The quota of the calling process's user.
    pub(crate) fn of_current_user(&self) -> UserQuota {
        UserQuota {
            quotas: self.clone(),
            uid: process::uid(),
        }
    }

    /// That of the user who answers for it, for what no cgroup pays for.
    pub(crate) fn of_accountable_user(&self) -> UserQuota {
        UserQuota {
            quotas: self.clone(),
            uid: process::accountable_uid(),
        }
    }
}

/// What one user holds now.
#[derive(Clone)]
pub(crate) struct UserQuota {
    quotas: Quotas,
    uid: u32,
}

impl UserQuota {
    /// The user.
    pub(crate) fn uid(&self) -> u32 {
        self.uid
    }

    /// Charges `amount`, unless that would pass the limit.
    pub(crate) fn charge(&self, resource: Resource, amount: usize) -> ExtResult<Charge> {
        let charge = self.try_charge(resource, amount)?;
        charge.map_err(|total| resource.error(total))
    }

    /// The same for a caller that can make room. At the limit it gives what the user would hold.
    pub(crate) fn try_charge(
        &self,
        resource: Resource,
        amount: usize,
    ) -> Result<Result<Charge, usize>> {
        let key = (self.uid, resource);
        let mut held = self.quotas.0.lock();
        let total = held.get(&key).unwrap_or(&0).saturating_add(amount);
        if total > resource.limit() {
            return Ok(Err(total));
        }
        match held.get_mut(&key) {
            Some(held) => *held = total,
            None => drop(held.try_create_and_insert(key, total, GFP_KERNEL)?),
        }
        Ok(Ok(Charge {
            quotas: self.quotas.clone(),
            key,
            amount,
        }))
    }
}

/// An amount that a user holds. Dropping sleeps, and gives it back.
pub(crate) struct Charge {
    quotas: Quotas,
    key: (u32, Resource),
    amount: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut held = self.quotas.0.lock();
        match held.get_mut(&self.key) {
            Some(total) if *total > self.amount => *total -= self.amount,
            _ => drop(held.remove(&self.key)),
        }
    }
}
