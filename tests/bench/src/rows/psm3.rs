// SPDX-License-Identifier: GPL-2.0

//! Real programs in several guests, through rv and through PSM3's other ways to move data.

use crate::{
    Result,
    machine::Machine,
    meter::{await_freed_memory, kernel_kib},
    report::{Figure, KIB, MILLISECONDS},
};
use rv_end_to_end::{mpi::AllToAll, network, psm3::PingPong};
use std::{thread, time::Duration};

/// `scripts/bench` compiles it.
const ALL_TO_ALL: &str = "/share/all_to_all";

fn one_way_milliseconds(mode: u8) -> f64 {
    let job = PingPong {
        // The ranks are scheduled as they would be in a job.
        prefix: String::new(),
        // Checking every byte would cost as much as moving it.
        checks_data: false,
        ..PingPong::new(1 << 20, 6, &format!("PSM3_RDMA={mode}"))
    };
    job.run().expect_mode(mode, job.rdma_bytes());
    job.microseconds_one_way() / 1e3
}

pub fn pingpong(_: &Machine) -> Result<Vec<Figure>> {
    network::prepare();
    let figure = Figure::new("pingpong/ud", one_way_milliseconds(1), MILLISECONDS);
    let private_qps = figure.renamed("pingpong/rc");
    Ok(vec![
        figure.beside("PSM3_RDMA=0", one_way_milliseconds(0)),
        private_qps.beside("PSM3_RDMA=3", one_way_milliseconds(3)),
    ])
}

/// The time, and this node's QPs, kernel memory at its peak, and resident memory of a rank.
fn exchange(mode: u8) -> Result<[f64; 4]> {
    await_freed_memory();
    let before = kernel_kib()?;
    let (job, mut peak) = (
        thread::spawn(move || AllToAll::run(ALL_TO_ALL, mode)),
        before,
    );
    while !job.is_finished() {
        peak = peak.max(kernel_kib()?);
        thread::sleep(Duration::from_secs(1));
    }
    let job = job.join().map_err(|_| "the job failed")?;
    Ok([
        job.milliseconds,
        job.qps as f64,
        peak - before,
        job.resident_kib,
    ])
}

pub fn all_to_all(_: &Machine) -> Result<Vec<Figure>> {
    let quantities = [
        ("time", MILLISECONDS),
        ("qps", "QPs"),
        ("kernel", KIB),
        ("rank", KIB),
    ];
    let (ours, mut figures) = (exchange(1)?, Vec::new());
    for (mode, name, baseline) in [(0, "ud", "PSM3_RDMA=0"), (3, "rc", "PSM3_RDMA=3")] {
        for (((what, unit), value), theirs) in quantities.into_iter().zip(ours).zip(exchange(mode)?)
        {
            let figure = Figure::new(format!("all-to-all/{name}/{what}"), value, unit);
            figures.push(figure.beside(baseline, theirs));
        }
    }
    Ok(figures)
}
