// SPDX-License-Identifier: GPL-2.0

//! Every field of every ioctl at its extremes, and calls that are out of place.

use super::prelude::*;
use crate::fixture::{
    calls::{COMMANDS, Call, CallInputs, ERRORS, EXPLAINED, argument_size, isolated_pages},
    mapping::Mapping,
};
use rv::Errno;
use std::{sync::Barrier, thread};

pub const TESTS: &[Test] = tests![
    every_field,
    wrapping_sums,
    stale_and_foreign_handles,
    arguments_out_of_reach,
    calls_before_attach,
    one_thread_wins_each_race,
];

struct Setup {
    pair: Pair,
    scratch: Mapping,
}

impl Setup {
    fn new(env: &Env) -> Self {
        Self {
            pair: Pair::new(env),
            scratch: isolated_pages(0, 2),
        }
    }

    /// Values with which the client can make valid calls.
    fn inputs(&self) -> CallInputs {
        let Pair { server, client } = &self.pair;
        CallInputs {
            port: &client.port,
            peer: client.peer,
            config: &client.config,
            handle: client.conn.handle,
            mr: client.mr,
            user_pd: (0, 0),
            gpu: None,
            target: server.inbox().slice(0..8).unwrap(),
            scratch: &self.scratch,
        }
    }

    fn call(&self, command: u32) -> Call {
        Call::new(command, &self.inputs())
    }

    /// Brings about a state in which `command` is valid, and issues it as `alter` leaves it.
    fn try_altered(
        &self,
        unconnected: &Rank,
        command: u32,
        alter: impl Fn(&mut Call),
    ) -> raw::Result<u32> {
        let Pair { server, client } = &self.pair;
        let issue = |file: &raw::File, handle| {
            let with = CallInputs {
                handle,
                ..self.inputs()
            };
            let mut call = Call::new(command, &with);
            alter(&mut call);
            let result = call.issue(file, &self.scratch);
            assert_explained(file, command, result);
            (result, call)
        };
        match command {
            RV_IOCTL_CAPABILITY | RV_IOCTL_ATTACH | RV_IOCTL_ATTACH_R5 => issue(&open(), 0).0,
            RV_IOCTL_CONN_CREATE => {
                let (result, call) = issue(&unconnected.file, 0);
                result.inspect(|_| {
                    unconnected
                        .file
                        .conn_release(call.view::<Conn>().handle)
                        .unwrap()
                })
            }
            RV_IOCTL_CONN_CONNECT | RV_IOCTL_CONN_RELEASE => {
                let handle = unconnected.create(&client.peer).handle;
                let (result, _) = issue(&unconnected.file, handle);
                let _ = unconnected.file.conn_release(handle);
                result
            }
            RV_IOCTL_POST_RDMA_WR_IMMED | RV_IOCTL_POST_BATCH => {
                let result = wait_for("a lane", || {
                    Some(issue(&client.file, client.conn.handle).0)
                        .filter(|it| *it != Err(Errno::EAGAIN))
                });
                let accepted = result.map_or(0, |count| count.max(1));
                (0..accepted).for_each(|_| assert!(client.next_event().is_send()));
                while server.try_event().is_some() {}
                result
            }
            _ => {
                client.register(&client.buffer);
                issue(&client.file, client.conn.handle).0
            }
        }
    }
}

/// A bad argument must be refused for a cause of its own, and not be blamed on the driver.
#[track_caller]
fn assert_explained(file: &raw::File, command: u32, result: raw::Result<u32>) {
    if let (Err(errno), true) = (result, EXPLAINED.contains(&command)) {
        let refusal = file.refusal().unwrap();
        assert_fields!(refusal, command: command, error: errno as u32);
        assert_ne!(refusal.cause, RV_REFUSED_DRIVER, "{refusal:?}");
    }
}

