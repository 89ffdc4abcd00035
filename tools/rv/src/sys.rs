// SPDX-License-Identifier: GPL-2.0

//! The structures and constants of `<rdma/rv_user_ioctls.h>`, as bindgen translates them.

#![allow(
    missing_docs,
    non_camel_case_types,
    unsafe_op_in_unsafe_fn,
    clippy::missing_safety_doc,
    clippy::undocumented_unsafe_blocks
)]

include!(concat!(env!("OUT_DIR"), "/sys.rs"));

#[cfg(test)]
mod tests;
