// SPDX-License-Identifier: GPL-2.0

//! How the cache's costs grow with the number of entries.

use super::cache::scatter;
use crate::{
    Result,
    machine::{Machine, expect},
    report::{Figure, INSTRUCTIONS},
    steps::{Span, cache, resident_pages},
};
use nix::sys::mman::{MmapAdvise, madvise};
use rv::{Config, raw::ACCESS_KERNEL_WRITABLE};
use rv_fixture::Rank;
use std::ptr::NonNull;

const SIZES: [usize; 3] = [100, 10_000, 100_000];
const OPERATIONS: [&str; 4] = ["hit", "evict", "miss", "invalidate"];
const CACHE_MIB: u32 = 512;

/// Entries that go and come back at a time: few enough to leave the smallest cache about its size.
const TURNOVER: usize = 25;
const PASSES: usize = 8;
const HITS: usize = 500;

fn discard(page: Span) -> Result<()> {
    let start = NonNull::new(page.addr as *mut _).ok_or("a span at address 0")?;
    // SAFETY: A span lies in a `Buffer`, whose bytes may change at any time.
    Ok(unsafe { madvise(start, page.length as usize, MmapAdvise::MADV_DONTNEED) }?)
}

/// One pass over a cache that holds the first `size` of `pages`, in the order of [`OPERATIONS`].
fn pass(
    machine: &Machine,
    rank: &Rank,
    pages: Span,
    size: usize,
    number: usize,
) -> Result<[f64; 4]> {
    let page = |turn| pages.page(scatter(number * TURNOVER + turn, size));
    let register = |turn| cache(rank, page(turn));
    let evict = |turn| {
        let Span { addr, length } = page(turn);
        rank.file
            .evict_exact(addr, length, ACCESS_KERNEL_WRITABLE)?;
        Ok(())
    };
    let [hit, evicted, miss, invalidated] = OPERATIONS.map(|name| format!("entries/{size}/{name}"));

    let before = rank.cache_stats();
    let costs = [
        machine.meter.each(&hit, HITS, register)?,
        machine.meter.each(&evicted, TURNOVER, evict)?,
        machine.meter.each(&miss, TURNOVER, register)?,
        machine
            .meter
            .each(&invalidated, TURNOVER, |turn| discard(page(turn)))?,
    ];
    let after = rank.cache_stats();
    expect("hits", after.hit - before.hit, HITS)?;
    expect("evictions", after.evict - before.evict, TURNOVER)?;
    expect("misses", after.miss - before.miss, TURNOVER)?;
    expect("invalidations", after.remove - before.remove, TURNOVER)?;
    (0..TURNOVER).try_for_each(register)?;
    Ok(costs)
}

/// The cost of `munmap` of one resident page that was never registered.
fn unrelated_munmap(machine: &Machine, label: &str) -> Result<f64> {
    let buffers = Vec::from_iter((0..200).map(|_| resident_pages(1)));
    machine.meter.instructions(label, buffers.len(), || {
        drop(buffers);
        Ok(())
    })
}

pub fn entries(machine: &Machine) -> Result<Vec<Figure>> {
    let [node] = machine.nodes()?;
    let [.., largest] = SIZES;
    let buffer = resident_pages(largest);
    let without_rv = unrelated_munmap(machine, "entries/munmap baseline")?;
    let job = Config {
        cache_mib: CACHE_MIB,
        ..machine.new_job()
    };
    let (rank, pages) = (Rank::attach(node, &job), Span::whole(&buffer));

    let mut figures = Vec::new();
    let (mut cached, mut smallest) = (0, None);
    for size in SIZES {
        (cached..size).try_for_each(|page| cache(&rank, pages.page(page)))?;
        cached = size;
        expect("entries", rank.cache_stats().count.into(), size)?;

        let mut costs = [0.0; OPERATIONS.len()];
        for number in 0..PASSES {
            for (mean, cost) in costs
                .iter_mut()
                .zip(pass(machine, &rank, pages, size, number)?)
            {
                *mean += cost / PASSES as f64;
            }
        }
        let smallest = *smallest.get_or_insert(costs);
        for ((name, cost), first) in OPERATIONS.into_iter().zip(costs).zip(smallest) {
            let figure = Figure::new(format!("entries/{size}/{name}"), cost, INSTRUCTIONS);
            figures.push(figure.beside("with 100 entries", first));
        }
        let name = format!("entries/{size}/munmap");
        let munmap = Figure::new(&name, unrelated_munmap(machine, &name)?, INSTRUCTIONS);
        figures.push(munmap.beside("without rv", without_rv));
    }
    // Before the buffer, or every entry would be invalidated first.
    drop(rank);
    Ok(figures)
}
