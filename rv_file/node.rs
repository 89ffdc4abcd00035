// SPDX-License-Identifier: GPL-2.0

//! All that the module holds: the devices, the attached files, and what each user has.

use super::attachment::Attachment;
use crate::{
    abstractions::{
        actor::Actor,
        rdma::{
            client::{Client, Event},
            device::{Device, NAME_SIZE},
        },
        shared::Shared,
    },
    rv_conn::Cause,
    rv_device::Adapter,
    rv_quota::Ledger,
    rv_table::collect,
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{new_mutex, Arc, Mutex},
};

/// The number of a file's device, and a number of its own. Neither is ever used again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FileId {
    device: u64,
    pub(super) serial: u64,
}

/// Memory for a file's entry, so that adding it cannot fail for lack of that.
pub(super) type Reservation = RBTreeNodeReservation<FileId, Shared<Attachment>>;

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
    ledger: Ledger,
}

impl Node {
    /// A node that knows of no device yet.
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            registry: Arc::pin_init(new_mutex!(Registry::default()), GFP_KERNEL)?,
            ledger: Ledger::new()?,
        })
    }

    pub(super) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// The device that the caller knows by `name`, and an ID for a file on it.
    pub(super) fn find(&self, name: &[u8; NAME_SIZE]) -> Result<(Actor<Adapter>, FileId)> {
        let mut registry = self.registry.lock();
        let serial = registry.next_number();
        let is_meant = |device: &Device| device.name() == *name && device.is_visible();
        let mut devices = registry.devices.iter();
        let (&device, adapter) = devices.find(|(_, a)| is_meant(a.device())).ok_or(ENODEV)?;
        Ok((adapter.clone(), FileId { device, serial }))
    }

    /// Has `file` detached when its device goes. `ENODEV` if that has happened.
    pub(super) fn remember(&self, file: &Shared<Attachment>, room: Reservation) -> Result {
        let mut registry = self.registry.lock();
        registry.devices.get(&file.id.device).ok_or(ENODEV)?;
        registry.files.insert(room.into_node(file.id, file.clone()));
        Ok(())
    }

    pub(super) fn forget(&self, file: &Attachment) {
        self.registry.lock().files.remove(&file.id);
    }

    /// The devices that the caller may use, with their numbers.
    pub(super) fn visible_devices(&self) -> Result<KVVec<(u64, Actor<Adapter>)>> {
        let registry = self.registry.lock();
        let devices = registry.devices.iter();
        let visible = devices.filter(|(_, adapter)| adapter.device().is_visible());
        collect(visible.map(|(&number, adapter)| (number, adapter.clone())))
    }

    /// Those files on the device with this number that are `wanted`.
    pub(super) fn files_on(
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

    /// Unpins up to about `bytes` of idle memory in any one file of the calling process.
    ///
    /// Returns whether there was some.
    pub(super) fn evict_for_caller(&self, bytes: u64) -> bool {
        let mut own = KVec::new();
        for file in self.registry.lock().files.values() {
            if file.cache.is_owner() && own.push(file.clone(), GFP_KERNEL).is_err() {
                break;
            }
        }
        let evicts = |file: &Shared<Attachment>| file.cache.evict_oldest(bytes, 1).count != 0;
        own.iter().any(evicts)
    }
}

impl Client for Node {
    type Data = (u64, Actor<Adapter>);

    fn add(&self, device: Device) -> Result<Self::Data> {
        let adapter = Adapter::new(device)?;
        let mut registry = self.registry.lock();
        let number = registry.next_number();
        let devices = &mut registry.devices;
        devices.try_create_and_insert(number, adapter.clone(), GFP_KERNEL)?;
        Ok((number, adapter))
    }

    fn event((_, adapter): &Self::Data, event: Event) {
        Adapter::notify(adapter, event);
    }

    fn remove(&self, (number, adapter): Self::Data) {
        self.registry.lock().devices.remove(&number);
        // First, so that no file has to wait for its writes.
        adapter.fail(Cause::DeviceRemoved);
        let files = core::iter::from_fn(|| self.registry.lock().take_file_of(number));
        files.for_each(|file| file.detach());
    }
}
