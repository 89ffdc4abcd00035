// SPDX-License-Identifier: GPL-2.0

//! Generated bindings to the RDMA core, and to the helpers in `helpers.c`.

// `unnecessary_transmutes` came with Rust 1.88.
#![allow(unknown_lints)]
#![allow(
    clippy::all,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::indexing_slicing,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unnecessary_transmutes,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

use kernel::ffi;

type __kernel_size_t = usize;
type __kernel_ssize_t = isize;
type __kernel_ptrdiff_t = isize;

include!(concat!(env!("RV_GENERATED"), "/bindings_generated.rs"));
