// SPDX-License-Identifier: GPL-2.0

//! WATCH: who hears of what, and what a slow or careless watcher loses.

use super::prelude::*;
use crate::fixture::system::become_user;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use rv::{
    Module,
    watch::{NoticeKind, Watcher},
};
use std::time::{Duration, Instant};

pub const TESTS: &[Test] = tests![
    a_file_watches_or_attaches,
    follows_a_job.group(Group::Disruptive),
    wakes_a_sleeper.group(Group::Disruptive),
    wakes_an_epoll_that_came_first.group(Group::Disruptive),
    a_bad_buffer_loses_nothing.group(Group::Disruptive),
    tells_each_user_of_their_own.group(Group::Disruptive),
    a_full_queue_keeps_room_for_failures.group(Group::Disruptive),
    a_user_has_sixteen.group(Group::Disruptive),
];

const SIZE: usize = RV_MIN_WATCH_SIZE as usize;

fn watcher(env: &Env) -> Watcher {
    env.require(RV_CAP_HISTORY);
    Module::open().unwrap().watch().unwrap()
}

fn next(watcher: &Watcher, count: usize) -> Vec<NoticeKind> {
    let mut kinds = Vec::new();
    wait_until("the notices", || {
        kinds.extend(watcher.take().unwrap().notices.iter().map(|it| it.kind));
        kinds.len() >= count
    });
    kinds
}

fn attach(env: &Env) -> Rank {
    Rank::attach(&env.ports[0], &env.new_job())
}

/// A job whose peer has none, and whose two lanes have both failed for that.
fn failed_job(env: &Env) -> End {
    let end = End::create(&env.ports[1], env.ports[0].as_peer(), &env.new_job());
    end.start();
    wait_until("both lanes to fail", || {
        (0..2).all(|lane| end.file.conn_count(end.conn.handle, lane).is_err())
    });
    end
}

fn a_file_watches_or_attaches(env: &Env) {
    env.require(RV_CAP_HISTORY);
    let (file, mut buffer) = (open(), [0; SIZE]);
    assert_errno!(attach(env).file.watch(&mut buffer), EBUSY);
    assert_errno!(file.watch(&mut buffer[1..]), EINVAL);
    file.watch(&mut buffer).unwrap();
    assert_errno!(
        file.attach(raw::attach_params(&env.ports[0], &env.new_job()).unwrap()),
        EBUSY
    );
}

fn follows_a_job(env: &Env) {
    use NoticeKind::*;
    let watcher = watcher(env);
    let pair = Pair::new(env);
    let sibling = pair.client.sibling();
    assert_eq!(next(&watcher, 2), [Started, Started]);
    pair.break_and_recover(&pair.client, &pair.server);
    assert_eq!(next(&watcher, 2), [Recovered, Recovered]);
    drop((sibling, pair));
    assert_eq!(next(&watcher, 2), [Ended, Ended]);
    drop(failed_job(env));
    assert_eq!(next(&watcher, 3), [Started, Failed, Ended]);
}

fn wakes_a_sleeper(env: &Env) {
    env.require(RV_CAP_HISTORY);
    let (file, mut buffer) = (open(), [0; SIZE]);
    let empty = file.watch(&mut buffer).unwrap();
    let is_readable = |limit| file.poll(Some(limit)).unwrap() == nix::poll::PollFlags::POLLIN;
    assert!(!is_readable(Duration::ZERO));
    let start = Instant::now();
    assert!(wake(|| is_readable(PATIENCE), || drop(attach(env))));
    assert!(start.elapsed() < PATIENCE, "only the timeout woke it");
    assert!(file.watch(&mut buffer).unwrap() > empty);
    assert!(!is_readable(Duration::ZERO));
}

fn wakes_an_epoll_that_came_first(env: &Env) {
    env.require(RV_CAP_HISTORY);
    let (file, epoll) = (open(), Epoll::new(EpollCreateFlags::empty()).unwrap());
    epoll
        .add(&file, EpollEvent::new(EpollFlags::EPOLLIN, 0))
        .unwrap();
    file.watch(&mut [0; SIZE]).unwrap();
    drop(attach(env));
    assert_eq!(epoll.wait(&mut [EpollEvent::empty()], 0_u8), Ok(1));
}

fn a_bad_buffer_loses_nothing(env: &Env) {
    env.require(RV_CAP_HISTORY);
    let (file, mut buffer) = (open(), [0; SIZE]);
    let empty = file.watch(&mut buffer).unwrap();
    (0..2).for_each(|_| drop(attach(env)));
    let mut params = rv_status_params {
        buffer: UNMAPPED,
        size: SIZE as u32,
        flags: 0,
    };
    // SAFETY: Nothing is at that address.
    let result = unsafe { file.ioctl(RV_IOCTL_WATCH, (&raw mut params).cast()) };
    assert_errno!(result, EFAULT);
    let each = size_of::<rv_status_notice>() + size_of::<rv_status_summary>();
    let counts = [(); 3].map(|()| (file.watch(&mut buffer).unwrap() - empty) / each);
    assert_eq!(counts, [3, 1, 0]);
}

fn tells_each_user_of_their_own(env: &Env) {
    let owners = |watcher: &Watcher| {
        Vec::from_iter(watcher.take().unwrap().notices.iter().map(|it| it.job.uid))
    };
    let user = Process::spawn(|parent| {
        parent.barrier();
        become_user(1);
        let watcher = watcher(env);
        parent.barrier();
        parent.barrier();
        drop(attach(env));
        assert_eq!(owners(&watcher), [65001, 65001]);
    });
    let watcher = watcher(env);
    user.channel.barrier();
    user.channel.barrier();
    drop(attach(env));
    user.channel.barrier();
    user.join();
    assert_eq!(owners(&watcher), [0, 0, 65001, 65001]);
}

fn a_full_queue_keeps_room_for_failures(env: &Env) {
    const ROOM: usize = 512;
    let watcher = watcher(env);
    (0..ROOM / 2).for_each(|_| drop(attach(env)));
    let _failed = failed_job(env);
    let mut notices = Vec::new();
    wait_until("the failure", || {
        notices.extend(watcher.take().unwrap().notices);
        notices
            .last()
            .is_some_and(|it| it.kind == NoticeKind::Failed)
    });
    assert_eq!((notices.len(), notices[ROOM].lost), (ROOM + 1, 1));
}

fn a_user_has_sixteen(env: &Env) {
    become_user(1);
    let mut watchers = Vec::from_iter((0..16).map(|_| watcher(env)));
    let (file, mut buffer) = (open(), [0; SIZE]);
    assert_errno!(file.watch(&mut buffer), EMFILE);
    watchers.pop();
    file.watch(&mut buffer).unwrap();
}
