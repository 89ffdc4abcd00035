// SPDX-License-Identifier: GPL-2.0

//! The cost of each path through `/dev/rv`, beside plain verbs on the same device.
//!
//! `docs/performance.md` has the method.

mod machine;
mod meter;
mod paths;
mod report;
mod rows;
mod steps;
mod worker;

use clap::Parser;
use machine::Machine;
use report::Summary;
use rows::{ROWS, Row};
use std::{fs, num::NonZeroUsize, path::PathBuf, process::ExitCode};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Measures rv beside its baselines. `scripts/bench` runs this in the guest that each row needs.
#[derive(Parser)]
struct Options {
    /// The rows and sections to measure [default: all]
    names: Vec<String>,
    /// Prints the guest, section and name of each row, and measures nothing
    #[arg(long)]
    list: bool,
    /// How often to repeat each row [default: the row's own number]
    #[arg(long)]
    rounds: Option<NonZeroUsize>,
    /// Writes the figures here as JSON
    #[arg(long)]
    json: Option<PathBuf>,
    /// Writes here when each measurement ran, for cutting up a profile
    #[arg(long)]
    windows: Option<PathBuf>,
    /// Plays the peers of the row `node`, in the guest with this number
    #[arg(long, hide = true)]
    play_peers: Option<u8>,
}

fn select(names: &[String]) -> Result<Vec<&'static Row>> {
    let known = |name: &&String| ROWS.iter().any(|row| row.answers_to(name));
    if let Some(name) = names.iter().find(|name| !known(name)) {
        return Err(format!("no row or section '{name}'; --list shows them").into());
    }
    let wanted = |row: &&Row| names.is_empty() || names.iter().any(|name| row.answers_to(name));
    Ok(ROWS.iter().filter(wanted).collect())
}

fn measure(machine: &Machine, row: &Row, rounds: usize) -> Result<Vec<Summary>> {
    let rounds = (0..rounds).map(|_| machine::catch(|| (row.run)(machine)));
    Ok(report::summarise(&rounds.collect::<Result<Vec<_>>>()?))
}

fn run(options: &Options) -> Result<()> {
    let rows = select(&options.names)?;
    if options.list {
        for row in rows {
            println!("{:8} {:10} {}", row.guest(), row.section, row.name);
        }
        return Ok(());
    }

    let machine = Machine::new(options.windows.as_deref())?;
    if let Some(guest) = options.play_peers {
        return rows::play_peers(&machine, guest);
    }
    let (mut all, mut failed) = (Vec::new(), Vec::new());
    println!("{}", report::heading());
    for row in rows {
        match measure(&machine, row, options.rounds.map_or(row.rounds, Into::into)) {
            Ok(summaries) => {
                summaries.iter().for_each(|summary| println!("{summary}"));
                all.extend(summaries.iter().map(Summary::to_json));
            }
            Err(error) => {
                eprintln!("rv-bench: {}: {error}", row.name);
                failed.push(row.name);
            }
        }
    }
    if let Some(path) = &options.json {
        fs::write(path, serde_json::to_string_pretty(&all)?)
            .map_err(|error| format!("{}: {error}", path.display()))?;
    }
    match failed.as_slice() {
        [] => Ok(()),
        names => Err(format!("could not measure {}", names.join(", ")).into()),
    }
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rv-bench: {error}");
            ExitCode::FAILURE
        }
    }
}
