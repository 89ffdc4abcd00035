// SPDX-License-Identifier: GPL-2.0

//! The commands for GPU memory, and the GPU cache's counters for STATUS.

use super::{
    memory::{mr_params, pages, pages_to_register},
    size_of_argument, File,
};
use crate::{
    abstractions::rv::uapi::{
        self, rv_gpu_cache_stats_params_out, rv_gpu_mem_params_in, rv_gpu_mem_params_out,
        rv_mem_params_in,
    },
    rv_attachment::Attachment,
    rv_error::{ExtError, Obstacle},
    rv_mr_cache::{Allocation, GpuCache, Keys},
    rv_params::GPU_ENABLED,
};
use kernel::prelude::*;

pub(super) fn encode_gpu_cache(cache: &GpuCache) -> rv_gpu_cache_stats_params_out {
    let ((all, gpu), [host_writes, gpu_writes]) = (cache.counters(), cache.writes());
    let mut out = rv_gpu_cache_stats_params_out {
        limit_cache_size: all.limit_cache_size,
        max_cache_size: all.max_cache_size,
        max_cache_size_reg: gpu.max_mr_bytes,
        max_cache_size_mmap: gpu.mappings.max_cache_size,
        max_count: all.max_count,
        max_count_reg: gpu.max_mr_count,
        max_count_mmap: gpu.mappings.max_count,
        failed_pin: gpu.failed_pin,
        failed_reg: all.failed,
        failed_mmap: gpu.mappings.failed,
        inval_mr: gpu.invalidated_in_use,
        post_write: host_writes.count.wrapping_add(gpu_writes.count),
        post_write_bytes: host_writes.bytes.wrapping_add(gpu_writes.bytes),
        gpu_post_write: gpu_writes.count,
        gpu_post_write_bytes: gpu_writes.bytes,
        ..Default::default()
    };
    macro_rules! split {
        ($($total:ident $of_mrs:ident $of_mappings:ident,)*) => {$(
            out.$total = all.$total;
            out.$of_mrs = all.$total.saturating_sub(gpu.mappings.$total);
            out.$of_mappings = gpu.mappings.$total;
        )*};
    }
    // The peaks among these are of references, which no mapping has.
    split! {
        cache_size cache_size_reg cache_size_mmap,
        count count_reg count_mmap,
        inuse inuse_reg inuse_mmap,
        max_inuse max_inuse_reg max_inuse_mmap,
        inuse_bytes inuse_bytes_reg inuse_bytes_mmap,
        max_inuse_bytes max_inuse_bytes_reg max_inuse_bytes_mmap,
        max_refcount max_refcount_reg max_refcount_mmap,
        hit hit_reg hit_mmap,
        miss miss_reg miss_mmap,
        full full_reg full_mmap,
        remove remove_reg remove_mmap,
        evict evict_reg evict_mmap,
    }
    out
}

impl File {
    /// REG_MEM for GPU memory.
    #[inline(never)]
    pub(super) fn reg_gpu_mem(
        &self,
        command: u32,
        attachment: &Attachment,
        input: &rv_mem_params_in,
    ) -> Result<Keys> {
        let refuse = |error| self.refuse_reg_mem(command, error);
        let no_cache = |errno| refuse(Obstacle::State.error(errno, "the file has no GPU cache"));
        let cache = attachment.cache.gpu().map_err(no_cache)?;
        let range = pages_to_register(input).map_err(refuse)?;
        let allocation = Allocation {
            id: input.alloc_id,
            fd: input.ipc_handle,
            base: input.base_addr as usize,
        };
        // PSM3 takes an `iova` of 0 for none.
        let is_named = allocation.fd != 0 && input.addr != 0 && range.start >= allocation.base;
        if size_of_argument(command) != size_of_val(input) || !is_named {
            let message =
                "GPU memory needs the REG_MEM of ABI 1.5, an ipc_handle, and an addr from base_addr on that is not 0";
            return Err(refuse(ExtError::invalid(message)));
        }
        match cache.hit(range, input.access, allocation.id) {
            Some(keys) => Ok(keys),
            None => {
                let request = mr_params(attachment, input).map_err(refuse)?;
                let sharers = self.node.sharers_of(attachment);
                cache.miss(&request, allocation, &sharers).map_err(refuse)
            }
        }
    }

    #[inline(never)]
    pub(super) fn gpu_pin_mmap(&self, argument: UserPtr) -> Result {
        let input: rv_gpu_mem_params_in = uapi::read(argument)?;
        let cache = self.owned().map_err(|_| EINVAL)?.cache.gpu()?;
        let range = pages(input.gpu_buf_addr, input.gpu_buf_size).ok_or(EINVAL)?;
        if input.access & uapi::IBV_ACCESS_IS_GPU_ADDR == 0 || input.ipc_handle == 0 {
            return Err(EINVAL);
        }
        let allocation = Allocation {
            id: input.alloc_id,
            fd: input.ipc_handle,
            base: range.start,
        };
        let start = match cache.hit_mapping(range, input.access, allocation.id) {
            Some(start) => start,
            None => cache
                .map(range, input.access, allocation)
                .map_err(|error| error.errno)?,
        };
        let output = rv_gpu_mem_params_out {
            host_buf_addr: (start + (input.gpu_buf_addr as usize - range.start)) as u64,
            phys_addr: 0,
        };
        uapi::write(argument, &output)
    }

    #[inline(never)]
    pub(super) fn gpu_cache_stats(&self, argument: UserPtr) -> Result {
        let output = match self.attached() {
            Ok(attachment) => encode_gpu_cache(attachment.cache.gpu()?),
            Err(_) if GPU_ENABLED => Default::default(),
            Err(_) => return Err(EINVAL),
        };
        uapi::write(argument, &output)
    }
}
