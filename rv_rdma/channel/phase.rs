// SPDX-License-Identifier: GPL-2.0

//! Where a channel's QP stands.

use crate::{
    abstractions::rdma::{cq::Status, work_queues::WorkQueues},
    rv_rdma::{
        credits::{Receives, SendCredits},
        WriteContext,
    },
};
use core::mem::take;
use kernel::prelude::*;

/// Why a lane's QP is of no more use.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    /// A request ended in error.
    Completion(Status),
    /// The driver refused a request of rv's own.
    Refused(Error),
    /// A file has closed, and its writes do not complete.
    Abandoned,
}

pub(super) type Queues = WorkQueues<WriteContext>;

/// The flow control of a connected QP.
pub(super) struct Flow {
    pub(super) credits: SendCredits,
    pub(super) receives: Receives,
    /// Whether both ends send barrier notices.
    pub(super) has_notices: bool,
}

/// Each has what exists then.
#[derive(Default)]
pub(super) enum Phase {
    #[default]
    NoQp,
    Reset(Queues),
    /// It replaces used receives, but cannot send: ahead of the RTU.
    Receiving(Queues, Flow),
    Open(Queues, Flow),
    /// It takes no posts, but goes on with the writes that either end has accepted.
    Finishing(Queues, Flow),
    /// It posts nothing more. The fault is the first, from which any others follow.
    Stopped(Queues, Option<Fault>),
}

impl Phase {
    #[inline]
    pub(super) fn queues(&mut self) -> Option<&mut Queues> {
        match self {
            Self::NoQp => None,
            Self::Reset(queues) | Self::Stopped(queues, _) => Some(queues),
            Self::Receiving(queues, _) | Self::Open(queues, _) | Self::Finishing(queues, _) => {
                Some(queues)
            }
        }
    }

    #[inline]
    pub(super) fn flow(&mut self) -> Option<&mut Flow> {
        match self {
            Self::Receiving(_, flow) | Self::Open(_, flow) | Self::Finishing(_, flow) => Some(flow),
            _ => None,
        }
    }

    pub(super) fn stop(&mut self, fault: Option<Fault>) {
        *self = match take(self) {
            Self::Reset(queues)
            | Self::Receiving(queues, _)
            | Self::Open(queues, _)
            | Self::Finishing(queues, _) => Self::Stopped(queues, fault),
            other => other,
        };
    }
}
