// SPDX-License-Identifier: GPL-2.0

//! Whether rv offers the mode that PSM3 will ask for. PSM3 has no fallback if it does not.

use super::{
    Finding,
    fabric::{Outcome, judge},
};
use crate::{module::Module, text::printable};
use rv::{Config, Endpoint, Errno, Port};
use std::{env, fs};

const VARIABLE: &str = "PSM3_RDMA";
const SETTINGS_FILE: &str = "/etc/psm3.conf";
const REMEDY: &str = "Set PSM3_RDMA=0, 2 or 3 for jobs, or for all of them with such a line in \
                      /etc/psm3.conf. PSM3 takes 1 whenever /dev/rv opens. dmesg may say more.";

/// Gives nothing if there is no module or port to try.
pub fn examine(ports: &[Port]) -> Option<Finding> {
    Module::open().ok()?;
    let file = || fs::read_to_string(SETTINGS_FILE).unwrap_or_default();
    let setting = env::var(VARIABLE).ok().or_else(|| setting_in(&file()));
    match setting.as_deref().and_then(other_mode) {
        Some(mode) => Some(Finding::ok(format!(
            "{VARIABLE}={mode} needs no KERNEL mode"
        ))),
        None => judge(&Vec::from_iter(ports.iter().map(attach)), REMEDY),
    }
}

/// Starts a job of one rank that connects to nothing, and ends it.
fn attach(port: &Port) -> Outcome {
    let name = format!("{}/{}", printable(port.device.as_bytes()), port.number);
    match Endpoint::open(port, &Config::new(&fastrand::u128(..).to_ne_bytes())) {
        Ok(_) => Ok(format!("{name} has KERNEL mode")),
        Err(error) if error.errno() == Errno::EOPNOTSUPP => Err(format!(
            "{name} has no KERNEL mode, which {VARIABLE}=1 needs"
        )),
        Err(error) => Err(format!("{name}: {error}")),
    }
}

/// The last assignment in PSM3's file.
fn setting_in(file: &str) -> Option<String> {
    file.lines().rev().find_map(|line| {
        let assignment = line.split('#').next()?.trim();
        Some(assignment.strip_prefix(VARIABLE)?.strip_prefix('=')?.into())
    })
}

/// The mode, unless it is 1. The bits above it are flags, and PSM3 ignores what it cannot read.
fn other_mode(setting: &str) -> Option<u32> {
    let value = match setting.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => setting.parse(),
    };
    Some(value.ok()? & 3).filter(|&mode| mode != 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_is_read_as_psm3_reads_it() {
        let file =
            "PSM3_RDMA=1\n  PSM3_RDMA=2 # here\n#PSM3_RDMA=3\nPSM3_RDMA_SENDSESSIONS_MAX=4\n";
        assert_eq!(setting_in(file).as_deref(), Some("2"));
        assert_eq!(setting_in("PSM3_RDMA = 0"), None);
        let modes = ["0", "3", "0x12", "1", "9", "", "none"].map(other_mode);
        assert_eq!(modes, [Some(0), Some(3), Some(2), None, None, None, None]);
    }
}
