// SPDX-License-Identifier: GPL-2.0

//! Hits in the GPU cache, beside hits in the host cache of the same file.

use crate::{
    Result,
    machine::{Machine, expect},
    report::{Figure, INSTRUCTIONS},
};
use rv::{raw, sys::*};
use rv_fixture::{PAGE, Udmabuf, WRITABLE, address, pages, reg_mem};
use std::os::fd::AsRawFd;

const HITS: usize = 8000;
const TARGET: f64 = 1.15;
const DEVICE_ADDRESS: u64 = 0xff00_0000_0000_0000;

fn attach(machine: &Machine) -> Result<raw::File> {
    let [node] = machine.nodes()?;
    let file = raw::File::open()?;
    file.negotiate_gpu()?;
    file.attach_gpu(raw::attach_params(node, &machine.new_job())?)?;
    Ok(file)
}

/// The first call is the miss, and is not counted.
fn hits(machine: &Machine, name: &str, call: impl Fn() -> Result<()>) -> Result<f64> {
    call()?;
    machine.meter.each(name, HITS, |_| call())
}

#[inline]
fn register_and_release(file: &raw::File, input: rv_mem_params_in) -> Result<()> {
    Ok(file.dereg_mem(reg_mem(file, input)?.dereg_params())?)
}

fn beside_host_hit(
    machine: &Machine,
    file: &raw::File,
    name: &str,
    call: impl Fn() -> Result<()>,
) -> Result<Vec<Figure>> {
    let cost = hits(machine, name, call)?;
    let page = pages(1);
    let input = rv_mem_params_in {
        addr: address(&page),
        length: PAGE,
        access: WRITABLE,
        ..Default::default()
    };
    let host_hit = || register_and_release(file, input);
    let baseline = hits(machine, &format!("{name} baseline"), host_hit)?;
    expect("host hits", file.cache_stats()?.hit, HITS)?;
    let figure = Figure::new(name, cost, INSTRUCTIONS).beside("a host hit", baseline);
    Ok(vec![figure.ratio_at_most(TARGET)])
}

pub fn hit(machine: &Machine) -> Result<Vec<Figure>> {
    let (file, memory) = (attach(machine)?, Udmabuf::new(PAGE as usize)?);
    let input = rv_mem_params_in {
        addr: DEVICE_ADDRESS,
        length: PAGE,
        access: WRITABLE | IBV_ACCESS_IS_GPU_ADDR,
        ..Default::default()
    };
    let input = input.with_allocation(memory.fd.as_raw_fd() as u32, 1, DEVICE_ADDRESS);
    let call = || register_and_release(&file, input);
    let figures = beside_host_hit(machine, &file, "gpu-hit", call)?;
    expect("GPU hits", file.gpu_cache_stats()?.hit_reg, HITS)?;
    Ok(figures)
}

/// One call, since a mapping is never released.
pub fn mapping_hit(machine: &Machine) -> Result<Vec<Figure>> {
    let (file, memory) = (attach(machine)?, Udmabuf::new(PAGE as usize)?);
    let input = rv_gpu_mem_params_in {
        gpu_buf_size: PAGE,
        gpu_buf_addr: DEVICE_ADDRESS,
        access: raw::ACCESS_LOCAL_WRITE | raw::ACCESS_REMOTE_WRITE | IBV_ACCESS_IS_GPU_ADDR,
        ipc_handle: memory.fd.as_raw_fd() as u32,
        alloc_id: 1,
    };
    let call = || Ok(file.gpu_pin_mmap(input).map(drop)?);
    let figures = beside_host_hit(machine, &file, "gpu-mmap-hit", call)?;
    expect("mapping hits", file.gpu_cache_stats()?.hit_mmap, HITS)?;
    Ok(figures)
}
