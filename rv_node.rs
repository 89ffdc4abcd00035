// SPDX-License-Identifier: GPL-2.0

//! All that the module holds: the devices, the attached files, and what each user has.

use crate::{
    abstractions::{
        actor::Actor,
        process,
        rdma::{
            cgroup::CgroupId,
            device::{Device, NAME_SIZE},
            virtual_dma::DirectDevice,
        },
        shared::Shared,
    },
    rv_attachment::{Attachment, FileId},
    rv_device::Adapter,
    rv_error::{ExtError, ExtResult, Obstacle},
    rv_history::History,
    rv_mr_cache::{Cache, Limit, Sharers},
    rv_open_files::OpenFiles,
    rv_params::GPU_ENABLED,
    rv_pinned::PinnedByUser,
    rv_quota::Quotas,
    rv_table::collect,
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{new_mutex, Arc, Mutex},
};

/// Memory for a file's entry, so that adding it cannot fail for lack of that.
pub(crate) type Reservation = RBTreeNodeReservation<FileId, Shared<Attachment>>;

#[derive(Default)]
struct Registry {
    devices: RBTree<u64, Actor<Adapter>>,
    files: RBTree<FileId, Shared<Attachment>>,
    last_number: u64,
}

impl Registry {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn take_file_of(&mut self, device: u64) -> Option<Shared<Attachment>> {
        let first = FileId { device, serial: 0 };
        let id = *self.files.cursor_lower_bound(&first)?.current().0;
        (id.device == device).then(|| self.files.remove(&id))?
    }
}

/// The module's state. Everything here sleeps.
#[derive(Clone)]
pub(crate) struct Node {
    registry: Arc<Mutex<Registry>>,
    pub(crate) quotas: Quotas,
    pub(crate) pinned: PinnedByUser,
    pub(crate) open_files: OpenFiles,
    pub(crate) history: History,
    /// What imports dma-bufs for software devices. `None` unless GPU memory is enabled.
    pub(crate) direct: Option<Arc<DirectDevice>>,
}

impl Node {
    /// A node that knows of no device yet.
    pub(crate) fn new() -> Result<Self> {
        let direct = || Ok::<_, Error>(Arc::new(DirectDevice::new(c"rv")?, GFP_KERNEL)?);
        Ok(Self {
            registry: Arc::pin_init(new_mutex!(Registry::default()), GFP_KERNEL)?,
            quotas: Quotas::new()?,
            pinned: PinnedByUser::new()?,
            open_files: OpenFiles::new()?,
            history: History::new()?,
            direct: GPU_ENABLED.then(direct).transpose()?,
        })
    }

    /// Lets files attach to `adapter`, and returns its number.
    pub(crate) fn add_device(&self, adapter: &Actor<Adapter>) -> Result<u64> {
        let mut registry = self.registry.lock();
        let number = registry.next_number();
        registry
            .devices
            .try_create_and_insert(number, adapter.clone(), GFP_KERNEL)?;
        Ok(number)
    }

