// SPDX-License-Identifier: GPL-2.0

//! Whether the loaded module is the one that `modprobe` would load now.

use super::{Finding, RELOAD, Verdict};
use crate::{module, text::printable};
use std::{cmp::Ordering, path::Path, process::Command};

/// Intel's module lacks it, and numbers its versions in another way.
const OUR_PARAMETER: &str = "stall_timeout:";
/// The only release whose module does not name its version.
const FIRST_RELEASE: &str = "0.1.0";

/// For a loaded module that is ours.
pub fn examine(abi: &str) -> Finding {
    let loaded = match module::loaded_version() {
        Some(version) => version,
        None if Path::new("/sys/module/rv").exists() => FIRST_RELEASE.into(),
        None => return Finding::ok(format!("rv is loaded, with ABI {abi}")),
    };
    let detail = format!("rv {loaded} is loaded, with ABI {abi}");
    // A container, for one, has no modules to compare it with.
    let (Some(parameters), Some(version)) = (modinfo("parm"), modinfo("version")) else {
        return Finding::ok(detail);
    };
    if !parameters.contains(OUR_PARAMETER) {
        return Verdict::Warning.because(
            format!("{detail}, but the next boot will load another rv, probably Intel's"),
            "To keep this one, remove the file that `modinfo -n rv` names, and run `depmod`.",
        );
    }
    let installed = match version.trim_end() {
        "" => FIRST_RELEASE.into(),
        version => printable(version.as_bytes()),
    };
    let relation = match numbers(&loaded).cmp(&numbers(&installed)) {
        _ if loaded == installed => return Finding::ok(detail),
        Ordering::Less => "is older than",
        _ => "differs from",
    };
    Verdict::Warning.because(
        format!("{detail}, and {relation} the installed {installed}"),
        format!("Once no job is using it, run `{RELOAD}`."),
    )
}

fn modinfo(field: &str) -> Option<String> {
    // Not every user has it on their PATH.
    let mut command = Command::new("/sbin/modinfo");
    let output = command.args(["--field", field, "rv"]).output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    output.status.success().then(|| text.into())
}

/// A version's numbers, a site's suffix included, by which versions are ordered.
fn numbers(version: &str) -> Vec<u64> {
    let parts = version.split(|c: char| !c.is_ascii_digit());
    parts.filter_map(|part| part.parse().ok()).collect()
}

#[test]
fn versions_are_ordered_by_their_numbers() {
    let versions = ["0.1.0", "0.1.1", "0.1.1+site2", "0.1.1+site10", "0.1.10"];
    assert!(versions.map(numbers).is_sorted_by(|a, b| a < b));
}
