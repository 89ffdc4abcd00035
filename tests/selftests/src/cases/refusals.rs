// SPDX-License-Identifier: GPL-2.0

//! Each refusal has its cause and its numbers. `extremes.every_field` checks that none has none.

use super::prelude::*;
use crate::fixture::{
    cgroup::Cgroup,
    mapping::Mapping,
    system::{KernelLog, Setting, become_user, drop_privileges, pinned_bytes},
};
use nix::sys::resource::{Resource, setrlimit};
use rv::{Errno, Module, status::name_bytes};
use std::process;

pub const TESTS: &[Test] = tests![
    of_attach,
    of_a_rank_that_differs,
    of_reg_mem,
    of_connections,
    status_shows_them,
    under_memlock,
    in_a_cgroup.group(Group::Disruptive),
    without_a_cache_size.group(Group::Disruptive),
    in_a_foreign_namespace.group(Group::Disruptive).roce_only(),
    the_log_names_user_job_and_cause.group(Group::Disruptive),
];

enum Numbers {
    None,
    Value(u64),
    Limit(u64, u64),
    Expected(u64, u64),
}

/// Checks that `result` is the latest refusal of `file`, and that its message has `word`.
#[track_caller]
fn assert_refused<T>(
    file: &raw::File,
    result: raw::Result<T>,
    (errno, cause, word): (Errno, u32, &str),
    numbers: Numbers,
) {
    assert_eq!(result.err(), Some(errno));
    let refusal = file.refusal().unwrap();
    let message = String::from_utf8(name_bytes(&refusal.message)).unwrap();
    assert!(message.contains(word), "{message}");
    let (numbers, value, limit) = match numbers {
        Numbers::None => (RV_NUMBERS_NONE, 0, 0),
        Numbers::Value(value) => (RV_NUMBERS_VALUE, value, 0),
        Numbers::Limit(value, limit) => (RV_NUMBERS_LIMIT, value, limit),
        Numbers::Expected(value, expected) => (RV_NUMBERS_EXPECTED, value, expected),
    };
    assert_fields!(refusal, error: errno as u32, cause: cause, numbers: numbers, value: value,
        limit: limit, tid: nix::unistd::gettid().as_raw() as u32);
}

fn params(env: &Env) -> rv_attach_params_in {
    env.require(RV_CAP_REFUSAL);
    raw::attach_params(&env.ports[0], &env.new_job()).unwrap()
}

fn of_attach(env: &Env) {
    let (valid, file) = (params(env), raw::File::open().unwrap());
    assert_eq!(file.refusal().unwrap(), rv_refusal::default());
    let wanted = (Errno::EINVAL, RV_REFUSED_STATE, "CAPABILITY");
    assert_refused(&file, file.attach(valid), wanted, Numbers::None);

    file.negotiate().unwrap();
    let attach = |change: fn(&mut rv_attach_params_in)| file.attach(changed(valid, change));
    let wanted = (Errno::EINVAL, RV_REFUSED_ARGUMENT, "num_conn");
    assert_refused(
        &file,
        attach(|it| it.num_conn = 99),
        wanted,
        Numbers::Limit(99, 16),
    );
    let wanted = (Errno::ENODEV, RV_REFUSED_NO_DEVICE, "name");
    assert_refused(
        &file,
        attach(|it| it.dev_name[0] = 1),
        wanted,
        Numbers::None,
    );
    let wanted = (Errno::ENOENT, RV_REFUSED_ADDRESS, "port of this number");
    assert_refused(
        &file,
        attach(|it| it.port_num = 77),
        wanted,
        Numbers::Value(77),
    );
    let wanted = (Errno::ENOENT, RV_REFUSED_ADDRESS, "GID");
    assert_refused(
        &file,
        attach(|it| it.loc_gid_index = 999),
        wanted,
        Numbers::Value(999),
    );

    file.attach(valid).unwrap();
    assert_fields!(file.refusal().unwrap(), count: 5, command: RV_IOCTL_ATTACH, value: 999);
}

