// SPDX-License-Identifier: GPL-2.0

//! What any number of runs have reached.
//!
//! Symbols differ between kernels, so runs are merged by place in the source. That also makes one
//! function of all instances of a generic one.

use crate::names;
use anyhow::{Context, Result};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::Path,
};

/// The files of the module, by their paths in the checkout.
#[derive(Default)]
pub struct Coverage(pub BTreeMap<String, File>);

/// Lines and functions by line number. A line is `true` once it has been reached.
#[derive(Default)]
pub struct File {
    pub lines: BTreeMap<u32, bool>,
    pub functions: BTreeMap<u32, Function>,
}

#[derive(Default)]
pub struct Function {
    /// Several, if it is compiled for several types.
    pub names: BTreeSet<String>,
    pub reached: bool,
}

impl Coverage {
    /// Adds what `llvm-cov export --format=lcov` says of the files in `checkout`.
    pub fn add(&mut self, lcov: &str, checkout: &Path) -> Result<()> {
        for record in lcov.split_terminator("end_of_record\n") {
            let path = record.lines().find_map(|line| line.strip_prefix("SF:"));
            let path = Path::new(path.context("a record names no file")?);
            if let Ok(path) = path.strip_prefix(checkout) {
                let file = self.0.entry(path.display().to_string()).or_default();
                file.add(record)?;
            }
        }
        Ok(())
    }
}

impl File {
    fn add(&mut self, record: &str) -> Result<()> {
        let mut starts = HashMap::new();
        for line in record.lines() {
            let Some((kind @ ("FN" | "FNDA" | "DA"), fields)) = line.split_once(':') else {
                continue;
            };
            let malformed = || format!("malformed line {line:?}");
            let (first, second) = fields.split_once(',').with_context(malformed)?;
            let number = || first.parse::<u32>().with_context(malformed);
            match kind {
                "FN" => drop(starts.insert(second, number()?)),
                "DA" => *self.lines.entry(number()?).or_default() |= second != "0",
                _ => {
                    let start = *starts.get(second).with_context(malformed)?;
                    if let Some(name) = names::of_symbol(second) {
                        let function = self.functions.entry(start).or_default();
                        function.names.insert(name);
                        function.reached |= first != "0";
                    }
                }
            }
        }
        Ok(())
    }

    /// Such as `3-5 9`. A range goes on across lines without code.
    pub fn unreached_lines(&self) -> String {
        let lines = Vec::from_iter(&self.lines);
        let ranges = lines.split(|(_, reached)| **reached);
        let ranges = ranges.filter_map(|range| match range {
            [] => None,
            [(only, _)] => Some(only.to_string()),
            [(first, _), .., (last, _)] => Some(format!("{first}-{last}")),
        });
        Vec::from_iter(ranges).join(" ")
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Two kernels' runs. `one` is reached in the first, `two` in the second, and `never` in none.
    pub fn two_runs() -> Coverage {
        let mut coverage = Coverage::default();
        for (hash, one, two) in [(1, 7, 0), (2, 0, 7)] {
            let mut lcov = String::from("SF:/kernel/lib.rs\nDA:1,0\nend_of_record\nSF:/rv/a.rs\n");
            for (line, name, count) in [(1, "3one", one), (5, "3two", two), (9, "5never", 0)] {
                let symbol = format!("_RNvCs{hash}_2rv{name}");
                lcov += &format!("FN:{line},{symbol}\nFNDA:{count},{symbol}\nDA:{line},{count}\n");
            }
            lcov += "DA:2,0\nDA:12,0\nend_of_record\n";
            coverage.add(&lcov, Path::new("/rv")).unwrap();
        }
        coverage
    }

    #[test]
    fn runs_merge_by_place() {
        let Coverage(files) = two_runs();
        assert_eq!(Vec::from_iter(files.keys()), ["a.rs"]);
        let reached = files["a.rs"].functions.values().map(|each| each.reached);
        assert_eq!(Vec::from_iter(reached), [true, true, false]);
        assert_eq!(files["a.rs"].unreached_lines(), "2 9-12");
    }

    #[test]
    fn malformed_input_is_refused() {
        for lcov in ["DA:1,1\n", "SF:/a.rs\nDA:x,1\n", "SF:/a.rs\nFNDA:1,f\n"] {
            assert!(Coverage::default().add(lcov, Path::new("/")).is_err());
        }
    }
}
