// SPDX-License-Identifier: GPL-2.0

//! The state of a port's QP 1, which carries the connection manager's messages.

use crate::text::printable;
use rv::Port;
use serde::Deserialize;
use std::process::Command;

/// Where iproute2 may have put it. A prolog has no PATH.
const PROGRAMS: [&str; 2] = ["/usr/bin/rdma", "/usr/sbin/rdma"];

#[derive(Deserialize)]
struct Qp {
    state: String,
}

/// Gives nothing if it can send, or if iproute2 is not there to ask.
pub fn bad_state(port: &Port) -> Option<String> {
    let link = format!("{}/{}", port.device, port.number);
    let arguments = ["-j", "resource", "show", "qp", "link", &link, "type", "GSI"];
    let ask = |program| Command::new(program).args(arguments).output().ok();
    let listing = PROGRAMS.into_iter().find_map(ask)?.stdout;
    let qps: Vec<Qp> = serde_json::from_slice(&listing).ok()?;
    // Not every driver reports RTS for a QP 1 that works.
    let has_failed = |qp: &&Qp| matches!(qp.state.as_str(), "ERR" | "SQE");
    Some(printable(qps.iter().find(has_failed)?.state.as_bytes()))
}
