// SPDX-License-Identifier: GPL-2.0

//! Commands and events. A command runs when it is appended, so lists and queues hold nothing.

use crate::{HANDLE, Handle, Status, Unused, allocations, always, creates, give};
use std::{
    sync::atomic::{
        AtomicBool,
        Ordering::{Acquire, Release},
    },
    thread,
    time::{Duration, Instant},
};

/// Whether it has been signalled.
type Event = AtomicBool;

creates! {
    zeCommandQueueCreate(Unused, Unused, Unused);
    zeCommandListCreate(Unused, Unused, Unused);
    zeCommandListCreateImmediate(Unused, Unused, Unused);
    zeEventPoolCreate(Unused, Unused, u32, Unused);
}

always!(
    Success: zeCommandQueueExecuteCommandLists,
    zeCommandQueueSynchronize,
    zeCommandQueueDestroy,
    zeCommandListClose,
    zeCommandListReset,
    zeCommandListDestroy,
    zeEventPoolDestroy,
);

#[unsafe(no_mangle)]
unsafe extern "C" fn zeCommandListAppendMemoryCopy(
    list: Unused,
    destination: *mut u8,
    source: *const u8,
    len: usize,
    done: Option<&Event>,
) -> Status {
    let allocations = allocations::lock();
    match [source, destination].map(|address| allocations.translate(address, len)) {
        // SAFETY: Each range is in an allocation, which the lock keeps, or is the caller's memory.
        [Ok(source), Ok(destination)] => unsafe { destination.copy_from(source, len) },
        [Err(status), _] | [_, Err(status)] => return status,
    }
    zeCommandListAppendSignalEvent(list, done)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn zeCommandListAppendMemoryFill(
    list: Unused,
    destination: *mut u8,
    pattern: &u8,
    pattern_len: usize,
    len: usize,
    done: Option<&Event>,
) -> Status {
    let allocations = allocations::lock();
    match allocations.translate(destination, len) {
        // SAFETY: The range is in an allocation, which the lock keeps, or is the caller's memory.
        Ok(destination) if pattern_len == 1 => unsafe { destination.write_bytes(*pattern, len) },
        _ => return Status::InvalidArgument,
    }
    zeCommandListAppendSignalEvent(list, done)
}

#[unsafe(no_mangle)]
extern "C" fn zeCommandListAppendSignalEvent(_list: Unused, event: Option<&Event>) -> Status {
    if let Some(event) = event {
        event.store(true, Release);
    }
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn zeEventCreate(_: Unused, _: Unused, event: Option<&mut *mut Event>) -> Status {
    give(event, Box::into_raw(Box::default()))
}

#[unsafe(no_mangle)]
extern "C" fn zeEventDestroy(_event: Box<Event>) -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn zeEventHostReset(event: &Event) -> Status {
    event.store(false, Release);
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn zeEventQueryStatus(event: &Event) -> Status {
    zeEventHostSynchronize(event, 0)
}

#[unsafe(no_mangle)]
extern "C" fn zeEventHostSynchronize(event: &Event, nanoseconds: u64) -> Status {
    let start = Instant::now();
    while !event.load(Acquire) {
        if start.elapsed() >= Duration::from_nanos(nanoseconds) {
            return Status::NotReady;
        }
        thread::yield_now();
    }
    Status::Success
}
