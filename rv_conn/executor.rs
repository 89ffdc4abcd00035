// SPDX-License-Identifier: GPL-2.0

//! Feeds a lane's machine its events, and carries out its actions.
//!
//! It keeps the contract at the top of `machine.rs`. Events are read from what the lane holds
//! now, so those of a QP, CM ID, lookup or timer that it has given up cannot reach the machine.

use super::{
    handshake::{Context, Handshake},
    machine::{Action, Event, Machine, State},
    mailbox::{Mail, Message},
    Cause, History,
};
use crate::{
    abstractions::{
        rdma::{cgroup::ObjectCharge, qp::QueuePair},
        shared::Shared,
        trace::LaneId,
    },
    rv_clock::now,
    rv_log::limited,
    rv_quota::{Charge, Resource},
    rv_rdma::{Channel, CqPool, Fault, Grace, Seat},
};
use core::mem::take;
use kernel::{prelude::*, sync::SpinLock, time::Delta};

/// A flush is a local matter, so one that takes this long means a dead device.
const FLUSH_TIME: Delta = Delta::from_secs(10);
/// How often a lane that is closing looks whether its writes have completed.
const CLOSE_POLL: Delta = Delta::from_millis(2);
/// How often a lane that has been held up for too long looks for the reader to blame.
const STALL_POLL: Delta = Delta::from_millis(200);
/// How often a lane that owes a DREQ looks at its link, since a VLAN returns without an event.
const LINK_POLL: Delta = Delta::from_millis(100);

/// What a lane waits for after a run, besides being woken.
pub(super) enum Progress {
    Idle,
    WaitFor(Delta),
    Closed,
}

/// An event, and the trouble that it stands for.
type News = (Event, Option<Cause>);

/// When things are due.
#[derive(Default)]
struct Timers {
    deadline: Option<Delta>,
    delay: Option<Delta>,
    heartbeat: Option<Delta>,
    flush: Option<Delta>,
    stall: Option<Delta>,
}

/// Stops `timer` if it is due, and returns whether it was.
fn expire(timer: &mut Option<Delta>) -> bool {
    timer.take_if(|due| *due <= now()).is_some()
}

enum Closing {
    No,
    AfterWrites(Grace),
    Begun,
}

/// All that a lane owns. Everything here sleeps.
pub(super) struct Executor {
    machine: Machine,
    handshake: Handshake,
    /// Dropped before the seat, which destroys it.
    qp: Option<Shared<QueuePair>>,
    seat: Seat,
    channel: Shared<Channel>,
    draining: bool,
    timers: Timers,
    closing: Closing,
    /// The log has said that the lane is in trouble, and not yet that it is over.
    troubled: bool,
    _charges: (Charge, ObjectCharge),
}

impl Executor {
    /// Makes the lane's channel and its first QP.
    pub(super) fn new(context: Context, machine: Machine, id: LaneId) -> Result<Self> {
        let endpoint = &context.endpoint;
        let charges = (
            endpoint.account.charge(Resource::Lanes, 1)?,
            ObjectCharge::new(endpoint.address.device())?,
        );
        let channel = Channel::new(endpoint.lane_size, id, context.waker.clone())?;
        let seat = CqPool::seat(&endpoint.queues, &channel)?;
        Ok(Self {
            machine,
            qp: Some(seat.create_qp()?),
            handshake: Handshake::new(context),
            seat,
            channel,
            draining: false,
            timers: Timers::default(),
            closing: Closing::No,
            troubled: false,
            _charges: charges,
        })
    }

    pub(super) fn channel(&self) -> &Shared<Channel> {
        &self.channel
    }

