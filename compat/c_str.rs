// SPDX-License-Identifier: GPL-2.0

//! The kernel's methods for the `CStr` of `core`, where the kernel has a type of its own.
//!
//! Only the prelude changes. `kernel::str::CStr` stays the type that the kernel's functions take.

use core::ffi::CStr;
use kernel::ffi::c_char;

pub trait CStrExt {
    /// # Safety
    ///
    /// `text` must end in NUL, and stay valid and unchanged during `'a`.
    unsafe fn from_char_ptr<'a>(text: *const c_char) -> &'a Self;

    fn as_char_ptr(&self) -> *const c_char;
}

impl CStrExt for CStr {
    #[inline]
    unsafe fn from_char_ptr<'a>(text: *const c_char) -> &'a Self {
        // SAFETY: Guaranteed by the caller.
        unsafe { Self::from_ptr(text.cast()) }
    }

    #[inline]
    fn as_char_ptr(&self) -> *const c_char {
        self.to_bytes_with_nul().as_ptr()
    }
}
