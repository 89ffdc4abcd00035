// SPDX-License-Identifier: GPL-2.0

//! What the files of one job share on a port: a PD, a pool of MRs, and the connections.

use crate::{
    abstractions::{
        process::NetNamespace,
        rdma::{address::Address, cgroup::ObjectCharge, pd::ProtectionDomain},
        shared::Shared,
    },
    rv_conn::{Cause, Connection, Directory, Endpoint, JobKey, Listing, Peer, PeerId, Settings},
    rv_log::limited,
    rv_mr_cache::Pool,
    rv_quota::{Account, Charge, Resource},
    rv_rdma::{CqPool, Router, Sender, Size, Vectors},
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

/// What tells a job from the others on its device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JobId {
    pub(crate) uid: u32,
    pub(crate) port: u8,
    pub(crate) gid_index: u16,
    pub(crate) loc_addr: u32,
    pub(crate) key: JobKey,
}

struct Entry {
    connection: Arc<Connection>,
    /// The files that have a handle for it.
    holders: usize,
    /// `None` once it has failed and been released, which makes way for a new one.
    listing: Option<Listing>,
}

/// A peer's connections, newest first.
type Key = (PeerId, Reverse<u64>);

fn key_of(connection: &Connection) -> Key {
    (connection.peer().id(), Reverse(connection.conn_handle()))
}

struct Connections {
    entries: RBTree<Key, Entry>,
    last_conn_handle: u64,
    port_is_usable: bool,
}

impl Connections {
    fn all(&self) -> impl Iterator<Item = &Connection> {
        self.entries.values().map(|entry| &*entry.connection)
    }
}

/// A job. Everything here sleeps.
#[pin_data]
pub(crate) struct Job {
    #[pin]
    connections: Mutex<Connections>,
    id: JobId,
    endpoint: Arc<Endpoint>,
    pool: Shared<Pool>,
    directory: Arc<Directory>,
    _charges: (Charge, ObjectCharge),
}

impl Job {
    /// Starts a job without files, for the calling process.
    pub(crate) fn new(
        id: JobId,
        address: Address,
        settings: Settings,
        account: Account,
        directory: &Arc<Directory>,
        vectors: &Arc<Vectors>,
    ) -> Result<Arc<Self>> {
        let device = address.device();
        let charges = (
            account.charge(Resource::Jobs, 1)?,
            ObjectCharge::new(device)?,
        );
        let lanes = u32::from(settings.num_conn);
        let writes = settings.q_depth.saturating_add(lanes).saturating_sub(1);
        let writes = writes.checked_div(lanes).ok_or(EINVAL)?;
        let lane_size = Size::new(writes, device.limits());
        let pd = ProtectionDomain::new(device).inspect_err(|_| {
            if let Some(obstacle) = device.kernel_domain_obstacle() {
                limited!(pr_warn!("{device}: no KERNEL mode: {obstacle}\n"));
            }
        })?;
        let pool = Pool::new(&pd, &address)?;
        let router = Router::new(settings.index_bits)?;
        let endpoint = Endpoint {
            serial: NEXT_SERIAL.fetch_add(1, Relaxed),
            queues: CqPool::new(
                pd,
                lane_size,
                router.clone(),
                vectors.clone(),
                account.clone(),
            )?,
            address,
            loc_addr: id.loc_addr,
            key: id.key,
            account,
            settings,
            lane_size,
            router,
        };
        let endpoint = Arc::new(endpoint, GFP_KERNEL_ACCOUNT)?;
        let job = pin_init!(Self {
            connections <- new_mutex!(Connections {
                entries: RBTree::new(),
                last_conn_handle: 0,
                port_is_usable: endpoint.address.is_usable(),
            }),
            id,
            endpoint,
            pool,
            directory: directory.clone(),
            _charges: charges,
        });
        Arc::pin_init(job, GFP_KERNEL_ACCOUNT)
    }

    /// What it was started with.
    pub(crate) fn id(&self) -> &JobId {
        &self.id
    }

    /// Its end of every connection.
    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Where its kernel MRs come from.
    pub(crate) fn pool(&self) -> &Shared<Pool> {
        &self.pool
    }

    /// The writes that a connection can have in flight. The device may allow fewer than were asked.
    pub(crate) fn q_depth(&self) -> u32 {
        let Settings {
            q_depth, num_conn, ..
        } = self.endpoint.settings;
        q_depth.min(self.endpoint.lane_size.writes() * u32::from(num_conn))
    }

    /// Its connections, as they are now.
    pub(crate) fn connections(&self) -> Result<KVVec<Arc<Connection>>> {
        let entries = &self.connections.lock().entries;
        collect(entries.values().map(|entry| entry.connection.clone()))
    }

    /// Finds or makes the connection to `peer`. `EEXIST` if it exists with other attributes.
    pub(crate) fn hold(this: &Arc<Self>, peer: Peer) -> Result<Hold> {
        let connections = &mut *this.connections.lock();
        let newest = (peer.id(), Reverse(u64::MAX));
        let mut cursor = connections.entries.cursor_lower_bound_mut(&newest);
        let connection = match cursor.as_mut().map(|cursor| cursor.current_mut()) {
            Some(((id, _), entry)) if *id == peer.id() && entry.listing.is_some() => {
                if *entry.connection.peer() != peer {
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
        Ok(Hold {
            job: this.clone(),
            connection,
        })
    }

    fn add(&self, connections: &mut Connections, peer: Peer) -> Result<Arc<Connection>> {
        connections.last_conn_handle += 1;
        let connection = Connection::new(&self.endpoint, peer, connections.last_conn_handle)?;
        let entry = Entry {
            connection: connection.clone(),
            holders: 1,
            listing: Some(Directory::list(&self.directory, &connection)?),
        };
        let entries = &mut connections.entries;
        entries.try_create_and_insert(key_of(&connection), entry, GFP_KERNEL_ACCOUNT)?;
        Ok(connection)
    }

    /// Tells the lanes if the port or the GID has gone or come back since the last call.
    pub(crate) fn check_port(&self) {
        let connections = &mut *self.connections.lock();
        let is_usable = self.endpoint.address.is_usable();
        if core::mem::replace(&mut connections.port_is_usable, is_usable) != is_usable {
            connections.all().for_each(|c| c.port_changed(is_usable));
        }
    }

    /// Fails every connection for good.
    pub(crate) fn fail(&self, cause: Cause) {
        self.connections.lock().all().for_each(|c| c.fail(cause));
    }

    /// Fails the QPs that have writes of `sender`. Their lanes recover for the other files.
    pub(crate) fn abandon_writes_of(&self, sender: &Shared<Sender>) {
        let connections = self.connections.lock();
        let channels = connections.all().flat_map(|c| c.link().channels());
        channels.for_each(|channel| channel.abandon_writes_of(sender));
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
pub(crate) struct Hold {
    job: Arc<Job>,
    connection: Arc<Connection>,
}

impl Hold {
    /// The connection.
    pub(crate) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    /// Lets go. If the connection has failed, the next file that asks for its peer gets a new one,
    /// without waiting for the other holders.
    pub(crate) fn release(self) {
        let mut connections = self.job.connections.lock();
        let entry = connections.entries.get_mut(&key_of(&self.connection));
        if let Some(entry) = entry.filter(|_| self.connection.has_failed()) {
            entry.listing = None;
        }
    }
}

impl Drop for Hold {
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
