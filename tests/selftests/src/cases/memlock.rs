// SPDX-License-Identifier: GPL-2.0

//! The cache under `RLIMIT_MEMLOCK`.

use super::{dead_keys::assert_dead, prelude::*};
use crate::fixture::{
    fabric::{Cache, Fabric, fabric_tests},
    system::{KernelLog, drop_privileges, pinned_bytes},
};
use nix::sys::resource::{Resource, setrlimit};
use rv::Buffer;

fabric_tests![
    idle_entries_make_way,
    idle_entries_of_other_files_make_way,
    held_entries_do_not_make_way,
    refusals_are_logged_sparingly.group(Group::Disruptive),
    close_unpins_everything,
];

const PAGES: u64 = 4;
const LEN: u64 = PAGES * PAGE;

/// Lets the process pin two more buffers, and gives three and the limit.
fn allow_two_buffers() -> ([Buffer; 3], u64) {
    let limit = pinned_bytes() + 2 * LEN;
    setrlimit(Resource::RLIMIT_MEMLOCK, limit, limit).unwrap();
    ([(); 3].map(|()| pages(PAGES)), limit)
}

#[track_caller]
fn hold(cache: &impl Cache, buffer: &Buffer) -> Mr {
    cache.register(address(buffer), LEN).unwrap()
}

#[track_caller]
fn leave_idle(cache: &impl Cache, buffer: &Buffer) -> Mr {
    let mr = hold(cache, buffer);
    cache.deregister(&mr);
    mr
}

fn idle_entries_make_way<F: Fabric>(env: &Env) {
    drop_privileges();
    let fabric = F::new(env);
    let cache = fabric.attach();
    let (buffers, limit) = allow_two_buffers();
    let [oldest, newer, _] = buffers.each_ref().map(|it| leave_idle(&cache, it));
    assert_eq!(pinned_bytes(), limit);
    assert_dead(&fabric, &oldest, &buffers[0]);
    assert_eq!(hold(&cache, &buffers[1]), newer, "more went than had to");
}

fn idle_entries_of_other_files_make_way<F: Fabric>(env: &Env) {
    drop_privileges();
    let fabric = F::new(env);
    let (hoarder, cache) = (fabric.attach(), fabric.attach());
    let ([first, second, third], _) = allow_two_buffers();
    leave_idle(&hoarder, &first);
    hold(&hoarder, &second);
    let data = fill(&third, 1);
    assert!(cache.send(&hold(&cache, &third)) == data);
    assert_fields!(hoarder.file().cache_stats().unwrap(), count: 1, inuse: 1);
}

fn held_entries_do_not_make_way<F: Fabric>(env: &Env) {
    drop_privileges();
    let fabric = F::new(env);
    let cache = fabric.attach();
    let ([first, second, third], limit) = allow_two_buffers();
    let data = fill(&first, 1);
    let held = [hold(&cache, &first), hold(&cache, &second)];
    assert_errno!(cache.register(address(&third), PAGE), ENOMEM);
    assert_eq!(pinned_bytes(), limit);
    assert!(cache.send(&held[0]) == data);
    cache.deregister(&held[1]);
    hold(&cache, &third);
}

fn refusals_are_logged_sparingly<F: Fabric>(env: &Env) {
    let mut log = KernelLog::follow();
    drop_privileges();
    let fabric = F::new(env);
    let cache = fabric.attach();
    let (_, limit) = allow_two_buffers();
    let too_much = pages(2 * PAGES + 1);
    let refuse = || assert_errno!(cache.register(address(&too_much), 2 * LEN + 1), ENOMEM);

    let amount = format!(" {} KiB", limit >> 10);
    let names_limit = |line: &&String| line.contains("RLIMIT_MEMLOCK") && line.contains(&amount);
    wait_until("a line that names the limit", || {
        refuse();
        log.lines().iter().any(|line| names_limit(&line))
    });
    (0..300).for_each(|_| refuse());
    let lines = log.lines().iter().filter(names_limit).count();
    assert!(lines <= log.allowance(), "{lines} lines");
}

fn close_unpins_everything<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let start = pinned_bytes();
    let cache = fabric.attach();
    let [idle, held, doomed, dead] = [(); 4].map(|()| pages(PAGES));
    leave_idle(&cache, &idle);
    cache.send(&hold(&cache, &held));
    hold(&cache, &doomed);
    leave_idle(&cache, &dead);
    assert_eq!(pinned_bytes(), start + 4 * LEN);
    replace_pages(&doomed, 0, 1);
    replace_pages(&dead, 0, 1);
    drop(cache);
    assert_eq!(pinned_bytes(), start);
}