fn every_field(env: &Env) {
    let setup = Setup::new(env);
    let Pair { server, client } = &setup.pair;
    let one_lane = Config {
        lanes: 1,
        ..env.new_job()
    };
    let unconnected = Rank::attach(&client.port, &one_lane);
    let mut wrong = Vec::new();
    for command in COMMANDS {
        let unaltered = setup.try_altered(&unconnected, command, |_| ());
        assert!(
            unaltered.is_ok() || command == RV_IOCTL_EVICT,
            "{command:#x}: {unaltered:?}"
        );
        for field in setup.call(command).fields {
            let mut values = field.extremes().to_vec();
            values.sort();
            values.dedup();
            for value in values {
                let as_expected = |result: raw::Result<u32>| match result {
                    Ok(_) => !field.bounded || value != field.max(),
                    Err(errno) => ERRORS.contains(&errno),
                };
                let result =
                    setup.try_altered(&unconnected, command, |call| call.set(&field, value));
                if !as_expected(result) {
                    wrong.push(format!(
                        "{command:#x} {} = {value:#x}: {result:?}",
                        field.name
                    ));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert_eq!(client.try_event(), None);
    // Lanes that the last writes broke may still be flushing.
    client.sibling().send_checked(&server.sibling(), 1);
}

fn wrapping_sums(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let Mr { addr, length, .. } = client.mr;
    let ranges = [
        (addr, addr.wrapping_neg()),
        (addr + PAGE, PAGE.wrapping_neg()),
        (addr + 1, u64::MAX),
        (u64::MAX, 2),
        (PAGE.wrapping_neg(), addr + length),
        (PAGE.wrapping_neg(), 1),
        (addr, (1 << 32) + 8),
    ];
    let valid = client.write(server.inbox(), 8, 0);
    for (addr, length) in ranges {
        let what = format!("{length:#x} bytes at {addr:#x}");
        let refused = register(&client.file, addr, length, WRITABLE);
        assert!(
            matches!(refused, Err(Errno::EINVAL | Errno::EFAULT)),
            "{what}: {refused:?}"
        );
        let mr = Mr {
            addr,
            length,
            ..client.mr
        };
        assert_errno!(client.file.dereg_mem(mr.dereg_params()), EINVAL, "{what}");
        let (mut as_source, mut as_entry) = (valid, valid);
        (as_source.loc_addr, as_source.length) = (addr, length);
        (as_entry.loc_mr_addr, as_entry.loc_mr_length) = (addr, length);
        assert_errno!(client.file.post(as_source), EINVAL, "{what}");
        assert_errno!(client.file.post(as_entry), EINVAL, "{what}");
    }
    client.deregister(&client.mr);
    for (addr, length) in ranges {
        assert!(client.file.evict_exact(addr, length, WRITABLE).is_err());
    }
    assert_fields!(client.cache_stats(), count: 1, miss: 1);
    client.send_checked(server, 1);
}

fn stale_and_foreign_handles(env: &Env) {
    let setup = Setup::new(env);
    let Pair { server, client } = &setup.pair;
    let user = client.sibling();
    let stale = (user.conn.handle, user.mr);
    user.deregister(&user.mr);
    user.file.evict_amount(0, 1).unwrap();
    user.file.conn_release(user.conn.handle).unwrap();
    // These take the slots that the stale ones had.
    let current = (user.create(&user.peer).handle, user.register(&user.buffer));
    let foreign = Mr {
        handle: client.register(&pages(1)).handle,
        ..current.1
    };

    let refuses = |commands: &[u32], handle, mr| {
        for &command in commands {
            let with = CallInputs {
                handle,
                mr,
                ..setup.inputs()
            };
            let result = Call::new(command, &with).issue(&user.file, &setup.scratch);
            assert_errno!(result, EINVAL, "{command:#x}");
        }
    };
    let posts = [RV_IOCTL_POST_RDMA_WR_IMMED, RV_IOCTL_POST_BATCH];
    for mr in [stale.1, foreign, client.mr] {
        refuses(&posts, current.0, mr);
        refuses(&[RV_IOCTL_DEREG_MEM], current.0, mr);
    }
    let others = [
        RV_IOCTL_CONN_CONNECT,
        RV_IOCTL_CONN_CONNECTED,
        RV_IOCTL_CONN_GET_CONN_COUNT,
        RV_IOCTL_CONN_GET_STATS,
        RV_IOCTL_CONN_RELEASE,
    ];
    refuses(&posts, stale.0, current.1);
    refuses(&others, stale.0, current.1);
    assert_eq!(user.file.conn_connected(current.0), Ok(true));
    client.send_checked(server, 1);
}

fn arguments_out_of_reach(env: &Env) {
    let setup = Setup::new(env);
    let Pair { server, client } = &setup.pair;
    let (page, unattached) = (isolated_pages(1, 1), open());
    for command in COMMANDS {
        let (call, size) = (setup.call(command), argument_size(command) as u64);
        let is_attach = [RV_IOCTL_ATTACH, RV_IOCTL_ATTACH_R5].contains(&command);
        let file = if is_attach { &unattached } else { &client.file };
        // The last address leaves only the first byte in the page.
        page.write(PAGE - 1, &call.bytes[..1]);
        for argument in [
            0,
            UNMAPPED,
            1 << 63,
            size.wrapping_neg(),
            page.addr + PAGE - 1,
        ] {
            let result = call.issue_at(file, &setup.scratch, argument);
            assert_errno!(result, EFAULT, "{command:#x} at {argument:#x}");
            assert_explained(file, command, result);
        }
    }
    client.send_checked(server, 1);
}

fn calls_before_attach(env: &Env) {
    let setup = Setup::new(env);
    let stateless = [
        RV_IOCTL_CAPABILITY,
        RV_IOCTL_QUERY_R2,
        RV_IOCTL_GET_CACHE_STATS,
        RV_IOCTL_GET_EVENT_STATS,
        RV_IOCTL_STATUS,
        RV_IOCTL_GET_REFUSAL,
        RV_IOCTL_HISTORY,
    ];
    for command in COMMANDS {
        let result = setup
            .call(command)
            .issue(&raw::File::open().unwrap(), &setup.scratch);
        let expected = (!stateless.contains(&command)).then_some(Errno::EINVAL);
        assert_eq!(result.err(), expected, "{command:#x}");
    }
}

/// Has threads make a call at once, and gives the one success.
#[track_caller]
fn race<T: Send>(refusal: Errno, call: impl Fn() -> raw::Result<T> + Sync) -> T {
    const THREADS: usize = 6;
    let start = Barrier::new(THREADS);
    let run = || {
        start.wait();
        call()
    };
    let results = thread::scope(|scope| {
        [(); THREADS]
            .map(|()| scope.spawn(run))
            .map(|it| it.join().unwrap())
    });
    let errors: Vec<_> = results.iter().filter_map(|it| it.as_ref().err()).collect();
    assert_eq!(errors, [&refusal; THREADS - 1]);
    results.into_iter().flatten().next().unwrap()
}

fn one_thread_wins_each_race(env: &Env) {
    let [port, peer] = &env.ports;
    for _ in 0..3 {
        let (file, config, buffer) = (open(), env.new_job(), pages(1));
        let params = raw::attach_params(port, &config).unwrap();
        race(Errno::EBUSY, || file.attach(params));
        race(Errno::EINVAL, || raw::Ring::map(&file, config.ring_slots));
        let params = raw::create_params(port, &peer.as_peer());
        let conn = race(Errno::EBUSY, || file.conn_create(params));
        race(Errno::EINVAL, || file.conn_release(conn.handle));
        let mr = register(&file, address(&buffer), PAGE, WRITABLE).unwrap();
        race(Errno::EINVAL, || file.dereg_mem(mr.dereg_params()));
        race(Errno::ENOENT, || file.evict_amount(0, 1));
    }
}
