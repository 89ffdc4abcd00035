// SPDX-License-Identifier: GPL-2.0

//! The `kernel` crate, with what the driver uses and an older kernel lacks.
//!
//! An item that is named here hides the real one, so each is left out if `probes.rs` finds that.

#![allow(missing_docs)]

pub use kernel::*;

#[cfg(not(has_atomic_flag))]
mod atomic_flag;
#[cfg(not(has_core_cstr))]
mod c_str;
#[cfg(not(has_fetch_sub))]
mod fetch_sub;
#[cfg(not(has_from_nanos))]
mod from_nanos;
#[cfg(not(has_into_bytes))]
mod into_bytes;
#[cfg(not(has_lock_class_key_as_ptr))]
mod lock_class_key;
#[cfg(not(has_poll_cond_var_box))]
mod poll_cond_var_box;
#[cfg(not(has_rbtree_cursor_mut))]
mod rbtree_cursors;
#[cfg(not(has_set_once))]
mod set_once;

pub mod prelude {
    pub use kernel::prelude::*;

    #[cfg(not(has_fetch_sub))]
    pub use crate::fetch_sub::FetchSub as _;
    #[cfg(not(has_from_nanos))]
    pub use crate::from_nanos::FromNanos as _;
    #[cfg(not(has_lock_class_key_as_ptr))]
    pub use crate::lock_class_key::AsPtr as _;
    #[cfg(not(has_rbtree_cursor_mut))]
    pub use crate::rbtree_cursors::Cursors as _;
    #[cfg(not(has_core_cstr))]
    pub use {crate::c_str::CStrExt as _, core::ffi::CStr};
    #[cfg(not(has_into_bytes))]
    pub use {crate::into_bytes::IntoBytes, rv_derive::IntoBytes};

    #[cfg(not(has_eopnotsupp))]
    pub const EOPNOTSUPP: Error =
        // SAFETY: An `Error` is a valid errno and nothing else, and `transmute` checks its size.
        unsafe { core::mem::transmute(-(kernel::bindings::EOPNOTSUPP as i32)) };
}

pub mod rbtree {
    #[cfg(not(has_rbtree_cursor_mut))]
    pub use crate::rbtree_cursors::Cursors as _;
    pub use kernel::rbtree::*;
}

pub mod sync {
    #[cfg(not(has_set_once))]
    pub use crate::set_once::SetOnce;
    pub use kernel::sync::*;

    pub mod atomic {
        #[cfg(not(has_atomic_flag))]
        pub use crate::atomic_flag::AtomicFlag;
        pub use kernel::sync::atomic::*;
    }

    pub mod poll {
        #[cfg(not(has_poll_cond_var_box))]
        pub use crate::poll_cond_var_box::PollCondVarBox;
        pub use kernel::sync::poll::*;
    }
}

pub mod time {
    #[cfg(not(has_from_nanos))]
    pub use crate::from_nanos::FromNanos as _;
    pub use kernel::time::*;
}

#[cfg(not(has_print_once))]
#[macro_export]
macro_rules! pr_err_once {
    ($($argument:tt)*) => {{
        use $crate::sync::atomic::{AtomicFlag, Relaxed};
        static PRINTED: AtomicFlag = AtomicFlag::new(false);
        if !PRINTED.xchg(true, Relaxed) {
            $crate::pr_err!($($argument)*);
        }
    }};
}
