// SPDX-License-Identifier: GPL-2.0

//! Allocating memory, and asking about an address.

use crate::{
    HANDLE, Handle, Header, Status, Unused,
    allocations::{self, Allocation, Kind},
    always, give,
};
use rv_fixture::PAGE;
use std::{os::fd::RawFd, ptr};

const STYPE_EXPORT_FD: u32 = 0x1a;

/// `ze_memory_allocation_properties_t`
#[repr(C)]
struct Properties {
    header: Header,
    kind: u32,
    id: u64,
    page_size: u64,
}

/// `ze_external_memory_export_fd_t`
#[repr(C)]
struct ExportFd {
    header: Header,
    flags: u32,
    fd: RawFd,
}

// A descriptor belongs to its allocation, and is closed with that.
always!(Success: zeMemPutIpcHandle);
// Only PSM3's path within a node opens handles, and no test has memory that migrates.
always!(UnsupportedFeature: zeMemOpenIpcHandle, zeMemCloseIpcHandle, zeMemAllocShared);

fn allocate(kind: Kind, len: usize, alignment: usize, base: Option<&mut usize>) -> Status {
    if alignment as u64 > PAGE {
        return Status::UnsupportedAlignment;
    }
    match allocations::lock().allocate(kind, len) {
        Ok(address) => give(base, address),
        Err(error) => {
            eprintln!("libze_loader: cannot make a udmabuf of {len} bytes: {error}");
            Status::OutOfDeviceMemory
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn zeMemAllocDevice(
    _context: Unused,
    _description: Unused,
    len: usize,
    alignment: usize,
    _device: Unused,
    base: Option<&mut usize>,
) -> Status {
    allocate(Kind::Device, len, alignment, base)
}

#[unsafe(no_mangle)]
extern "C" fn zeMemAllocHost(
    _context: Unused,
    _description: Unused,
    len: usize,
    alignment: usize,
    base: Option<&mut usize>,
) -> Status {
    allocate(Kind::Host, len, alignment, base)
}

#[unsafe(no_mangle)]
extern "C" fn zeMemFree(_context: Unused, base: usize) -> Status {
    allocations::lock().free(base).into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn zeMemGetAllocProperties(
    _context: Unused,
    address: usize,
    properties: &mut Properties,
    device: Option<&mut Handle>,
) -> Status {
    let allocations = allocations::lock();
    let Some(allocation) = allocations.containing(address) else {
        properties.kind = Kind::Unknown as u32;
        return give(device, ptr::null());
    };
    properties.kind = allocation.kind as u32;
    properties.id = allocation.id;
    properties.page_size = PAGE;

    let extension = properties.header.next;
    // SAFETY: An extension starts with a header, which says what the whole is.
    unsafe {
        if !extension.is_null() && (*extension).stype == STYPE_EXPORT_FD {
            (*extension.cast::<ExportFd>()).fd = allocation.dma_buf();
        }
    }
    let is_on_device = allocation.kind == Kind::Device;
    give(device, if is_on_device { HANDLE } else { ptr::null() })
}

fn describe(address: usize, answer: impl FnOnce(&Allocation) -> Status) -> Status {
    let allocations = allocations::lock();
    let allocation = allocations.containing(address);
    allocation.map_or(Status::InvalidArgument, answer)
}

#[unsafe(no_mangle)]
extern "C" fn zeMemGetAddressRange(
    _context: Unused,
    address: usize,
    base: Option<&mut usize>,
    len: Option<&mut usize>,
) -> Status {
    describe(address, |allocation| {
        give(base, allocation.addresses.start);
        give(len, allocation.addresses.len())
    })
}

/// As with Intel's driver, the handle starts with the descriptor of the dma-buf.
#[unsafe(no_mangle)]
extern "C" fn zeMemGetIpcHandle(_context: Unused, address: usize, handle: &mut [u8; 64]) -> Status {
    describe(address, |allocation| {
        handle.fill(0);
        give(handle.first_chunk_mut(), allocation.dma_buf().to_ne_bytes())
    })
}
