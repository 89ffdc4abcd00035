// SPDX-License-Identifier: GPL-2.0

//! Getting a GPU cache: versions, modes and parameters, and what a file without one is told.

use super::prelude::*;
use crate::fixture::{gpu::*, system::Setting};
use rv::status::Series;

pub const TESTS: &[Test] = tests![
    version_is_checked_only_with_a_gpu_bit,
    cache_needs_version_1_3,
    kernel_and_user_mode,
    gpu_only_mode,
    commands_need_a_gpu_cache,
    status_shows_each_gpu_cache,
    parameters_give_the_sizes.group(Group::Disruptive),
];

/// Names no dma-buf, but is well-formed.
fn registration() -> rv_mem_params_in {
    rv_mem_params_in {
        addr: MIB,
        length: PAGE,
        access: GPU_KERNEL,
        ..Default::default()
    }
    .with_allocation(1, 0, 0)
}

fn declare(file: &raw::File, capability: u64, minor: u16) -> raw::Result<rv_capability_params> {
    let params = rv_capability_params {
        major_rev: 1,
        minor_rev: 6,
        capability,
        ..Default::default()
    };
    file.capability(params.with_gpu_version(1, minor))
}

fn version_is_checked_only_with_a_gpu_bit(_: &Env) {
    let file = raw::File::open().unwrap();
    for bit in 61..64 {
        assert_errno!(declare(&file, 1 << bit, 1), EINVAL);
    }
    let answers = [
        declare(&file, 0, 1),
        declare(&file, 0b110 << 61, 2),
        file.query_r2(),
    ];
    for answer in answers.map(Result::unwrap) {
        assert_fields!(answer, gpu_major_rev: 1, gpu_minor_rev: 5);
        assert_eq!(answer.capability >> 61, 0b101, "never NVIDIA's bit");
    }
}

fn cache_needs_version_1_3(env: &Env) {
    let (file, params) = (open(), attach_params(env));
    assert_errno!(file.attach_gpu(params), EINVAL);
    declare(&file, 0, 5).unwrap();
    assert_errno!(file.attach_gpu(params), EINVAL);
    declare(&file, raw::CAP_DMA_BUF_GPU, 2).unwrap();
    assert_errno!(file.attach_gpu(params), EINVAL);
    declare(&file, raw::CAP_DMA_BUF_GPU, 3).unwrap();
    file.query_r2().unwrap();
    assert_errno!(file.attach_gpu(params), EINVAL);
    declare(&file, raw::CAP_DMA_BUF_GPU, 3).unwrap();
    file.attach_gpu(params).unwrap();
}

fn kernel_and_user_mode(env: &Env) {
    let mut params = attach_params(env);
    (params.mr_cache_size, params.gpu_cache_size) = (3, 7);
    // PSM3 with a GPU but no GPUDirect reads the short output.
    params.rdma_mode = 0x21;
    let plain = open_gpu().attach(params).unwrap();
    assert_ne!(plain.max_fmr_size, 0);

    for (mode, rv_index, q_depth) in [(0xe1, 0, params.q_depth), (0xe0, 0xffff, 0)] {
        params.rdma_mode = mode;
        let file = open_gpu();
        assert_errno!(file.attach_gpu(changed(params, |p| p.port_num = 0)), EINVAL);
        assert_fields!(
            file.attach_gpu(params).unwrap(),
            rv_index: rv_index, mr_cache_size: 3, q_depth: q_depth, gpu_cache_size: 7, resv: 0,
            max_fmr_size: plain.max_fmr_size,
        );
        assert_fields!(gpu_stats(&file), limit_cache_size: 7);
        assert_fields!(file.cache_stats().unwrap(), limit_cache_size: 3);
    }
    params.rdma_mode = 3;
    assert_errno!(open_gpu().attach_gpu(params), EINVAL);
}

fn gpu_only_mode(env: &Env) {
    let (file, buffer) = (open_gpu(), pages(1));
    let mut params = rv_attach_params_in {
        rdma_mode: RV_RDMA_MODE_GPU_ONLY as u8,
        ..Default::default()
    };
    params.gpu_cache_size = 5;
    assert_errno!(file.attach(params), EINVAL);
    params.dev_name[0] = b'?' as _;
    assert_fields!(file.attach(params).unwrap(), rv_index: 0xffff);
    assert_fields!(gpu_stats(&file), limit_cache_size: 5);

    for access in [WRITABLE, 0] {
        assert_errno!(register(&file, address(&buffer), PAGE, access), EINVAL);
    }
    for access in [GPU_KERNEL, GPU_USER] {
        let input = rv_mem_params_in {
            access,
            ..registration()
        };
        assert_errno!(reg_mem(&file, input), EINVAL);
    }
    let create = raw::create_params(&env.ports[0], &env.ports[1].as_peer());
    assert_errno!(file.conn_create(create), EINVAL);
    assert_errno!(raw::Ring::map(&file, 2), EINVAL);
    assert_errno!(file.gpu_evict_amount(0, 1), ENOENT);
}

fn commands_need_a_gpu_cache(env: &Env) {
    let file = open_gpu();
    assert_eq!(gpu_stats(&file), Default::default());
    let mut params = attach_params(env);
    params.rdma_mode |= RV_RDMA_MODE_UPSIZE_GPU as u8;
    file.attach(params).unwrap();

    assert_errno!(file.gpu_cache_stats(), EINVAL);
    assert_errno!(reg_mem(&file, registration()), EINVAL);
    assert_errno!(file.evict_exact(MIB, PAGE, GPU_KERNEL), EINVAL);
    assert_errno!(file.gpu_evict_range(MIB, PAGE), EINVAL);
    assert_errno!(file.gpu_evict_amount(0, 1), EINVAL);
    assert_fields!(file.cache_stats().unwrap(), miss: 0, failed: 0);
}

fn status_shows_each_gpu_cache(env: &Env) {
    let modes = [(RV_RDMA_MODE_KERNEL, 11), (RV_RDMA_MODE_GPU_ONLY, 12)];
    let _files = modes.map(|(mode, mib)| attach_gpu(&env.ports[0], &env.new_job(), mode, mib));
    let plain = Rank::attach(&env.ports[0], &env.new_job());
    let caches = Series::read(&plain.file).unwrap().gpu_caches;
    let ours = caches.iter().filter(|it| it.pid == std::process::id());
    let limits = Vec::from_iter(ours.map(|it| it.cache.limit_cache_size));
    assert_eq!(limits, [11, 12]);
}

fn parameters_give_the_sizes(env: &Env) {
    let size = |flag: u32| {
        let mut params = attach_params(env);
        params.rdma_mode |= flag as u8;
        open_gpu().attach_gpu(params).map(|out| out.gpu_cache_size)
    };
    let sizes = || [size(0), size(RV_RDMA_MODE_UPSIZE_GPU)];
    assert_eq!(sizes(), [Ok(256), Ok(1024)]);
    let _usual = Setting::new("/sys/module/rv/parameters/gpu_cache_size", "0");
    let _larger = Setting::new("/sys/module/rv/parameters/gpu_rdma_cache_size", "9");
    assert_eq!(sizes(), [Err(rv::Errno::EINVAL), Ok(9)]);
}
