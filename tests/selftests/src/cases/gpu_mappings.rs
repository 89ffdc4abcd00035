// SPDX-License-Identifier: GPL-2.0

//! GPU_PIN_MMAP.

use super::prelude::*;
use crate::fixture::{gpu::*, mapping::Mapping};
use std::mem::ManuallyDrop;

pub const TESTS: &[Test] = tests![
    reach_the_allocation.group(Group::Disruptive),
    go_with_their_entry.group(Group::Disruptive),
    share_the_cache_with_mrs.group(Group::Disruptive),
    are_limited_in_number.group(Group::Disruptive),
    follow_the_allocation_id.group(Group::Disruptive),
    leave_alone_what_replaced_them.group(Group::Disruptive),
    bad_input_maps_nothing.group(Group::Disruptive),
];

/// What PSM3's sockets back end has.
fn gpu_only_file(env: &Env) -> raw::File {
    attach_gpu(&env.ports[0], &env.new_job(), RV_RDMA_MODE_GPU_ONLY, 0)
}

/// A mapping of the module's, which the test does not unmap unasked.
fn map(file: &raw::File, allocation: &Allocation) -> ManuallyDrop<Mapping> {
    let (addr, len) = (allocation.map(file), allocation.len);
    ManuallyDrop::new(Mapping { addr, len })
}

fn reach_the_allocation(env: &Env) {
    let file = gpu_only_file(env);
    for allocation in [Allocation::udmabuf(5), Allocation::from_heap(5)] {
        let (data, mapping) = (allocation.view.fill(1, 5 * PAGE), map(&file, &allocation));
        assert!(mapping.read(0, mapping.len) == data);
        allocation.assert_holds(0, &mapping.fill(2, mapping.len));

        let mut part = allocation.mapping();
        (part.gpu_buf_addr, part.gpu_buf_size) = (allocation.base + PAGE + 3, 1);
        let found = file.gpu_pin_mmap(part).unwrap();
        assert_fields!(found, host_buf_addr: mapping.addr + PAGE + 3, phys_addr: 0);
        // Dropping its pages, as an exporter does to move a buffer, leaves the mapping.
        let _ = mapping.advise(0, mapping.len, libc::MADV_DONTNEED);
        assert_eq!(allocation.map(&file), mapping.addr);
    }
    assert_fields!(
        gpu_stats(&file),
        miss: 2, miss_mmap: 2, miss_reg: 0, hit: 4, hit_mmap: 4, hit_reg: 0, count_mmap: 2,
        max_count_mmap: 2, cache_size_mmap: 10 * PAGE, max_cache_size_reg: 0, max_inuse: 0,
    );
}

fn go_with_their_entry(env: &Env) {
    type Evict = fn(&raw::File, &Allocation) -> raw::Result<rv_evict_params_out>;
    let ways: [Evict; 3] = [
        |file, it| file.evict_exact(it.base, it.len, GPU_USER),
        |file, it| file.gpu_evict_range(it.base + PAGE, 1),
        |file, _| file.gpu_evict_amount(1, 0),
    ];
    let (file, allocation) = (gpu_only_file(env), Allocation::udmabuf(2));
    for evict in ways {
        assert_eq!([allocation.map(&file)], *allocation.other_mappings());
        assert_fields!(evict(&file, &allocation).unwrap(), count: 1, bytes: 2 * PAGE);
        assert_eq!(allocation.other_references(), 0);
    }
    assert_fields!(gpu_stats(&file), evict_mmap: 3, evict_reg: 0, remove: 0, count: 0);
    allocation.map(&file);
    drop(file);
    assert_eq!(allocation.other_references(), 0);
}

