// SPDX-License-Identifier: GPL-2.0

//! Host tests of the module's pure files, compiled from the sources that the module uses.
//!
//! `cargo test -p rv-host-tests` runs them. With `RV_SOAK` set the model checks have larger
//! bounds. `-- --show-output` shows their state counts.

#![cfg(test)]

#[path = "../../../rv_rdma/credits.rs"]
mod credits;
#[path = "../../../rv_ring/cursor.rs"]
mod cursor;
#[path = "../../../rv_conn/events.rs"]
mod events;
#[path = "../../../rv_conn/machine.rs"]
mod machine;
#[path = "../../../rv_conn/wire.rs"]
mod wire;

mod checker;
mod credits_model;
mod credits_tests;
mod cursor_tests;
mod lane_model;
mod machine_tests;
mod wire_tests;
