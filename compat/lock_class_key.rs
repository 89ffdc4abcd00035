// SPDX-License-Identifier: GPL-2.0

//! `LockClassKey::as_ptr`, where it is private.

use kernel::{bindings, sync::LockClassKey};

pub trait AsPtr {
    fn as_ptr(&self) -> *mut bindings::lock_class_key;
}

impl AsPtr for LockClassKey {
    #[inline]
    fn as_ptr(&self) -> *mut bindings::lock_class_key {
        // It is transparent, around an `Opaque`.
        core::ptr::from_ref(self).cast_mut().cast()
    }
}
