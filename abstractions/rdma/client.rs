// SPDX-License-Identifier: GPL-2.0

//! Following RDMA devices as they come and go.
//!
//! C header: `include/rdma/ib_verbs.h`

use super::device::Device;
use crate::abstractions::bindings;
use core::ptr;
use kernel::{
    error::{from_result, to_result},
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Release},
        Arc, Completion,
    },
    task::might_sleep,
    types::Opaque,
};

/// Something that happened to a device.
#[derive(Clone, Copy)]
pub(crate) enum DeviceEvent {
    /// The state, the LID, the GID table or the P_Key table of a port has changed.
    PortChanged,
    /// The device has stopped working.
    Fatal,
}

/// A user of RDMA devices. All calls may sleep.
pub(crate) trait Client: Send + Sync + 'static {
    /// What the client keeps for each device.
    type Data: Send + Sync;

    /// A device has appeared. On an error the client hears no more of it.
    fn add(&self, device: Device) -> Result<Self::Data>;

    /// Reports an event, between `add` and `remove`.
    fn event(data: &Self::Data, event: DeviceEvent);

    /// A device is going. Its removal then waits until every [`Device`] for it has been dropped.
    fn remove(&self, data: Self::Data);
}

/// The address of the one [`Inner`], or 0. The core's `add` callback has no context argument.
static REGISTERED: Atomic<usize> = Atomic::new(0);

struct Inner<T> {
    raw: Opaque<bindings::ib_client>,
    client: T,
}

/// The client data of a device.
#[repr(C)]
struct Binding<T: Client> {
    events: Opaque<bindings::ib_event_handler>,
    /// `None` only until `add` has returned.
    data: Option<T::Data>,
    released: Arc<Completion>,
}

/// A registered client, of which a module can have one. Dropping sleeps, and removes every device.
///
/// # Invariants
///
/// `raw` is registered with callbacks made for `T`, and [`REGISTERED`] points at the box.
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::rdma::{
///     client::{Client, DeviceEvent, Registration},
///     device::Device,
/// };
///
/// struct Monitor;
///
/// impl Client for Monitor {
///     type Data = Device;
///
///     fn add(&self, device: Device) -> Result<Device> {
///         Ok(device)
///     }
///
///     fn event(device: &Device, event: DeviceEvent) {
///         if let DeviceEvent::Fatal = event {
///             pr_warn!("{} has failed\n", device);
///         }
///     }
///
///     // The removal goes on once `device` and all that was made from it have been dropped.
///     fn remove(&self, _device: Device) {}
/// }
///
/// let _client = Registration::new(c"monitor", Monitor)?;
/// # Ok::<(), Error>(())
/// ```
pub(crate) struct Registration<T: Client>(Pin<KBox<Inner<T>>>);

// SAFETY: It may be unregistered from any thread, and `T` is `Send`.
unsafe impl<T: Client> Send for Registration<T> {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl<T: Client> Sync for Registration<T> {}

impl<T: Client> Registration<T> {
    /// Registers `client`, which is told of the existing devices before this returns.
    pub(crate) fn new(name: &'static CStr, client: T) -> Result<Self> {
        let raw = Opaque::new(bindings::ib_client {
            name: name.as_char_ptr(),
            add: Some(Self::add),
            remove: Some(Self::remove),
            ..Default::default()
        });
        let inner = KBox::pin(Inner { raw, client }, GFP_KERNEL)?;
        REGISTERED
            .cmpxchg(0, ptr::from_ref(&*inner) as usize, Full)
            .map_err(|_| EBUSY)?;
        // SAFETY: The structure is pinned, and is unregistered before it is freed.
        to_result(unsafe { bindings::ib_register_client(inner.raw.get()) })
            .inspect_err(|_| REGISTERED.store(0, Release))?;
        // INVARIANT: Both have just been done.
        Ok(Self(inner))
    }

    /// The registered client.
    ///
    /// # Safety
    ///
    /// Only for the client callbacks, and the result may not outlive the callback.
    unsafe fn inner<'a>() -> &'a Inner<T> {
        // SAFETY: Callbacks run only while `REGISTERED` points at their `Inner<T>`.
        unsafe { &*(REGISTERED.load(Acquire) as *const Inner<T>) }
    }

    /// # Safety
    ///
    /// Only the RDMA core may call this, for the registered client.
    unsafe extern "C" fn add(raw: *mut bindings::ib_device) -> c_int {
        // SAFETY: This is a client callback.
        let inner = unsafe { Self::inner() };
        from_result(|| {
            let released = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
            let mut binding = KBox::new(
                Binding::<T> {
                    events: Opaque::new(bindings::ib_event_handler {
                        device: raw,
                        handler: Some(Self::event),
                        list: Default::default(),
                    }),
                    data: None,
                    released: released.clone(),
                },
                GFP_KERNEL,
            )?;
            // SAFETY: The core sets the ID before any callback, and then leaves it alone.
            let id = unsafe { (*inner.raw.get()).client_id };
            // SAFETY: The device is usable until this fails or `remove` returns, and both wait
            // for `released` first.
            let device = unsafe { Device::new(raw, id, released.clone()) }?;
            let data = inner.client.add(device);
            binding.data = Some(data.inspect_err(|_| released.wait_for_completion())?);

            let binding = KBox::into_raw(binding);
            // SAFETY: The binding starts with its event handler, and stays in place until
            // `remove` has unregistered that.
            unsafe {
                bindings::ib_set_client_data(raw, inner.raw.get(), binding.cast());
                bindings::ib_register_event_handler(binding.cast());
            }
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// Only the RDMA core may call this, with the client data that `add` set.
    unsafe extern "C" fn remove(_raw: *mut bindings::ib_device, binding: *mut c_void) {
        // SAFETY: This is the box from `add`. Unregistering waits for events in progress, after
        // which nothing else refers to it.
        let binding = KBox::into_inner(unsafe {
            bindings::ib_unregister_event_handler(binding.cast());
            KBox::from_raw(binding.cast::<Binding<T>>())
        });
        if let Some(data) = binding.data {
            // SAFETY: This is a client callback.
            unsafe { Self::inner() }.client.remove(data);
        }
        binding.released.wait_for_completion();
    }

    /// # Safety
    ///
    /// Only the RDMA core may call this, with the handler that `add` registered.
    unsafe extern "C" fn event(
        handler: *mut bindings::ib_event_handler,
        event: *mut bindings::ib_event,
    ) {
        // SAFETY: The handler is the first field of a live binding, and the event is valid.
        let (binding, event) = unsafe { (&*handler.cast::<Binding<T>>(), &*event) };
        let event = match event.event {
            bindings::IB_EVENT_DEVICE_FATAL => DeviceEvent::Fatal,
            bindings::IB_EVENT_PORT_ACTIVE
            | bindings::IB_EVENT_PORT_ERR
            | bindings::IB_EVENT_LID_CHANGE
            | bindings::IB_EVENT_PKEY_CHANGE
            | bindings::IB_EVENT_GID_CHANGE => DeviceEvent::PortChanged,
            _ => return,
        };
        if let Some(data) = &binding.data {
            T::event(data, event);
        }
    }
}

impl<T: Client> Drop for Registration<T> {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: By the invariant it is registered. This waits for its callbacks.
        unsafe { bindings::ib_unregister_client(self.0.raw.get()) };
        REGISTERED.store(0, Release);
    }
}