fn of_a_rank_that_differs(env: &Env) {
    let (first, second) = (open(), open());
    let valid = changed(params(env), |it| (it.index_bits, it.num_conn) = (0, 2));
    first.attach(valid).unwrap();
    let result = second.attach(changed(valid, |it| it.num_conn = 3));
    let wanted = (Errno::EBUSY, RV_REFUSED_MISMATCH, "num_conn");
    assert_refused(&second, result, wanted, Numbers::Expected(3, 2));
    let wanted = (Errno::ENOMEM, RV_REFUSED_LIMIT, "index_bits");
    assert_refused(&second, second.attach(valid), wanted, Numbers::Limit(2, 1));
}

fn of_reg_mem(env: &Env) {
    let (file, memory) = (open(), Mapping::private(2 * MIB / PAGE));
    let reg = |offset, length| register(&file, memory.addr + offset, length, WRITABLE);
    let params = changed(params(env), |it| it.mr_cache_size = 1);
    let wanted = (Errno::EINVAL, RV_REFUSED_STATE, "not attached");
    assert_refused(&file, reg(0, 1), wanted, Numbers::None);

    let most = file.attach(params).unwrap().max_fmr_size;
    let wanted = (Errno::EINVAL, RV_REFUSED_MR_SIZE, "max_fmr_size");
    assert_refused(
        &file,
        reg(0, most + 1),
        wanted,
        Numbers::Limit(most + PAGE, most),
    );
    let wanted = (Errno::ENOMEM, RV_REFUSED_CACHE_SIZE, "whole cache");
    assert_refused(
        &file,
        reg(0, MIB + 1),
        wanted,
        Numbers::Limit(MIB + PAGE, MIB),
    );
    let wanted = (Errno::EFAULT, RV_REFUSED_PAGES, "not all mapped");
    assert_refused(
        &file,
        register(&file, UNMAPPED, 1, WRITABLE),
        wanted,
        Numbers::None,
    );
    reg(0, MIB).unwrap();
    let wanted = (Errno::ENOMEM, RV_REFUSED_CACHE_SIZE, "in use");
    assert_refused(&file, reg(MIB, 1), wanted, Numbers::Limit(MIB + PAGE, MIB));
    Process::spawn(|_| {
        let wanted = (Errno::EINVAL, RV_REFUSED_STATE, "another process");
        assert_refused(&file, reg(0, 1), wanted, Numbers::None);
    })
    .join();
}

fn of_connections(env: &Env) {
    env.require(RV_CAP_REFUSAL);
    let (port, peer, config) = (&env.ports[0], env.ports[1].as_peer(), env.new_job());
    let [first, second] = [(); 2].map(|()| Rank::attach(port, &config));
    let (valid, file) = (raw::create_params(port, &peer), &second.file);
    first.create(&peer);

    let result = file.conn_create(raw::create_params(port, &port.as_peer()));
    let wanted = (Errno::EINVAL, RV_REFUSED_ARGUMENT, "own address");
    assert_refused(file, result, wanted, Numbers::None);
    let result = file.conn_create(changed(valid, |it| it.ah.sl = 5));
    let wanted = (Errno::EEXIST, RV_REFUSED_MISMATCH, "service_level");
    assert_refused(file, result, wanted, Numbers::Expected(5, 0));

    let handle = second.create(&peer).handle;
    let path = changed(raw::path_record(port, &peer), |it| it.sl = 3);
    let wanted = (Errno::EINVAL, RV_REFUSED_ARGUMENT, "service_level");
    assert_refused(
        file,
        file.conn_connect(handle, path),
        wanted,
        Numbers::Expected(3, 0),
    );
    let wanted = (Errno::EINVAL, RV_REFUSED_ARGUMENT, "handle");
    assert_refused(
        file,
        file.conn_connect(handle, path),
        wanted,
        Numbers::Value(handle),
    );
}

fn status_shows_them(env: &Env) {
    let (unattached, rank) = (open(), Rank::attach(&env.ports[0], &env.new_job()));
    assert_errno!(
        unattached.attach(changed(params(env), |it| it.num_conn = 99)),
        EINVAL
    );
    assert_errno!(register(&rank.file, UNMAPPED, 1, WRITABLE), EFAULT);

    let node = Module::open().unwrap().snapshot().unwrap();
    let own = node.files.iter().filter(|it| it.pid == Some(process::id()));
    let own = own.map(|it| {
        (
            it.id.is_some(),
            it.is_caller,
            it.last_refusal.map(|it| it.command),
        )
    });
    let expected = [
        (false, false, Some(RV_IOCTL_ATTACH)),
        (true, false, Some(RV_IOCTL_REG_MEM)),
        (false, true, None),
    ];
    assert_eq!(Vec::from_iter(own), expected);
}

