// SPDX-License-Identifier: GPL-2.0

//! What the module remembers of jobs that have ended, and of their faults.

use super::prelude::*;
use crate::fixture::{cgroup::Cgroup, system::become_user};
use rv::{
    Module, Peer, Port,
    history::{FaultCause, Summary},
    snapshot::PeerAddress,
};
use std::{fs, net::Ipv6Addr, time::Duration};

pub const TESTS: &[Test] = tests![
    summarises_a_job.group(Group::Disruptive),
    records_a_killed_rank.group(Group::Disruptive),
    records_a_removed_device.group(Group::Disruptive),
    blames_a_bad_key_on_the_program.group(Group::Disruptive),
    blames_a_mismatch_on_the_settings.group(Group::Disruptive),
    blames_a_wrong_pkey_on_the_settings
        .group(Group::Disruptive)
        .roce_only(),
    keeps_the_refusal_that_matters.group(Group::Disruptive),
    blames_a_link_on_its_own_node
        .group(Group::Disruptive)
        .roce_only(),
    is_bounded_for_each_user.group(Group::Disruptive),
    shows_each_user_their_own.group(Group::Disruptive),
    counts_a_bounded_number_of_peers
        .group(Group::Disruptive)
        .roce_only(),
];

/// The jobs of one class that are kept for a user.
const KEPT: usize = 16;

fn forget_all(env: &Env) -> Reloaded {
    env.require(RV_CAP_HISTORY);
    Reloaded::with("")
}

fn ended() -> Vec<Summary> {
    Module::open().unwrap().history().unwrap().jobs
}

fn as_peer(port: &Port) -> PeerAddress {
    port.lid.map_or(PeerAddress::Gid(port.gid), |lid| {
        PeerAddress::Lid(lid.into())
    })
}

/// The recoveries and failures that are counted for a cause, and for one peer or all.
fn counted(peer: Option<&Port>, cause: FaultCause) -> (u64, u64) {
    let faults = Module::open().unwrap().snapshot().unwrap().faults;
    let found = faults
        .iter()
        .find(|it| (it.peer, it.cause) == (peer.map(as_peer), cause));
    found.map_or((0, 0), |it| (it.recoveries, it.failures))
}

fn summarises_a_job(env: &Env) {
    let (_module, _cgroup) = (forget_all(env), Cgroup::enter("memory"));
    nix::sys::prctl::set_name(c"some rank").unwrap();
    let Pair { server, client } = Pair::new(env);
    let sibling = client.sibling();
    for id in 0..3 {
        sibling.post(sibling.write(server.inbox(), 1000, id));
        sibling.expect_sent();
        server.expect_received();
    }
    assert_errno!(register(&client.file, UNMAPPED, MIB, WRITABLE), EFAULT);
    drop(sibling);
    assert!(ended().is_empty());
    drop((client, server));

    let [client, server] = &ended()[..] else {
        panic!("{:#?}", ended());
    };
    let buffer = End::BUFFER_PAGES * PAGE;
    assert_fields!(client, id: 2, uid: 0, gid: env.ports[1].gid, port: 1, ranks: 2, connections: 1,
        max_pinned_bytes: 2 * buffer, recoveries: 0, failures: 0, killed_ranks: 0);
    assert_eq!(
        (&client.command, &client.device),
        (&"some rank".into(), &(&env.ports[1].device).into())
    );
    let cgroup = format!("0::{}", client.cgroup.to_str().unwrap());
    assert!(
        fs::read_to_string("/proc/self/cgroup")
            .unwrap()
            .lines()
            .any(|line| line == cgroup)
    );
    assert!(
        server.start < client.start && Some(client.start) < client.end && client.end < server.end
    );
    assert_fields!(client.traffic, sent_writes: 3, sent_bytes: 3000, received_writes: 0);
    assert_fields!(server.traffic, sent_writes: 0, received_writes: 3, received_bytes: 3000);
    assert_eq!(client.last_refusal.unwrap().command, RV_IOCTL_REG_MEM);
    assert!(
        server.last_refusal.is_none()
            && server.first_failure.is_none()
            && server.last_fault.is_none()
    );
}

