// SPDX-License-Identifier: GPL-2.0

//! What a user can make the kernel allocate or log.

use super::prelude::*;
use crate::fixture::{
    cgroup::Cgroup,
    system::{Footprint, KernelLog, become_user, figure},
};
use nix::sys::resource::{Resource, setrlimit};
use rv::{Errno, Peer, Port};
use std::net::Ipv6Addr;

pub const TESTS: &[Test] = tests![
    job_of_512_ranks,
    files_of_a_user.group(Group::Disruptive),
    jobs_of_a_user.group(Group::Disruptive),
    queues_of_a_user.group(Group::Disruptive).soak_only(),
    handles_of_a_file.group(Group::Disruptive).soak_only(),
    entries_of_a_file.group(Group::Disruptive).soak_only(),
    memory_cgroup_is_charged.group(Group::Disruptive),
    rdma_cgroup_is_charged.group(Group::Disruptive),
    log_cannot_be_flooded.group(Group::Disruptive),
];

fn job_of_512_ranks(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let attach = |_| {
        let rank = Rank::attach(&server.port, &server.config);
        rank.create(&server.peer);
        rank
    };
    let _ranks: Vec<_> = (1..511).map(attach).collect();
    let last = server.sibling();
    assert_fields!(last.attached, rv_index: 511);
    client.send_checked(&last, 1);
    let params = raw::attach_params(&server.port, &server.config).unwrap();
    assert_errno!(open().attach(params), ENOMEM);
}

/// Takes things until one is refused with `errno`, and gives how many there were.
///
/// At that point another user must still get one, and so must this one after giving one back.
fn exhaust<T>(errno: Errno, take: impl Fn(u64) -> raw::Result<T>) -> usize {
    const MANY: u64 = 20_000;
    let footprint = Footprint::of_idle_host();
    let greedy = Process::spawn(|parent| {
        setrlimit(Resource::RLIMIT_NOFILE, 2 * MANY, 2 * MANY).unwrap();
        become_user(1);
        let mut taken: Vec<_> = (0..MANY).map_while(|number| take(number).ok()).collect();
        assert_eq!(take(MANY).err(), Some(errno));
        parent.send(taken.len() as u64);
        parent.barrier();
        taken.pop();
        wait_for("room for one more", || take(MANY).ok());
    });
    let count: u64 = greedy.channel.receive();
    let other = Process::spawn(|_| {
        become_user(2);
        take(0).unwrap();
    });
    other.join();
    greedy.channel.barrier();
    greedy.join();
    footprint.assert_restored();
    count as usize
}

fn files_of_a_user(_: &Env) {
    assert_eq!(exhaust(Errno::EMFILE, |_| raw::File::open()), 8192);
}

fn attach_alone(port: &Port, config: &Config, number: u64) -> raw::Result<raw::File> {
    let (file, mut params) = (open(), raw::attach_params(port, config)?);
    params.job_key[8..].copy_from_slice(&number.to_le_bytes());
    file.attach(params).map(|_| file)
}

fn jobs_of_a_user(env: &Env) {
    let config = env.new_job();
    let jobs = exhaust(Errno::ENOMEM, |number| {
        attach_alone(&env.ports[0], &config, number)
    });
    assert_eq!(jobs, 256);
}

/// CONN_CREATE sends nothing, so these addresses need not exist.
fn absent_peer(port: &Port, number: u64) -> rv_conn_create_params_in {
    let documentation = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0).to_bits();
    let address = Ipv6Addr::from_bits(documentation + u128::from(number));
    raw::create_params(port, &Peer::roce(address.into(), port.mtu))
}

fn queues_of_a_user(env: &Env) {
    let port = &env.ports[0];
    let config = Config {
        lanes: 16,
        queue_depth: 16 * 8000,
        ..env.new_job()
    };
    let available = || figure("/proc/meminfo", "MemAvailable:");
    let (before, total) = (available(), figure("/proc/meminfo", "MemTotal:"));
    let connections = exhaust(Errno::ENOMEM, |number| {
        let used = before.saturating_sub(available());
        assert!(used < total * 2 / 3, "{used} of {total} KiB are in use");
        let file = attach_alone(port, &config, 0)?;
        file.conn_create(absent_peer(port, number)).map(|_| file)
    });
    assert!(connections > 1);
}

