// SPDX-License-Identifier: GPL-2.0

//! The checks of RDMA devices. Each looks at what passed the one before.

use super::{Finding, Outcome, Unfit, Verdict, judge, options::Rail, read_line};
use crate::{model::address, text::printable};
use nix::{
    ifaddrs::getifaddrs,
    unistd::{AccessFlags, access},
};
use rv::Port;
use std::{
    fs,
    net::{IpAddr, Ipv6Addr},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

const DEVICES: &str = "/sys/class/infiniband";
const VERBS_DEVICES: &str = "/sys/class/infiniband_verbs";
pub const OTHER_NAMESPACE: &str = "Run jobs in the network namespace that has the RDMA address, \
    such as with a container's `--network host`.";

/// Gives an address of each port that has passed them all, too.
pub fn examine(rail: Option<&Rail>) -> (Vec<(&'static str, Finding)>, Vec<Port>) {
    let chosen_ports = |device: &PathBuf| {
        let mut ports = entries(&device.join("ports"));
        ports.retain(|port| rail.is_none_or(|rail| rail.has(port)));
        ports
    };
    let mut devices = entries(Path::new(DEVICES));
    devices.retain(|device| !chosen_ports(device).is_empty());
    if devices.is_empty() {
        return (vec![("device", no_device(rail))], Vec::new());
    }
    let mut findings = Vec::new();
    let mut check_each = |name, candidates: Vec<PathBuf>, check: &dyn Fn(&Path) -> Outcome| {
        let outcomes: Vec<_> = candidates.iter().map(|path| check(path)).collect();
        findings.extend(judge(&outcomes).map(|finding| (name, finding)));
        let passed = candidates.into_iter().zip(outcomes);
        let passed = passed.filter_map(|(path, outcome)| outcome.is_ok().then_some(path));
        passed.collect::<Vec<_>>()
    };

    let devices = check_each("device", devices, &verbs_access);
    let ports = devices.iter().flat_map(chosen_ports);
    let ports = check_each("port", ports.collect(), &port_state);
    let own = own_addresses();
    // PSM3 passes over an address that is on none of the caller's interfaces.
    let is_own = |ip: IpAddr| own.as_ref().is_none_or(|own| own.contains(&ip));
    let mut addresses = Port::all().unwrap_or_default();
    addresses.retain(|port| port.ip().is_none_or(is_own));
    let ports = check_each("gid", ports, &|port| usable_gid(port, &addresses, is_own));
    let usable = ports
        .iter()
        .filter_map(|port| first_usable(port, &addresses));
    (findings, usable.cloned().collect())
}

fn no_device(rail: Option<&Rail>) -> Finding {
    match rail {
        Some(rail) => Verdict::Problem.because(
            format!("there is no {rail}"),
            "`rdma link` lists the devices and their ports.",
        ),
        None => Verdict::Problem.because(
            "there is no RDMA device",
            "Load the NIC's RDMA driver (irdma, mlx5_ib), or add soft-RoCE: \
             `rdma link add rxe0 type rxe netdev INTERFACE`.",
        ),
    }
}

/// PSM3 opens the device through libibverbs too.
fn verbs_access(device: &Path) -> Outcome {
    const REMEDY: &str = "Run `modprobe ib_uverbs`, and install rdma-core, whose udev rules let \
                          every user open /dev/infiniband/uverbs*.";
    let name = file_name(device);
    let serves = |verbs: &PathBuf| {
        let owner = fs::read(verbs.join("ibdev")).unwrap_or_default();
        printable(owner.strip_suffix(b"\n").unwrap_or(&owner)) == name
    };
    let verbs = entries(Path::new(VERBS_DEVICES)).into_iter().find(serves);
    let verbs = verbs.ok_or_else(|| Unfit::new(format!("{name} has no verbs device"), REMEDY))?;
    let node = format!("/dev/infiniband/{}", file_name(&verbs));
    match access(node.as_str(), AccessFlags::R_OK | AccessFlags::W_OK) {
        Ok(()) => Ok(name),
        Err(errno) => {
            let detail = format!("{name}: cannot open {node}: {}", errno.desc());
            Err(Unfit::new(detail, REMEDY))
        }
    }
}

fn port_state(port: &Path) -> Outcome {
    const REMEDY: &str =
        "Check the cable, and `ip link set INTERFACE up`. InfiniBand also needs a subnet manager.";
    // Such as "4: ACTIVE".
    let state = read_line(&port.join("state")).to_lowercase();
    let state = state.split_once(": ").map_or("unknown", |(_, name)| name);
    let text = format!("{} is {state}", port_name(port));
    if state == "active" {
        Ok(text)
    } else {
        Err(Unfit::new(text, REMEDY))
    }
}

/// Those of the caller's network namespace, unless it may not ask.
fn own_addresses() -> Option<Vec<IpAddr>> {
    let addresses = getifaddrs().ok()?.filter_map(|interface| interface.address);
    let ips = addresses.filter_map(|it| {
        let v4 = it.as_sockaddr_in().map(|it| it.ip().into());
        v4.or(it.as_sockaddr_in6().map(|it| it.ip().into()))
    });
    Some(ips.collect())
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

fn usable_gid(port: &Path, addresses: &[Port], is_own: impl Fn(IpAddr) -> bool) -> Outcome {
    const REMEDY: &str = "RoCE v2 needs an IP address that is not link-local: \
                          `ip address add ADDRESS/PREFIX dev INTERFACE`.";
    let name = port_name(port);
    if let Some(it) = first_usable(port, addresses) {
        let (gid, index) = (address(it.gid), it.gid_index);
        return Ok(format!("{name} has {gid} at index {index}"));
    }
    // From the table itself, since `Port::all` skips a GID whose interface it cannot see.
    let gids = entries(&port.join("gids")).into_iter();
    let mut gids = gids.filter_map(|path| read_line(&path).parse::<Ipv6Addr>().ok());
    let is_usable = |gid: &Ipv6Addr| !gid.is_unspecified() && !gid.is_unicast_link_local();
    Err(
        match gids.find(|gid| is_usable(gid) && !is_own(gid.to_canonical())) {
            Some(gid) => Unfit::new(
                format!(
                    "{name} has {}, but in another network namespace",
                    address(gid)
                ),
                OTHER_NAMESPACE,
            ),
            None => Unfit::new(format!("{name} has no usable GID"), REMEDY),
        },
    )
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
