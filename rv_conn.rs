// SPDX-License-Identifier: GPL-2.0

//! A job's connection to one peer: a few lanes, each of which connects and recovers by itself.

mod cause;
mod directory;
mod endpoint;
mod executor;
mod handshake;
mod lane;
mod machine;
mod mailbox;
mod peer;
mod record;
mod status;
mod wire;

pub(crate) use cause::Cause;
pub(crate) use directory::{Directory, Listing};
pub(crate) use endpoint::{Endpoint, Settings};
pub(crate) use peer::{GlobalRoute, Peer, PeerId};
pub(crate) use record::History;
pub(crate) use status::Totals;
pub(crate) use wire::JobKey;

use crate::{
    abstractions::{actor::Actor, rdma::path::Path},
    rv_rdma::Link,
};
use kernel::{
    prelude::*,
    sync::{new_spinlock, Arc, SpinLock},
};
use lane::Lane;
use wire::Role;

/// A connection. Dropping sleeps. Its lanes live on until it is closed or dropped, and drained.
pub(crate) struct Connection {
    link: Link,
    lanes: KVec<Actor<Lane>>,
    /// What the first CONN_CONNECT gave.
    path: Pin<KBox<SpinLock<Option<Path>>>>,
    peer: Peer,
    role: Role,
    conn_handle: u64,
    endpoint: Arc<Endpoint>,
}

impl Connection {
    /// Makes the lanes and their first QPs. Nothing is sent. Its events will carry `conn_handle`.
    pub(crate) fn new(endpoint: &Arc<Endpoint>, peer: Peer, conn_handle: u64) -> Result<Arc<Self>> {
        let role = peer.local_role(endpoint).ok_or(EINVAL)?;
        let count = endpoint.settings.num_conn;
        let mut lanes = KVec::with_capacity(count.into(), GFP_KERNEL_ACCOUNT)?;
        let mut channels = KVec::with_capacity(count.into(), GFP_KERNEL_ACCOUNT)?;
        let mut executors = KVec::with_capacity(count.into(), GFP_KERNEL_ACCOUNT)?;
        for index in 0..count {
            let (lane, executor) = Lane::new(endpoint, peer.id(), role, index, conn_handle)?;
            channels.push_within_capacity(executor.channel().clone())?;
            lanes.push_within_capacity(lane)?;
            executors.push_within_capacity(executor)?;
        }
        let connection = Self {
            link: Link::new(channels),
            lanes,
            path: KBox::pin_init(new_spinlock!(None), GFP_KERNEL_ACCOUNT)?,
            peer,
            role,
            conn_handle,
            endpoint: endpoint.clone(),
        };
        let connection = Arc::new(connection, GFP_KERNEL_ACCOUNT)?;
        // A started lane keeps itself alive until it is closed, so nothing may fail after this.
        let lanes = connection.lanes.iter().zip(executors);
        lanes.for_each(|(lane, executor)| lane.start(executor));
        Ok(connection)
    }

    /// The peer, as CONN_CREATE described it.
    pub(crate) fn peer(&self) -> &Peer {
        &self.peer
    }

    /// What its events carry.
    pub(crate) fn conn_handle(&self) -> u64 {
        self.conn_handle
    }

    /// Where writes are posted.
    #[inline]
    pub(crate) fn link(&self) -> &Link {
        &self.link
    }

    /// Records the path, and has a client connect. `EEXIST` if another path has been recorded.
    pub(crate) fn connect(&self, path: Path) -> Result {
        let recorded = {
            let mut recorded = self.path.lock();
            let before = *recorded;
            recorded.get_or_insert(path);
            before
        };
        match recorded {
            Some(recorded) if recorded != path => return Err(EEXIST),
            None if self.role == Role::Client => self.tell_lanes(|mail| mail.path = Some(path)),
            _ => {}
        }
        Ok(())
    }

    /// Whether all lanes are or have been connected. The first that has not been, or has failed
    /// for good, decides: the latter gives `EIO`.
    pub(crate) fn is_connected(&self) -> Result<bool> {
        for channel in self.link.channels() {
            if channel.conn_count()? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether any lane has failed for good.
    pub(crate) fn has_failed(&self) -> bool {
        let mut channels = self.link.channels().iter();
        channels.any(|channel| channel.conn_count().is_err())
    }

    /// Adds the counters of one lane, or of all, to `totals`. `EINVAL` if there is no such lane.
    pub(crate) fn count_into(&self, totals: &mut Totals, only: Option<u8>) -> Result {
        if only.is_some_and(|index| usize::from(index) >= self.lanes.len()) {
            return Err(EINVAL);
        }
        let lanes = self.lanes.iter().zip(self.link.channels()).zip(0..);
        for ((lane, channel), _) in lanes.filter(|(_, index)| only.is_none_or(|o| o == *index)) {
            totals.add(self.role, lane.record(), channel);
        }
        Ok(())
    }

    /// Tells the lanes that their port or GID has gone, or come back.
    pub(crate) fn port_changed(&self, is_usable: bool) {
        self.tell_lanes(|mail| match is_usable {
            true => mail.port_up = true,
            false => mail.port_down = true,
        });
    }

    /// Fails every lane for good.
    pub(crate) fn fail(&self, cause: Cause) {
        self.tell_lanes(|mail| mail.fatal = Some(cause));
    }

    /// Has the lanes end, in the background, once their writes have completed.
    pub(crate) fn close(&self) {
        self.tell_lanes(|mail| mail.close = true);
    }

    fn tell_lanes(&self, write: impl Fn(&mut mailbox::Mail)) {
        self.lanes.iter().for_each(|lane| Lane::tell(lane, &write));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}
