// SPDX-License-Identifier: GPL-2.0

//! The layouts and constants of `include/uapi/rdma/rv_user_ioctls.h`, and copying them from and to
//! a process. A command's number is its name without `RV_IOCTL_`.

use core::mem::MaybeUninit;
use kernel::{prelude::*, transmute, uaccess::UserSlice};

#[allow(
    clippy::all,
    clippy::indexing_slicing,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]
mod generated {
    use kernel::{ffi, prelude::IntoBytes};

    include!(concat!(env!("RV_GENERATED"), "/uapi_generated.rs"));
}
pub(crate) use generated::*;

macro_rules! inputs {
    ($($type:ty),* $(,)?) => {$(
        // SAFETY: It is made of integers and raw pointers, for which any bits are valid.
        unsafe impl transmute::FromBytes for $type {}
    )*};
}
inputs!(
    rv_attach_params_in,
    rv_batch_write,
    rv_capability_params,
    rv_conn_connect_params_in,
    rv_conn_connected_params_in,
    rv_conn_create_params_in,
    rv_conn_get_conn_count_params_in,
    rv_conn_get_stats_params_in,
    rv_conn_release_params,
    rv_dereg_params_in,
    rv_evict_params_in,
    rv_gpu_mem_params_in,
    rv_mem_params_in,
    rv_post_batch_params,
    rv_post_write_params_in,
    rv_status_params,
);

impl rv_evict_params_in {
    /// The argument as a search.
    pub(crate) fn search(&self) -> rv_evict_search {
        // SAFETY: Both members fill the union with integers.
        unsafe { self.__bindgen_anon_1.search }
    }

    /// The argument as an amount.
    pub(crate) fn amount(&self) -> rv_evict_amount {
        // SAFETY: As above.
        unsafe { self.__bindgen_anon_1.amount }
    }
}

/// Reads a `T` from a process.
#[inline]
pub(crate) fn read<T: transmute::FromBytes>(from: UserPtr) -> Result<T> {
    UserSlice::new(from, size_of::<T>()).reader().read()
}

/// Reads the first `len` bytes of a `T`, as an older ABI passes them. The rest is zero.
#[inline]
pub(crate) fn read_prefix<T: transmute::FromBytes>(from: UserPtr, len: usize) -> Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    let len = len.min(size_of::<T>());
    // SAFETY: `value` has room for `len` bytes, and the call checks the process's range.
    let missing = unsafe {
        kernel::bindings::_copy_from_user(value.as_mut_ptr().cast(), from.as_const_ptr(), len)
    };
    if missing != 0 {
        return Err(EFAULT);
    }
    // SAFETY: All bytes are initialised, and any are a valid `T`.
    Ok(unsafe { value.assume_init() })
}

/// The bytes of `value`, to be written later.
pub(crate) fn bytes_of<T: IntoBytes>(value: &mut T) -> &[u8] {
    // SAFETY: `T` has no padding, and nothing can change it during the exclusive borrow.
    unsafe { core::slice::from_raw_parts(core::ptr::from_mut(value).cast(), size_of::<T>()) }
}

/// Writes `value` to a process.
#[inline]
pub(crate) fn write<T: IntoBytes + ?Sized>(to: UserPtr, value: &T) -> Result {
    write_prefix(to, value, usize::MAX)
}

/// Writes no more than the first `len` bytes of `value`, as an older ABI expects them.
#[inline]
pub(crate) fn write_prefix<T: IntoBytes + ?Sized>(to: UserPtr, value: &T, len: usize) -> Result {
    let from = core::ptr::from_ref(value).cast();
    let len = len.min(size_of_val(value));
    // SAFETY: `value` has that many bytes, none of them padding, and the call checks the
    // process's range.
    match unsafe { kernel::bindings::_copy_to_user(to.as_mut_ptr(), from, len) } {
        0 => Ok(()),
        _ => Err(EFAULT),
    }
}
