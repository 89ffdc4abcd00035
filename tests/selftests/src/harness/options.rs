// SPDX-License-Identifier: GPL-2.0

//! The command line.

use super::Group;
use clap::Parser;
use std::net::IpAddr;

/// Tests the rv module through /dev/rv, and prints KTAP.
///
/// Two RoCE addresses or two InfiniBand ports of this host stand for two nodes. The defaults are
/// those of the guests of scripts/vm. The exit status is 0 if every test passed, 1 if any failed,
/// and 4 if none failed but some were skipped.
#[derive(Parser)]
pub struct Options {
    /// Run only tests whose names contain one of these
    pub filters: Vec<String>,

    /// Leave out tests whose names contain this
    #[arg(long, value_name = "FILTER")]
    pub exclude: Vec<String>,

    /// Run these groups [default: basic]
    #[arg(long = "group", value_name = "GROUP", value_delimiter = ',')]
    pub groups: Vec<Group>,

    /// Print the names and groups of the tests, and run none
    #[arg(long)]
    pub list: bool,

    /// The RDMA device that has the addresses [default: the first that does]
    #[arg(long)]
    pub device: Option<String>,

    /// Two IP addresses or InfiniBand GIDs of this host [default: 192.0.2.NODE and
    /// 192.0.2.(100+NODE), or else the first two InfiniBand ports]
    #[arg(long, num_args = 2, value_name = "IP")]
    pub addresses: Vec<IpAddr>,

    /// The first address of the other host, for the two-node group [default: the other guest's]
    #[arg(long, value_name = "IP")]
    pub peer: Option<IpAddr>,

    /// The TCP port over which two hosts keep in step
    #[arg(long, default_value_t = 18515, value_name = "PORT")]
    pub control_port: u16,

    /// The number of this guest, which sets the default addresses
    #[arg(long, env = "RV_NODE", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..100))]
    pub node: u8,

    /// Run only the campaigns, each for this long
    #[arg(long, value_name = "SECONDS")]
    pub soak: Option<u64>,

    /// The seed of every random choice [default: a new one]
    #[arg(long)]
    pub seed: Option<u64>,

    /// Fail a test that takes longer than this, not counting --soak
    #[arg(long, default_value_t = 600, value_name = "SECONDS")]
    pub time_limit: u64,

    /// Print how long each test took
    #[arg(long)]
    pub times: bool,
}
