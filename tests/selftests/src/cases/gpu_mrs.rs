// SPDX-License-Identifier: GPL-2.0

//! MRs of GPU memory, with udmabuf and the system heap for the GPU.

use super::{prelude::*, user_mrs::try_dealloc};
use crate::fixture::{
    calls::{Call, CallInputs, ERRORS, isolated_pages},
    cgroup::Cgroup,
    fabric::{Cache, Fabric, KernelMrs},
    gpu::*,
    system::{KernelLog, Setting, become_user, pinned_bytes, rv_resources},
    user_mrs::{UserMrs, new_pd},
};
use rv::Errno;
use std::os::fd::AsRawFd;

pub const TESTS: &[Test] = tests![
    data_between_udmabuf_and_heap.group(Group::Disruptive),
    handles_of_the_two_caches_differ.group(Group::Disruptive),
    user_mr_carries_data.group(Group::Disruptive),
    user_pd_is_free_after_close.group(Group::Disruptive),
    new_allocation_at_the_same_address.group(Group::Disruptive),
    eviction_kills_the_key.group(Group::Disruptive),
    longest_idle_makes_room.group(Group::Disruptive),
    bad_input_leaks_nothing.group(Group::Disruptive),
    every_field.group(Group::Disruptive),
    read_only_descriptor.group(Group::Disruptive),
    limit_for_each_user.group(Group::Disruptive),
    both_caches_make_way_in_a_cgroup.group(Group::Disruptive),
    device_removal_unpins.group(Group::Disruptive),
];

/// Writes all of `source` to `target`.
#[track_caller]
fn send(Pair { server, client }: &Pair, source: &Mr, target: &Mr) {
    let target = server.target(target).slice(0..source.length).unwrap();
    client.post(client.write_params(client.conn, source, target, 1));
    client.expect_sent();
    server.expect_received();
}

fn data_between_udmabuf_and_heap(env: &Env) {
    const LEN: u64 = 17 * PAGE + 5;
    let pair = gpu_pair(&env.ports, &env.new_job());
    let Pair { server, client } = &pair;
    let pinned = pinned_bytes();
    // The heap makes this of pieces of several sizes.
    let (udmabuf, heap) = (Allocation::udmabuf(40), Allocation::from_heap(40));
    for (seed, from, to) in [(1, &udmabuf, &heap), (2, &heap, &udmabuf)] {
        let (data, mut expected) = (from.view.fill(seed, from.len), to.view.fill(9, to.len));
        let (start, end) = (3 * PAGE + 100, 20 * PAGE + 7);
        let source = reg_mem(&client.file, from.kernel_mr(start, LEN)).unwrap();
        let target = reg_mem(&server.file, to.kernel_mr(end, LEN)).unwrap();
        assert_eq!(target.iova, to.base + end);
        send(&pair, &source, &target);
        expected[end as usize..][..LEN as usize]
            .copy_from_slice(&data[start as usize..][..LEN as usize]);
        to.assert_holds(0, &expected);
    }
    client.send_checked(server, 2);
    assert_fields!(
        gpu_stats(&client.file),
        miss: 2, miss_reg: 2, count_reg: 2, inuse: 2, inuse_reg: 2, cache_size_reg: 36 * PAGE,
        max_cache_size_reg: 36 * PAGE, max_count_reg: 2, max_refcount_reg: 2,
        gpu_post_write: 2, gpu_post_write_bytes: 2 * LEN,
        post_write: 3, post_write_bytes: 2 * LEN + 777,
    );
    assert_fields!(client.cache_stats(), miss: 1);
    assert_eq!(pinned_bytes(), pinned);
    drop(pair);
    assert_eq!([udmabuf, heap].map(|it| it.other_references()), [0, 0]);
}