    /// Handles all that has happened.
    pub(super) fn run(&mut self, mail: &SpinLock<Mail>) -> Progress {
        loop {
            self.relieve_backlog();
            self.handshake.send_owed_dreq();
            let Some(news) = self.next_event(mail) else {
                break;
            };
            self.feed(news);
        }
        if self.machine.state() == State::Closed {
            return Progress::Closed;
        }
        if expire(&mut self.timers.heartbeat) {
            self.channel.heartbeat();
            self.arm_heartbeat();
        }

        let Timers {
            deadline,
            delay,
            heartbeat,
            flush,
            stall,
        } = self.timers;
        let now = now();
        let close = matches!(self.closing, Closing::AfterWrites(_)).then(|| now + CLOSE_POLL);
        let link = self.handshake.owes_dreq().then(|| now + LINK_POLL);
        let timers = [deadline, delay, heartbeat, flush, stall, close, link];
        let first = timers.into_iter().flatten().min();
        first.map_or(Progress::Idle, |due| Progress::WaitFor(due - now))
    }

    /// What the peer said comes first, since it explains the QP failure that often follows it.
    fn next_event(&mut self, mail: &SpinLock<Mail>) -> Option<News> {
        self.next_message()
            .or_else(|| self.next_mail(mail))
            .or_else(|| self.next_qp_event())
            .or_else(|| self.next_lookup_event())
            .or_else(|| self.next_req(mail))
            .or_else(|| self.next_drain_event())
            .or_else(|| self.next_timer())
            .or_else(|| self.next_close(mail))
    }

    fn next_message(&mut self) -> Option<News> {
        Some(match self.handshake.take_message()? {
            Message::Rep(rep) => {
                let cause = self.handshake.judge_rep(rep).err();
                let valid = cause.is_none();
                (Event::Rep { valid }, cause)
            }
            Message::Rtu => (Event::Rtu, None),
            Message::Rej { code, rej } => {
                let (reason, recoverable) = (rej.reason, rej.recoverable);
                let cause = Cause::Rejected { code, reason };
                (Event::Rej { recoverable }, Some(cause))
            }
            Message::Dreq(dreq) => {
                let (cause, recoverable) = (Cause::Disconnected(dreq.reason), dreq.recoverable);
                (Event::Dreq { recoverable }, Some(cause))
            }
            Message::Unanswered => (Event::Unanswered, Some(Cause::Unanswered)),
        })
    }

    fn next_mail(&mut self, mail: &SpinLock<Mail>) -> Option<News> {
        let mut mail = mail.lock();
        if let Some(cause) = mail.fatal.take() {
            Some((Event::Fatal, Some(cause)))
        } else if take(&mut mail.port_down) {
            Some((Event::PortDown, Some(Cause::PortDown)))
        } else if take(&mut mail.port_up) {
            Some((Event::PortUp, None))
        } else {
            self.handshake.path = Some(mail.path.take()?);
            Some((Event::Connect, None))
        }
    }

    fn next_qp_event(&mut self) -> Option<News> {
        let qp = self.qp.as_ref().filter(|_| !self.draining);
        if self.channel.take_early_data() {
            self.handshake.notify_established();
        }
        let qp_failed = qp.is_some_and(|qp| qp.take_failure());
        match self.channel.take_fault() {
            Some(fault @ Fault::QueueFailed) => Some((Event::Fatal, Some(Cause::Fault(fault)))),
            Some(fault) => Some((Event::QpFailed, Some(Cause::Fault(fault)))),
            None => qp_failed.then_some((Event::QpFailed, Some(Cause::QpEvent))),
        }
    }

    fn next_lookup_event(&mut self) -> Option<News> {
        Some(match self.handshake.finish_lookup()? {
            Ok(()) => (Event::Resolved, None),
            Err(error) => (Event::LookupFailed, Some(Cause::NoRoute(error))),
        })
    }

    fn next_req(&mut self, mail: &SpinLock<Mail>) -> Option<News> {
        if self.handshake.take_withdrawal() {
            return Some((Event::ReqWithdrawn, None));
        }
        let req = mail.lock().req.take()?;
        self.handshake.hold(req);
        let is_news = self.machine.state() == State::Connected;
        Some((Event::Req, is_news.then_some(Cause::PeerReconnects)))
    }

