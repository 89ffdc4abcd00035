// SPDX-License-Identifier: GPL-2.0

//! `doctor`, with each fault caused.

use super::{
    Node, expect,
    json::{documented, items},
    upgrade::documented_reload,
};
use crate::shell::{Output, Undo, as_user, eventually, run, try_run};

const CHECKS: usize = 13;
const USER: u32 = 65001;

/// That is all that `command` finds, and it gives a remedy.
#[track_caller]
pub fn finds(verdict: &str, check: &str, pattern: &str, command: &str) -> Output {
    let status = i32::from(verdict == "PROBLEM");
    let output = expect(
        status,
        &format!("^{verdict} +{check} +.*{pattern}"),
        command,
    );
    output.prints("^ {20}.");
    output.require(output.count("^(PROBLEM|warning)") == 1, "more was found");
    output
}

pub fn unprivileged(command: &str) -> String {
    format!("{} {command}", as_user(USER))
}

pub fn expect_healthy() {
    let output = expect(0, "^Nothing here", &unprivileged("rvctl doctor"));
    output.require(output.count("^ok") == CHECKS, "not all is well");
}

pub fn limits() {
    let limited = |mib: u32| format!("prlimit --memlock={} rvctl doctor", mib << 20);
    expect_healthy();
    finds("PROBLEM", "memlock", "8192 KiB", &unprivileged(&limited(8)));
    finds(
        "warning",
        "memlock",
        "full cache",
        &unprivileged(&limited(64)),
    );
    finds("warning", "memlock", "root is exempt", &limited(8));

    let output = try_run(&(unprivileged(&limited(0)) + " --json")).exits(1);
    let diagnosis = documented("doctor", output);
    assert_eq!(diagnosis["ok"], false);
    let checks = items(&diagnosis["checks"]).iter();
    let problems = checks.filter(|check| check["verdict"] == "problem");
    assert_eq!(
        Vec::from_iter(problems.map(|check| &check["name"])),
        ["register", "memlock"]
    );
}

pub fn libfabric(node: &Node) {
    const LIBRARY: &str = "/usr/lib/x86_64-linux-gnu/libfabric.so.1";
    let directory = &node.directory;
    let problem = |pattern, command: String| finds("PROBLEM", "libfabric", pattern, &command);
    // Guests use another build, but Debian's is still there.
    run(&format!(
        "mkdir {directory}/lib && ln -s {LIBRARY}.* {directory}/lib/libfabric.so.1"
    ));
    problem(
        "has no PSM3",
        format!("LD_LIBRARY_PATH={directory}/lib rvctl doctor"),
    );
    problem(
        "cannot read",
        format!("rvctl doctor --libfabric {directory}/none"),
    );

    // This stands in for a second build, which would take minutes.
    let provider = format!("{directory}/libpsm3-fi.so");
    run(&format!(
        "LC_ALL=C sed 's|/dev/rv|/dev/xx|g' {LIBRARY} >{provider}"
    ));
    problem(
        "without rv support",
        format!("rvctl doctor --libfabric {provider}"),
    );
    problem(
        "libpsm3-fi.so has PSM3 without",
        format!("FI_PROVIDER_PATH={directory} rvctl doctor"),
    );
}

pub fn module(node: &mut Node) {
    /// Replaces the answer to CAPABILITY with that of Intel's module: ABI 1.6, bits 0 and 1.
    const AS_INTELS: &str = "strace -o /dev/null -P /dev/rv -e trace=ioctl \
                             -e inject=ioctl:poke_exit=@arg3=01000600000000000300000000000000";
    node.need_no_job();
    finds(
        "warning",
        "module",
        "probably Intel's",
        &format!("{AS_INTELS} rvctl doctor"),
    );
    expect(3, "probably Intel's", &format!("{AS_INTELS} rvctl status"));

    run("chmod 600 /dev/rv");
    finds(
        "PROBLEM",
        "module",
        "Permission denied",
        &unprivileged("rvctl doctor"),
    );

    run("rmmod rv");
    finds("PROBLEM", "module", "not loaded", "rvctl doctor");
    expect(3, "not loaded", "rvctl status");
    expect(3, "not loaded", "rvctl ping n2");
    expect(3, "^rv_up 0$", "rvctl metrics");
    run("insmod $RV_MODULE");
    expect_healthy();
}

/// The installed module is a copy of the loaded one, with other text in its `.modinfo`.
pub fn version(node: &Node) {
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    let loaded = format!("rv {VERSION} is loaded");
    expect(0, &format!("^{VERSION}$"), "modinfo --field version rv");
    expect(0, &format!("^{VERSION}$"), "cat /sys/module/rv/version");
    expect(0, &format!("^rv {VERSION}, ABI"), "rvctl status");
    let member = format!(r#""version": "{VERSION}""#);
    expect(0, &member, "rvctl status --json");
    expect(0, &format!("^ok +module +{loaded}"), "rvctl doctor");

    let original = format!("{}/rv.ko", node.directory);
    run(&format!("mv $RV_MODULE {original}"));
    let _restore = Undo(&["n1"], format!("mv {original} $RV_MODULE"));
    expect(0, &format!("^ok +module +{loaded}"), "rvctl doctor");

    let warns_after = |edit: &str, pattern| {
        run(&format!("LC_ALL=C sed '{edit}' {original} >$RV_MODULE"));
        finds("warning", "module", pattern, &unprivileged("rvctl doctor"))
    };
    let newer = format!("s/version={VERSION}/version=9{}/", &VERSION[1..]);
    warns_after(&newer, "older than the installed 9").prints(&format!("`{}`", documented_reload()));
    let without_version = format!("s/version={VERSION}/nothing={VERSION}/");
    warns_after(&without_version, "differs from the installed 0.1.0");
    warns_after("s/stall_timeout/other_timeout/g", "will load another rv");
}

pub fn fabric(node: &mut Node) {
    const PORT: &str = "/sys/class/infiniband/rxe0/ports/1";
    node.need_no_job();
    run("chmod 600 /dev/infiniband/uverbs*");
    let complaint = "cannot open /dev/infiniband/uverbs";
    finds(
        "PROBLEM",
        "device",
        complaint,
        &unprivileged("rvctl doctor"),
    );

    run("ip -4 address flush dev eth0");
    eventually(&format!("cat {PORT}/gids/[0-3]"), |gids| {
        gids.count("ffff:") == 0
    });
    finds("PROBLEM", "gid", "rxe0/1 has no usable GID", "rvctl doctor");

    run("ip link set eth0 down");
    eventually(&format!("grep DOWN {PORT}/state"), Output::succeeded);
    finds("PROBLEM", "port", "rxe0/1 is down", "rvctl doctor");

    run("rdma link delete rxe0");
    finds("PROBLEM", "device", "no RDMA device", "rvctl doctor");
    expect(0, "^no RDMA device$", "rvctl status");
}
