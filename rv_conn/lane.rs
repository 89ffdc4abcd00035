// SPDX-License-Identifier: GPL-2.0

//! A lane as others see it: somewhere to leave mail. Its work item alone acts on that.

use super::{
    executor::{Executor, Progress},
    handshake::Context,
    machine::Machine,
    mailbox::{InboundReq, Mail, Mailbox},
    record::{Facts, Record},
    wire::{Agreement, RejReason, Role},
    Endpoint, PeerId,
};
use crate::abstractions::{
    actor::{Actor, Task},
    rdma::listener::Incoming,
    trace::LaneId,
};
use kernel::{
    prelude::*,
    sync::{new_mutex, new_spinlock, Arc, Mutex, SpinLock},
};

#[pin_data]
pub(super) struct Lane {
    #[pin]
    mail: SpinLock<Mail>,
    /// Refers back to the lane, which therefore lives until this has been closed.
    #[pin]
    executor: Mutex<Option<KBox<Executor>>>,
    record: Arc<Record>,
}

impl Lane {
    /// Makes a lane, and the executor to [`Self::start`] it with.
    pub(super) fn new(
        endpoint: &Arc<Endpoint>,
        peer: PeerId,
        role: Role,
        index: u8,
        conn_handle: u64,
    ) -> Result<(Actor<Self>, KBox<Executor>)> {
        let machine = Machine::new(role, endpoint.settings.recovery_time().is_some());
        let id = LaneId {
            job: endpoint.serial,
            conn_handle,
            index,
        };
        let record = Facts::record(id, machine.state())?;
        let lane = Actor::new(pin_init!(Self {
            mail <- new_spinlock!(Mail::default()),
            executor <- new_mutex!(None),
            record,
        }))?;
        let context = Context {
            endpoint: endpoint.clone(),
            peer,
            index,
            record: lane.record.clone(),
            waker: lane.waker(),
        };
        let executor = Executor::new(context, machine, id)?;
        Ok((lane, KBox::new(executor, GFP_KERNEL_ACCOUNT)?))
    }

    pub(super) fn start(&self, executor: KBox<Executor>) {
        *self.executor.lock() = Some(executor);
    }

    pub(super) fn record(&self) -> &Record {
        &self.record
    }

    /// Leaves news for the work item.
    pub(super) fn tell(this: &Actor<Self>, write: impl FnOnce(&mut Mail)) {
        write(&mut this.mail.lock());
        this.wake();
    }

    /// Hands the lane a REQ that matches it, or hands that back with the reason to reject it for.
    ///
    /// One that finds no memory, or the previous one still unread, is forgotten and comes again.
    pub(super) fn offer<'a>(
        this: &Actor<Self>,
        incoming: Incoming<'a>,
        agreement: Agreement,
        has_block: bool,
        rnr_retry_count: u8,
    ) -> Result<(), (Incoming<'a>, RejReason)> {
        let Ok(mailbox) = Mailbox::new(&this.record, this.waker()) else {
            return Ok(());
        };
        let mut mail = this.mail.lock();
        if mail.close {
            return Err((incoming, RejReason::NoLane));
        }
        if mail.req.is_none() {
            this.record
                .lock()
                .received(c"REQ", |stats| &mut stats.req_recv);
            mail.req = Some(InboundReq {
                id: incoming.adopt(mailbox),
                agreement,
                has_block,
                rnr_retry_count,
            });
            this.wake();
        }
        Ok(())
    }
}

impl Task for Lane {
    fn run(this: &Actor<Self>) {
        let mut slot = this.executor.lock();
        let Some(executor) = &mut *slot else {
            return;
        };
        match executor.run(&this.mail) {
            Progress::WaitFor(pause) => this.wake_after(pause),
            Progress::Idle => this.cancel_timer(),
            Progress::Closed => {
                this.cancel_timer();
                *slot = None;
            }
        }
    }
}
