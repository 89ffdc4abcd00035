// SPDX-License-Identifier: GPL-2.0

//! Shares out each measurement's CPU time among the functions that perf found running.
//!
//! perf misplaces the symbols of modules when it is not on the kernel that it sampled, so they are
//! looked up here.

use crate::Result;
use std::{cmp::Reverse, collections::BTreeMap};

/// A function, after the module that it is in.
type Symbol<'a> = (&'a str, &'a str);

const USER_SPACE: Symbol<'_> = ("user", "(user space)");

/// All measurements with one label.
#[derive(Default)]
pub struct Profile<'a> {
    label: &'a str,
    instructions: f64,
    operations: f64,
    samples: Vec<Symbol<'a>>,
}

/// Reads `ADDRESS TYPE NAME [MODULE]`, if it is a function.
fn function(line: &str) -> Option<(u64, Symbol<'_>)> {
    let [address, "t" | "T", name, ref module @ ..] = Vec::from_iter(line.split_whitespace())[..]
    else {
        return None;
    };
    let module = module
        .first()
        .map_or("kernel", |it| it.trim_matches(['[', ']']));
    Some((u64::from_str_radix(address, 16).ok()?, (module, name)))
}

/// `windows` has `START END INSTRUCTIONS OPERATIONS LABEL` in order, and `samples` `TIME: ADDRESS`.
pub fn parse<'a>(kallsyms: &'a str, windows: &'a str, samples: &str) -> Result<Vec<Profile<'a>>> {
    let malformed = |line| format!("cannot read '{line}'");
    // Per-CPU symbols have offsets for addresses.
    let in_kernel = |(address, _): &(u64, _)| address >> 63 == 1;
    let functions = BTreeMap::from_iter(kallsyms.lines().filter_map(function).filter(in_kernel));

    let (mut profiles, mut spans) = (Vec::<Profile<'_>>::new(), Vec::<(f64, f64, usize)>::new());
    for line in windows.lines() {
        let [start, end, instructions, operations, label] = Vec::from_iter(line.splitn(5, ' '))[..]
        else {
            return Err(malformed(line).into());
        };
        let known = profiles.iter().position(|it| it.label == label);
        let index = known.unwrap_or_else(|| {
            profiles.push(Profile {
                label,
                ..Default::default()
            });
            profiles.len() - 1
        });
        profiles[index].instructions += instructions.parse::<f64>()?;
        profiles[index].operations += operations.parse::<f64>()?;
        spans.push((start.parse()?, end.parse()?, index));
    }

    for line in samples.lines() {
        let (time, address) = line.split_once(':').ok_or_else(|| malformed(line))?;
        let time: f64 = time.trim().parse()?;
        let address = u64::from_str_radix(address.trim(), 16)?;
        let span = spans.get(spans.partition_point(|&(_, end, _)| end < time));
        if let Some(&(_, _, index)) = span.filter(|&&(start, ..)| start <= time) {
            let symbol = functions.range(..=address).next_back();
            profiles[index]
                .samples
                .push(symbol.map_or(USER_SPACE, |(_, it)| *it));
        }
    }
    profiles.retain(|profile| !profile.samples.is_empty());
    if profiles.is_empty() {
        return Err("no sample falls within a measurement".into());
    }
    Ok(profiles)
}

/// How often each value occurs, the most frequent first.
fn ranked<T: Ord>(values: impl Iterator<Item = T>) -> Vec<(T, u32)> {
    let mut counts = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_default() += 1);
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    counts
}

impl Profile<'_> {
    /// The instructions of one operation: in all, by module, and in the `most` costliest functions.
    pub fn table(&self, most: usize) -> String {
        let (total, samples) = (self.instructions / self.operations, self.samples.len());
        let share = |count: u32| f64::from(count) / samples as f64;
        let mut text = format!(
            "\n{}: {total:.0} ns of CPU, {samples} samples\n",
            self.label
        );
        for (module, count) in ranked(self.samples.iter().map(|(module, _)| module)) {
            text += &format!("  {module} {:.0}", total * share(count));
        }
        text += "\n";
        for ((module, name), count) in ranked(self.samples.iter()).into_iter().take(most) {
            let (spent, percent) = (total * share(count), 100.0 * share(count));
            let name = rustc_demangle::demangle(name);
            text += &format!("{spent:10.0} {percent:5.1}%  {module:10} {name:#}\n");
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    const KALLSYMS: &str = "ffffffffc0000000 t _RNvCs1_2rv4post\t[rv]\n\
                            ffffffff81000000 T schedule\nffffffff81000010 D jiffies";
    const WINDOWS: &str =
        "1.0 2.0 300 1 hit baseline\n3.0 4.0 9 1 miss\n5.0 6.0 500 1 hit baseline";

    #[test]
    fn samples_within_a_labels_windows_share_its_instructions() {
        let samples = " 0.5: ffffffff81000000\n 1.5: ffffffffc0000008\n 1.6:     55550000\n \
                       2.5: ffffffff81000000\n 5.1: ffffffff81000020\n 5.2: ffffffffc0000000\n \
                       7.0: ffffffff81000000";
        let profiles = parse(KALLSYMS, WINDOWS, samples).unwrap();
        let expected = "
hit baseline: 400 ns of CPU, 4 samples
  rv 200  kernel 100  user 100
       200  50.0%  rv         rv::post
       100  25.0%  kernel     schedule
";
        assert_eq!(
            Vec::from_iter(profiles.iter().map(|it| it.table(2))),
            [expected]
        );
    }

    #[test]
    fn an_empty_or_malformed_profile_is_an_error() {
        for samples in ["", "1.5 ffffffff81000000", "1.5: schedule"] {
            assert!(parse(KALLSYMS, WINDOWS, samples).is_err());
        }
    }
}
