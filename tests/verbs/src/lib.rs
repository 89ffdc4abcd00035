// SPDX-License-Identifier: GPL-2.0

//! As much of libibverbs as the selftests and the benchmark need.
//!
//! Each object keeps alive those that it was made from, so they can be dropped in any order.

#![warn(missing_docs)]

mod queue_pair;
mod work;

pub use queue_pair::{CompletionQueue, QueuePair};
pub use work::{Operation, ReceiveChain, Remote, Segment, SendChain, Work};

/// `<infiniband/verbs.h>`, as bindgen translates it.
#[allow(
    missing_docs,
    non_camel_case_types,
    non_upper_case_globals,
    unsafe_op_in_unsafe_fn,
    clippy::undocumented_unsafe_blocks
)]
pub mod sys {
    include!(concat!(env!("OUT_DIR"), "/sys.rs"));
}

use std::{
    ffi::{CStr, c_int},
    io::{Error, ErrorKind, Result},
    ops::Deref,
    os::fd::RawFd,
    ptr::NonNull,
    sync::Arc,
};
use sys::*;

/// An object of the library, with the function that destroys it.
struct Object<T> {
    pointer: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs is thread safe.
unsafe impl<T> Send for Object<T> {}
// SAFETY: As for `Send`.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// # Safety
    ///
    /// `pointer` is what a constructor has just returned, and `destroy` undoes that constructor.
    unsafe fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> Result<Self> {
        let pointer = NonNull::new(pointer).ok_or_else(Error::last_os_error)?;
        Ok(Self { pointer, destroy })
    }

    fn as_ptr(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Deref for Object<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: The object lives until `self` is dropped.
        unsafe { self.pointer.as_ref() }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: The function matches the object, which is not used again.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

/// Most verbs return an error number.
fn check(status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        errno => Err(Error::from_raw_os_error(errno)),
    }
}

/// An open device.
#[derive(Clone)]
pub struct Context(Arc<Object<ibv_context>>);

impl Context {
    /// Opens the device with this name, such as `rxe0`.
    pub fn open(name: &str) -> Result<Self> {
        let mut count = 0;
        // SAFETY: The list has `count` devices, and they and their names live until it is freed.
        // A context outlives the list.
        let opened = unsafe {
            let list = NonNull::new(ibv_get_device_list(&mut count));
            let list = list.ok_or_else(Error::last_os_error)?;
            let opened = NonNull::slice_from_raw_parts(list, count as usize)
                .as_ref()
                .iter()
                .find(|&&found| CStr::from_ptr(ibv_get_device_name(found)).to_str() == Ok(name))
                .map(|&found| Object::new(ibv_open_device(found), ibv_close_device));
            ibv_free_device_list(list.as_ptr());
            opened
        };
        let missing = || Error::new(ErrorKind::NotFound, format!("no RDMA device {name}"));
        Ok(Self(Arc::new(opened.ok_or_else(missing)??)))
    }

    /// The uverbs descriptor that owns this context's objects.
    pub fn command_fd(&self) -> RawFd {
        self.0.cmd_fd
    }

    /// Allocates a protection domain.
    pub fn alloc_pd(&self) -> Result<ProtectionDomain> {
        // SAFETY: The context is open, and stays so for as long as the PD.
        let pd = unsafe { Object::new(ibv_alloc_pd(self.0.as_ptr()), ibv_dealloc_pd) }?;
        Ok(ProtectionDomain {
            pd: Arc::new(pd),
            context: self.clone(),
        })
    }
}

/// A protection domain. It is deallocated with its last clone, MR and QP.
#[derive(Clone)]
pub struct ProtectionDomain {
    pd: Arc<Object<ibv_pd>>,
    context: Context,
}

impl ProtectionDomain {
    /// The uverbs handle, which names the PD to the kernel beside [`Context::command_fd`].
    pub fn handle(&self) -> u32 {
        self.pd.handle
    }

    /// The device that the PD is on.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The library's object.
    pub fn as_ptr(&self) -> *mut ibv_pd {
        self.pd.as_ptr()
    }

    /// Registers memory. `access` takes the bits `rv::raw::ACCESS_*`.
    ///
    /// # Safety
    ///
    /// With any write access, the range can change at any time while the region lives.
    pub unsafe fn register(&self, start: *mut u8, len: usize, access: u32) -> Result<MemoryRegion> {
        // SAFETY: The PD outlives the region, and the caller vouches for the range.
        let mr = unsafe {
            let mr = ibv_reg_mr(self.as_ptr(), start.cast(), len, access as c_int);
            Object::new(mr, ibv_dereg_mr)
        }?;
        Ok(MemoryRegion {
            mr,
            _pd: self.clone(),
        })
    }
}

/// Memory registered with `ibv_reg_mr`.
pub struct MemoryRegion {
    mr: Object<ibv_mr>,
    _pd: ProtectionDomain,
}

impl MemoryRegion {
    /// A part of the region, as the local side of a request.
    pub fn segment(&self, offset: u64, length: u32) -> Segment {
        Segment {
            addr: self.mr.addr as u64 + offset,
            length,
            lkey: self.mr.lkey,
        }
    }

    /// A place in the region, as the remote side of a request.
    pub fn remote(&self, offset: u64) -> Remote {
        Remote {
            addr: self.mr.addr as u64 + offset,
            rkey: self.mr.rkey,
        }
    }
}
