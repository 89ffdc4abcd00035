// SPDX-License-Identifier: GPL-2.0

//! At every limit, what is idle or dead makes way, and nothing makes way in vain.

use super::prelude::*;
use crate::fixture::{
    cgroup::Cgroup,
    fabric::{Cache, Fabric, REMOTE_WRITE, fabric_tests},
    mapping::Mapping,
    system::{drop_privileges, pinned_bytes},
    user_mrs::{new_pd, user_mr},
};
use nix::sys::resource::{Resource, setrlimit};
use std::ops::Range;

fabric_tests![
    idle_entries_make_way_in_a_cgroup.group(Group::Disruptive),
    other_files_make_way_in_a_cgroup.group(Group::Disruptive),
    other_ranks_make_way_in_a_cgroup.group(Group::Disruptive),
    dead_entries_make_way_in_a_cgroup.group(Group::Disruptive),
    held_entries_do_not_make_way_in_a_cgroup.group(Group::Disruptive),
    dead_entries_of_other_files_make_way_under_memlock,
    nothing_goes_in_vain_under_memlock,
];

pub const TESTS: &[Test] = tests![
    nothing_goes_in_vain_in_a_full_cache,
    nothing_goes_for_a_bad_pd,
    entries_make_way_for_jobs_and_lanes.group(Group::Disruptive),
    other_cgroups_keep_their_entries.group(Group::Disruptive),
];

/// The entries that each limit here has room for.
const ROOM: u64 = 8;

fn hold(cache: &impl Cache, memory: &Mapping, page: u64) -> raw::Result<Mr> {
    cache.register(memory.addr + page * PAGE, PAGE)
}

#[track_caller]
fn leave_idle(cache: &impl Cache, memory: &Mapping, pages: Range<u64>) {
    for page in pages {
        cache.deregister(&hold(cache, memory, page).unwrap());
    }
}

fn stats(cache: &impl Cache) -> rv_cache_stats_params_out {
    cache.file().cache_stats().unwrap()
}

/// Moves this process to a cgroup in which it can make [`ROOM`] more objects.
fn limit_objects(env: &Env) -> Cgroup {
    let cgroup = Cgroup::enter("rdma");
    cgroup.allow_objects(&env.ports[0], ROOM);
    cgroup
}

fn limit_memlock(pages: u64) {
    let limit = pinned_bytes() + pages * PAGE;
    setrlimit(Resource::RLIMIT_MEMLOCK, limit, limit).unwrap();
}

fn idle_entries_make_way_in_a_cgroup<F: Fabric>(env: &Env) {
    const PAGES: u64 = 3 * ROOM;
    let fabric = F::new(env);
    let (cache, memory) = (fabric.attach(), Mapping::private(PAGES));
    let _cgroup = limit_objects(env);
    // First with `CAP_IPC_LOCK`.
    let check = || {
        let before = stats(&cache);
        leave_idle(&cache, &memory, 0..PAGES);
        leave_idle(&cache, &memory, PAGES - ROOM..PAGES);
        assert_fields!(stats(&cache), count: ROOM as u32, hit: before.hit + ROOM, failed: 0);
    };
    check();
    // The cgroup can be left only with the saved user ID.
    let root = nix::unistd::geteuid();
    nix::unistd::seteuid(65_000.into()).unwrap();
    check();
    nix::unistd::seteuid(root).unwrap();
}

fn other_files_make_way_in_a_cgroup<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let (hoarder, cache) = (fabric.attach(), fabric.attach());
    let (memory, _cgroup) = (Mapping::private(ROOM), limit_objects(env));
    leave_idle(&hoarder, &memory, 0..ROOM);
    for page in 0..3 {
        hold(&cache, &memory, page).unwrap();
    }
    assert_fields!(stats(&hoarder), count: ROOM as u32 - 3);
}

fn other_ranks_make_way_in_a_cgroup<F: Fabric>(env: &Env) {
    let (port, cgroup) = (&env.ports[0], Cgroup::enter("rdma"));
    let hoarder = Process::spawn(|parent| {
        let fabric = F::new(env);
        let (cache, memory) = (fabric.attach(), Mapping::private(ROOM));
        leave_idle(&cache, &memory, 0..ROOM);
        parent.barrier();
        parent.barrier();
        assert_fields!(stats(&cache), count: ROOM as u32 - 3);
    });
    let fabric = F::new(env);
    let (cache, memory) = (fabric.attach(), Mapping::private(3));
    hoarder.channel.barrier();
    cgroup.allow_objects(port, cgroup.objects(port));
    for page in 0..3 {
        hold(&cache, &memory, page).unwrap();
    }
    hoarder.channel.barrier();
    hoarder.join();
}

/// Each of two files in turn needs all the room that the other's entries had a moment ago.
fn take_turns_with_dead_entries(caches: [&impl Cache; 2]) {
    for round in 0..20 {
        let (cache, memory) = (caches[round % 2], Mapping::private(ROOM));
        let held: Vec<_> = (0..ROOM).map(|page| hold(cache, &memory, page)).collect();
        for mr in held {
            cache.deregister(&mr.unwrap());
        }
        if round % 4 < 2 {
            memory.advise(0, memory.len, libc::MADV_DONTNEED).unwrap();
        }
    }
}

fn dead_entries_make_way_in_a_cgroup<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let caches = [&fabric.attach(), &fabric.attach()];
    let _cgroup = limit_objects(env);
    take_turns_with_dead_entries(caches);
}

fn dead_entries_of_other_files_make_way_under_memlock<F: Fabric>(env: &Env) {
    drop_privileges();
    let fabric = F::new(env);
    let caches = [&fabric.attach(), &fabric.attach()];
    limit_memlock(ROOM);
    take_turns_with_dead_entries(caches);
}