/// Both MRs are the first of their caches, and have the same addresses.
fn handles_of_the_two_caches_differ(env: &Env) {
    let Pair { server, client } = &gpu_pair(&env.ports, &env.new_job());
    let mut allocation = Allocation::udmabuf(End::BUFFER_PAGES);
    allocation.base = client.mr.addr;
    let (host, gpu) = (client.mr, allocation.register(&client.file).unwrap());
    let data = [fill(&client.buffer, 1), allocation.view.fill(2, PAGE)];

    let writes = [(host, 0), (gpu, 64)].map(|(mr, offset)| rv_batch_write {
        mr_handle: mr.handle,
        length: 64,
        ..client.batch_write(server.inbox().slice(offset..128).unwrap(), 0)
    });
    assert_eq!(client.post_batch(&writes).unwrap().0, 2);
    for _ in writes {
        client.expect_sent();
        server.expect_received();
    }
    assert_holds(
        &server.buffer,
        0,
        &[&data[0][..64], &data[1][..64]].concat(),
    );

    for (mr, handle) in [(host, gpu.handle), (gpu, host.handle)] {
        let mixed = Mr { handle, ..mr };
        assert_errno!(client.file.dereg_mem(mixed.dereg_params()), EINVAL);
        let write = client.write_params(client.conn, &mixed, server.inbox(), 0);
        assert_errno!(client.file.post(write), EINVAL);
    }
    assert_fields!(gpu_stats(&client.file), post_write: 2, gpu_post_write_bytes: 64);
    // What happens to the process's pages there means nothing to the GPU's.
    replace_pages(&client.buffer, 0, 1);
    assert_eq!(allocation.register(&client.file), Ok(gpu));
}

fn user_mr_carries_data(env: &Env) {
    let fabric = UserMrs::new(env);
    for mode in [RV_RDMA_MODE_USER, RV_RDMA_MODE_KERNEL] {
        let file = attach_gpu(&env.ports[0], &env.new_job(), mode, 0);
        let allocation = Allocation::udmabuf(3);
        let mr = reg_mem(&file, allocation.user_mr(&fabric.pd)).unwrap();
        let data = allocation.view.fill(1, allocation.len);
        assert!(fabric.attach().send(&mr) == data);
        let data = pattern(2, allocation.len as usize);
        assert!(fabric.write_into(&mr, &data));
        allocation.assert_holds(0, &data);

        file.dereg_mem(mr.dereg_params()).unwrap();
        assert_eq!(reg_mem(&file, allocation.user_mr(&fabric.pd)), Ok(mr));
        drop(file);
        assert!(!fabric.write_into(&mr, &[0xee; 64]));
        allocation.assert_holds(0, &data);
    }
    let Pair { server, client } = &gpu_pair(&env.ports, &env.new_job());
    let allocation = Allocation::udmabuf(End::BUFFER_PAGES);
    // The PD is on the server's device, which on InfiniBand is not the client's.
    let mr = reg_mem(&server.file, allocation.user_mr(&fabric.pd)).unwrap();
    let write = server.write_params(server.conn, &mr, client.inbox(), 0);
    assert_errno!(server.file.post(write), EINVAL);
}

fn user_pd_is_free_after_close(env: &Env) {
    let (port, cqs) = (&env.ports[0], rv_resources("cq"));
    let file = attach_gpu(port, &env.new_job(), RV_RDMA_MODE_USER, 0);
    let allocations = [(); 2].map(|()| Allocation::udmabuf(1));
    let context = new_pd(port).context().clone();
    let pds = allocations.each_ref().map(|allocation| {
        let pd = context.alloc_pd().unwrap();
        reg_mem(&file, allocation.user_mr(&pd)).unwrap();
        try_dealloc(pd).expect_err("the PD has an MR")
    });
    let mut nowhere = allocations[0].successor().user_mr(&pds[0]);
    nowhere.ibv_pd_handle = u32::MAX;
    assert_errno!(reg_mem(&file, nowhere), EINVAL);
    drop(file);
    assert!(pds.into_iter().all(|pd| try_dealloc(pd).is_ok()));
    assert!(rv_resources("cq") <= cqs);
}

