// SPDX-License-Identifier: GPL-2.0

//! What the lane machine takes in and gives out. `machine.rs` has the rules for both.

use super::wire::{DreqReason, RejReason};

/// Where a lane stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum State {
    /// A client that has no path yet.
    Init,
    /// A server with a fresh QP, waiting for a REQ.
    Waiting,
    /// A client looking up the peer's address.
    Resolving,
    /// The REQ or REP has been sent.
    Connecting,
    /// Usable.
    Connected,
    /// Draining, ahead of another attempt.
    Disconnecting,
    /// A client with a fresh QP, pausing for this long between attempts.
    Delay { ms: u16 },
    /// Failed for good. The QP may still be draining.
    Error,
    /// Draining, since nothing refers to the connection any more.
    Closing,
    /// Holds nothing any more.
    Closed,
}

impl State {
    /// Tells whether the lane will never be connected again. It admits no more posts.
    pub(crate) fn is_final(self) -> bool {
        matches!(self, Self::Error | Self::Closing | Self::Closed)
    }
}

/// Something that happened to a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Event {
    /// CONN_CONNECT has recorded the path.
    Connect,
    /// The lookup succeeded, or the link layer needs none.
    Resolved,
    /// The lookup ended without an address.
    LookupFailed,
    /// A REQ matched the lane, and its CM ID is in the pending slot.
    Req,
    /// A REJ or an error arrived on the pending CM ID.
    ReqWithdrawn,
    /// A REP arrived, whose private data, SRQ bit and feature block are acceptable if it is `valid`.
    Rep { valid: bool },
    /// The RTU arrived, or data established the connection.
    Rtu,
    /// The CM gave up resending the REQ or REP.
    Unanswered,
    /// A REJ arrived on the current CM ID.
    Rej { recoverable: bool },
    /// A DREQ arrived that reports a failure.
    Dreq { recoverable: bool },
    /// A DREQ arrived from a peer that leaves in good order.
    PeerClosed,
    /// The DREP arrived, or the CM gave up resending the DREQ.
    DreqEnded,
    /// The device failed or is being removed, or the peer can never be reached.
    Fatal,
    /// The port went down, or the GID, LID or P_Key index that the QP uses has gone.
    PortDown,
    /// The port or the GID is back.
    PortUp,
    /// An awaited condition holds.
    Met(Condition),
    /// A running timer has expired.
    Expired(Timer),
    /// This fallible action of the last list failed.
    Failed(Action),
}

/// Something that the executor can find out at any time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Condition {
    /// The lane's CQ has overflowed or broken.
    CqFailed,
    /// The QP raised an error event, gave a failed completion or holds a closed file's writes.
    QpFailed,
    /// A CM message could leave now.
    PortCanSend,
    /// No write is in flight.
    SendsEnded,
    /// Every request has completed, and its event is in its ring or, if so marked, some are held.
    Flushed { events_held: bool },
    /// The driver has refused the move to the error state.
    FlushRefused,
    /// The events behind the barrier have reached their rings.
    EventsInRings,
    /// Whether some rank has so many events held that the lane withholds its receives.
    BackedUp(bool),
    /// Nothing refers to the connection any more.
    Released,
}

impl Condition {
    /// In the order in which they are looked at.
    pub(crate) const ALL: [Self; 11] = [
        Self::CqFailed,
        Self::QpFailed,
        Self::PortCanSend,
        Self::SendsEnded,
        Self::Flushed { events_held: false },
        Self::Flushed { events_held: true },
        Self::FlushRefused,
        Self::EventsInRings,
        Self::BackedUp(false),
        Self::BackedUp(true),
        Self::Released,
    ];
}

/// A lane's timers. The executor knows their lengths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Timer {
    /// Bounds a recovery.
    Deadline,
    /// Ends [`State::Delay`].
    Delay,
    /// Prompts a heartbeat.
    Heartbeat,
    /// Bounds the wait for the sends of a lane that is closing.
    Finish,
    /// Bounds the wait for the DREP of a lane that is closing.
    Linger,
    /// Bounds the wait for a flush.
    Flush,
    /// The same, if the driver has refused it and the lane has no use for late completions.
    RefusedFlush,
    /// Bounds the wait for a rank that reads no events.
    Stall,
    /// Prompts another look at such ranks.
    StallRecheck,
    /// Prompts another look at the port, since a VLAN returns without an event.
    PortRecheck,
}

impl Timer {
    /// In the order of their discriminants.
    pub(crate) const ALL: [Self; 10] = [
        Self::Deadline,
        Self::Delay,
        Self::Heartbeat,
        Self::Finish,
        Self::Linger,
        Self::Flush,
        Self::RefusedFlush,
        Self::Stall,
        Self::StallRecheck,
        Self::PortRecheck,
    ];
}

/// Something for the executor to do. The flag of a REJ or DREQ says whether to try again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    /// Start looking up the peer's address, for so long. *Fallible.*
    StartLookup { timeout_ms: u16 },
    /// Cancel the lookup.
    CancelLookup,
    /// Create the current CM ID and send the REQ. *Fallible;* a failure leaves no ID. Like a REP,
    /// it names the ranks that have events behind the barrier.
    SendReq,
    /// Make the pending CM ID the current one, move the QP to INIT and RTR, post receives and
    /// send the REP. *Fallible;* the ID is the current one even after a failure.
    AcceptReq,
    /// Send a REJ on the pending CM ID, and destroy it.
    RejectReq(RejReason, bool),
    /// Destroy the pending CM ID, whose REQ has been withdrawn.
    DropReq,
    /// Move the QP to INIT and RTR, post receives, move it to RTS and send the RTU. *Fallible.*
    AcceptRep,
    /// Move the server's QP to RTS. *Fallible.*
    ReadyToSend,
    /// Send a REJ on the current CM ID, if the CM still allows it.
    SendRej(RejReason, bool),
    /// Send a DREQ, if the CM still allows it.
    SendDreq(DreqReason, bool),
    /// Send a DREP, if the CM still allows it.
    SendDrep,
    /// Raise the connection count, and admit posts.
    Open,
    /// Send a heartbeat, unless there has been traffic since the last time.
    SendHeartbeat,
    /// Stop posting anything, and move the QP, which may be in RESET, to the error state.
    Flush,
    /// Set the events that are held now apart from those of later QPs.
    SetBarrier,
    /// Tell the peer that the ranks which our REQ or REP named have caught up.
    SendBarrierNotice,
    /// Drop the held events of the ranks that hold up the lane and have stopped reading.
    CutOffStalledReaders,
    /// Destroy the current CM ID.
    DestroyId,
    /// Destroy the QP. Writes that it has not completed end as flushed.
    DestroyQp,
    /// Create a QP. *Fallible.*
    CreateQp,
}

/// What one step asks for, in order. It has room for more than the longest list.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Actions([Option<Action>; 8]);

impl Actions {
    pub(super) fn push(&mut self, action: Action) {
        if let Some(slot) = self.0.iter_mut().find(|slot| slot.is_none()) {
            *slot = Some(action);
        }
    }

    /// The actions.
    pub(crate) fn iter(self) -> impl Iterator<Item = Action> {
        self.0.into_iter().flatten()
    }
}
