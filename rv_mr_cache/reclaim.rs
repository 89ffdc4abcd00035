// SPDX-License-Identifier: GPL-2.0

//! Making room at the limits that caches share.
//!
//! PSM3 never evicts, and aborts if it is refused for long. So nothing is refused at such a limit
//! until every idle entry, dead entry and spare MR that counts against it has gone.

use super::Cache;
use crate::{
    abstractions::{
        rdma::{cgroup::ObjectCharge, device::Device},
        user_pages::Memlock,
    },
    rv_log::limited,
    rv_quota::Resource,
};
use kernel::prelude::*;

/// How often room is made for one request before the entries are counted, to find when to stop.
const UNCOUNTED_ROUNDS: u64 = 256;

/// Something that can run out.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    /// The process's `RLIMIT_MEMLOCK`, for so many more bytes.
    Memlock(usize),
    /// The `hca_object`s of the caller's RDMA cgroup.
    Cgroup,
    /// What the device needs for an MR.
    Device,
    /// The dma-bufs that a user may pin, for one of so many bytes.
    DmaBufs(usize),
}

/// Why an attempt has failed.
pub(super) enum Refusal {
    Full(Limit),
    Failed(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What else counts against the caller's limits.
pub(crate) trait Sharers {
    /// Calls `visit` for the caches that count against `limit`, the caller's own first, until it
    /// returns true. Returns whether it did.
    fn any_cache(&self, limit: Limit, visit: &mut dyn FnMut(&Cache) -> bool) -> bool;

    /// Destroys some of the device's spare MRs. Returns whether there were any.
    fn destroy_spare_mrs(&self) -> bool;
}

/// Makes room for one call. Everything here sleeps, but never for a page fault.
#[derive(Clone, Copy)]
pub(crate) struct Reclaimer<'a> {
    /// The cache of the caller's file, which makes way first and is found without a search.
    pub(crate) own: Option<&'a Cache>,
    pub(crate) sharers: &'a dyn Sharers,
}

impl Reclaimer<'_> {
    /// Charges the caller's cgroup for one object.
    pub(crate) fn charge_object(self, device: &Device) -> Result<ObjectCharge> {
        self.retry(|| ObjectCharge::new(device).map_err(|_| Refusal::Full(Limit::Cgroup)))
    }

    /// Repeats `attempt`, with more room each time. `ENOMEM` once no more can be made.
    pub(super) fn retry<T>(self, mut attempt: impl FnMut() -> Result<T, Refusal>) -> Result<T> {
        let (mut rounds, mut most_rounds, mut found_nothing) = (0, UNCOUNTED_ROUNDS, false);
        loop {
            let limit = match attempt() {
                Ok(value) => return Ok(value),
                Err(Refusal::Failed(error)) => return Err(error),
                Err(Refusal::Full(limit)) => limit,
            };
            rounds += 1;
            // Other ranks register again what they lose, so there may always be something to take.
            if rounds == UNCOUNTED_ROUNDS {
                // An entry's MR may become a spare one first.
                most_rounds += 2 * self.sum(limit, |cache| cache.state.lock().reclaimable().count);
            }
            let has_freed = rounds <= most_rounds && self.free_one(limit);
            // The background may have made room just after the attempt, so finding nothing once
            // proves nothing.
            if !has_freed && found_nothing {
                report(limit);
                return Err(ENOMEM);
            }
            found_nothing = !has_freed;
        }
    }

    fn sum(self, limit: Limit, amount: impl Fn(&Cache) -> u64) -> u64 {
        let mut sum = 0_u64;
        self.sharers.any_cache(limit, &mut |cache| {
            sum = sum.saturating_add(amount(cache));
            false
        });
        sum
    }

    /// Whether the process could pin `len` more bytes without its idle and dead entries.
    fn could_pin(self, len: usize) -> bool {
        let bytes = |cache: &Cache| cache.state.lock().reclaimable().bytes;
        // What is pinned is read last, so an entry that is released meanwhile errs towards yes.
        let suffice = |bytes| Memlock::current().is_none_or(|now| now.excess(len) as u64 <= bytes);
        self.own.map(bytes).is_some_and(suffice) || suffice(self.sum(Limit::Memlock(len), bytes))
    }

    /// Frees something that counts against `limit`, if that can help. Returns whether it did.
    fn free_one(self, limit: Limit) -> bool {
        match limit {
            Limit::Memlock(len) if !self.could_pin(len) => return false,
            Limit::DmaBufs(size) if size > Resource::DmaBufBytes.limit() => return false,
            Limit::Device if self.sharers.destroy_spare_mrs() => return true,
            _ => {}
        }
        let mut free = |cache: &Cache| cache.state.free_one();
        self.own.is_some_and(free) || self.sharers.any_cache(limit, &mut free)
    }
}

fn report(limit: Limit) {
    let pid = current!().group_leader().pid();
    match (limit, Memlock::current()) {
        (Limit::Memlock(len), Some(Memlock { pinned, limit })) => limited!(pr_warn!(
            "process {pid}: cannot pin {} KiB more, with {} KiB in use and an RLIMIT_MEMLOCK \
             (ulimit -l) of {} KiB\n",
            len >> 10,
            pinned >> 10,
            limit >> 10
        )),
        (Limit::Cgroup, _) => limited!(pr_warn!(
            "process {pid}: every hca_object of its cgroup (rdma.max) is in use\n"
        )),
        (Limit::Device, _) => limited!(pr_warn!(
            "process {pid}: the device has no room for another MR\n"
        )),
        (Limit::DmaBufs(size), _) => limited!(pr_warn!(
            "process {pid}: cannot pin a dma-buf of {} KiB, as its user may pin {} MiB in all \
             (gpu_user_limit)\n",
            size >> 10,
            Resource::DmaBufBytes.limit() >> 20
        )),
        (Limit::Memlock(_), None) => {}
    }
}
