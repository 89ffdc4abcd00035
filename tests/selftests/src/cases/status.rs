// SPDX-License-Identifier: GPL-2.0

//! STATUS: what it shows, to whom, and what it keeps back.

use super::prelude::*;
use crate::fixture::system::become_user;
use rv::status::{Job, Node, name_bytes};
use std::process;

pub const TESTS: &[Test] = tests![
    arguments,
    shows_a_job,
    shows_a_recovery,
    times_a_sample_of_writes,
    tells_a_close_from_a_failure,
    shows_no_keys,
    shows_each_user_their_own.group(Group::Disruptive),
    speaks_in_the_callers_namespaces
        .group(Group::Disruptive)
        .roce_only(),
];

fn node() -> Node {
    Node::read(&raw::File::open().unwrap()).unwrap()
}

/// The jobs that have a rank of this process, oldest first.
fn jobs_of(pid: u32) -> Vec<Job> {
    let jobs = node().devices.into_iter().flat_map(|device| device.jobs);
    let has_rank = |job: &Job| job.ranks.iter().any(|rank| rank.pid == pid);
    let mut jobs: Vec<_> = jobs.filter(has_rank).collect();
    jobs.sort_by_key(|job| job.record.id);
    jobs
}

/// Those of the newest job of this process, which in a [`Pair`] is the client's.
fn lanes() -> Vec<rv_status_lane> {
    let job = jobs_of(process::id()).pop().unwrap();
    job.connections[0].lanes.clone()
}

fn text(field: &[std::ffi::c_char]) -> String {
    String::from_utf8(name_bytes(field)).unwrap()
}

fn arguments(env: &Env) {
    env.require(RV_CAP_STATUS);
    let file = raw::File::open().unwrap();
    let mut buffer = vec![0xa5; 1 << 20];
    let call = |buffer: u64, size, flags| {
        let mut params = rv_status_params {
            buffer,
            size,
            flags,
        };
        // SAFETY: The address is unmapped, or has `size` bytes that nothing else uses.
        unsafe { file.ioctl(RV_IOCTL_STATUS, (&raw mut params).cast()) }
    };
    let (address, short) = (
        buffer.as_mut_ptr() as u64,
        size_of::<rv_status_node>() as u32,
    );
    for bit in 0..32 {
        assert_errno!(call(address, 1 << 20, 1 << bit), EINVAL);
    }
    assert!(call(0, 0, 0).unwrap() > short);
    assert!(call(address, short, 0).unwrap() > short);
    assert!(buffer.iter().all(|&byte| byte == 0xa5));
    assert_errno!(call(UNMAPPED, 1 << 20, 0), EFAULT);
    // SAFETY: Nothing is there.
    let unreadable = unsafe { file.ioctl(RV_IOCTL_STATUS, UNMAPPED as _) };
    assert_errno!(unreadable, EFAULT);

    let len = file.status(&mut buffer).unwrap();
    assert!(buffer[len..].iter().all(|&byte| byte == 0xa5));
    let devices = Node::parse(&buffer[..len]).unwrap().devices;
    let mut names = devices.iter().map(|device| text(&device.record.name));
    assert!(names.any(|name| name == env.ports[0].device));
}

fn shows_a_job(env: &Env) {
    env.require(RV_CAP_STATUS);
    nix::sys::prctl::set_name(c"some rank").unwrap();
    let pair = Pair::new(env);
    let sibling = pair.client.sibling();
    sibling.send_checked(&pair.server, 1);

    let [server, client] = &jobs_of(process::id())[..] else {
        panic!("{:?}", node());
    };
    assert_fields!(client.record, loc_gid: env.ports[1].gid.octets(), num_conn: 2, q_depth: 64,
        uid: nix::unistd::getuid().as_raw(), reconnect_timeout: 90, port_num: 1);
    let [first, second] = client.ranks[..] else {
        panic!("{client:?}");
    };
    assert_eq!((first.rv_index, first.events.send_write_cqe), (0, 0));
    assert_ne!(first.id, second.id);
    assert_eq!(text(&second.comm), "some rank");
    assert_fields!(second, rv_index: 1, cache: sibling.cache_stats(), held: 0, overflow_cnt: 0,
        events: sibling.file.event_stats().unwrap());

    let connection = &server.connections[0];
    let (gid, lid) = match env.ports[1].lid {
        Some(lid) => ([0; 16], lid),
        None => (client.record.loc_gid, 0),
    };
    assert_fields!(connection.record, rem_gid: gid, rem_lid: lid.into(),
        id: pair.server.conn.conn_handle);
    assert_eq!(connection.lanes.len(), 2);
    for (lane, index) in connection.lanes.iter().zip(0..) {
        let stats = pair
            .server
            .file
            .conn_stats(pair.server.conn.handle, Some(index));
        assert_fields!(lane, state: RV_LANE_CONNECTED, features: RV_LANE_FEATURE_CREDITS,
            error_time_ns: 0, stats: stats.unwrap());
    }

    drop((pair, sibling));
    assert!(jobs_of(process::id()).is_empty());
}

