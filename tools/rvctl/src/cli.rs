// SPDX-License-Identifier: GPL-2.0

//! The command line. The man pages and the completions are made from it.

use crate::{
    filter::Filter,
    probe::{MAX_DEPTH, MAX_SIZE},
};
use clap::{Args, Parser, Subcommand, ValueHint, value_parser};
use std::{net::IpAddr, path::PathBuf, time::Duration};

const DEFAULT_TCP_PORT: u16 = 18520;

const EXIT_STATUS: &str = "\
Exit status:
  0  Success
  1  The command failed, doctor found a problem, or status --check a failed lane
  2  The command line is wrong
  3  The module is missing, cannot be opened, or is another or an older rv that cannot answer";

/// Show, test and diagnose the rv RDMA module
#[derive(Parser)]
#[command(name = "rvctl", version, after_help = EXIT_STATUS)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show devices, jobs, ranks, peers and lanes
    ///
    /// A user sees their own jobs. Root, or any process with CAP_NET_ADMIN, sees all.
    Status(Status),
    /// Show the jobs that have ended lately, and what went wrong in them
    ///
    /// For each user the module keeps the last 16 jobs of each of three kinds: those that had
    /// trouble, those that moved under 64 KiB, and the rest. Unloading it forgets them. A user sees
    /// their own jobs. Root, or any process with CAP_NET_ADMIN, sees all.
    History(Jobs),
    /// Print a line as soon as a job starts, ends, recovers or fails for good
    ///
    /// It begins with the running jobs that have failed already. With --json, each line is an
    /// object. The module cannot be unloaded while this runs.
    Watch(Jobs),
    /// Show jobs, peers and ranks live, with rates
    ///
    /// Tab moves between the tables. The arrow keys, Page Up, Page Down, Home and End scroll, s
    /// changes the order, and q quits. It holds the module only while it reads.
    Top(Top),
    /// Measure the round trip to another node, checking the data
    ///
    /// The same user must be running `rvctl serve` there.
    Ping(Ping),
    /// Measure the bandwidth to another node, checking the data
    ///
    /// The same user must be running `rvctl serve` there.
    Bw(Bandwidth),
    /// Answer ping and bw from other nodes, one at a time
    ///
    /// Callers are not authenticated, so run it only while you need it.
    Serve(Serve),
    /// Explain why a job could not use rv here, and what to do
    ///
    /// It attaches, registers, connects and writes on each active port, and sends nothing to other
    /// nodes. Run it as the jobs are run, since limits and libraries depend on the user and the
    /// launcher.
    Doctor(crate::doctor::Options),
    /// Print metrics in Prometheus's text format
    Metrics(Metrics),
    /// Make man pages or shell completions
    #[command(subcommand)]
    Generate(Generate),
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Jobs {
    #[command(flatten)]
    pub filter: Filter,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Status {
    /// Exit with status 1 if a lane of a job that is shown has failed for good
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub jobs: Jobs,
}

#[derive(Args)]
pub struct Top {
    /// Seconds between readings
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    pub interval: Duration,
    #[command(flatten)]
    pub filter: Filter,
}

/// What both ends of a measurement can be told.
#[derive(Args)]
pub struct NetworkOptions {
    /// The TCP port on which the two nodes meet
    #[arg(short, long, default_value_t = DEFAULT_TCP_PORT)]
    pub port: u16,
    /// The local RDMA address or GID [default: the one that the TCP connection uses]
    #[arg(long, value_name = "ADDRESS")]
    pub from: Option<IpAddr>,
    /// Seconds to wait for the other node, at each step
    #[arg(short = 'w', long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    pub timeout: Duration,
}

#[derive(Args)]
pub struct Target {
    /// The other node's IP address or name
    #[arg(value_hint = ValueHint::Hostname)]
    pub address: String,
    #[command(flatten)]
    pub network: NetworkOptions,
}

#[derive(Args)]
pub struct Ping {
    /// Round trips
    #[arg(short, long, default_value_t = 100, value_parser = value_parser!(u32).range(1..=10_000_000))]
    pub count: u32,
    /// Bytes in each direction; K and M are powers of 1024
    #[arg(short, long, value_name = "BYTES", default_value = "64", value_parser = size)]
    pub size: usize,
    #[command(flatten)]
    pub target: Target,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Bandwidth {
    /// Seconds to send for
    #[arg(short, long, value_name = "SECONDS", default_value = "3", value_parser = seconds)]
    pub time: Duration,
    /// Bytes in a write; K and M are powers of 1024
    #[arg(short, long, value_name = "BYTES", default_value = "128K", value_parser = size)]
    pub size: usize,
    /// Writes in flight
    #[arg(short, long, default_value_t = 16, value_parser = value_parser!(u32).range(1..=MAX_DEPTH.into()))]
    pub depth: u32,
    #[command(flatten)]
    pub target: Target,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Serve {
    /// The address to listen on [default: all]
    #[arg(short, long, value_name = "ADDRESS")]
    pub bind: Option<IpAddr>,
    /// Exit after one caller, with status 1 if its measurement failed
    #[arg(long)]
    pub once: bool,
    #[command(flatten)]
    pub network: NetworkOptions,
}

#[derive(Args)]
pub struct Metrics {
    /// Replace this file atomically, as node_exporter's textfile collector needs
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Generate {
    /// Write the man pages into a directory
    Man {
        /// It must exist
        #[arg(value_hint = ValueHint::DirPath)]
        directory: PathBuf,
    },
    /// Print a completion script
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let valid = |seconds: &f64| (0.01..=86400.0).contains(seconds);
    let seconds = text.parse().ok().filter(valid);
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("expected a number from 0.01 to 86400")
}

fn size(text: &str) -> Result<usize, String> {
    let (number, unit) = match (text.strip_suffix(['k', 'K']), text.strip_suffix(['m', 'M'])) {
        (Some(number), _) => (number, 1 << 10),
        (_, Some(number)) => (number, 1 << 20),
        _ => (text, 1),
    };
    let bytes = number.parse().ok().and_then(|n: usize| n.checked_mul(unit));
    bytes
        .filter(|bytes| (1..=MAX_SIZE).contains(bytes))
        .ok_or_else(|| format!("expected a size from 1 to {}M", MAX_SIZE >> 20))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_units_and_have_bounds() {
        assert_eq!(size("128K"), Ok(131_072));
        assert_eq!(size("1m"), Ok(1_048_576));
        for bad in ["", "0", "K", "-1", "1.5M", "9M", "18446744073709551615K"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn seconds_are_finite_and_positive() {
        assert_eq!(seconds("0.25"), Ok(Duration::from_millis(250)));
        for bad in ["", "0", "-1", "nan", "inf", "1e30"] {
            assert!(seconds(bad).is_err(), "{bad}");
        }
    }
}
