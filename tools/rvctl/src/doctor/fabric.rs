// SPDX-License-Identifier: GPL-2.0

//! The checks of RDMA devices. Each looks at what passed the one before.

use super::{Finding, Verdict, options::Rail, read_line};
use crate::{model::address, text::printable};
use nix::unistd::{AccessFlags, access};
use rv::Port;
use std::{
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

const DEVICES: &str = "/sys/class/infiniband";
const VERBS_DEVICES: &str = "/sys/class/infiniband_verbs";

/// What a check makes of one device or port: a description, and whether it is fit for use.
pub type Outcome = Result<String, String>;

/// Gives an address of each port that has passed them all, too.
pub fn examine(rail: Option<&Rail>) -> (Vec<(&'static str, Finding)>, Vec<Port>) {
    let mut devices = entries(Path::new(DEVICES));
    if let Some(rail) = rail {
        devices.retain(|device| ports_of(device).iter().any(|port| rail.has(port)));
        if devices.is_empty() {
            let remedy = "`rdma link` lists the devices and their ports.";
            let finding = Verdict::Problem.because(format!("there is no {rail}"), remedy);
            return (vec![("device", finding)], Vec::new());
        }
    }
    if devices.is_empty() {
        let remedy = "Load the NIC's RDMA driver (irdma, mlx5_ib), or add soft-RoCE: \
                      `rdma link add rxe0 type rxe netdev INTERFACE`.";
        let finding = Verdict::Problem.because("there is no RDMA device", remedy);
        return (vec![("device", finding)], Vec::new());
    }
    let mut findings = Vec::new();
    let mut check_each =
        |name, candidates: Vec<PathBuf>, check: &dyn Fn(&Path) -> Outcome, remedy| {
            let outcomes: Vec<_> = candidates.iter().map(|path| check(path)).collect();
            findings.extend(judge(&outcomes, remedy).map(|finding| (name, finding)));
            let passed = candidates.into_iter().zip(outcomes);
            let passed = passed.filter_map(|(path, outcome)| outcome.is_ok().then_some(path));
            passed.collect::<Vec<_>>()
        };

    let remedy = "Run `modprobe ib_uverbs`, and install rdma-core, whose udev rules let every user \
                  open /dev/infiniband/uverbs*.";
    let devices = check_each("device", devices, &verbs_access, remedy);
    let ports = devices.iter().flat_map(|device| ports_of(device));
    let ports = ports.filter(|port| rail.is_none_or(|rail| rail.has(port)));
    let remedy = "Check the cable, and `ip link set INTERFACE up`. InfiniBand also needs a subnet \
                  manager.";
    let ports = check_each("port", ports.collect(), &port_state, remedy);
    let addresses = Port::all().unwrap_or_default();
    let remedy = "RoCE v2 needs an IP address that is not link-local: \
                  `ip address add ADDRESS/PREFIX dev INTERFACE`.";
    let ports = check_each("gid", ports, &|port| usable_gid(port, &addresses), remedy);
    let usable = ports
        .iter()
        .filter_map(|port| first_usable(port, &addresses));
    (findings, usable.cloned().collect())
}

/// One that is fit is enough for a job.
pub fn judge(outcomes: &[Outcome], remedy: &str) -> Option<Finding> {
    let all = outcomes.iter().map(|(Ok(text) | Err(text))| text.as_str());
    let detail = all.collect::<Vec<_>>().join("; ");
    match outcomes.iter().filter(|outcome| outcome.is_ok()).count() {
        _ if outcomes.is_empty() => None,
        0 => Some(Verdict::Problem.because(detail, remedy)),
        fit if fit < outcomes.len() => Some(Verdict::Warning.because(detail, remedy)),
        _ => Some(Finding::ok(detail)),
    }
}

/// PSM3 opens the device through libibverbs too.
fn verbs_access(device: &Path) -> Outcome {
    let name = file_name(device);
    let serves = |verbs: &PathBuf| {
        let owner = fs::read(verbs.join("ibdev")).unwrap_or_default();
        printable(owner.strip_suffix(b"\n").unwrap_or(&owner)) == name
    };
    let verbs = entries(Path::new(VERBS_DEVICES)).into_iter().find(serves);
    let verbs = verbs.ok_or_else(|| format!("{name} has no verbs device"))?;
    let node = format!("/dev/infiniband/{}", file_name(&verbs));
    match access(node.as_str(), AccessFlags::R_OK | AccessFlags::W_OK) {
        Ok(()) => Ok(name),
        Err(errno) => Err(format!("{name}: cannot open {node}: {}", errno.desc())),
    }
}

fn ports_of(device: &Path) -> Vec<PathBuf> {
    entries(&device.join("ports"))
}

fn port_state(port: &Path) -> Outcome {
    // Such as "4: ACTIVE".
    let state = read_line(&port.join("state")).to_lowercase();
    let state = state.split_once(": ").map_or("unknown", |(_, name)| name);
    let text = format!("{} is {state}", port_name(port));
    if state == "active" {
        Ok(text)
    } else {
        Err(text)
    }
}

fn first_usable<'a>(port: &Path, addresses: &'a [Port]) -> Option<&'a Port> {
    let device = port.ancestors().nth(2).and_then(Path::file_name);
    let mut here = addresses.iter().filter(|it| {
        device.is_some_and(|device| device.to_string_lossy() == it.device)
            && port.ends_with(it.number.to_string())
    });
    // PSM3 passes over link-local addresses on Ethernet.
    here.find(|it| it.lid.is_some() || !it.gid.is_unicast_link_local())
}

fn usable_gid(port: &Path, addresses: &[Port]) -> Outcome {
    let name = port_name(port);
    match first_usable(port, addresses) {
        Some(it) => Ok(format!(
            "{name} has {} at index {}",
            address(it.gid),
            it.gid_index
        )),
        None => Err(format!("{name} has no usable GID")),
    }
}

/// "DEVICE/NUMBER", from ".../DEVICE/ports/NUMBER".
fn port_name(port: &Path) -> String {
    let device = port.ancestors().nth(2).unwrap_or(port);
    format!("{}/{}", file_name(device), file_name(port))
}

fn file_name(path: &Path) -> String {
    printable(path.file_name().unwrap_or_default().as_bytes())
}

/// In order. A directory that cannot be read has none.
fn entries(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
