// SPDX-License-Identifier: GPL-2.0

//! The list of functions that may stay unreached, and the verdict on a measurement.

use crate::coverage::Coverage;
use anyhow::{Result, bail};
use std::collections::BTreeSet;

/// A line of the list: `FILE FUNCTION: REASON`.
pub struct Entry<'a> {
    file: &'a str,
    name: &'a str,
    reason: &'a str,
}

pub fn parse(list: &str) -> Result<Vec<Entry<'_>>> {
    let is_entry = |line: &&str| !line.is_empty() && !line.starts_with('#');
    let entries = list.lines().map(str::trim).filter(is_entry).map(|line| {
        let parts = line.split_once(": ");
        match parts.and_then(|(place, reason)| Some((place.split_once(' ')?, reason))) {
            Some(((file, name), reason)) => Ok(Entry { file, name, reason }),
            None => bail!("not FILE FUNCTION: REASON: {line:?}"),
        }
    });
    entries.collect()
}

#[derive(Default)]
pub struct Verdict {
    pub notes: Vec<String>,
    pub failures: Vec<String>,
}

pub fn judge(coverage: &Coverage, list: &[Entry]) -> Verdict {
    let mut verdict = Verdict::default();
    let (mut existing, mut needed) = (BTreeSet::new(), BTreeSet::new());
    for (path, file) in &coverage.0 {
        for (line, function) in &file.functions {
            let is_it = |entry: &Entry| entry.file == path && function.names.contains(entry.name);
            let listed = list.iter().position(is_it);
            existing.extend(listed);
            let (false, Some(name)) = (function.reached, function.names.first()) else {
                continue;
            };
            needed.extend(listed);
            let unreached = format!("{path}:{line} {name} is unreached");
            match listed.map(|index| list[index].reason) {
                Some(reason) => verdict.notes.push(format!("{unreached}: {reason}")),
                None => verdict
                    .failures
                    .push(format!("{unreached}, and not listed")),
            }
        }
    }
    for (index, Entry { file, name, .. }) in list.iter().enumerate() {
        let listed = format!("{file} {name} is listed, but");
        if !existing.contains(&index) {
            verdict.failures.push(format!("{listed} does not exist"));
        } else if !needed.contains(&index) {
            // No failure, since some functions run only when a race goes one way.
            verdict.notes.push(format!("{listed} was reached"));
        }
    }
    verdict
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::coverage::tests::two_runs;

    fn verdict(list: &str) -> Verdict {
        judge(&two_runs(), &parse(list).unwrap())
    }

    #[test]
    fn unreached_function_must_be_listed() {
        let failures = verdict("# Nothing\n").failures;
        assert_eq!(failures, ["a.rs:9 never is unreached, and not listed"]);
        let Verdict { notes, failures } = verdict("a.rs never: Why.\na.rs one: A race.");
        assert!(failures.is_empty());
        assert_eq!(notes[0], "a.rs:9 never is unreached: Why.");
        assert_eq!(notes[1..], ["a.rs one is listed, but was reached"]);
    }

    #[test]
    fn listed_function_must_exist() {
        let failures = verdict("a.rs never: Why.\nb.rs never: Why.").failures;
        assert_eq!(failures, ["b.rs never is listed, but does not exist"]);
    }

    #[test]
    fn entry_needs_a_file_and_a_reason() {
        for list in ["a.rs never", "a.rs never: ", "never: Why."] {
            assert!(parse(list).is_err(), "{list}");
        }
    }
}
