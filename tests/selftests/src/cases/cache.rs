// SPDX-License-Identifier: GPL-2.0

//! REG_MEM, DEREG_MEM and EVICT: hits, misses, references, eviction and the counters.

use super::prelude::*;
use crate::fixture::{mapping::Mapping, system::pinned_bytes};
use std::{ops::Deref, sync::Barrier, thread};

pub const TESTS: &[Test] = tests![
    ranges_are_widened_to_pages,
    hit_needs_an_entry_that_contains_the_range,
    hit_needs_identical_access,
    hit_takes_the_lowest_start,
    hit_ignores_the_pd,
    each_file_has_its_own,
    racing_threads_share_an_entry,
    references_are_counted,
    dereg_must_match_its_entry,
    unusable_memory_is_a_fault,
    oversized_range_is_refused,
    longest_idle_makes_room,
    full_cache_refuses,
    invalidation_drops_an_idle_entry,
    invalidation_dooms_a_held_entry,
    doomed_entry_still_takes_room,
    evict_exact,
    evict_range,
    evict_amount,
    evict_refuses_other_types,
    spare_mrs_follow_the_sizes_in_use,
];

/// A quarter of the cache, in pages.
const QUARTER: u64 = MIB / PAGE / 4;

/// A file with a cache of 1 MiB, and more memory than that. Ranges are counted in pages.
struct Cache {
    rank: Rank,
    memory: Mapping,
}

impl Deref for Cache {
    type Target = Rank;

    fn deref(&self) -> &Rank {
        &self.rank
    }
}

impl Cache {
    fn new(env: &Env) -> Self {
        let config = changed(env.new_job(), |job| job.cache_mib = 1);
        let memory = Mapping::private(6 * QUARTER);
        Self {
            rank: Rank::attach(&env.ports[0], &config),
            memory,
        }
    }

    fn at(&self, page: u64) -> u64 {
        self.memory.addr + page * PAGE
    }

    fn try_hold(&self, first: u64, count: u64) -> raw::Result<Mr> {
        register(&self.file, self.at(first), count * PAGE, WRITABLE)
    }

    #[track_caller]
    fn hold(&self, first: u64, count: u64) -> Mr {
        self.try_hold(first, count).unwrap()
    }

    #[track_caller]
    fn idle(&self, first: u64, count: u64) -> Mr {
        let mr = self.hold(first, count);
        self.deregister(&mr);
        mr
    }

    /// Whether the range is a hit. It is cached afterwards either way.
    fn hits(&self, first: u64, count: u64) -> bool {
        let before = self.cache_stats().hit;
        self.idle(first, count);
        self.cache_stats().hit > before
    }
}

fn ranges_are_widened_to_pages(env: &Env) {
    let cache = Cache::new(env);
    let straddling = register(&cache.file, cache.at(1) - 1, 2, WRITABLE).unwrap();
    assert_fields!(cache.cache_stats(), cache_size: 2 * PAGE, limit_cache_size: 1, miss: 1);
    assert_eq!(pinned_bytes(), 2 * PAGE);
    let whole = cache.hold(0, 2);
    assert_fields!(whole, handle: straddling.handle, iova: straddling.iova - (PAGE - 1));
    assert_fields!(whole, lkey: straddling.lkey, rkey: straddling.rkey, iova: cache.at(0));
}

fn hit_needs_an_entry_that_contains_the_range(env: &Env) {
    let cache = Cache::new(env);
    cache.idle(2, 4);
    cache.idle(6, 2);
    assert!(cache.hits(2, 4) && cache.hits(2, 1) && cache.hits(3, 2) && cache.hits(5, 1));
    assert!(!cache.hits(1, 2) && !cache.hits(5, 2) && !cache.hits(0, 9));
    let size = (4 + 2 + 2 + 2 + 9) * PAGE;
    assert_fields!(cache.cache_stats(), hit: 4, miss: 5, count: 5, cache_size: size);
}

