// SPDX-License-Identifier: GPL-2.0

//! A device's listeners, and the table in which a REQ finds its lane.

use super::{
    handshake::InboundReq,
    lane::Lane,
    peer::{in_same_partition, Port},
    wire::{self, JobKey, Rej, RejReason, Req, Role},
    Cause, Connection,
};
use crate::{
    abstractions::{
        rdma::{
            address::{Gid, Interface},
            device::Device,
            listener::{self, Incoming, Listener, ReceivedReq},
            path::Path,
        },
        rv::trace,
        shared::Shared,
    },
    rv_error::{ExtResult, Obstacle},
    rv_log::limited,
};
use core::cmp::Reverse;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, Arc, Mutex,
    },
};

/// All that a REQ must have in common with a connection to be meant for it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Match {
    remote: Port,
    key: JobKey,
    uid: u32,
    local: Gid,
    interface: Option<Interface>,
    port: u32,
    service_id: u64,
}

/// A job's connections can match alike, if only their `rem_addr` differs. The newest wins.
type Key = (Match, Reverse<u64>);
type Connections = Mutex<RBTree<Key, Shared<Connection>>>;

/// The handler of one service ID.
struct Service {
    id: u64,
    connections: Arc<Connections>,
}

/// The connections of one device. Everything here sleeps.
#[pin_data]
pub(crate) struct ConnectionTable {
    /// Each with the number of server connections that need it. No REQ takes this lock, so
    /// a listener can be destroyed under it.
    #[pin]
    listeners: Mutex<RBTree<u64, (Listener<Service>, usize)>>,
    connections: Arc<Connections>,
    next_serial: Atomic<u64>,
    device: Device,
}

impl ConnectionTable {
    /// An empty table, which does not listen yet.
    pub(crate) fn new(device: &Device) -> Result<Arc<Self>> {
        let connections = Arc::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL)?;
        let table = pin_init!(Self {
            listeners <- new_mutex!(RBTree::new()),
            connections,
            next_serial: Atomic::new(0),
            device: device.clone(),
        });
        Arc::pin_init(table, GFP_KERNEL)
    }

    /// Lets REQs find `connection`, and listens for them if it is a server.
    pub(crate) fn insert(
        this: &Arc<Self>,
        connection: &Shared<Connection>,
    ) -> ExtResult<TableEntry> {
        let endpoint = &connection.endpoint;
        let wanted = Match {
            remote: connection.peer.id().port,
            key: endpoint.key,
            uid: endpoint.quota.uid(),
            local: endpoint.address.gid(),
            interface: endpoint.address.interface(),
            port: endpoint.address.port(),
            service_id: endpoint.settings.service_id,
        };
        let key = (wanted, Reverse(this.next_serial.fetch_add(1, Relaxed)));
        let node = RBTreeNodeReservation::new(GFP_KERNEL_ACCOUNT)?;
        let listens = connection.role == Role::Server;
        if listens {
            this.listen(wanted.service_id)?;
        }
        let node = node.into_node(key, connection.clone());
        this.connections.lock().insert(node);
        Ok(TableEntry {
            table: this.clone(),
            key,
            listens,
        })
    }

    fn listen(&self, id: u64) -> ExtResult {
        let mut listeners = self.listeners.lock();
        if let Some((_, users)) = listeners.get_mut(&id) {
            *users += 1;
            return Ok(());
        }
        let connections = self.connections.clone();
        let listener = Listener::new(&self.device, id, Service { id, connections });
        let listener = listener.map_err(|errno| match errno {
            EINVAL | EBUSY => {
                let message = "service_id is reserved, or something else listens on it";
                Obstacle::Argument.error(errno, message).value(id)
            }
            _ => errno.into(),
        })?;
        listeners.try_create_and_insert(id, (listener, 1), GFP_KERNEL_ACCOUNT)?;
        Ok(())
    }

    fn stop_listening(&self, id: u64) {
        let mut listeners = self.listeners.lock();
        match listeners.get_mut(&id) {
            Some((_, users @ 2..)) => *users -= 1,
            _ => drop(listeners.remove(&id)),
        }
    }
}

/// A connection's entry in a [`ConnectionTable`]. Dropping sleeps, and removes it.
pub(crate) struct TableEntry {
    table: Arc<ConnectionTable>,
    key: Key,
    listens: bool,
}

impl Drop for TableEntry {
    fn drop(&mut self) {
        self.table.connections.lock().remove(&self.key);
        if self.listens {
            self.table.stop_listening(self.key.0.service_id);
        }
    }
}

