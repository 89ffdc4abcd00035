// SPDX-License-Identifier: GPL-2.0

//! Refused calls, and the faults of lanes.

use super::{name, peer_address};
use crate::{
    clock::{Clock, UnixTime},
    text::printable,
};
use rv::{
    RefusalCause,
    history::{self, FaultCause},
    sys::*,
};
use serde::Serialize;
use std::fmt::{self, Display, Formatter};

#[derive(Serialize)]
pub struct Refusal {
    pub count: u64,
    pub time: UnixTime,
    pub age_seconds: f64,
    pub call: &'static str,
    pub errno: String,
    pub cause: &'static str,
    pub message: String,
    pub value: Option<u64>,
    pub limit: Option<u64>,
}

#[derive(Serialize)]
pub struct Fault {
    pub time: UnixTime,
    pub peer: String,
    pub cause: &'static str,
    pub message: String,
}

#[derive(Serialize)]
pub struct FaultCounts {
    pub peer: Option<String>,
    pub cause: &'static str,
    pub recoveries: u64,
    pub failures: u64,
    pub last_recovery_time: Option<UnixTime>,
    pub last_failure_time: Option<UnixTime>,
}

impl Refusal {
    pub fn new(call: history::RefusedCall, clock: Clock) -> Self {
        let refusal = call.refusal;
        Self {
            count: call.count,
            time: clock.unix(call.time),
            age_seconds: clock.age_seconds(call.time),
            call: match call.command {
                RV_IOCTL_ATTACH | RV_IOCTL_ATTACH_R5 => "attach",
                RV_IOCTL_REG_MEM | RV_IOCTL_REG_MEM_R4 | RV_IOCTL_REG_MEM_R1 => "register",
                RV_IOCTL_CONN_CREATE => "create",
                RV_IOCTL_CONN_CONNECT => "connect",
                _ => "other",
            },
            errno: format!("{:?}", call.errno),
            cause: refusal_cause(refusal.cause()),
            message: printable(refusal.to_string().as_bytes()),
            value: refusal.value(),
            limit: refusal.limit().or(refusal.expected()),
        }
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}: {}", self.call, self.errno, self.message)
    }
}

impl Fault {
    pub fn new(fault: &history::Fault, clock: Clock) -> Self {
        Self {
            time: clock.unix(fault.time),
            peer: peer_address(fault.peer),
            cause: fault_cause(fault.cause),
            message: name(&fault.message),
        }
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "peer {}, cause {}: {}",
            self.peer, self.cause, self.message
        )
    }
}

impl FaultCounts {
    pub fn new(counts: &history::FaultCounts, clock: Clock) -> Self {
        Self {
            peer: counts.peer.map(peer_address),
            cause: fault_cause(counts.cause),
            recoveries: counts.recoveries,
            failures: counts.failures,
            last_recovery_time: counts.last_recovery.map(|time| clock.unix(time)),
            last_failure_time: counts.last_failure.map(|time| clock.unix(time)),
        }
    }
}

fn fault_cause(cause: FaultCause) -> &'static str {
    match cause {
        FaultCause::Unreachable => "unreachable",
        FaultCause::Local => "local",
        FaultCause::Peer => "peer",
        FaultCause::Qp => "qp",
        FaultCause::NoJob => "no_job",
        FaultCause::Settings => "settings",
        FaultCause::Program => "program",
        _ => "unknown",
    }
}

fn refusal_cause(cause: RefusalCause) -> &'static str {
    match cause {
        RefusalCause::Argument => "argument",
        RefusalCause::State => "state",
        RefusalCause::Unsupported => "unsupported",
        RefusalCause::NoDevice => "no_device",
        RefusalCause::Address => "address",
        RefusalCause::Namespace => "namespace",
        RefusalCause::Mismatch => "mismatch",
        RefusalCause::MrSize => "mr_size",
        RefusalCause::CacheSize => "cache_size",
        RefusalCause::Memlock => "memlock",
        RefusalCause::Cgroup => "cgroup",
        RefusalCause::Limit => "limit",
        RefusalCause::Pages => "pages",
        RefusalCause::NoMemory => "no_memory",
        RefusalCause::Driver => "driver",
        _ => "unknown",
    }
}
