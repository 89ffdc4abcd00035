// SPDX-License-Identifier: GPL-2.0

//! Works on what `scripts/bench` has brought back from its guests.

mod figures;
mod profile;

use clap::Parser;
use figures::Figures;
use std::{
    fs, io,
    path::{Path, PathBuf},
    process::ExitCode,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The functions of each measurement that are printed. The file has them all.
const FUNCTIONS_SHOWN: usize = 15;

#[derive(Parser)]
enum Step {
    /// Joins the guests' JSON into bench.json; given both sweeps, writes scale.tsv and prints a
    /// projection
    Merge {
        directory: PathBuf,
        #[arg(required = true)]
        parts: Vec<PathBuf>,
    },
    /// Writes profile.txt from `perf script --fields time,ip` on standard input, and prints the top
    Profile { directory: PathBuf },
    /// Fails if a figure in bench.json misses its target
    Judge { directory: PathBuf },
}

fn read(path: &Path) -> Result<String> {
    Ok(fs::read_to_string(path).map_err(|error| format!("{}: {error}", path.display()))?)
}

fn write(path: &Path, text: &str) -> Result<()> {
    Ok(fs::write(path, text).map_err(|error| format!("{}: {error}", path.display()))?)
}

fn read_figures(paths: &[PathBuf]) -> Result<Figures> {
    let mut figures = Vec::new();
    for path in paths {
        figures.append(&mut serde_json::from_str(&read(path)?)?);
    }
    Ok(Figures(figures))
}

fn run(step: Step) -> Result<()> {
    match step {
        Step::Merge { directory, parts } => {
            let figures = read_figures(&parts)?;
            let json = serde_json::to_string_pretty(&figures.0)?;
            write(&directory.join("bench.json"), &json)?;
            if figures.has_both_sweeps() {
                write(&directory.join("scale.tsv"), &figures.sweeps())?;
                println!("\n{}", figures.projection()?);
            }
        }
        Step::Profile { directory } => {
            let symbols = read(&directory.join("kallsyms"))?;
            let windows = read(&directory.join("windows"))?;
            let profiles = profile::parse(&symbols, &windows, &io::read_to_string(io::stdin())?)?;
            let text = |most| String::from_iter(profiles.iter().map(|it| it.table(most)));
            write(&directory.join("profile.txt"), &text(usize::MAX))?;
            print!("{}", text(FUNCTIONS_SHOWN));
        }
        Step::Judge { directory } => {
            let figures = read_figures(&[directory.join("bench.json")])?;
            if let missed @ [_, ..] = &figures.missed_targets()[..] {
                return Err(format!("missed the target of {}", missed.join(", ")).into());
            }
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    match run(Step::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rv-bench: {error}");
            ExitCode::FAILURE
        }
    }
}
