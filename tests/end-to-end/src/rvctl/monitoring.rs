// SPDX-License-Identifier: GPL-2.0

//! `status`, `metrics` and `top`, on a job of 128 ranks.

use super::{
    Node, expect,
    json::{documented, each, items, number},
    node::{COMMAND_SHOWN, OWNER},
};
use crate::shell::{Output, Undo, as_user, eventually, run};
use serde_json::json;
use std::collections::HashSet;

const DEVICE_NAME: &str = "r\x1b[7m\"e";
const DEVICE_SHOWN: &str = r#"r\x1b[7m"e"#;

fn rename_device() -> Undo {
    run(&format!("rdma dev set rxe0 name '{DEVICE_NAME}'"));
    Undo(&["n1"], format!("rdma dev set '{DEVICE_NAME}' name rxe0"))
}

/// Whether there is no byte that a terminal would act on.
fn is_plain(text: &str) -> bool {
    text.chars().all(|it| matches!(it, '\n' | ' '..='~' | 'µ'))
}

#[track_caller]
pub fn shows_as_text<const N: usize>(output: &Output, names: [&str; N]) {
    for name in names {
        output.require(output.text.contains(name), &format!("no '{name}'"));
    }
    assert!(is_plain(&output.text), "raw bytes in {:?}", output.text);
}

/// A name as the value of a Prometheus label.
fn label(key: &str, name: &str) -> String {
    let escaped = name.replace('\\', r"\\").replace('"', "\\\"");
    format!("{key}=\"{escaped}\"")
}

fn repeated_series(metrics: &str) -> Option<&str> {
    let samples = metrics.lines().filter(|line| !line.starts_with('#'));
    let mut series = samples.map(|line| line.rsplit_once(' ').map_or(line, |(name, _)| name));
    let mut seen = HashSet::new();
    series.find(|name| !seen.insert(*name))
}

