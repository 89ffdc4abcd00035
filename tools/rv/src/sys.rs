// SPDX-License-Identifier: GPL-2.0

//! The structures and constants of `<rdma/rv_user_ioctls.h>`, as bindgen translates them.

#![allow(
    missing_docs,
    non_camel_case_types,
    unsafe_op_in_unsafe_fn,
    clippy::missing_safety_doc,
    clippy::undocumented_unsafe_blocks
)]

#[cfg(any(
    target_arch = "mips",
    target_arch = "mips64",
    target_arch = "powerpc",
    target_arch = "powerpc64",
    target_arch = "sparc",
    target_arch = "sparc64"
))]
compile_error!("this architecture encodes ioctl numbers in another way than these bindings do");

include!("sys/bindings.rs");

mod gpu_members;
pub use gpu_members::{GpuAllocation, GpuCacheSize, GpuVersion};

#[cfg(test)]
mod tests;