fn held_entries_do_not_make_way_in_a_cgroup<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let (cache, memory) = (fabric.attach(), Mapping::private(ROOM + 1));
    let (start, _cgroup) = (pinned_bytes(), limit_objects(env));
    let held: Vec<_> = (0..ROOM).map(|page| hold(&cache, &memory, page)).collect();
    assert_errno!(hold(&cache, &memory, ROOM), ENOMEM);
    assert_eq!(pinned_bytes(), start + ROOM * PAGE);
    cache.deregister(&held[0].unwrap());
    hold(&cache, &memory, ROOM).unwrap();
}

/// Asserts that a request for all of `untouched` is refused, with no page faulted in or evicted.
#[track_caller]
fn assert_refused_at_once(untouched: &Mapping, register: impl FnOnce(u64, u64) -> raw::Result<Mr>) {
    let pinned = pinned_bytes();
    assert_errno!(register(untouched.addr, untouched.len), ENOMEM);
    assert_eq!(pinned_bytes(), pinned, "something was evicted");
    assert_eq!(untouched.resident_pages(), 0);
}

/// Memory that shares no huge page with its neighbours.
fn untouched(pages: u64) -> Mapping {
    Mapping::new(0, pages * PAGE, libc::MAP_SHARED, None).unwrap()
}

fn nothing_goes_in_vain_under_memlock<F: Fabric>(env: &Env) {
    drop_privileges();
    let fabric = F::new(env);
    let (cache, other) = (fabric.attach(), fabric.attach());
    let memory = Mapping::private(ROOM);
    limit_memlock(ROOM);
    leave_idle(&cache, &memory, 0..2);
    leave_idle(&other, &memory, 2..4);
    let register = |addr, len| cache.register(addr, len);
    assert_refused_at_once(&untouched(ROOM + 1), register);
    hold(&other, &memory, 4).unwrap();
    assert_refused_at_once(&untouched(ROOM), register);

    let fits = untouched(ROOM - 1);
    register(fits.addr, fits.len).unwrap();
    assert_fields!(stats(&other), count: 1);
}

fn small_cache(env: &Env) -> Rank {
    env.require(RV_CAP_USER_MR);
    let config = changed(env.new_job(), |job| job.cache_mib = 1);
    Rank::attach(&env.ports[0], &config)
}

#[track_caller]
fn fill_with_idle_entries(rank: &Rank) -> Mapping {
    let memory = Mapping::private(ROOM);
    for page in 0..ROOM {
        let mr = register(&rank.file, memory.addr + page * PAGE, PAGE, WRITABLE);
        rank.deregister(&mr.unwrap());
    }
    memory
}

fn nothing_goes_in_vain_in_a_full_cache(env: &Env) {
    const PAGES: u64 = MIB / PAGE;
    let (rank, pd) = (small_cache(env), new_pd(&env.ports[0]));
    let (_idle, held) = (fill_with_idle_entries(&rank), pages(1));
    let kernel = |addr, len| register(&rank.file, addr, len, WRITABLE);
    let user = |addr, len| reg_mem(&rank.file, user_mr(&pd, addr, len, REMOTE_WRITE));
    assert_refused_at_once(&untouched(PAGES + 1), kernel);
    assert_refused_at_once(&untouched(PAGES + 1), user);
    rank.register(&held);
    assert_refused_at_once(&untouched(PAGES), kernel);
    assert_refused_at_once(&untouched(PAGES), user);
    assert_fields!(rank.cache_stats(), full: 4, failed: 0, evict: 0);

    let fits = untouched(PAGES - 1);
    user(fits.addr, fits.len).unwrap();
    assert_fields!(rank.cache_stats(), evict: ROOM, cache_size: MIB);
}

fn nothing_goes_for_a_bad_pd(env: &Env) {
    drop_privileges();
    let (rank, pd) = (small_cache(env), new_pd(&env.ports[0]));
    let (_idle, memory) = (fill_with_idle_entries(&rank), untouched(1));
    limit_memlock(0);
    let mut input = user_mr(&pd, memory.addr, memory.len, REMOTE_WRITE);
    input.ibv_pd_handle += 1;
    assert_errno!(reg_mem(&rank.file, input), EINVAL);
    assert_fields!(rank.cache_stats(), count: ROOM as u32);
}

/// PSM3 connects to a peer when it first needs to, by which time the cache may have every object.
fn entries_make_way_for_jobs_and_lanes(env: &Env) {
    let [port, peer] = &env.ports;
    let rank = Rank::attach(port, &env.new_job());
    let _cgroup = limit_objects(env);
    let _idle = fill_with_idle_entries(&rank);
    rank.create(&peer.as_peer());
    let _other_job = Rank::attach(port, &env.new_job());
    let taken = u64::from(rank.config.lanes) + 1;
    assert_fields!(rank.cache_stats(), evict: taken);
}

fn other_cgroups_keep_their_entries(env: &Env) {
    let outsider = Rank::attach(&env.ports[0], &env.new_job());
    let _idle = fill_with_idle_entries(&outsider);
    let insider = Process::spawn(|_| {
        let cgroup = Cgroup::enter("rdma");
        let (rank, page) = (Rank::attach(&env.ports[0], &env.new_job()), pages(1));
        cgroup.allow_objects(&rank.port, 1);
        assert_errno!(register(&rank.file, address(&page), PAGE, WRITABLE), ENOMEM);
    });
    insider.join();
    assert_fields!(outsider.cache_stats(), count: ROOM as u32);
}