fn records_a_killed_rank(env: &Env) {
    let _module = forget_all(env);
    let spawn = || {
        let rank = Process::spawn(|parent| {
            std::mem::forget(Rank::attach(&env.ports[0], &env.new_job()));
            parent.barrier();
            parent.barrier();
        });
        rank.channel.barrier();
        rank
    };
    spawn().kill();
    let exiting = spawn();
    exiting.channel.barrier();
    exiting.join();
    let kills = ended()
        .into_iter()
        .map(|job| (job.killed_ranks, job.first_kill.map(|it| it.signal)));
    assert_eq!(Vec::from_iter(kills), [(1, Some(9)), (0, None)]);
    assert_eq!(Module::open().unwrap().snapshot().unwrap().killed_ranks, 1);
}

fn records_a_removed_device(env: &Env) {
    let (_module, device) = (forget_all(env), SpareDevice::add());
    let _rank = Rank::attach(&device.ports[0], &env.new_job());
    drop(Rank::attach(&device.ports[0], &env.new_job()));
    device.remove();
    assert_eq!(
        Vec::from_iter(ended().iter().map(|job| job.device_removed)),
        [false, true]
    );
}

fn blames_a_bad_key_on_the_program(env: &Env) {
    let _module = forget_all(env);
    let pair = Pair::new(env);
    pair.break_and_recover(&pair.client, &pair.server);
    // Either end may notice first, and the other learns only that a QP has failed.
    let of_users = |peer| counted(peer, FaultCause::Program).0 + counted(peer, FaultCause::Qp).0;
    wait_until("both ends' recoveries", || of_users(None) == 2);
    assert_eq!(
        env.ports.each_ref().map(|port| of_users(Some(port))),
        [1, 1]
    );
    let Pair { server, client } = pair;
    drop((client, server));

    let client = &ended()[0];
    assert_fields!(client, recoveries: 1, failures: 0);
    assert_eq!(client.traffic.failed_writes, 1);
    assert_eq!(
        client.last_fault.as_ref().unwrap().peer,
        as_peer(&env.ports[0])
    );
}

fn blames_a_mismatch_on_the_settings(env: &Env) {
    let (_module, config) = (forget_all(env), env.new_job());
    let fewer = Config {
        lanes: 1,
        ..config.clone()
    };
    let pair = Pair::create_unlike(&env.ports, [&config, &fewer]);
    pair.server.start();
    pair.client.start();
    wait_until("all three lanes to fail", || {
        counted(None, FaultCause::Settings) == (0, 3)
    });
    assert_eq!(Module::open().unwrap().snapshot().unwrap().failures, 3);
    drop(pair);

    let server = &ended()[0];
    let failure = server.first_failure.as_ref().unwrap();
    assert_fields!(failure, cause: FaultCause::Settings, peer: as_peer(&env.ports[1]));
    assert_eq!(failure.message, "num_conn is 2 here and 1 at the peer");
}

fn blames_a_wrong_pkey_on_the_settings(env: &Env) {
    let _module = forget_all(env);
    let config = Config {
        reconnect_timeout: Duration::from_secs(1),
        ..env.new_job()
    };
    let end = End::create(&env.ports[1], env.ports[0].as_peer(), &config);
    let path = changed(raw::path_record(&end.port, &end.peer), |it| {
        it.pkey = 0x1212
    });
    end.file.conn_connect(end.conn.handle, path).unwrap();
    wait_until("both lanes to fail", || {
        Module::open().unwrap().snapshot().unwrap().failures == 2
    });
    assert_eq!(counted(None, FaultCause::Settings), (0, 2));
}

fn keeps_the_refusal_that_matters(env: &Env) {
    let (_module, memory) = (forget_all(env), pages(MIB / PAGE + 1));
    let rank = Rank::attach(
        &env.ports[0],
        &Config {
            cache_mib: 1,
            ..env.new_job()
        },
    );
    register(&rank.file, address(&memory), MIB, WRITABLE).unwrap();
    let busy = || {
        assert_errno!(
            register(&rank.file, address(&memory) + MIB, 1, WRITABLE),
            ENOMEM
        )
    };
    busy();
    assert_errno!(register(&rank.file, address(&memory), 0, WRITABLE), EFAULT);
    busy();
    drop(rank);
    assert_fields!(ended()[0].last_refusal.unwrap(), count: 3, errno: rv::Errno::EFAULT);
}

