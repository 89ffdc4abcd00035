// SPDX-License-Identifier: GPL-2.0

//! What the kernel's own tools show: the trace, `rdma resource` and the log.

use super::prelude::*;
use crate::fixture::system::{Footprint, KernelLog, rv_resources};
use std::fs;

pub const TESTS: &[Test] = tests![
    a_recovery_is_traced.group(Group::Disruptive),
    writes_are_traced.group(Group::Disruptive),
    the_cache_is_traced.group(Group::Disruptive),
    resources_bear_the_modules_name.group(Group::Disruptive),
    the_log_names_peer_lane_and_cause.group(Group::Disruptive),
    a_healthy_job_logs_nothing.group(Group::Disruptive),
];

/// A trace buffer of its own, with all of `rdma_rv` enabled.
struct Trace(String);

impl Trace {
    fn start() -> Self {
        let trace = Self(format!(
            "/sys/kernel/tracing/instances/rv{}",
            std::process::id()
        ));
        fs::create_dir(&trace.0).unwrap();
        // The default clock does not order the events of different CPUs.
        fs::write(format!("{}/trace_clock", trace.0), "global").unwrap();
        fs::write(format!("{}/events/rdma_rv/enable", trace.0), "1").unwrap();
        trace
    }

    /// Asserts that lines with all of these words came in this order, and gives the first.
    #[track_caller]
    fn assert_has(&self, expected: &[impl AsRef<str>]) -> String {
        let text = fs::read_to_string(format!("{}/trace", self.0)).unwrap();
        let mut lines = text.lines();
        let mut found = Vec::new();
        for words in expected.iter().map(AsRef::as_ref) {
            let has = |line: &str, word| line.split(' ').any(|it| it == word);
            let line = lines.find(|line| words.split(' ').all(|word| has(line, word)));
            found.push(line.unwrap_or_else(|| panic!("no '{words}' in its place:\n{text}")));
        }
        found[0].to_owned()
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

fn a_recovery_is_traced(env: &Env) {
    let Pair { server, client } = Pair::new(env);
    let trace = Trace::start();
    let posted = client.break_lane(server.inbox());
    client.wait_recovered(posted);
    server.wait_recovered(posted);

    let post = trace.assert_has(&["rv_post:"]);
    let job = post.split(' ').find(|word| word.starts_with("job="));
    let lane = format!("{} lane={}", job.unwrap(), posted.sconn_index);
    let peer = format!("peer={}", server.port.ip().unwrap());
    let story = [
        "rv_post: wr_id=0x0".into(),
        format!("rv_lane_state: {peer} from=connected to=disconnecting"),
        "rv_lane_state: from=resolving to=connecting".into(),
        "rv_cm_send: message=REQ".into(),
        "rv_cm_receive: message=REP".into(),
        "rv_lane_state: from=connecting to=connected".into(),
        "rv_cm_send: message=RTU".into(),
    ];
    trace.assert_has(&story.map(|words: String| format!("{lane} {words}")));
    // The peer's DREQ can overtake its NAK.
    let done = trace.assert_has(&[format!("rv_send_done: {lane}")]);
    let causes = ["status=REM_ACCESS_ERR", "status=WR_FLUSH_ERR"];
    assert!(causes.iter().any(|cause| done.contains(cause)), "{done}");
    trace.assert_has(&["rv_cm_send: message=DREQ"]);
    trace.assert_has(&["rv_cm_receive: message=REQ"]);
    let fault = trace.assert_has(&[format!("{lane} to=disconnecting")]);
    assert!(!fault.ends_with("cause="), "{fault}");
}

/// Comparing whole lines also shows that they hold no key.
fn writes_are_traced(env: &Env) {
    let Pair { server, client } = Pair::new(env);
    let trace = Trace::start();
    let lane = client.send_checked(&server, 0x2a).sconn_index;
    for (event, fields) in [
        ("rv_post:", "wr_id=0x2a len=777 imm=0x2a"),
        ("rv_send_done:", "wr_id=0x2a len=777 status=SUCCESS"),
        ("rv_receive:", "len=777 imm=0x2a"),
    ] {
        let line = trace.assert_has(&[event]);
        let (_, rest) = line.split_once(" conn=").unwrap();
        assert_eq!(rest, format!("1 lane={lane} {fields}"));
    }
}

fn the_cache_is_traced(env: &Env) {
    let (rank, buffer) = (Rank::attach(&env.ports[0], &env.new_job()), pages(2));
    let trace = Trace::start();
    let use_once = || rank.deregister(&rank.register(&buffer));
    use_once();
    use_once();
    rank.file.evict_amount(0, 1).unwrap();
    use_once();
    replace_pages(&buffer, 1, 1);

    let range = format!("start={:#x} len={}", address(&buffer), 2 * PAGE);
    let events = ["miss", "hit", "evict", "miss", "invalidate"];
    let first = trace.assert_has(&events.map(|event| format!("rv_cache_{event}: {range}")));
    assert!(first.ends_with(&range), "{first}");
}

fn resources_bear_the_modules_name(env: &Env) {
    let idle = Footprint::of_idle_host();
    assert_eq!(["qp", "cq", "mr"].map(rv_resources), [0; 3]);
    let pair = Pair::new(env);
    assert_eq!(rv_resources("pd"), 2);
    for (kind, fewest) in [("qp", 4), ("cq", 2), ("mr", 2)] {
        assert!(
            rv_resources(kind) >= fewest,
            "{kind}: {}",
            rv_resources(kind)
        );
    }
    drop(pair);
    idle.assert_restored();
}

/// Reloading gives the rate limits, which earlier tests may have used up, a fresh start.
fn the_log_names_peer_lane_and_cause(env: &Env) {
    let _module = Reloaded::with("");
    let Pair { server, client } = Pair::new(env);
    let mut log = KernelLog::follow();
    let posted = client.break_lane(server.inbox());
    client.wait_recovered(posted);

    let (device, peer) = (&client.port.device, server.port.ip().unwrap());
    let start = format!(
        "rv: job 2 of user 0: {device}: peer {peer} lane {}: ",
        posted.sconn_index
    );
    let mut lines = log.lines().iter();
    let line = lines.find_map(|line| line.strip_prefix(&start));
    // Either end may notice first.
    let causes = ["remote access error", "its QP failed"];
    let names_cause = |line: &str| causes.iter().any(|cause| line.ends_with(cause));
    assert!(line.is_some_and(names_cause), "{:#?}", log.lines());
}

fn a_healthy_job_logs_nothing(env: &Env) {
    let _module = Reloaded::with("");
    let mut log = KernelLog::follow();
    for server_goes_first in [true, false] {
        let Pair { server, client } = Pair::new(env);
        client.send_checked(&server, 1);
        server.sibling().send_checked(&client, 2);
        let (first, last) = match server_goes_first {
            true => (server, client),
            false => (client, server),
        };
        drop(first);
        last.wait_failed();
    }
    Footprint::of_idle_host();
    let ours = log.lines().iter().filter(|line| line.starts_with("rv:"));
    assert_eq!(ours.collect::<Vec<_>>(), [""; 0]);
}
