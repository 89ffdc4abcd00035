// SPDX-License-Identifier: GPL-2.0

//! What the files of one job share on a port: a PD, a pool of MRs, and the connections.

use crate::{
    abstractions::{
        process::NetNamespace,
        rdma::{
            address::{Address, Gid, Interface},
            cgroup::ObjectCharge,
            device::Device,
            pd::ProtectionDomain,
        },
        shared::Shared,
    },
    rv_conn::{
        Connection, ConnectionTable, Endpoint, JobKey, LaneList, Peer, PeerId, Settings, TableEntry,
    },
    rv_error::{ExtResult, Obstacle},
    rv_history::{History, JobRecord},
    rv_mr_cache::{Pool, Reclaimer},
    rv_quota::{Charge, Resource, UserQuota},
    rv_rdma::{CqPool, LaneSize, Router, Vectors},
    rv_table::collect,
};
use core::cmp::Reverse;
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, Arc, Mutex,
    },
};

static NEXT_SERIAL: Atomic<u64> = Atomic::new(1);

/// What tells a job from the others on its device: all that a peer can tell jobs apart by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JobId {
    pub(crate) uid: u32,
    pub(crate) port: u8,
    pub(crate) key: JobKey,
    pub(crate) gid: Gid,
    interface: Option<Interface>,
}

impl JobId {
    /// The ID of a user's job on `address`.
    pub(crate) fn new(uid: u32, key: JobKey, address: &Address) -> Self {
        Self {
            uid,
            port: address.port() as u8,
            key,
            gid: address.gid(),
            interface: address.interface(),
        }
    }
}

/// What the jobs of a device share.
pub(crate) struct DeviceResources {
    pub(crate) table: Arc<ConnectionTable>,
    pub(crate) lanes: LaneList,
    pub(crate) vectors: Arc<Vectors>,
    pub(crate) history: History,
    pub(crate) device: Device,
}

/// Refuses a device on which a job would be unsafe, or could register nothing.
fn check_kernel_mode(device: &Device) -> ExtResult {
    macro_rules! since {
        ($why:literal) => {
            concat!(
                "no KERNEL mode: ",
                $why,
                "; run PSM3 jobs with PSM3_RDMA=0, 2 or 3"
            )
        };
    }
    let message = match device.limits() {
        _ if device.quirks().key_zero_reaches_all_memory => {
            since!("it would let peers write to all of memory")
        }
        limits if !limits.has_fast_reg => since!("it has no fast registration"),
        limits if !limits.has_page_size => since!("it cannot register pages of this kernel's size"),
        _ => return Ok(()),
    };
    Err(Obstacle::Unsupported.error(EOPNOTSUPP, message))
}

struct Entry {
    connection: Shared<Connection>,
    /// The files that have a handle for it.
    holders: usize,
    /// A file has closed with a handle for it. Others may connect later, so it lasts with the job.
    kept: bool,
    /// `None` once it has failed and been released, which makes way for a new one.
    table_entry: Option<TableEntry>,
}

impl Entry {
    /// Whether it is the one to give to a file that asks for its peer.
    fn is_current(&self) -> bool {
        self.table_entry.is_some() && (self.holders != 0 || !self.connection.has_failed())
    }

    fn is_wanted(&self) -> bool {
        self.holders != 0 || (self.kept && self.is_current())
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.connection.record_traffic();
        self.connection.close();
    }
}

/// A peer's connections, newest first.
type Key = (PeerId, Reverse<u64>);

fn key_of(connection: &Connection) -> Key {
    (connection.peer.id(), Reverse(connection.conn_handle))
}

#[derive(Default)]
struct Connections {
    entries: RBTree<Key, Entry>,
    last_conn_handle: u64,
}

/// A job. Everything here sleeps.
#[pin_data]
pub(crate) struct Job {
    #[pin]
    connections: Mutex<Connections>,
    /// The GID's index and the LID that the lanes were last told of, if the port was usable.
    #[pin]
    port: Mutex<Option<(u16, u32)>>,
    pub(crate) first_gid_index: u16,
    pub(crate) id: JobId,
    /// Its end of every connection.
    pub(crate) endpoint: Arc<Endpoint>,
    /// Where its kernel MRs come from.
    pub(crate) pool: Shared<Pool>,
    table: Arc<ConnectionTable>,
    _charges: (Charge, ObjectCharge),
}

impl Job {
    /// Starts a job without files, for the calling process.
    pub(crate) fn new(
        id: JobId,
        address: Address,
        loc_addr: u32,
        settings: Settings,
        quota: UserQuota,
        reclaimer: Reclaimer<'_>,
        shared: &DeviceResources,
    ) -> ExtResult<Arc<Self>> {
        let device = address.device();
        check_kernel_mode(device)?;
        let charges = (
            quota.charge(Resource::Jobs, 1)?,
            reclaimer.charge_object(device)?,
        );
        let lane_size = LaneSize::new(settings.q_depth, settings.num_conn, device);
        let (first_gid_index, link) = (address.index()?, address.link()?);
        let pd = ProtectionDomain::new(device)?;
        let pool = Pool::new(&pd, &address)?;
        let router = Router::new(settings.index_bits)?;
        let vectors = shared.vectors.clone();
        let cqs = CqPool::new(pd, lane_size, router.clone(), vectors, quota.clone())?;
        let serial = NEXT_SERIAL.fetch_add(1, Relaxed);
        let endpoint = Endpoint {
            serial,
            record: JobRecord::new(&shared.history, serial, &address)?,
            cqs,
            lanes: shared.lanes.clone(),
            address,
            lid: Atomic::new(link.lid),
            link,
            loc_addr,
            key: id.key,
            quota,
            settings,
            lane_size,
            router,
        };
        let endpoint = Arc::new(endpoint, GFP_KERNEL_ACCOUNT)?;
        let job = pin_init!(Self {
            connections <- new_mutex!(Connections::default()),
            port <- new_mutex!(endpoint.address.is_usable().then_some((first_gid_index, link.lid))),
            first_gid_index,
            id,
            endpoint,
            pool,
            table: shared.table.clone(),
            _charges: charges,
        });
        Ok(Arc::pin_init(job, GFP_KERNEL_ACCOUNT)?)
    }

