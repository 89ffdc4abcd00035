// SPDX-License-Identifier: GPL-2.0

//! What `doctor` finds by running a job of its own.

use super::{
    Node,
    doctor::{expect_healthy, finds, unprivileged},
    expect,
};
use crate::shell::{Output, Undo, eventually, run};

const DOCTOR: &str = "rvctl doctor";
const UNUSED: &str = "grep -x 0 /sys/module/rv/refcnt";

/// Beside a job of the same user, and beside each other, doctors write and leave no trace.
pub fn quiet(node: &mut Node) {
    const DOCTORS: usize = 4;
    const QPS: &str = "rdma resource show qp";
    const TRACING: &str = "/sys/kernel/tracing";
    node.need_job();
    let traces = || {
        let members = "[.recoveries, .failures, [.. | .evictions? // empty]]";
        run(&format!("dmesg; rvctl status --json | jq -c '{members}'")).text
    };
    let _undo = Undo(
        &["n1"],
        format!("nft delete table netdev doctor; echo >{TRACING}/set_event"),
    );
    run("nft 'add table netdev doctor; \
         add chain netdev doctor out { type filter hook egress device eth0 priority 0; }; \
         add rule netdev doctor out udp dport 4791 counter'");
    run(&format!(
        "cd {TRACING} && echo >trace && echo 'len == 12288' >events/rdma_rv/rv_receive/filter && \
         echo rdma_rv:rv_receive >set_event"
    ));
    let (before, lanes) = (traces(), run(QPS).count("type RC"));

    let doctor = unprivileged("rvctl doctor --strict");
    let output = run(&format!("seq {DOCTORS} | xargs -P 0 -I % {doctor}"));
    output.require(output.count("^ok +write") == DOCTORS, "not all wrote");
    // Their lanes close in the background.
    eventually(QPS, |qps| qps.count("type RC") == lanes);

    assert_eq!(traces(), before);
    run("nft list table netdev doctor").prints("counter packets 0 ");
    let trace = run(&format!(
        "cd {TRACING} && cat trace && echo 0 >events/rdma_rv/rv_receive/filter"
    ));
    trace.require(
        trace.count("rv_receive") == 2 * DOCTORS,
        "writes are missing",
    );
}

pub fn parameters(node: &mut Node) {
    node.need_no_job();
    let _restore = Undo(&["n1"], "rmmod rv && modprobe rv".into());
    let reload = |options| run(&format!("rmmod rv && modprobe rv {options}"));

    reload("mr_cache_size=0");
    expect(1, "^PROBLEM +attach +rxe0/1 cannot attach: .*cache", DOCTOR)
        .prints("^ {20}Set /sys/module/rv/parameters/mr_cache_size to 20 ")
        .prints("^warning +parameters +mr_cache_size=0");
    expect(1, "^PROBLEM +attach", "PSM3_RDMA=2 rvctl doctor");
    expect(0, "^ok +write", "PSM3_RV_MR_CACHE_SIZE=20 rvctl doctor");
    run("echo 19 >/sys/module/rv/parameters/mr_cache_size");
    finds("PROBLEM", "attach", "19 MiB, and PSM3 needs 20", DOCTOR);
    run("echo 20 >/sys/module/rv/parameters/mr_cache_size");
    expect_healthy();
    let too_many = "PSM3_RV_QP_PER_CONN=17 rvctl doctor";
    finds("PROBLEM", "attach", "num_conn.*17", too_many).prints("^ {20}.*PSM3_ settings");

    reload("num_conn=99 enable_user_mr=0");
    finds("warning", "parameters", "num_conn=99 .* 16 is used", DOCTOR)
        .prints("^ok +connect .* 16 lanes");
    expect(1, "--strict fails on 1 warning", "rvctl doctor --strict");
    expect(1, "^ {20}.*enable_user_mr=1", "PSM3_RDMA=2 rvctl doctor");
}

