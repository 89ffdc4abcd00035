// SPDX-License-Identifier: GPL-2.0

//! A peer that sends without credits and with deep QPs, as Intel's module does.

use super::{
    fairness::{DEEP_QPS, Sender, ahead_of_the_device},
    overload::rnr_naks,
    writes::SMALL,
};
use crate::{
    Result,
    machine::{Machine, sleep_until},
    paths::RvPath,
    report::{Figure, MICROSECONDS},
};
use rv::Config;
use rv_fixture::Reloaded;

/// The most that the default `q_depth` allows.
const IN_FLIGHT: u32 = 4000;
/// With this `q_depth`, a lane has as few receives as by default, whatever `in_flight_size` is.
const SHALLOW: u32 = 64;

/// The microseconds of each write, and the RNR NAKs of all.
fn flood(
    machine: &Machine,
    label: &str,
    receiver_depth: u32,
    [len, writes]: [usize; 2],
) -> Result<[f64; 2]> {
    let (nodes, job) = (
        machine.nodes()?,
        Config {
            ring_slots: 2 * IN_FLIGHT,
            ..machine.new_job()
        },
    );
    let jobs = [IN_FLIGHT, receiver_depth].map(|queue_depth| Config {
        queue_depth,
        ..job.clone()
    });
    let mut sender = Sender::new(RvPath::between(nodes, jobs.each_ref(), len)?);
    let naks = rnr_naks(&nodes[0])?;
    let work = || {
        sleep_until("the last write", || {
            sender
                .post_up_to(writes)
                .and(sender.read().map(|ended| ended == writes))
        })
    };
    let cost = ahead_of_the_device(|| machine.meter.cost(label, writes, work))?;
    Ok([cost.milliseconds * 1e3, rnr_naks(&nodes[0])? - naks])
}

pub fn floods(machine: &Machine) -> Result<Vec<Figure>> {
    let _module = Reloaded::with(&format!("negotiate=0 {DEEP_QPS}"));
    let mut figures = Vec::new();
    for (size, load) in [("64", [SMALL, 8000]), ("16k", [16 << 10, 2000])] {
        let name = format!("no-credits/{size}");
        let [time, naks] = flood(machine, &name, SHALLOW, load)?;
        let [deep_time, deep_naks] = flood(machine, &format!("{name} baseline"), IN_FLIGHT, load)?;
        figures.extend([
            Figure::new(&name, time, MICROSECONDS)
                .beside("a deep receiver", deep_time)
                .ratio_at_most(1.2),
            Figure::new(format!("{name}/rnr-naks"), naks, "NAKs")
                .beside("a deep receiver", deep_naks),
        ]);
    }
    Ok(figures)
}