    fn next_drain_event(&mut self) -> Option<News> {
        if !self.draining {
            return None;
        }
        let recovering = self.machine.state() == State::Disconnecting;
        if self.seat.is_drained() {
            self.timers.flush = None;
            // The barrier. A lane that will never count another connection needs none.
            if recovering && !self.channel.backlog().is_empty() {
                return None;
            }
            if recovering && self.handshake.owes_dreq() {
                return None;
            }
        } else if self.timers.flush.is_some_and(|due| now() < due) {
            return None;
        } else if recovering {
            return Some((Event::Fatal, Some(Cause::DrainStuck)));
        }
        self.timers.flush = None;
        self.draining = false;
        Some((Event::Drained, None))
    }

    fn next_timer(&mut self) -> Option<News> {
        if expire(&mut self.timers.deadline) {
            return Some((Event::Deadline, Some(Cause::Deadline)));
        }
        expire(&mut self.timers.delay).then_some((Event::DelayOver, None))
    }

    fn next_close(&mut self, mail: &SpinLock<Mail>) -> Option<News> {
        if matches!(self.closing, Closing::No) {
            let mail = mail.lock();
            // A REQ that came just before is answered first. None can come after.
            if mail.close && mail.req.is_none() {
                self.closing = Closing::AfterWrites(Grace::start());
            }
        }
        let Closing::AfterWrites(grace) = &mut self.closing else {
            return None;
        };
        let writes = self.channel.writes();
        if writes != 0 && !grace.is_over(writes) {
            return None;
        }
        self.closing = Closing::Begun;
        Some((Event::Close, None))
    }

    /// Takes writes from the peer again once rings have room, and deals with ranks that make none.
    fn relieve_backlog(&mut self) {
        self.channel.resume_receiving();
        let backlog = self.channel.backlog();
        let recovering = self.machine.state() == State::Disconnecting;
        let is_held_up = match self.machine.state() {
            State::Disconnecting => !backlog.is_empty(),
            State::Connected => backlog.is_excessive(),
            _ => false,
        };
        let context = &self.handshake.context;
        let patience = context.endpoint.settings.patience();
        let Some(patience) = patience.filter(|_| is_held_up) else {
            self.timers.stall = None;
            return;
        };
        if now() < *self.timers.stall.get_or_insert_with(|| now() + patience) {
            return;
        }
        self.timers.stall = Some(now() + STALL_POLL);
        let router = &context.endpoint.router;
        for index in router.cut_off_stalled(backlog, recovering, patience) {
            limited!(pr_warn!(
                "{context}: rv_index {index} reads no events and holds up its job, so it loses them\n"
            ));
        }
    }

    fn feed(&mut self, mut news: News) {
        loop {
            let (event, cause) = news;
            let before = self.machine.state();
            let actions = self.machine.step(event);
            self.publish(before, cause);
            let mut actions = actions.into_iter();
            match actions.find_map(|action| Some((action, self.perform(action).err()?))) {
                Some((action, cause)) => news = (Event::Failed(action), Some(cause)),
                None => return,
            }
        }
    }

