// SPDX-License-Identifier: GPL-2.0

//! The machine that the benchmark runs on. Each IPv4 address of its first device acts as a node.

use crate::{Result, meter::Meter};
use nix::sys::prctl;
use rv::{Config, Port};
use rv_fixture::PATIENCE;
use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    process, thread,
    time::{Duration, Instant},
};

const PSM3_SERVICE_ID: u64 = 0x1000_1255_0000_0001;
const PSM3_RING_SLOTS: u32 = 192;
/// PSM3 asks for 1024, which is more than soft-RoCE can register at once.
const POOLED_MR_PAGES: u32 = 512;

pub struct Machine {
    pub meter: Meter,
    nodes: Vec<Port>,
    jobs: Cell<u32>,
}

impl Machine {
    pub fn new(windows: Option<&Path>) -> Result<Self> {
        // Whether a buffer gets huge pages is chance, and changes what pinning it costs.
        prctl::set_thp_disable(true)?;
        let mut nodes = Port::all()?;
        nodes.retain(|port| port.ip().is_some_and(|address| address.is_ipv4()));
        let device = nodes.first().map(|port| port.device.clone());
        nodes.retain(|port| Some(&port.device) == device.as_ref());
        Ok(Self {
            meter: Meter::new(windows)?,
            nodes,
            jobs: Cell::new(0),
        })
    }

    pub fn nodes<const N: usize>(&self) -> Result<&[Port; N]> {
        let missing = || format!("this needs {N} IPv4 addresses on one RDMA device").into();
        self.nodes.first_chunk().ok_or_else(missing)
    }

    /// The settings that PSM3 attaches with, and a key that has not been used before.
    pub fn new_job(&self) -> Config {
        let number = self.jobs.replace(self.jobs.get() + 1);
        Config {
            service_id: PSM3_SERVICE_ID,
            ring_slots: PSM3_RING_SLOTS,
            pooled_mr_pages: POOLED_MR_PAGES,
            ..Config::new(format!("{:08x}{number:08x}", process::id()).as_bytes())
        }
    }
}

/// Turns a panic of the fixture, which has printed its cause, into an error.
pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| "a step failed")?
}

/// Sleeps between looks, since spinning through a timer would count as work.
pub fn sleep_until(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        if start.elapsed() > PATIENCE {
            return Err(format!("gave up waiting for {what}").into());
        }
        thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

/// Fails unless a counter shows that the operations measured were the ones meant.
pub fn expect(what: &str, found: u64, expected: usize) -> Result<()> {
    if found != expected as u64 {
        return Err(format!("{found} {what}, not {expected}").into());
    }
    Ok(())
}
