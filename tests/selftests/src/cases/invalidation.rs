// SPDX-License-Identifier: GPL-2.0

//! Pages that have been replaced under a cache entry are never sent again.

use super::prelude::*;
use crate::fixture::{
    fabric::{Cache, Fabric, MOST_PAGES, REMOTE_WRITE, fabric_tests},
    mapping::Mapping,
    system::{Footprint, Setting, figure},
};
use libc::{MAP_FIXED_NOREPLACE, MAP_HUGETLB, MAP_PRIVATE, MAP_SHARED};
use nix::{
    fcntl::{FallocateFlags, fallocate},
    sys::memfd::{MFdFlags, memfd_create},
    unistd::ftruncate,
};
use rv::Errno;
use std::{
    mem,
    os::fd::AsFd,
    sync::{
        Barrier,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

fabric_tests![
    munmap_and_mmap,
    map_fixed_over_one_page,
    mremap_onto_the_range,
    mremap_away_from_the_range,
    madv_dontneed,
    brk,
    shmat_with_remap,
    punched_hole,
    transparent_huge_page,
    hugetlb_page.group(Group::Disruptive),
    fork_after_registering,
    fork_before_registering,
    races_with_registration_and_eviction.campaign(),
    races_with_exit.group(Group::Disruptive).campaign(),
];

/// Each test registers this much, from the start of a mapping.
const LEN: u64 = MOST_PAGES * PAGE;
const HUGE: u64 = 2 * MIB;

/// Gives a mapping other pages, for some of its first [`LEN`] bytes at least.
type Replace = Box<dyn Fn(&Mapping)>;
type Way = (Mapping, Replace);

/// The ways that are safe while other threads run.
const RACING_WAYS: [fn() -> Way; 7] = [
    by_munmap,
    by_map_fixed,
    by_mremap_onto,
    by_mremap_away,
    by_dontneed,
    by_shmat,
    by_hole,
];

fn private(replace: fn(&Mapping)) -> Way {
    (Mapping::private(MOST_PAGES), Box::new(replace))
}

/// Maps again a range that has just been vacated.
fn refill(mapping: &Mapping) {
    let flags = MAP_PRIVATE | MAP_FIXED_NOREPLACE;
    mem::forget(Mapping::new(mapping.addr, mapping.len, flags, None).unwrap());
}

fn move_pages(from: &Mapping, to: &Mapping) {
    let (len, flags) = (LEN as usize, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
    // SAFETY: Both ranges are ours, and hold no Rust value.
    let moved = unsafe { libc::mremap(from.at(0), len, len, flags, to.at(0)) };
    assert_eq!(moved, to.at(0));
    refill(from);
}

fn by_munmap() -> Way {
    private(|mapping| {
        drop(Mapping { ..*mapping });
        refill(mapping);
    })
}

fn by_map_fixed() -> Way {
    private(|mapping| mapping.map_over(2 * PAGE, PAGE))
}

fn by_mremap_onto() -> Way {
    private(|mapping| move_pages(&Mapping::private(MOST_PAGES), mapping))
}

fn by_mremap_away() -> Way {
    private(|mapping| move_pages(mapping, &Mapping::private(MOST_PAGES)))
}

fn discard_one_page(mapping: &Mapping) {
    mapping.advise(PAGE, PAGE, libc::MADV_DONTNEED).unwrap();
}

fn by_dontneed() -> Way {
    private(discard_one_page)
}

fn by_shmat() -> Way {
    let attach_new_segment = |mapping: &Mapping| {
        // SAFETY: The segment is new, and replaces only our range.
        unsafe {
            let id = Errno::result(libc::shmget(libc::IPC_PRIVATE, LEN as usize, 0o600)).unwrap();
            let attached = libc::shmat(id, mapping.at(0), libc::SHM_REMAP);
            libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
            assert_eq!(attached, mapping.at(0));
        }
    };
    private(attach_new_segment)
}

fn by_hole() -> Way {
    let file = memfd_create("rv", MFdFlags::MFD_CLOEXEC).unwrap();
    ftruncate(&file, LEN as i64).unwrap();
    let mapping = Mapping::new(0, LEN, MAP_SHARED, Some((file.as_fd(), 0))).unwrap();
    let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    let replace = move |_: &Mapping| fallocate(&file, punch, PAGE as i64, PAGE as i64).unwrap();
    (mapping, Box::new(replace))
}

fn by_brk() -> Way {
    let move_break = |by: i64| {
        // SAFETY: The break only moves over memory that this test added, and malloc leaves it alone.
        unsafe { libc::sbrk(by as isize) as u64 }
    };
    // SAFETY: From now on malloc grows with `mmap`, which is always allowed.
    assert_eq!(unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 0) }, 1);
    move_break((move_break(0).wrapping_neg() % PAGE) as i64);
    let addr = move_break(LEN as i64);
    let replace = move |_: &Mapping| {
        assert_eq!(move_break(-(LEN as i64)), addr + LEN);
        assert_eq!(move_break(LEN as i64), addr);
    };
    (Mapping { addr, len: LEN }, Box::new(replace))
}

fn by_splitting_a_huge_page() -> Way {
    let addr = Mapping::private(2 * HUGE / PAGE).addr;
    let flags = MAP_PRIVATE | MAP_FIXED_NOREPLACE;
    let mapping = Mapping::new(addr.next_multiple_of(HUGE), HUGE, flags, None).unwrap();
    mapping.write(0, b"x");
    wait_until("a huge page", || {
        mapping.advise(0, HUGE, libc::MADV_COLLAPSE).is_ok()
    });
    assert!(figure("/proc/self/smaps_rollup", "AnonHugePages:") << 10 >= HUGE);
    (mapping, Box::new(discard_one_page))
}

fn by_discarding_a_hugetlb_page() -> Way {
    let mapping = Mapping::new(0, HUGE, MAP_PRIVATE | MAP_HUGETLB, None).unwrap();
    let replace = |mapping: &Mapping| mapping.advise(0, HUGE, libc::MADV_DONTNEED).unwrap();
    (mapping, Box::new(replace))
}

/// Fills the range anew and registers it. The NIC must see those very bytes.
#[track_caller]
fn register_fresh(cache: &impl Cache, mapping: &Mapping, seed: u64) -> (Mr, Vec<u8>) {
    let data = mapping.fill(seed, LEN);
    let mr = cache.register(mapping.addr, LEN).unwrap();
    assert!(cache.send(&mr) == data, "stale pages were sent");
    (mr, data)
}

#[track_caller]
fn assert_receives(fabric: &impl Fabric, mapping: &Mapping, mr: &Mr) {
    let data = pattern(u64::MAX, LEN as usize);
    assert!(fabric.write_into(mr, &data));
    assert!(mapping.read(0, LEN) == data, "stale pages were written");
}

fn under_idle_and_held_entries<F: Fabric>(env: &Env, way: fn() -> Way) {
    let fabric = F::new(env);
    let cache = fabric.attach();
    for held in [false, true] {
        let (mapping, replace) = way();
        let (old, _) = register_fresh(&cache, &mapping, 1);
        if !held {
            cache.deregister(&old);
        }
        replace(&mapping);
        let (new, data) = register_fresh(&cache, &mapping, 2);
        if held {
            // Its holder may still use it, and it shows that the pages really have changed.
            assert!(cache.send(&old) != data);
            cache.deregister(&old);
        }
        assert_receives(&fabric, &mapping, &new);
        assert_fields!(cache.file().cache_stats().unwrap(), count: 1);
        cache.deregister(&new);
        cache.file().evict_range(new.addr, LEN).unwrap();
        // The heap must stay as it is.
        mem::forget(mapping);
    }
}

macro_rules! one_test_for_each_way {
    ($($name:ident: $way:ident,)*) => {
        $(fn $name<F: Fabric>(env: &Env) {
            under_idle_and_held_entries::<F>(env, $way);
        })*
    };
}

one_test_for_each_way! {
    munmap_and_mmap: by_munmap,
    map_fixed_over_one_page: by_map_fixed,
    mremap_onto_the_range: by_mremap_onto,
    mremap_away_from_the_range: by_mremap_away,
    madv_dontneed: by_dontneed,
    brk: by_brk,
    shmat_with_remap: by_shmat,
    punched_hole: by_hole,
    transparent_huge_page: by_splitting_a_huge_page,
}

fn hugetlb_page<F: Fabric>(env: &Env) {
    let _pool = Setting::new("/proc/sys/vm/nr_overcommit_hugepages", "8");
    under_idle_and_held_entries::<F>(env, by_discarding_a_hugetlb_page);
}

/// A child that holds the pages, and checks when it is joined that its copy is as it was.
fn fork_checker(mapping: &Mapping) -> Process {
    let before = mapping.read(0, LEN);
    Process::spawn(|parent| {
        parent.barrier();
        assert!(mapping.read(0, LEN) == before, "the child's copy changed");
    })
}

fn fork_after_registering<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let cache = fabric.attach();
    for (held, access) in [false, true]
        .into_iter()
        .flat_map(|held| [(held, 0), (held, REMOTE_WRITE)])
    {
        let mapping = Mapping::private(MOST_PAGES);
        mapping.fill(1, LEN);
        let old = cache.register_with(mapping.addr, LEN, access).unwrap();
        if !held {
            cache.deregister(&old);
        }
        let child = fork_checker(&mapping);
        let data = mapping.fill(2, LEN);
        let new = cache.register_with(mapping.addr, LEN, access).unwrap();
        assert!(cache.send(&new) == data, "stale pages were sent");
        assert_receives(&fabric, &mapping, &register_fresh(&cache, &mapping, 3).0);
        child.channel.barrier();
        child.join();
    }
}

