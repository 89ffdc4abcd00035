// SPDX-License-Identifier: GPL-2.0

//! Module parameters that can be read in sysfs, which those of `module!` cannot.
//!
//! C header: `include/linux/moduleparam.h`

use kernel::{
    bindings,
    str::{as_char_ptr_in_const_context, CStr},
    sync::atomic::{Atomic, AtomicType, Relaxed},
};

/// The value of a parameter.
pub(crate) struct Param<T: AtomicType>(Atomic<T>);

impl<T: AtomicType> Param<T> {
    /// For [`module_params`].
    pub(crate) const fn new(default: T) -> Self {
        Self(Atomic::new(default))
    }
}

/// An entry of the `__param` section.
#[repr(transparent)]
pub(crate) struct Entry(bindings::kernel_param);

// SAFETY: It is never written, and Rust never follows its pointers.
unsafe impl Sync for Entry {}

macro_rules! impl_param {
    ($type:ty, $ops:ident) => {
        impl Param<$type> {
            /// The value in force.
            #[inline]
            pub(crate) fn get(&self) -> $type {
                self.0.load(Relaxed)
            }

            /// For [`module_params`].
            pub(crate) const fn entry(&'static self, name: &'static CStr, perm: u16) -> Entry {
                Entry(bindings::kernel_param {
                    name: as_char_ptr_in_const_context(name),
                    #[cfg(MODULE)]
                    mod_: (&raw const bindings::__this_module).cast_mut(),
                    #[cfg(not(MODULE))]
                    mod_: core::ptr::null_mut(),
                    ops: &raw const bindings::$ops,
                    perm,
                    level: -1,
                    flags: 0,
                    __bindgen_anon_1: bindings::kernel_param__bindgen_ty_1 {
                        arg: self.0.as_ptr().cast(),
                    },
                })
            }
        }
    };
}
impl_param!(u32, param_ops_uint);
impl_param!(usize, param_ops_ulong);

/// Adds a `key=value` string to what `modinfo` shows.
macro_rules! module_info {
    ($module:literal, $($text:expr),+) => {
        const _: () = {
            #[cfg(MODULE)]
            const TEXT: &str = concat!($($text),+, "\0");
            #[cfg(not(MODULE))]
            const TEXT: &str = concat!($module, ".", $($text),+, "\0");

            #[allow(unsafe_code)]
            #[link_section = ".modinfo"]
            #[used(compiler)]
            static INFO: [u8; TEXT.len()] = match TEXT.as_bytes().first_chunk() {
                Some(bytes) => *bytes,
                None => [0; TEXT.len()],
            };
        };
    };
}
pub(crate) use module_info;

/// Declares parameters, as `name: uint = default, "description";`, or with `ulong`. They are
/// read-only unless `, writable` follows the description.
macro_rules! module_params {
    (@type uint) => { u32 };
    (@type ulong) => { usize };
    (@mode) => { 0o444 };
    (@mode writable) => { 0o644 };
    ($module:literal:
        $($name:ident: $type:ident = $default:expr, $help:literal $(, $mode:ident)?;)*
    ) => {$(
        #[doc = $help]
        #[allow(non_upper_case_globals)]
        pub(crate) static $name: $crate::abstractions::param::Param<module_params!(@type $type)> =
            $crate::abstractions::param::Param::new($default);

        const _: () = {
            #[cfg(MODULE)]
            const NAME: &::kernel::str::CStr = ::kernel::c_str!(stringify!($name));
            #[cfg(not(MODULE))]
            const NAME: &::kernel::str::CStr =
                ::kernel::c_str!(concat!($module, ".", stringify!($name)));

            #[allow(unsafe_code)]
            #[link_section = "__param"]
            #[used(compiler)]
            static ENTRY: $crate::abstractions::param::Entry =
                $name.entry(NAME, module_params!(@mode $($mode)?));
        };
        $crate::abstractions::param::module_info!(
            $module, "parm=", stringify!($name), ":", $help
        );
        $crate::abstractions::param::module_info!(
            $module, "parmtype=", stringify!($name), ":", stringify!($type)
        );
    )*};
}
pub(crate) use module_params;