fn hit_needs_identical_access(env: &Env) {
    let cache = Cache::new(env);
    let [local, read] = [raw::ACCESS_LOCAL_WRITE, raw::ACCESS_REMOTE_READ];
    let accesses = [WRITABLE | read, WRITABLE, local, read, 0];
    let register_all = || {
        let one = |access| register(&cache.file, cache.at(0), PAGE, IBV_ACCESS_KERNEL | access);
        accesses.map(|access| one(access).unwrap())
    };
    assert_eq!(register_all(), register_all());
    assert_fields!(cache.cache_stats(), miss: 5, hit: 5, count: 5);
}

fn hit_takes_the_lowest_start(env: &Env) {
    let cache = Cache::new(env);
    let [_, lowest, _] = [2, 0, 3].map(|first| cache.idle(first, 4));
    assert_fields!(cache.hold(3, 1), handle: lowest.handle);
}

fn hit_ignores_the_pd(env: &Env) {
    let cache = Cache::new(env);
    let mr = cache.hold(0, 1);
    let input = rv_mem_params_in {
        ibv_pd_handle: 77,
        cmd_fd_int: u32::MAX,
        addr: mr.addr,
        length: mr.length,
        access: mr.access,
        ulen: 8,
        udata: UNMAPPED as _,
        ..Default::default()
    };
    // SAFETY: The range is a mapping of our own.
    assert_fields!(unsafe { cache.file.reg_mem(input) }.unwrap(), mr_handle: mr.handle);
}

fn each_file_has_its_own(env: &Env) {
    let cache = Cache::new(env);
    let sibling = Rank::attach(&cache.port, &cache.config);
    let ours = cache.hold(0, 1);
    assert_errno!(sibling.file.dereg_mem(ours.dereg_params()), EINVAL);
    let theirs = register(&sibling.file, ours.addr, PAGE, WRITABLE).unwrap();
    assert_ne!(theirs.rkey, ours.rkey);
    assert_fields!(sibling.cache_stats(), miss: 1, hit: 0);
}

fn racing_threads_share_an_entry(env: &Env) {
    const THREADS: usize = 4;
    let (cache, start) = (Cache::new(env), Barrier::new(THREADS));
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                start.wait();
                cache.hold(0, QUARTER)
            });
        }
    });
    assert_fields!(cache.cache_stats(), count: 1, miss: 1, hit: 3, max_refcount: 4);
}

fn references_are_counted(env: &Env) {
    let cache = Cache::new(env);
    let [first, second, other] = [cache.hold(0, 2), cache.hold(0, 2), cache.hold(2, 3)];
    cache.deregister(&other);
    cache.deregister(&first);
    assert_fields!(cache.cache_stats(), inuse: 1, inuse_bytes: 2 * PAGE);
    cache.deregister(&second);
    assert_errno!(cache.file.dereg_mem(second.dereg_params()), EINVAL);
    assert_eq!(pinned_bytes(), 5 * PAGE);

    cache.file.evict_amount(0, 1).unwrap();
    let expected = rv_cache_stats_params_out {
        cache_size: 2 * PAGE,
        max_cache_size: 5 * PAGE,
        limit_cache_size: 1,
        count: 1,
        max_count: 2,
        max_inuse: 2,
        max_inuse_bytes: 5 * PAGE,
        max_refcount: 2,
        hit: 1,
        miss: 2,
        evict: 1,
        ..Default::default()
    };
    assert_eq!(cache.cache_stats(), expected);
}

fn dereg_must_match_its_entry(env: &Env) {
    let cache = Cache::new(env);
    let input = cache.hold(1, 2).dereg_params();
    for (what, change) in changes![rv_dereg_params_in:
        |p| p.mr_handle = 0,
        |p| p.mr_handle += 1,
        |p| p.mr_handle ^= 1 << 32,
        |p| p.addr -= 1,
        |p| p.length += 1,
        |p| p.length = u64::MAX,
        |p| p.access ^= raw::ACCESS_REMOTE_READ,
        |p| p.access ^= IBV_ACCESS_KERNEL,
    ] {
        assert_errno!(
            cache.file.dereg_mem(changed(input, change)),
            EINVAL,
            "{what}"
        );
    }
    let part = changed(input, |p| (p.addr, p.length) = (p.addr + 5, 7));
    cache.file.dereg_mem(part).unwrap();
    assert_fields!(cache.cache_stats(), inuse: 0);
}

