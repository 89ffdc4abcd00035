// SPDX-License-Identifier: GPL-2.0

//! A lane as others see it: they leave it inputs, on which its work item alone acts.

use super::{
    cm_events::CmEvents,
    executor::Executor,
    handshake::InboundReq,
    health::Health,
    machine::Machine,
    stats::LaneStats,
    wire::{RejReason, Role},
    Cause, Endpoint, PeerId,
};
use crate::{
    abstractions::{
        actor::{Actor, Task, Waker},
        rdma::{
            cgroup::ObjectCharge,
            cm::{CmEventKind, ConnectionId},
            listener::Incoming,
            path::Path,
        },
        rv::trace::LaneId,
        shared::Shared,
    },
    rv_clock::now,
    rv_error::ExtResult,
    rv_rdma::Channel,
    rv_ring::Ring,
};
use kernel::{
    fmt,
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, new_spinlock, Arc, Mutex, SpinLock},
};

/// What others have told a lane. Nothing is queued, so nothing can be flooded.
#[derive(Default)]
pub(super) struct Inputs {
    pub(super) path: Option<Path>,
    pub(super) port_down: bool,
    pub(super) port_up: bool,
    pub(super) pkeys_changed: bool,
    pub(super) fatal: Option<Cause>,
    pub(super) req: Option<InboundReq>,
    /// Stays set, and keeps further REQs out.
    pub(super) released: bool,
}

/// Which lane this is, and how it is reached.
pub(super) struct Context {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) peer: PeerId,
    pub(super) id: LaneId,
    pub(super) stats: Arc<SpinLock<LaneStats>>,
    pub(super) health: Arc<Health>,
    pub(super) waker: Waker,
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (job, device) = (&*self.endpoint.record, self.endpoint.address.device());
        let (peer, lane) = (self.peer, self.id.index);
        f.write_fmt(fmt!("{job}: {device}: peer {peer} lane {lane}"))
    }
}

#[pin_data]
pub(super) struct Lane {
    #[pin]
    inputs: Mutex<Inputs>,
    /// Refers back to the lane, which therefore lives until this has been closed.
    #[pin]
    executor: Mutex<Option<KBox<Executor>>>,
    pub(super) stats: Arc<SpinLock<LaneStats>>,
}

impl Lane {
    /// Starts a lane with its first QP. It lives until it is told that it has been released.
    pub(super) fn start(
        endpoint: &Arc<Endpoint>,
        peer: PeerId,
        role: Role,
        id: LaneId,
        health: &Arc<Health>,
        object: ObjectCharge,
    ) -> ExtResult<(Actor<Self>, Shared<Channel>)> {
        let machine = Machine::new(role, endpoint.settings.recovery_time().is_some());
        let stats = new_spinlock!(LaneStats::new(id, machine.state()));
        let stats = Arc::pin_init(stats, GFP_KERNEL_ACCOUNT)?;
        let lane = Actor::new(pin_init!(Self {
            inputs <- new_mutex!(Inputs::default()),
            executor <- new_mutex!(None),
            stats,
        }))?;
        let context = Context {
            endpoint: endpoint.clone(),
            peer,
            id,
            stats: lane.stats.clone(),
            health: health.clone(),
            waker: lane.waker(),
        };
        let channel = Channel::new(
            endpoint.lane_size,
            endpoint.settings.index_bits,
            endpoint.settings.heartbeat_period().is_some(),
            id,
            lane.waker(),
        )?;
        let executor = KBox::new(
            Executor::new(context, machine, &channel, object)?,
            GFP_KERNEL_ACCOUNT,
        )?;
        let entry = (lane.clone(), channel.clone());
        endpoint
            .lanes
            .0
            .lock()
            .try_create_and_insert(id, entry, GFP_KERNEL_ACCOUNT)?;
        *lane.executor.lock() = Some(executor);
        Ok((lane, channel))
    }

    /// Changes the inputs, and wakes the work item.
    pub(super) fn tell(this: &Actor<Self>, write: impl FnOnce(&mut Inputs)) {
        write(&mut this.inputs.lock());
        this.wake();
    }

    /// Hands the lane a REQ that matches it, or hands that back with the reason to reject it for.
    ///
    /// One that finds no memory, or the previous one still unread, is forgotten and comes again.
    pub(super) fn offer<'a>(
        this: &Actor<Self>,
        incoming: Incoming<'a>,
        describe: impl FnOnce(ConnectionId<CmEvents>) -> InboundReq,
    ) -> Result<(), (Incoming<'a>, RejReason)> {
        let Ok(events) = CmEvents::new(&this.stats, this.waker()) else {
            return Ok(());
        };
        let mut inputs = this.inputs.lock();
        if inputs.released {
            return Err((incoming, RejReason::NoLane));
        }
        if inputs.req.is_none() {
            this.stats.lock().count_received(CmEventKind::Req);
            inputs.req = Some(describe(incoming.adopt(events)));
            this.wake();
        }
        Ok(())
    }
}

impl Task for Lane {
    fn run(this: &Actor<Self>) {
        let mut executor = this.executor.lock();
        match (*executor).as_mut().and_then(|e| e.run(&this.inputs)) {
            Some(due) => this.wake_after(due - now()),
            None => this.cancel_timer(),
        }
        drop(executor.take_if(|executor| executor.is_closed()));
    }
}

type LaneTree = RBTree<LaneId, (Actor<Lane>, Shared<Channel>)>;

/// All lanes of a device, those that are closing included. Everything here sleeps.
#[derive(Clone)]
pub(crate) struct LaneList(Arc<Mutex<LaneTree>>);

impl LaneList {
    /// An empty list.
    pub(crate) fn new() -> Result<Self> {
        Arc::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL).map(Self)
    }

    pub(super) fn remove(&self, id: LaneId) {
        self.0.lock().remove(&id);
    }

    /// Fails every lane for good.
    pub(crate) fn fail(&self, cause: Cause) {
        for (lane, _) in self.0.lock().values() {
            Lane::tell(lane, |inputs| inputs.fatal = Some(cause));
        }
    }

    /// Tells the lanes of a job that the address which they used has gone, that there is one to
    /// use, or both. With neither, they look whether their P_Keys have moved.
    pub(crate) fn port_changed(&self, job: u64, went_down: bool, came_up: bool) {
        for (_, (lane, _)) in self.0.lock().iter().filter(|(id, _)| id.job == job) {
            Lane::tell(lane, |inputs| {
                inputs.port_down |= went_down;
                inputs.port_up |= came_up;
                inputs.pkeys_changed = true;
            });
        }
    }

    /// Ends the writes of the file with `ring` that no QP has yet.
    pub(crate) fn take_back_writes_of(&self, ring: &Actor<Ring>) {
        for (_, channel) in self.0.lock().values() {
            channel.take_back_writes_of(ring);
        }
    }

    /// Fails the QPs that have writes of the file with `ring`. They recover for the other files.
    pub(crate) fn abandon_writes_of(&self, ring: &Actor<Ring>) {
        for (_, channel) in self.0.lock().values() {
            channel.abandon_writes_of(ring);
        }
    }
}
