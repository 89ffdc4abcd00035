// SPDX-License-Identifier: GPL-2.0

//! ATTACH: its checks, which job a file joins, and the index that it gets there.

use super::prelude::*;
use rv::Errno;
use std::{sync::Barrier, thread};

pub const TESTS: &[Test] = tests![
    needs_a_declared_version,
    reports_the_values_in_force,
    takes_defaults_from_the_parameters,
    accepts_every_maximum,
    refuses_bad_arguments,
    refuses_unknown_devices_and_gids,
    works_once,
    one_of_racing_threads_wins,
    same_identity_joins_the_job,
    other_identity_starts_a_job,
    joining_needs_the_same_settings,
    defaults_equal_explicit_settings,
    indexes_rotate_and_run_out,
    job_ends_with_its_last_file,
    unattached_file,
    user_mode_file,
];

type Params = rv_attach_params_in;

/// Attaches a new file, which stays open as long as the result lives.
fn join(params: Params) -> raw::Result<(raw::File, u32)> {
    let file = open();
    let index = file.attach(params)?.rv_index;
    Ok((file, index))
}

#[track_caller]
fn index_for(params: Params) -> u32 {
    join(params).unwrap().1
}

fn needs_a_declared_version(env: &Env) {
    let (file, params) = (raw::File::open().unwrap(), attach_params(env));
    assert_errno!(file.attach(params), EINVAL);
    assert_errno!(file.attach_r5(params), EINVAL);
    // SAFETY: The argument is inaccessible.
    let unread = unsafe { file.ioctl(RV_IOCTL_ATTACH, UNMAPPED as _) };
    assert_errno!(unread, EINVAL);
    assert_errno!(file.capability(Default::default()), EINVAL);
    assert_errno!(file.attach(params), EINVAL);
    file.query_r2().unwrap();
    file.attach(params).unwrap();
}

fn reports_the_values_in_force(env: &Env) {
    let mut params = attach_params(env);
    params.rdma_mode |= RV_RDMA_MODE_UPSIZE_CPU as u8;
    (params.mr_cache_size, params.q_depth) = (7, 33);
    params.reconnect_timeout = 11;
    let out = open().attach(params).unwrap();
    assert_fields!(out, rv_index: 0, mr_cache_size: 7, q_depth: 33, reconnect_timeout: 11);
    assert!(out.max_fmr_size >= PAGE && out.max_fmr_size % PAGE == 0);
}

fn takes_defaults_from_the_parameters(env: &Env) {
    let mut params = attach_params(env);
    (params.q_depth, params.reconnect_timeout) = (0, 0);
    assert_fields!(
        open().attach(params).unwrap(),
        mr_cache_size: parameter("mr_cache_size") as u32,
        q_depth: parameter("q_depth") as u32,
        reconnect_timeout: 0,
    );
}

fn accepts_every_maximum(env: &Env) {
    for (what, change) in changes![Params:
        |p| p.num_conn = 16,
        |p| p.index_bits = 12,
        |p| p.cq_entries = 10_000,
        |p| p.cq_entries = 0,
        |p| (p.reconnect_timeout, p.hb_interval) = (1, 999),
        |p| (p.reconnect_timeout, p.hb_interval) = (0, u32::MAX),
        |p| (p.reconnect_timeout, p.hb_interval) = (4_294_968, u32::MAX),
    ] {
        let result = join(changed(attach_params(env), change));
        assert!(result.is_ok(), "{what}: {result:?}");
    }
}

fn refuses_bad_arguments(env: &Env) {
    let (file, params) = (open(), attach_params(env));
    for (what, change) in changes![Params:
        |p| p.dev_name[0] = 0,
        |p| p.dev_name.fill(b'x' as _),
        |p| p.rdma_mode = 2,
        |p| p.rdma_mode = 0x22,
        |p| p.rdma_mode = 0x11,
        |p| p.rdma_mode = 0x81,
        |p| p.port_num = 0,
        |p| p.num_conn = 17,
        |p| p.index_bits = 13,
        |p| p.job_key_len = 17,
        |p| p.cq_entries = 10_001,
        |p| (p.reconnect_timeout, p.hb_interval) = (1, 1000),
    ] {
        assert_errno!(file.attach(changed(params, change)), EINVAL, "{what}");
    }
    file.attach(params).unwrap();
}