fn share_the_cache_with_mrs(env: &Env) {
    let file = gpu_file(env, 1);
    let [a, b, c] = &[(); 3].map(|()| Allocation::udmabuf(MIB / 2 / PAGE));
    let mapped = a.map(&file);
    b.cache(&file);
    // A hit makes it the younger.
    assert_eq!(a.map(&file), mapped);
    c.register(&file).unwrap();
    assert_eq!(
        (a.other_mappings(), b.other_references()),
        (vec![mapped], 0)
    );
    b.register(&file).unwrap();
    assert_eq!(a.other_references(), 0);

    // An MR of the same range is no mapping, whatever the access word.
    let same = changed(b.mapping(), |p| p.access = GPU_KERNEL);
    assert_errno!(file.gpu_pin_mmap(same), ENOMEM);
    assert_eq!(b.other_mappings(), []);
    assert_fields!(
        gpu_stats(&file),
        evict_reg: 1, evict_mmap: 1, full_mmap: 1, full_reg: 0, max_count: 2, max_count_mmap: 1,
    );
}

fn are_limited_in_number(env: &Env) {
    let (file, mut allocation) = (gpu_file(env, 0), Allocation::udmabuf(1));
    allocation.cache(&file);
    for _ in 0..1026 {
        allocation.base += PAGE;
        allocation.map(&file);
    }
    assert_eq!(allocation.other_mappings().len(), 1024);
    assert_fields!(gpu_stats(&file), max_count_mmap: 1024, evict_mmap: 2, count_reg: 1);
}

fn follow_the_allocation_id(env: &Env) {
    let (file, first) = (gpu_file(env, 0), Allocation::udmabuf(1));
    let second = first.successor();
    first.map(&file);
    first.cache(&file);
    let data = second.view.fill(1, PAGE);
    assert!(map(&file, &second).read(0, PAGE) == data);
    assert_eq!(first.other_references(), 0);
    assert_fields!(gpu_stats(&file), remove_mmap: 1, remove_reg: 1, count: 1);
}

fn leave_alone_what_replaced_them(env: &Env) {
    let (file, allocation) = (gpu_only_file(env), Allocation::udmabuf(2));
    let replaced = ManuallyDrop::into_inner(map(&file, &allocation));
    replaced.map_over(0, replaced.len);
    let (own, data) = (replaced.fill(1, PAGE), allocation.view.fill(2, PAGE));

    assert!(map(&file, &allocation).read(0, PAGE) == data);
    assert_fields!(gpu_stats(&file), miss_mmap: 2, remove_mmap: 1, count: 1);
    file.gpu_evict_range(0, u64::MAX).unwrap();
    drop(file);
    assert!(replaced.read(0, PAGE) == own);
}

fn bad_input_maps_nothing(env: &Env) {
    let (file, allocation) = (gpu_only_file(env), Allocation::udmabuf(2));
    let mut valid = allocation.mapping();
    for (what, change) in changes![rv_gpu_mem_params_in:
        |p| p.gpu_buf_size = 0,
        |p| p.gpu_buf_size = u64::MAX,
        |p| p.gpu_buf_size += 1,
        |p| p.access &= !IBV_ACCESS_IS_GPU_ADDR,
        |p| p.ipc_handle = 0,
        |p| p.ipc_handle = 2,
        |p| p.ipc_handle = 999,
    ] {
        assert_errno!(file.gpu_pin_mmap(changed(valid, change)), EINVAL, "{what}");
    }
    let plain = Rank::attach(&env.ports[0], &env.new_job());
    assert_errno!(plain.file.gpu_pin_mmap(valid), EINVAL);
    assert_errno!(open_gpu().gpu_pin_mmap(valid), EINVAL);
    Process::spawn(|_| assert_errno!(file.gpu_pin_mmap(valid), EINVAL)).join();
    // SAFETY: The command's type is a prefix of this one.
    let old = unsafe { file.ioctl(RV_IOCTL_GPU_PIN_MMAP_R0, (&raw mut valid).cast()) };
    assert_errno!(old, EINVAL);
    assert_eq!(allocation.other_references(), 0);
    assert_fields!(gpu_stats(&file), count: 0, failed_pin: 3);
}
