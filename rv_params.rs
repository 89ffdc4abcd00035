// SPDX-License-Identifier: GPL-2.0

//! The module's parameters. Those before `stall_timeout` are the ones of Intel's module.

use crate::abstractions::param::module_params;

module_params! { "rv":
    service_id: ulong = 0x1000_1255_0000_0001, "CM service ID of jobs that ask for none";
    num_conn: uint = 4, "Lanes per connection of jobs that ask for none (1 to 16)";
    q_depth: uint = 4000, "Writes in flight per connection of jobs that ask for none";
    enable_user_mr: uint = 1, "Allow cached registrations in a process's own PD";
    mr_cache_size: uint = 256, "MiB that a file may cache if it asks for no limit";
    mr_cache_size_gpu: uint = 1024, "The same for files that ask for the larger default";
    fr_batch_size: uint = 256, "Most spare fast-registration MRs that a job keeps";
    fr_page_list_len: uint = 1024, "Most pages in a spare MR, for files that ask for none";
    fr_pool_wm_lo: uint = 64, "Accepted for compatibility; has no effect";
    gpu_cache_size: uint = 256, "MiB of GPU memory that a file may cache if it asks for no limit",
        writable;
    gpu_rdma_cache_size: uint = 1024, "The same for files that ask for the larger default",
        writable;
    stall_timeout: uint = 10, "Seconds that a rank which reads no events may hold up its job";
    negotiate: uint = 1, "Offer features, such as credits, to peers";
    in_flight_size: uint = 8, "MiB of writes that the QPs of a connection are given at once";
    gpu_user_limit: uint = 0, "MiB of dma-bufs that a user may pin; 0 for half of the node's RAM",
        writable;
}

/// Whether files may register memory in their own PD.
pub(crate) fn user_mrs_enabled() -> bool {
    cfg!(CONFIG_INFINIBAND_RV_USER_MR) && enable_user_mr.get() != 0
}

/// Whether files may have a cache of GPU memory.
pub(crate) const GPU_ENABLED: bool = cfg!(CONFIG_INFINIBAND_RV_GPU);
