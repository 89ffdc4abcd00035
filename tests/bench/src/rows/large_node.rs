// SPDX-License-Identifier: GPL-2.0

//! The memory of one node of a large job. Two other guests play its peers, one on each address.

use super::job_scale::Usage;
use crate::{
    Result,
    machine::Machine,
    meter::{await_freed_memory, kernel_kib},
    report::{Figure, KIB},
    steps::{attach_each, await_connected, resident_pages, share_connection, write_on_each_lane},
};
use rv::{Config, Peer, Port};
use rv_fixture::{Rank, run, wait_for};
use std::{fs, net::Ipv4Addr, ops::Range, process::Command, thread, time::Duration};

const RANKS: usize = 128;
/// A guest has one job for each, and a user may have 256.
const PEERS_PER_GUEST: u8 = 250;
const GUESTS: Range<u8> = 2..4;

/// The heartbeats of 2,000 lanes, each second, would be more than an emulated CPU can send.
fn job(machine: &Machine) -> Config {
    Config {
        job_key: b"large node".to_vec(),
        heartbeat: Duration::ZERO,
        ..machine.new_job()
    }
}

/// The first guest has the lowest, and so is the server of every connection.
fn address(guest: u8, host: u8) -> Ipv4Addr {
    Ipv4Addr::new(198, 18, guest, host)
}

fn add_ports(guest: u8, count: u8) -> Result<Vec<Port>> {
    let line = |host| format!("address add {}/16 dev eth0\n", address(guest, host));
    fs::write("/tmp/addresses", String::from_iter((1..=count).map(line)))?;
    run("ip -force -batch /tmp/addresses");
    Ok(wait_for("the GIDs", || {
        let mut ports = Port::all().ok()?;
        ports.retain(|port| (1..=count).any(|host| port.has(address(guest, host).into())));
        (ports.len() == usize::from(count)).then_some(ports)
    }))
}

/// What the other guests do: connect, and stay.
pub fn play_peers(machine: &Machine, guest: u8) -> Result<()> {
    let ports = add_ports(guest, PEERS_PER_GUEST)?;
    let ranks = attach_each(&ports, &job(machine));
    for rank in &ranks {
        share_connection(rank, &Peer::roce(address(1, 1).into(), rank.port.mtu))?;
    }
    loop {
        thread::park();
    }
}

pub fn memory(machine: &Machine) -> Result<Vec<Figure>> {
    let verbs_qp = Usage::of_one_verbs_qp(machine)?;
    let (port, job) = (&add_ports(1, 1)?[0], job(machine));
    let hosts =
        GUESTS.flat_map(|guest| (1..=PEERS_PER_GUEST).map(move |host| address(guest, host)));
    let peers = Vec::from_iter(hosts.map(|host| Peer::roce(host.into(), port.mtu)));
    let buffer = resident_pages(1);

    await_freed_memory();
    let before = kernel_kib()?;
    let first = Rank::attach(port, &job);
    let conns = Vec::from_iter(peers.iter().map(|peer| first.create(peer)));
    for (conn, peer) in conns.iter().zip(&peers) {
        first.connect(*conn, peer);
    }
    for guest in GUESTS {
        // They stay until their guests end.
        let play = format!("rv-bench --play-peers {guest}");
        Command::new("on")
            .args([&format!("n{guest}"), &play])
            .spawn()?;
    }
    let source = first.register(&buffer);
    for conn in conns {
        await_connected(&first, conn)?;
        write_on_each_lane(&first, conn, &source);
    }
    let others = attach_each(&vec![port.clone(); RANKS - 1], &job);
    for rank in &others {
        peers
            .iter()
            .try_for_each(|peer| share_connection(rank, peer).map(drop))?;
    }
    await_freed_memory();
    let memory = kernel_kib()? - before;
    let pairs = RANKS * RANKS * peers.len();
    let figure = Figure::new("node/memory", memory, KIB).at_most(128.0 * 1024.0);
    Ok(vec![
        figure.beside("a QP per rank pair", verbs_qp.kib * pairs as f64),
    ])
}
