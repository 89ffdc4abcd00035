// SPDX-License-Identifier: GPL-2.0

//! Memory regions in a protection domain that a process has made through uverbs.
//!
//! Such a region has no uverbs handle, so uverbs cannot destroy it, and must not tear down its
//! context while it exists. uverbs does that when the file is released, which a reference
//! prevents, and when it is told of the device's removal, which a [`Device`] holds up as long as
//! this module is told first.
//!
//! C headers: `include/rdma/uverbs_types.h`, `include/rdma/uverbs_std_types.h`

use super::{device::Device, mr::Access, pd::ProtectionDomain};
use crate::abstractions::{bindings, shared::Shared};
use core::ptr::{self, NonNull};
use kernel::{
    error::{from_err_ptr, to_result},
    fs::LocalFile,
    page::PAGE_SIZE,
    prelude::*,
    sync::{aref::ARef, rcu},
    task::might_sleep,
    uaccess::UserSlice,
};

/// Why a file is not a [`CommandFile`].
pub(crate) enum Unusable {
    /// It is some other kind of file, or belongs to another device.
    Foreign,
    /// uverbs was loaded after this module, and would be told of the device's removal first.
    LoadOrder,
}

/// An open `/dev/infiniband/uverbsN`.
///
/// # Invariants
///
/// `raw` is the private data of `_file`, and belongs to `device`. uverbs became a client of the
/// RDMA core before this module did. So only the process can destroy the file's objects.
pub(crate) struct CommandFile {
    raw: NonNull<bindings::ib_uverbs_file>,
    _file: ARef<LocalFile>,
    device: Device,
}

// SAFETY: uverbs does its own locking. The file is only ever put, which any thread may do; what
// ties a `LocalFile` to a thread is its position.
unsafe impl Send for CommandFile {}
// SAFETY: As above.
unsafe impl Sync for CommandFile {}

// It only points at the file.
impl Unpin for CommandFile {}

impl CommandFile {
    /// Checks that `file` is a command file of `device`.
    pub(crate) fn new(file: ARef<LocalFile>, device: &Device) -> Result<Self, Unusable> {
        // SAFETY: The file is open.
        let raw = unsafe { bindings::to_uverbs_file(file.as_ptr().cast()) };
        let raw = NonNull::new(raw).ok_or(Unusable::Foreign)?;
        // SAFETY: The open file keeps its private data alive, and this field never changes. It is
        // uverbs' client data for the file's device, and is not freed or reused before the file.
        let client_data = unsafe { (*raw.as_ptr()).device };
        let uverbs = client_with(device, client_data.cast()).ok_or(Unusable::Foreign)?;
        if uverbs >= device.client_id() as usize {
            return Err(Unusable::LoadOrder);
        }
        // INVARIANT: Checked above; client IDs rise in the order of registration. The file keeps
        // uverbs from being unloaded.
        Ok(Self {
            raw,
            _file: file,
            device: device.clone(),
        })
    }

    /// Whether the file has a domain with this handle.
    pub(crate) fn has_pd(&self, handle: u32) -> bool {
        self.lock_pd(handle).is_some()
    }

    /// Whether `handle` names `pd`.
    pub(crate) fn is_pd(&self, handle: u32, pd: &ProtectionDomain) -> bool {
        self.lock_pd(handle)
            .is_some_and(|locked| locked.as_raw() == pd.as_raw())
    }

    /// The domain with this handle, for kernel verbs. `EBADF` if there is none.
    ///
    /// The process cannot free it for as long as the result exists.
    pub(crate) fn borrow_pd(self, handle: u32) -> Result<Shared<ProtectionDomain>> {
        let locked = self.lock_pd(handle).ok_or(EBADF)?;
        let raw = locked.as_raw();
        // SAFETY: The lock keeps the domain alive until it has counted its new user.
        unsafe { bindings::pd_add_user(raw) };
        drop(locked);
        // INVARIANT: It has just been counted.
        ProtectionDomain::borrowed(BorrowedPd { raw, file: self })
    }

    /// Finds a domain, and keeps the process from freeing it.
    ///
    /// `rdma_lookup_get_uobject` is of no use here: it wants an SRCU section that is private.
    fn lock_pd(&self, handle: u32) -> Option<LockedPd<'_>> {
        let guard = rcu::read_lock();
        // SAFETY: By the invariant `raw` is valid. Its table holds objects, which are freed by RCU.
        let object = unsafe {
            let table = &raw mut (*self.raw.as_ptr()).idr;
            let object: *mut bindings::ib_uobject =
                kernel::bindings::xa_load(table.cast(), handle as usize).cast();
            if object.is_null() || !bindings::uobject_get_unless_zero(object) {
                return None;
            }
            object
        };
        guard.unlock();
        // SAFETY: The reference is ours. The file keeps the descriptions of object types alive.
        unsafe {
            // Locking fails while the process is destroying the object, and ever after.
            if !bindings::uobject_is_pd(object)
                || bindings::uverbs_try_lock_object(object, bindings::UVERBS_LOOKUP_READ) != 0
            {
                bindings::uverbs_uobject_put(object);
                return None;
            }
        }
        // INVARIANT: It has just been locked.
        Some(LockedPd {
            object,
            _file: self,
        })
    }
}

/// The ID of the client that has attached `data` to `device`.
fn client_with(device: &Device, data: *mut c_void) -> Option<usize> {
    let mut id = 0;
    loop {
        // SAFETY: The device is valid, and `xa_find` does its own locking. The entries are only
        // compared.
        let found = unsafe {
            let table = &raw mut (*device.as_raw()).client_data;
            let filter = kernel::bindings::XA_PRESENT;
            kernel::bindings::xa_find(table.cast(), &mut id, usize::MAX, filter)
        };
        if NonNull::new(found)?.as_ptr() == data {
            return Some(id);
        }
        id += 1;
    }
}

