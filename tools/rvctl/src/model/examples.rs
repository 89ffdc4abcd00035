// SPDX-License-Identifier: GPL-2.0

//! Records as the module would give them, for the unit tests.

use super::Node;
use rv::{status, sys::*};
use std::{ffi::c_char, net::Ipv4Addr};

const SECOND: u64 = 1_000_000_000;

fn text<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).map_or(0, |&byte| byte as c_char))
}

fn peer() -> [u8; 16] {
    Ipv4Addr::new(192, 0, 2, 2).to_ipv6_mapped().octets()
}

fn refusal() -> rv_refusal {
    rv_refusal {
        count: 2,
        time_ns: 97 * SECOND,
        value: 9,
        limit: 8,
        numbers: RV_NUMBERS_LIMIT,
        command: RV_IOCTL_REG_MEM_R1,
        error: libc::EINVAL as u32,
        cause: RV_REFUSED_MR_SIZE,
        message: text("too large"),
        ..Default::default()
    }
}

pub fn fault(seconds: u64) -> rv_fault {
    rv_fault {
        time_ns: seconds * SECOND,
        rem_gid: peer(),
        rem_lid: 0,
        cause: RV_FAULT_UNREACHABLE,
        message: text("no answer"),
    }
}

/// Job 1 of user 70001, in Slurm's job 4711, to which everything has happened.
pub fn troubled_job() -> rv_status_summary {
    rv_status_summary {
        id: 1,
        uid: 70001,
        comm: text("a\x1b\n"),
        cgroup: text("/slurm/uid_70001/job_4711/\x07"),
        start_time_ns: 10 * SECOND,
        ranks: 3,
        sent_bytes: 2048,
        max_pinned: 4096,
        failures: 4,
        killed_ranks: 2,
        kill_signal: 9,
        kill_time_ns: 60 * SECOND,
        first_failure: fault(50),
        last_fault: fault(20),
        refusal: refusal(),
        ..Default::default()
    }
}

/// User 70001 has [`troubled_job`], two ranks in USER mode and a file that has not attached. User
/// 70002 has job 2, which is well.
pub fn series() -> status::Series {
    let rank = |id, uid, kib: u64| {
        let mut rank = rv_status_rank::default();
        (rank.id, rank.uid, rank.cache.cache_size) = (id, uid, kib << 10);
        rank
    };
    let job = |id, rank: rv_status_rank, state| {
        let lane = |milliseconds: u64| rv_status_lane {
            state,
            timed_writes: 2,
            write_time_ns: milliseconds * 2_000_000,
            max_write_time_ns: milliseconds * 1_500_000,
            ..Default::default()
        };
        let mut connection = status::Connection::default();
        (connection.record.rem_gid, connection.lanes) = (peer(), vec![lane(2), lane(6)]);
        let mut job = status::Job::default();
        (job.record.id, job.record.uid) = (id, rank.uid);
        (job.ranks, job.connections) = (vec![rank], vec![connection]);
        job
    };
    let file = |id, uid, flags, refusal| rv_status_file {
        id,
        uid,
        flags,
        refusal,
        comm: text("holder"),
        ..Default::default()
    };
    let faults = |rem_gid| rv_status_faults {
        rem_gid,
        cause: RV_FAULT_UNREACHABLE,
        failures: 4,
        failure_time_ns: 50 * SECOND,
        ..Default::default()
    };

    let mut series = status::Series::default();
    series.node.record.time_ns = 100 * SECOND;
    let mut device = status::Device::default();
    device.record.name = text("rxe0");
    device.jobs = vec![
        job(1, rank(11, 70001, 4), RV_LANE_ERROR),
        job(2, rank(12, 70002, 16), RV_LANE_CONNECTED),
    ];
    device.caches = vec![rank(13, 70001, 8), rank(14, 70001, 16)];
    series.node.devices.push(device);
    series.summaries.push(troubled_job());
    let none = rv_refusal::default();
    series.files = vec![
        file(11, 70001, 0, refusal()),
        file(12, 70002, 0, none),
        file(13, 70001, 0, none),
        file(14, 70001, 0, none),
        file(0, 70001, RV_FILE_WATCHING, none),
        file(0, 0, RV_FILE_CALLER, none),
    ];
    series.faults = vec![faults([0; 16]), faults(peer())];
    series
}

pub fn node() -> Node {
    Node::new(&(&series()).into(), "1.6")
}