fn new_allocation_at_the_same_address(env: &Env) {
    let pair = gpu_pair(&env.ports, &env.new_job());
    let Pair { server, client } = &pair;
    let sends = |mr: &Mr, data: &[u8]| {
        send(&pair, mr, &server.mr);
        assert_holds(&server.buffer, 0, data);
    };
    let first = Allocation::udmabuf(2);
    let (second, third) = (first.successor(), first.successor());
    let data = [&first, &second, &third].map(|it| it.view.fill(it.id, it.len));
    let idle = first.cache(&client.file);

    // A hit does not look at the descriptor.
    let mut part = first.kernel_mr(PAGE + 1, 1);
    part.ipc_handle = u32::MAX;
    let hit = reg_mem(&client.file, part).unwrap();
    assert_fields!(hit, handle: idle.handle, rkey: idle.rkey, iova: part.addr);
    client.deregister(&hit);
    part.alloc_id = second.id;
    assert_errno!(reg_mem(&client.file, part), EINVAL);
    assert_fields!(gpu_stats(&client.file), hit: 1, hit_reg: 1, count: 1, failed_pin: 1);

    let held = second.register(&client.file).unwrap();
    sends(&held, &data[1]);
    assert_eq!(first.other_references(), 0);
    assert_fields!(gpu_stats(&client.file), remove: 1, remove_reg: 1, count: 1, inval_mr: 0);

    sends(&third.register(&client.file).unwrap(), &data[2]);
    sends(&held, &data[1]);
    assert_fields!(gpu_stats(&client.file), count: 2, inval_mr: 1);
    client.deregister(&held);
    wait_until("the release", || second.other_references() == 0);
    assert_fields!(gpu_stats(&client.file), count: 1, miss_reg: 3);
}

fn eviction_kills_the_key(env: &Env) {
    type Evict = fn(&raw::File, &Mr) -> raw::Result<rv_evict_params_out>;
    let ways: [Evict; 3] = [
        |file, mr| file.evict_exact(mr.addr, mr.length, mr.access),
        |file, mr| file.gpu_evict_range(mr.addr, 1),
        |file, _| file.gpu_evict_amount(0, 1),
    ];
    let fabric = KernelMrs(gpu_pair(&env.ports, &env.new_job()));
    let (file, allocation) = (&fabric.0.server.file, Allocation::from_heap(1));
    for (evict, seed) in ways.into_iter().zip(1..) {
        let (mr, data) = (allocation.register(file).unwrap(), pattern(seed, 64));
        assert!(fabric.write_into(&mr, &data));
        assert_eq!(evict(file, &mr).map_or(0, |it| it.count), 0);
        file.dereg_mem(mr.dereg_params()).unwrap();
        assert_fields!(file.evict_range(0, u64::MAX).unwrap(), count: 0);

        assert_fields!(evict(file, &mr).unwrap(), count: 1, bytes: PAGE);
        assert_eq!(allocation.other_references(), 0);
        assert!(!fabric.write_into(&mr, &[0xee; 64]), "the key still works");
        allocation.assert_holds(0, &data);
    }
    assert_fields!(gpu_stats(file), evict: 3, evict_reg: 3, count: 0, cache_size: 0);
}

fn longest_idle_makes_room(env: &Env) {
    let (file, allocation) = (gpu_file(env, 1), Allocation::udmabuf(3 * MIB / 2 / PAGE));
    let half = |number| reg_mem(&file, allocation.kernel_mr(number * MIB / 2, MIB / 2));
    let [first, second] = [0, 1].map(|number| half(number).unwrap());
    assert_errno!(half(2), ENOMEM);
    for mr in [second, first] {
        file.dereg_mem(mr.dereg_params()).unwrap();
    }
    half(2).unwrap();
    assert_eq!(half(0), Ok(first));
    assert_fields!(
        gpu_stats(&file),
        full: 1, full_reg: 1, evict_reg: 1, cache_size: MIB, max_cache_size: MIB,
    );
}

