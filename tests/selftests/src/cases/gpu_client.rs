// SPDX-License-Identifier: GPL-2.0

//! GPU memory through the safe interface of the client crate.

use super::{
    client::{Node, connect},
    prelude::*,
};
use rv::{Buffer, Endpoint, Errno, GpuMemory, Module, Status, Write};
use std::fs::File;

pub const TESTS: &[Test] = tests![
    write_goes_from_one_range_to_another.group(Group::Disruptive),
    eviction_revokes_a_key.group(Group::Disruptive),
    bad_memory_is_refused.group(Group::Disruptive),
];

const CACHE_MIB: u32 = 32;

fn nodes(env: &Env) -> [Node; 2] {
    let config = env.new_job();
    connect([0, 1].map(|i| Endpoint::open_with_gpu(&env.ports[i], &config, CACHE_MIB).unwrap()))
}

/// Three pages, and a view of them.
fn allocate() -> (GpuMemory, Buffer) {
    let Udmabuf { fd, memory } = Udmabuf::new(3 * PAGE as usize).unwrap();
    (GpuMemory::new(fd).unwrap(), memory)
}

fn write_goes_from_one_range_to_another(env: &Env) {
    let [sender, receiver] = &nodes(env);
    let [(source, source_view), (target, target_view)] = [allocate(), allocate()];
    let data = fill(&source_view, 1);
    let registration = sender.endpoint.register_gpu(&source, 5000..10_000).unwrap();
    let exposed = receiver.endpoint.expose_gpu(&target, 100..5100).unwrap();
    let write = Write::new(&sender.connection, &registration, exposed.remote());
    sender.endpoint.post(&write).unwrap();
    assert_eq!(sender.status(), Status::SUCCESS);
    receiver.event();
    assert_holds(
        &target_view,
        99,
        &[&[0], &data[5000..10_000], &[0]].concat(),
    );

    let counters = sender.endpoint.gpu_cache_counters().unwrap();
    assert_fields!(counters, writes: 1, bytes_posted: 5000);
    assert_fields!(counters.cache, misses: 1, limit_bytes: u64::from(CACHE_MIB) * MIB);
    let caches = Module::open().unwrap().snapshot().unwrap().gpu_caches;
    let ours = |cache: &&rv::snapshot::GpuCache| cache.pid == Some(std::process::id());
    let writes = caches
        .iter()
        .filter(ours)
        .map(|cache| cache.counters.writes);
    assert_eq!((writes.clone().count(), writes.sum()), (2, 1));
}

fn eviction_revokes_a_key(env: &Env) {
    let [sender, receiver] = &nodes(env);
    let [(source, source_view), (target, target_view)] = [allocate(), allocate()];
    fill(&source_view, 1);
    let exposed = receiver.endpoint.expose_gpu(&target, 0..PAGE).unwrap();
    let remote = exposed.remote();
    assert_eq!(receiver.endpoint.evict_gpu(&target), Ok(0));
    drop(exposed);
    assert_eq!(receiver.endpoint.evict_gpu(&source), Ok(0));
    assert_eq!(receiver.endpoint.evict_gpu(&target), Ok(1));

    let registration = sender.endpoint.register_gpu(&source, 0..PAGE).unwrap();
    let write = Write::new(&sender.connection, &registration, remote);
    sender.endpoint.post(&write).unwrap();
    assert_ne!(sender.status(), Status::SUCCESS);
    assert_holds(&target_view, 0, &[0; PAGE as usize]);
}

fn bad_memory_is_refused(env: &Env) {
    let (port, config) = (&env.ports[0], env.new_job());
    let with_gpu = Endpoint::open_with_gpu(port, &config, 0).unwrap();
    let without = Endpoint::open(port, &config).unwrap();
    let (memory, _) = allocate();
    let ordinary_file = GpuMemory::new(File::open("/proc/self/exe").unwrap().into()).unwrap();
    for (endpoint, memory, range) in [
        (&without, &memory, 0..PAGE),
        (&with_gpu, &memory, PAGE..3 * PAGE + 1),
        (&with_gpu, &ordinary_file, 0..PAGE),
    ] {
        let error = endpoint.register_gpu(memory, range).err();
        assert_eq!(error.map(|error| error.errno()), Some(Errno::EINVAL));
    }
}