fn handles_of_a_file(env: &Env) {
    let config = Config {
        lanes: 1,
        queue_depth: 1,
        ..env.new_job()
    };
    let footprint = Footprint::of_idle_host();
    let rank = Rank::attach(&env.ports[0], &config);
    let create = |number| rank.file.conn_create(absent_peer(&rank.port, number));
    let handles: Vec<_> = (0..16384).map(|number| create(number).unwrap()).collect();
    assert_errno!(create(16384), ENOMEM);
    rank.file.conn_release(handles[0].handle).unwrap();
    create(16384).unwrap();
    drop(rank);
    footprint.assert_restored();
}

fn entries_of_a_file(env: &Env) {
    const ENTRIES: u64 = 1 << 18;
    let config = Config {
        cache_mib: 4096,
        ..env.new_job()
    };
    let rank = Rank::attach(&env.ports[0], &config);
    // A page can have an entry for each value of the access bits that verbs calls optional.
    let buffer = pages(ENTRIES / 16 + 1);
    let add = |number: u64| {
        let access = WRITABLE | ((number as u32 % 16) << 24);
        register(
            &rank.file,
            address(&buffer) + number / 16 * PAGE,
            PAGE,
            access,
        )
    };
    let first = add(0).unwrap();
    (1..ENTRIES).for_each(|number| assert!(add(number).is_ok(), "entry {number}"));
    assert_errno!(add(ENTRIES), ENOMEM);
    rank.deregister(&first);
    add(ENTRIES).unwrap();
    assert_fields!(rank.cache_stats(), count: ENTRIES as u32, full: 1, evict: 1);
}

fn memory_cgroup_is_charged(env: &Env) {
    let cgroup = Cgroup::enter("memory");
    let charged = || figure(&cgroup.file("memory.stat"), "kernel");
    let expect_growth = |what, from: u64, by: u64| wait_until(what, || charged() >= from + by);
    let config = Config {
        ring_slots: RV_MAX_CQ_ENTRIES,
        lanes: 16,
        ..env.new_job()
    };
    let start = charged();
    let rank = Rank::attach(&env.ports[0], &config);
    let ring = raw::Ring::size(config.ring_slots) as u64;
    expect_growth("the ring to be charged", start, ring);

    // A lane's barrier alone takes this much.
    let attached = charged();
    for number in 0..32 {
        rank.file
            .conn_create(absent_peer(&rank.port, number))
            .unwrap();
    }
    expect_growth("the lanes to be charged", attached, 32 * 16 * 768);
    drop(rank);
    wait_until("the charge to go", || charged() < start + ring / 4);
}

fn rdma_cgroup_is_charged(env: &Env) {
    let cgroup = Cgroup::enter("rdma");
    let [port, peer] = &env.ports;
    let objects = || cgroup.objects(port);
    let allow = |count| cgroup.allow_objects(port, count);
    let rank = Rank::attach(port, &env.new_job());
    let (buffer, attached) = (pages(1), objects());
    let create = || {
        rank.file
            .conn_create(raw::create_params(port, &peer.as_peer()))
    };
    allow(attached);
    assert_errno!(
        register(&rank.file, address(&buffer), PAGE, WRITABLE),
        ENOMEM
    );
    assert_errno!(create(), ENOMEM);

    allow(attached + 100);
    rank.register(&buffer);
    assert_eq!(objects(), attached + 1);
    create().unwrap();
    assert!(objects() >= attached + 1 + u64::from(rank.config.lanes));
    drop(rank);
    wait_until("the charge to go", || objects() == 0);
}

fn log_cannot_be_flooded(env: &Env) {
    const TIMES: usize = 60;
    let mut log = KernelLog::follow();
    become_user(1);
    let Pair { server, client } = &Pair::new(env);
    let unanswered = Config {
        lanes: 1,
        ..env.new_job()
    };
    let loner = Rank::attach(&client.port, &unanswered);
    let mut clash = raw::attach_params(&client.port, &client.config).unwrap();
    clash.num_conn += 1;
    for _ in 0..TIMES {
        assert_errno!(open().attach(clash), EBUSY);
        client.wait_recovered(client.break_lane(server.inbox()));
        let conn = loner.create(&client.peer);
        loner.connect(conn, &client.peer);
        wait_until("a rejection", || {
            loner.file.conn_connected(conn.handle).is_err()
        });
        loner.file.conn_release(conn.handle).unwrap();
    }

    // Lines from one place differ only in their numbers.
    let mut places = std::collections::HashMap::<String, usize>::new();
    for line in log.lines() {
        *places
            .entry(line.replace(|c: char| c.is_ascii_digit(), ""))
            .or_default() += 1;
    }
    assert!(!places.is_empty());
    assert!(
        places.values().all(|&lines| lines <= log.allowance()),
        "{places:#?}"
    );
}