    /// Lets no more files attach to a device. The result takes out those that have, one by one.
    pub(crate) fn remove_device(
        &self,
        number: u64,
    ) -> impl Iterator<Item = Shared<Attachment>> + '_ {
        self.registry.lock().devices.remove(&number);
        core::iter::from_fn(move || self.registry.lock().take_file_of(number))
    }

    /// The device that the caller knows by `name`, and an ID for a file on it.
    pub(crate) fn find(&self, name: &[u8; NAME_SIZE]) -> ExtResult<(Actor<Adapter>, FileId)> {
        let mut registry = self.registry.lock();
        let serial = registry.next_number();
        let is_meant = |device: &Device| device.name() == *name && device.is_visible();
        let mut devices = registry.devices.iter();
        let message = "this network namespace has no RDMA device of that name";
        let found = devices.find(|(_, adapter)| is_meant(adapter.device()));
        let (&device, adapter) = found.ok_or(Obstacle::NoDevice.error(ENODEV, message))?;
        Ok((adapter.clone(), FileId { device, serial }))
    }

    /// An ID for a file that has no device.
    pub(crate) fn id_without_device(&self) -> FileId {
        FileId {
            device: FileId::NO_DEVICE,
            serial: self.registry.lock().next_number(),
        }
    }

    /// Has `file` detached when its device goes. `ENODEV` if that has happened.
    pub(crate) fn remember(&self, file: &Shared<Attachment>, room: Reservation) -> ExtResult {
        let mut registry = self.registry.lock();
        if file.id.device != FileId::NO_DEVICE {
            let removed = ExtError::from(ENXIO).with_errno(ENODEV);
            registry.devices.get(&file.id.device).ok_or(removed)?;
        }
        registry.files.insert(room.into_node(file.id, file.clone()));
        Ok(())
    }

    /// Undoes [`Self::remember`].
    pub(crate) fn forget(&self, file: &Attachment) {
        self.registry.lock().files.remove(&file.id);
    }

    /// The other users of the limits of `file`.
    pub(crate) fn sharers_of(&self, file: &Attachment) -> NodeSharers<'_> {
        NodeSharers {
            node: self,
            device: file.id.device,
            job: file.rank.map(|rank| rank.job),
            accountable_uid: file.cache.host.accountable_uid(),
        }
    }

    /// The devices that the caller may use, with their numbers.
    pub(crate) fn visible_devices(&self) -> Result<KVVec<(u64, Actor<Adapter>)>> {
        let registry = self.registry.lock();
        let devices = registry.devices.iter();
        let visible = devices.filter(|(_, adapter)| adapter.device().is_visible());
        collect(visible.map(|(&number, adapter)| (number, adapter.clone())))
    }

    /// Those files on the device with this number that are `wanted`.
    pub(crate) fn files_on(
        &self,
        device: u64,
        wanted: impl Fn(&Attachment) -> bool,
    ) -> Result<KVVec<Shared<Attachment>>> {
        let registry = self.registry.lock();
        let files = registry.files.values();
        collect(
            files
                .filter(|f| f.id.device == device && wanted(f))
                .cloned(),
        )
    }
}

/// The other users of the limits of a caller who uses this device, and is in this job.
pub(crate) struct NodeSharers<'a> {
    pub(crate) node: &'a Node,
    pub(crate) device: u64,
    pub(crate) job: Option<u64>,
    pub(crate) accountable_uid: Option<u32>,
}

impl NodeSharers<'_> {
    /// Whether the entries of `file` count against `limit`, and the caller may evict them.
    ///
    /// A rank that has no idle entry would starve beside one that has many, so the limits that
    /// ranks share reach to the same user's other processes.
    fn shares(&self, limit: Limit, file: &Attachment) -> bool {
        let (is_own, is_on_device) = (file.cache.is_owner(), file.id.device == self.device);
        let is_of_user = file.owner.uid() == process::uid();
        // Which ancestor has the limit is not known, but it is one that a job's ranks have in common.
        let is_in_cgroup = || {
            file.cgroup == CgroupId::current() || file.rank.is_some_and(|r| Some(r.job) == self.job)
        };
        match limit {
            Limit::Memlock(_) => is_own,
            Limit::Cgroup => is_on_device && (is_own || (is_of_user && is_in_cgroup())),
            Limit::Device => is_on_device && (is_own || is_of_user),
            Limit::UserPinned(_) => file.cache.host.accountable_uid() == self.accountable_uid,
            Limit::DmaBufs { .. } => is_of_user,
        }
    }
}

impl Sharers for NodeSharers<'_> {
    fn any_cache(&self, limit: Limit, visit: &mut dyn FnMut(&Cache) -> bool) -> bool {
        let registry = self.node.registry.lock();
        let files = registry.files.values();
        let files = collect(files.filter(|file| self.shares(limit, file)).cloned());
        drop(registry);
        let caches = || files.iter().flatten().map(|file| &file.cache);
        caches().any(|cache| cache.is_owner() && cache.any(limit, visit))
            || caches().any(|cache| !cache.is_owner() && cache.any(limit, visit))
    }

    fn destroy_spare_mrs(&self) -> bool {
        let adapter = self.node.registry.lock().devices.get(&self.device).cloned();
        let jobs = adapter.and_then(|adapter| adapter.jobs(|_| true).ok());
        jobs.iter().flatten().any(|job| job.pool.destroy_spares())
    }
}
