// SPDX-License-Identifier: GPL-2.0

//! Runs cases and reports in KTAP.

use std::{
    fmt::Display,
    panic::{self, AssertUnwindSafe},
    process::ExitCode,
    time::Instant,
};

/// Prints text as comments, so that none of it can pass for a result.
pub fn note(text: impl Display) {
    text.to_string()
        .lines()
        .for_each(|line| println!("# {line}"));
}

/// Reads an argument of a case.
#[track_caller]
pub fn number(word: &str) -> u64 {
    match word.parse() {
        Ok(number) => number,
        Err(_) => panic!("'{word}' is not a number"),
    }
}

/// Calls `run` for each `NAME[:ARGUMENT...]`, with its words and a seed that follows from `seed`.
pub fn run_cases(cases: &[&str], seed: u64, mut run: impl FnMut(&[&str], u64)) -> ExitCode {
    panic::set_hook(Box::new(|failure| note(failure)));
    println!("KTAP version 1\n1..{}", cases.len());
    let mut status = ExitCode::SUCCESS;
    for (case, index) in cases.iter().zip(0..) {
        let (start, words) = (Instant::now(), Vec::from_iter(case.split(':')));
        let case_seed = seed.wrapping_mul(1000).wrapping_add(index);
        if panic::catch_unwind(AssertUnwindSafe(|| run(&words, case_seed))).is_err() {
            status = ExitCode::FAILURE;
            print!("not ");
        }
        println!("ok {} {case} # {} s", index + 1, start.elapsed().as_secs());
    }
    status
}
