// SPDX-License-Identifier: GPL-2.0

//! What rv keeps for each RDMA device: its jobs, and what they share.

use crate::{
    abstractions::{
        actor::{Actor, Task},
        rdma::{
            address::{Address, Gid},
            client::DeviceEvent,
            device::Device,
        },
    },
    rv_conn::{Cause, ConnectionTable, LaneList, Settings},
    rv_job::{self, DeviceResources, Job, JobId},
    rv_quota::UserQuota,
    rv_rdma::Vectors,
    rv_ring::Ring,
    rv_table::collect,
};
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{
        atomic::{AtomicFlag, Full},
        new_mutex, Arc, Mutex,
    },
};

/// The job that a file asks to be part of.
pub(crate) struct JobParams {
    pub(crate) id: JobId,
    pub(crate) gid: Gid,
    pub(crate) settings: Settings,
}

/// A device. Its removal waits until this is gone.
#[pin_data]
pub(crate) struct Adapter {
    /// Those that have files.
    #[pin]
    jobs: Mutex<RBTree<JobId, Arc<Job>>>,
    has_failed: AtomicFlag,
    pub(crate) resources: DeviceResources,
}

impl Adapter {
    /// Starts to keep track of `device`.
    pub(crate) fn new(device: Device) -> Result<Actor<Self>> {
        let resources = DeviceResources {
            table: ConnectionTable::new(&device)?,
            lanes: LaneList::new()?,
            vectors: Vectors::new(&device)?,
            device,
        };
        Actor::new(pin_init!(Self {
            jobs <- new_mutex!(RBTree::new()),
            has_failed: AtomicFlag::new(false),
            resources,
        }))
    }

    /// The device.
    pub(crate) fn device(&self) -> &Device {
        &self.resources.device
    }

    /// Passes an event on to the jobs, later: the core may hold locks that they need.
    pub(crate) fn notify(this: &Actor<Self>, event: DeviceEvent) {
        if let DeviceEvent::Fatal = event {
            this.has_failed.xchg(true, Full);
        }
        this.wake();
    }

    /// Those of its jobs that are `wanted`.
    pub(crate) fn jobs(&self, wanted: impl Fn(&Job) -> bool) -> Result<KVVec<Arc<Job>>> {
        collect(self.jobs.lock().values().filter(|job| wanted(job)).cloned())
    }

    /// Adds the calling process's file, whose events go to `ring`, to a job that may be new.
    pub(crate) fn join(
        this: &Actor<Self>,
        request: &JobParams,
        quota: UserQuota,
        ring: &Actor<Ring>,
    ) -> Result<Member> {
        let JobParams { id, gid, settings } = *request;
        let mut jobs = this.jobs.lock();
        let job = match jobs.get(&id) {
            Some(job) => {
                let endpoint = &job.endpoint;
                if (endpoint.settings, endpoint.address.gid()) != (settings, gid) {
                    return Err(EBUSY);
                }
                if !rv_job::is_in_callers_namespace(&endpoint.address) {
                    return Err(ENOENT);
                }
                job.clone()
            }
            None => {
                let address = Address::at(this.device(), id.port.into(), id.gid_index)?;
                if address.gid() != gid || !rv_job::is_in_callers_namespace(&address) {
                    return Err(ENOENT);
                }
                let job = Job::new(id, address, settings, quota, &this.resources)?;
                jobs.try_create_and_insert(id, job.clone(), GFP_KERNEL_ACCOUNT)?;
                job
            }
        };
        // A new job has room, so this leaves none without files behind.
        let index = job.endpoint.router.join(ring)?;
        Ok(Member {
            adapter: this.clone(),
            job,
            index,
        })
    }
}

impl Task for Adapter {
    fn run(this: &Actor<Self>) {
        if this.has_failed.xchg(false, Full) {
            this.resources.lanes.fail(Cause::DeviceFailed);
        }
        this.jobs.lock().values().for_each(|job| job.check_port());
    }
}

/// A file's membership of a job. Dropping sleeps. Nobody can join a job whose last member has gone.
pub(crate) struct Member {
    adapter: Actor<Adapter>,
    pub(crate) job: Arc<Job>,
    /// The file's `rv_index`.
    pub(crate) index: u32,
}

impl Drop for Member {
    fn drop(&mut self) {
        let mut jobs = self.adapter.jobs.lock();
        let router = &self.job.endpoint.router;
        router.leave(self.index);
        if router.count() == 0 {
            jobs.remove(&self.job.id);
        }
    }
}
