// SPDX-License-Identifier: GPL-2.0

//! A key is worth nothing once its entry has gone.

use super::prelude::*;
use crate::fixture::fabric::{Cache, Fabric, fabric_tests};
use rv::Buffer;
use std::collections::HashSet;

fabric_tests![after_eviction, after_close, after_the_mr_is_reused];

/// Registers a buffer, and shows that its key works.
#[track_caller]
pub fn expose(fabric: &impl Fabric, cache: &impl Cache, buffer: &Buffer) -> Mr {
    let mr = cache.register(address(buffer), PAGE).unwrap();
    let data = pattern(mr.rkey.into(), PAGE as usize);
    assert!(fabric.write_into(&mr, &data));
    assert_holds(buffer, 0, &data);
    mr
}

#[track_caller]
pub fn assert_dead(fabric: &impl Fabric, mr: &Mr, buffer: &Buffer) {
    let before = buffer.to_vec();
    assert!(!fabric.write_into(mr, &[0xee; 64]), "the key still works");
    assert_holds(buffer, 0, &before);
}

fn after_eviction<F: Fabric>(env: &Env) {
    type Evict = fn(&raw::File, &Mr) -> raw::Result<rv_evict_params_out>;
    let ways: [Evict; 3] = [
        |file, mr| file.evict_exact(mr.addr, mr.length, mr.access),
        |file, mr| file.evict_range(mr.addr, mr.length),
        |file, _| file.evict_amount(0, 1),
    ];
    let fabric = F::new(env);
    let (cache, buffer) = (fabric.attach(), pages(1));
    for evict in ways {
        let mr = expose(&fabric, &cache, &buffer);
        cache.deregister(&mr);
        assert_fields!(evict(cache.file(), &mr).unwrap(), count: 1);
        assert_dead(&fabric, &mr, &buffer);
    }
}

fn after_close<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let (cache, buffers) = (fabric.attach(), [pages(1), pages(1)]);
    let [idle, held] = buffers.each_ref().map(|it| expose(&fabric, &cache, it));
    cache.deregister(&idle);
    drop(cache);
    assert_dead(&fabric, &idle, &buffers[0]);
    assert_dead(&fabric, &held, &buffers[1]);
}

/// Only eight bits of a pooled MR's key vary, so this reuses one more often than they can count.
fn after_the_mr_is_reused<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let (cache, buffer) = (fabric.attach(), pages(1));
    let discard = |mr: Mr| {
        cache.deregister(&mr);
        cache.file().evict_range(mr.addr, PAGE).unwrap();
        mr
    };
    // On soft-RoCE only MRs that gave peers no access go back to the pool.
    let cycle = || discard(cache.register_with(address(&buffer), PAGE, 0).unwrap());

    let mut dead = vec![discard(expose(&fabric, &cache, &buffer)), cycle()];
    let heir = expose(&fabric, &cache, &buffer);
    dead.iter().for_each(|mr| assert_dead(&fabric, mr, &buffer));
    dead.push(discard(heir));

    dead.extend((0..260).map(|_| cycle()));
    let keys: HashSet<u32> = dead.iter().map(|mr| mr.rkey).collect();
    assert_eq!(keys.len(), dead.len(), "a key was given out twice");
}
