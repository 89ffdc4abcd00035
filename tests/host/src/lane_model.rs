// SPDX-License-Identifier: GPL-2.0

//! A model check of the real lane state machine: two ends, their CMs and a faulty channel.
//!
//! Messages, events and drains happen in any order. Timers fire, shortest first, when nothing else
//! can happen. Everything else, a timer that fires early included, is a fault, and a run has a
//! budget of those. Attempts are numbered and bounded, so no run is endless, and what holds in
//! every last state is what happens in the end, under every schedule.

mod checks;
mod cm;
mod end;
mod reference;

use stateright::{Model, Property};

use crate::events::{Action, Condition, Event, State};
use crate::machine::Machine;
use crate::wire::Role;
use cm::{Channel, Kind, Message};
use end::{End, Implementation, Surroundings};

const BARRIER: &str = "a count rises only after the old QPs have drained";
const RESOURCES: &str = "every resource is held when used, and released once";
const NOT_STUCK: &str = "the pair ends up connected, or failed at both ends";
const BOUNDED: &str = "every recovery runs under the deadline";
const SURVIVES: &str = "no lane fails without a fatal cause";
const SETTLES: &str = "retrying stops once the faults do";
const SLOW_READER: &str = "no deadline runs out because a rank reads slowly";
const ORDERLY: &str = "a close fails no write that has arrived";
const RECOVERED: &str = "both counts reach 2";

const QP_FAILED: Event = Event::Met(Condition::QpFailed);
const RELEASED: Event = Event::Met(Condition::Released);

const ROLES: [Role; 2] = [Role::Client, Role::Server];

fn other(role: Role) -> Role {
    ROLES[usize::from(role == Role::Client)]
}

/// Steps a machine. The checks of the checks put a broken one here.
type Stepper = fn(&mut Machine, Event) -> Vec<Action>;

/// What may go wrong in a run.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Loss,
    Repeat,
    /// Stands for any delay of messages, drains and work items.
    EarlyTimer,
    QpFailure,
    LookupFailure,
    /// A fallible action fails.
    LocalFailure,
    /// The server's CM rejects a REQ by itself, as stale.
    CmReject,
    /// A port goes down or comes up.
    PortChange,
    /// A rank has events of a QP that is being flushed held back, and reads slowly or not at all.
    Reader,
    /// A write has arrived, and its acknowledgement has not.
    Write,
    /// The job lets go of the connection.
    Close,
    /// A fatal event, an invalid REP, a flush that never ends or an early deadline.
    Fatal,
}

/// What runs at one end.
#[derive(Clone, Copy, PartialEq)]
enum Node {
    Ours,
    OursWithoutRecovery,
    /// With `negotiate=0`, or of a release whose barrier holds up the whole lane.
    OursWithoutFeatures,
    Reference,
}

#[derive(Clone)]
struct LaneModel {
    client: Node,
    server: Node,
    faults: &'static [Fault],
    budget: u8,
    /// Whether the first connection is made before the faults begin.
    starts_connected: bool,
    timers: bool,
    stepper: Stepper,
    /// Whether the deadline goes on while events are held, as it must not.
    deadline_ignores_readers: bool,
}

/// In order of length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Delay,
    /// A port that went down comes back.
    PortReturns,
    Resend,
    /// A write or heartbeat to a dead QP runs out of retries.
    Heartbeat,
    /// The sends of a closing lane have had their time.
    Finish,
    Linger,
    RepUnanswered,
    Stall,
    ReqUnanswered,
    Deadline,
    /// A slow rank has read enough.
    ReaderCatchesUp,
}

