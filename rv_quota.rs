// SPDX-License-Identifier: GPL-2.0

//! What one user may hold on this node.
//!
//! Cgroups and `RLIMIT_MEMLOCK` come on top. These limits also cover what those cannot see, such as
//! the queues that a device's driver allocates, and pinned dma-bufs.

use crate::{abstractions::process, rv_log::limited, rv_params};
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
};

/// Something that is counted for each user.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    Files,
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
            Self::Jobs => 256,
            Self::Lanes => 65536,
            Self::QueueBytes => process::total_memory() / 2,
            Self::DmaBufBytes => match rv_params::gpu_user_limit.get() {
                0 => process::total_memory() / 2,
                mib => (mib as usize) << 20,
            },
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Files => "open files",
            Self::Jobs => "jobs",
            Self::Lanes => "lanes",
            Self::QueueBytes => "bytes of queues",
            Self::DmaBufBytes => "bytes of dma-bufs",
        }
    }

    fn error(self) -> Error {
        match self {
            Self::Files => EMFILE,
            _ => ENOMEM,
        }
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
    pub(crate) fn charge(&self, resource: Resource, amount: usize) -> Result<Charge> {
        self.try_charge(resource, amount)?.ok_or_else(|| {
            let (uid, limit, name) = (self.uid, resource.limit(), resource.name());
            limited!(pr_warn!("user {uid} is at the limit of {limit} {name}\n"));
            resource.error()
        })
    }

    /// The same for a caller that can make room: `None` at the limit, and no log line.
    pub(crate) fn try_charge(&self, resource: Resource, amount: usize) -> Result<Option<Charge>> {
        let key = (self.uid, resource);
        let mut held = self.quotas.0.lock();
        let total = held.get(&key).unwrap_or(&0).saturating_add(amount);
        if total > resource.limit() {
            return Ok(None);
        }
        match held.get_mut(&key) {
            Some(held) => *held = total,
            None => drop(held.try_create_and_insert(key, total, GFP_KERNEL)?),
        }
        Ok(Some(Charge {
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
