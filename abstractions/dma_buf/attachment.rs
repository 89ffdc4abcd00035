// SPDX-License-Identifier: GPL-2.0

//! Pinning a dma-buf and mapping it for a device, until the exporter revokes that.

use super::DmaBuf;
use crate::abstractions::{bindings, wait::jiffies};
use core::{cell::Cell, ops::Deref, ptr};
use kernel::{
    device::{Bound, Device},
    error::{from_err_ptr, to_result},
    prelude::*,
    task::might_sleep,
    time::Delta,
    types::Opaque,
};

/// Why a device has to stop using a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    /// The exporter is taking its memory back.
    Revoked,
    /// The [`Attachment`] is being dropped.
    Detaching,
}

/// Whoever has a device use a buffer.
pub(crate) trait Importer: Send + Sync + 'static {
    /// The device to map for.
    fn device(&self) -> &Device<Bound>;

    /// Whether that can reach memory which has no pages, such as another device's.
    fn allows_peer_to_peer(&self) -> bool;

    /// Ends all access to the mapping in bounded time, and returns whether it has. If it has not,
    /// the buffer stays pinned and mapped for good.
    ///
    /// It is called at most once, with the reservation lock held. It may sleep, but must not wait
    /// for that lock of any buffer, nor for a page fault.
    fn stop(&self, reason: Stop) -> bool;
}

/// The step at which an import has failed, with the exporter's error.
pub(crate) enum Refusal {
    Attach(Error),
    Pin(Error),
    Map(Error),
}

/// Bytes of a buffer that are contiguous for the device.
#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub(crate) address: u64,
    pub(crate) len: u32,
}

/// Holds the reservation lock of a buffer.
struct Locked<'a>(&'a DmaBuf);

impl<'a> Locked<'a> {
    fn new(buffer: &'a DmaBuf) -> Self {
        // SAFETY: The buffer is valid. With no context and no signals, locking cannot fail.
        unsafe { bindings::dma_buf_lock(buffer.0) };
        Self(buffer)
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        // SAFETY: This value holds the lock. It never leaves the function that made it.
        unsafe { bindings::dma_buf_unlock(self.0 .0) };
    }
}

/// What the exporter's callback reaches.
///
/// # Invariants
///
/// `table` is used only under the reservation lock. Unless it is null, it is a mapping of our
/// attachment, which then also has a pin, and the importer has not been stopped.
#[pin_data]
struct State<T> {
    #[pin]
    operations: Opaque<bindings::dma_buf_attach_ops>,
    table: Cell<*mut bindings::sg_table>,
    is_abandoned: Cell<bool>,
    #[pin]
    importer: T,
    buffer: DmaBuf,
}

impl<T: Importer> State<T> {
    /// Stops the importer, and then unmaps and unpins the buffer, if it is mapped.
    ///
    /// # Safety
    ///
    /// `raw` must be our attachment, and the reservation lock must be held.
    unsafe fn stop(&self, raw: *mut bindings::dma_buf_attachment, reason: Stop) {
        // INVARIANT: It is null before the importer is stopped.
        let table = self.table.replace(ptr::null_mut());
        // An exporter also calls when it moves a buffer that is not yet pinned, even to pin it.
        if table.is_null() {
            return;
        }
        let has_stopped = self.importer.stop(reason);
        self.is_abandoned.set(!has_stopped);
        // SAFETY: The lock is held, and by the invariant the mapping and the pin are ours.
        unsafe {
            if has_stopped {
                bindings::dma_buf_unmap_attachment(raw, table, bindings::DMA_BIDIRECTIONAL);
                bindings::dma_buf_unpin(raw);
            } else {
                bindings::dma_buf_abandon(raw);
            }
        }
    }

    /// # Safety
    ///
    /// Only the dma-buf core may call this, for an attachment whose private data is a `State<T>`.
    unsafe extern "C" fn invalidate(raw: *mut bindings::dma_buf_attachment) {
        // SAFETY: The core holds the reservation lock. The state is freed only after the
        // attachment has been detached or abandoned, and both need that lock.
        unsafe { (*bindings::dma_buf_importer_priv(raw).cast::<Self>()).stop(raw, Stop::Revoked) };
    }
}

/// A buffer that is pinned and mapped for the device of `T`, unless it has been revoked.
///
/// Either way the importer is stopped before the exporter gets its memory back. Everything here
/// sleeps, and so does dropping it.
///
/// # Invariants
///
/// `raw` is attached to the buffer of `state`, with that as its private data unless it has been
/// abandoned.
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::dma_buf::{Attachment, DmaBuf, Importer};
/// use kernel::time::Delta;
///
/// fn count_segments(fd: u32, importer: impl Importer) -> Result<usize> {
///     let attachment = Attachment::new(DmaBuf::get(fd)?, importer).map_err(|_| EINVAL)?;
///     // The exporter may still be moving the contents to where they are pinned.
///     while !attachment.wait_for_contents(Delta::from_secs(1))? {}
///     attachment.with_segments(|segments| segments.count()).ok_or(ENODEV)
/// }
/// ```
pub(crate) struct Attachment<T: Importer> {
    raw: *mut bindings::dma_buf_attachment,
    state: Pin<KBox<State<T>>>,
}

