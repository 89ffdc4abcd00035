// SPDX-License-Identifier: GPL-2.0

//! Gathers a lane's events for its machine, and carries out the actions. It decides nothing.
//!
//! It keeps the contract at the top of `machine.rs`. Events are read from what the lane holds
//! now, so those of a QP, CM ID or lookup that it has given up cannot reach the machine.

use super::{
    cm_events::CausedEvent,
    events::{Action, Condition, Event, State, Timer},
    handshake::Handshake,
    lane::{Context, Inputs},
    machine::Machine,
    Cause,
};
use crate::{
    abstractions::{
        rdma::{cgroup::ObjectCharge, qp::QueuePair},
        shared::Shared,
    },
    rv_clock::now,
    rv_error::ExtResult,
    rv_log::limited,
    rv_quota::{Charge, Resource},
    rv_rdma::{Channel, CqPool, CqReservation},
};
use core::mem::take;
use kernel::{prelude::*, sync::Mutex, time::Delta};

/// All that a lane owns. Everything here sleeps.
pub(super) struct Executor {
    machine: Machine,
    handshake: Handshake,
    qp: Option<QueuePair>,
    /// The driver has refused to flush it.
    flush_refused: bool,
    cq: CqReservation,
    channel: Shared<Channel>,
    /// When each of [`Timer::ALL`] is due.
    timers: [Option<Delta>; Timer::ALL.len()],
    _charges: (Charge, ObjectCharge),
}

impl Executor {
    /// Makes the lane's first QP.
    pub(super) fn new(
        context: Context,
        machine: Machine,
        channel: &Shared<Channel>,
        object: ObjectCharge,
    ) -> ExtResult<Self> {
        let endpoint = &context.endpoint;
        let charges = (endpoint.quota.charge(Resource::Lanes, 1)?, object);
        let cq = CqPool::reserve(&endpoint.cqs, channel)?;
        Ok(Self {
            machine,
            qp: Some(cq.create_qp()?),
            flush_refused: false,
            handshake: Handshake::new(context),
            cq,
            channel: channel.clone(),
            timers: Default::default(),
            _charges: charges,
        })
    }

    /// Handles all that has happened. Returns when the next timer is due, if one runs.
    pub(super) fn run(&mut self, inputs: &Mutex<Inputs>) -> Option<Delta> {
        self.channel.resume_receiving();
        if self.channel.take_early_data() {
            self.handshake.notify_established();
        }
        while let Some(event) = self.next_event(inputs) {
            self.feed(event);
        }
        self.channel.flush_waiting(|| self.cq.is_drained());
        self.update_timers();
        self.timers.into_iter().flatten().min()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.machine.state() == State::Closed
    }

    /// What the peer said comes first, since it explains the QP failure that often follows it.
    fn next_event(&mut self, inputs: &Mutex<Inputs>) -> Option<CausedEvent> {
        self.handshake
            .next_event()
            .or_else(|| self.next_input(inputs))
            .or_else(|| self.next_req(inputs))
            .or_else(|| self.next_condition(inputs))
            .or_else(|| self.next_timer())
    }

    fn next_input(&mut self, inputs: &Mutex<Inputs>) -> Option<CausedEvent> {
        let mut inputs = inputs.lock();
        if take(&mut inputs.pkeys_changed) && self.handshake.has_lost_pkey() {
            (inputs.port_down, inputs.port_up) = (true, true);
        }
        if let Some(cause) = inputs.fatal.take() {
            Some((Event::Fatal, Some(cause)))
        } else if take(&mut inputs.port_down) {
            Some((Event::PortDown, Some(Cause::PortDown)))
        } else if take(&mut inputs.port_up) {
            Some((Event::PortUp, None))
        } else {
            self.handshake.path = Some(inputs.path.take()?);
            Some((Event::Connect, None))
        }
    }

    fn next_req(&mut self, inputs: &Mutex<Inputs>) -> Option<CausedEvent> {
        let req = inputs.lock().req.take()?;
        self.handshake.set_pending(req);
        let is_connected = self.machine.state() == State::Connected;
        Some((Event::Req, is_connected.then_some(Cause::PeerReconnects)))
    }

    fn next_condition(&self, inputs: &Mutex<Inputs>) -> Option<CausedEvent> {
        let (channel, backlog) = (&self.channel, self.channel.backlog());
        let qp_failure = || {
            let has_event = self.qp.as_ref().is_some_and(QueuePair::has_failed);
            let fault = channel.fault().map(Cause::Fault);
            fault.or(has_event.then_some(Cause::QpEvent))
        };
        let holds = |condition| match condition {
            Condition::CqFailed => self.cq.has_failed(),
            Condition::QpFailed => qp_failure().is_some(),
            Condition::PortCanSend => self.handshake.context.endpoint.can_send(),
            Condition::SendsEnded => !channel.has_writes(),
            Condition::Flushed { events_held } => {
                self.cq.is_drained() && backlog.is_empty() != events_held
            }
            Condition::FlushRefused => self.flush_refused,
            Condition::EventsInRings => backlog.has_passed_barrier(),
            Condition::BackedUp(now) => backlog.is_backed_up() == now,
            // A REQ that came just before is answered first. None can come after.
            Condition::Released => matches!(
                *inputs.lock(),
                Inputs {
                    released: true,
                    req: None,
                    ..
                }
            ),
        };
        let mut all = Condition::ALL.into_iter();
        let condition = all.find(|c| self.machine.awaits(*c) && holds(*c))?;
        let cause = match condition {
            Condition::CqFailed => Some(Cause::CqFailed),
            Condition::QpFailed => qp_failure(),
            _ => None,
        };
        Some((Event::Met(condition), cause))
    }

