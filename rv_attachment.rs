// SPDX-License-Identifier: GPL-2.0

//! What a file holds once it is attached, and how it lets go of that.

mod handles;

use crate::{
    abstractions::{actor::Actor, process::Identity, rdma::cgroup::CgroupId, shared::Shared},
    rv_device::Member,
    rv_error::{ExtResult, Obstacle},
    rv_history::JobRecord,
    rv_mr_cache::FileCache,
    rv_ring::Ring,
};
use handles::Handles;
use kernel::{
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Full, Relaxed},
        new_mutex, Arc, Completion, Mutex,
    },
    time::Delta,
};

/// How long the writes of a closed file may still get their turn on a QP.
const TURN_WAIT: Delta = Delta::from_millis(500);
/// Those on a QP cannot be cancelled one by one, and failing their lane disturbs other ranks. So
/// they get this long for each further completion, and this long in all.
const WRITE_WAIT: Delta = Delta::from_secs(1);
const ALL_WRITES_WAIT: Delta = Delta::from_secs(5);
/// Long enough for a lane to give up on a driver that does not flush.
const FLUSH_WAIT: Delta = Delta::from_secs(15);

/// The number of a file's device, and a number of its own. Neither is ever used again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileId {
    pub(crate) device: u64,
    pub(crate) serial: u64,
}

impl FileId {
    /// The `device` of a file in GPU_ONLY mode.
    pub(crate) const NO_DEVICE: u64 = 0;
}

/// A file's job, by its serial number, and its `rv_index` there.
#[derive(Clone, Copy)]
pub(crate) struct RankId {
    pub(crate) job: u64,
    pub(crate) index: u32,
}

/// An attached file, or one whose device has gone.
#[pin_data]
pub(crate) struct Attachment {
    #[pin]
    pub(crate) cache: FileCache,
    #[pin]
    pub(crate) handles: Handles,
    pub(crate) ring: Actor<Ring>,
    detached: AtomicFlag,
    #[pin]
    released: Completion,
    /// `None` unless in KERNEL mode, and once it is detached. Held while a handle is made.
    #[pin]
    member: Mutex<Option<Member>>,
    /// `None` unless in KERNEL mode.
    pub(crate) rank: Option<RankId>,
    /// Likewise.
    pub(crate) record: Option<Arc<JobRecord>>,
    pub(crate) owner: Identity,
    /// The owner's, when it attached.
    pub(crate) cgroup: CgroupId,
    pub(crate) ring_slots: u32,
    pub(crate) id: FileId,
}

impl Attachment {
    /// Puts it together, for the calling process.
    pub(crate) fn new(
        id: FileId,
        member: Option<Member>,
        ring: &Actor<Ring>,
        ring_slots: u32,
        cache: impl PinInit<FileCache>,
    ) -> Result<Shared<Self>> {
        let rank = member.as_ref().map(|member| RankId {
            job: member.job.endpoint.serial,
            index: member.index,
        });
        let record = member.as_ref().map(|m| m.job.endpoint.record.clone());
        Shared::pin_init(pin_init!(Self {
            cache <- cache,
            handles <- Handles::new(),
            ring: ring.clone(),
            detached: AtomicFlag::new(false),
            released <- Completion::new(),
            rank,
            record,
            owner: Identity::current(),
            cgroup: CgroupId::current(),
            member <- new_mutex!(member),
            ring_slots,
            id,
        }))
    }

    /// Whether it has let go of its device, or is doing so.
    #[inline]
    pub(crate) fn is_detached(&self) -> bool {
        self.detached.load(Relaxed)
    }

    /// Runs `work` on the file's membership of its job, and keeps the file from detaching meanwhile.
    pub(crate) fn with_member<R>(
        &self,
        work: impl FnOnce(&Member) -> ExtResult<R>,
    ) -> ExtResult<R> {
        match &*self.member.lock() {
            Some(member) => work(member),
            None if self.is_detached() => Err(ENXIO.into()),
            None => Err(Obstacle::State.error(EINVAL, "the file is not in KERNEL mode")),
        }
    }

    /// Lets go of the job, the connections and the memory, and so of the device. When it returns,
    /// to any caller, all keys are dead.
    pub(crate) fn release(&self) {
        if self.detached.xchg(true, Full) {
            return self.released.wait_for_completion();
        }
        let member = self.member.lock().take();
        self.handles.close();
        let lanes = member.map(|member| member.job.endpoint.lanes.clone());
        if let (false, Some(lanes)) = (self.cache.wait_for_writes(TURN_WAIT, TURN_WAIT), &lanes) {
            lanes.take_back_writes_of(&self.ring);
        }
        if !self.cache.wait_for_writes(WRITE_WAIT, ALL_WRITES_WAIT) {
            lanes.inspect(|lanes| lanes.abandon_writes_of(&self.ring));
            // A write that outlasts even this keeps its own pages pinned.
            self.cache.wait_for_writes(FLUSH_WAIT, FLUSH_WAIT);
        }
        self.cache.close();
        self.released.complete_all();
    }

    /// Like [`Self::release`], for a file that will not attach again.
    pub(crate) fn detach(&self) {
        self.release();
        self.ring.hang_up();
    }
}
