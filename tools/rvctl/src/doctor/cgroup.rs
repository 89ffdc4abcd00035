// SPDX-License-Identifier: GPL-2.0

//! Whether the caller's RDMA cgroup has room for a job.
//!
//! The trial cannot tell: a rank also makes objects of its own through libibverbs, and many more
//! registrations.

use super::{
    Finding, Outcome, Unfit, Verdict, judge, parameters,
    psm3::{Mode, Psm3},
};
use crate::text::printable;
use rv::Port;
use std::{
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

const MOUNT: &str = "/sys/fs/cgroup";
/// A rank's PD, two CQs, UD QP and two MRs for its buffers.
const OBJECTS_OF_A_RANK: u64 = 6;
/// One to send from, and one to receive into.
const LEAST_MRS: u64 = 2;

/// What is left of one limit.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Room {
    free: u64,
    limit: u64,
    cgroup: PathBuf,
}

/// Keeps the ports on which a job has room. Trying the others would evict a running job's entries.
pub fn examine(ports: &mut Vec<Port>, psm3: &Psm3) -> Option<Finding> {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let cgroups = own_and_above(&membership);
    let lanes = match psm3.config.lanes {
        0 => parameters::default_lanes().unwrap_or(1),
        lanes => lanes.into(),
    };
    // For one rank with one peer, which takes an address handle.
    let fixed = OBJECTS_OF_A_RANK
        + 1
        + if psm3.mode == Mode::Kernel {
            1 + lanes
        } else {
            0
        };
    let (least, ample) = match psm3.rdma {
        0 => (fixed, fixed),
        _ => (fixed + LEAST_MRS, fixed + u64::from(psm3.windows)),
    };
    let remedy = format!(
        "Raise the limit in rdma.max there. A rank takes one hca_handle. With one peer it takes \
         {ample} hca_objects to run at full speed, and more for its cache."
    );

    let mut devices = Vec::from_iter(ports.iter().map(|port| port.device.clone()));
    devices.dedup();
    let mut is_tight = false;
    let mut check = |device: &String| -> Outcome {
        let name = printable(device.as_bytes());
        let describe = |resource, room: &Room| {
            let (Room { free, limit, .. }, cgroup) = (room, room.cgroup.as_os_str());
            let cgroup = printable(cgroup.as_bytes());
            format!("{name} has {free} of {resource}={limit} free in {cgroup}")
        };
        let room = |resource| tightest(&cgroups, device, resource);
        let detail = match (room("hca_handle"), room("hca_object")) {
            (Some(room), _) if room.free == 0 => describe("hca_handle", &room),
            (_, None) => return Ok(format!("{name} has no limit on hca_object")),
            (_, Some(room)) if room.free < least => {
                format!("{}, and a job needs {least}", describe("hca_object", &room))
            }
            (_, Some(room)) => {
                is_tight |= room.free < ample;
                return Ok(describe("hca_object", &room));
            }
        };
        ports.retain(|port| port.device != *device);
        Err(Unfit::new(detail, &remedy))
    };
    let finding = judge(&Vec::from_iter(devices.iter().map(&mut check)))?;
    Some(match finding.verdict {
        Verdict::Ok if is_tight => Verdict::Warning.because(finding.detail, remedy),
        _ => finding,
    })
}

/// The directories, from `/proc/self/cgroup`. A hierarchy of version 1 has the controller if it
/// names it.
fn own_and_above(membership: &str) -> Vec<PathBuf> {
    let find = |controllers: &str| {
        let mut entries = membership.lines().filter_map(|line| line.split_once(':'));
        entries.find_map(|(_, rest)| rest.strip_prefix(controllers)?.strip_prefix(":/"))
    };
    let (mount, path) = match find("rdma") {
        Some(path) => (Path::new(MOUNT).join("rdma"), path),
        None => (MOUNT.into(), find("").unwrap_or_default()),
    };
    let own = mount.join(path);
    let within = own.ancestors().take_while(|it| it.starts_with(&mount));
    within.map(PathBuf::from).collect()
}

fn tightest(cgroups: &[PathBuf], device: &str, resource: &str) -> Option<Room> {
    let room = |cgroup: &PathBuf| {
        let read = |file| {
            let text = fs::read_to_string(cgroup.join(file)).ok()?;
            amount(&text, device, resource)
        };
        let limit = read("rdma.max")?;
        Some(Room {
            free: limit.saturating_sub(read("rdma.current").unwrap_or(0)),
            limit,
            cgroup: cgroup.clone(),
        })
    };
    cgroups.iter().filter_map(room).min()
}

/// From lines such as "mlx5_0 hca_handle=2 hca_object=max".
fn amount(text: &str, device: &str, resource: &str) -> Option<u64> {
    let mut lines = text.lines().filter_map(|line| line.split_once(' '));
    let mut pairs = lines.find(|(name, _)| *name == device)?.1.split(' ');
    pairs.find_map(|pair| pair.strip_prefix(resource)?.strip_prefix('=')?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroups_are_found_in_both_versions() {
        let paths =
            |paths: &[&str]| Vec::from_iter(paths.iter().map(|it| Path::new(MOUNT).join(it)));
        assert_eq!(own_and_above("0::/a/b:c\n"), paths(&["a/b:c", "a", ""]));
        let mixed = "5:memory:/m\n4:rdma:/job\n0::/other\n";
        assert_eq!(own_and_above(mixed), paths(&["rdma/job", "rdma"]));
    }

    #[test]
    fn an_amount_is_that_of_its_device() {
        let text = "rxe10 hca_handle=1 hca_object=2 \nrxe1 hca_handle=max hca_object=6 \n";
        assert_eq!(amount(text, "rxe1", "hca_object"), Some(6));
        assert_eq!(amount(text, "rxe1", "hca_handle"), None);
        assert_eq!(amount(text, "rxe", "hca_object"), None);
    }
}
