// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers for what the `kernel` crate lacks. All unsafe code of the module is here.
//!
//! # Dropping and sleeping
//!
//! Most RDMA objects sleep when they are destroyed, and each type says whether it does. Whatever
//! softirq code can let go of is behind a [`shared::Shared`], whose drop never sleeps. Any other
//! such value that a spinlock guards must be taken out, and dropped after the unlock.

#![allow(unsafe_code)]

mod bindings;

pub(crate) mod actor;
pub(crate) mod compat;
pub(crate) mod interval_tree;
pub(crate) mod lock;
pub(crate) mod misc_device;
pub(crate) mod mmu_notifier;
pub(crate) mod param;
mod poller;
pub(crate) mod process;
pub(crate) mod rdma;
pub(crate) mod shared;
pub(crate) mod trace;
pub(crate) mod uapi;
pub(crate) mod user_buffer;
