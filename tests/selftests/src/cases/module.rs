// SPDX-License-Identifier: GPL-2.0

//! The module as a whole: its node and parameters, unloading it, and losing a device.

use super::prelude::*;
use crate::fixture::system::{Footprint, KernelLog};
use std::{
    fs,
    os::unix::fs::{FileTypeExt, PermissionsExt},
};

pub const TESTS: &[Test] = tests![
    node_is_open_to_everyone,
    only_safe_parameters_are_writable,
    unusable_parameters_are_reported.group(Group::Disruptive),
    parameter_defaults.group(Group::Disruptive),
    parameters_supply_attach_defaults.group(Group::Disruptive),
    zero_parameters.group(Group::Disruptive),
    service_id_parameter.group(Group::Disruptive),
    user_mrs_can_be_disabled.group(Group::Disruptive),
    pool_parameters_limit_nothing.group(Group::Disruptive),
    stays_loaded_while_in_use.group(Group::Disruptive),
    unloads_straight_after_traffic.group(Group::Disruptive),
    device_removal_detaches_files.group(Group::Disruptive),
    device_can_return.group(Group::Disruptive),
    healthy_job_logs_nothing.group(Group::Disruptive),
];

const DEFAULTS: [(&str, u64); 13] = [
    ("service_id", 0x1000_1255_0000_0001),
    ("num_conn", 4),
    ("q_depth", 4000),
    ("enable_user_mr", 1),
    ("mr_cache_size", 256),
    ("mr_cache_size_gpu", 1024),
    ("fr_batch_size", 256),
    ("fr_page_list_len", 1024),
    ("fr_pool_wm_lo", 64),
    ("stall_timeout", 10),
    ("negotiate", 1),
    ("in_flight_size", 8),
    ("mr_user_limit", 0),
];

const WRITABLE_PARAMETERS: [&str; 7] = [
    "mr_cache_size",
    "mr_cache_size_gpu",
    "fr_batch_size",
    "fr_page_list_len",
    "stall_timeout",
    "in_flight_size",
    "mr_user_limit",
];

fn node_is_open_to_everyone(_: &Env) {
    let node = fs::metadata("/dev/rv").unwrap();
    assert!(node.file_type().is_char_device());
    assert_eq!(node.permissions().mode() & 0o7777, 0o666);
}

fn only_safe_parameters_are_writable(_: &Env) {
    for (name, _) in DEFAULTS {
        let file = fs::metadata(format!("/sys/module/rv/parameters/{name}")).expect(name);
        let expected = if WRITABLE_PARAMETERS.contains(&name) {
            0o644
        } else {
            0o444
        };
        assert_eq!(file.permissions().mode() & 0o7777, expected, "{name}");
    }
}

fn unusable_parameters_are_reported(_: &Env) {
    let mut log = KernelLog::follow();
    let _module = Reloaded::with("num_conn=99 q_depth=0 mr_cache_size=0");
    let ours = log
        .lines()
        .iter()
        .filter_map(|line| line.strip_prefix("rv: "));
    let expected = [
        "num_conn=99 is not from 1 to 16, so jobs get 16",
        "q_depth=0 is not from 1 to 262144, so jobs get 1",
        "mr_cache_size=0 refuses jobs that ask for no size of their own",
    ];
    assert_eq!(
        Vec::from_iter(ours.filter(|line| line.contains('='))),
        expected
    );
}

fn parameter_defaults(_: &Env) {
    let _module = Reloaded::with("");
    for (name, value) in DEFAULTS {
        assert_eq!(parameter(name), value, "{name}");
    }
}

/// A job that leaves every choice to the module.
fn defaulted(env: &Env) -> Config {
    Config {
        lanes: 0,
        queue_depth: 0,
        ..env.new_job()
    }
}

fn parameters_supply_attach_defaults(env: &Env) {
    let _module = Reloaded::with("num_conn=3 q_depth=30 mr_cache_size=5 mr_cache_size_gpu=7");
    assert_eq!(parameter("q_depth"), 30);
    let Pair { server, client } = &Pair::connect(&env.ports, &defaulted(env));
    assert_fields!(client.attached, q_depth: 30, mr_cache_size: 5);
    assert_fields!(client.conn_stats(), num_conn: 3);
    client.send_checked(server, 1);

    let mut params = raw::attach_params(&client.port, &client.config).unwrap();
    params.rdma_mode |= RV_RDMA_MODE_UPSIZE_CPU as u8;
    assert_fields!(open().attach(params).unwrap(), mr_cache_size: 7);
}

fn zero_parameters(env: &Env) {
    let _module = Reloaded::with("num_conn=0 mr_cache_size=0");
    let mut config = defaulted(env);
    let params = raw::attach_params(&env.ports[0], &config).unwrap();
    assert_errno!(open().attach(params), EINVAL, "a cache of no size");

    config.cache_mib = 1;
    let pair = Pair::connect(&env.ports, &config);
    assert_fields!(pair.client.conn_stats(), num_conn: 1);
}

fn service_id_parameter(env: &Env) {
    const SERVICE_ID: u64 = 0x1000_1255_0000_0777;
    let _module = Reloaded::with(&format!("service_id={SERVICE_ID:#x}"));
    let implicit = env.new_job();
    let explicit = Config {
        service_id: SERVICE_ID,
        ..implicit.clone()
    };
    let pair = Pair::create_unlike(&env.ports, [&implicit, &explicit]);
    pair.start();
    pair.client.send_checked(&pair.server, 1);
}

