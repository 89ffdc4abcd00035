// SPDX-License-Identifier: GPL-2.0

//! `ping` and `bw`, from the first guest to a server in the second.

use super::{
    Node, expect,
    json::{documented, number},
};
use crate::shell::{Output, as_user, eventually, listens, on, run};
use serde_json::json;
use std::fs;

const RELAY_PORT: u16 = 7000;

/// What the second guest's device has taken in.
fn packets_received() -> f64 {
    let count = on(
        "n2",
        "cat /sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts",
    );
    count.text.trim_end().parse().unwrap()
}

pub fn ping(node: &mut Node) {
    node.need_server();
    run("rvctl ping -w 180 -c 20 n2")
        .prints("^20 round trips: min .*; all data was correct$")
        .prints("^192.0.2.1 to 192.0.2.2 on rxe0/1, GID index 1,");

    let output = run("rvctl ping -w 180 -c 3 -s 5000 --from 192.0.2.101 --json 192.0.2.102");
    let ping = documented("ping", output);
    let found = ["address", "peer", "gid_index", "round_trips"].map(|name| &ping[name]);
    assert_eq!(json!(found), json!(["192.0.2.101", "192.0.2.102", 2, 3]));
    let times = ["min", "median", "max"].map(|name| number(&ping[format!("{name}_microseconds")]));
    assert!(times[0] > 0.0 && times.is_sorted(), "{ping}");
}

pub fn bw(node: &mut Node) {
    node.need_server();
    let before = packets_received();
    let bw = documented(
        "bw",
        run("rvctl bw -w 180 -t 1 -s 32K -d 4 --json 192.0.2.2"),
    );
    let [writes, bytes, seconds, mtu] =
        ["writes", "bytes", "seconds", "mtu"].map(|name| number(&bw[name]));
    assert!(
        writes > 0.0 && bytes == writes * 32768.0 && seconds >= 1.0,
        "{bw}"
    );
    assert!(bytes / mtu <= packets_received() - before, "{bw}");
    node.await_server_line(&format!("^192.0.2.1: answered {writes} writes$"));
}

/// Runs `rvctl COMMAND`, which must fail, while a `sed` script changes its messages to the server.
#[track_caller]
fn fails_when_edited(node: &Node, edit: &str, pattern: &str, command: &str) {
    let script = format!("{}/relay", node.directory);
    fs::write(&script, format!("sed -u '{edit}' | socat - TCP:n2:18520")).unwrap();
    run(&format!(
        "socat TCP-LISTEN:{RELAY_PORT},bind=192.0.2.1,reuseaddr 'EXEC:bash {script}' >/dev/null 2>&1 &"
    ));
    eventually(&listens(RELAY_PORT), Output::succeeded);
    expect(
        1,
        pattern,
        &format!("rvctl {command} -w 180 -p {RELAY_PORT} n1"),
    );
}

/// The server is made to expect other data, and then to answer a ping with other data.
pub fn wrong_data(node: &mut Node) {
    node.need_server();
    let edit = r#"s/"seed":[0-9]*/"seed":1/"#;
    fails_when_edited(node, edit, "arrived with the wrong data", "bw -s 4K -d 1");
    let edit = r#"s/"echo":true/"echo":false/"#;
    fails_when_edited(node, edit, "ping 1 came back with the wrong data", "ping");
}

pub fn refusals(node: &mut Node) {
    node.need_server();
    expect(
        1,
        "nothing listens on 192.0.2.2:9; run .rvctl serve",
        "rvctl ping -p 9 n2",
    );
    expect(
        1,
        "no RDMA device has the address 192.0.2.77",
        "rvctl ping --from 192.0.2.77 n2",
    );
    expect(1, "the device takes less than 2.0M", "rvctl bw -s 2M n2");
    let other_user = format!("{} rvctl ping -w 180 n2", as_user(65001));
    expect(
        1,
        "must be one user, not (65001 and 0|0 and 65001)",
        &other_user,
    );
    expect(
        0,
        "not rvctl",
        "echo 'GET / HTTP/1.0' | socat -t 180 - TCP:n2:18520",
    );
    let edit = r#"s/"depth":1/"depth":0/"#;
    fails_when_edited(node, edit, "the other node says: .* out of range", "ping");
    // None of that has stopped the server.
    expect(0, "all data was correct", "rvctl bw -w 180 -t 0.1 -s 1 n2");
}