fn unusable_memory_is_a_fault(env: &Env) {
    let cache = Cache::new(env);
    cache.memory.protect(PAGE, PAGE, libc::PROT_READ);
    cache.memory.protect(3 * PAGE, PAGE, libc::PROT_NONE);
    assert_errno!(register(&cache.file, UNMAPPED, 1, WRITABLE), EFAULT);
    assert_errno!(cache.try_hold(0, 2), EFAULT, "read-only");
    assert_errno!(cache.try_hold(2, 2), EFAULT, "inaccessible");
    assert_fields!(cache.cache_stats(), failed: 3, miss: 0, count: 0);
    assert_errno!(cache.try_hold(0, 0), EFAULT, "empty");
    assert_eq!(pinned_bytes(), 0);
    register(&cache.file, cache.at(0), 2 * PAGE, IBV_ACCESS_KERNEL).unwrap();
}

fn oversized_range_is_refused(env: &Env) {
    let cache = Cache::new(env);
    let (before, most) = (cache.cache_stats(), cache.attached.max_fmr_size);
    for (offset, length) in [(0, most + 1), (1, most)] {
        let result = register(&cache.file, cache.at(0) + offset, length, WRITABLE);
        assert_errno!(result, EINVAL);
    }
    assert_eq!(cache.cache_stats(), before);
}

fn longest_idle_makes_room(env: &Env) {
    let cache = Cache::new(env);
    let held = [0, 1, 2, 3].map(|number| cache.hold(number * QUARTER, QUARTER));
    for number in [2, 0, 3, 1] {
        cache.deregister(&held[number]);
    }
    assert!(cache.hits(0, QUARTER));
    cache.idle(4 * QUARTER, QUARTER + 1);
    assert_fields!(cache.cache_stats(), evict: 2, count: 3, max_cache_size: MIB);
    assert!(cache.hits(0, QUARTER) && cache.hits(QUARTER, QUARTER));
    assert!(!cache.hits(2 * QUARTER, 1) && !cache.hits(3 * QUARTER, 1));
}

fn full_cache_refuses(env: &Env) {
    let cache = Cache::new(env);
    let held = cache.hold(0, 3 * QUARTER);
    cache.idle(3 * QUARTER, 1);
    assert_errno!(cache.try_hold(4 * QUARTER, QUARTER + 1), ENOMEM);
    assert_fields!(cache.cache_stats(), full: 1, failed: 0, miss: 2, evict: 0, count: 2);
    assert_eq!(pinned_bytes(), held.length + PAGE);
    cache.hold(4 * QUARTER, QUARTER);
    assert_fields!(cache.cache_stats(), cache_size: MIB);
}

fn invalidation_drops_an_idle_entry(env: &Env) {
    let cache = Cache::new(env);
    for first in [0, 3, 4, 6] {
        cache.idle(first, 3);
    }
    cache.memory.map_over(3 * PAGE, 3 * PAGE);
    assert_fields!(cache.cache_stats(), remove: 2, evict: 0, count: 2, cache_size: 6 * PAGE);
    wait_until("the pages to be unpinned", || pinned_bytes() == 6 * PAGE);
    assert!(cache.hits(0, 3) && cache.hits(6, 3) && !cache.hits(3, 3));
}

fn invalidation_dooms_a_held_entry(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let old_data = fill(&client.buffer, 1);
    replace_pages(&client.buffer, 0, 1);
    let fresh = client.register(&client.buffer);
    assert_ne!(fresh.handle, client.mr.handle);
    assert_fields!(client.cache_stats(), count: 2, inuse: 2, hit: 0, remove: 0);

    client.post(client.write(server.inbox(), PAGE, 1));
    client.expect_sent();
    server.expect_received();
    assert_holds(&server.buffer, 0, &old_data[..PAGE as usize]);
    client.deregister(&client.mr);
    assert_fields!(client.cache_stats(), count: 1, evict: 1, remove: 0);
    assert_errno!(client.file.post(client.write(server.inbox(), 1, 1)), EINVAL);
}

