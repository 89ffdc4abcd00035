// SPDX-License-Identifier: GPL-2.0

//! Asking InfiniBand's subnet administrator for the LID of a GID.
//!
//! C header: `include/rdma/ib_sa.h`

use super::address::Address;
use crate::abstractions::{actor::Waker, bindings};
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{new_mutex, Mutex},
    types::Opaque,
};

/// What the core uses while it asks.
#[pin_data]
struct Context {
    client: Opaque<bindings::ib_sa_client>,
    record: Opaque<bindings::sa_path_rec>,
    /// The outcome: the answer, or 0 if there was none.
    #[pin]
    lid: Mutex<Option<u32>>,
    waker: Waker,
}

/// A path record query. Everything here sleeps, and so does dropping, which cancels it.
///
/// # Invariants
///
/// The context's client is registered, and `id` and `query` name its only query.
pub(super) struct PathQuery {
    context: Pin<KBox<Context>>,
    id: c_int,
    query: *mut bindings::ib_sa_query,
    /// The subnet's LID mask control.
    lmc: u8,
}

impl PathQuery {
    /// Asks for the path with the GIDs and the P_Key of `record`. `waker` is woken for the outcome.
    pub(super) fn start(
        address: &Address,
        record: bindings::sa_path_rec,
        timeout_ms: u32,
        waker: Waker,
    ) -> Result<Self> {
        let (device, port) = (address.device().as_raw(), address.port());
        // SAFETY: An address has a valid device and port.
        if !unsafe { bindings::rdma_cap_ib_sa(device, port) } {
            return Err(ENODEV);
        }
        let lmc = address.link()?.lmc;
        let context = pin_init!(Context {
            client: Opaque::uninit(),
            record: Opaque::new(record),
            lid <- new_mutex!(None),
            waker,
        });
        let context = KBox::pin_init(context, GFP_KERNEL_ACCOUNT)?;
        let mut query = ptr::null_mut();
        // SAFETY: The port has a subnet administrator. The context is pinned, and is freed only
        // after its client has been unregistered, which waits for the query.
        let id = unsafe {
            bindings::ib_sa_register_client(context.client.get());
            bindings::ib_sa_path_rec_get(
                context.client.get(),
                device,
                port,
                context.record.get(),
                bindings::path_by_gids_mask(),
                timeout_ms as c_ulong,
                kernel::bindings::GFP_KERNEL,
                Some(Self::on_result),
                ptr::from_ref::<Context>(&context).cast_mut().cast(),
                &mut query,
            )
        };
        // INVARIANT: Both have just been done.
        let this = Self {
            context,
            id,
            query,
            lmc,
        };
        to_result(id).map(|()| this)
    }

    pub(super) fn is_finished(&self) -> bool {
        self.context.lid.lock().is_some()
    }

    /// The remote LID, if there has been an answer, with the path bits that `old` has.
    pub(super) fn lid(&self, old: u32) -> Option<u32> {
        let path_bits = (1 << self.lmc) - 1;
        let lid = self.context.lid.lock().filter(|&lid| lid != 0)?;
        Some(lid & !path_bits | old & path_bits)
    }

    /// # Safety
    ///
    /// `context` must be a live [`Context`], and `record` valid if `status` is 0.
    unsafe extern "C" fn on_result(
        status: c_int,
        record: *mut bindings::sa_path_rec,
        _count: c_uint,
        context: *mut c_void,
    ) {
        // SAFETY: Guaranteed by the caller.
        let (context, lid) = unsafe {
            let lid = (status == 0).then(|| bindings::sa_path_get_dlid(record));
            (&*context.cast::<Context>(), lid.map_or(0, u32::from_be))
        };
        *context.lid.lock() = Some(lid);
        context.waker.wake();
    }
}

impl Drop for PathQuery {
    fn drop(&mut self) {
        let outcome = self.context.lid.lock();
        if self.id >= 0 && outcome.is_none() {
            // SAFETY: The core frees the query only after the callback, which waits for the lock.
            // Cancelling does not call it.
            unsafe { bindings::ib_sa_cancel_query(self.id, self.query) };
        }
        drop(outcome);
        // SAFETY: By the invariant the client is registered. This waits for the callback.
        unsafe { bindings::ib_sa_unregister_client(self.context.client.get()) };
    }
}
