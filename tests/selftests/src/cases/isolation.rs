// SPDX-License-Identifier: GPL-2.0

//! Jobs, users and processes are kept apart.

use super::prelude::*;
use crate::fixture::system::become_user;
use rv::Errno;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

pub const TESTS: &[Test] = tests![
    another_key,
    another_user.group(Group::Disruptive),
    process_with_the_descriptor,
];

/// Tries to reach `victims` from jobs with `config`, which is theirs but for the key or the user.
fn try_to_reach(env: &Env, victims: &Pair, config: &Config) {
    let own = Pair::create(&env.ports, config);
    for end in [&own.server, &own.client] {
        assert_fields!(end.attached, rv_index: 0);
        assert_eq!(end.file.conn_connected(end.conn.handle), Ok(false));
    }
    own.start();
    for ((from, to), (_, victim)) in own.both_ways().into_iter().zip(victims.both_ways()) {
        // The same index as the victim's, and then the victim's own key.
        from.send_checked(to, 1);
        let posted = from.post(from.write(victim.inbox(), 64, 2));
        assert_ne!(from.next_event().status, 0);
        from.wait_recovered(posted);
    }

    // With no server of its own left, the only one on that address is the victim.
    drop(own);
    let [low, high] = &env.ports;
    let client = End::create(high, low.as_peer(), config);
    client.start();
    client.wait_failed();
    assert_fields!(client.conn_stats(), rep_recv: 0);
}

fn assert_untouched(victims: &Pair) {
    for end in [&victims.server, &victims.client] {
        assert_eq!(end.try_event(), None);
        assert_holds(&end.buffer, 0, &[0; 1024]);
    }
    for (from, to) in victims.both_ways() {
        assert_fields!(from.conn_stats(), dreq_sent: 0, conn_recovery: 0);
        from.send_checked(to, 1);
    }
}

fn another_key(env: &Env) {
    let victims = Pair::new(env);
    let mut config = victims.server.config.clone();
    config.job_key[15] ^= 1;
    try_to_reach(env, &victims, &config);
    // Its last byte is a zero, so only the length differs.
    config.job_key.pop();
    try_to_reach(env, &victims, &config);
    assert_untouched(&victims);
}

fn another_user(env: &Env) {
    let victims = Pair::new(env);
    let intruder = Process::spawn(|_| {
        become_user(1);
        try_to_reach(env, &victims, &victims.server.config);
    });
    intruder.join();
    assert_untouched(&victims);
}

/// No call that needs the cache works on `file`, although `write` does for its owner.
#[track_caller]
fn assert_not_owner(file: &raw::File, mr: &Mr, write: rv_post_write_params_in) {
    assert_errno!(register(file, mr.addr, mr.length, mr.access), EINVAL);
    assert_errno!(file.dereg_mem(mr.dereg_params()), EINVAL);
    assert_errno!(file.evict_range(mr.addr, mr.length), EINVAL);
    assert_errno!(file.post(write), EINVAL);
    let batch = rv_batch_write {
        handle: write.handle,
        mr_handle: mr.handle,
        loc_addr: write.loc_addr,
        rem_addr: write.rem_addr,
        length: write.length as u32,
        rkey: write.rkey,
        ..Default::default()
    };
    assert_errno!(file.post_batch(&[batch], &mut [Default::default()]), EINVAL);
}

/// A copy of a child's descriptor, as `SCM_RIGHTS` would give.
fn copy_descriptor(child: &Process, number: u64) -> OwnedFd {
    let adopt = |fd| {
        // SAFETY: The descriptor is new.
        unsafe { OwnedFd::from_raw_fd(Errno::result(fd).unwrap() as i32) }
    };
    // SAFETY: The call takes no pointer.
    let process = adopt(unsafe { libc::syscall(libc::SYS_pidfd_open, child.pid.as_raw(), 0) });
    // SAFETY: As above.
    adopt(unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), number, 0) })
}

fn process_with_the_descriptor(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let owner = Process::spawn(|parent| {
        let end = client.sibling();
        let mr = end.register(&client.buffer);
        end.post(end.write_params(end.conn, &mr, server.inbox(), 0));
        end.expect_sent();
        for value in [
            end.file.as_fd().as_raw_fd() as u64,
            end.conn.handle,
            mr.handle,
        ] {
            parent.send(value);
        }
        parent.barrier();
    });
    let [number, handle, mr_handle] = [(); 3].map(|()| owner.channel.receive());
    server.expect_received();
    let file = raw::File::from(copy_descriptor(&owner, number));
    let mr = Mr {
        handle: mr_handle,
        ..client.mr
    };
    let conn = Conn {
        handle,
        ..client.conn
    };
    let write = client.write_params(conn, &mr, server.inbox(), 0);
    assert_not_owner(&file, &mr, write);

    // Nor does the file pass to whoever outlives the owner.
    owner.kill();
    assert_not_owner(&file, &mr, write);
    drop(file);
    assert_eq!(server.try_event(), None);
    client.send_checked(server, 1);
}
