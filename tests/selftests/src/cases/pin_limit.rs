// SPDX-License-Identifier: GPL-2.0

//! `mr_user_limit`: the most that one user can pin, whatever their files ask for.

use super::prelude::*;
use crate::fixture::{
    fabric::{Cache, Fabric, fabric_tests},
    mapping::Mapping,
    system::{Setting, become_user},
};

fabric_tests![
    binds_all_files_of_a_user.group(Group::Disruptive),
    idle_entries_of_other_processes_make_way.group(Group::Disruptive),
    nothing_goes_in_vain.group(Group::Disruptive),
    can_change_under_a_job.group(Group::Disruptive),
];

const QUARTER: u64 = MIB / 4;

fn limit_to(env: &Env, mib: u64) -> Setting {
    env.require(RV_CAP_REFUSAL);
    Setting::new("/sys/module/rv/parameters/mr_user_limit", &mib.to_string())
}

fn quarters(count: u64) -> Mapping {
    Mapping::private(count * QUARTER / PAGE)
}

fn hold(cache: &impl Cache, memory: &Mapping, quarter: u64) -> raw::Result<Mr> {
    cache.register(memory.addr + quarter * QUARTER, QUARTER)
}

/// A fabric pins a few pages of its own, so this fills a limit of 1 MiB.
fn hold_three(cache: &impl Cache, memory: &Mapping) -> [Mr; 3] {
    [0, 1, 2].map(|quarter| hold(cache, memory, quarter).unwrap())
}

fn entries(cache: &impl Cache) -> u32 {
    cache.file().cache_stats().unwrap().count
}

/// Makes sure that the limit is not exactly full with four quarters, whichever the fabric.
fn pin_a_page(env: &Env) -> impl Sized {
    End::create(&env.ports[0], env.ports[1].as_peer(), &env.new_job())
}

fn binds_all_files_of_a_user<F: Fabric>(env: &Env) {
    let _limit = limit_to(env, 1);
    let users = [1, 2].map(|number| {
        let user = Process::spawn(|parent| {
            become_user(number);
            let (fabric, memory, _page) = (F::new(env), quarters(4), pin_a_page(env));
            let (first, second) = (fabric.attach(), fabric.attach());
            hold_three(&first, &memory);
            assert_errno!(hold(&second, &memory, 3), ENOMEM);
            let refusal = second.file().refusal().unwrap();
            assert_fields!(refusal, cause: RV_REFUSED_LIMIT, limit: MIB);
            assert!((MIB + 1..MIB + QUARTER).contains(&refusal.value));
            parent.barrier();
            parent.barrier();
            drop(first);
            hold_three(&second, &memory);
        });
        user.channel.barrier();
        user
    });
    for user in users {
        user.channel.barrier();
        user.join();
    }
}

fn idle_entries_of_other_processes_make_way<F: Fabric>(env: &Env) {
    let _limit = limit_to(env, 1);
    let hoarder = Process::spawn(|parent| {
        let (fabric, memory, _page) = (F::new(env), quarters(3), pin_a_page(env));
        let cache = fabric.attach();
        hold_three(&cache, &memory)
            .iter()
            .for_each(|mr| cache.deregister(mr));
        parent.barrier();
        parent.barrier();
        assert_eq!(entries(&cache), 1);
    });
    hoarder.channel.barrier();
    let (fabric, memory) = (F::new(env), quarters(2));
    let cache = fabric.attach();
    cache.register(memory.addr, memory.len).unwrap();
    hoarder.channel.barrier();
    hoarder.join();
}

fn nothing_goes_in_vain<F: Fabric>(env: &Env) {
    let _limit = limit_to(env, 1);
    let (fabric, memory, _page) = (F::new(env), quarters(5), pin_a_page(env));
    let cache = fabric.attach();
    cache.deregister(&hold_three(&cache, &memory)[0]);
    assert_errno!(
        cache.register(memory.addr + 3 * QUARTER, 2 * QUARTER),
        ENOMEM
    );
    assert_eq!(entries(&cache), 3);
}

fn can_change_under_a_job<F: Fabric>(env: &Env) {
    let (fabric, memory, _page) = (F::new(env), quarters(9), pin_a_page(env));
    let cache = fabric.attach();
    (0..8).for_each(|quarter| cache.deregister(&hold(&cache, &memory, quarter).unwrap()));
    let limit = limit_to(env, 1);
    hold(&cache, &memory, 8).unwrap();
    assert_eq!(entries(&cache), 3);
    drop(limit);
    hold_three(&cache, &memory);
    assert_eq!(entries(&cache), 6);
}
