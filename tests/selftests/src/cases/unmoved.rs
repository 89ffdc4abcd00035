// SPDX-License-Identifier: GPL-2.0

//! An event that replaces no page leaves entries alone, and hides no later one that does.

use super::prelude::*;
use crate::fixture::{
    fabric::{Cache, Fabric, MOST_PAGES, fabric_tests},
    mapping::{Mapping, READ_WRITE},
    system::{Setting, pinned_bytes},
    userfault::Userfault,
};
use libc::{MAP_FIXED_NOREPLACE, MAP_HUGETLB, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ};
use nix::{
    sys::memfd::{MFdFlags, memfd_create},
    unistd::ftruncate,
};
use std::{fs, os::fd::AsFd};

fabric_tests![
    mprotect_there_and_back,
    mprotect_of_part_of_a_huge_page,
    splitting_the_area,
    soft_dirty_tracking,
    fork,
    fork_with_a_hugetlb_page.group(Group::Disruptive),
    lazy_freeing,
    discarding_a_neighbour,
    userfaultfd_write_protection.group(Group::Disruptive),
    samepage_merging.group(Group::Numa),
    numa_balancing.group(Group::Numa),
    read_only_entries_follow_the_first_write,
    truncation_by_another_process,
];

const LEN: u64 = MOST_PAGES * PAGE;
const HUGE: u64 = 2 * MIB;

/// Memory that could be one huge page. The kernel reports many events for all of such a range.
fn aligned() -> Mapping {
    let addr = Mapping::private(2 * HUGE / PAGE).addr;
    let flags = MAP_PRIVATE | MAP_FIXED_NOREPLACE;
    Mapping::new(addr.next_multiple_of(HUGE), HUGE, flags, None).unwrap()
}

fn small_pages() -> Mapping {
    let mapping = aligned();
    mapping.advise(0, HUGE, libc::MADV_NOHUGEPAGE).unwrap();
    mapping
}

fn huge_page() -> Mapping {
    let mapping = aligned();
    mapping.write(0, b"x");
    wait_until("a huge page", || {
        mapping.advise(0, HUGE, libc::MADV_COLLAPSE).is_ok()
    });
    mapping
}

/// The process and the device must see the same bytes, whichever of them writes.
#[track_caller]
fn assert_coherent(fabric: &impl Fabric, cache: &impl Cache, mapping: &Mapping, mr: &Mr) {
    let data = mapping.fill(1, LEN);
    assert!(cache.send(mr) == data, "stale pages were sent");
    let data = pattern(2, LEN as usize);
    assert!(fabric.write_into(mr, &data));
    assert!(mapping.read(0, LEN) == data, "stale pages were written");
}

/// Causes `event` under an idle and under a held entry for the start of `mapping`.
#[track_caller]
fn assert_survives<F: Fabric>(env: &Env, mapping: Mapping, event: impl Fn(&Mapping)) {
    let fabric = F::new(env);
    let cache = fabric.attach();
    let register = || cache.register(mapping.addr, LEN).unwrap();
    let first = register();
    cache.deregister(&first);
    for state in ["idle", "held"] {
        event(&mapping);
        assert_eq!(register(), first, "the {state} entry was lost");
        assert_coherent(&fabric, &cache, &mapping, &first);
    }
    // The background must come to the same verdict as a lookup.
    event(&mapping);
    cache.deregister(&first);
    cache.deregister(&first);
    assert_fields!(cache.file().cache_stats().unwrap(), count: 1, remove: 0);

    mapping.advise(0, HUGE, libc::MADV_DONTNEED).unwrap();
    assert_coherent(&fabric, &cache, &mapping, &register());
}

fn mprotect_there_and_back<F: Fabric>(env: &Env) {
    assert_survives::<F>(env, small_pages(), |mapping| {
        for protection in [PROT_READ, READ_WRITE, PROT_NONE, READ_WRITE] {
            mapping.protect(0, mapping.len, protection);
        }
    });
}

fn mprotect_of_part_of_a_huge_page<F: Fabric>(env: &Env) {
    assert_survives::<F>(env, huge_page(), |mapping| {
        for protection in [PROT_NONE, READ_WRITE] {
            mapping.protect(PAGE, PAGE, protection);
        }
    });
}

fn splitting_the_area<F: Fabric>(env: &Env) {
    assert_survives::<F>(env, small_pages(), |mapping| {
        mapping.map_over(HUGE / 2, PAGE);
        for advice in [libc::MADV_DONTDUMP, libc::MADV_DODUMP] {
            mapping.advise(PAGE, PAGE, advice).unwrap();
        }
    });
}

fn soft_dirty_tracking<F: Fabric>(env: &Env) {
    assert_survives::<F>(env, small_pages(), |_| {
        fs::write("/proc/self/clear_refs", "4").unwrap();
    });
}