/// A rank for which events of a flushed QP are held.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Reader {
    Slow,
    Stopped,
    /// Stopped, and left so by the stall timer, which would otherwise keep longer ones from firing.
    NotCutOff,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Move {
    Deliver(Message),
    Repeat(Message),
    Lose(Message),
    RejectAsStale(Message),
    /// The work item takes the next event of the current CM ID.
    TakeCmEvent(Role),
    /// The work item takes a new REQ.
    TakeReq,
    /// The work item learns that the pending REQ was withdrawn.
    TakeWithdrawal,
    TakeRepAsInvalid,
    FlushWithEventsHeld(Role, Reader),
    Write(Role),
    TakeAck(Role),
    TakeBarrierNotice(Role),
    Feed(Role, Event),
    Fire(Role, Timer),
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Step {
    what: Move,
    is_fault: bool,
    /// Which of the step's fallible actions fails, counting from 0.
    failing: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Pair {
    client: End,
    server: End,
    channel: Channel,
    faults_left: u8,
    verdict: Verdict,
}

/// What the run has shown so far.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
struct Verdict {
    /// Something happened that a lane is not expected to survive.
    doomed: bool,
    barrier_broken: bool,
    reader_blamed: bool,
    arrived_write_flushed: bool,
    misuse: Option<&'static str>,
}

impl Pair {
    fn end(&self, role: Role) -> &End {
        match role {
            Role::Client => &self.client,
            Role::Server => &self.server,
        }
    }

    fn ends(&self) -> impl Iterator<Item = &End> {
        [&self.client, &self.server].into_iter()
    }

    fn is_working(&self) -> bool {
        self.ends().all(End::is_open)
            && self.client.reaches(&self.server)
            && self.server.reaches(&self.client)
    }

    /// Returns what can happen without time passing.
    fn prompt_moves(&self) -> Vec<Move> {
        let mut moves: Vec<_> = self.channel.iter().map(Move::Deliver).collect();
        self.client.prompt_moves(&self.server, &mut moves);
        self.server.prompt_moves(&self.client, &mut moves);
        moves
    }

    fn running_timers(&self) -> Vec<(Role, Timer)> {
        let of_end = |end: &End, peer| {
            let role = end.role;
            end.running_timers(peer).map(move |timer| (role, timer))
        };
        of_end(&self.client, &self.server)
            .chain(of_end(&self.server, &self.client))
            .collect()
    }
}

impl LaneModel {
    fn allows(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    /// The number of QPs at one end that counts as endless retrying.
    fn attempt_limit(&self) -> u8 {
        3 * self.budget + 2
    }

    fn fault_free_moves(&self, pair: &Pair) -> Vec<Move> {
        let mut moves = pair.prompt_moves();
        if moves.is_empty() && self.timers {
            let timers = pair.running_timers();
            let shortest = timers.iter().map(|(_, timer)| *timer).min();
            let due = timers.iter().filter(|(_, timer)| Some(*timer) == shortest);
            moves.extend(due.map(|&(role, timer)| Move::Fire(role, timer)));
        }
        moves
    }

    fn faulty_moves(&self, pair: &Pair) -> Vec<Move> {
        let mut moves = Vec::new();
        let mut offer = |fault, what| {
            if self.allows(fault) {
                moves.push(what);
            }
        };
        for message in pair.channel.iter() {
            offer(Fault::Loss, Move::Lose(message));
            offer(Fault::Repeat, Move::Repeat(message));
            if message.kind == Kind::Req && !pair.server.cm.knows(message.link.client) {
                offer(Fault::CmReject, Move::RejectAsStale(message));
            }
        }
        for (role, timer) in pair.running_timers() {
            match timer {
                Timer::Deadline => offer(Fault::Fatal, Move::Fire(role, timer)),
                _ => offer(Fault::EarlyTimer, Move::Fire(role, timer)),
            }
        }
        for role in ROLES {
            let end = pair.end(role);
            if end.qp_can_fail() {
                offer(Fault::QpFailure, Move::Feed(role, QP_FAILED));
            }
            if end.is_flushing() {
                let timeout = Event::Expired(crate::events::Timer::Flush);
                offer(Fault::Fatal, Move::Feed(role, timeout));
            }
            for reader in [Reader::Slow, Reader::Stopped] {
                if end.is_flushing() && end.can_hold_events() {
                    offer(Fault::Reader, Move::FlushWithEventsHeld(role, reader));
                }
            }
            if end.is_looking_up() {
                offer(Fault::LookupFailure, Move::Feed(role, Event::LookupFailed));
            }
            offer(Fault::PortChange, Move::Feed(role, Event::PortDown));
            offer(Fault::PortChange, Move::Feed(role, Event::PortUp));
            offer(Fault::Fatal, Move::Feed(role, Event::Fatal));
            offer(Fault::Close, Move::Feed(role, RELEASED));
            if end.is_open() && end.reaches(pair.end(other(role))) {
                offer(Fault::Write, Move::Write(role));
            }
        }
        if pair.client.cm.next_event() == Some(Event::Rep { valid: true }) {
            offer(Fault::Fatal, Move::TakeRepAsInvalid);
        }
        moves
    }

    fn is_last(&self, pair: &Pair) -> bool {
        self.fault_free_moves(pair).is_empty()
    }
}

impl Model for LaneModel {
    type State = Pair;
    type Action = Step;

    fn init_states(&self) -> Vec<Pair> {
        let lacks_features = |node| matches!(node, Node::OursWithoutFeatures | Node::Reference);
        let has_features = !lacks_features(self.client) && !lacks_features(self.server);
        let end = |role, node| {
            End::new(
                role,
                Implementation::new(role, node),
                has_features,
                self.deadline_ignores_readers,
            )
        };

        let mut pair = Pair {
            client: end(Role::Client, self.client),
            server: end(Role::Server, self.server),
            channel: Channel::default(),
            faults_left: self.budget,
            verdict: Verdict::default(),
        };
        while self.starts_connected && !pair.is_working() {
            let step = Step {
                what: pair.prompt_moves()[0],
                is_fault: false,
                failing: None,
            };
            pair = self.next_state(&pair, step).unwrap();
        }
        vec![pair]
    }

    fn actions(&self, pair: &Pair, steps: &mut Vec<Step>) {
        let step = |what, is_fault, failing| Step {
            what,
            is_fault,
            failing,
        };
        let fault_free = self.fault_free_moves(pair);
        steps.extend(fault_free.iter().map(|&what| step(what, false, None)));
        if pair.faults_left == 0 {
            return;
        }
        let faulty = self.faulty_moves(pair).into_iter();
        let faulty = faulty.filter(|what| !fault_free.contains(what));
        steps.extend(faulty.map(|what| step(what, true, None)));
        if self.allows(Fault::LocalFailure) {
            for what in fault_free {
                steps.extend([0, 1].map(|nth| step(what, true, Some(nth))));
            }
        }
    }

    fn next_state(&self, pair: &Pair, step: Step) -> Option<Pair> {
        let mut next = pair.clone();
        let role = match step.what {
            Move::Deliver(message)
            | Move::Repeat(message)
            | Move::Lose(message)
            | Move::RejectAsStale(message) => message.to,
            Move::TakeCmEvent(role) | Move::Feed(role, _) | Move::Fire(role, _) => role,
            Move::FlushWithEventsHeld(role, _) | Move::TakeBarrierNotice(role) => role,
            Move::Write(role) | Move::TakeAck(role) => role,
            Move::TakeReq | Move::TakeWithdrawal => Role::Server,
            Move::TakeRepAsInvalid => Role::Client,
        };
        let (end, peer) = match role {
            Role::Client => (&mut next.client, &next.server),
            Role::Server => (&mut next.server, &next.client),
        };
        let mut surroundings = Surroundings {
            peer,
            channel: &mut next.channel,
            verdict: &mut next.verdict,
            is_fault: step.is_fault,
            failing: step.failing,
            stepper: self.stepper,
        };
        end.make_move(step.what, &mut surroundings);
        if surroundings.failing.is_some() {
            return None;
        }
        if step.is_fault {
            next.faults_left -= 1;
            next.verdict.doomed |= matches!(step.what, Move::Fire(_, Timer::Deadline));
            next.verdict.doomed |= [self.client, self.server].contains(&Node::OursWithoutRecovery);
        }
        next.channel
            .forget_unwanted(&next.client.cm, &next.server.cm);
        Some(next)
    }

    fn within_boundary(&self, pair: &Pair) -> bool {
        pair.ends().all(|end| end.qps_made <= self.attempt_limit())
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = vec![
            Property::<Self>::always(BARRIER, |_, pair| !pair.verdict.barrier_broken),
            Property::<Self>::always(RESOURCES, |_, pair| {
                pair.verdict.misuse.is_none() && !pair.ends().any(End::leaks)
            }),
            Property::<Self>::always(NOT_STUCK, |model, pair| {
                pair.is_working()
                    || !model.is_last(pair)
                    || (pair.verdict.doomed && pair.ends().all(End::is_at_rest))
            }),
            Property::<Self>::always(BOUNDED, |_, pair| !pair.ends().any(End::lacks_deadline)),
            Property::<Self>::always(SURVIVES, |_, pair| {
                pair.verdict.doomed || pair.ends().all(|end| end.state() != State::Error)
            }),
            Property::<Self>::always(SLOW_READER, |_, pair| !pair.verdict.reader_blamed),
            Property::<Self>::always(SETTLES, |model, pair| {
                pair.ends().all(|end| end.qps_made < model.attempt_limit())
            }),
        ];
        // Guards against a model in which nothing happens.
        if !self.allows(Fault::QpFailure) {
            properties.push(Property::<Self>::always(ORDERLY, |_, pair| {
                !pair.verdict.arrived_write_flushed
            }));
        } else if ![self.client, self.server].contains(&Node::OursWithoutRecovery) {
            properties.push(Property::<Self>::sometimes(RECOVERED, |_, pair| {
                pair.is_working() && pair.ends().all(|end| end.count >= 2)
            }));
        }
        properties
    }
}
