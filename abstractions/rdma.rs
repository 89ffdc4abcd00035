// SPDX-License-Identifier: GPL-2.0

//! Kernel verbs and the InfiniBand connection manager.
//!
//! Each object keeps alive what it needs: a queue pair its protection domain and completion queue,
//! a region its pinned pages, a posted write its region, and all of them the device.

pub(crate) mod address;
pub(crate) mod cgroup;
pub(crate) mod client;
pub(crate) mod cm;
pub(crate) mod cq;
pub(crate) mod device;
pub(crate) mod dma_buf_mr;
pub(crate) mod listener;
pub(crate) mod mr;
pub(crate) mod path;
mod path_query;
pub(crate) mod pd;
pub(crate) mod qp;
pub(crate) mod quirks;
pub(crate) mod registration_qp;
pub(crate) mod route;
#[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
pub(crate) mod uverbs;
pub(crate) mod virtual_dma;
pub(crate) mod work_queues;
