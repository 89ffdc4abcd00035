// SPDX-License-Identifier: GPL-2.0

//! Writes, from the post until the events of both ends have been read.

use crate::{
    Result,
    lab::Lab,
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

    fn on(self, lab: &Lab, label: &str, mut path: impl Path) -> Result<f64> {
        path.warm_up()?;
        // Soft-RoCE works in kernel threads, which need the one CPU.
        let exchange = |_| path.exchange(self.burst, thread::yield_now);
        let mut bursts = 0..self.writes / self.burst.writes();
        let work = || bursts.try_for_each(exchange);
        lab.meter.instructions(label, self.writes, work)
    }

    fn on_rv(self, lab: &Lab, name: &str) -> Result<Figure> {
        let path = RvPath::new(lab.nodes()?, &lab.new_job(), self.len)?;
        Ok(Figure::new(name, self.on(lab, name, path)?, INSTRUCTIONS))
    }

    fn on_verbs(self, lab: &Lab, name: &str) -> Result<f64> {
        let path = VerbsPath::new(lab.nodes()?, self.len)?;
        self.on(lab, &format!("{name} baseline"), path)
    }

    fn compare(self, lab: &Lab, name: &str, target: f64) -> Result<Vec<Figure>> {
        let figure = self.on_rv(lab, name)?;
        let figure = figure.beside("verbs RC pair", self.on_verbs(lab, name)?);
        Ok(vec![figure.ratio_at_most(target)])
    }
}

pub fn single(lab: &Lab) -> Result<Vec<Figure>> {
    Load::small(Burst::Single).compare(lab, "write", 1.15)
}

pub fn streamed(lab: &Lab) -> Result<Vec<Figure>> {
    Load::small(Burst::Streamed).compare(lab, "stream", 0.85)
}

pub fn large(lab: &Lab) -> Result<Vec<Figure>> {
    let load = Load {
        len: LARGE,
        writes: LARGE_WRITES,
        burst: Burst::Single,
    };
    load.compare(lab, "write-128k", 1.01)
}

pub fn batched(lab: &Lab) -> Result<Vec<Figure>> {
    let load = Load::small(Burst::Batched);
    let figure = load.on_rv(lab, "batch")?;
    let batched = load.on_verbs(lab, "batch")?;
    let streamed = Load::small(Burst::Streamed).on_verbs(lab, "stream")?;
    let beside_batched = figure
        .renamed("batch/chained")
        .beside("verbs, chained", batched);
    let beside_streamed = figure.beside("verbs, streamed", streamed);
    Ok(vec![beside_streamed.ratio_at_most(0.75), beside_batched])
}