fn bad_input_leaks_nothing(env: &Env) {
    let (file, allocation) = (open_gpu(), Allocation::udmabuf(2));
    let mut params = attach_params(env);
    params.gpu_cache_size = u32::MAX;
    let most = file.attach_gpu(params).unwrap().max_fmr_size;
    let valid = allocation.kernel_mr(0, allocation.len);
    for (what, change) in changes![rv_mem_params_in:
        |p| p.ipc_handle = 0,
        |p| p.base_addr += PAGE,
        |p| (p.addr, p.base_addr) = (0, 0),
        |p| p.access |= 1 << 4,
        |p| p.access &= !raw::ACCESS_LOCAL_WRITE,
        // These count as failures to pin.
        |p| p.ipc_handle = 2,
        |p| p.ipc_handle = 999,
        |p| p.length += 1,
        |p| p.base_addr -= PAGE,
        |p| (p.base_addr, p.length) = (p.base_addr - 1, 1),
        |p| (p.addr, p.base_addr, p.length) = (!0xfff, !0xfff, 1),
    ] {
        assert_errno!(reg_mem(&file, changed(valid, change)), EINVAL, "{what}");
    }
    assert_errno!(reg_mem(&file, allocation.kernel_mr(0, most + 1)), EINVAL);
    assert_errno!(reg_mem(&file, allocation.kernel_mr(0, 0)), EFAULT);
    // SAFETY: No Rust value is in the dma-buf.
    unsafe {
        assert_errno!(file.reg_mem_r4(valid), EINVAL);
        assert_errno!(file.reg_mem_r1(valid), EINVAL);
    }
    let child = Process::spawn(|_| assert_errno!(reg_mem(&file, valid), EINVAL));
    child.join();
    assert_fields!(gpu_stats(&file), count: 0, miss: 0, failed_pin: 6, failed_reg: 0);
    assert_eq!(allocation.other_references(), 0);
    reg_mem(&file, valid).unwrap();
}

fn every_field(env: &Env) {
    let (file, allocation) = (gpu_file(env, 1), Allocation::udmabuf(2));
    let with = CallInputs {
        port: &env.ports[0],
        peer: env.ports[1].as_peer(),
        config: &env.new_job(),
        handle: 0,
        mr: allocation.cache(&file),
        user_pd: (0, 0),
        gpu: Some(&allocation),
        target: RemoteBuffer {
            address: 0,
            len: 0,
            key: 0,
            rank: 0,
        },
        scratch: &isolated_pages(0, 2),
    };
    for command in [RV_IOCTL_REG_MEM, RV_IOCTL_GPU_PIN_MMAP] {
        let valid = Call::new(command, &with);
        valid.clone().issue(&file, with.scratch).unwrap();
        for field in &valid.fields {
            for value in field.extremes() {
                let mut call = valid.clone();
                call.set(field, value);
                let is_expected = match call.issue(&file, with.scratch) {
                    Ok(_) => !field.bounded || value != field.max(),
                    Err(errno) => ERRORS.contains(&errno),
                };
                assert!(is_expected, "{command:#x}: {} = {value:#x}", field.name);
            }
        }
    }
    drop(file);
    assert_eq!(allocation.other_references(), 0);
}

fn read_only_descriptor(env: &Env) {
    let pair = gpu_pair(&env.ports, &env.new_job());
    let Pair { server, client } = &pair;
    let (names, read_only) = (Allocation::udmabuf(1), heap_buffer(1, libc::O_RDONLY));
    let (ipc_handle, pd) = (read_only.as_raw_fd() as u32, new_pd(&client.port));
    let register = |mut input: rv_mem_params_in| {
        input.ipc_handle = ipc_handle;
        reg_mem(&client.file, input)
    };
    let source = register(changed(names.kernel_mr(0, PAGE), |p| p.access &= !3)).unwrap();
    fill(&server.buffer, 1);
    send(&pair, &source, &server.mr);
    assert_holds(&server.buffer, 0, &[0; PAGE as usize]);

    assert_errno!(register(names.kernel_mr(0, PAGE)), EACCES);
    assert_errno!(register(names.user_mr(&pd)), EACCES);
    let mapping = rv_gpu_mem_params_in {
        ipc_handle,
        ..names.mapping()
    };
    assert_errno!(client.file.gpu_pin_mmap(mapping), EACCES);
}