fn user_mrs_can_be_disabled(env: &Env) {
    let _module = Reloaded::with("enable_user_mr=0");
    let capability = open().negotiate().unwrap().capability;
    assert_eq!(capability & u64::from(RV_CAP_USER_MR), 0);

    let rank = Rank::attach(&env.ports[0], &env.new_job());
    let mut params = raw::attach_params(&rank.port, &rank.config).unwrap();
    params.rdma_mode = RV_RDMA_MODE_USER as u8;
    assert_errno!(open().attach(params), EINVAL);

    // With user MRs enabled, a command descriptor that is not open gives EFAULT.
    let buffer = pages(1);
    let user_mr = rv_mem_params_in {
        cmd_fd_int: i32::MAX as u32,
        addr: address(&buffer),
        length: PAGE,
        access: raw::ACCESS_LOCAL_WRITE,
        ..Default::default()
    };
    // SAFETY: No remote access is asked for.
    assert_errno!(unsafe { rank.file.reg_mem(user_mr) }, EINVAL);
    rank.register(&buffer);
}

fn pool_parameters_limit_nothing(env: &Env) {
    let no_pool = "fr_batch_size=0";
    let tiny_pool = "fr_batch_size=1 fr_page_list_len=1 fr_pool_wm_lo=9999";
    for parameters in [no_pool, tiny_pool] {
        let _module = Reloaded::with(parameters);
        let Pair { server, client } = &Pair::new(env);
        let many = pages(70);
        for page in 0..70 {
            register(&client.file, address(&many) + page * PAGE, PAGE, WRITABLE).unwrap();
        }
        client.send_checked(server, 1);
    }
}

fn stays_loaded_while_in_use(env: &Env) {
    let _module = Reloaded::with("");
    let Rank { file, ring, .. } = Rank::attach(&env.ports[0], &env.new_job());
    assert!(try_run("rmmod rv").is_err(), "unloaded under an open file");
    drop(file);
    assert!(try_run("rmmod rv").is_err(), "unloaded under a mapping");
    drop(ring);
    run("rmmod rv");
    assert_errno!(raw::File::open(), ENOENT);
}

/// Unloading must wait for the teardown and recovery that closing leaves in the background.
fn unloads_straight_after_traffic(env: &Env) {
    let _module = Reloaded::with("");
    let pair = Pair::new(env);
    pair.client.break_lane(pair.server.inbox());
    for id in 0..8 {
        for (from, to) in pair.both_ways() {
            from.post(from.write(to.inbox(), 4 * PAGE, id));
        }
    }
    drop(pair);
    run("rmmod rv");
    let resources = ["qp", "cq", "pd", "mr"].map(|kind| run(&format!("rdma resource show {kind}")));
    assert!(!resources.concat().contains("[rv]"), "{resources:?}");

    run("modprobe rv");
    let pair = Pair::new(env);
    pair.client.send_checked(&pair.server, 1);
}

fn device_removal_detaches_files(env: &Env) {
    let bystander = Pair::new(env);
    let device = SpareDevice::add();
    let Pair { server, client } = &Pair::connect(&device.ports, &env.new_job());
    client.post(client.write(server.inbox(), 8, 5));
    client.expect_sent();
    server.wait_unread(1);
    device.remove();

    let (file, handle) = (&server.file, server.conn.handle);
    let (port, peer) = (&server.port, &server.peer);
    assert_errno!(register(file, server.mr.addr, PAGE, WRITABLE), ENXIO);
    assert_errno!(file.dereg_mem(server.mr.dereg_params()), ENXIO);
    assert_errno!(file.evict_amount(0, 0), ENXIO);
    assert_errno!(file.conn_create(raw::create_params(port, peer)), ENXIO);
    let path = raw::path_record(port, peer);
    assert_errno!(file.conn_connect(handle, path), ENXIO);
    assert_errno!(file.conn_count(handle, 0), ENXIO);
    assert_errno!(file.conn_stats(handle, None), ENXIO);
    assert_errno!(file.conn_release(handle), ENXIO);
    assert_errno!(file.conn_connected(handle), EINVAL);
    assert_errno!(
        server.post_batch(&[server.batch_write(client.inbox(), 1)]),
        EINVAL
    );
    assert_errno!(file.post(server.write(client.inbox(), 8, 1)), EINVAL);
    let elsewhere = raw::attach_params(&env.ports[0], &env.new_job()).unwrap();
    assert_errno!(file.attach(elsewhere), EBUSY);
    assert_eq!(file.cache_stats(), Ok(Default::default()));
    assert_eq!(file.event_stats(), Ok(Default::default()));
    assert_eq!(file.negotiate(), open().negotiate());
    assert_eq!(file.query_r2(), open().query_r2());

    // The ring stays, with what it had and nothing new.
    assert_fields!(server.expect_received(), immed: 5);
    assert_eq!(server.try_event(), None);

    let gone = raw::attach_params(port, &server.config).unwrap();
    assert_errno!(open().attach(gone), ENODEV);
    bystander.client.send_checked(&bystander.server, 1);
}

fn device_can_return(env: &Env) {
    let config = env.new_job();
    let device = SpareDevice::add();
    let old = Pair::connect(&device.ports, &config);
    drop(device);

    let device = SpareDevice::add();
    let Pair { server, client } = &Pair::connect(&device.ports, &config);
    assert_fields!(server.attached, rv_index: 0);
    client.send_checked(server, 1);
    assert_errno!(old.client.file.conn_stats(0, None), ENXIO);
}

fn healthy_job_logs_nothing(env: &Env) {
    let footprint = Footprint::of_idle_host();
    let mut log = KernelLog::follow();
    let Pair { server, client } = Pair::new(env);
    client.send_checked(&server, 1);
    drop(client);
    server.wait_failed();
    drop(server);
    footprint.assert_restored();
    let ours = |line: &&String| line.starts_with("rv:");
    assert_eq!(log.lines().iter().find(ours), None);
}
