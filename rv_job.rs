// SPDX-License-Identifier: GPL-2.0

//! What the files of one job share on a port: a PD, a pool of MRs, and the connections.

use crate::{
    abstractions::{
        compat::not_supported,
        process::NetNamespace,
        rdma::{address::Address, cgroup::ObjectCharge, device::Device, pd::ProtectionDomain},
        shared::Shared,
    },
    rv_conn::{
        Connection, ConnectionTable, Endpoint, JobKey, LaneList, Peer, PeerId, Settings, TableEntry,
    },
    rv_log::limited,
    rv_mr_cache::Pool,
    rv_quota::{Charge, Resource, UserQuota},
    rv_rdma::{CqPool, LaneSize, Router, Vectors},
    rv_table::collect,
};
use core::cmp::Reverse;
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{
        atomic::{Atomic, AtomicFlag, Relaxed},
        new_mutex, Arc, Mutex,
    },
};

static NEXT_SERIAL: Atomic<u64> = Atomic::new(1);

/// What tells a job from the others on its device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JobId {
    pub(crate) uid: u32,
    pub(crate) port: u8,
    pub(crate) gid_index: u16,
    pub(crate) loc_addr: u32,
    pub(crate) key: JobKey,
}

/// What the jobs of a device share.
pub(crate) struct DeviceResources {
    pub(crate) table: Arc<ConnectionTable>,
    pub(crate) lanes: LaneList,
    pub(crate) vectors: Arc<Vectors>,
    pub(crate) device: Device,
}

/// Refuses a device on which a job would be unsafe, or could register nothing.
fn check_kernel_mode(device: &Device) -> Result {
    let obstacle = match device.limits() {
        _ if device.quirks().key_zero_reaches_all_memory => {
            "it would let peers write to all of memory"
        }
        limits if !limits.has_fast_reg => "it has no fast registration",
        limits if !limits.has_page_size => "it cannot register pages of this kernel's size",
        _ => return Ok(()),
    };
    limited!(pr_warn!("{device}: no KERNEL mode: {obstacle}\n"));
    Err(not_supported())
}

struct Entry {
    connection: Shared<Connection>,
    /// The files that have a handle for it.
    holders: usize,
    /// `None` once it has failed and been released, which makes way for a new one.
    table_entry: Option<TableEntry>,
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
    port_is_usable: AtomicFlag,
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
        settings: Settings,
        quota: UserQuota,
        shared: &DeviceResources,
    ) -> Result<Arc<Self>> {
        let device = address.device();
        check_kernel_mode(device)?;
        let charges = (quota.charge(Resource::Jobs, 1)?, ObjectCharge::new(device)?);
        let lane_size = LaneSize::new(settings.q_depth, settings.num_conn, device.limits());
        let pd = ProtectionDomain::new(device)?;
        let pool = Pool::new(&pd, &address)?;
        let router = Router::new(settings.index_bits)?;
        let vectors = shared.vectors.clone();
        let cqs = CqPool::new(pd, lane_size, router.clone(), vectors, quota.clone())?;
        let endpoint = Endpoint {
            serial: NEXT_SERIAL.fetch_add(1, Relaxed),
            cqs,
            lanes: shared.lanes.clone(),
            address,
            loc_addr: id.loc_addr,
            key: id.key,
            quota,
            settings,
            lane_size,
            router,
        };
        let endpoint = Arc::new(endpoint, GFP_KERNEL_ACCOUNT)?;
        let job = pin_init!(Self {
            connections <- new_mutex!(Connections::default()),
            port_is_usable: AtomicFlag::new(endpoint.address.is_usable()),
            id,
            endpoint,
            pool,
            table: shared.table.clone(),
            _charges: charges,
        });
        Arc::pin_init(job, GFP_KERNEL_ACCOUNT)
    }

    /// The writes that a connection can have in flight. The device may allow fewer than were asked.
    pub(crate) fn q_depth(&self) -> u32 {
        let most = self.endpoint.lane_size.writes * u32::from(self.endpoint.settings.num_conn);
        most.min(self.endpoint.settings.q_depth)
    }

    /// Its connections, as they are now.
    pub(crate) fn connections(&self) -> Result<KVVec<Shared<Connection>>> {
        let entries = &self.connections.lock().entries;
        collect(entries.values().map(|entry| entry.connection.clone()))
    }

    /// Finds or makes the connection to `peer`. `EEXIST` if it exists with other attributes.
    pub(crate) fn get_connection(this: &Arc<Self>, peer: Peer) -> Result<ConnectionRef> {
        let connections = &mut *this.connections.lock();
        let newest = (peer.id(), Reverse(u64::MAX));
        let mut cursor = connections.entries.cursor_lower_bound_mut(&newest);
        let connection = match cursor.as_mut().map(|cursor| cursor.current_mut()) {
            Some(((id, _), entry)) if *id == peer.id() && entry.table_entry.is_some() => {
                if entry.connection.peer != peer {
                    return Err(EEXIST);
                }
                entry.holders += 1;
                entry.connection.clone()
            }
            _ => this.add(connections, peer).map_err(|error| {
                if error != ENOMEM {
                    let (device, peer) = (this.endpoint.address.device(), peer.id());
                    limited!(pr_warn!(
                        "{device}: peer {peer}: cannot set up: {error:?}\n"
                    ));
                }
                ENOMEM
            })?,
        };
        Ok(ConnectionRef {
            job: this.clone(),
            connection,
        })
    }

    fn add(&self, connections: &mut Connections, peer: Peer) -> Result<Shared<Connection>> {
        connections.last_conn_handle += 1;
        let connection = Connection::new(&self.endpoint, peer, connections.last_conn_handle)?;
        let entry = Entry {
            connection: connection.clone(),
            holders: 1,
            table_entry: Some(ConnectionTable::insert(&self.table, &connection)?),
        };
        let entries = &mut connections.entries;
        entries.try_create_and_insert(key_of(&connection), entry, GFP_KERNEL_ACCOUNT)?;
        Ok(connection)
    }

    /// Tells the lanes if the port or the GID has gone or come back since the last call.
    pub(crate) fn check_port(&self) {
        let (endpoint, is_usable) = (&self.endpoint, self.endpoint.address.is_usable());
        if self.port_is_usable.xchg(is_usable, Relaxed) != is_usable {
            endpoint.lanes.port_changed(endpoint.serial, is_usable);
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

/// One file's claim on a connection, which is closed with the last. Dropping sleeps.
pub(crate) struct ConnectionRef {
    job: Arc<Job>,
    pub(crate) connection: Shared<Connection>,
}

impl ConnectionRef {
    /// Lets go. If the connection has failed, the next file that asks for its peer gets a new one,
    /// without waiting for the other holders.
    pub(crate) fn release(self) {
        let mut connections = self.job.connections.lock();
        let entry = connections.entries.get_mut(&key_of(&self.connection));
        if let Some(entry) = entry.filter(|_| self.connection.has_failed()) {
            entry.table_entry = None;
        }
    }
}

impl Drop for ConnectionRef {
    fn drop(&mut self) {
        let key = key_of(&self.connection);
        let entries = &mut self.job.connections.lock().entries;
        match entries.get_mut(&key) {
            Some(entry) if entry.holders > 1 => entry.holders -= 1,
            _ => {
                entries.remove(&key);
                self.connection.close();
            }
        }
    }
}
