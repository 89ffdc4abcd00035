// SPDX-License-Identifier: GPL-2.0

//! PSM3's ping-pong between two guests, through rv and through PSM3's other ways to move data.

use crate::{
    Result,
    machine::Machine,
    report::{Figure, MILLISECONDS},
};
use rv_end_to_end::{network, psm3::PingPong};

fn one_way_milliseconds(mode: u8) -> f64 {
    let job = PingPong {
        // The ranks are scheduled as they would be in a job.
        prefix: String::new(),
        // Checking every byte would cost as much as moving it.
        checks_data: false,
        ..PingPong::new(1 << 20, 6, &format!("PSM3_RDMA={mode}"))
    };
    let (counters, bytes) = (job.run(), job.rdma_bytes());
    match mode {
        0 => counters.expect_both("rndv_rdma_cpu_send_bytes", 0..=0),
        1 => counters.expect_rv_writes(bytes),
        _ => counters.expect_both("rndv_rdma_cpu_send_bytes", bytes..),
    }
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
