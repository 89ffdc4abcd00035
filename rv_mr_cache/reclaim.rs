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
    rv_error::{ExtError, ExtResult, Obstacle},
    rv_pinned::Excess,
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
    /// The host memory that a user may pin.
    UserPinned(Excess),
    /// The `hca_object`s of the caller's RDMA cgroup.
    Cgroup,
    /// What the device needs for an MR.
    Device,
    /// The dma-bufs that a user may pin, for one of `size` bytes that would make it `total`.
    DmaBufs { size: usize, total: usize },
}

impl Limit {
    /// The error for when no room can be made.
    #[cold]
    fn error(self) -> ExtError {
        match self {
            Self::Memlock(len) => {
                let message = "the process would pin more bytes than RLIMIT_MEMLOCK (ulimit -l)";
                let error = Obstacle::Memlock.error(ENOMEM, message);
                let add = |now: Memlock| error.above(now.pinned.saturating_add(len), now.limit);
                Memlock::current().map_or(error, add)
            }
            Self::UserPinned(Excess { total, limit, .. }) => {
                let message = "the user would pin more bytes than mr_user_limit";
                Obstacle::OwnLimit
                    .error(ENOMEM, message)
                    .above(total, limit)
            }
            // The controller does not tell its limit.
            Self::Cgroup => Obstacle::Cgroup.error(
                ENOMEM,
                "every hca_object of the process's cgroup (rdma.max) is in use",
            ),
            Self::Device => Obstacle::Driver.error(ENOMEM, "the device has no room for another MR"),
            Self::DmaBufs { total, .. } => Resource::DmaBufBytes.error(total),
        }
    }
}

/// Why an attempt has failed.
pub(super) enum Refusal {
    Full(Limit),
    Failed(ExtError),
}

impl<E: Into<ExtError>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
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
    pub(crate) fn charge_object(self, device: &Device) -> ExtResult<ObjectCharge> {
        self.retry(|| ObjectCharge::new(device).map_err(|_| Refusal::Full(Limit::Cgroup)))
    }

    /// Repeats `attempt`, with more room each time. `ENOMEM` once no more can be made.
    pub(super) fn retry<T>(self, mut attempt: impl FnMut() -> Result<T, Refusal>) -> ExtResult<T> {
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
                return Err(limit.error());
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

    /// Whether the idle and dead entries that count against `limit` are bytes that `suffice`.
    fn could_free(self, limit: Limit, suffice: impl Fn(u64) -> bool) -> bool {
        let bytes = |cache: &Cache| cache.state.lock().reclaimable().bytes;
        self.own.map(bytes).is_some_and(&suffice) || suffice(self.sum(limit, bytes))
    }

    /// Frees something that counts against `limit`, if that can help. Returns whether it did.
    fn free_one(self, limit: Limit) -> bool {
        // What is pinned is read last, so an entry that is released meanwhile errs towards yes.
        let fits =
            |len, freed| Memlock::current().is_none_or(|now| now.excess(len) as u64 <= freed);
        let account = self.own.and_then(|cache| cache.account.as_ref());
        let covers =
            |len, freed| account.is_some_and(|account| account.excess(len) as u64 <= freed);
        match limit {
            Limit::Memlock(len) if !self.could_free(limit, |freed| fits(len, freed)) => {
                return false
            }
            Limit::UserPinned(excess)
                if !self.could_free(limit, |freed| covers(excess.len, freed)) =>
            {
                return false
            }
            Limit::DmaBufs { size, .. } if size > Resource::DmaBufBytes.limit() => return false,
            Limit::Device if self.sharers.destroy_spare_mrs() => return true,
            _ => {}
        }
        let mut free = |cache: &Cache| cache.state.free_one();
        self.own.is_some_and(free) || self.sharers.any_cache(limit, &mut free)
    }
}