fn fork_and_join(_: &Mapping) {
    Process::spawn(|_| ()).join();
}

fn fork<F: Fabric>(env: &Env) {
    assert_survives::<F>(env, small_pages(), fork_and_join);
    assert_survives::<F>(env, huge_page(), fork_and_join);
}

fn fork_with_a_hugetlb_page<F: Fabric>(env: &Env) {
    let _pool = Setting::new("/proc/sys/vm/nr_overcommit_hugepages", "8");
    let mapping = Mapping::new(0, HUGE, MAP_PRIVATE | MAP_HUGETLB, None).unwrap();
    assert_survives::<F>(env, mapping, fork_and_join);
}

/// Reclaim passes over pages that are pinned.
fn lazy_freeing<F: Fabric>(env: &Env) {
    assert_survives::<F>(env, small_pages(), |mapping| {
        mapping.advise(0, LEN, libc::MADV_FREE).unwrap();
    });
}

fn discarding_a_neighbour<F: Fabric>(env: &Env) {
    assert_survives::<F>(env, huge_page(), |mapping| {
        mapping.advise(LEN, PAGE, libc::MADV_DONTNEED).unwrap();
    });
}

fn userfaultfd_write_protection<F: Fabric>(env: &Env) {
    assert_survives::<F>(env, small_pages(), |mapping| {
        let userfault = Userfault::on_write(mapping);
        userfault.write_protect(true);
        userfault.write_protect(false);
    });
}

/// KSM announces a change of each page that has a twin, and then finds that it is pinned.
fn samepage_merging<F: Fabric>(env: &Env) {
    let setting = |name: &str| format!("/sys/kernel/mm/ksm/{name}");
    let scans = || -> u64 {
        let text = fs::read_to_string(setting("full_scans"));
        text.unwrap().trim().parse().unwrap()
    };
    let _running = Setting::new(&setting("run"), "1");
    assert_survives::<F>(env, small_pages(), |mapping| {
        mapping.write(0, &[7; 2 * LEN as usize]);
        mapping.advise(0, HUGE, libc::MADV_MERGEABLE).unwrap();
        let start = scans();
        wait_until("KSM's scans", || scans() >= start + 4);
    });
}

fn numa_balancing<F: Fabric>(env: &Env) {
    let _balancing = Setting::new("/proc/sys/kernel/numa_balancing", "1");
    let _often = ["delay", "period_min", "period_max"].map(|name| {
        let path = format!("/sys/kernel/debug/sched/numa_balancing/scan_{name}_ms");
        Setting::new(&path, "100")
    });
    let scans = || -> u64 {
        let text = fs::read_to_string("/proc/self/sched").unwrap();
        let line = text.lines().find(|line| line.contains("numa_scan_seq"));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    };
    assert_survives::<F>(env, small_pages(), |mapping| {
        let start = scans();
        // Only a process that runs is scanned.
        while scans() < start + 2 {
            mapping.fill(1, HUGE / 2);
        }
    });
}

/// Such a mapping starts with the zero page or the file's, which a write replaces.
fn read_only_entries_follow_the_first_write<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let cache = fabric.attach();
    let file = memfd_create("rv", MFdFlags::MFD_CLOEXEC).unwrap();
    ftruncate(&file, LEN as i64).unwrap();
    for backing in [None, Some((file.as_fd(), 0))] {
        let mapping = Mapping::new(0, LEN, MAP_PRIVATE, backing).unwrap();
        mapping.protect(0, LEN, PROT_READ);
        mapping.read(0, LEN);
        let register = || cache.register_with(mapping.addr, LEN, 0).unwrap();
        let first = register();
        assert_eq!(register(), first);
        mapping.protect(0, LEN, READ_WRITE);
        let data = mapping.fill(1, LEN);
        assert!(cache.send(&register()) == data, "stale pages were sent");
    }
}

/// Nothing is asked of the cache meanwhile, so it has to notice by itself.
fn truncation_by_another_process<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let cache = fabric.attach();
    let file = memfd_create("rv", MFdFlags::MFD_CLOEXEC).unwrap();
    ftruncate(&file, LEN as i64).unwrap();
    let mapping = Mapping::new(0, LEN, MAP_SHARED, Some((file.as_fd(), 0))).unwrap();
    let start = pinned_bytes();
    cache.deregister(&cache.register(mapping.addr, LEN).unwrap());
    let truncate = |_: &_| {
        ftruncate(&file, PAGE as i64).unwrap();
        ftruncate(&file, LEN as i64).unwrap();
    };
    Process::spawn(truncate).join();
    wait_until("the pages to be unpinned", || pinned_bytes() == start);
    let mr = cache.register(mapping.addr, LEN).unwrap();
    assert_coherent(&fabric, &cache, &mapping, &mr);
}
