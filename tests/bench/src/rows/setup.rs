// SPDX-License-Identifier: GPL-2.0

//! Joining a job, connecting to a peer, and connecting again after a failure.

use super::writes::SMALL;
use crate::{
    Result,
    machine::{Machine, sleep_until},
    meter::{Cost, await_freed_memory, kernel_kib},
    paths::{Path, RvPath},
    report::{Figure, INSTRUCTIONS, KIB, MILLISECONDS},
    steps::{attach_each, connect, resident_pages, write_on_each_lane},
    worker::Worker,
};
use rv::sys::rv_post_write_params_in;
use rv_fixture::Rank;

const RANKS: usize = 32;
/// One more than share their CQs, so that the further ones bear exactly their part of those.
const PEERS: usize = 11;
/// Once for each lane.
const FAILURES: usize = 4;

pub fn further_rank(machine: &Machine) -> Result<Vec<Figure>> {
    let ([node], job) = (machine.nodes()?, machine.new_job());
    let workers = (0..RANKS).map(|_| Worker::spawn(|| Rank::attach(node, &job)));
    let workers = Vec::from_iter(workers);
    let _first = Rank::attach(node, &job);
    workers.iter().for_each(Worker::warm_up);
    let toggle = |rank: usize| {
        workers[rank].toggle();
        Ok(())
    };

    await_freed_memory();
    let before = kernel_kib()?;
    let join = machine.meter.each("rank", RANKS, toggle)?;
    let memory = (kernel_kib()? - before) / RANKS as f64;
    let close = machine.meter.each("rank/close", RANKS, toggle)?;
    Ok(vec![
        Figure::new("rank", join, INSTRUCTIONS).at_most(300_000.0),
        Figure::new("rank/memory", memory, KIB).at_most(64.0),
        Figure::new("rank/close", close, INSTRUCTIONS),
    ])
}

/// Connects `PEERS + 1` nodes all with all, but for the first connection of each.
///
/// So both ends of every connection measured have a peer already.
pub fn further_peer(machine: &Machine) -> Result<Vec<Figure>> {
    let ranks = attach_each(machine.nodes::<{ PEERS + 1 }>()?, &machine.new_job());
    let [first, others @ ..] = ranks.as_slice() else {
        return Err("no nodes".into());
    };
    others
        .iter()
        .try_for_each(|other| connect(first, other).map(drop))?;
    let pairs = (0..PEERS).flat_map(|one| (0..one).map(move |other| (one, other)));
    let (pairs, buffer) = (Vec::from_iter(pairs), resident_pages(1));
    let sources = Vec::from_iter(others.iter().map(|rank| rank.register(&buffer)));

    await_freed_memory();
    let before = kernel_kib()?;
    let mut conns = Vec::new();
    let cost = machine.meter.each("peer", pairs.len(), |pair| {
        let (one, other) = pairs[pair];
        conns.push((one, connect(&others[one], &others[other])?));
        Ok(())
    })?;
    for (one, conn) in conns {
        write_on_each_lane(&others[one], conn, &sources[one]);
    }
    let memory = (kernel_kib()? - before) / (2 * pairs.len()) as f64;
    Ok(vec![
        Figure::new("peer", cost, INSTRUCTIONS).at_most(1_500_000.0),
        Figure::new("peer/memory", memory, KIB).at_most(200.0),
    ])
}

/// Breaks a lane with a wrong key, and waits for the bad event and a higher connection count.
pub fn recover(
    machine: &Machine,
    label: &str,
    sender: &Rank,
    write: rv_post_write_params_in,
) -> Result<Cost> {
    let rkey = !write.rkey;
    machine.meter.cost(label, 1, || {
        let posted = sender
            .file
            .post(rv_post_write_params_in { rkey, ..write })?;
        let count = || sender.file.conn_count(write.handle, posted.sconn_index);
        sleep_until("a recovery", || Ok(count()? != posted.conn_count))?;
        let failed = sender.ring.pop().filter(|event| event.wc.status != 0);
        failed
            .map(drop)
            .ok_or_else(|| "a write with a wrong key did not fail".into())
    })
}

pub fn recovery(machine: &Machine) -> Result<Vec<Figure>> {
    let mut path = RvPath::new(machine.nodes()?, &machine.new_job(), SMALL)?;
    path.warm_up()?;
    let mut slowest: f64 = 0.0;
    for _ in 0..FAILURES {
        slowest = slowest.max(recover(machine, "recovery", &path.sender, path.write)?.milliseconds);
    }
    Ok(vec![
        Figure::new("recovery", slowest, MILLISECONDS).at_most(10.0),
    ])
}
