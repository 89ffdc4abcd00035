// SPDX-License-Identifier: GPL-2.0

//! Listening for connection requests.
//!
//! C header: `include/rdma/ib_cm.h`

use super::{
    address::Interface,
    cm::{self, ConnectionId},
    device::Device,
    path::Path,
};
use crate::abstractions::bindings;
use core::{ptr, slice};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    task::might_sleep,
};

/// What a REQ says.
pub(crate) struct ReceivedReq<'a> {
    /// The port that it arrived on.
    pub(crate) port: u32,
    /// The interface of the GID that it arrived on.
    pub(crate) interface: Option<Interface>,
    /// The path as this side sees it.
    pub(crate) path: Path,
    pub(crate) is_rc: bool,
    pub(crate) uses_srq: bool,
    pub(crate) has_alternate_path: bool,
    pub(crate) rnr_retry_count: u8,
    pub(crate) data: &'a [u8],
}

/// The right to answer a REQ. If it is dropped, the REQ is forgotten and its sender tries again.
///
/// # Invariants
///
/// It exists only during the REQ callback of `id`, which returns 0 only if `adopted` is set.
pub(crate) struct Incoming<'a> {
    id: *mut bindings::ib_cm_id,
    device: &'a Device,
    adopted: &'a mut bool,
}

impl Incoming<'_> {
    /// Keeps the connection, to answer later.
    ///
    /// Dropping the result waits for the callback, so it must be handed to another thread.
    pub(crate) fn adopt<H: cm::Handler>(self, handler: Pin<KBox<H>>) -> ConnectionId<H> {
        *self.adopted = true;
        // SAFETY: By the invariant this is the REQ callback, which now returns 0.
        unsafe { ConnectionId::adopt(self.id, handler, self.device.clone()) }
    }

    /// Refuses the connection, with an `ib_cm_rej_reason`.
    pub(crate) fn reject(self, code: u32, data: &[u8]) -> Result {
        // SAFETY: By the invariant the ID is alive.
        unsafe { cm::send_rej(self.id, code, data) }
    }
}

/// Takes the requests for a service.
pub(crate) trait Handler: Send + Sync + 'static {
    /// Called in process context. Dropping the [`Listener`] waits for this.
    fn request(&self, request: &ReceivedReq<'_>, incoming: Incoming<'_>);
}

struct Context<H> {
    handler: H,
    device: Device,
}

/// A listener for one service ID on all ports of a device. Dropping sleeps.
///
/// # Invariants
///
/// `raw` is ours, and reports to the context through [`Self::on_event`].
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::rdma::{
///     cm::{self, ConnectionId, Psn, QpOffer, QpPolicy},
///     device::Device,
///     listener::{Handler, Incoming, Listener, ReceivedReq},
///     qp::QueuePair,
/// };
///
/// /// Passes the IDs of the requests that it likes to another thread, which calls `accept`.
/// struct Server<H: cm::Handler>(fn(ConnectionId<H>));
///
/// impl<H: cm::Handler + Default> Handler for Server<H> {
///     fn request(&self, request: &ReceivedReq<'_>, incoming: Incoming<'_>) {
///         const CONSUMER_DEFINED: u32 = 28;
///         if !request.data.starts_with(b"hello") {
///             let _ = incoming.reject(CONSUMER_DEFINED, &[]);
///         } else if let Ok(handler) = KBox::pin(H::default(), GFP_KERNEL) {
///             self.0(incoming.adopt(handler));
///         }
///     }
/// }
///
/// fn listen<H: Handler>(device: &Device, server: H) -> Result<Listener<H>> {
///     Listener::new(device, 0x1234, server)
/// }
///
/// fn accept(id: &ConnectionId<impl cm::Handler>, qp: &QueuePair, policy: QpPolicy) -> Result {
///     let offer = QpOffer { rdma_reads: 0, flow_control: true, rnr_retry_count: 7 };
///     let psn = Psn::random();
///     id.ready_to_receive(qp, Some(psn), policy)?;
///     id.send_rep(qp, psn, offer, &[])
/// }
/// ```
pub(crate) struct Listener<H: Handler> {
    raw: *mut bindings::ib_cm_id,
    _context: Pin<KBox<Context<H>>>,
}

// SAFETY: The ID may be destroyed from any thread, and `H` is `Send`.
unsafe impl<H: Handler> Send for Listener<H> {}

impl<H: Handler> Listener<H> {
    /// Starts listening. `EBUSY` if the device has a listener for `service_id`.
    pub(crate) fn new(device: &Device, service_id: u64, handler: H) -> Result<Self> {
        let context = Context {
            handler,
            device: device.clone(),
        };
        let context = KBox::pin(context, GFP_KERNEL_ACCOUNT)?;
        let pointer = ptr::from_ref::<Context<H>>(&context).cast_mut().cast();
        // SAFETY: The device is valid, and the context is dropped only after the ID.
        let raw = from_err_ptr(unsafe {
            bindings::ib_create_cm_id(device.as_raw(), Some(Self::on_event), pointer)
        })?;
        // INVARIANT: It has just been created.
        let listener = Self {
            raw,
            _context: context,
        };
        // SAFETY: The ID is valid.
        to_result(unsafe { bindings::ib_cm_listen(raw, service_id.to_be()) })?;
        Ok(listener)
    }

    /// Takes the first event of each ID that the CM makes for this listener.
    ///
    /// # Safety
    ///
    /// Only the CM may call this, for such an ID.
    unsafe extern "C" fn on_event(
        id: *mut bindings::ib_cm_id,
        event: *const bindings::ib_cm_event,
    ) -> c_int {
        // An error makes the CM destroy the ID, so that no later event can use the context. With
        // this one it sends no REJ of its own, which would be final.
        let forget = ENOMEM.to_errno();
        // SAFETY: The event is valid during the call.
        let event = unsafe { &*event };
        if event.event != bindings::IB_CM_REQ_RECEIVED {
            return forget;
        }
        // SAFETY: The new ID has the listener's context, and the CM holds the listener during the
        // call. A REQ has these parameters, a primary path, and that much private data. The ID
        // holds the GID entry, if there is one.
        let (context, request) = unsafe {
            let req = &event.param.req_rcvd;
            let len = bindings::IB_CM_REQ_PRIVATE_DATA_SIZE as usize;
            let entry = req.ppath_sgid_attr;
            let request = ReceivedReq {
                port: req.port.into(),
                interface: (!entry.is_null()).then(|| Interface::of(entry)).flatten(),
                path: Path::from_raw(*req.primary_path),
                is_rc: req.qp_type == bindings::IB_QPT_RC,
                uses_srq: bindings::req_uses_srq(req),
                has_alternate_path: !req.alternate_path.is_null(),
                rnr_retry_count: bindings::req_rnr_retry_count(req),
                data: slice::from_raw_parts(event.private_data.cast(), len),
            };
            (&*(*id).context.cast::<Context<H>>(), request)
        };
        let mut adopted = false;
        // INVARIANT: The borrows end with this callback.
        let incoming = Incoming {
            id,
            device: &context.device,
            adopted: &mut adopted,
        };
        context.handler.request(&request, incoming);
        if adopted {
            0
        } else {
            forget
        }
    }
}

impl<H: Handler> Drop for Listener<H> {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: By the invariant it is ours. This waits for the requests being handled.
        unsafe { bindings::ib_destroy_cm_id(self.raw) };
    }
}
