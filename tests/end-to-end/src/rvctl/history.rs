// SPDX-License-Identifier: GPL-2.0

//! `history`, `watch` and `status --check`, on jobs that go wrong.

use super::{
    Node, expect,
    json::{documented, documented_line, each, items, number, parse},
    monitoring::{checked_metrics, shows_as_text},
    node::{COMMAND_SHOWN, OWNER},
    programs::{Pair, Program, STEP_SHOWN, SlurmRank},
};
use crate::{
    harness::note,
    network,
    shell::{Output, as_user, eventually, matching, on, run},
};
use rv::watch::NoticeKind;
use serde_json::{Value, json};
use std::time::{Duration, SystemTime};

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

/// Each was between `start` and now. They are cut to the millisecond.
#[track_caller]
fn in_order_since(start: f64, times: &[&Value]) {
    let times = Vec::from_iter(times.iter().map(|time| number(time)));
    let all = [&[start - 0.002], &times[..], &[now()]].concat();
    assert!(all.is_sorted(), "{all:?}");
}

fn events(output: &Output) -> Value {
    output.text.lines().map(parse).collect()
}

/// The value of the one series that matches, or 0.
fn metric(page: &Output, series: &str) -> f64 {
    let lines = matching(&page.text, &format!("^{series} "));
    page.require(lines.len() < 2, &format!("several of '{series}'"));
    let value = lines.first().and_then(|line| line.rsplit(' ').next());
    value.map_or(0.0, |value| value.parse().unwrap())
}

