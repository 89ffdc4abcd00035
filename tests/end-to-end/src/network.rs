// SPDX-License-Identifier: GPL-2.0

//! The link between the guests, and its faults.

use crate::shell::{HOSTS, Undo, on, on_both, run};

/// Frames are jumbo, since emulated CPUs pay by the packet.
const MTU: u32 = 9000;
const OUTAGE_SECONDS: u32 = 12;

/// The qdiscs that faults use come now and stay: adding or removing one refuses packets, and rxe
/// then loses its QP 1 for good.
pub fn prepare() {
    prepare_on(&HOSTS);
}

pub(crate) fn prepare_on(hosts: &[&str]) {
    let commands = format!(
        "ip link set eth0 mtu {MTU} && \
         tc qdisc replace dev eth0 root netem && tc qdisc replace dev eth0 ingress"
    );
    hosts.iter().for_each(|host| drop(on(host, &commands)));
}

/// Adds rxe1. rxe refuses a VLAN, so it is on a macvlan, with a subnet of its own.
pub(crate) fn add_second_rail() -> Undo {
    let undo = Undo(&HOSTS, "rdma link del rxe1; ip link del rail1".into());
    for (host, node) in HOSTS.into_iter().zip(1..) {
        // Or eth0 would answer ARP for the new address too.
        let commands = format!(
            "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore && \
             ip link add rail1 link eth0 up type macvlan && \
             ip address add 198.51.100.{node}/24 dev rail1 && \
             rdma link add rxe1 type rxe netdev rail1"
        );
        on(host, &commands);
    }
    undo
}

/// Sets the speed that each guest's link reports, in Gbit/s.
pub(crate) fn set_speeds(speeds: [u64; 2]) -> Undo {
    let set = |megabits| format!("ethtool -s eth0 speed {megabits} duplex full");
    let unknown = u32::MAX.into();
    let undo = Undo(&HOSTS, set(unknown));
    for (host, speed) in HOSTS.into_iter().zip(speeds) {
        on(host, &set(speed * 1000));
        on(host, "cat /sys/class/infiniband/rxe0/ports/1/rate").prints(&format!("^{speed} Gb/sec"));
    }
    undo
}

/// Sets each guest's MTU. They must give the ports different MTUs too.
pub(crate) fn set_different_mtus(mtus: [u64; 2]) -> Undo {
    let set = |mtu| format!("ip link set eth0 mtu {mtu}");
    let undo = Undo(&HOSTS, set(MTU.into()));
    let [first, second] = [0, 1].map(|node| {
        on(HOSTS[node], &set(mtus[node]));
        on(HOSTS[node], "ibv_devinfo -d rxe0 | grep active_mtu").text
    });
    assert_ne!(first, second, "the ports do not differ");
    undo
}

/// Has each guest lose this share of the packets that it sends.
pub(crate) fn lose_packets(percent: u64, seed: u64) -> Undo {
    const CHANGE: &str = "tc qdisc change dev eth0 root netem loss";
    let undo = Undo(&HOSTS, format!("{CHANGE} 0%"));
    for (host, node) in HOSTS.into_iter().zip(1..) {
        let seed = seed.wrapping_mul(2).wrapping_add(node);
        on(host, &format!("{CHANGE} {percent}% seed {seed}"));
    }
    undo
}

/// The part of [`prepare`] that [`drop_roce`] needs. Nothing may be sending.
pub(crate) fn prepare_filters() {
    on_both("tc qdisc replace dev eth0 ingress");
}

/// Has both guests drop the RoCE packets that reach them. ARP and TCP still get through.
pub(crate) fn drop_roce() -> Undo {
    let undo = Undo(&HOSTS, "tc filter delete dev eth0 ingress pref 1".into());
    on_both(
        "tc filter add dev eth0 ingress pref 1 protocol ip \
         u32 match ip protocol 17 0xff match ip dport 4791 0xffff action drop",
    );
    undo
}

pub(crate) fn packets_dropped(host: &str) -> u64 {
    let statistics = on(host, "tc -json -statistics qdisc show dev eth0 root").text;
    let qdiscs: serde_json::Value = serde_json::from_str(&statistics).expect(&statistics);
    qdiscs[0]["drops"].as_u64().expect(&statistics)
}

/// Cuts `victim` off in the middle of a write to `receiver`, once that has had so many `packets`
/// of writes. `kind` is `silence` or `link-down`.
pub(crate) fn interrupt_write(kind: &str, victim: &str, receiver: &str, packets: u64) {
    on(
        receiver,
        &format!("tests/psm3/hold-writes {packets} {OUTAGE_SECONDS}"),
    );
    on(
        victim,
        &format!("tests/psm3/outage {kind} {OUTAGE_SECONDS}"),
    );
}

/// This guest's RC QPs that have a peer, as lines of `rdma resource`.
pub(crate) fn connected_qps() -> Vec<String> {
    let list = run("exec rdma resource show qp").text;
    list.lines()
        .filter(|qp| has_peer(qp))
        .map(String::from)
        .collect()
}

/// A QP that rv keeps for registering memory is connected to itself, and receives nothing.
fn has_peer(qp: &str) -> bool {
    qp.contains("type RC ") && qp.contains("state RTS") && !qp.contains(" rq-psn 0 ")
}

#[cfg(test)]
mod tests {
    use super::has_peer;

    #[test]
    fn only_connected_rc_qps_have_a_peer() {
        let lane = "link rxe0/1 lqpn 19 rqpn 20 type RC state RTS rq-psn 71 sq-psn 9 comm [rv]";
        assert!(has_peer(lane));
        for (from, to) in [("RC", "UD"), ("RTS", "INIT"), ("psn 71", "psn 0")] {
            assert!(!has_peer(&lane.replace(from, to)), "{to}");
        }
    }
}