/// # Invariants
///
/// `object` is a domain of `_file`, on which this value holds a reference and a shared lock.
struct LockedPd<'a> {
    object: *mut bindings::ib_uobject,
    _file: &'a CommandFile,
}

impl LockedPd<'_> {
    fn as_raw(&self) -> *mut bindings::ib_pd {
        // SAFETY: By the invariants the object is locked and its context is not being torn down,
        // so it has not been destroyed.
        unsafe { (*self.object).object.cast() }
    }
}

impl Drop for LockedPd<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant the lock and the reference are ours.
        unsafe { bindings::uobj_put_read(self.object) };
    }
}

/// Keeps a process from freeing one of its domains. Dropping never sleeps.
///
/// # Invariants
///
/// `raw` is a domain of `file`, which counts this value among its users.
pub(super) struct BorrowedPd {
    raw: *mut bindings::ib_pd,
    file: CommandFile,
}

impl BorrowedPd {
    pub(super) fn as_raw(&self) -> *mut bindings::ib_pd {
        self.raw
    }

    pub(super) fn device(&self) -> &Device {
        &self.file.device
    }
}

impl Drop for BorrowedPd {
    fn drop(&mut self) {
        // SAFETY: By the invariant it is alive, and the count is ours.
        unsafe { bindings::pd_remove_user(self.raw) };
    }
}

/// Input for the device's driver, in the memory of the calling process.
#[derive(Clone, Copy)]
pub(crate) struct DriverInput {
    pub(crate) address: UserPtr,
    pub(crate) len: usize,
}

impl DriverInput {
    /// Admits only zeros, which ask for ordinary memory.
    ///
    /// Other values make irdma register the memory of a queue, which cannot be deregistered at
    /// will. The driver reads the bytes again, so nothing may rely on this for safety.
    pub(crate) fn check(self) -> Result {
        if self.len > PAGE_SIZE {
            return Err(EINVAL);
        }
        let mut reader = UserSlice::new(self.address, self.len).reader();
        while !reader.is_empty() {
            if reader.read::<u8>()? != 0 {
                return Err(EOPNOTSUPP);
            }
        }
        Ok(())
    }
}

/// Pinned pages with keys in a process's domain, which it cannot free meanwhile. The device sees
/// them at the address that the process does.
///
/// Dropping sleeps. The device's driver then kills the keys, and unpins the pages after that.
///
/// # Invariants
///
/// `raw` is ours, and is counted among the users of a domain of `_file`.
pub(crate) struct UserRegion {
    raw: NonNull<bindings::ib_mr>,
    _file: CommandFile,
}

// SAFETY: Any thread may destroy it.
unsafe impl Send for UserRegion {}
// SAFETY: A shared reference only reads keys, which never change.
unsafe impl Sync for UserRegion {}

impl UserRegion {
    /// Pins memory of the calling process, and registers it in the domain with the handle `pd`.
    ///
    /// `EBADF` if there is no such domain. Any other error is the driver's.
    pub(crate) fn new(
        file: CommandFile,
        pd: u32,
        address: usize,
        len: usize,
        access: Access,
        input: DriverInput,
    ) -> Result<Self> {
        if current!().mm().is_none() {
            return Err(EINVAL);
        }
        let locked = file.lock_pd(pd).ok_or(EBADF)?;
        let (device, pd) = (file.device.as_raw(), locked.as_raw());
        // SAFETY: The device is valid, and its operations do not change.
        if unsafe { (*device).ops.reg_user_mr.is_none() } {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: The domain and its context are valid, the operation exists, and the caller has
        // an address space. The driver checks the range and the input, as it does for uverbs.
        let raw = from_err_ptr(unsafe {
            let (start, len, bytes) = (address as u64, len as u64, input.address.as_const_ptr());
            bindings::reg_user_mr(pd, start, len, access.bits(), bytes, input.len)
        })?;
        let raw = NonNull::new(raw).ok_or(EIO)?;
        // SAFETY: The region is ours, and drivers leave these fields to their caller. The lock
        // keeps the domain alive until it has counted its new user.
        unsafe {
            let mr = raw.as_ptr();
            (*mr).device = device;
            (*mr).pd = pd;
            (*mr).type_ = bindings::IB_MR_TYPE_USER;
            (*mr).dm = ptr::null_mut();
            (*mr).sig_attrs = ptr::null_mut();
            (*mr).iova = address as u64;
            (*mr).length = len as u64;
            bindings::pd_add_user(pd);
        }
        drop(locked);
        // INVARIANT: It has just been registered and counted.
        Ok(Self { raw, _file: file })
    }

    /// The key for local work requests.
    pub(crate) fn local_key(&self) -> u32 {
        // SAFETY: By the invariant it is valid.
        unsafe { (*self.raw.as_ptr()).lkey }
    }

    /// The key for peers.
    pub(crate) fn remote_key(&self) -> u32 {
        // SAFETY: By the invariant it is valid.
        unsafe { (*self.raw.as_ptr()).rkey }
    }
}

impl Drop for UserRegion {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: By the invariants it is ours, and its domain and context are still there.
        if let Err(error) = to_result(unsafe { bindings::dereg_user_mr(self.raw.as_ptr()) }) {
            // The domain stays in use, so uverbs will leak it rather than hand it to another.
            kernel::pr_err_once!("cannot deregister a user MR ({error:?}), so it stays pinned\n");
        }
    }
}
