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
mod rv_attachment;
mod rv_clock;
mod rv_conn;
mod rv_device;
mod rv_error;
#[cfg(CONFIG_INFINIBAND_RV_KUNIT_TEST)]
mod rv_examples;
mod rv_file;
mod rv_history;
mod rv_job;
mod rv_log;
mod rv_mr_cache;
mod rv_node;
mod rv_open_files;
mod rv_params;
mod rv_pinned;
mod rv_quota;
mod rv_rdma;
mod rv_ring;
mod rv_table;

use abstractions::{
    actor::Actor,
    misc_device,
    rdma::{
        client::{self, DeviceEvent},
        device::Device,
    },
    shared::{Runtime, Shared},
};
use kernel::prelude::*;
use rv_conn::Cause;
use rv_device::Adapter;
use rv_file::File;
use rv_node::Node;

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
        rv_params::report_unusable();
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

/// A device that files may attach to. Dropping takes it from them, and sleeps.
pub(crate) struct OfferedDevice {
    node: Node,
    number: u64,
    adapter: Actor<Adapter>,
}

impl Drop for OfferedDevice {
    fn drop(&mut self) {
        let files = self.node.remove_device(self.number);
        self.adapter.device().begin_removal();
        // First, so that no file has to wait for its writes.
        self.adapter.resources.lanes.fail(Cause::DeviceRemoved);
        files.for_each(|file| file.detach());
    }
}

/// The `ib_client`.
impl client::Client for Node {
    type Data = Shared<OfferedDevice>;

    fn add(&self, device: Device) -> Result<Self::Data> {
        let adapter = Adapter::new(device, &self.history)?;
        Shared::new(OfferedDevice {
            node: self.clone(),
            number: self.add_device(&adapter)?,
            adapter,
        })
    }

    fn event(device: &Self::Data, event: DeviceEvent) {
        Adapter::notify(&device.adapter, event);
    }

    /// Leaves the work to the workqueue. User MRs hold uverbs files, and a file that this task
    /// puts is released only when it returns to user mode. Before that uverbs waits for the file,
    /// unless the driver has `disassociate_ucontext`.
    fn remove(&self, device: Self::Data) {
        drop(device);
    }
}
