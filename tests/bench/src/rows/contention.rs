// SPDX-License-Identifier: GPL-2.0

//! Wall-clock times with every CPU busy, which instruction counts say nothing about.

use super::writes::SMALL;
use crate::{
    Result,
    machine::{Machine, catch},
    paths::{Burst, Path, RvPath, VerbsPath, WINDOW},
    report::{Figure, MICROSECONDS, Samples},
};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use std::{hint, sync::Barrier, thread, time::Instant};

const SHARING_RANKS: usize = 4;
const BURSTS: usize = 8;
const TIMED_WRITES: usize = 400;
const TARGET: f64 = 1.2;

/// Runs `work` on `count` threads at once, each pinned to a CPU and with a path of its own.
///
/// `label` names it in a profile, as so many `writes` of each thread.
fn in_parallel<P: Path, T: Send>(
    (machine, label): (&Machine, &str),
    [count, writes]: [usize; 2],
    connect: impl Fn() -> Result<P> + Sync,
    work: impl Fn(&mut P) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (cpus, barrier) = (
        thread::available_parallelism()?.get(),
        Barrier::new(count + 1),
    );
    let prepare = |number: usize| -> Result<P> {
        let mut cpu = CpuSet::new();
        cpu.set(number % cpus)?;
        sched_setaffinity(Pid::from_raw(0), &cpu)?;
        let mut path = connect()?;
        path.warm_up().map(|()| path)
    };
    let rank = |number| {
        let mut path = catch(|| prepare(number));
        // Once for being ready, and once for the start.
        barrier.wait();
        barrier.wait();
        let result = path.as_mut().ok().map(&work);
        // Tearing a path down would disturb those that are still being timed.
        barrier.wait();
        path?;
        result.ok_or("no path")?
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|number| scope.spawn(move || rank(number))));
        barrier.wait();
        // The meter first lets the guest finish with the paths of the last measurement.
        machine.meter.cost(label, count * writes, || {
            barrier.wait();
            barrier.wait();
            Ok(())
        })?;
        let results = threads.into_iter().map(|thread| thread.join());
        results
            .map(|result| result.map_err(|_| "a rank panicked")?)
            .collect()
    })
}

fn microseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e6
}

/// Microseconds for each write of the whole node.
fn stream<P: Path>(name: (&Machine, &str), connect: impl Fn() -> Result<P> + Sync) -> Result<f64> {
    let spans = in_parallel(name, [SHARING_RANKS, BURSTS * WINDOW], connect, |path| {
        let start = Instant::now();
        (0..BURSTS).try_for_each(|_| path.exchange(Burst::Streamed, thread::yield_now))?;
        Ok((start, Instant::now()))
    })?;
    let start = spans.iter().map(|span| span.0).min().ok_or("no ranks")?;
    let end = spans.iter().map(|span| span.1).max().ok_or("no ranks")?;
    Ok((end - start).as_secs_f64() * 1e6 / (SHARING_RANKS * BURSTS * WINDOW) as f64)
}

/// Several ranks stream over one connection, or each over a QP of its own.
pub fn shared_connection(machine: &Machine) -> Result<Vec<Figure>> {
    let (nodes, job) = (machine.nodes()?, machine.new_job());
    let figure = Figure::new(
        "shared",
        stream((machine, "shared"), || RvPath::new(nodes, &job, SMALL))?,
        MICROSECONDS,
    );
    let baseline = stream((machine, "shared baseline"), || {
        VerbsPath::new(nodes, SMALL)
    })?;
    Ok(vec![
        figure
            .beside("an RC pair per rank", baseline)
            .ratio_at_most(TARGET),
    ])
}

fn latencies<P: Path>(
    name: (&Machine, &str),
    connect: impl Fn() -> Result<P> + Sync,
) -> Result<Samples> {
    let times = in_parallel(
        name,
        [thread::available_parallelism()?.get(), TIMED_WRITES],
        connect,
        |path| {
            let time = |_| {
                let start = Instant::now();
                path.exchange(Burst::Single, hint::spin_loop)?;
                Ok(microseconds_since(start))
            };
            (0..TIMED_WRITES).map(time).collect::<Result<Vec<_>>>()
        },
    )?;
    Ok(Samples::new(times.concat()).ok_or("no samples")?)
}

/// A rank on each CPU posts a write and spins for its events, never giving the CPU up.
pub fn busy_latency(machine: &Machine) -> Result<Vec<Figure>> {
    let (nodes, job) = (machine.nodes()?, machine.new_job());
    let ours = latencies((machine, "latency"), || RvPath::new(nodes, &job, SMALL))?;
    let baseline = latencies((machine, "latency baseline"), || {
        VerbsPath::new(nodes, SMALL)
    })?;
    let figure = |percent| {
        let name = format!("latency/p{percent}");
        let figure = Figure::new(name, ours.percentile(percent), MICROSECONDS);
        figure
            .beside("an RC pair per rank", baseline.percentile(percent))
            .ratio_at_most(TARGET)
    };
    Ok(vec![figure(50), figure(99)])
}
