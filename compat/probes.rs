// SPDX-License-Identifier: GPL-2.0

//! Each item is compiled alone. If it compiles, `rv_kernel` gets `has_` and its name as a `cfg`.

#![no_std]

#[cfg(atomic_flag)]
use kernel::sync::atomic::AtomicFlag;

#[cfg(core_cstr)]
const _: &kernel::str::CStr = c"";

#[cfg(eopnotsupp)]
use kernel::error::code::EOPNOTSUPP;

#[cfg(fetch_sub)]
fn probe(count: &kernel::sync::atomic::Atomic<u32>) {
    count.fetch_sub(1, kernel::sync::atomic::Relaxed);
}

#[cfg(from_nanos)]
const _: kernel::time::Delta = kernel::time::Delta::from_nanos(0);

#[cfg(into_bytes)]
use kernel::prelude::IntoBytes;

#[cfg(lock_class_key_as_ptr)]
fn probe(key: &kernel::sync::LockClassKey) {
    key.as_ptr();
}

#[cfg(poll_cond_var_box)]
use kernel::sync::poll::PollCondVarBox;

#[cfg(print_once)]
use kernel::pr_err_once;

#[cfg(rbtree_cursor_mut)]
use kernel::rbtree::CursorMut;

#[cfg(set_once)]
static SHARED: kernel::sync::SetOnce<u8> = kernel::sync::SetOnce::new();
