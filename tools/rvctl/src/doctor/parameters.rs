// SPDX-License-Identifier: GPL-2.0

//! The module's parameters. It loads with any values, and sysfs shows them as they were given.

use super::{Finding, Verdict, read_line};
use rv::sys::RV_MAX_NUM_CONN;
use std::path::Path;

const DIRECTORY: &str = "/sys/module/rv/parameters";
const MOST_WRITES_PER_LANE: u64 = 16384;
const CACHE_SIZES: [&str; 4] = [
    "mr_cache_size",
    "mr_cache_size_gpu",
    "gpu_cache_size",
    "gpu_rdma_cache_size",
];

pub fn read(name: &str) -> Option<u64> {
    read_line(&Path::new(DIRECTORY).join(name)).parse().ok()
}

/// The lanes of a connection whose job asks for no number.
pub fn default_lanes() -> Option<u64> {
    read("num_conn").map(lanes_for)
}

fn lanes_for(num_conn: u64) -> u64 {
    num_conn.clamp(1, RV_MAX_NUM_CONN.into())
}

/// Gives nothing without sysfs.
pub fn examine() -> Option<Finding> {
    let complaints = out_of_range(read)?;
    if complaints.is_empty() {
        return Some(Finding::ok("all are in range"));
    }
    Some(Verdict::Warning.because(
        complaints.join("; "),
        format!(
            "Correct `options rv` in /etc/modprobe.d. Then write a cache size in {DIRECTORY}, or \
             for the others run `{}` once no job is using rv.",
            super::RELOAD
        ),
    ))
}

fn out_of_range(read: impl Fn(&str) -> Option<u64>) -> Option<Vec<String>> {
    let (num_conn, q_depth) = (read("num_conn")?, read("q_depth")?);
    let lanes = lanes_for(num_conn);
    let ranges = [
        ("num_conn", num_conn, RV_MAX_NUM_CONN.into()),
        ("q_depth", q_depth, lanes * MOST_WRITES_PER_LANE),
    ];
    let clamped = ranges.into_iter().filter_map(|(name, value, most)| {
        let used = value.clamp(1, most);
        (used != value).then(|| format!("{name}={value} is outside 1 to {most}, so {used} is used"))
    });
    let empty = CACHE_SIZES.into_iter().filter(|it| read(it) == Some(0));
    let empty = empty.map(|name| format!("{name}=0 refuses a rank that takes this default"));
    Some(clamped.chain(empty).collect())
}

#[test]
fn the_range_of_q_depth_follows_the_lanes() {
    let count = |(num_conn, q_depth)| {
        let read = |name: &str| {
            Some(if name == "num_conn" {
                num_conn
            } else {
                q_depth
            })
        };
        out_of_range(read).unwrap().len()
    };
    assert_eq!([(1, 1), (4, 65536), (16, 262_144)].map(count), [0; 3]);
    assert_eq!([(0, 1), (17, 1), (4, 65537)].map(count), [1; 3]);
    assert_eq!(count((99, 262_145)), 2);
}