fn blames_a_link_on_its_own_node(env: &Env) {
    let (_module, wire) = (forget_all(env), Wire::with_cable());
    let config = Config {
        reconnect_timeout: Duration::from_secs(2),
        ..env.new_job()
    };
    let ports = wire.ipv4();
    let pair = wire.connect(&ports, &config);
    wire.far.run(&format!("ip link set {} down", Wire::CABLE));
    wait_until("all four lanes to fail", || {
        counted(None, FaultCause::Local) == (0, 4)
    });
    assert_eq!(counted(Some(&ports[1]), FaultCause::Local), (0, 2));
    drop(pair);
    for job in ended() {
        let message = job.first_failure.unwrap().message.into_string().unwrap();
        assert!(
            message.contains("reconnect_timeout; before that, the port went down"),
            "{message}"
        );
    }
}

fn run_jobs(env: &Env, count: usize) {
    (0..count).for_each(|_| drop(Rank::attach(&env.ports[0], &env.new_job())));
}

fn as_user(number: u32, body: impl FnOnce()) {
    Process::spawn(|_| {
        become_user(number);
        body();
    })
    .join();
}

fn is_bounded_for_each_user(env: &Env) {
    let _module = forget_all(env);
    as_user(1, || run_jobs(env, 1));
    as_user(2, || {
        let troubled = Rank::attach(&env.ports[0], &env.new_job());
        assert_errno!(register(&troubled.file, UNMAPPED, 1, WRITABLE), EFAULT);
        drop(troubled);
        run_jobs(env, KEPT + 2);
    });
    let expected = [1, 2].into_iter().chain(5..5 + KEPT as u64);
    assert_eq!(
        Vec::from_iter(ended().iter().map(|job| job.id)),
        Vec::from_iter(expected)
    );
}

fn shows_each_user_their_own(env: &Env) {
    let _module = forget_all(env);
    let owners = || Vec::from_iter(ended().iter().map(|job| job.uid));
    let pair = Pair::new(env);
    pair.break_and_recover(&pair.client, &pair.server);
    drop(pair);
    as_user(1, || {
        run_jobs(env, 1);
        assert_eq!(owners(), [65001]);
        let node = Module::open().unwrap().snapshot().unwrap();
        assert!(node.recoveries != 0 && node.faults.iter().all(|it| it.peer.is_none()));
        let _outside = open();
        // SAFETY: It touches no memory.
        let result = unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET) };
        assert_eq!(result, 0);
        assert_eq!(owners(), []);
        assert_eq!(Module::open().unwrap().snapshot().unwrap().files.len(), 1);
    });
    assert_eq!(owners(), [0, 0, 65001]);
}

fn counts_a_bounded_number_of_peers(env: &Env) {
    const PEERS: u32 = RV_MAX_FAULT_PEERS + 2;
    let _module = forget_all(env);
    let config = Config {
        lanes: 1,
        reconnect_timeout: Duration::from_secs(1),
        ..env.new_job()
    };
    let rank = Rank::attach(&env.ports[1], &config);
    // Lower than any real address, so this end is the client, and without a route.
    let gid = |number: u32| Ipv6Addr::from(u128::from(number) + 2);
    let node = || Module::open().unwrap().snapshot().unwrap();
    for numbers in [0..2, 2..PEERS] {
        for number in numbers.clone() {
            let peer = Peer {
                gid: gid(number),
                ..env.ports[0].as_peer()
            };
            rank.connect(rank.create(&peer), &peer);
        }
        wait_until("the lanes to fail", || {
            node().failures == numbers.end.into()
        });
    }
    let peers = Vec::from_iter(node().faults.iter().filter_map(|it| it.peer));
    assert_eq!(
        peers,
        Vec::from_iter((2..PEERS).map(|number| PeerAddress::Gid(gid(number))))
    );
    assert_eq!(counted(None, FaultCause::Unreachable), (0, PEERS.into()));
}