    /// The writes that a connection can have in flight. A lane's limit may allow fewer than asked.
    pub(crate) fn q_depth(&self) -> u32 {
        let most = self.endpoint.lane_size.writes() * u32::from(self.endpoint.settings.num_conn);
        most.min(self.endpoint.settings.q_depth)
    }

    /// Its connections, as they are now.
    pub(crate) fn connections(&self) -> Result<KVVec<Shared<Connection>>> {
        let entries = &self.connections.lock().entries;
        collect(entries.values().map(|entry| entry.connection.clone()))
    }

    /// Finds or makes the connection to `peer`. `EEXIST` if it exists with other attributes.
    pub(crate) fn get_connection(
        this: &Arc<Self>,
        peer: Peer,
        reclaimer: Reclaimer<'_>,
    ) -> ExtResult<ConnectionRef> {
        let connections = &mut *this.connections.lock();
        let newest = (peer.id(), Reverse(u64::MAX));
        let mut cursor = connections.entries.cursor_lower_bound_mut(&newest);
        let connection = match cursor.as_mut().map(|cursor| cursor.current_mut()) {
            Some(((id, _), entry)) if *id == peer.id() && entry.is_current() => {
                peer.check_same(&entry.connection.peer)?;
                entry.holders += 1;
                entry.connection.clone()
            }
            _ => this
                .add(connections, peer, reclaimer)
                .map_err(|error| error.with_errno(ENOMEM))?,
        };
        Ok(ConnectionRef {
            job: this.clone(),
            connection,
        })
    }

    fn add(
        &self,
        connections: &mut Connections,
        peer: Peer,
        reclaimer: Reclaimer<'_>,
    ) -> ExtResult<Shared<Connection>> {
        connections.last_conn_handle += 1;
        let connection = Connection::new(
            &self.endpoint,
            peer,
            connections.last_conn_handle,
            reclaimer,
        )?;
        let entry = Entry {
            connection: connection.clone(),
            holders: 1,
            kept: false,
            table_entry: Some(ConnectionTable::insert(&self.table, &connection)?),
        };
        let entries = &mut connections.entries;
        entries.try_create_and_insert(key_of(&connection), entry, GFP_KERNEL_ACCOUNT)?;
        Ok(connection)
    }

    /// Closes those that have failed and that no file holds, or else `all`.
    pub(crate) fn close_connections(&self, all: bool) {
        let entries = &mut self.connections.lock().entries;
        let mut next = entries.cursor_front_mut();
        while let Some(cursor) = next {
            next = match !all && cursor.current().1.is_wanted() {
                true => cursor.move_next(),
                false => cursor.remove_current().0,
            };
        }
    }

    /// Tells the lanes what has become of the port, its GID, its LID and its P_Keys.
    pub(crate) fn check_port(&self) {
        let (endpoint, address) = (&self.endpoint, &self.endpoint.address);
        // Asking a RoCE port for its link takes the RTNL.
        if let Some(Ok(link)) = (!address.is_roce()).then(|| address.link()) {
            endpoint.lid.store(link.lid, Relaxed);
        }
        let index = address.index().ok().filter(|_| address.is_usable());
        let now = index.map(|index| (index, endpoint.lid.load(Relaxed)));
        let before = core::mem::replace(&mut *self.port.lock(), now);
        if before != now || !address.is_roce() {
            let changed = |state: Option<_>| before != now && state.is_some();
            endpoint
                .lanes
                .port_changed(endpoint.serial, changed(before), changed(now));
        }
    }
}

/// Whether the caller's network namespace may use `address`.
///
/// In the RDMA core's default mode every namespace sees every device, so the GID decides.
pub(crate) fn is_in_callers_namespace(address: &Address) -> bool {
    let interface = address.interface();
    interface.is_none_or(|interface| interface.namespace == NetNamespace::current())
}

/// One file's claim on a connection. Dropping sleeps, and closes it unless it is still wanted.
pub(crate) struct ConnectionRef {
    job: Arc<Job>,
    pub(crate) connection: Shared<Connection>,
}

impl ConnectionRef {
    fn with_entry(&self, change: impl FnOnce(&mut Entry)) {
        let (key, entries) = (
            key_of(&self.connection),
            &mut self.job.connections.lock().entries,
        );
        if let Some(entry) = entries.get_mut(&key) {
            change(entry);
            if !entry.is_wanted() {
                entries.remove(&key);
            }
        }
    }

    /// Has the connection outlast its files, until it is released or the job ends.
    pub(crate) fn leave_to_job(&self) {
        self.with_entry(|entry| entry.kept = true);
    }

    /// Lets go, so that the connection closes with its last handle. If it has failed, the next file
    /// that asks for its peer gets a new one, without waiting for the other holders.
    pub(crate) fn release(self) {
        self.with_entry(|entry| {
            entry.kept = false;
            entry.table_entry.take_if(|_| self.connection.has_failed());
        });
    }
}

impl Drop for ConnectionRef {
    fn drop(&mut self) {
        self.with_entry(|entry| entry.holders -= 1);
    }
}