/// The pages are still shared with the child when they are pinned, and written only afterwards.
fn fork_before_registering<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let cache = fabric.attach();
    for access in [0, raw::ACCESS_LOCAL_WRITE] {
        let mapping = Mapping::private(MOST_PAGES);
        mapping.fill(1, LEN);
        let child = fork_checker(&mapping);
        let mr = cache.register_with(mapping.addr, LEN, access).unwrap();
        let data = mapping.fill(2, LEN);
        assert!(cache.send(&mr) == data, "the child's pages were sent");
        child.channel.barrier();
        child.join();
    }
}

/// Runs `body` while two threads register the range and evict it.
///
/// They allocate nothing once it runs, so nothing else is mapped where the range is briefly vacant.
fn under_contention(cache: &impl Cache, addr: u64, body: impl FnOnce()) {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let (stop, started) = (&AtomicBool::new(false), &Barrier::new(3));
    thread::scope(|scope| {
        for evicts in [false, true] {
            scope.spawn(move || {
                started.wait();
                while !stop.load(Relaxed) {
                    match cache.register(addr, LEN) {
                        Ok(mr) => cache.deregister(&mr),
                        Err(errno) => assert_eq!(errno, Errno::EFAULT),
                    }
                    if evicts && fastrand::bool() {
                        cache.file().evict_range(addr, LEN).unwrap();
                    }
                    thread::yield_now();
                }
            });
        }
        let _stop = StopOnDrop(stop);
        started.wait();
        body();
    });
}

