// SPDX-License-Identifier: GPL-2.0

//! Writes, from the post until the events of both ends have been read.

use crate::{
    Result,
    machine::Machine,
    paths::{Burst, Path, RvPath, VerbsPath},
    report::{Figure, INSTRUCTIONS},
};
use std::thread;

pub const SMALL: usize = 64;
const LARGE: usize = 128 << 10;

/// Enough that reposted receives and grants take their share.
const SMALL_WRITES: usize = 2048;
const LARGE_WRITES: usize = 32;

#[derive(Clone, Copy)]
struct Load {
    len: usize,
    writes: usize,
    burst: Burst,
}

impl Load {
    fn small(burst: Burst) -> Self {
        Self {
            len: SMALL,
            writes: SMALL_WRITES,
            burst,
        }
    }

    fn on(self, machine: &Machine, label: &str, mut path: impl Path) -> Result<f64> {
        path.warm_up()?;
        // Soft-RoCE works in kernel threads, which need the one CPU.
        let exchange = |_| path.exchange(self.burst, thread::yield_now);
        let mut bursts = 0..self.writes / self.burst.writes();
        let work = || bursts.try_for_each(exchange);
        machine.meter.instructions(label, self.writes, work)
    }

    fn on_rv(self, machine: &Machine, name: &str) -> Result<Figure> {
        let path = RvPath::new(machine.nodes()?, &machine.new_job(), self.len)?;
        Ok(Figure::new(
            name,
            self.on(machine, name, path)?,
            INSTRUCTIONS,
        ))
    }

    fn on_verbs(self, machine: &Machine, name: &str) -> Result<f64> {
        let path = VerbsPath::new(machine.nodes()?, self.len)?;
        self.on(machine, &format!("{name} baseline"), path)
    }

    fn compare(self, machine: &Machine, name: &str, target: f64) -> Result<Vec<Figure>> {
        let figure = self.on_rv(machine, name)?;
        let figure = figure.beside("verbs RC pair", self.on_verbs(machine, name)?);
        Ok(vec![figure.ratio_at_most(target)])
    }
}

pub fn single(machine: &Machine) -> Result<Vec<Figure>> {
    Load::small(Burst::Single).compare(machine, "write", 1.15)
}

pub fn streamed(machine: &Machine) -> Result<Vec<Figure>> {
    Load::small(Burst::Streamed).compare(machine, "stream", 0.80)
}

pub fn large(machine: &Machine) -> Result<Vec<Figure>> {
    let load = Load {
        len: LARGE,
        writes: LARGE_WRITES,
        burst: Burst::Single,
    };
    load.compare(machine, "write-128k", 1.01)
}

pub fn batched(machine: &Machine) -> Result<Vec<Figure>> {
    let load = Load::small(Burst::Batched);
    let figure = load.on_rv(machine, "batch")?;
    let batched = load.on_verbs(machine, "batch")?;
    let streamed = Load::small(Burst::Streamed).on_verbs(machine, "stream")?;
    let beside_batched = figure
        .renamed("batch/chained")
        .beside("verbs, chained", batched);
    let beside_streamed = figure.beside("verbs, streamed", streamed);
    Ok(vec![
        beside_streamed.ratio_at_most(0.75),
        beside_batched.ratio_at_most(1.10),
    ])
}