// SAFETY: Any thread may use or detach it, and `T` is `Send` and `Sync`.
unsafe impl<T: Importer> Send for Attachment<T> {}
// SAFETY: As above, and the cells are used only under the reservation lock.
unsafe impl<T: Importer> Sync for Attachment<T> {}

impl<T: Importer> Attachment<T> {
    /// Attaches, pins and maps all of `buffer`.
    pub(crate) fn new(buffer: DmaBuf, importer: impl PinInit<T>) -> Result<Self, Refusal> {
        // INVARIANT: There is no mapping yet.
        let state = pin_init!(State {
            operations: Opaque::uninit(),
            table: Cell::new(ptr::null_mut()),
            is_abandoned: Cell::new(false),
            importer <- importer,
            buffer,
        });
        let state = KBox::pin_init(state, GFP_KERNEL_ACCOUNT).map_err(Refusal::Attach)?;
        // SAFETY: Nothing else has the operations yet. They and the state are pinned, and outlive
        // the attachment, as does the importer that lends the device. A `Device` is a
        // `struct device`.
        let raw = from_err_ptr(unsafe {
            let (operations, importer) = (state.operations.get(), &state.importer);
            let invalidate = Some(State::<T>::invalidate as unsafe extern "C" fn(_));
            bindings::dma_buf_init_attach_ops(
                operations,
                importer.allows_peer_to_peer(),
                invalidate,
            );
            let device = ptr::from_ref(importer.device()).cast_mut().cast();
            let private = ptr::from_ref::<State<T>>(&state).cast_mut().cast();
            bindings::dma_buf_dynamic_attach(state.buffer.0, device, operations, private)
        });
        // INVARIANT: It has just been attached.
        let this = Self {
            raw: raw.map_err(Refusal::Attach)?,
            state,
        };
        this.pin_and_map()?;
        Ok(this)
    }

    fn pin_and_map(&self) -> Result<(), Refusal> {
        let _locked = Locked::new(self.buffer());
        // SAFETY: The attachment is valid and dynamic, and the lock is held.
        let table = unsafe {
            to_result(bindings::dma_buf_pin(self.raw)).map_err(Refusal::Pin)?;
            let table = bindings::dma_buf_map_attachment(self.raw, bindings::DMA_BIDIRECTIONAL);
            from_err_ptr(table).inspect_err(|_| bindings::dma_buf_unpin(self.raw))
        };
        // INVARIANT: It has just been pinned and mapped.
        self.state.table.set(table.map_err(Refusal::Map)?);
        Ok(())
    }

    /// The buffer.
    pub(crate) fn buffer(&self) -> &DmaBuf {
        &self.state.buffer
    }

    /// Waits for at most `limit` until the exporter has finished moving or clearing the contents,
    /// and returns whether it has. Until then the device must not use them.
    ///
    /// `ERESTARTSYS` if a signal comes first.
    pub(crate) fn wait_for_contents(&self, limit: Delta) -> Result<bool> {
        // SAFETY: The buffer is valid, and waiting needs no lock.
        let left =
            unsafe { bindings::dma_buf_wait_for_kernel_fences(self.buffer().0, jiffies(limit)) };
        to_result(left.min(0) as c_int)?;
        Ok(left != 0)
    }

    /// Shows `read` the mapping from its first byte on, unless it has been revoked.
    ///
    /// The addresses are good until the importer is stopped. `read` runs under the reservation lock.
    pub(crate) fn with_segments<R>(
        &self,
        read: impl FnOnce(&mut dyn Iterator<Item = Segment>) -> R,
    ) -> Option<R> {
        let _locked = Locked::new(self.buffer());
        // SAFETY: By the invariant it is null or a mapping, and the lock keeps it so.
        let table = unsafe { self.state.table.get().as_ref() }?;
        let mut entry = table.sgl;
        let mut segments = (0..table.nents).map(|_| {
            // SAFETY: The table has `nents` mapped entries, and the lock is still held.
            unsafe {
                let segment = Segment {
                    address: bindings::sg_dma_address(entry),
                    len: bindings::sg_dma_len(entry),
                };
                entry = bindings::sg_next(entry);
                segment
            }
        });
        Some(read(&mut segments))
    }
}

impl<T: Importer> Deref for Attachment<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.state.importer
    }
}

impl<T: Importer> Drop for Attachment<T> {
    fn drop(&mut self) {
        might_sleep();
        let locked = Locked::new(self.buffer());
        // SAFETY: By the invariant it is our attachment, and the lock is held.
        unsafe { self.state.stop(self.raw, Stop::Detaching) };
        let is_abandoned = self.state.is_abandoned.get();
        drop(locked);
        if !is_abandoned {
            // SAFETY: It is ours, has no mapping and no pin, and is not used again.
            unsafe { bindings::dma_buf_detach(self.buffer().0, self.raw) };
        }
    }
}
