// SPDX-License-Identifier: GPL-2.0

//! The command line of `rvctl doctor`.

use crate::{cli::Format, text::printable};
use clap::Args;
use std::{
    fmt,
    path::{Path, PathBuf},
};

#[derive(Args)]
pub struct Options {
    /// Check only this RDMA device, or one port of it [default: all]
    #[arg(short, long, value_name = "NAME[/PORT]", value_parser = rail)]
    pub device: Option<Rail>,
    /// Fail on a warning too, such as one of two rails being down
    #[arg(long)]
    pub strict: bool,
    /// The libfabric.so.1 that jobs use [default: the one that the dynamic loader finds]
    #[arg(long, value_name = "FILE")]
    pub libfabric: Option<PathBuf>,
    #[command(flatten)]
    pub format: Format,
}

/// A device, or one port of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rail {
    device: String,
    port: Option<u8>,
}

impl Rail {
    /// Whether it includes the port at ".../DEVICE/ports/NUMBER".
    pub fn has(&self, port: &Path) -> bool {
        let is_chosen = |number: u8| port.ends_with(number.to_string());
        let device = port.ancestors().nth(2).and_then(Path::file_name);
        device.is_some_and(|name| name == self.device.as_str()) && self.port.is_none_or(is_chosen)
    }
}

impl fmt::Display for Rail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = printable(self.device.as_bytes());
        match self.port {
            Some(port) => write!(f, "RDMA port {device}/{port}"),
            None => write!(f, "RDMA device {device}"),
        }
    }
}

fn rail(text: &str) -> Result<Rail, &'static str> {
    const EXPECTED: &str = "expected a device such as mlx5_0, or a port such as mlx5_0/1";
    let (device, port) = match text.split_once('/') {
        Some((device, port)) => (device, Some(port.parse().map_err(|_| EXPECTED)?)),
        None => (text, None),
    };
    if device.is_empty() {
        return Err(EXPECTED);
    }
    let device = device.to_owned();
    Ok(Rail { device, port })
}

#[test]
fn a_rail_is_a_device_or_one_of_its_ports() {
    let port = Path::new("/sys/class/infiniband/mlx5_1/ports/2");
    let has = |text| rail(text).map(|rail| rail.has(port)).ok();
    assert_eq!(["mlx5_1", "mlx5_1/2"].map(has), [Some(true); 2]);
    assert_eq!(["mlx5", "mlx5_1/1", "ports"].map(has), [Some(false); 3]);
    assert_eq!(["", "/1", "mlx5_1/", "mlx5_1/x"].map(has), [None; 4]);
}