fn under_memlock(env: &Env) {
    drop_privileges();
    let (file, memory) = (open(), Mapping::private(3));
    file.attach(params(env)).unwrap();
    let limit = pinned_bytes() + 2 * PAGE;
    setrlimit(Resource::RLIMIT_MEMLOCK, limit, limit).unwrap();
    let result = register(&file, memory.addr, memory.len, WRITABLE);
    let wanted = (Errno::ENOMEM, RV_REFUSED_MEMLOCK, "ulimit -l");
    assert_refused(&file, result, wanted, Numbers::Limit(limit + PAGE, limit));
}

fn in_a_cgroup(env: &Env) {
    let (port, params, file, page) = (&env.ports[0], params(env), open(), pages(1));
    let (cgroup, wanted) = (
        Cgroup::enter("rdma"),
        (Errno::ENOMEM, RV_REFUSED_CGROUP, "rdma.max"),
    );
    cgroup.allow_objects(port, 0);
    assert_refused(&file, file.attach(params), wanted, Numbers::None);
    cgroup.allow_objects(port, 1);
    file.attach(params).unwrap();
    assert_refused(
        &file,
        register(&file, address(&page), 1, WRITABLE),
        wanted,
        Numbers::None,
    );
    let result = file.conn_create(raw::create_params(port, &env.ports[1].as_peer()));
    assert_refused(&file, result, wanted, Numbers::None);
    assert_fields!(file.refusal().unwrap(), count: 3, command: RV_IOCTL_CONN_CREATE);
}

fn without_a_cache_size(env: &Env) {
    let (file, params) = (open(), changed(params(env), |it| it.mr_cache_size = 0));
    let none = Setting::new("/sys/module/rv/parameters/mr_cache_size", "0");
    let wanted = (Errno::EINVAL, RV_REFUSED_CACHE_SIZE, "mr_cache_size");
    assert_refused(&file, file.attach(params), wanted, Numbers::Value(0));
    drop(none);
    file.attach(params).unwrap();
}

fn in_a_foreign_namespace(env: &Env) {
    let (file, params) = (open(), params(env));
    // SAFETY: It touches no memory.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
    let wanted = (Errno::ENOENT, RV_REFUSED_NAMESPACE, "namespace");
    assert_refused(&file, file.attach(params), wanted, Numbers::None);
}

/// Reloading gives the rate limits a fresh start, and the job the ID 1.
fn the_log_names_user_job_and_cause(env: &Env) {
    let (_module, mut log) = (Reloaded::with(""), KernelLog::follow());
    let user = Process::spawn(|_| {
        become_user(1);
        let (file, valid) = (open(), params(env));
        let forged = changed(valid, |it| {
            it.dev_name[..4].copy_from_slice(&b"a\nb\0".map(|it| it as _))
        });
        assert_errno!(file.attach(forged), ENODEV);
        let most = file.attach(valid).unwrap().max_fmr_size;
        // PSM3 asks for that in a healthy job.
        assert_errno!(register(&file, PAGE, most + 1, WRITABLE), EINVAL);
        (0..3).for_each(|_| assert_errno!(register(&file, UNMAPPED, 1, WRITABLE), EFAULT));
    });
    let pid = user.pid;
    user.join();
    let ours = log.lines().iter().filter(|line| line.starts_with("rv:"));
    let [attach, register] = &Vec::from_iter(ours)[..] else {
        panic!("{:#?}", log.lines());
    };
    // `/dev/kmsg` escapes the backslash again.
    let start = format!(r"rv: user 65001: process {pid}: cannot attach to a\x5cnb: this network");
    assert!(attach.starts_with(&start), "{attach}");
    let start =
        format!("rv: job 1 of user 65001: process {pid}: cannot register memory: the range");
    assert!(register.starts_with(&start), "{register}");
}
