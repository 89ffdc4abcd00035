// SPDX-License-Identifier: GPL-2.0

//! Counts what the whole machine spends: CPU time and kernel memory.
//!
//! Under `scripts/vm --icount` a nanosecond of CPU time is one instruction.

use crate::Result;
use nix::time::{ClockId, clock_gettime};
use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::FileExt,
    path::Path,
    thread,
    time::{Duration, Instant},
};

/// The root of a cgroup v1 hierarchy has the one total of all tasks' CPU time that is exact to the
/// nanosecond. `tests/bench/run` mounts it.
const CPU_USAGE: &str = "/run/cpuacct/cpuacct.usage";

/// Long enough for work that was left to kernel threads, an RCU grace period included.
const SETTLE: Duration = Duration::from_millis(40);

/// The cost of one operation.
#[derive(Clone, Copy)]
pub struct Cost {
    pub instructions: f64,
    /// Until the caller could go on, waiting included.
    pub milliseconds: f64,
}

pub struct Meter {
    usage: File,
    windows: Option<File>,
    /// What measuring nothing costs.
    overhead: u64,
}

impl Meter {
    pub fn new(windows: Option<&Path>) -> Result<Self> {
        let mut meter = Self {
            usage: File::open(CPU_USAGE).map_err(|error| format!("{CPU_USAGE}: {error}"))?,
            windows: None,
            overhead: 0,
        };
        let mut least = u64::MAX;
        for _ in 0..5 {
            least = least.min(meter.instructions("", 1, || Ok(()))? as u64);
        }
        meter.overhead = least;
        meter.windows = windows.map(File::create).transpose()?;
        Ok(meter)
    }

    fn settled_usage(&self) -> Result<u64> {
        thread::sleep(SETTLE);
        let mut text = [0; 24];
        let len = self.usage.read_at(&mut text, 0)?;
        Ok(std::str::from_utf8(&text[..len])?.trim_end().parse()?)
    }

    /// Runs `work`, which is `count` operations. `label` names it in a profile.
    pub fn cost(
        &self,
        label: &str,
        count: usize,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Cost> {
        let before = self.settled_usage()?;
        let (opened, start) = (monotonic()?, Instant::now());
        work()?;
        let elapsed = start.elapsed();
        let spent = (self.settled_usage()? - before).saturating_sub(self.overhead);
        if let Some(mut windows) = self.windows.as_ref() {
            let line = format!("{opened:.6} {:.6} {spent} {count} {label}\n", monotonic()?);
            windows.write_all(line.as_bytes())?;
        }
        Ok(Cost {
            instructions: spent as f64 / count as f64,
            milliseconds: elapsed.as_secs_f64() * 1e3 / count as f64,
        })
    }

    pub fn instructions(
        &self,
        label: &str,
        count: usize,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<f64> {
        Ok(self.cost(label, count, work)?.instructions)
    }

    /// The instructions of one `operation`, out of `count` that are given their number.
    pub fn each(
        &self,
        label: &str,
        count: usize,
        operation: impl FnMut(usize) -> Result<()>,
    ) -> Result<f64> {
        self.instructions(label, count, || (0..count).try_for_each(operation))
    }
}

fn monotonic() -> Result<f64> {
    Ok(Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_secs_f64())
}

/// Waits until what earlier rounds freed has gone: `kfree_rcu` keeps things for up to 5 s.
pub fn await_freed_memory() {
    thread::sleep(Duration::from_secs(6));
}

/// `SUnreclaim` plus `VmallocUsed`.
pub fn kernel_kib() -> Result<f64> {
    fs::write("/proc/sys/vm/stat_refresh", "1")?;
    let meminfo = fs::read_to_string("/proc/meminfo")?;
    let field = |name: &str| -> Result<f64> {
        let line = meminfo.lines().find_map(|line| line.strip_prefix(name));
        let value = line.and_then(|line| line.split_whitespace().next());
        Ok(value.ok_or(format!("meminfo has no {name}"))?.parse()?)
    };
    Ok(field("SUnreclaim:")? + field("VmallocUsed:")?)
}
