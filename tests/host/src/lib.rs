// SPDX-License-Identifier: GPL-2.0

//! Host tests of the module's pure files, compiled from the sources that the module uses.
//!
//! `cargo test -p rv-host-tests` runs them. With `RV_SOAK` set the model checks have larger
//! bounds. `-- --show-output` shows their state counts.

#![cfg(test)]

// The queues keep their items in the kernel's trees, for which this crate stands in.
extern crate self as kernel;
mod alloc {
    pub type Flags = ();
}
mod error {
    pub type Result<T> = std::result::Result<T, ()>;
}
mod rbtree;

#[path = "../../../rv_rdma/credits.rs"]
mod credits;
#[path = "../../../rv_ring/cursor.rs"]
mod cursor;
#[path = "../../../rv_conn/events.rs"]
mod events;
#[path = "../../../rv_rdma/fair_queue.rs"]
mod fair_queue;
#[path = "../../../rv_conn/machine.rs"]
mod machine;
#[path = "../../../rv_rdma/send_queue.rs"]
mod send_queue;
#[path = "../../../rv_conn/wire.rs"]
mod wire;

mod checker;
mod credits_model;
mod credits_tests;
mod cursor_tests;
mod fair_queue_tests;
mod lane_model;
mod machine_tests;
mod send_queue_model;
mod wire_tests;