fn shows_a_recovery(env: &Env) {
    env.require(RV_CAP_STATUS);
    let Pair { server, client } = Pair::new(env);
    let before = node().record;
    let posted = client.break_lane(server.inbox());
    client.wait_recovered(posted);

    let (lanes, broken) = (lanes(), usize::from(posted.sconn_index));
    let (lane, after) = (lanes[broken], node().record);
    assert_eq!(
        (lane.state, lane.stats.conn_recovery),
        (RV_LANE_CONNECTED, 1)
    );
    assert!((before.time_ns..after.time_ns).contains(&lane.error_time_ns));
    assert_ne!(text(&lane.error), "");
    assert_eq!(lanes[1 - broken].error_time_ns, 0);
    assert!(after.recoveries > before.recoveries);
}

fn times_a_sample_of_writes(env: &Env) {
    env.require(RV_CAP_HISTORY);
    let Pair { server, client } = Pair::connect(
        &env.ports,
        &Config {
            lanes: 1,
            ..env.new_job()
        },
    );
    let start = node().record.time_ns;
    (0..21).for_each(|id| _ = client.send_checked(&server, id));
    let (lane, elapsed) = (lanes()[0], node().record.time_ns - start);
    assert_eq!(lane.timed_writes, 3);
    assert!((lane.write_time_ns / 3..lane.write_time_ns).contains(&lane.max_write_time_ns));
    assert!(lane.write_time_ns < elapsed);
}

fn tells_a_close_from_a_failure(env: &Env) {
    env.require(RV_CAP_STATUS);
    let Pair { server, client } = Pair::new(env);
    drop(server);
    wait_until("closed lanes", || {
        lanes().iter().all(|lane| lane.state == RV_LANE_CLOSED)
    });
    assert!(lanes().iter().all(|lane| lane.error_time_ns == 0));
    drop(client);

    let failures = node().record.failures;
    let unheard = End::create(&env.ports[1], env.ports[0].as_peer(), &env.new_job());
    unheard.start();
    unheard.wait_failed();
    let lane = lanes()[0];
    assert_eq!(lane.state, RV_LANE_ERROR);
    assert!(text(&lane.error).contains("refused"), "{lane:?}");
    assert!(node().record.failures > failures);
}

fn shows_no_keys(env: &Env) {
    env.require(RV_CAP_STATUS);
    // An rkey is short enough to equal some counter by chance, but not three times running.
    let shows_rkey = |_| {
        let Pair { server, client } = Pair::new(env);
        client.send_checked(&server, 1);
        let mut series = vec![0; 1 << 20];
        let len = client.file.status(&mut series).unwrap();
        let has = |bytes: &[u8]| series[..len].windows(bytes.len()).any(|it| it == bytes);
        assert!(has(&client.port.gid.octets()));
        assert!(!has(&client.config.job_key[..8]));
        has(&server.mr.rkey.to_le_bytes()) || has(&server.mr.rkey.to_be_bytes())
    };
    assert!(!(0..3).all(shows_rkey));
}

/// The owners of all that the caller is shown: of jobs, and of ranks in USER mode.
fn owners() -> (Vec<u32>, Vec<u32>) {
    let devices = node().devices;
    let jobs = devices.iter().flat_map(|device| &device.jobs);
    let caches = devices.iter().flat_map(|device| &device.caches);
    (
        jobs.map(|job| job.record.uid).collect(),
        caches.map(|cache| cache.uid).collect(),
    )
}

fn shows_each_user_their_own(env: &Env) {
    env.require(RV_CAP_STATUS | u64::from(RV_CAP_USER_MR));
    let opened_by_root = raw::File::open().unwrap();
    let users = [1, 2].map(|number| {
        let user = Process::spawn(|parent| {
            become_user(number);
            let _rank = Rank::attach(&env.ports[0], &env.new_job());
            let _cache = attach_user(&env.ports[0]);
            parent.barrier();
            parent.barrier();
            let uid = nix::unistd::getuid().as_raw();
            assert_eq!(owners(), (vec![uid], vec![uid]));
            assert_eq!(Node::read(&opened_by_root).unwrap().record.all_users, 0);
        });
        user.channel.barrier();
        user
    });
    assert_eq!(owners(), (vec![65001, 65002], vec![65001, 65002]));
    assert_eq!(node().record.all_users, 1);
    for user in users {
        user.channel.barrier();
        user.join();
    }
}

fn speaks_in_the_callers_namespaces(env: &Env) {
    env.require(RV_CAP_STATUS);
    let _roots = Rank::attach(&env.ports[0], &env.new_job());
    become_user(1);
    let _own = Rank::attach(&env.ports[0], &env.new_job());
    // SAFETY: It touches no memory.
    let unshare = |flags| assert_eq!(unsafe { libc::unshare(flags) }, 0);
    unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWPID);
    Process::spawn(|_| {
        // All the capabilities of this namespace do not show root's job, and it maps no user.
        let unmapped = std::fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap();
        assert_eq!(owners().0, [unmapped.trim().parse().unwrap()]);
        assert_eq!(jobs_of(0).len(), 1);
        unshare(libc::CLONE_NEWNET);
        assert_eq!(owners().0, []);
    })
    .join();
}

fn attach_user(port: &rv::Port) -> raw::File {
    let file = open();
    let mut params = raw::attach_params(port, &Config::new(&[])).unwrap();
    params.rdma_mode = RV_RDMA_MODE_USER as u8;
    file.attach(params).unwrap();
    file
}
