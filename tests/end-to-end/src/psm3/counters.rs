// SPDX-License-Identifier: GPL-2.0

//! The statistics that each PSM3 process writes when it exits.

use crate::shell::{HOSTS, on};
use std::{collections::BTreeMap, fmt::Debug, ops::RangeBounds};

/// The counters of a job. Asking for one that a process did not write fails the case.
///
/// A *place* is a host or one device of it: `n1`, `n1/rxe0`.
pub struct Counters(Vec<Process>);

struct Process {
    host: &'static str,
    /// By the heading of their group, and their name.
    values: BTreeMap<(String, String), u64>,
}

impl Process {
    fn parse(host: &'static str, file: &str) -> Self {
        let (mut values, mut heading) = (BTreeMap::new(), "");
        for line in file.lines() {
            if let Some((name, value)) = parse_counter(line) {
                // rv's two groups share some names.
                let prefix = match heading {
                    _ if heading.starts_with("RV_Shared_Conn") => "conn.",
                    _ if heading.starts_with("RV_User_Event") => "event.",
                    _ => "",
                };
                // A file can list a group more than once; the last values count.
                values.insert((heading.into(), format!("{prefix}{name}")), value);
            } else if let Some(text) = line.strip_prefix(' ') {
                if text.starts_with(char::is_alphabetic) {
                    heading = text;
                }
            }
        }
        Self { host, values }
    }

    fn value(&self, device: Option<&str>, wanted: &str) -> Option<u64> {
        let found = self.values.iter().filter(|((heading, name), _)| {
            let mut words = heading.split(|c: char| !c.is_alphanumeric());
            name == wanted && device.is_none_or(|device| words.any(|word| word == device))
        });
        found.map(|(_, value)| *value).reduce(|a, b| a + b)
    }
}

/// Reads `    NAME VALUE (CHANGE)`.
fn parse_counter(line: &str) -> Option<(&str, u64)> {
    let (name, rest) = line.strip_prefix("    ")?.split_once(' ')?;
    Some((name, rest.split_once(" (")?.0.parse().ok()?))
}

impl Counters {
    /// Reads the files of n1 and of n2, each from a directory in some guest.
    pub fn collect(directories: [(&str, String); 2]) -> Self {
        Self::parse(directories.map(|(host, directory)| {
            on(
                host,
                &format!("tail --verbose --lines=+1 {directory}/psm3-perf-stat-*"),
            )
            .text
        }))
    }

    /// Each host's files follow one another, under the headings that `tail` gives them.
    fn parse(listings: [String; 2]) -> Self {
        let hosts = HOSTS.into_iter().zip(&listings);
        let processes = hosts.flat_map(|(host, listing)| {
            let files = listing.split("==> ").skip(1);
            files.map(move |file| Process::parse(host, file))
        });
        Self(processes.collect())
    }

    /// The value in each process at `place`.
    #[track_caller]
    pub fn each(&self, place: &str, name: &str) -> Vec<u64> {
        let (host, device) = match place.split_once('/') {
            Some((host, device)) => (host, Some(device)),
            None => (place, None),
        };
        let processes = self.0.iter().filter(|process| process.host == host);
        let values: Option<Vec<_>> = processes.map(|it| it.value(device, name)).collect();
        match values {
            Some(values) if !values.is_empty() => values,
            _ => panic!("{place}: PSM3 wrote no counter {name}"),
        }
    }

    #[track_caller]
    pub fn sum(&self, place: &str, name: &str) -> u64 {
        self.each(place, name).iter().sum()
    }

    #[track_caller]
    pub fn expect(&self, place: &str, name: &str, range: impl RangeBounds<u64> + Debug) {
        let sum = self.sum(place, name);
        assert!(
            range.contains(&sum),
            "{place}: {name} is {sum}, not in {range:?}"
        );
    }

    #[track_caller]
    pub fn expect_both(&self, name: &str, range: impl RangeBounds<u64> + Debug + Clone) {
        for host in HOSTS {
            self.expect(host, name, range.clone());
        }
    }

    /// rv wrote at least that much each way, from its own MRs.
    #[track_caller]
    pub fn expect_rv_writes(&self, bytes: u64) {
        assert_ne!(bytes, 0, "any run writes that much");
        self.expect_both("rv_miss", 1..);
        self.expect_both("event.send_write_bytes", bytes..);
        self.expect_both("event.recv_write_bytes", bytes..);
    }

    /// That much went each way by the means that `PSM3_RDMA=mode` asks for.
    #[track_caller]
    pub fn expect_mode(&self, mode: u8, bytes: u64) {
        match mode {
            0 => self.expect_both("rndv_rdma_cpu_send_bytes", 0..=0),
            1 => self.expect_rv_writes(bytes),
            _ => self.expect_both("rndv_rdma_cpu_send_bytes", bytes..),
        }
    }

    pub fn table(&self, names: &[&str]) -> String {
        let line = |name, [n1, n2]: [String; 2]| format!("{name:28} {n1:>12} {n2:>12}");
        let mut lines = vec![line("counter", HOSTS.map(String::from))];
        for name in names {
            lines.push(line(
                name,
                HOSTS.map(|host| self.sum(host, name).to_string()),
            ));
        }
        lines.join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "==> psm3-perf-stat-n1-pid-7 <==

Time Delta 3 seconds
 MR_Cache_Statistics id 0x1 rxe1 tid 7
    rv_miss 1 (1)
 RV_Shared_Conn_RDMA_Statistics id 0x1 rxe1 tid 7
    recv_write_bytes 500 (500)
 RV_User_Event_Statistics id 0x1 rxe1 tid 7
    recv_write_bytes 200 (200)
 MR_Cache_Statistics id 0x1 rxe1 tid 7
    rv_miss 2 (1)
    rv_failed 0 (0)
 MR_Cache_Statistics id 0x2 rxe10 tid 7
    rv_miss 30 (30)
";

    fn counters() -> Counters {
        Counters::parse([
            FILE.repeat(2),
            FILE.to_owned() + &FILE.replace("rv_failed", "other"),
        ])
    }

    #[test]
    fn the_last_values_are_summed_over_processes_and_devices() {
        let counters = counters();
        assert_eq!(counters.each("n1", "rv_miss"), [32, 32]);
        assert_eq!(counters.sum("n1/rxe1", "rv_miss"), 4);
        assert_eq!(counters.sum("n1", "conn.recv_write_bytes"), 1000);
        assert_eq!(counters.sum("n1", "event.recv_write_bytes"), 400);
        counters.expect("n1", "rv_failed", 0..=0);
    }

    #[test]
    fn a_missing_counter_is_not_zero() {
        let misspelt = ("n1", "rv_faild");
        let lacking_in_one_process = ("n2", "rv_failed");
        let elsewhere = [("n1/rxe10", "rv_failed"), ("n3", "rv_failed")];
        for (place, name) in [[misspelt, lacking_in_one_process], elsewhere].concat() {
            let checked = std::panic::catch_unwind(|| counters().expect(place, name, 0..=0));
            assert!(checked.is_err(), "{place} {name}");
        }
    }

    #[test]
    #[should_panic(expected = "n1: rv_miss is 64, not in 65..")]
    fn a_value_out_of_range_fails() {
        counters().expect_both("rv_miss", 65..);
    }
}
