// SPDX-License-Identifier: GPL-2.0

//! The ways in which programs report tests. A test that is skipped or missing has failed.

#[derive(Clone, Copy)]
pub enum Format {
    /// One test, which only the exit status decides.
    Check,
    /// Rust's test harness.
    Cargo,
    Ktap,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub passed: usize,
    pub failures: Vec<String>,
}

/// What one line of output says.
enum Line {
    Plan(usize),
    Passed,
    Failed,
    /// A failure within a test, which that test's own line need not repeat.
    SubtestFailed,
}

impl Format {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "check" => Some(Self::Check),
            "cargo" => Some(Self::Cargo),
            "ktap" => Some(Self::Ktap),
            _ => None,
        }
    }

    /// A run that fails without naming a test, or that names none at all, is one failure.
    pub fn judge(self, output: &str, status: u8) -> Outcome {
        let mut outcome = match self {
            Self::Check => Outcome {
                passed: usize::from(status == 0),
                failures: Vec::new(),
            },
            Self::Cargo => count(output, cargo_line),
            Self::Ktap => count(output, ktap_line),
        };
        if outcome.failures.is_empty() {
            if status != 0 {
                outcome.failures.push(format!("exit status {status}"));
            } else if outcome.passed == 0 {
                outcome.failures.push("ran no test".into());
            }
        }
        outcome
    }
}

fn count(output: &str, parse: fn(&str) -> Option<Line>) -> Outcome {
    let (mut outcome, mut planned, mut reported) = (Outcome::default(), 0, 0);
    for line in output.lines() {
        match parse(line) {
            Some(Line::Plan(tests)) => planned += tests,
            Some(Line::Passed) => {
                reported += 1;
                outcome.passed += 1;
            }
            Some(Line::Failed) => {
                reported += 1;
                outcome.failures.push(line.into());
            }
            Some(Line::SubtestFailed) => outcome.failures.push(line.trim_start().into()),
            None => {}
        }
    }
    if reported != planned {
        let failure = format!("{reported} results of {planned} planned");
        outcome.failures.push(failure);
    }
    outcome
}

fn cargo_line(line: &str) -> Option<Line> {
    if let Some(plan) = line.strip_prefix("running ") {
        let (count, "test" | "tests") = plan.split_once(' ')? else {
            return None;
        };
        return count.parse().ok().map(Line::Plan);
    }
    match line.strip_prefix("test ")?.split_once(" ... ")? {
        (_, "ok") => Some(Line::Passed),
        _ => Some(Line::Failed),
    }
}

fn ktap_line(line: &str) -> Option<Line> {
    if line.starts_with(' ') {
        let failed = matches!(ktap_line(line.trim_start())?, Line::Failed);
        return failed.then_some(Line::SubtestFailed);
    }
    if let Some(plan) = line.strip_prefix("1..") {
        return plan.split(' ').next()?.parse().ok().map(Line::Plan);
    }
    if line.starts_with("not ok ") {
        return Some(Line::Failed);
    }
    let mut comments = line.strip_prefix("ok ")?.split('#').skip(1);
    let skipped = comments.any(|text| text.trim_start().to_lowercase().starts_with("skip"));
    Some(if skipped { Line::Failed } else { Line::Passed })
}

#[cfg(test)]
mod tests {
    use super::Format::{self, *};

    #[track_caller]
    fn assert_judged(format: Format, output: &str, status: u8, passed: usize, failures: &[&str]) {
        let outcome = format.judge(output, status);
        assert_eq!(outcome.failures, failures);
        assert_eq!(outcome.passed, passed);
    }

    #[test]
    fn a_check_goes_by_its_status() {
        assert_judged(Check, "not ok 1", 0, 1, &[]);
        assert_judged(Check, "ok 1", 2, 0, &["exit status 2"]);
    }

    #[test]
    fn plans_add_up_and_comments_count_for_nothing() {
        let output = "1..1\nok 1 skipping # 3 s\n# n2: 1..1\n# n2: ok 1 a\n1..1\nok 1 b";
        assert_judged(Ktap, output, 0, 2, &[]);
    }

    #[test]
    fn a_skipped_test_has_failed() {
        for line in ["ok 1 a # SKIP", "ok 1 a #skip no device", "not ok 1 a"] {
            assert_judged(Ktap, &format!("1..1\n{line}"), 0, 0, &[line]);
            assert_judged(
                Ktap,
                &format!("1..1\n  1..1\n  {line}\nok 1"),
                0,
                1,
                &[line],
            );
        }
        for line in ["test a ... ignored, slow", "test a ... FAILED"] {
            assert_judged(Cargo, &format!("running 1 test\n{line}"), 0, 0, &[line]);
        }
    }

    #[test]
    fn a_missing_test_has_failed() {
        let missing = ["1 results of 2 planned"];
        assert_judged(Ktap, "1..2\nok 1 a", 0, 1, &missing);
        assert_judged(Cargo, "running 2 tests\ntest a ... ok", 0, 1, &missing);
        assert_judged(Ktap, "ok 1 a", 0, 1, &["1 results of 0 planned"]);
    }

    #[test]
    fn a_run_can_fail_although_no_test_did() {
        assert_judged(Ktap, "1..1\nok 1 a", 1, 1, &["exit status 1"]);
        assert_judged(Ktap, "1..0", 0, 0, &["ran no test"]);
        let output = "running 0 tests\ntest result: ok. 0 passed; 0 failed";
        assert_judged(Cargo, output, 0, 0, &["ran no test"]);
    }
}
