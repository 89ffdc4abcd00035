// SPDX-License-Identifier: GPL-2.0

//! PSM3's ping-pong between two guests, through rv and through PSM3's other ways to move data.

use crate::{
    Result,
    lab::Lab,
    report::{Figure, MILLISECONDS},
};
use rv_fixture::try_run;

fn one_way_milliseconds(mode: &str) -> Result<f64> {
    let microseconds: f64 = try_run(&format!("tests/bench/pingpong {mode}"))?
        .trim()
        .parse()?;
    Ok(microseconds / 1e3)
}

pub fn pingpong(_: &Lab) -> Result<Vec<Figure>> {
    let figure = Figure::new("pingpong/ud", one_way_milliseconds("1")?, MILLISECONDS);
    let private_qps = figure.renamed("pingpong/rc");
    Ok(vec![
        figure.beside("PSM3_RDMA=0", one_way_milliseconds("0")?),
        private_qps.beside("PSM3_RDMA=3", one_way_milliseconds("3")?),
    ])
}
