// SPDX-License-Identifier: GPL-2.0

//! `libze_loader.so.1` for guests without a GPU: as much of Level Zero as libfabric, PSM3 and
//! fabtests call. It has one device, whose memory is udmabuf.
//!
//! # Safety
//!
//! Every function needs the arguments that `<level_zero/ze_api.h>` asks for.

#![allow(non_snake_case, reason = "the names are Level Zero's")]

mod allocations;
mod commands;
mod device;
mod memory;

use std::{ffi::c_void, ptr};

/// `ze_result_t`
#[derive(Clone, Copy)]
#[repr(u32)]
enum Status {
    Success = 0,
    NotReady = 1,
    OutOfDeviceMemory = 0x7000_0003,
    UnsupportedFeature = 0x7800_0003,
    InvalidArgument = 0x7800_0004,
    UnsupportedAlignment = 0x7800_000a,
}

impl From<Result<(), Status>> for Status {
    fn from(result: Result<(), Status>) -> Self {
        result.err().unwrap_or(Self::Success)
    }
}

type Handle = *const c_void;

/// An argument that makes no difference here, which is a pointer or a handle.
type Unused = *const c_void;

/// Stands for the driver, the device, and every context, queue, list and pool: none has state.
const HANDLE: Handle = ptr::dangling();

/// How every extensible structure begins.
#[repr(C)]
struct Header {
    stype: u32,
    next: *mut Header,
}

/// Stores a result, if the caller has asked for it.
fn give<T>(place: Option<&mut T>, value: T) -> Status {
    if let Some(place) = place {
        *place = value;
    }
    Status::Success
}

/// Exports functions that only give `$status`. In C's convention, a callee may ignore arguments.
macro_rules! always {
    ($status:ident: $($name:ident),+ $(,)?) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Status {
            Status::$status
        }
    )+};
}
use always;

/// Exports functions that give [`HANDLE`] in the argument after those listed.
macro_rules! creates {
    ($($name:ident($($argument:ty),+);)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($(_: $argument,)+ handle: Option<&mut Handle>) -> Status {
            give(handle, HANDLE)
        }
    )+};
}
use creates;