/// A registration that missed a change would leave a stale entry, which the next one would hit.
fn races_with_registration_and_eviction<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let cache = fabric.attach();
    let mut rng = env.rng();
    for (_, way) in env.rounds(7).zip(RACING_WAYS.iter().cycle()) {
        let (mapping, replace) = way();
        under_contention(&cache, mapping.addr, || {
            for _ in 0..12 {
                (0..rng.u32(1..4)).for_each(|_| replace(&mapping));
                cache.deregister(&register_fresh(&cache, &mapping, rng.u64(..)).0);
            }
        });
    }
    assert_fields!(cache.file().cache_stats().unwrap(), count: 0, inuse: 0);
}

fn races_with_exit<F: Fabric>(env: &Env) {
    let footprint = Footprint::of_idle_host();
    let mut rng = env.rng();
    for _ in env.rounds(3) {
        let way = rng.choice(RACING_WAYS).unwrap();
        let victim = Process::spawn(|parent| {
            let fabric = F::new(env);
            let (cache, (mapping, replace)) = (fabric.attach(), way());
            under_contention(&cache, mapping.addr, || {
                parent.barrier();
                loop {
                    replace(&mapping);
                    thread::yield_now();
                }
            });
        });
        victim.channel.barrier();
        thread::sleep(Duration::from_millis(rng.u64(20..200)));
        victim.kill();
        footprint.assert_restored();
    }
}
