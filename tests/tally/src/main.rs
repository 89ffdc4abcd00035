// SPDX-License-Identifier: GPL-2.0

//! Judges the output of test programs for `scripts/lib/results.sh`, and adds the results up.

mod formats;

use formats::{Format, Outcome};
use std::{
    env,
    io::{self, Read},
    process::ExitCode,
};

const USAGE: &str = "\
Usage: rv-tally check|cargo|ktap LABEL STATUS <OUTPUT >>RESULTS
       rv-tally summary <RESULTS
Both exit with 1 if a test failed.";

/// The line of RESULTS for a test that passed. Any other is a failure.
const PASSED: &str = "passed";

fn record(label: &str, outcome: &Outcome) -> String {
    let failures = outcome.failures.iter().map(|failure| {
        let line = format!("FAILED {label}: {failure}");
        line.replace('\n', " ") + "\n"
    });
    format!("{PASSED}\n").repeat(outcome.passed) + &String::from_iter(failures)
}

/// Gives the text, and whether all was well.
fn summary(results: &str) -> (String, bool) {
    let (passed, failed): (Vec<_>, Vec<_>) = results.lines().partition(|line| *line == PASSED);
    let totals = format!("{} passed, {} failed", passed.len(), failed.len());
    let text = [&failed[..], &[&totals, ""]].concat().join("\n");
    (text, failed.is_empty() && !passed.is_empty())
}

fn run(arguments: &[&str]) -> Result<(String, bool), String> {
    let input = || {
        let mut bytes = Vec::new();
        let read = io::stdin().read_to_end(&mut bytes);
        read.map_err(|error| format!("cannot read the input: {error}"))?;
        Ok::<_, String>(String::from_utf8_lossy(&bytes).into_owned())
    };
    match *arguments {
        ["summary"] => Ok(summary(&input()?)),
        [format, label, status] => {
            let format = Format::named(format).ok_or(USAGE)?;
            let status = status.parse().map_err(|_| USAGE)?;
            let outcome = format.judge(&input()?, status);
            Ok((record(label, &outcome), outcome.failures.is_empty()))
        }
        _ => Err(USAGE.into()),
    }
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(env::args().skip(1));
    match run(&Vec::from_iter(arguments.iter().map(String::as_str))) {
        Ok((text, passed)) => {
            print!("{text}");
            ExitCode::from(u8::from(!passed))
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(2)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_names_each_failure_and_ends_with_the_totals() {
        let results = record(
            "host",
            &Format::Ktap.judge("1..3\nok 1\nnot ok 2 b\nok 3", 1),
        ) + &record("lint: two\nlines", &Format::Check.judge("", 3));
        let text = "FAILED host: not ok 2 b\nFAILED lint: two lines: exit status 3\n\
                    2 passed, 2 failed\n";
        assert_eq!(summary(&results), (text.into(), false));
    }

    #[test]
    fn success_needs_a_test() {
        assert_eq!(summary("passed\n"), ("1 passed, 0 failed\n".into(), true));
        assert!(!summary("").1);
    }
}
