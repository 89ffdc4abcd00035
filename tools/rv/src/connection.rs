// SPDX-License-Identifier: GPL-2.0

//! Connections to remote ports.

use crate::{
    Endpoint, Errno, Error, Peer, Posted, Result,
    error::Doing,
    raw,
    sys::{RV_IOCTL_CONN_CONNECT, RV_IOCTL_CONN_CREATE, rv_conn_get_stats_params_out},
};
use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

/// Stands for a handle that the module has taken back, and may give out again.
const NO_HANDLE: u64 = u64::MAX;

/// Nothing wakes a process when a connection comes up.
const CONNECT_POLL_PERIOD: Duration = Duration::from_millis(1);

/// Names a connection in events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnectionId(pub(crate) u64);

impl From<ConnectionId> for u64 {
    fn from(id: ConnectionId) -> Self {
        id.0
    }
}

/// An endpoint's handle on its job's connection to one remote port. Dropping it
/// [releases](Connection::release) it.
pub struct Connection {
    pub(crate) endpoint: Endpoint,
    handle: AtomicU64,
    id: ConnectionId,
    peer: Peer,
}

impl Endpoint {
    /// Finds or creates the job's connection to `peer`, and sends nothing.
    ///
    /// An endpoint has one handle for each peer (`EBUSY`), and none for its own port (`EINVAL`).
    pub fn create_connection(&self, peer: &Peer) -> Result<Connection> {
        let params = raw::create_params(self.port(), peer);
        let refused = |errno| self.refused("create a connection", RV_IOCTL_CONN_CREATE, errno);
        let created = self.file().conn_create(params).map_err(refused)?;
        Ok(Connection {
            endpoint: self.clone(),
            handle: created.handle.into(),
            id: ConnectionId(created.conn_handle),
            peer: *peer,
        })
    }
}

impl Connection {
    /// What this connection's events carry.
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    /// The remote port.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Starts connecting, and does not wait.
    ///
    /// Both ends call this, each once it knows that the other has created its side: a request that
    /// comes too early fails the connection. After an error here, create the connection again.
    pub fn connect(&self) -> Result<()> {
        let path = raw::path_record(self.endpoint.port(), &self.peer);
        let result = self.file().conn_connect(self.handle(), path);
        result.map_err(|errno| {
            self.handle.store(NO_HANDLE, Relaxed);
            let endpoint = &self.endpoint;
            endpoint.refused("connect", RV_IOCTL_CONN_CONNECT, errno)
        })
    }

    /// Whether every lane has come up. Fails with `EIO` once one has failed for good.
    pub fn is_connected(&self) -> Result<bool> {
        self.file().conn_connected(self.handle()).doing("connect")
    }

    /// Waits for [`Connection::is_connected`], or fails with `ETIMEDOUT`.
    pub fn wait_connected(&self, timeout: Duration) -> Result<()> {
        let start = Instant::now();
        while !self.is_connected()? {
            if start.elapsed() >= timeout {
                return Err(Error::new("connect", Errno::ETIMEDOUT));
            }
            thread::sleep(CONNECT_POLL_PERIOD);
        }
        Ok(())
    }

    /// Whether the lane of a failed write has been connected again, or `EIO` if it never will be.
    ///
    /// From then on the write cannot arrive, and if it did arrive its event is in the peer's ring.
    pub fn has_recovered(&self, posted: Posted) -> Result<bool> {
        let count = self.file().conn_count(self.handle(), posted.lane);
        Ok(count.doing("recover a lane")? != posted.connection_count)
    }

    /// [`Connection::counters`], as the header's structure.
    pub fn stats(&self, lane: Option<u8>) -> Result<rv_conn_get_stats_params_out> {
        let stats = self.file().conn_stats(self.handle(), lane);
        stats.doing("read connection counters")
    }

    /// Gives the handle back. Writes in flight still end with their events.
    ///
    /// If the connection had failed, the next one created for this peer starts afresh. A module
    /// without `RV_CAP_CONN_RELEASE` gives `EINVAL`, and keeps the handle until the endpoint closes.
    pub fn release(mut self) -> Result<()> {
        self.give_back()
    }

    fn give_back(&mut self) -> Result<()> {
        match self.handle.swap(NO_HANDLE, Relaxed) {
            NO_HANDLE => Ok(()),
            handle => self.file().conn_release(handle),
        }
        .doing("release a connection")
    }

    pub(crate) fn handle(&self) -> u64 {
        self.handle.load(Relaxed)
    }

    fn file(&self) -> &raw::File {
        self.endpoint.file()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.give_back();
    }
}
