// SPDX-License-Identifier: GPL-2.0

//! rv: RDMA writes over a few kernel-owned queue pairs that all ranks of a job share.
//!
//! `docs/architecture.md` describes the parts, who owns what, and the order of the locks.

#![deny(unsafe_code)]
// A panic is an oops, and nearly every value here comes from a process or from the wire.
#![deny(
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]

mod abstractions;
mod rv_clock;
mod rv_conn;
mod rv_device;
mod rv_file;
mod rv_job;
mod rv_log;
mod rv_mr_cache;
mod rv_params;
mod rv_quota;
mod rv_rdma;
mod rv_ring;
mod rv_table;

use abstractions::{misc_device, rdma::client, shared::Runtime};
use kernel::prelude::*;
use rv_file::{node::Node, File};

module! {
    type: Rv,
    name: "rv",
    description: "RDMA rendezvous: shared queue pairs and a registration cache for MPI jobs",
    license: "GPL",
}

/// The fields are dropped in this order: no new files, then no devices, then no work.
struct Rv {
    _file: misc_device::Registration<File>,
    _client: client::Registration<Node>,
    _runtime: Runtime,
}

impl kernel::Module for Rv {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let runtime = Runtime::start(c"rv")?;
        let node = Node::new()?;
        let client = client::Registration::new(c"rv", node.clone())?;
        Ok(Self {
            _file: misc_device::Registration::new(c"rv", 0o666, node)?,
            _client: client,
            _runtime: runtime,
        })
    }
}
