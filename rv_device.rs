// SPDX-License-Identifier: GPL-2.0

//! What rv keeps for each RDMA device: its jobs, and what they share.

use crate::{
    abstractions::{
        actor::{Actor, Task},
        process,
        rdma::{
            address::{Address, Gid},
            client::DeviceEvent,
            device::Device,
        },
    },
    rv_conn::{Cause, ConnectionTable, JobKey, LaneList, Settings},
    rv_error::{ExtError, ExtResult, Obstacle},
    rv_history::History,
    rv_job::{self, DeviceResources, Job, JobId},
    rv_mr_cache::Reclaimer,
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
    pub(crate) port: u8,
    pub(crate) gid_index: u16,
    pub(crate) loc_addr: u32,
    pub(crate) key: JobKey,
    pub(crate) gid: Gid,
    pub(crate) settings: Settings,
}

impl JobParams {
    /// The error for an address that `device` does not have.
    fn no_address(&self, device: &Device) -> ExtError {
        let (message, value) = match device.has_cm_port(self.port.into()) {
            false => (
                "the device has no InfiniBand or RoCE port of this number",
                self.port.into(),
            ),
            true => (
                "the port does not have the GID at this index",
                self.gid_index,
            ),
        };
        Obstacle::Address.error(ENOENT, message).value(value)
    }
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
    pub(crate) fn new(device: Device, history: &History) -> Result<Actor<Self>> {
        let resources = DeviceResources {
            table: ConnectionTable::new(&device)?,
            lanes: LaneList::new()?,
            vectors: Vectors::new(&device)?,
            history: history.clone(),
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
        reclaimer: Reclaimer<'_>,
        ring: &Actor<Ring>,
    ) -> ExtResult<Member> {
        let mut jobs = this.jobs.lock();
        let address = Address::at(this.device(), request.port.into(), request.gid_index).ok();
        let job = match address.filter(|address| address.gid() == request.gid) {
            Some(address) => {
                let id = JobId::new(quota.uid(), request.key, &address);
                if !rv_job::is_in_callers_namespace(&address) {
                    let message = "the GID belongs to an interface of another network namespace";
                    return Err(Obstacle::Namespace.error(ENOENT, message));
                }
                match jobs.get(&id) {
                    Some(job) if !job.endpoint.address.has_type_of(&address) => {
                        let message = "the job's other ranks use another version of RoCE";
                        return Err(Obstacle::Mismatch.error(EBUSY, message));
                    }
                    Some(job) => job.clone(),
                    None => {
                        let (loc_addr, settings) = (request.loc_addr, request.settings);
                        let job = Job::new(
                            id,
                            address,
                            loc_addr,
                            settings,
                            quota,
                            reclaimer,
                            &this.resources,
                        )?;
                        jobs.try_create_and_insert(id, job.clone(), GFP_KERNEL_ACCOUNT)?;
                        job
                    }
                }
            }
            // The GID has moved or gone since the caller looked, but its job goes on.
            None => {
                let wanted = (quota.uid(), request.key, request.port, request.gid_index);
                let is_meant = |job: &&Arc<Job>| {
                    (job.id.uid, job.id.key, job.id.port, job.first_gid_index) == wanted
                        && rv_job::is_in_callers_namespace(&job.endpoint.address)
                };
                let job = jobs.values().find(is_meant);
                job.ok_or_else(|| request.no_address(this.device()))?
                    .clone()
            }
        };
        request.settings.check_same(&job.endpoint.settings)?;
        if job.id.gid != request.gid {
            let message = "the job's other ranks have another GID at this index";
            return Err(Obstacle::Mismatch.error(EBUSY, message));
        }
        // A new job has room, so this leaves none without files behind.
        let index = job.endpoint.router.join(ring)?;
        job.endpoint.record.rank_joined();
        Ok(Member {
            adapter: this.clone(),
            job,
            index,
            gid_index: request.gid_index,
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
    /// Where the job's GID was when the file attached.
    pub(crate) gid_index: u16,
}

impl Drop for Member {
    fn drop(&mut self) {
        let mut jobs = self.adapter.jobs.lock();
        let (router, record) = (&self.job.endpoint.router, &self.job.endpoint.record);
        process::fatal_signal().inspect(|signal| record.rank_killed(*signal));
        router.leave(self.index);
        // Under the lock, so that a new job with this ID never finds these connections open.
        let is_last = router.count() == 0;
        self.job.close_connections(is_last);
        if is_last {
            jobs.remove(&self.job.id);
            record.ended(self.adapter.device().is_being_removed());
        }
    }
}