    /// Makes known where the last step has taken the lane.
    fn publish(&mut self, before: State, cause: Option<Cause>) {
        let state = self.machine.state();
        if state == before {
            return;
        }
        let context = &self.handshake.context;
        let mut facts = context.record.lock();
        facts.trace_step(&context.peer, state, cause);
        facts.enter(state);
        let earlier_cause = facts.last_cause;
        cause.into_iter().for_each(|cause| facts.note(cause));
        drop(facts);

        let is_wanted = matches!(self.closing, Closing::No);
        let trouble = cause.filter(|c| is_wanted && !c.is_routine());
        if state == State::Error && trouble.is_some() {
            History::count_failure();
        }
        match (state, trouble) {
            (State::Error, Some(cause)) => match (cause, earlier_cause) {
                (Cause::Deadline, Some(earlier)) => {
                    limited!(pr_warn!(
                        "{context}: failed: {cause}; before that, {earlier}\n"
                    ));
                }
                _ => limited!(pr_warn!("{context}: failed: {cause}\n")),
            },
            (_, Some(cause)) if !self.troubled => {
                self.troubled = true;
                let next = match self.machine.was_connected() {
                    true => "reconnecting",
                    false => "trying again",
                };
                limited!(pr_warn!("{context}: {next}: {cause}\n"));
            }
            _ => {}
        }
        if matches!(state, State::Error | State::Closing | State::Closed) {
            self.channel.fail();
        }
    }

    fn perform(&mut self, action: Action) -> Result<(), Cause> {
        let local = |step| move |error| Cause::Local(step, error);
        let handshake = &mut self.handshake;
        let (qp, channel) = (self.qp.as_deref().ok_or(EINVAL), &self.channel);
        match action {
            Action::StartLookup { timeout_ms } => {
                handshake.start_lookup(timeout_ms).map_err(Cause::NoRoute)?;
            }
            Action::CancelLookup => handshake.cancel_lookup(),
            Action::SendReq => qp
                .and_then(|qp| handshake.send_req(qp))
                .map_err(local("send a request"))?,
            Action::AcceptReq => qp
                .and_then(|qp| handshake.accept_req(qp, channel))
                .map_err(local("accept the request"))?,
            Action::AcceptRep => qp
                .and_then(|qp| handshake.accept_rep(qp, channel))
                .map_err(local("accept the reply"))?,
            Action::ReadyToSend => qp
                .and_then(|qp| handshake.ready_to_send(qp))
                .map_err(local("make the QP ready to send"))?,
            Action::RejectReq {
                reason,
                recoverable,
            } => handshake.reject_req(reason, recoverable),
            Action::DropReq => handshake.drop_req(),
            Action::SendRej {
                reason,
                recoverable,
            } => handshake.send_rej(reason, recoverable),
            Action::SendDreq {
                reason,
                recoverable,
            } => handshake.send_dreq(reason, recoverable),
            Action::SendDrep => handshake.send_drep(),
            Action::DestroyId => handshake.destroy_id(),
            Action::Open => self.open(),
            Action::Drain => self.drain(),
            Action::DestroyQp => {
                self.qp = None;
                self.seat.destroy_qp();
            }
            Action::CreateQp => self.qp = Some(self.seat.create_qp().map_err(local("make a QP"))?),
            Action::ArmDeadline => {
                let time = handshake.context.endpoint.settings.recovery_time();
                self.timers.deadline = time.map(|time| now() + time);
            }
            Action::CancelDeadline => self.timers.deadline = None,
            Action::ArmDelay { ms } => {
                self.timers.delay = Some(now() + Delta::from_millis(ms.into()));
            }
            Action::CancelDelay => self.timers.delay = None,
        }
        Ok(())
    }

    fn open(&mut self) {
        let context = &self.handshake.context;
        context.record.lock().opened(self.handshake.agreement());
        let count = self.channel.open();
        if take(&mut self.troubled) {
            limited!(pr_info!("{context}: connected, with a count of {count}\n"));
        }
        self.arm_heartbeat();
    }

    fn arm_heartbeat(&mut self) {
        let period = self.handshake.context.endpoint.settings.heartbeat_period();
        self.timers.heartbeat = period.map(|period| now() + period);
    }

    fn drain(&mut self) {
        self.channel.start_draining();
        // Some drivers refuse this once the QP has failed. A flush that never comes is timed.
        let _ = self.qp.as_deref().map(QueuePair::flush);
        self.draining = true;
        self.timers.heartbeat = None;
        self.timers.flush = Some(now() + FLUSH_TIME);
    }
}