/// The metrics, once `promtool` has accepted them.
#[track_caller]
pub fn checked_metrics() -> Output {
    let page = run(r#"page=$(rvctl metrics) && printf '%s\n' "$page" &&
        printf '%s\n' "$page" | promtool check metrics"#);
    assert_eq!(repeated_series(&page.text), None);
    page
}

pub fn idle(node: &mut Node) {
    node.need_no_job();
    expect(0, "^device rxe0: 0 jobs$", "rvctl status");
}

pub fn status(node: &mut Node) {
    let pid = node.need_job();
    let _name = rename_device();
    let output = run("rvctl status");
    output
        .prints(&format!(
            "of {OWNER} on port 1, 192.0.2.1: 128 ranks, 1 peer$"
        ))
        .prints("192.0.2.101 +0 +connected +credits .* 1 +[0-9]+[sm] ago: .")
        .prints("^GPU memory$")
        .prints(&format!("^ +{pid} +8B +4.0K +64.0M +0% +0  a"));
    shows_as_text(&output, [COMMAND_SHOWN, &format!("device {DEVICE_SHOWN}:")]);

    let status = documented("status", run("rvctl status --json"));
    assert!(number(&status["recoveries"]) >= 2.0);
    assert_eq!(status["devices"][0]["name"], DEVICE_SHOWN);
    let job = &status["devices"][0]["jobs"][1];
    let (ranks, lanes) = (&job["ranks"], &job["peers"][0]["lanes"]);
    assert_eq!(each(ranks, "index"), json!(Vec::from_iter(0..128)));
    assert_eq!(ranks[0]["pid"], pid);
    let pids = HashSet::<_>::from_iter(items(ranks).iter().map(|rank| &rank["pid"]));
    assert_eq!(pids.len(), 128);
    assert_eq!(each(ranks, "command"), json!(vec![COMMAND_SHOWN; 128]));
    for rank in &items(ranks)[1..] {
        assert!(number(&rank["cache"]["bytes"]) > 0.0, "{rank}");
    }
    assert_eq!(ranks[0]["last_refusal"]["cause"], "mr_size");
    assert_eq!(each(lanes, "health"), json!(["up", "up", "up", "up"]));
    assert_eq!(each(lanes, "recoveries"), json!([1, 0, 0, 0]));

    let gpu_caches = &status["gpu_caches"];
    assert_eq!(each(gpu_caches, "id"), json!([ranks[0]["id"]]));
    assert_eq!(each(gpu_caches, "command"), json!([COMMAND_SHOWN]));
    assert_eq!(each(gpu_caches, "sent_bytes"), json!([8]));
    assert_eq!(gpu_caches[0]["cache"]["bytes"], 4096);
}

pub fn visibility(node: &mut Node) {
    node.need_job();
    let status_as = |uid| run(&format!("{} rvctl status", as_user(uid)));
    let both = "^device rxe0: 2 jobs$";
    run("rvctl status").prints("showing all jobs").prints(both);
    status_as(OWNER).prints("showing your jobs").prints(both);
    let stranger = status_as(OWNER + 1);
    stranger.prints("^device rxe0: 0 jobs$");
    stranger.require(stranger.count("GPU") == 0, "another user's GPU cache");
}

pub fn metrics(node: &mut Node) {
    node.need_job();
    let _name = rename_device();
    let directory = format!("{}/textfile", node.directory);
    run(&format!(
        "mkdir {directory} && rvctl metrics --output {directory}/rv.prom"
    ));
    assert_eq!(run(&format!("ls -A {directory}")).text, "rv.prom\n");
    run(&format!("promtool check metrics <{directory}/rv.prom"));
    let file = run(&format!("cat {directory}/rv.prom"));
    file.prints("^rv_up 1$")
        .prints(r#"^rv_job_ranks\{.*address="192.0.2.1"\} 128$"#)
        .prints(r#"^rv_peer_lanes\{.*peer="192.0.2.101".*health="up"\} 4$"#)
        .prints(r#"^rv_gpu_cache_bytes\{pid="[0-9]+",.*\} 4096$"#)
        .prints(r#"^rv_peer_write_seconds_count\{.*peer="192.0.2.101".*\} [1-9]"#)
        .prints(r#"^rv_peer_failed_writes_total\{.*peer="192.0.2.101".*\} 1$"#);
    shows_as_text(
        &file,
        [
            &label("device", DEVICE_SHOWN),
            &label("command", COMMAND_SHOWN),
        ],
    );
    assert_eq!(repeated_series(&file.text), None);
    expect(
        1,
        "not a regular file",
        &format!("rvctl metrics --output {directory}"),
    );
}

#[track_caller]
pub fn await_screen(server: &str, pattern: &str) -> Output {
    let command = format!("tmux -L {server} capture-pane -p");
    eventually(&command, |screen| screen.count(pattern) > 0)
}

pub fn top(node: &mut Node) {
    node.need_job();
    let await_screen = |pattern| await_screen("default", pattern);
    run(r#"tmux -f /dev/null new-session -d -x 80 -y 24 '
        before=$(stty -g); rvctl top; echo "status $?"
        [ $(stty -g) = $before ] && echo restored; exec cat' >/dev/null 2>&1"#);
    let _terminal = Undo(&["n1"], "tmux kill-server".into());
    await_screen(r#"^ *[0-9]+ +1 +[0-9]+ +[0-9.]+K +0B .* a\\x1b\[2J\\x0a""#)
        .prints("Ranks: 1-[0-9]+ of 129")
        .prints("192.0.2.101 +#### +[0-9.]+K");
    await_screen("192.0.2.101 +#### +[0-9.]+K +0B +[0-9.]+ [µm]?s +1 ");
    run("tmux send-keys s End");
    await_screen("Ranks: [0-9]+-129 of 129");
    await_screen("^ *[0-9]+ +127 ");
    run("tmux resize-window -x 132 -y 50");
    await_screen("FEATURES +WRITES/s");
    run("tmux send-keys Home");
    await_screen("MISSES/s +GPU");
    await_screen(r"^ *[0-9]+ +0 +[0-9]+ .* 4.0K  a\\x1b");
    run("tmux send-keys q");
    await_screen("^restored").prints("^status 0");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_bytes_are_noticed() {
        assert!(is_plain(&format!("{DEVICE_SHOWN}\n")));
        for text in [DEVICE_NAME, "a\r\n", "\u{9b}", "\u{fffd}", "\x7f"] {
            assert!(!is_plain(text), "{text:?}");
        }
    }

    #[test]
    fn a_series_is_repeated_whatever_its_value() {
        let metrics = "# HELP\n# HELP\na{b=\"c d\"} 1\na{b=\"c e\"} 1\n";
        assert_eq!(repeated_series(metrics), None);
        let repeated = format!("{metrics}a{{b=\"c d\"}} 2.5\n");
        assert_eq!(repeated_series(&repeated), Some("a{b=\"c d\"}"));
    }
}
