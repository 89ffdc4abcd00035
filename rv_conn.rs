// SPDX-License-Identifier: GPL-2.0

//! A job's connection to one peer: a few lanes, each of which connects and recovers by itself.

mod cause;
mod cm_events;
mod endpoint;
mod events;
mod executor;
mod handshake;
mod health;
mod lane;
mod machine;
mod peer;
mod stats;
mod table;
mod wire;

pub(crate) use cause::Cause;
pub(crate) use endpoint::{Endpoint, Settings};
pub(crate) use events::State;
pub(crate) use lane::LaneList;
pub(crate) use peer::{GlobalRoute, Peer, PeerId};
pub(crate) use stats::LaneStats;
pub(crate) use table::{ConnectionTable, TableEntry};
pub(crate) use wire::{JobKey, Role};

use crate::{
    abstractions::{actor::Actor, rdma::path::Path, rv::trace::LaneId, shared::Shared},
    rv_error::ExtResult,
    rv_mr_cache::Reclaimer,
    rv_rdma::{Channels, TrafficCounters},
};
use health::Health;
use kernel::{
    prelude::*,
    sync::{new_spinlock, Arc, SpinLock},
};
use lane::{Inputs, Lane};

/// A connection. Dropping sleeps. Its lanes live on until it is closed or dropped, and drained.
pub(crate) struct Connection {
    /// Where writes are posted.
    pub(crate) channels: Channels,
    lanes: KVec<Actor<Lane>>,
    /// What the first CONN_CONNECT gave.
    path: Pin<KBox<SpinLock<Option<Path>>>>,
    pub(crate) peer: Peer,
    pub(crate) role: Role,
    /// What its events carry.
    pub(crate) conn_handle: u64,
    endpoint: Arc<Endpoint>,
}

impl Connection {
    /// Makes the lanes and their first QPs. Nothing is sent.
    pub(crate) fn new(
        endpoint: &Arc<Endpoint>,
        peer: Peer,
        conn_handle: u64,
        reclaimer: Reclaimer<'_>,
    ) -> ExtResult<Shared<Self>> {
        let count = endpoint.settings.num_conn;
        let mut this = Self {
            channels: Channels::with_capacity(count.into())?,
            lanes: KVec::with_capacity(count.into(), GFP_KERNEL_ACCOUNT)?,
            path: KBox::pin_init(new_spinlock!(None), GFP_KERNEL_ACCOUNT)?,
            peer,
            role: peer.local_role(endpoint).ok_or(EINVAL)?,
            conn_handle,
            endpoint: endpoint.clone(),
        };
        let health = Health::new()?;
        for index in 0..count {
            let job = endpoint.serial;
            let id = LaneId {
                job,
                conn_handle,
                index,
            };
            let object = reclaimer.charge_object(endpoint.address.device())?;
            let (lane, channel) = Lane::start(endpoint, peer.id(), this.role, id, &health, object)?;
            this.lanes.push_within_capacity(lane).map_err(Error::from)?;
            this.channels.push(channel)?;
        }
        Ok(Shared::new(this)?)
    }

    /// Records the path, and has a client connect. The first path stands: `EEXIST` if this one
    /// contradicts it.
    pub(crate) fn connect(&self, path: Path) -> ExtResult {
        let mut recorded = self.path.lock();
        let before = *recorded;
        recorded.get_or_insert(path);
        drop(recorded);
        match before {
            Some(before) => peer::check_can_share(&path, &before)?,
            None if self.role == Role::Client => self.tell_lanes(|inputs| inputs.path = Some(path)),
            _ => {}
        }
        Ok(())
    }

    /// Whether all lanes are or have been connected. The first that has not been, or has failed
    /// for good, decides: the latter gives `EIO`.
    pub(crate) fn is_connected(&self) -> Result<bool> {
        let mut counts = self.channels.iter().map(|channel| channel.conn_count(None));
        let first = counts.find(|count| !matches!(count, Ok(1..)));
        first.map_or(Ok(true), |count| count.map(|_| false))
    }

    /// Whether any lane has failed for good.
    pub(crate) fn has_failed(&self) -> bool {
        self.channels.iter().any(|c| c.conn_count(None).is_err())
    }

    /// A copy of each lane's state and counters.
    pub(crate) fn lane_stats(&self) -> impl Iterator<Item = (LaneStats, TrafficCounters)> + '_ {
        let stats = self.lanes.iter().map(|lane| *lane.stats.lock());
        stats.zip(self.channels.iter().map(|channel| channel.counters()))
    }

    /// Adds what it has carried to its job's record. Sleeps.
    pub(crate) fn record_traffic(&self) {
        self.endpoint.record.connection_closed(|total| {
            for lane in self.channels.iter().map(|channel| channel.counters()) {
                total.writes_sent += lane.writes.posted;
                total.writes_failed += lane.writes.failed;
                total.writes_received += lane.writes_received;
                total.bytes_sent = total.bytes_sent.wrapping_add(lane.bytes_posted);
                total.bytes_received = total.bytes_received.wrapping_add(lane.bytes_received);
            }
        });
    }

    /// Has the lanes end, in the background, once their writes have completed.
    pub(crate) fn close(&self) {
        self.tell_lanes(|inputs| inputs.released = true);
    }

    fn tell_lanes(&self, write: impl Fn(&mut Inputs)) {
        self.lanes.iter().for_each(|lane| Lane::tell(lane, &write));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}
