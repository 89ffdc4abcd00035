// SPDX-License-Identifier: GPL-2.0

//! The module's parameters. Those before `stall_timeout` are the ones of Intel's module.
//!
//! Those that the ranks or the nodes of a job must agree on cannot be written.

use crate::{
    abstractions::{param::module_params, rv::uapi::RV_MAX_NUM_CONN},
    rv_error::{ExtError, Obstacle},
    rv_rdma::LaneSize,
};
use kernel::prelude::*;

module_params! { "rv":
    service_id: ulong = 0x1000_1255_0000_0001, "CM service ID of jobs that ask for none";
    num_conn: uint = 4, "Lanes per connection of jobs that ask for none (1 to 16)";
    q_depth: uint = 4000, "Writes in flight per connection of jobs that ask for none";
    enable_user_mr: uint = 1, "Allow cached registrations in a process's own PD";
    mr_cache_size: uint = 256, "MiB that a file may cache if it asks for no limit",
        writable;
    mr_cache_size_gpu: uint = 1024, "The same for files that ask for the larger default",
        writable;
    fr_batch_size: uint = 256, "Most spare fast-registration MRs that a job keeps",
        writable;
    fr_page_list_len: uint = 1024, "Most pages in a spare MR, for files that ask for none",
        writable;
    fr_pool_wm_lo: uint = 64, "Accepted for compatibility; has no effect";
    gpu_cache_size: uint = 256, "MiB of GPU memory that a file may cache if it asks for no limit",
        writable;
    gpu_rdma_cache_size: uint = 1024, "The same for files that ask for the larger default",
        writable;
    stall_timeout: uint = 10, "Seconds that a rank which reads no events may hold up its job",
        writable;
    negotiate: uint = 1, "Offer features, such as credits, to peers";
    in_flight_size: uint = 8, "MiB of writes that the QPs of a connection are given at once",
        writable;
    gpu_user_limit: uint = 0, "MiB of dma-bufs that a user may pin; 0 for half of the node's RAM",
        writable;
    mr_user_limit: uint = 0, "MiB of host memory that a user may pin; 0 for no limit", writable;
}

/// The lanes of a connection, for jobs that ask for no number.
pub(crate) fn default_lanes() -> u8 {
    num_conn.get().clamp(1, RV_MAX_NUM_CONN) as u8
}

/// Logs the values that cannot be used as they are. Refusing them would keep the module from
/// loading on a node whose settings have worked so far.
pub(crate) fn report_unusable() {
    let most_writes = LaneSize::MOST_WRITES * u32::from(default_lanes());
    for (name, value, most) in [
        ("num_conn", num_conn.get(), RV_MAX_NUM_CONN),
        ("q_depth", q_depth.get(), most_writes),
    ] {
        let used = value.clamp(1, most);
        if used != value {
            pr_warn!("{name}={value} is not from 1 to {most}, so jobs get {used}\n");
        }
    }
    for (name, size) in [
        ("mr_cache_size", &mr_cache_size),
        ("mr_cache_size_gpu", &mr_cache_size_gpu),
        ("gpu_cache_size", &gpu_cache_size),
        ("gpu_rdma_cache_size", &gpu_rdma_cache_size),
    ] {
        if size.get() == 0 {
            pr_warn!("{name}=0 refuses jobs that ask for no size of their own\n");
        }
    }
}

/// Whether files may register memory in their own PD.
pub(crate) fn user_mrs_enabled() -> bool {
    cfg!(CONFIG_INFINIBAND_RV_USER_MR) && enable_user_mr.get() != 0
}

/// The error for when they may not.
pub(crate) fn no_user_mrs() -> ExtError {
    let message = "user MRs are turned off, by enable_user_mr=0 or in the module's build";
    Obstacle::Unsupported.error(EINVAL, message)
}

/// Whether files may have a cache of GPU memory.
pub(crate) const GPU_ENABLED: bool = cfg!(CONFIG_INFINIBAND_RV_GPU);
