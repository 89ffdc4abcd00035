// SPDX-License-Identifier: GPL-2.0

//! A file's handles for connections.

use crate::{
    rv_conn::{Connection, Peer, PeerId},
    rv_job::{Hold, Job},
    rv_table::{Room, Table},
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
struct Holds {
    by_peer: RBTree<PeerId, Hold>,
    count: usize,
}

/// The same connections twice: by handle for the data path, and by peer with what keeps them open.
#[pin_data]
pub(super) struct Handles {
    /// Changed only under `holds`.
    #[pin]
    table: SpinLock<Table<Arc<Connection>>>,
    #[pin]
    holds: Mutex<Holds>,
}

impl Handles {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            table <- new_spinlock!(Table::default()),
            holds <- new_mutex!(Holds::default()),
        })
    }

    /// Runs `work`, which may not sleep, on a connection. `EINVAL` for an unknown handle.
    ///
    /// The handle is not released meanwhile.
    #[inline]
    pub(super) fn with<R>(
        &self,
        handle: u64,
        work: impl FnOnce(&Arc<Connection>) -> Result<R>,
    ) -> Result<R> {
        work(self.table.lock().find(handle).ok_or(EINVAL)?.1)
    }

    /// Runs `work` on each connection.
    pub(super) fn for_each(&self, mut work: impl FnMut(&Connection) -> Result) -> Result {
        let holds = self.holds.lock();
        let mut holds = holds.by_peer.values();
        holds.try_for_each(|hold| work(hold.connection()))
    }

    /// Makes a handle for the connection of `job` to `peer`. Returns it, and the `conn_handle`.
    pub(super) fn create(&self, job: &Arc<Job>, peer: Peer) -> Result<(u64, u64)> {
        let mut holds = self.holds.lock();
        if holds.by_peer.get(&peer.id()).is_some() {
            return Err(EBUSY);
        }
        if holds.count == MAX_HANDLES {
            return Err(ENOMEM);
        }
        let node = RBTreeNodeReservation::new(GFP_KERNEL_ACCOUNT)?;
        let room_needed = self.table.lock().room_needed();
        if let Some(slots) = room_needed {
            let room = Room::new(slots)?;
            let _left_over = self.table.lock().grow(room);
        }
        let hold = Job::hold(job, peer)?;
        let inserted = self.table.lock().insert(hold.connection().clone());
        let (handle, _) = inserted.map_err(|_| ENOMEM)?;
        let conn_handle = hold.connection().conn_handle();
        holds.by_peer.insert(node.into_node(peer.id(), hold));
        holds.count += 1;
        Ok((handle, conn_handle))
    }

    /// Destroys a handle. `EINVAL` if it is unknown.
    pub(super) fn remove(&self, handle: u64) -> Result<Hold> {
        let mut holds = self.holds.lock();
        let mut table = self.table.lock();
        let (slot, _) = table.find(handle).ok_or(EINVAL)?;
        let connection = table.remove(slot).ok_or(EINVAL)?;
        drop(table);
        holds.count -= 1;
        holds.by_peer.remove(&connection.peer().id()).ok_or(EINVAL)
    }

    /// Destroys all handles. No post is under way once this returns.
    pub(super) fn close(&self) {
        let mut holds = self.holds.lock();
        let _table = take(&mut *self.table.lock());
        *holds = Holds::default();
    }
}
