// SPDX-License-Identifier: GPL-2.0

//! A Level Zero build of PSM3 moves data between buffers that the CPU cannot address.
//!
//! Where rv refuses, PSM3 copies through Level Zero without a word. So each path must have carried
//! the data, and each fallback nothing.

use super::{Counters, PingPong, Program, faults, run_and_show};
use crate::{
    harness::{note, number},
    shell::HOSTS,
};

const DIRECT: &str = "PSM3_GPUDIRECT=1";
/// By default, PSM3 receives RDMA in host buffers.
const DIRECT_RECEIVE: &str = "PSM3_GPUDIRECT_RDMA_RECV_LIMIT=4294967295";
const ROUNDS: u64 = 8;
/// Several windows of PSM3.
const LARGE: u64 = 1 << 20;

/// Copies through Level Zero, staging in host buffers, and rendezvous without RDMA. These count
/// bytes, since PSM3 takes an empty message for a copy too.
const FALLBACKS: &[&str] = &[
    "tiny_cuCopy_isend_bytes",
    "tiny_cuCopy_recv_bytes",
    "short_cuCopy_isend_bytes",
    "short_cuCopy_recv_bytes",
    "eager_cuCopy_isend_bytes",
    "eager_cuCopy_recv_bytes",
    "sysbuf_cuCopy_bytes_recv",
    "rndv_rdma_hbuf_send_bytes",
    "rndv_rdma_hbuf_recv_bytes",
    "rndv_long_cuCopy_send_bytes",
    "rndv_long_gdrcopy_send_bytes",
    "rndv_long_gdr_send_bytes",
];
const REFUSALS: &[&str] = &[
    "rv_gpu_full",
    "rv_gpu_failed_pin",
    "rv_gpu_failed_reg",
    "rv_gpu_failed_mmap",
];

/// One end of a message's way: PSM3's counter of its bytes, and the kind of entry that rv makes.
type Path = (&'static str, &'static str);

/// How PSM3 sends a message of this size, and how it receives it, with packets of 4 KiB.
fn paths(size: u64) -> [Path; 2] {
    let (mapping, mr) = ("mmap", "reg");
    match size {
        ..=8 => [
            ("tiny_gdrcopy_isend", mapping),
            ("tiny_gdrcopy_recv", mapping),
        ],
        9..=128 => [
            ("short_gdrcopy_isend", mapping),
            ("short_gdrcopy_recv", mapping),
        ],
        129..=4000 => [("short_gdr_isend", mr), ("short_gdrcopy_recv", mapping)],
        4001..=8000 => [("eager_gdr_isend", mr), ("eager_gdrcopy_recv", mapping)],
        _ => [("rndv_rdma_gdr_send", mr), ("rndv_rdma_gdr_recv", mr)],
    }
}

pub(super) fn run_case(words: &[&str], seed: u64) {
    match *words {
        ["pingpong", mode, size] => transfer(Program::Gpu, mode, number(size)),
        ["bw", mode, size] => transfer(Program::GpuBandwidth, mode, number(size)),
        ["reallocated", mode, size] => reallocated(mode, number(size)),
        ["ignored-id", size] => with_ignored_id(number(size)),
        ["staged", mode] => staged(mode),
        ["sockets"] => over_sockets(),
        ["copied"] => copied(),
        ["outage"] => outage(seed),
        _ => panic!("there is no such case"),
    }
}

fn rdma_setting(mode: &str) -> &'static str {
    match mode {
        "rdma1" => "PSM3_RDMA=1",
        "rdma3" => "PSM3_RDMA=3",
        _ => panic!("there is no mode '{mode}'"),
    }
}

fn job_with(program: Program, size: u64, settings: &[&str]) -> PingPong {
    PingPong {
        program,
        ..PingPong::new(size, ROUNDS, &settings.join(" "))
    }
}

fn direct_job(program: Program, mode: &str, size: u64) -> PingPong {
    job_with(program, size, &[DIRECT, DIRECT_RECEIVE, rdma_setting(mode)])
}

fn expect_none(counters: &Counters, names: &[&str]) {
    names
        .iter()
        .for_each(|name| counters.expect_both(name, 0..=0));
}

/// A message that comes before its receive is posted reaches the mapping later, and counts apart.
fn expect_carried(counters: &Counters, host: &str, path: &str, bytes: u64) {
    let early = match path.ends_with("gdrcopy_recv") {
        true => counters.sum(host, "sysbuf_gdrcopy_bytes_recv"),
        false => 0,
    };
    counters.expect(
        host,
        &format!("{path}_bytes"),
        bytes.saturating_sub(early)..,
    );
}

/// Every message of the job took the paths for its size, through entries of rv's GPU cache.
fn expect_direct(job: &PingPong, counters: &Counters, mode: &str) {
    let bytes = job.size * job.rounds;
    let [send, receive] = paths(job.size);
    let directions = match job.program {
        Program::GpuBandwidth => &[("n1", "n2")][..],
        _ => &[("n1", "n2"), ("n2", "n1")],
    };
    for &(sender, receiver) in directions {
        for (host, (path, entry)) in [(sender, send), (receiver, receive)] {
            expect_carried(counters, host, path, bytes);
            counters.expect(host, &format!("rv_gpu_miss_{entry}"), 1..);
        }
        if mode == "rdma1" && send.0.starts_with("rndv") {
            counters.expect(sender, "rv_gpu_post_write_bytes", bytes..);
            counters.expect(receiver, "event.recv_write_bytes", bytes..);
        }
    }
    expect_none(counters, FALLBACKS);
    expect_none(counters, REFUSALS);
}

