// SPDX-License-Identifier: GPL-2.0

//! Sleeping in `poll` and `epoll`.

use super::prelude::*;
use nix::{
    poll::{PollFlags, PollTimeout},
    sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
};
use std::{
    thread,
    time::{Duration, Instant},
};

pub const TESTS: &[Test] = tests![
    readable_exactly_while_an_event_is_unread,
    file_without_a_ring_is_quiet,
    either_kind_of_event_wakes_a_sleeper,
    only_the_receiver_is_readable,
    held_events_are_readable_once_there_is_room,
    level_triggered_epoll,
    edge_triggered_epoll,
    no_wake_up_is_lost.campaign(),
    device_removal_hangs_up.group(Group::Disruptive),
];

const QUIET: PollFlags = PollFlags::empty();
const READABLE: PollFlags = PollFlags::POLLIN;

fn pair(env: &Env) -> Pair {
    env.require(RV_CAP_POLL);
    Pair::new(env)
}

fn peek(file: &raw::File) -> PollFlags {
    file.poll(Some(Duration::ZERO)).unwrap()
}

/// A call that times out looks once more, so a lost wake-up shows only in how long it took.
#[track_caller]
fn woken<T>(sleep: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = sleep();
    assert!(start.elapsed() < PATIENCE, "nothing woke the sleeper");
    result
}

#[track_caller]
fn sleep_on(file: &raw::File) -> PollFlags {
    woken(|| file.poll(Some(PATIENCE)).unwrap())
}

fn send(from: &End, to: &End, id: u32) {
    from.post(from.write(to.inbox(), 8, id));
}

fn readable_exactly_while_an_event_is_unread(env: &Env) {
    let Pair { server, client } = &pair(env);
    send(client, server, 1);
    send(client, server, 2);
    server.wait_unread(2);
    for _ in 0..2 {
        assert_eq!([peek(&server.file), peek(&server.file)], [READABLE; 2]);
        server.expect_received();
    }
    assert_eq!(server.file.poll(Some(Duration::from_millis(20))), Ok(QUIET));
}

fn file_without_a_ring_is_quiet(env: &Env) {
    env.require(RV_CAP_POLL);
    let file = open();
    assert_eq!(peek(&file), QUIET);
    file.attach(attach_params(env)).unwrap();
    assert_eq!(peek(&file), QUIET);
}

fn either_kind_of_event_wakes_a_sleeper(env: &Env) {
    let Pair { server, client } = &pair(env);
    for end in [server, client] {
        assert_eq!(
            wake(|| sleep_on(&end.file), || send(client, server, 1)),
            READABLE
        );
        assert_eq!(end.ring.unread().count(), 1);
        client.expect_sent();
        server.expect_received();
    }
}

fn only_the_receiver_is_readable(env: &Env) {
    let Pair { server, client } = &pair(env);
    let sibling = server.sibling();
    send(client, &sibling, 1);
    assert_eq!(
        (sleep_on(&sibling.file), peek(&server.file)),
        (READABLE, QUIET)
    );
}

fn held_events_are_readable_once_there_is_room(env: &Env) {
    env.require(RV_CAP_POLL);
    let config = changed(env.new_job(), |job| (job.lanes, job.ring_slots) = (1, 2));
    let Pair { server, client } = &Pair::connect(&env.ports, &config);
    (0..5).for_each(|id| send(client, server, id));
    wait_until("the arrivals", || server.conn_stats().recv_write_cqe == 5);
    for id in 0..5 {
        assert_eq!(sleep_on(&server.file), READABLE);
        assert_fields!(server.try_event().unwrap(), immed: id);
    }
    assert_eq!(peek(&server.file), QUIET);
}

fn watch(file: &raw::File, flags: EpollFlags) -> Epoll {
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
    epoll
        .add(file, EpollEvent::new(EpollFlags::EPOLLIN | flags, 0))
        .unwrap();
    epoll
}

fn is_ready(epoll: &Epoll, timeout: Duration) -> bool {
    let timeout = PollTimeout::try_from(timeout).unwrap();
    woken(|| epoll.wait(&mut [EpollEvent::empty()], timeout)) == Ok(1)
}

/// The file joins the set before it has attached.
fn level_triggered_epoll(env: &Env) {
    let Pair { server, client } = &pair(env);
    let file = open();
    let epoll = watch(&file, EpollFlags::empty());
    let params = raw::attach_params(&server.port, &server.config).unwrap();
    let rank = file.attach(params).unwrap().rv_index;
    let ring = raw::Ring::map(&file, server.config.ring_slots).unwrap();

    let write = client.write(
        RemoteBuffer {
            rank,
            ..server.inbox()
        },
        8,
        1,
    );
    assert!(wake(
        || is_ready(&epoll, PATIENCE),
        || _ = client.post(write)
    ));
    assert!(is_ready(&epoll, Duration::ZERO));
    ring.pop().unwrap();
    assert!(!is_ready(&epoll, Duration::ZERO));
    // Closing a file that is still in a set must be safe.
    drop((ring, file));
    assert!(!is_ready(&epoll, Duration::ZERO));
}

fn edge_triggered_epoll(env: &Env) {
    let Pair { server, client } = &pair(env);
    let epoll = watch(&server.file, EpollFlags::EPOLLET);
    for id in 0..3 {
        assert!(wake(
            || is_ready(&epoll, PATIENCE),
            || send(client, server, id)
        ));
        assert!(!is_ready(&epoll, Duration::ZERO));
    }
}

/// Each end sleeps until the other's write, so one lost wake-up stops both.
fn no_wake_up_is_lost(env: &Env) {
    const STOP: u32 = 1;
    let Pair { server, client } = &pair(env);
    let receive = |end: &End| loop {
        assert_eq!(sleep_on(&end.file), READABLE);
        match end.try_event().expect("woken for nothing") {
            event if event.is_send() => assert_eq!(event.status, 0),
            event => return event.immed,
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            while receive(server) != STOP {
                send(server, client, 0);
            }
        });
        for _ in env.rounds(100) {
            send(client, server, 0);
            receive(client);
        }
        send(client, server, STOP);
    });
}

fn device_removal_hangs_up(env: &Env) {
    env.require(RV_CAP_POLL);
    let device = SpareDevice::add();
    let Pair { server, client } = &Pair::connect(&device.ports, &env.new_job());
    send(client, server, 1);
    client.expect_sent();
    server.wait_unread(1);
    let endpoint = rv::Endpoint::open(&server.port, &server.config).unwrap();

    assert_eq!(
        wake(|| sleep_on(&client.file), || device.remove()),
        PollFlags::POLLHUP
    );
    assert_eq!(peek(&server.file), READABLE | PollFlags::POLLHUP);
    server.expect_received();
    assert_eq!(peek(&server.file), PollFlags::POLLHUP);
    assert_errno!(
        endpoint.wait_event(None).map_err(|error| error.errno()),
        ENXIO
    );
}
