// SPDX-License-Identifier: GPL-2.0

//! Kernel selftests of `/dev/rv`.
//!
//! `harness` chooses, runs and reports tests, `fixture` has what they share, and `cases` has the
//! tests themselves.

mod cases;
mod fixture;
mod harness;

use clap::Parser;
use std::process::ExitCode;

fn main() -> ExitCode {
    harness::run(&harness::Options::parse(), cases::SUITES)
}
