// SPDX-License-Identifier: GPL-2.0

//! rvctl: shows, tests and diagnoses the rv module. `docs/operating.md` is its manual.

mod cli;
mod clock;
mod doctor;
mod filter;
mod history;
mod metrics;
mod model;
mod module;
mod probe;
mod slurm;
mod status;
mod table;
mod text;
mod top;
mod watch;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use cli::{Cli, Command, Format, Generate};
use module::{Module, NoHistory, Unavailable};
use serde::Serialize;
use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

/// Raised when a member of the JSON output goes away or changes its meaning.
const JSON_SCHEMA: u32 = 1;
const EXIT_NO_MODULE: u8 = 3;

fn main() -> ExitCode {
    run(Cli::parse().command).unwrap_or_else(|error| {
        complain(&error);
        if error.is::<Unavailable>() || error.is::<NoHistory>() {
            EXIT_NO_MODULE.into()
        } else {
            ExitCode::FAILURE
        }
    })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Status(cli::Status { check, jobs }) => {
            let node = jobs.filter.narrow(Module::open()?.snapshot()?);
            report(&node, jobs.format)?;
            if check {
                status::check(&node)?;
            }
        }
        Command::History(options) => report(&history::read(&options.filter)?, options.format)?,
        Command::Watch(options) => watch::run(&options)?,
        Command::Top(options) => top::run(&options)?,
        Command::Ping(options) => report(&probe::ping(&options)?, options.format)?,
        Command::Bw(options) => report(&probe::bandwidth(&options)?, options.format)?,
        Command::Serve(options) => probe::serve(&options)?,
        Command::Doctor(options) => {
            let diagnosis = doctor::examine(&options);
            report(&diagnosis, options.format)?;
            if !diagnosis.ok {
                return Ok(ExitCode::FAILURE);
            }
        }
        Command::Metrics(options) => metrics::run(&options)?,
        Command::Generate(Generate::Man { directory }) => {
            clap_mangen::generate_to(Cli::command(), &directory)
                .with_context(|| format!("cannot write to {}", directory.display()))?;
        }
        Command::Generate(Generate::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rvctl", &mut script);
            print(&String::from_utf8(script)?)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    schema: u32,
    #[serde(flatten)]
    result: &'a T,
}

impl<'a, T> Versioned<'a, T> {
    fn new(result: &'a T) -> Self {
        let schema = JSON_SCHEMA;
        Self { schema, result }
    }
}

fn report<T: Display + Serialize>(result: &T, format: Format) -> Result<()> {
    if !format.json {
        return print(&result.to_string());
    }
    print(&(serde_json::to_string_pretty(&Versioned::new(result))? + "\n"))
}

/// A reader that has had enough, such as `head`, is not an error.
fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}

/// The message may quote a peer, a device or a file.
fn complain(error: &anyhow::Error) {
    let message = text::printable(format!("{error:#}").as_bytes());
    let _ = writeln!(io::stderr(), "rvctl: {message}");
}