pub fn cgroup() {
    const CGROUP: &str = "/sys/fs/cgroup/rv-doctor";
    run(&format!(
        "echo +rdma >/sys/fs/cgroup/cgroup.subtree_control && mkdir -p {CGROUP}/step"
    ));
    let _remove = Undo(&["n1"], format!("rmdir {CGROUP}/step {CGROUP}"));
    // The limit is on the cgroup above the caller's, as Slurm has it.
    let limited = |limits: &str, command: &str| {
        let unused = format!("grep 'rxe0 .*hca_object=0' {CGROUP}/rdma.current");
        run(&format!("echo rxe0 {limits} >{CGROUP}/rdma.max"));
        eventually(&unused, Output::succeeded);
        format!("echo 0 >{CGROUP}/step/cgroup.procs && {command}")
    };
    let doctor = &unprivileged(DOCTOR);
    let pattern = format!("6 of hca_object=6 free in {CGROUP}, and a job needs 14");
    finds(
        "PROBLEM",
        "cgroup",
        &pattern,
        &limited("hca_object=6", doctor),
    );
    finds(
        "warning",
        "cgroup",
        "=14 ",
        &limited("hca_object=14", doctor),
    )
    .prints("^ok +write");
    expect(0, "^ok +cgroup .*=172 ", &limited("hca_object=172", doctor));

    // A container does not see the limit, so only the trial meets it.
    let contained = "unshare --cgroup --mount sh -c \
        'umount /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup && rvctl doctor'";
    let command = limited("hca_object=6", contained);
    finds("PROBLEM", "connect", "hca_object", &command).prints("^ {20}Raise hca_object");

    let command = limited("hca_object=max hca_handle=0", doctor);
    finds("PROBLEM", "cgroup", "hca_handle=0", &command);
}

pub fn namespace() {
    let with_its_own_sysfs =
        "unshare --net --mount sh -c 'mount -t sysfs none /sys && rvctl doctor'";
    for command in ["unshare --net rvctl doctor", with_its_own_sysfs] {
        finds(
            "PROBLEM",
            "gid",
            "192.0.2.1, but in another network",
            command,
        )
        .prints("^ {20}.*--network host");
    }
    // The address is the caller's too, but the GID is not, which only ATTACH can tell.
    let same_address = "unshare --net sh -c 'ip address add 192.0.2.1 dev lo && rvctl doctor'";
    finds("PROBLEM", "attach", "namespace", same_address).prints("^ {20}.*--network host");
}

/// The second rail has only an IPv6 address.
pub fn rails() {
    let _remove = Undo(
        &["n1"],
        "rdma link delete rxe1; ip link delete rail1".into(),
    );
    run("ip link add rail1 link eth0 type macvlan && rdma link add rxe1 type rxe netdev rail1");
    finds("warning", "port", "rxe1/1 is down", DOCTOR).prints("^ok +write +rxe0/1");
    expect(1, "^warning +port", "rvctl doctor --strict");
    expect(1, r#""ok": false"#, "rvctl doctor --strict --json");
    expect(0, "^ok +write", "rvctl doctor --strict --device rxe0/1");
    finds("PROBLEM", "port", "is down", "rvctl doctor --device rxe1");
    finds(
        "PROBLEM",
        "device",
        "no RDMA port rxe0/2",
        "rvctl doctor --device rxe0/2",
    );

    run("ip link set rail1 up && ip address add 2001:db8::1/64 dev rail1 nodad");
    let port = "/sys/class/infiniband/rxe1/ports/1";
    let is_up = format!("grep ACTIVE {port}/state && cat {port}/gids/[0-3]");
    eventually(&is_up, |gids| gids.count("^2001:0db8") == 1);
    expect(0, "^ok +write +rxe0/1 .*; rxe1/1 ", "rvctl doctor --strict");
}

/// The port is active again afterwards, but soft-RoCE has lost its QP 1.
pub fn dead_qp1(node: &mut Node) {
    node.need_no_job();
    let state = |name| format!("grep {name} /sys/class/infiniband/rxe0/ports/1/state");
    for (command, name) in [("down", "DOWN"), ("up", "ACTIVE")] {
        run(&format!("ip link set eth0 {command}"));
        eventually(&state(name), Output::succeeded);
    }
    let gids = "cat /sys/class/infiniband/rxe0/ports/1/gids/[0-3]";
    eventually(gids, |gids| gids.count("ffff:c000") == 2);
    let output = finds(
        "PROBLEM",
        "connect",
        "QP 1.* is in ERR",
        &unprivileged(DOCTOR),
    );
    eventually(UNUSED, Output::succeeded);

    let remedy = output.text.split("soft-RoCE: `").nth(1).unwrap();
    let remedy = remedy.split('`').next().unwrap();
    run(&remedy
        .replace("DEVICE", "rxe0")
        .replace("INTERFACE", "eth0"));
    run("chmod 666 /dev/infiniband/*");
    expect_healthy();
}
