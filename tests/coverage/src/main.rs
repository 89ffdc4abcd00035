// SPDX-License-Identifier: GPL-2.0

//! The report of `make coverage`.

mod coverage;
mod names;
mod unreached;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use coverage::{Coverage, File};
use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

const LIST: &str = "tests/coverage/unreached.txt";

/// Merges runs of an instrumented rv.ko, and fails if a function is neither reached nor listed.
#[derive(Parser)]
struct Options {
    /// The checkout that the module was built from
    checkout: PathBuf,
    /// An lcov file for each run
    #[arg(required = true)]
    runs: Vec<PathBuf>,
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

fn share(reached: impl Iterator<Item = bool>) -> String {
    let (some, all) = reached.fold((0, 0), |(some, all), is| (some + u32::from(is), all + 1));
    let percent = 100.0 * f64::from(some) / f64::from(all);
    format!("{some} of {all} ({percent:.1}%)")
}

fn print_totals(name: &str, files: Vec<(&String, &File)>) {
    let lines = files.iter().flat_map(|(_, file)| file.lines.values());
    let functions = files.iter().flat_map(|(_, file)| file.functions.values());
    println!(
        "{name}: {} lines, {} functions",
        share(lines.copied()),
        share(functions.map(|function| function.reached))
    );
}

fn main() -> Result<ExitCode> {
    let Options { checkout, runs } = Options::parse();
    let list = read(&checkout.join(LIST))?;
    let list = unreached::parse(&list).context(LIST)?;
    let mut coverage = Coverage::default();
    for run in &runs {
        let added = coverage.add(&read(run)?, &checkout);
        added.with_context(|| run.display().to_string())?;
    }
    ensure!(!coverage.0.is_empty(), "no run is of this checkout");

    println!("Lines that none of {} runs reached:", runs.len());
    for (path, file) in &coverage.0 {
        let lines = file.unreached_lines();
        if !lines.is_empty() {
            println!("  {path} {lines}");
        }
    }
    let verdict = unreached::judge(&coverage, &list);
    println!("Functions, against {LIST}:");
    verdict.notes.iter().for_each(|note| println!("  {note}"));
    for failure in &verdict.failures {
        println!("FAILED {failure}");
    }
    let files = coverage.0.iter();
    let (abstractions, driver) = files.partition(|(path, _)| path.starts_with("abstractions/"));
    print_totals("The driver", driver);
    print_totals("abstractions/", abstractions);
    Ok(u8::from(!verdict.failures.is_empty()).into())
}