fn transfer(program: Program, mode: &str, size: u64) {
    let job = direct_job(program, mode, size);
    let counters = job.run();
    expect_direct(&job, &counters, mode);
    let [(send, _), (receive, _)] = paths(size);
    counters.expect("n1", send, 1..);
    counters.expect("n2", receive, 1..);
    counters.expect_both("rv_gpu_hit", 1..);
    counters.expect_both("rv_gpu_remove", 0..=0);
}

/// Each round's buffer has the address of the last one's, whose entries rv must find stale.
fn reallocated(mode: &str, size: u64) {
    let job = direct_job(Program::GpuReallocating, mode, size);
    let counters = job.run();
    expect_direct(&job, &counters, mode);
    counters.expect_both("rv_gpu_remove", ROUNDS - 1..);
}

/// The same program fails if either end hides the allocation's ID from rv, which shows that it
/// tests the ID. Each message starts with its number, and the third is the first from new buffers.
fn with_ignored_id(size: u64) {
    // n1 sends what its first buffer last held. n2 receives into its first, and reads its second.
    for (end, stale_byte) in [(0, 2), (1, 0)] {
        let mut job = direct_job(Program::GpuReallocating, "rdma1", size);
        job.settings[end] += " PSM3_RV_GPU_IGNORE_ALLOC_ID=1";
        let failure = job.try_run().expect_err("the new data arrived");
        let complaint = format!("message 3: byte 0 is {stale_byte}, not 3");
        assert!(failure.contains(&complaint), "{failure}");
        note(format!("ignored on {}: {complaint}", HOSTS[end]));
    }
}

/// With PSM3's default limit, RDMA goes to host buffers that it registers as GPU memory.
fn staged(mode: &str) {
    let counters = job_with(Program::Gpu, LARGE, &[DIRECT, rdma_setting(mode)]).run();
    counters.expect_both("rndv_rdma_gdr_send_bytes", LARGE * ROUNDS..);
    counters.expect_both("rndv_rdma_hbuf_recv_bytes", LARGE * ROUNDS..);
    counters.expect_both("rv_gpu_miss_reg", 2..);
    counters.expect_both("rv_miss", 0..=0);
    expect_none(&counters, REFUSALS);
}

/// PSM3's TCP back end attaches without a device, only to map. It writes none of rv's counters.
fn over_sockets() {
    const SIZE: u64 = 100;
    let settings = [DIRECT, "PSM3_HAL=sockets PSM3_NIC=eth0"];
    let counters = job_with(Program::Gpu, SIZE, &settings).run();
    for (path, _) in paths(SIZE) {
        for host in HOSTS {
            expect_carried(&counters, host, path, SIZE * ROUNDS);
        }
    }
    expect_none(&counters, FALLBACKS);
}

/// Without `PSM3_GPUDIRECT`, a GPU build gives rv only host memory.
fn copied() {
    let counters = job_with(Program::Gpu, LARGE, &["PSM3_ONEAPI_ZE=1 PSM3_RDMA=1"]).run();
    counters.expect_both("rndv_rdma_hbuf_send_bytes", LARGE * ROUNDS..);
    counters.expect_both("rndv_rdma_hbuf_recv_bytes", LARGE * ROUNDS..);
    counters.expect_rv_writes(LARGE * ROUNDS);
}

/// The outage strikes the first message, since fabtests sends the same bytes in the later ones.
fn outage(seed: u64) {
    let mut job = direct_job(Program::Gpu, "rdma1", 8 << 20);
    job.rounds = 2;
    let counters = faults::interrupt(&job, "silence", "n1", "n2", seed);
    expect_direct(&job, &counters, "rdma1");
}

/// Moves checked data between GPU buffers through rv, and says so.
pub fn demo() {
    let job = direct_job(Program::Gpu, "rdma1", LARGE);
    let counters = run_and_show("fi_rdm_tagged_pingpong -D ze", &job);
    let names = [
        "rndv_rdma_gdr_send_bytes",
        "rndv_rdma_hbuf_send_bytes",
        "rndv_rdma_gdr_recv_bytes",
        "rndv_rdma_hbuf_recv_bytes",
        "rv_gpu_post_write_bytes",
        "event.recv_write_bytes",
        "rv_gpu_miss_reg",
        "rv_gpu_hit_reg",
        "rv_miss",
    ];
    println!("{}", counters.table(&names));
    expect_direct(&job, &counters, "rdma1");
    println!(
        "\nThe data was correct, and rv wrote it from one device buffer into the other (gdr), with no\n\
         staging in host memory (hbuf). The buffers are udmabufs: these guests have no GPU."
    );
}