impl Service {
    fn find(&self, request: &ReceivedReq<'_>, req: &Req) -> Option<Shared<Connection>> {
        let path = &request.path;
        let connections = self.connections.lock();
        let wanted = |remote| Match {
            remote,
            key: req.job_key,
            uid: req.uid,
            local: path.local_gid,
            interface: request.interface,
            port: request.port,
            service_id: self.id,
        };
        let known_gid =
            |connection: &Connection| connection.path.lock().map(|path| path.remote_gid);
        let lookup = |remote| {
            let cursor = connections.cursor_lower_bound(&(wanted(remote), Reverse(u64::MAX)))?;
            let ((found, _), connection) = cursor.current();
            (*found == wanted(remote)).then_some(connection.clone())
        };
        // On InfiniBand a subnet manager can give a port another LID, even another peer's.
        let by_recorded_gid = || {
            let mut same_job = connections
                .iter()
                .filter(|((found, _), _)| *found == wanted(found.remote));
            let moved = same_job.find(|(_, c)| known_gid(c) == Some(path.remote_gid));
            moved.map(|(_, c)| c.clone())
        };
        match lookup(Port::Gid(path.remote_gid)).or_else(|| lookup(Port::Lid(path.remote_lid))) {
            Some(found) if known_gid(&found).is_none_or(|gid| gid == path.remote_gid) => {
                Some(found)
            }
            found if request.interface.is_some() => found,
            found => by_recorded_gid().or(found.filter(|c| c.is_connected() == Ok(false))),
        }
    }

    fn route<'a>(
        &self,
        request: &ReceivedReq<'_>,
        incoming: Incoming<'a>,
    ) -> Result<(), (Incoming<'a>, RejReason)> {
        let is_plain_rc = request.is_rc && !request.uses_srq && !request.has_alternate_path;
        let Some(req) = Req::decode(request.data).filter(|_| is_plain_rc) else {
            return Err((incoming, RejReason::InvalidReq));
        };
        let Some(connection) = self.find(request, &req) else {
            return Err((incoming, RejReason::NoLane));
        };
        let agreement = match wire::agree(connection.endpoint.offer(Default::default()), req.block)
        {
            Ok(agreement) => agreement,
            Err(mismatch) => {
                refuse(&connection, req.index, Cause::Mismatch(mismatch));
                return Err((incoming, RejReason::Mismatch));
            }
        };
        let Some(lane) = connection.lanes.get(usize::from(req.index)) else {
            return Err((incoming, RejReason::NoLane));
        };
        if !accepts_path(&connection, &request.path) {
            refuse(&connection, req.index, Cause::PathDiffers);
            return Err((incoming, RejReason::Mismatch));
        }
        Lane::offer(lane, incoming, |id| InboundReq {
            id,
            agreement,
            pkey: request.path.pkey,
            has_block: req.block.is_some(),
            rnr_retry_count: request.rnr_retry_count,
        })
    }
}

impl listener::Handler for Service {
    fn request(&self, request: &ReceivedReq<'_>, incoming: Incoming<'_>) {
        if let Err((incoming, reason)) = self.route(request, incoming) {
            trace::cm_refuse(fmt!("{}", request.path.remote_gid), fmt!("{reason:?}"));
            let _ = incoming.reject(reason.cm_code().into(), &Rej::encode(reason, false));
        }
    }
}

/// Logs why the peer of `connection` is refused.
///
/// The client gives up, so a server that it has never reached would wait for ever. If the reason
/// is one that both ends have stated, that server gives up too.
fn refuse(connection: &Connection, lane: u8, cause: Cause) {
    let (device, peer) = (connection.endpoint.address.device(), connection.peer.id());
    let job = &*connection.endpoint.record;
    limited!(pr_warn!(
        "{job}: {device}: peer {peer} lane {lane}: refused: {cause}\n"
    ));
    let mut channels = connection.channels.iter();
    let is_new = channels.all(|channel| channel.conn_count(None) == Ok(0));
    if is_new && matches!(cause, Cause::Mismatch(_)) {
        connection.tell_lanes(|inputs| inputs.fatal = Some(cause));
    }
}

/// Whether the path of a REQ agrees with CONN_CREATE and, if that has been called, CONN_CONNECT.
///
/// Two healthy nodes can differ in the rate, the MTU and the packet lifetime, so the client's hold,
/// unless its packets would not fit. The CM reports a hop limit of its own in place of the sender's.
fn accepts_path(connection: &Connection, path: &Path) -> bool {
    let agrees = |recorded: Path| {
        in_same_partition(&recorded, path)
            && path.mtu <= recorded.mtu.max(connection.endpoint.link.mtu)
    };
    path.is_valid()
        && connection.peer.has_service_of(path)
        && connection.path.lock().is_none_or(agrees)
}
