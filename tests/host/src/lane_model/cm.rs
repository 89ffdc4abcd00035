// SPDX-License-Identifier: GPL-2.0

//! A model of the Linux CM, after `drivers/infiniband/core/cm.c`, and of the channel between two.
//!
//! Only an orderly close waits for a DREP, so the others are left out.

use crate::events::Event;
use crate::wire::{Dreq, DreqReason, Rej, RejReason, Role};

const CM_REJ_TIMEOUT: u16 = 4;
const CM_REJ_STALE_CONN: u16 = 10;
const CM_REJ_CONSUMER_DEFINED: u16 = 28;

/// The two communication IDs of an exchange. Each is the number of its end's QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Link {
    pub(super) client: u8,
    /// Known from the REP onwards.
    pub(super) server: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Kind {
    Req,
    Rep,
    Rtu,
    Rej {
        recoverable: bool,
    },
    /// Made by the CM, with this reject code.
    EmptyRej(u16),
    Dreq {
        recoverable: bool,
    },
    /// The DREQ of an orderly close.
    Close,
    /// Made by the CM.
    EmptyDreq,
    Drep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Message {
    pub(super) to: Role,
    pub(super) kind: Kind,
    pub(super) link: Link,
}

/// The messages in flight, in no order.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub(super) struct Channel(Vec<Message>);

impl Channel {
    pub(super) fn iter(&self) -> impl Iterator<Item = Message> + '_ {
        self.0.iter().copied()
    }

    fn insert(&mut self, message: Message) {
        let key = |m: &Message| (m.to == Role::Client, m.kind, m.link);
        if let Err(at) = self.0.binary_search_by_key(&key(&message), key) {
            self.0.insert(at, message);
        }
    }

    pub(super) fn remove(&mut self, message: Message) {
        self.0.retain(|other| *other != message);
    }

    /// Drops messages that no ID will ever take, which would only multiply the states.
    pub(super) fn forget_unwanted(&mut self, client: &Cm, server: &Cm) {
        let before = self.clone();
        self.0.retain(|Message { to, link, .. }| match to {
            Role::Client => client.knows(link.client),
            Role::Server if link.server.is_some() => server.live_ids().any(|id| id.link == *link),
            Role::Server => {
                let is_its_req = |m: Message| m.kind == Kind::Req && m.link == *link;
                server.knows(link.client) || before.iter().any(is_its_req)
            }
        });
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(super) enum IdState {
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    DreqReceived,
    CloseReceived,
    /// IDLE or TIMEWAIT. The CM no longer recognises a repeat of the REQ.
    Over,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct Id {
    role: Role,
    pub(super) link: Link,
    pub(super) state: IdState,
    /// Raised by the CM and not yet fed to the machine.
    events: Vec<Event>,
}

impl Id {
    fn new(role: Role, client: u8, state: IdState) -> Self {
        let link = Link {
            client,
            server: None,
        };
        Self {
            role,
            link,
            state,
            events: Vec::new(),
        }
    }

    pub(super) fn send_req(qp: u8, channel: &mut Channel) -> Self {
        let mut id = Self::new(Role::Client, qp, IdState::ReqSent);
        id.send(Kind::Req, IdState::ReqSent, channel);
        id
    }

    pub(super) fn send(&mut self, kind: Kind, next: IdState, channel: &mut Channel) {
        let to = match self.role {
            Role::Client => Role::Server,
            Role::Server => Role::Client,
        };
        let link = self.link;
        channel.insert(Message { to, kind, link });
        self.state = next;
    }

    /// Tells whether the CM is resending a REQ or REP.
    pub(super) fn awaits_answer(&self) -> bool {
        matches!(self.state, IdState::ReqSent | IdState::RepSent)
    }

    pub(super) fn resend(&mut self, channel: &mut Channel) {
        let kind = match self.role {
            Role::Client => Kind::Req,
            Role::Server => Kind::Rep,
        };
        self.send(kind, self.state, channel);
    }

    pub(super) fn give_up(&mut self) {
        self.raise(Event::Unanswered, IdState::Over);
    }

    pub(super) fn send_rej(&mut self, recoverable: bool, channel: &mut Channel) {
        use IdState::*;
        match self.state {
            // It names no remote ID, so the server's CM finds nothing to apply it to.
            ReqSent => self.state = Over,
            ReqReceived | RepSent | RepReceived => {
                self.send(Kind::Rej { recoverable }, Over, channel);
            }
            _ => {}
        }
    }

    pub(super) fn send_dreq(
        &mut self,
        reason: DreqReason,
        recoverable: bool,
        channel: &mut Channel,
    ) {
        let kind = match reason {
            DreqReason::Close => Kind::Close,
            _ => Kind::Dreq { recoverable },
        };
        if self.state == IdState::Established {
            self.send(kind, IdState::DreqSent, channel);
        }
    }

    pub(super) fn send_drep(&mut self, channel: &mut Channel) {
        match self.state {
            IdState::DreqReceived => self.state = IdState::Over,
            IdState::CloseReceived => self.send(Kind::Drep, IdState::Over, channel),
            _ => {}
        }
    }

    pub(super) fn destroy(mut self, channel: &mut Channel) {
        use IdState::*;
        let kind = match self.state {
            ReqSent => Kind::EmptyRej(CM_REJ_TIMEOUT),
            ReqReceived | RepSent | RepReceived => Kind::EmptyRej(CM_REJ_CONSUMER_DEFINED),
            Established => Kind::EmptyDreq,
            DreqSent | DreqReceived | CloseReceived | Over => return,
        };
        self.send(kind, Over, channel);
    }

    pub(super) fn take_event(&mut self) -> Event {
        self.events.remove(0)
    }

    pub(super) fn has_event(&self) -> bool {
        !self.events.is_empty()
    }

    fn raise(&mut self, event: Event, next: IdState) {
        self.events.push(event);
        self.state = next;
    }

    fn receive(&mut self, message: Message, is_reference: bool, channel: &mut Channel) {
        use IdState::*;
        let Message { kind, link, .. } = message;
        if (kind, self.state) == (Kind::Rep, ReqSent) {
            self.link = link;
            return self.raise(Event::Rep { valid: true }, RepReceived);
        }
        // Only this REJ is looked up by the sender's ID alone.
        if link != self.link && kind != Kind::EmptyRej(CM_REJ_TIMEOUT) {
            return;
        }
        let recoverable = is_recoverable(kind, is_reference);
        match (kind, self.state) {
            (Kind::Rep, Established) => self.send(Kind::Rtu, Established, channel),
            (Kind::Rtu, RepSent) => self.raise(Event::Rtu, Established),
            (Kind::Rej { .. } | Kind::EmptyRej(_), state)
                if !matches!(state, DreqReceived | CloseReceived) =>
            {
                self.raise(Event::Rej { recoverable }, Over);
            }
            (Kind::Close | Kind::EmptyDreq, RepSent | Established | DreqSent) if !is_reference => {
                self.raise(Event::PeerClosed, CloseReceived);
            }
            (Kind::Drep, DreqSent) => self.raise(Event::DreqEnded, Over),
            (
                Kind::Dreq { .. } | Kind::Close | Kind::EmptyDreq,
                RepSent | Established | DreqSent,
            ) => {
                self.raise(Event::Dreq { recoverable }, DreqReceived);
            }
            _ => {}
        }
    }
}

/// Judges a REJ or DREQ as its receiver would: our end, with the real decoders.
fn is_recoverable(kind: Kind, is_reference: bool) -> bool {
    match kind {
        Kind::Rej { recoverable } | Kind::Dreq { recoverable } if is_reference => recoverable,
        _ if is_reference => false,
        Kind::Rej { recoverable } => {
            let reason = RejReason::Reconnecting;
            Rej::decode(reason.cm_code(), &Rej::encode(reason, recoverable)).recoverable
        }
        Kind::EmptyRej(code) => Rej::decode(code, &[0; 148]).recoverable,
        Kind::Dreq { recoverable } => {
            Dreq::decode(&Dreq::encode(DreqReason::QpError, recoverable)).recoverable
        }
        Kind::EmptyDreq => Dreq::decode(&[0; 220]).recoverable,
        Kind::Req | Kind::Rep | Kind::Rtu | Kind::Close | Kind::Drep => false,
    }
}

/// The CM IDs of one lane.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub(super) struct Cm {
    pub(super) current: Option<Id>,
    pub(super) pending: Option<Id>,
    /// IDs of REQs that the work item has not seen yet, oldest first.
    pub(super) arrived: Vec<Id>,
}

impl Cm {
    fn live_ids(&self) -> impl Iterator<Item = &Id> {
        let ids = self
            .current
            .iter()
            .chain(&self.pending)
            .chain(&self.arrived);
        ids.filter(|id| id.state != IdState::Over)
    }

    /// Tells whether a live ID belongs to this REQ of the client.
    pub(super) fn knows(&self, client: u8) -> bool {
        self.live_ids().any(|id| id.link.client == client)
    }

    pub(super) fn next_event(&self) -> Option<Event> {
        self.current.as_ref()?.events.first().copied()
    }

    /// Tells whether this CM would act on another copy of the REQ or REP of the peer's ID.
    pub(super) fn would_take_resend(&self, from: &Id) -> bool {
        match from.role {
            Role::Client => !self.knows(from.link.client),
            Role::Server => self.live_ids().any(|id| match id.state {
                IdState::ReqSent => id.link.client == from.link.client,
                state => state == IdState::Established && id.link == from.link,
            }),
        }
    }

    pub(super) fn receive(&mut self, message: Message, is_reference: bool, channel: &mut Channel) {
        let client = message.link.client;
        if message.kind == Kind::Req {
            if !self.knows(client) {
                let id = Id::new(Role::Server, client, IdState::ReqReceived);
                self.arrived.push(id);
            }
            return;
        }
        let ids = self.current.iter_mut().chain(&mut self.pending);
        let mut ids = ids.chain(&mut self.arrived);
        if let Some(id) = ids.find(|id| id.state != IdState::Over && id.link.client == client) {
            id.receive(message, is_reference, channel);
        }
    }
}

/// Answers a REQ as a CM does that finds its QP number still in use.
pub(super) fn reject_as_stale(req: Message, channel: &mut Channel) {
    let mut id = Id::new(Role::Server, req.link.client, IdState::ReqReceived);
    id.send(Kind::EmptyRej(CM_REJ_STALE_CONN), IdState::Over, channel);
}
