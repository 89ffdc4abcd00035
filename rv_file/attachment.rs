// SPDX-License-Identifier: GPL-2.0

//! What a file holds once it is attached, and how it lets go of that.

use super::{handles::Handles, node::FileId};
use crate::{
    abstractions::{actor::Actor, process::Identity, shared::Shared},
    rv_clock::now,
    rv_device::Member,
    rv_job::Job,
    rv_mr_cache::{Backend, Cache},
    rv_rdma::{Grace, Sender},
    rv_ring::Ring,
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        new_mutex, Arc, Mutex,
    },
    time::{delay::fsleep, Delta},
};

/// Long enough for a lane to give up on a driver that does not flush.
const FLUSH_WAIT: Delta = Delta::from_secs(15);
const WRITES_POLL: Delta = Delta::from_micros(500);

/// A file's job, by its serial number, and its `rv_index` there.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) job: u64,
    pub(super) index: u32,
}

/// An attached file, or one whose device has gone.
#[pin_data]
pub(super) struct Attachment {
    #[pin]
    pub(super) cache: Cache,
    #[pin]
    pub(super) handles: Handles,
    pub(super) sender: Shared<Sender>,
    detached: AtomicFlag,
    /// `None` in USER mode. Held for the whole of detaching, and of making a handle.
    #[pin]
    member: Mutex<Option<Member>>,
    /// `None` in USER mode.
    pub(super) place: Option<Place>,
    pub(super) owner: Identity,
    pub(super) ring_slots: u32,
    pub(super) id: FileId,
}

impl Attachment {
    /// Makes the cache, for the calling process.
    pub(super) fn new(
        id: FileId,
        member: Option<Member>,
        ring: &Actor<Ring>,
        ring_slots: u32,
        cache_mib: u32,
        backend: Backend,
    ) -> Result<Shared<Self>> {
        let (cache, store) = Cache::new(id.serial, cache_mib, backend)?;
        let place = member.as_ref().map(|member| Place {
            job: member.job().endpoint().serial,
            index: member.index(),
        });
        let ring = ring.clone();
        let sender = Shared::new(Sender { ring, store })?;
        Shared::pin_init(pin_init!(Self {
            cache <- cache,
            handles <- Handles::new(),
            sender,
            detached: AtomicFlag::new(false),
            place,
            owner: Identity::current(),
            member <- new_mutex!(member),
            ring_slots,
            id,
        }))
    }

    #[inline]
    pub(super) fn is_detached(&self) -> bool {
        self.detached.load(Relaxed)
    }

    /// Runs `work` on the file's job, and keeps the file from detaching meanwhile.
    pub(super) fn with_job<R>(&self, work: impl FnOnce(&Arc<Job>) -> Result<R>) -> Result<R> {
        match &*self.member.lock() {
            Some(member) => work(member.job()),
            None if self.is_detached() => Err(ENXIO),
            None => Err(EINVAL),
        }
    }

    /// Lets go of the job, the connections and the memory, and so of the device.
    pub(super) fn abandon(&self) {
        let mut member = self.member.lock();
        self.detached.store(true, Relaxed);
        let job = member.take().map(|member| member.job().clone());
        self.handles.close();
        if let Some(job) = &job {
            self.wait_for_writes(job);
        }
        self.cache.close();
    }

    /// Like [`Self::abandon`], for a file that will not attach again. When it returns, to any
    /// caller, all keys are dead.
    pub(super) fn detach(&self) {
        self.abandon();
        self.sender.ring.hang_up();
    }

    fn wait_for_writes(&self, job: &Job) {
        let mut grace = Grace::start();
        self.wait_until(|writes| grace.is_over(writes));
        if self.cache.writes() != 0 {
            job.abandon_writes_of(&self.sender);
            // A write that outlasts even this keeps its own pages pinned.
            let end = now() + FLUSH_WAIT;
            self.wait_until(|_| now() >= end);
        }
    }

    fn wait_until(&self, mut give_up: impl FnMut(u32) -> bool) {
        while let writes @ 1.. = self.cache.writes() {
            if give_up(writes) {
                return;
            }
            fsleep(WRITES_POLL);
        }
    }
}