    fn next_timer(&mut self) -> Option<CausedEvent> {
        let mut timers = Timer::ALL.into_iter().zip(&mut self.timers);
        let timer =
            timers.find_map(|(timer, due)| due.take_if(|due| *due <= now()).map(|_| timer))?;
        let cause = match timer {
            Timer::Deadline => Some(Cause::Deadline),
            Timer::Flush | Timer::RefusedFlush => Some(Cause::FlushTimeout),
            _ => None,
        };
        Some((Event::Expired(timer), cause))
    }

    fn update_timers(&mut self) {
        let settings = &self.handshake.context.endpoint.settings;
        let length = |timer| match (timer, self.machine.state()) {
            (Timer::Deadline, _) => settings.recovery_time(),
            (Timer::Delay, State::Delay { ms }) => Some(Delta::from_millis(ms.into())),
            (Timer::Delay, _) => None,
            // An accepted write must end even if its peer dies, and the job wants no heartbeats.
            (Timer::Heartbeat, _) => settings.heartbeat_period().or_else(|| {
                self.channel
                    .waits_for_grant()
                    .then_some(Delta::from_secs(1))
            }),
            (Timer::Finish | Timer::Linger, _) => Some(Delta::from_secs(5)),
            (Timer::Flush, _) => Some(Delta::from_secs(10)),
            (Timer::RefusedFlush, _) => Some(Delta::from_millis(500)),
            // Without a limit it runs too, since `stall_timeout` may be written meanwhile.
            (Timer::Stall, _) => settings.stall_limit().or(Some(Delta::from_secs(1))),
            (Timer::StallRecheck, _) => Some(Delta::from_millis(200)),
            (Timer::PortRecheck, _) => Some(Delta::from_millis(100)),
        };
        for (timer, due) in Timer::ALL.into_iter().zip(&mut self.timers) {
            *due = match self.machine.runs(timer) {
                true => due.or_else(|| Some(now() + length(timer)?)),
                false => None,
            };
        }
    }

    fn feed(&mut self, (mut event, mut cause): CausedEvent) {
        loop {
            let mut actions = self.machine.step(event).iter();
            self.update_timers();
            let state = self.machine.state();
            let context = &self.handshake.context;
            let turn = context.stats.lock().enter(context, state, cause);
            // First, so that a rank which exits on the news leaves it in its job's history.
            turn.inspect(|turn| turn.report(context));
            if state.is_final() {
                self.channel.fail();
            }
            match actions.find_map(|action| Some((action, self.perform(action).err()?))) {
                Some((action, failure)) => (event, cause) = (Event::Failed(action), Some(failure)),
                None => break,
            }
        }
        self.machine.commit(self.handshake.peer_keeps_barrier());
        self.update_timers();
    }

    fn perform(&mut self, action: Action) -> Result<(), Cause> {
        let local = |step| move |error| Cause::Local(step, error);
        let handshake = &mut self.handshake;
        let (qp, channel) = (self.qp.as_ref().ok_or(EINVAL), &self.channel);
        match action {
            Action::StartLookup { timeout_ms } => {
                handshake.start_lookup(timeout_ms).map_err(Cause::NoRoute)?;
            }
            Action::CancelLookup => handshake.cancel_lookup(),
            Action::SendReq => qp.and_then(|qp| handshake.send_req(qp, channel)).map_err(
                |error| match handshake.missing_pkey() {
                    Some(pkey) => Cause::NoPkey(pkey),
                    None => Cause::Local("send a request", error),
                },
            )?,
            Action::AcceptReq => qp
                .and_then(|qp| handshake.accept_req(qp, channel))
                .map_err(local("accept the request"))?,
            Action::AcceptRep => qp
                .and_then(|qp| handshake.accept_rep(qp, channel))
                .map_err(local("accept the reply"))?,
            Action::ReadyToSend => qp
                .and_then(|qp| handshake.ready_to_send(qp))
                .map_err(local("make the QP ready to send"))?,
            Action::RejectReq(reason, recoverable) => handshake.reject_req(reason, recoverable),
            Action::DropReq => handshake.drop_req(),
            Action::SendRej(reason, recoverable) => handshake.send_rej(reason, recoverable),
            Action::SendDreq(reason, recoverable) => handshake.send_dreq(reason, recoverable),
            Action::SendDrep => handshake.send_drep(),
            Action::DestroyId => handshake.destroy_id(),
            Action::Open => handshake.open(channel),
            Action::SendHeartbeat => channel.heartbeat(),
            Action::Flush => {
                channel.stop();
                self.flush_refused = qp.and_then(QueuePair::flush).is_err();
            }
            Action::SetBarrier => channel.backlog().set_barrier(),
            Action::SendBarrierNotice => channel.send_barrier_notice(),
            Action::CutOffStalledReaders => self.cut_off_stalled(),
            Action::DestroyQp => self.destroy_qp(),
            Action::CreateQp => self.qp = Some(self.cq.create_qp().map_err(local("make a QP"))?),
        }
        Ok(())
    }

    fn cut_off_stalled(&self) {
        let (context, backlog) = (&self.handshake.context, self.channel.backlog());
        let Some(limit) = context.endpoint.settings.stall_limit() else {
            return;
        };
        for index in context.endpoint.router.cut_off_stalled(backlog, limit) {
            limited!(pr_warn!(
                "{context}: rv_index {index} reads no events and holds up its job, so it loses them\n"
            ));
        }
    }

    fn destroy_qp(&mut self) {
        if let Some(qp) = self.qp.take() {
            self.channel.destroy_qp(qp);
        }
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.destroy_qp();
        let context = &self.handshake.context;
        context.endpoint.lanes.remove(context.id);
    }
}
