// SPDX-License-Identifier: GPL-2.0

//! rvctl, as an operator would use it.

mod doctor;
mod history;
mod holders;
mod json;
mod monitoring;
mod node;
mod node_check;
mod probes;
mod programs;
mod trial;
mod upgrade;

pub(crate) use doctor::finds;
pub use node::Node;

use crate::shell::{Output, run, try_run};

/// `doctor-fabric` leaves the guest without a network, so it comes last.
pub const CASES: &[&str] = &[
    "command-line",
    "idle",
    "older-module",
    "top-reload",
    "totals",
    "killed-rank",
    "lost-notices",
    "cut-off",
    "recovery",
    "status",
    "visibility",
    "metrics",
    "top",
    "ping",
    "bw",
    "wrong-data",
    "refusals",
    "doctor-quiet",
    "upgrade",
    "node-check",
    "doctor-parameters",
    "doctor-cgroup",
    "doctor-namespace",
    "doctor-rails",
    "doctor-limits",
    "doctor-libfabric",
    "doctor-version",
    "doctor-module",
    "doctor-qp1",
    "doctor-fabric",
];

pub fn run_case(node: &mut Node, words: &[&str]) {
    match *words {
        ["command-line"] => command_line(node),
        ["idle"] => monitoring::idle(node),
        ["older-module"] => older_module(),
        ["top-reload"] => holders::top_across_a_reload(node),
        ["totals"] => holders::totals(node),
        ["killed-rank"] => history::killed_rank(node),
        ["cut-off"] => history::cut_off(node),
        ["recovery"] => history::recovery(node),
        ["lost-notices"] => history::lost_notices(node),
        ["lossy-link"] => history::lossy_link(node),
        ["status"] => monitoring::status(node),
        ["visibility"] => monitoring::visibility(node),
        ["metrics"] => monitoring::metrics(node),
        ["top"] => monitoring::top(node),
        ["ping"] => probes::ping(node),
        ["bw"] => probes::bw(node),
        ["wrong-data"] => probes::wrong_data(node),
        ["refusals"] => probes::refusals(node),
        ["upgrade"] => upgrade::leaves_verbs_working(node),
        ["node-check"] => node_check::as_slurm_runs_it(node),
        ["doctor-quiet"] => trial::quiet(node),
        ["doctor-parameters"] => trial::parameters(node),
        ["doctor-cgroup"] => trial::cgroup(),
        ["doctor-namespace"] => trial::namespace(),
        ["doctor-rails"] => trial::rails(),
        ["doctor-qp1"] => trial::dead_qp1(node),
        ["doctor-limits"] => doctor::limits(),
        ["doctor-libfabric"] => doctor::libfabric(node),
        ["doctor-version"] => doctor::version(node),
        ["doctor-module"] => doctor::module(node),
        ["doctor-fabric"] => doctor::fabric(node),
        _ => panic!("there is no such case"),
    }
}

/// Checks how a command exits, and that some line of its output matches.
#[track_caller]
fn expect(status: i32, pattern: &str, command: &str) -> Output {
    let output = try_run(command).exits(status);
    output.prints(pattern);
    output
}

fn older_module() {
    /// Takes the bits after `RV_CAP_STATUS` out of the answer to CAPABILITY.
    const OLDER: &str = "strace -o /dev/null -P /dev/rv -e trace=ioctl \
                         -e inject=ioctl:poke_exit=@arg3=0100060000000000030000000f000000";
    expect(3, "keeps no history", &format!("{OLDER} rvctl history"));
    expect(3, "keeps no history", &format!("{OLDER} rvctl watch"));
    let status = format!("{OLDER} rvctl status --check --json");
    expect(0, r#""killed_ranks": null"#, &status);
}

fn command_line(node: &Node) {
    expect(0, "Exit status", "rvctl --help");
    expect(2, "unrecognized subcommand", "rvctl stats");
    expect(2, "expected a size", "rvctl bw --size 0 n2");
    expect(1, "needs a terminal", "rvctl top");
    expect(1, "cannot write the output", "rvctl status >/dev/full");

    let directory = &node.directory;
    run(&format!("rvctl generate man {directory}"));
    expect(0, "Exit status", &format!("cat {directory}/rvctl.1"));
    expect(
        0,
        "Writes in flight",
        &format!("cat {directory}/rvctl-bw.1"),
    );
    let complete = "bash -c '. <(rvctl generate completions bash); \
        COMP_WORDS=(rvctl doctor --l) COMP_CWORD=2; _rvctl rvctl --l doctor; echo ${COMPREPLY[*]}'";
    expect(0, "^--libfabric$", complete);
}