/// A rank is refused a registration and is then killed. Another user learns nothing of it.
pub fn killed_rank(node: &mut Node) {
    node.need_no_job();
    let stranger = Program::watch(node, OWNER + 1, "--json");
    let owner = Program::watch(node, OWNER, "");
    let kills = || metric(&run("rvctl metrics"), "rv_killed_ranks_total");
    let (start, kills_before) = (now(), kills());

    let rank = SlurmRank::start(node, 4711, "alone 192.0.2.1");
    let output = rank.program.output();
    output.prints("^cannot register memory: EINVAL: .*: 400[0-9]{4}, with a limit of 2097152$");
    drop(rank);
    let line = format!("job [0-9]+ slurm 4711 user {OWNER} on rxe0/1");
    let heard = owner.await_line(&format!("^[-0-9]+T[:0-9]+ ended {line}, outcome killed;"));
    heard.prints(&format!(" started {line};"));
    shows_as_text(&heard, [COMMAND_SHOWN]);
    assert_eq!(kills(), kills_before + 1.0);

    let history_as = |uid, options| run(&format!("{} rvctl history {options}", as_user(uid)));
    let table = history_as(OWNER, "--slurm-job 4711");
    table
        .prints(&format!(" 4711 +{OWNER} .* killed +1 +0B +0B +64.0K +0 "))
        .prints(" 1 rank killed: SIGKILL$")
        .prints(" 1 call refused: register: EINVAL: .* 2097152$");
    shows_as_text(&table, [COMMAND_SHOWN, STEP_SHOWN]);
    let history = parse(&run("rvctl history --json --slurm-job 4711").text);
    let [job] = items(&history["jobs"]) else {
        panic!("{history}");
    };
    let cgroup = format!("/system.slice/slurmstepd.scope/job_4711/{STEP_SHOWN}");
    assert_eq!([&job["command"], &job["cgroup"]], [COMMAND_SHOWN, &cgroup]);
    let (refusal, kill) = (&job["last_refusal"], &job["first_kill"]);
    let found = json!([refusal["cause"], refusal["limit"], kill["signal"]]);
    assert_eq!(found, json!(["mr_size", 2_097_152, 9]));
    let (first, last) = (&job["start_time"], &job["end_time"]);
    in_order_since(start, &[first, &refusal["time"], &kill["time"], last]);

    // Notices come in order, so one about the owner's job would be there by now.
    let other = as_user(OWNER + 1);
    run(&format!("{other} rv-small-job repeat 192.0.2.1 1"));
    let heard = events(&stranger.await_line(r#""event":"ended""#));
    assert_eq!(
        each(&each(&heard, "job"), "uid"),
        json!([OWNER + 1, OWNER + 1])
    );
    for history in [
        history_as(OWNER + 1, "--json"),
        history_as(0, &format!("--json --user {}", OWNER + 1)),
    ] {
        let jobs = &parse(&history.text)["jobs"];
        assert_eq!(each(jobs, "uid"), json!([OWNER + 1]));
        assert_eq!(each(jobs, "outcome"), json!(["ok"]));
    }
}

/// The job hangs, as one of PSM3 would, until it is killed.
pub fn cut_off(node: &mut Node) {
    const FAILED: &str = r#""event":"failed""#;
    const OF_PEER: &str = r#"\{peer="192.0.2.2",cause="unreachable"\}"#;
    node.need_no_job();
    network::prepare_filters();
    let watch = Program::watch(node, 0, "--json");
    let pair = Pair::start(node, 4712);
    eventually("rvctl status --check", |status| {
        status.count("^ +192.0.2.2 +[0-9.]+ [µm]?s +[0-9.]+ [µm]?s +[1-9]") > 0
    })
    .exits(0);

    let (start, _silence) = (now(), network::drop_roce());
    let heard = watch.await_line(FAILED);
    let event = documented_line("watch", matching(&heard.text, FAILED)[0], &["job", "fault"]);
    let (job, fault) = (&event["job"], &event["fault"]);
    let found = json!([
        event["late"],
        job["slurm_job"],
        job["uid"],
        fault["peer"],
        fault["cause"]
    ]);
    assert_eq!(
        found,
        json!([false, 4712, OWNER, "192.0.2.2", "unreachable"])
    );
    in_order_since(start, &[&fault["time"], &event["time"]]);

    let complaint = format!("failed for good: job {} to 192.0.2.2$", job["id"]);
    expect(1, &complaint, "rvctl status --check");
    expect(0, "0 jobs$", "rvctl status --check --user root");
    // No notice will come, so it has to see for itself that its reader has gone.
    let late = run("{ timeout 180 rvctl watch; echo status $? >&2; } | head -n 1");
    late.prints(" failed job [0-9]+ slurm 4712 .*, peer 192.0.2.2, cause unreachable: ")
        .prints("^status 0$");

    let failed_lanes = |status: &Output| status.count("^ +192.0.2.2 +[0-3] +error ");
    eventually("rvctl status", |status| failed_lanes(status) == 4);
    drop(pair);
    let heard = events(&watch.await_line(r#""event":"ended""#));
    assert_eq!(each(&heard, "event"), json!(["started", "failed", "ended"]));

    run("rvctl history --slurm-job 4712")
        .prints(" 4712 .* failed +1 ")
        .prints(" 4 lanes failed on rxe0/1: peer 192.0.2.2, cause unreachable: ");
    let history = parse(&run(&format!("rvctl history --json --job {}", job["id"])).text);
    assert_eq!(
        each(&history["jobs"], "first_failure")[0]["peer"],
        "192.0.2.2"
    );
    assert!(number(&history["jobs"][0]["traffic"]["sent_bytes"]) > 0.0);
    // Between them, this job and a refused one have every member.
    drop(SlurmRank::start(node, 4712, "alone 192.0.2.1"));
    documented("history", run("rvctl history --json"));

    let page = checked_metrics();
    let of_peer = |name| metric(&page, &format!("rv_peer_{name}{OF_PEER}"));
    assert!(of_peer("fault_failures_total") >= 1.0, "{}", page.text);
    in_order_since(start, &[&of_peer("last_failure_timestamp_seconds").into()]);
    page.prints(r#"^rv_fault_failures_total\{cause="unreachable"\} [1-9]"#)
        .prints(r#"^rv_fault_failures_total\{cause="settings"\} 0$"#);
    on("n2", "rvctl metrics")
        .prints(r#"^rv_port_address_info\{device="rxe0",port="1",address="192.0.2.2"\} 1$"#);
}

/// The large job breaks a lane as it starts. This watches it through the client crate too.
pub fn recovery(node: &mut Node) {
    node.need_no_job();
    let watcher = rv::Module::open().unwrap().watch().unwrap();
    let idle = watcher.wait(Some(Duration::from_millis(10))).unwrap();
    assert!(idle.notices.is_empty(), "{idle:?}");
    let watch = Program::watch(node, 0, "");
    std::thread::scope(|scope| {
        let first = scope.spawn(move || watcher.wait(Some(Duration::from_secs(180))));
        node.need_job();
        let first = first.join().unwrap().unwrap();
        assert_eq!(first.notices[0].kind, NoticeKind::Started);
    });
    // The end that notices first knows the cause.
    watch.await_line(" recovered job [0-9]+ slurm - .*, peer 192.0.2.(1|101), cause program: ");
    let series = r#"\{peer="192.0.2.(1|101)",cause="program"\}"#;
    run("rvctl metrics")
        .prints(&format!("^rv_peer_fault_recoveries_total{series} [1-9]"))
        .prints(&format!(
            "^rv_peer_last_recovery_timestamp_seconds{series} [1-9]"
        ));
}

/// More jobs come and go than the module keeps notices of, while `watch` is stopped.
pub fn lost_notices(node: &mut Node) {
    const JOBS: usize = 300;
    node.need_no_job();
    let watch = Program::watch(node, 0, "--json");
    run(&format!("kill -STOP {}", watch.pid()));
    run(&format!("rv-small-job repeat 192.0.2.1 {JOBS}"));
    run(&format!("kill -CONT {}", watch.pid()));
    let lost = events(&watch.await_line(r#""event":"ended""#))[0].take();
    assert_eq!(json!([lost["event"], lost["job"]]), json!(["lost", null]));
    let kept = 2 * JOBS - number(&lost["lost"]) as usize;
    watch.await_output(|log| log.count(r#""lost":0"#) == kept);
}

/// The same job's writes take longer once its link loses packets.
pub fn lossy_link(node: &mut Node) {
    /// One write in ten then waits for an ACK timeout, so some of these will.
    const SAMPLES: f64 = 100.0;
    node.need_no_job();
    network::prepare();
    let _pair = Pair::start(node, 4713);
    let read = |page: &Output| {
        ["sum", "count"].map(|part| metric(page, &format!("rv_peer_write_seconds_{part}.*")))
    };
    let mean_from_now = || {
        let [sum_before, count_before] = read(&run("rvctl metrics"));
        let [mut sum, mut count] = [sum_before, count_before];
        while count < count_before + SAMPLES {
            [sum, count] = read(&eventually("rvctl metrics", |page| read(page)[1] > count));
        }
        (sum - sum_before) / (count - count_before)
    };
    let healthy = mean_from_now();
    let _loss = network::lose_packets(5, 0);
    let lossy = mean_from_now();
    note(format!(
        "a write took {healthy:.4} s, and {lossy:.4} s with 5% lost"
    ));
    assert!(0.0 < healthy && healthy < lossy);
}
