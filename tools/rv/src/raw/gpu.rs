// SPDX-License-Identifier: GPL-2.0

//! The commands of the GPU cache. The others reach it through `IBV_ACCESS_IS_GPU_ADDR`.

use super::{File, Result, exchange, params};
use crate::sys::*;

/// The capability bits of a module, or of a caller, that names GPU memory by a dma-buf.
pub const CAP_DMA_BUF_GPU: u64 = RV_CAP_GPU_DIRECT as u64 | RV_CAP_INTEL_GPU;

impl File {
    /// CAPABILITY, declaring the GPU version of the header too. A GPU cache needs that.
    pub fn negotiate_gpu(&self) -> Result<rv_capability_params> {
        let params = rv_capability_params {
            major_rev: RV_ABI_VER_MAJOR as u16,
            minor_rev: RV_ABI_VER_MINOR as u16,
            capability: CAP_DMA_BUF_GPU,
            ..Default::default()
        };
        let (major, minor) = (RV_GPU_ABI_VER_MAJOR as u16, RV_GPU_ABI_VER_MINOR as u16);
        self.capability(params.with_gpu_version(major, minor))
    }

    /// ATTACH, with `RV_RDMA_MODE_GPU` added to the mode.
    pub fn attach_gpu(&self, mut input: rv_attach_params_in) -> Result<rv_attach_params_out_gpu> {
        input.rdma_mode |= RV_RDMA_MODE_GPU as u8;
        let mut params = rv_attach_params::default();
        params.__bindgen_anon_1.in_ = input;
        // SAFETY: The type is the command's, holds no address, and is valid with any bytes.
        unsafe {
            self.call(RV_IOCTL_ATTACH, &mut params)?;
            Ok(params.__bindgen_anon_1.out_gpu)
        }
    }

    /// GPU_PIN_MMAP. The mapping goes when its entry leaves the cache, which any later call that
    /// needs room can cause.
    #[inline]
    pub fn gpu_pin_mmap(&self, input: rv_gpu_mem_params_in) -> Result<rv_gpu_mem_params_out> {
        // SAFETY: The type is the command's. Its address is only compared, and the kernel chooses
        // where to map.
        unsafe { exchange!(self, RV_IOCTL_GPU_PIN_MMAP, rv_gpu_mem_params, input) }
    }

    /// [`File::evict_range`], for the GPU cache.
    pub fn gpu_evict_range(&self, addr: u64, length: u64) -> Result<rv_evict_params_out> {
        let kind = RV_EVICT_TYPE_GPU_SEARCH_RANGE;
        self.evict(params::evict_search(kind, addr, length, 0))
    }

    /// [`File::evict_amount`], for the GPU cache.
    pub fn gpu_evict_amount(&self, bytes: u64, count: u32) -> Result<rv_evict_params_out> {
        self.evict(rv_evict_params_in {
            type_: RV_EVICT_TYPE_GPU_AMOUNT as u8,
            ..params::evict_amount(bytes, count)
        })
    }

    /// GPU_GET_CACHE_STATS.
    pub fn gpu_cache_stats(&self) -> Result<rv_gpu_cache_stats_params_out> {
        let mut stats = rv_gpu_cache_stats_params_out::default();
        // SAFETY: The type is the command's, and holds no address.
        unsafe { self.call(RV_IOCTL_GPU_GET_CACHE_STATS, &mut stats) }.map(|_| stats)
    }
}
