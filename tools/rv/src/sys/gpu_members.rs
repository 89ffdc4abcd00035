// SPDX-License-Identifier: GPL-2.0

//! The header's names for members that concern GPU memory.
//!
//! Programs name those as padding, which has to keep compiling. So each structure dereferences to
//! a view with the other names, as if the two were in one of C's anonymous unions.

use super::*;
use std::ops::{Deref, DerefMut};

/// `pad` of [`rv_capability_params`].
#[repr(C)]
pub struct GpuVersion {
    pub gpu_major_rev: u16,
    pub gpu_minor_rev: u16,
}

/// `pad` of [`rv_attach_params_in`] and [`rv_attach_params_in_r5`].
#[repr(C)]
pub struct GpuCacheSize {
    pub gpu_cache_size: u32,
}

/// `pad`, `pad2` and `pad3` of [`rv_mem_params_in`].
#[repr(C)]
pub struct GpuAllocation {
    _access: u32,
    pub ipc_handle: u32,
    _user_data: [u64; 2],
    pub alloc_id: u64,
    pub base_addr: u64,
}

macro_rules! views {
    ($($whole:ident . $first:ident as $view:ident;)*) => {$(
        const _: () = {
            let offset = std::mem::offset_of!($whole, $first);
            assert!(offset + size_of::<$view>() <= size_of::<$whole>());
            assert!(offset % align_of::<$view>() == 0 && align_of::<$view>() <= align_of::<$whole>());
        };

        impl Deref for $whole {
            type Target = $view;

            fn deref(&self) -> &$view {
                let offset = std::mem::offset_of!($whole, $first);
                // SAFETY: As asserted, the view is inside and aligned. No byte of it is left out
                // of a member, and any value is valid.
                unsafe { &*std::ptr::from_ref(self).byte_add(offset).cast() }
            }
        }

        impl DerefMut for $whole {
            fn deref_mut(&mut self) -> &mut $view {
                let offset = std::mem::offset_of!($whole, $first);
                // SAFETY: As in `deref`, and any value is valid for `self` too.
                unsafe { &mut *std::ptr::from_mut(self).byte_add(offset).cast() }
            }
        }
    )*};
}

views! {
    rv_capability_params.pad as GpuVersion;
    rv_attach_params_in.pad as GpuCacheSize;
    rv_attach_params_in_r5.pad as GpuCacheSize;
    rv_mem_params_in.access as GpuAllocation;
}

impl rv_capability_params {
    /// The same, with `gpu_major_rev` and `gpu_minor_rev` set.
    pub fn with_gpu_version(mut self, major: u16, minor: u16) -> Self {
        (self.gpu_major_rev, self.gpu_minor_rev) = (major, minor);
        self
    }
}

impl rv_attach_params_in {
    /// The same, with `gpu_cache_size` set.
    pub fn with_gpu_cache_size(mut self, mib: u32) -> Self {
        self.gpu_cache_size = mib;
        self
    }
}

impl rv_mem_params_in {
    /// The same, with the members that name a GPU's allocation set.
    pub fn with_allocation(mut self, ipc_handle: u32, alloc_id: u64, base_addr: u64) -> Self {
        (self.ipc_handle, self.alloc_id, self.base_addr) = (ipc_handle, alloc_id, base_addr);
        self
    }
}
