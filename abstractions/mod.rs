// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers for what the `kernel` crate lacks. All unsafe code of the module is here.
//!
//! # Dropping and sleeping
//!
//! Most RDMA objects sleep when they are destroyed. Each such type says so, and its drop calls
//! `might_sleep`. A spinlock or a softirq reaches one only through a [`shared::Shared`], which
//! cannot run the destructor in place: the value is moved out by a call that may sleep, or else is
//! left to a workqueue.

#![allow(unsafe_code)]

mod bindings;

pub(crate) mod actor;
pub(crate) mod dma_buf;
pub(crate) mod interval_tree;
pub(crate) mod lock;
pub(crate) mod misc_device;
pub(crate) mod mmu_notifier;
pub(crate) mod param;
mod poller;
pub(crate) mod process;
pub(crate) mod rdma;
pub(crate) mod rv;
pub(crate) mod shared;
pub(crate) mod user_buffer;
pub(crate) mod user_pages;
pub(crate) mod wait;
