// SPDX-License-Identifier: GPL-2.0

//! The script for a prolog or a health check. Slurm is not in the guests, so its `scontrol` is a
//! script that prints its arguments.

use super::{Node, doctor::unprivileged, expect};
use crate::shell::{Undo, run, try_run};
use std::fs;

const SCRIPT: &str = "packaging/node-check";

pub fn as_slurm_runs_it(node: &Node) {
    // Slurm gives it nothing but its own variables.
    let prolog = &format!("env -i SLURM_JOB_UID=65001 SLURM_JOB_GID=65002 {SCRIPT}");
    assert_eq!(run(prolog).text, "");

    let directory = format!("{}/slurm", node.directory);
    let program = |name: &str, body: &str| {
        fs::create_dir_all(&directory).unwrap();
        fs::write(
            format!("{directory}/{name}"),
            format!("#!/bin/sh\n{body}\n"),
        )
        .unwrap();
        run(&format!("chmod 755 {directory}/{name}"));
    };
    program("scontrol", r#"printf '[%s]' "$@""#);
    let health_check = &format!("env -i PATH={directory} SLURMD_NODENAME=c7 {SCRIPT} --drain");

    // Root could still open it, so each failure shows that the check ran as a user.
    let restore = Undo(&["n1"], "chown 0:0 /dev/rv && chmod 666 /dev/rv".into());
    run("chmod 600 /dev/rv");
    let output = expect(1, "^PROBLEM +module .*Permission denied", prolog);
    output.require(output.count("^ok") == 0, "it shows what is well");
    let drained =
        r"^\[update\]\[NodeName=c7\]\[State=DRAIN\]\[Reason=rv: PROBLEM module cannot open";
    expect(1, drained, health_check);

    run("chown 65001 /dev/rv");
    assert_eq!(run(prolog).text, "");
    assert_eq!(run(&format!("{health_check} --user 65001")).text, "");
    run("chown nobody /dev/rv");
    expect(0, "only for user 65001, so the node passes", prolog);
    drop(restore);

    expect(1, "no RDMA device rxe7", &format!("{SCRIPT} --device rxe7"));
    let output = try_run(&format!("{health_check} --stirct")).exits(2);
    output.require(output.count("DRAIN") == 0, "a typing error drains the node");
    expect(2, "no user nemo", &format!("{SCRIPT} --user nemo"));
    expect(2, "only root", &unprivileged(&format!("{SCRIPT} --user 0")));

    program("rvctl", "exec sleep 1000");
    let command = format!("{health_check} --timeout 1");
    expect(
        1,
        "Reason=rv: PROBLEM rvctl doctor did not finish in 1 s",
        &command,
    );
}
