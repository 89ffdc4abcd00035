// SPDX-License-Identifier: GPL-2.0

//! Why a lane lost its connection, in words for the log.

use super::wire::{DreqReason, Mismatch, RejReason};
use crate::{rv_history::FaultKind, rv_rdma::Fault};
use kernel::{fmt, prelude::*};

/// The CM's reject code for a service that nobody listens for.
const NO_LISTENER: u16 = 8;

/// Why a lane lost its connection, or did not get one.
#[derive(Clone, Copy)]
pub(crate) enum Cause {
    Fault(Fault),
    QpEvent,
    CqFailed,
    PortDown,
    DeviceFailed,
    DeviceRemoved,
    NoRoute(Error),
    Unanswered,
    /// The CM's code, and the reason in the private data.
    Rejected(u16, Option<RejReason>),
    Disconnected(Option<DreqReason>),
    PeerReconnects,
    InvalidRep,
    Mismatch(Mismatch),
    PathDiffers,
    NoPkey(u16),
    /// A step of connecting, which is named, failed here.
    Local(&'static str, Error),
    FlushTimeout,
    Deadline,
}

impl Cause {
    /// Whether it is part of a healthy job's life, or of something that an administrator asked for.
    pub(crate) fn is_routine(&self) -> bool {
        matches!(
            self,
            Self::Disconnected(Some(DreqReason::Close)) | Self::DeviceRemoved
        )
    }

    /// Whose doing it probably is. A user can fail a QP, so that alone is not held against a node.
    pub(super) fn kind(&self) -> FaultKind {
        use {DreqReason as Dreq, RejReason as Rej};
        match *self {
            Self::Fault(Fault::Completion(status)) if status.is_unanswered() => {
                FaultKind::Unreachable
            }
            Self::Fault(Fault::Completion(status)) if status.is_access_error() => {
                FaultKind::Program
            }
            Self::NoRoute(_) | Self::Unanswered => FaultKind::Unreachable,
            // As for a waiting write whose dma-buf has been revoked.
            Self::Fault(Fault::Refused(EINVAL)) => FaultKind::Qp,
            Self::Fault(Fault::Refused(_))
            | Self::CqFailed
            | Self::PortDown
            | Self::DeviceFailed
            | Self::DeviceRemoved
            | Self::Local(..)
            | Self::FlushTimeout => FaultKind::Local,
            Self::Rejected(_, Some(Rej::LocalFailure | Rej::Deadline))
            | Self::Disconnected(Some(
                Dreq::BadRtu | Dreq::LocalFailure | Dreq::CqError | Dreq::Deadline,
            )) => FaultKind::Peer,
            Self::Fault(Fault::Completion(_) | Fault::Abandoned)
            | Self::QpEvent
            | Self::PeerReconnects
            | Self::Rejected(_, Some(Rej::LaneFailed | Rej::Reconnecting | Rej::Disconnecting))
            | Self::Disconnected(Some(Dreq::QpError)) => FaultKind::Qp,
            Self::Rejected(_, None | Some(Rej::NoLane))
            | Self::Disconnected(None | Some(Dreq::Close))
            | Self::Deadline => FaultKind::NoJob,
            Self::Rejected(
                _,
                Some(Rej::InvalidReq | Rej::InvalidRep | Rej::Mismatch | Rej::NotServer),
            )
            | Self::InvalidRep
            | Self::Mismatch(_)
            | Self::NoPkey(_)
            | Self::PathDiffers => FaultKind::Settings,
        }
    }
}

/// Why a lane has failed for good.
#[derive(Clone, Copy)]
pub(super) struct Failure {
    pub(super) cause: Cause,
    pub(super) earlier: Option<Cause>,
}

impl Failure {
    /// What has made the deadline pass, if that is the cause.
    fn behind_deadline(&self) -> Option<Cause> {
        self.earlier
            .filter(|_| matches!(self.cause, Cause::Deadline))
    }

    pub(super) fn kind(&self) -> FaultKind {
        self.behind_deadline().unwrap_or(self.cause).kind()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = self.cause;
        match self.behind_deadline() {
            Some(earlier) => f.write_fmt(fmt!("{cause}; before that, {earlier}")),
            None => f.write_fmt(fmt!("{cause}")),
        }
    }
}

fn rejection(reason: RejReason) -> &'static str {
    match reason {
        RejReason::InvalidReq => "it cannot read our request",
        RejReason::InvalidRep => "it does not accept our reply",
        RejReason::NoLane => "it has no such job or connection for this user and key",
        RejReason::Mismatch => "num_conn, index_bits or the path differ (its log says which)",
        RejReason::LocalFailure => "it could not set up its end",
        RejReason::LaneFailed => "its lane has failed",
        RejReason::Reconnecting | RejReason::Disconnecting => "it is not ready to reconnect",
        RejReason::NotServer => "it takes itself for the client",
        RejReason::Deadline => "its reconnect_timeout has passed",
    }
}

fn disconnection(reason: DreqReason) -> &'static str {
    match reason {
        DreqReason::Close => "it closed the connection",
        DreqReason::BadRtu | DreqReason::LocalFailure => "it could not set up its end",
        DreqReason::QpError => "its QP failed",
        DreqReason::CqError => "its CQ or device failed",
        DreqReason::Deadline => "its reconnect_timeout has passed",
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Fault(Fault::Completion(status)) => {
                f.write_fmt(fmt!("a request failed: {}", status.description()))
            }
            Self::Fault(Fault::Refused(error)) => {
                f.write_fmt(fmt!("the driver refused a request: {error:?}"))
            }
            Self::Fault(Fault::Abandoned) => f.write_str("a closed file's writes did not complete"),
            Self::CqFailed => f.write_str("the completion queue failed"),
            Self::QpEvent => f.write_str("the device reported a QP error"),
            Self::PortDown => f.write_str("the port went down or changed its address"),
            Self::DeviceFailed => f.write_str("the device failed"),
            Self::DeviceRemoved => f.write_str("the device was removed"),
            Self::NoRoute(error) => f.write_fmt(fmt!("no route to the peer: {error:?}")),
            Self::Unanswered => f.write_str("the peer did not answer"),
            Self::Rejected(code, reason) => match (reason, code) {
                (Some(reason), _) => f.write_fmt(fmt!("the peer refused: {}", rejection(reason))),
                (None, NO_LISTENER) => f.write_str("the peer refused: no job is listening"),
                (None, _) => f.write_fmt(fmt!("the peer refused, with CM code {code}")),
            },
            Self::Disconnected(Some(reason)) => {
                f.write_fmt(fmt!("the peer disconnected: {}", disconnection(reason)))
            }
            Self::Disconnected(None) => f.write_str("the peer disconnected"),
            Self::PeerReconnects => f.write_str("the peer asked to reconnect"),
            Self::InvalidRep => f.write_str("the peer's reply is invalid"),
            Self::Mismatch(Mismatch { field, local, peer }) => {
                f.write_fmt(fmt!("{field} is {local} here and {peer} at the peer"))
            }
            Self::PathDiffers => f.write_str("the path in its request differs from ours"),
            Self::NoPkey(pkey) => f.write_fmt(fmt!("the port does not have P_Key {pkey:#x}")),
            Self::Local(step, error) => f.write_fmt(fmt!("cannot {step}: {error:?}")),
            Self::FlushTimeout => f.write_str("the driver did not flush the QP"),
            Self::Deadline => f.write_str("not connected within reconnect_timeout"),
        }
    }
}