fn limit_for_each_user(env: &Env) {
    let _limit = Setting::new("/sys/module/rv/parameters/gpu_user_limit", "2");
    let mut log = KernelLog::follow();
    let [a, b, c] = &[(); 3].map(|()| Allocation::udmabuf(MIB / PAGE));
    let too_large = Allocation::udmabuf(2 * MIB / PAGE + 1);
    let (one, other) = (gpu_file(env, 0), gpu_file(env, 0));
    let page = |file, of: &Allocation, number| reg_mem(file, of.kernel_mr(number * PAGE, PAGE));

    // A buffer counts in full, and once, however little or often it is registered.
    let in_a = [0, 1, 2].map(|number| page(&one, a, number).unwrap());
    page(&other, b, 0).unwrap();
    assert_errno!(page(&other, c, 0), ENOMEM);
    assert!(log.lines().iter().any(|it| it.contains("gpu_user_limit")));
    let mapped = c.map(&one);
    let stranger = Process::spawn(|_| {
        become_user(1);
        c.register(&gpu_file(env, 0)).unwrap();
    });
    stranger.join();

    for mr in in_a {
        one.dereg_mem(mr.dereg_params()).unwrap();
    }
    assert_errno!(page(&other, &too_large, 0), ENOMEM);
    assert_fields!(gpu_stats(&one), count_reg: 3);
    page(&other, c, 0).unwrap();
    assert_fields!(gpu_stats(&one), count_reg: 0, evict_reg: 3, count_mmap: 1);
    assert_eq!(
        (a.other_references(), c.other_mappings()),
        (0, vec![mapped])
    );
}

fn both_caches_make_way_in_a_cgroup(env: &Env) {
    let (cgroup, port) = (Cgroup::enter("rdma"), &env.ports[0]);
    let (file, allocation, buffer) = (gpu_file(env, 0), Allocation::udmabuf(1), pages(1));
    cgroup.allow_objects(port, cgroup.objects(port) + 1);
    allocation.cache(&file);
    let host = register(&file, address(&buffer), PAGE, WRITABLE).unwrap();
    assert_fields!(gpu_stats(&file), count: 0, evict: 1);
    assert_eq!(allocation.register(&file), Err(Errno::ENOMEM));
    assert_eq!(allocation.other_references(), 0);
    file.dereg_mem(host.dereg_params()).unwrap();
    allocation.register(&file).unwrap();
    assert_fields!(gpu_stats(&file), count: 1, failed_reg: 1);
}

fn device_removal_unpins(env: &Env) {
    let spare = SpareDevice::add();
    let (port, allocation) = (&spare.ports[0], Allocation::udmabuf(1));
    let file = attach_gpu(port, &env.new_job(), RV_RDMA_MODE_KERNEL, 0);
    let pd = new_pd(port);
    allocation.register(&file).unwrap();
    reg_mem(&file, allocation.user_mr(&pd)).unwrap();
    let mapped = allocation.map(&file);
    // The module keeps the PD and its file until the device goes.
    drop(pd);
    spare.remove();

    // The process may be copying through the mapping.
    assert_eq!(allocation.other_mappings(), [mapped]);
    assert_eq!(allocation.other_references(), 1);
    assert_errno!(allocation.register(&file), ENXIO);
    assert_errno!(file.gpu_pin_mmap(allocation.mapping()), EINVAL);
    assert_eq!(gpu_stats(&file), Default::default());
}
