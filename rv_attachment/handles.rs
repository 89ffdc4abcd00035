// SPDX-License-Identifier: GPL-2.0

//! A file's handles for connections.

use crate::{
    abstractions::shared::Shared,
    rv_conn::{Connection, Peer, PeerId},
    rv_error::{ExtResult, Obstacle},
    rv_job::{ConnectionRef, Job},
    rv_mr_cache::Reclaimer,
    rv_table::{Storage, Table},
};
use core::mem::take;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{new_mutex, new_spinlock, Arc, Mutex, SpinLock},
};

/// The most handles of one file.
const MAX_HANDLES: usize = 1 << 14;

#[derive(Default)]
struct Refs {
    by_peer: RBTree<PeerId, ConnectionRef>,
    count: usize,
}

/// The same connections twice: by handle for the data path, and by peer with what keeps them open.
#[pin_data]
pub(crate) struct Handles {
    /// Changed only under `refs`.
    #[pin]
    table: SpinLock<Table<Shared<Connection>>>,
    #[pin]
    refs: Mutex<Refs>,
}

impl Handles {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            table <- new_spinlock!(Table::default()),
            refs <- new_mutex!(Refs::default()),
        })
    }

    /// The connection that `handle` names. `EINVAL` if it is unknown.
    #[inline]
    pub(crate) fn get(&self, handle: u64) -> Result<Shared<Connection>> {
        Ok(self.table.lock().find(handle).ok_or(EINVAL)?.1.clone())
    }

    /// Runs `work` on each connection.
    pub(crate) fn for_each(&self, mut work: impl FnMut(&Connection)) {
        self.refs
            .lock()
            .by_peer
            .values()
            .for_each(|r| work(&r.connection));
    }

    /// Makes a handle for the connection of `job` to `peer`. Returns it, and the `conn_handle`.
    pub(crate) fn create(
        &self,
        job: &Arc<Job>,
        peer: Peer,
        reclaimer: Reclaimer<'_>,
    ) -> ExtResult<(u64, u64)> {
        let mut refs = self.refs.lock();
        if refs.by_peer.get(&peer.id()).is_some() {
            let message = "the file already has a handle for this peer";
            return Err(Obstacle::State.error(EBUSY, message));
        }
        if refs.count == MAX_HANDLES {
            let error = Obstacle::OwnLimit.error(ENOMEM, "the file would have too many handles");
            return Err(error.above(MAX_HANDLES + 1, MAX_HANDLES));
        }
        let node = RBTreeNodeReservation::new(GFP_KERNEL_ACCOUNT)?;
        let storage_needed = self.table.lock().storage_needed();
        if let Some(slots) = storage_needed {
            let storage = Storage::new(slots)?;
            let _left_over = self.table.lock().grow(storage);
        }
        let reference = Job::get_connection(job, peer, reclaimer)?;
        let inserted = self.table.lock().insert(reference.connection.clone());
        let (handle, _) = inserted.map_err(|_| ENOMEM)?;
        let conn_handle = reference.connection.conn_handle;
        refs.by_peer.insert(node.into_node(peer.id(), reference));
        refs.count += 1;
        Ok((handle, conn_handle))
    }

    /// Destroys a handle. `EINVAL` if it is unknown.
    pub(crate) fn remove(&self, handle: u64) -> Result<ConnectionRef> {
        let mut refs = self.refs.lock();
        let mut table = self.table.lock();
        let (slot, _) = table.find(handle).ok_or(EINVAL)?;
        let connection = table.remove(slot).ok_or(EINVAL)?;
        drop(table);
        refs.count -= 1;
        refs.by_peer.remove(&connection.peer.id()).ok_or(EINVAL)
    }

    /// Destroys all handles, and leaves their connections to the job.
    pub(crate) fn close(&self) {
        let mut refs = self.refs.lock();
        let _table = take(&mut *self.table.lock());
        refs.by_peer.values().for_each(ConnectionRef::leave_to_job);
        *refs = Refs::default();
    }
}
