// SPDX-License-Identifier: GPL-2.0

//! The driver and its one device.

use crate::{HANDLE, Handle, Header, Status, Unused, always, creates, give};
use std::ffi::{CStr, c_char};

const DEVICE_TYPE_GPU: u32 = 1;
const QUEUE_GROUP_COPIES: u32 = 2;

/// The start of `ze_device_properties_t`.
#[repr(C)]
struct DeviceProperties {
    header: Header,
    kind: u32,
}

/// `ze_command_queue_group_properties_t`
#[repr(C)]
struct QueueGroup {
    header: Header,
    flags: u32,
    longest_fill_pattern: usize,
    queues: u32,
}

always!(Success: zeInit, zeContextDestroy);
// fabtests looks this up for programs that do not run here, and PSM3 to choose the nearest NIC.
always!(UnsupportedFeature: zeDeviceGetSubDevices, zeDevicePciGetPropertiesExt);
// These prepare host memory for a copy engine. The CPU copies here.
always!(Success: zexDriverImportExternalPointer, zexDriverReleaseImportedPointer);

creates! {
    zeContextCreate(Unused, Unused);
}

#[unsafe(no_mangle)]
extern "C" fn zelLoaderGetVersions(count: Option<&mut usize>, _versions: Unused) -> Status {
    give(count, 0)
}

/// A caller that gives a count of 0 asks how many there are, and has no room for any.
fn list_one<T>(count: &mut u32, first: Option<&mut T>, describe: impl FnOnce(&mut T)) -> Status {
    if let Some(first) = first.filter(|_| *count > 0) {
        describe(first);
    }
    *count = 1;
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn zeDriverGet(count: &mut u32, drivers: Option<&mut Handle>) -> Status {
    list_one(count, drivers, |driver| *driver = HANDLE)
}

#[unsafe(no_mangle)]
extern "C" fn zeDeviceGet(_: Unused, count: &mut u32, devices: Option<&mut Handle>) -> Status {
    list_one(count, devices, |device| *device = HANDLE)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn zeDriverGetExtensionFunctionAddress(
    _driver: Unused,
    name: *const c_char,
    function: Option<&mut Handle>,
) -> Status {
    // SAFETY: The name is a C string.
    let found = match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"zexDriverImportExternalPointer" => zexDriverImportExternalPointer as Handle,
        b"zexDriverReleaseImportedPointer" => zexDriverReleaseImportedPointer as Handle,
        _ => return Status::InvalidArgument,
    };
    give(function, found)
}

#[unsafe(no_mangle)]
extern "C" fn zeDeviceGetProperties(_device: Unused, properties: &mut DeviceProperties) -> Status {
    properties.kind = DEVICE_TYPE_GPU;
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn zeDeviceGetCommandQueueGroupProperties(
    _device: Unused,
    count: &mut u32,
    groups: Option<&mut QueueGroup>,
) -> Status {
    list_one(count, groups, |group| {
        group.flags = QUEUE_GROUP_COPIES;
        group.longest_fill_pattern = 1;
        group.queues = 1;
    })
}

#[unsafe(no_mangle)]
extern "C" fn zeDeviceCanAccessPeer(_: Unused, _: Unused, can: Option<&mut bool>) -> Status {
    give(can, true)
}
