// SPDX-License-Identifier: GPL-2.0

//! `rvctl ping`, `bw` and `serve`.
//!
//! Two nodes meet over TCP, and start a job of their own. The caller then writes into the server's
//! slots in turn, and the server answers each write, which frees its slot. It sends a ping back
//! whole for the caller to check. Other writes it checks itself, and answers with one byte.

mod caller;
mod control;
mod link;
mod pattern;
mod server;

pub use caller::{bandwidth, ping};
pub use server::serve;

pub const MAX_SIZE: usize = 8 << 20;
pub const MAX_DEPTH: u32 = 64;
