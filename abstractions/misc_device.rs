// SPDX-License-Identifier: GPL-2.0

//! A misc device with a mode and `poll`, which `kernel::miscdevice` has not.
//!
//! C header: `include/linux/miscdevice.h`

use core::mem::offset_of;
use kernel::{
    bindings,
    error::{from_result, to_result},
    fs::File,
    mm::virt::VmaNew,
    prelude::*,
    sync::poll::PollTable,
    task::might_sleep,
    types::Opaque,
};

/// What `poll` reports.
pub(crate) struct Readiness {
    pub(crate) readable: bool,
    pub(crate) hung_up: bool,
}

/// An open file. It is dropped, in process context, when the file is released.
pub(crate) trait Operations: Send + Sync + Sized + 'static {
    /// What all files of the device are opened with.
    type Context: Send + Sync;

    /// Opens a file.
    fn open(context: &Self::Context) -> Result<Pin<KBox<Self>>>;

    /// Handles an ioctl.
    fn ioctl(&self, command: u32, argument: UserPtr) -> Result<isize>;

    /// Sets up a new mapping.
    fn mmap(&self, vma: &VmaNew) -> Result;

    /// Registers with `table`, and reports the file's state.
    fn poll(&self, file: &File, table: PollTable<'_>) -> Readiness;
}

#[repr(C)]
struct Device<T: Operations> {
    misc: Opaque<bindings::miscdevice>,
    context: T::Context,
}

/// A registered device. Dropping sleeps, and removes it.
///
/// # Invariants
///
/// `misc` is registered, with operations made for `T`.
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::misc_device::{Operations, Readiness, Registration};
/// use kernel::{fs::File, mm::virt::VmaNew, sync::poll::PollTable};
///
/// /// Answers every ioctl with the number that the device was registered with.
/// struct Answer(isize);
///
/// impl Operations for Answer {
///     type Context = isize;
///
///     fn open(number: &isize) -> Result<Pin<KBox<Self>>> {
///         Ok(KBox::pin(Self(*number), GFP_KERNEL)?)
///     }
///
///     fn ioctl(&self, _command: u32, _argument: UserPtr) -> Result<isize> {
///         Ok(self.0)
///     }
///
///     fn mmap(&self, _vma: &VmaNew) -> Result {
///         Err(ENODEV)
///     }
///
///     fn poll(&self, _file: &File, _table: PollTable<'_>) -> Readiness {
///         Readiness { readable: true, hung_up: false }
///     }
/// }
///
/// // `/dev/answer` exists until this is dropped.
/// let _device = Registration::<Answer>::new(c"answer", 0o444, 42)?;
/// # Ok::<(), Error>(())
/// ```
pub(crate) struct Registration<T: Operations>(Pin<KBox<Device<T>>>);

// SAFETY: It may be deregistered from any thread, and the context is `Send`.
unsafe impl<T: Operations> Send for Registration<T> {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl<T: Operations> Sync for Registration<T> {}

impl<T: Operations> Registration<T> {
    const OPERATIONS: &'static bindings::file_operations = &bindings::file_operations {
        #[cfg(MODULE)]
        owner: (&raw const bindings::__this_module).cast_mut(),
        open: Some(Self::open),
        release: Some(Self::release),
        unlocked_ioctl: Some(Self::ioctl),
        mmap: Some(Self::mmap),
        poll: Some(Self::poll),
        llseek: Some(bindings::noop_llseek),
        ..pin_init::zeroed()
    };

    /// Creates `/dev/<name>` with the permissions in `mode`.
    pub(crate) fn new(name: &'static CStr, mode: u16, context: T::Context) -> Result<Self> {
        let misc = Opaque::new(bindings::miscdevice {
            minor: bindings::MISC_DYNAMIC_MINOR as c_int,
            name: name.as_char_ptr(),
            fops: Self::OPERATIONS,
            mode,
            ..pin_init::zeroed()
        });
        let device = KBox::pin(Device::<T> { misc, context }, GFP_KERNEL)?;
        // SAFETY: The structure is pinned, and is deregistered before it is freed.
        to_result(unsafe { bindings::misc_register(device.misc.get()) })?;
        // INVARIANT: It has just been registered.
        Ok(Self(device))
    }

    /// The `T` of an open file.
    ///
    /// # Safety
    ///
    /// `file` must have been opened by [`Self::open`], and not be released during `'a`.
    #[inline]
    unsafe fn private<'a>(file: *mut bindings::file) -> &'a T {
        // SAFETY: `open` stored a box there, which only `release` frees.
        unsafe { &*(*file).private_data.cast::<T>() }
    }

    /// # Safety
    ///
    /// Only the misc core may call this, for a `Registration<T>`.
    unsafe extern "C" fn open(_inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        const { assert!(offset_of!(Device<T>, misc) == 0) };
        // SAFETY: `misc_open` points `private_data` at the `miscdevice`, and holds the mutex that
        // `misc_deregister` takes.
        let device = unsafe { &*(*file).private_data.cast::<Device<T>>() };
        from_result(|| {
            let private = T::open(&device.context)?;
            // SAFETY: The value stays where it is until `release` drops it, and the file is not
            // shared yet.
            unsafe {
                (*file).private_data = KBox::into_raw(Pin::into_inner_unchecked(private)).cast();
            }
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// Only the VFS may call this, for a file that [`Self::open`] opened.
    unsafe extern "C" fn release(_inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: This is the box from `open`, and no operation is running or will run.
        drop(unsafe { KBox::from_raw((*file).private_data.cast::<T>()) });
        0
    }

    /// # Safety
    ///
    /// As for [`Self::release`].
    unsafe extern "C" fn ioctl(file: *mut bindings::file, cmd: c_uint, arg: c_ulong) -> c_long {
        // SAFETY: The VFS holds the file during the call.
        let private = unsafe { Self::private(file) };
        private
            .ioctl(cmd, UserPtr::from_addr(arg))
            .unwrap_or_else(|error| error.to_errno() as c_long)
    }

    /// # Safety
    ///
    /// As for [`Self::release`].
    unsafe extern "C" fn mmap(
        file: *mut bindings::file,
        vma: *mut bindings::vm_area_struct,
    ) -> c_int {
        // SAFETY: The VFS holds the file during the call, and the area is being set up.
        let (private, vma) = unsafe { (Self::private(file), VmaNew::from_raw(vma)) };
        from_result(|| private.mmap(vma).map(|()| 0))
    }

    /// # Safety
    ///
    /// As for [`Self::release`].
    unsafe extern "C" fn poll(
        file: *mut bindings::file,
        table: *mut bindings::poll_table,
    ) -> bindings::__poll_t {
        // SAFETY: The VFS holds the file during the call, not through `fdget_pos`, and the table
        // is null or valid for it.
        let state = unsafe {
            Self::private(file).poll(File::from_raw_file(file), PollTable::from_raw(table))
        };
        let flag = |set: bool, mask: bindings::__poll_t| if set { mask } else { 0 };
        flag(state.readable, super::bindings::EPOLLIN)
            | flag(state.hung_up, super::bindings::EPOLLHUP)
    }
}

impl<T: Operations> Drop for Registration<T> {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: By the invariant it is registered. Open files do not refer to it.
        unsafe { bindings::misc_deregister(self.0.misc.get()) };
    }
}