fn doomed_entry_still_takes_room(env: &Env) {
    let cache = Cache::new(env);
    let doomed = cache.hold(0, 3 * QUARTER);
    cache.memory.map_over(0, PAGE);
    assert_errno!(cache.try_hold(0, 2 * QUARTER), ENOMEM);
    cache.deregister(&doomed);
    cache.hold(0, 2 * QUARTER);
}

fn evict_exact(env: &Env) {
    let cache = Cache::new(env);
    let evict = |addr, length, access| cache.file.evict_exact(addr, length, access);
    cache.idle(0, 3);
    cache.hold(4, 1);
    assert_errno!(evict(cache.at(0), 3 * PAGE + 1, WRITABLE), ENOENT);
    assert_errno!(evict(cache.at(0), PAGE, IBV_ACCESS_KERNEL), ENOENT);
    assert_errno!(evict(cache.at(4), PAGE, WRITABLE), ENOENT, "in use");
    assert_fields!(evict(cache.at(1) + 1, 10, WRITABLE).unwrap(), bytes: 10, count: 1);
    assert_eq!(pinned_bytes(), PAGE);
    assert_fields!(cache.cache_stats(), evict: 1, count: 1);
}

fn evict_range(env: &Env) {
    let cache = Cache::new(env);
    let evict = || cache.file.evict_range(cache.at(2), 4 * PAGE + 1).unwrap();
    for (first, count) in [(0, 2), (1, 2), (6, 3), (7, 3)] {
        cache.idle(first, count);
    }
    cache.hold(4, 1);
    cache.deregister(&register(&cache.file, cache.at(4), PAGE, IBV_ACCESS_KERNEL).unwrap());
    assert_fields!(evict(), bytes: 6 * PAGE, count: 3);
    assert_eq!(pinned_bytes(), 6 * PAGE);
    assert_fields!(evict(), bytes: 0, count: 0);
    assert!(cache.hits(0, 2) && cache.hits(4, 1) && cache.hits(7, 3));
}

fn evict_amount(env: &Env) {
    let cache = Cache::new(env);
    let evict = |bytes, count| cache.file.evict_amount(bytes, count);
    cache.hold(0, 1);
    for size in 2..=8 {
        cache.idle(10 * size, size);
    }
    assert_fields!(evict(0, 0).unwrap(), bytes: 2 * PAGE, count: 1);
    assert_fields!(evict(3 * PAGE + 1, 1).unwrap(), bytes: 7 * PAGE, count: 2);
    assert_fields!(evict(1, 2).unwrap(), bytes: 11 * PAGE, count: 2);
    assert_fields!(evict(u64::MAX, u32::MAX).unwrap(), bytes: 15 * PAGE, count: 2);
    assert_eq!(pinned_bytes(), PAGE);
    assert_errno!(evict(0, 0), ENOENT);
}

fn evict_refuses_other_types(env: &Env) {
    let cache = Cache::new(env);
    cache.idle(0, 1);
    for type_ in [0, 4, 65, 66, 255] {
        let input = rv_evict_params_in {
            type_,
            ..Default::default()
        };
        assert_errno!(cache.file.evict(input), EINVAL, "type {type_}");
    }
    assert_fields!(cache.cache_stats(), count: 1);
}

fn spare_mrs_follow_the_sizes_in_use(env: &Env) {
    let cache = Cache::new(env);
    // On soft-RoCE only MRs that gave peers no access are kept.
    let idle = |first, count| {
        let mr = register(
            &cache.file,
            cache.at(first),
            count * PAGE,
            IBV_ACCESS_KERNEL,
        );
        mr.inspect(|mr| cache.deregister(mr)).unwrap()
    };
    let evict_all = || cache.file.evict_amount(u64::MAX, 0).unwrap();
    for page in 0..4 * QUARTER {
        idle(page, 1);
    }
    assert_fields!(evict_all(), count: 256);

    let first = idle(0, 2);
    evict_all();
    assert_eq!(idle(0, 2).lkey >> 8, first.lkey >> 8, "the MR was not kept");
}
