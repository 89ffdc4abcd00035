// SPDX-License-Identifier: GPL-2.0

//! Hits and misses in the registration cache.

use crate::{
    Result,
    machine::{Machine, expect},
    paths,
    report::{Figure, INSTRUCTIONS},
    steps::{Span, cache, resident_pages},
};
use rv::{Errno, raw::File, sys::RV_MAGIC};
use rv_fixture::Rank;
use std::ptr;
use verbs::Context;

const HITS: usize = 8000;
const ENTRIES: usize = 2000;

/// Visits all of `count` places out of order. The step is a prime that divides no count in use.
pub fn scatter(turn: usize, count: usize) -> usize {
    turn * 7919 % count
}

fn refused_ioctl(file: &File) -> Result<()> {
    const UNKNOWN_COMMAND: u32 = RV_MAGIC << 8;
    // SAFETY: The argument is inaccessible.
    match unsafe { file.ioctl(UNKNOWN_COMMAND, ptr::null_mut()) } {
        Err(Errno::EINVAL) => Ok(()),
        other => Err(format!("an unknown ioctl gave {other:?}").into()),
    }
}

fn hits_among(machine: &Machine, name: &str, entries: usize, target: f64) -> Result<Vec<Figure>> {
    let [node] = machine.nodes()?;
    let buffer = resident_pages(entries);
    let (rank, pages) = (Rank::attach(node, &machine.new_job()), Span::whole(&buffer));
    (0..entries).try_for_each(|page| cache(&rank, pages.page(page)))?;

    let hit = |turn| cache(&rank, pages.page(scatter(turn, entries)));
    let cost = machine.meter.each(name, HITS, hit)?;
    expect("hits", rank.cache_stats().hit, HITS)?;

    let refuse = |_| refused_ioctl(&rank.file).and_then(|()| refused_ioctl(&rank.file));
    let baseline = machine
        .meter
        .each(&format!("{name} baseline"), HITS, refuse)?;
    let figure = Figure::new(name, cost, INSTRUCTIONS).beside("two refused ioctls", baseline);
    Ok(vec![figure.ratio_at_most(target)])
}

pub fn hit(machine: &Machine) -> Result<Vec<Figure>> {
    hits_among(machine, "hit", 1, 1.35)
}

pub fn hit_among_many(machine: &Machine) -> Result<Vec<Figure>> {
    hits_among(machine, "hit-2000", ENTRIES, 1.45)
}

/// The job is new, so its pool has no MR to offer.
pub fn miss(machine: &Machine) -> Result<Vec<Figure>> {
    let [node] = machine.nodes()?;
    let buffer = resident_pages(ENTRIES);
    let (rank, pages) = (Rank::attach(node, &machine.new_job()), Span::whole(&buffer));
    let cost = machine
        .meter
        .each("miss", ENTRIES, |page| cache(&rank, pages.page(page)))?;
    expect("misses", rank.cache_stats().miss, ENTRIES)?;
    drop(rank);

    let pd = Context::open(&node.device)?.alloc_pd()?;
    let mut regions = Vec::with_capacity(ENTRIES);
    let baseline = machine.meter.each("miss baseline", ENTRIES, |page| {
        paths::register(&pd, pages.page(page)).map(|region| regions.push(region))
    })?;
    let figure = Figure::new("miss", cost, INSTRUCTIONS).beside("ibv_reg_mr", baseline);
    Ok(vec![figure.ratio_at_most(1.5)])
}