fn refuses_unknown_devices_and_gids(env: &Env) {
    let (file, params) = (open(), attach_params(env));
    let mut longer = params;
    longer.dev_name[env.ports[0].device.len()] = b'~' as _;
    assert_errno!(file.attach(longer), ENODEV);
    for (what, change) in changes![Params:
        |p| p.loc_gid[15] ^= 0x80,
        |p| p.loc_gid_index = 255,
        |p| (p.loc_gid_index, p.loc_gid) = (255, [0; 16]),
        |p| p.loc_gid_index = u16::MAX,
        |p| p.port_num = u8::MAX,
    ] {
        assert_errno!(file.attach(changed(params, change)), ENOENT, "{what}");
    }
    file.attach(params).unwrap();
}

fn works_once(env: &Env) {
    let params = attach_params(env);
    let (file, _) = join(params).unwrap();
    assert_errno!(file.attach(params), EBUSY);
    assert_errno!(file.attach_r5(attach_params(env)), EBUSY);
    assert_errno!(file.attach(changed(params, |p| p.num_conn = 17)), EINVAL);
    assert_errno!(file.attach(changed(params, |p| p.dev_name[0] = 1)), EBUSY);
    assert_eq!(index_for(params), 1);
}

fn one_of_racing_threads_wins(env: &Env) {
    const THREADS: usize = 4;
    let (file, params) = (open(), attach_params(env));
    let start = Barrier::new(THREADS);
    let mut errors = thread::scope(|scope| {
        let attach = || {
            start.wait();
            file.attach(params).err().map(|errno| errno as i32)
        };
        let threads = [(); THREADS].map(|()| scope.spawn(attach));
        threads.map(|thread| thread.join().unwrap())
    });
    errors.sort();
    let busy = Some(Errno::EBUSY as i32);
    assert_eq!(errors, [None, busy, busy, busy]);
}

fn same_identity_joins_the_job(env: &Env) {
    let params = changed(attach_params(env), |p| p.job_key_len = 15);
    let _first = join(params).unwrap();
    let harmless = changes![Params:
        |p| p.job_key[15] ^= 1,
        |p| p.mr_cache_size = 9,
        |p| p.cq_entries = 9,
        |p| p.fr_page_list_len = 9,
        |p| p.context = 9,
        |p| p.loc_addr ^= 1,
        |p| p.rdma_mode |= RV_RDMA_MODE_UPSIZE_CPU as u8,
    ];
    for ((what, change), index) in harmless.into_iter().zip(1..) {
        assert_eq!(index_for(changed(params, change)), index, "{what}");
    }
}

fn other_identity_starts_a_job(env: &Env) {
    let config = env.new_job();
    let [params, mut other_gid] =
        [0, 1].map(|i| raw::attach_params(&env.ports[i], &config).unwrap());
    let _first = join(params).unwrap();
    for (what, change) in changes![Params:
        |p| p.job_key[0] ^= 1,
        |p| p.job_key[15] ^= 1,
        |p| p.job_key_len = 15,
        |p| p.job_key_len = 0,
    ] {
        assert_eq!(index_for(changed(params, change)), 0, "{what}");
    }
    other_gid.loc_addr = params.loc_addr;
    assert_eq!(index_for(other_gid), 0);
}

fn joining_needs_the_same_settings(env: &Env) {
    let (file, params) = (open(), attach_params(env));
    let _first = join(params).unwrap();
    for (what, change) in changes![Params:
        |p| p.num_conn += 1,
        |p| p.index_bits += 1,
        |p| p.loc_gid[15] ^= 0x80,
        |p| p.service_id = 5,
        |p| p.q_depth += 1,
        |p| p.reconnect_timeout += 1,
        |p| p.hb_interval += 1,
    ] {
        assert_errno!(file.attach(changed(params, change)), EBUSY, "{what}");
    }
    assert_fields!(file.attach(params).unwrap(), rv_index: 1);
}

