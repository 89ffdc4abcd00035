// SPDX-License-Identifier: GPL-2.0

//! Runs the cases that are named, and prints KTAP. `docs/testing.md` lists them.

use rv_end_to_end::{harness::run_cases, mpi, network, psm3, rvctl};
use std::{env, process::ExitCode};

const USAGE: &str = "\
Usage: scripts/vm --nodes 2 -- [env SEED=N] rv-end-to-end psm3|mpi CASE...
       scripts/vm --nodes 2 -- rv-end-to-end rvctl [CASE...]
       scripts/vm --nodes 2 -- rv-end-to-end demo
       scripts/vm --nodes 2 --gpu -- rv-end-to-end demo gpu";

fn usage() -> ExitCode {
    eprintln!("{USAGE}");
    ExitCode::from(2)
}

fn main() -> ExitCode {
    let is = |variable, value| env::var(variable).is_ok_and(|found| found == value);
    if !is("RV_NODES", "2") {
        return usage();
    }
    // The second guest stays up until the first has finished.
    if !is("RV_NODE", "1") {
        return ExitCode::SUCCESS;
    }
    let Ok(seed) = env::var("SEED").map_or(Ok(0), |seed| seed.parse()) else {
        return usage();
    };
    let arguments = Vec::from_iter(env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["demo"] => {
            network::prepare();
            psm3::demo();
            ExitCode::SUCCESS
        }
        ["demo", "gpu"] => {
            network::prepare();
            psm3::gpu::demo();
            ExitCode::SUCCESS
        }
        ["psm3", ref cases @ ..] if !cases.is_empty() => {
            network::prepare();
            run_cases(cases, seed, psm3::run_case)
        }
        ["mpi", ref cases @ ..] if !cases.is_empty() => {
            network::prepare();
            run_cases(cases, seed, mpi::run_case)
        }
        ["rvctl", ref cases @ ..] => {
            let cases = if cases.is_empty() {
                rvctl::CASES
            } else {
                cases
            };
            let mut node = rvctl::Node::default();
            run_cases(cases, seed, |words, _| rvctl::run_case(&mut node, words))
        }
        _ => usage(),
    }
}