fn defaults_equal_explicit_settings(env: &Env) {
    let mut params = changed(attach_params(env), |p| (p.num_conn, p.q_depth) = (0, 0));
    let _first = join(params).unwrap();
    params.num_conn = parameter("num_conn") as u8;
    params.q_depth = parameter("q_depth") as u32;
    params.service_id = parameter("service_id");
    assert_eq!(index_for(params), 1);
}

fn indexes_rotate_and_run_out(env: &Env) {
    let params = changed(attach_params(env), |p| p.index_bits = 2);
    let _first = join(params).unwrap();
    assert_eq!([(); 5].map(|()| index_for(params)), [1, 2, 3, 1, 2]);

    let [a, b, c] = [(); 3].map(|()| join(params).unwrap());
    assert_eq!([a.1, b.1, c.1], [3, 1, 2]);
    let late = open();
    assert_errno!(late.attach(params), ENOMEM);
    drop(b);
    assert_fields!(late.attach(params).unwrap(), rv_index: 1);

    let solitary = changed(attach_params(env), |p| p.index_bits = 0);
    let _only = join(solitary).unwrap();
    assert_errno!(join(solitary), ENOMEM);
}

/// The old job is still taking its connection down when the new one starts.
fn job_ends_with_its_last_file(env: &Env) {
    let mut config = env.new_job();
    for lanes in [2, 3, 1] {
        config.lanes = lanes;
        let pair = Pair::connect(&env.ports, &config);
        assert_fields!(pair.server.attached, rv_index: 0);
        pair.check_traffic();
    }
}

#[track_caller]
fn assert_has_no_job(env: &Env, file: &raw::File) {
    let (port, peer) = (&env.ports[0], &env.ports[1].as_peer());
    assert_errno!(file.conn_create(raw::create_params(port, peer)), EINVAL);
    assert_errno!(file.conn_connect(1, raw::path_record(port, peer)), EINVAL);
    assert_errno!(file.conn_connected(1), EINVAL);
    assert_errno!(file.conn_count(1, 0), EINVAL);
    assert_errno!(file.conn_stats(0, None), EINVAL);
    assert_errno!(file.conn_release(1), EINVAL);
    assert_errno!(file.post(Default::default()), EINVAL);
    let batch = file.post_batch(&[Default::default()], &mut [Default::default()]);
    assert_errno!(batch, EINVAL);
    assert_errno!(register(file, address(&pages(1)), PAGE, WRITABLE), EINVAL);
    assert_errno!(raw::Ring::map(file, 128), EINVAL);
    assert_eq!(file.event_stats(), Ok(Default::default()));
}

fn unattached_file(env: &Env) {
    let file = open();
    assert_has_no_job(env, &file);
    assert_errno!(file.dereg_mem(Default::default()), EINVAL);
    assert_errno!(file.evict_range(0, PAGE), EINVAL);
    assert_eq!(file.cache_stats(), Ok(Default::default()));
}

fn user_mode_file(env: &Env) {
    env.require(RV_CAP_USER_MR);
    let mut params = attach_params(env);
    let max_fmr_size = open().attach(params).unwrap().max_fmr_size;
    params.rdma_mode = RV_RDMA_MODE_USER as u8;
    let heartbeat_too_slow = changed(params, |p| p.hb_interval = u32::MAX);
    assert_errno!(join(heartbeat_too_slow), EINVAL);

    // What only a job needs is not checked.
    (params.port_num, params.num_conn, params.loc_gid) = (0, 17, [0; 16]);
    params.mr_cache_size = 5;
    let file = open();
    assert_fields!(
        file.attach(params).unwrap(),
        rv_index: 0xffff,
        mr_cache_size: 5,
        q_depth: 0,
        reconnect_timeout: 0,
        max_fmr_size: max_fmr_size,
    );
    assert_has_no_job(env, &file);
    assert_fields!(file.cache_stats().unwrap(), limit_cache_size: 5);
    assert_errno!(file.evict_amount(0, 0), ENOENT);
}
