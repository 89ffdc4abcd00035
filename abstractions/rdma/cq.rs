// SPDX-License-Identifier: GPL-2.0

//! Completion queues that are polled in batches, in a softirq.
//!
//! `ib_alloc_cq` calls back once for each completion, with no word of where a batch ends.
//!
//! C header: `include/rdma/ib_verbs.h`

use super::device::Device;
use crate::abstractions::{
    bindings,
    poller::{Poller, BUDGET},
    shared::Shared,
};
use core::{cell::UnsafeCell, ptr, slice};
use kernel::{
    container_of,
    error::from_err_ptr,
    prelude::*,
    str::BStr,
    sync::{
        atomic::{Acquire, Atomic, AtomicFlag, Full, Relaxed},
        SetOnce,
    },
    task::might_sleep,
};

/// The most completions in a batch.
pub(crate) const BATCH: usize = 32;

/// How soon a completion is handled when its driver reports it from a thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// In an interrupt, which stops the driver's thread meanwhile.
    AtOnce,
    /// From a work item, so that a batch can gather.
    Batched,
}

/// How a work request ended: an `ib_wc_status`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Status(bindings::ib_wc_status);

impl Status {
    /// It was carried out.
    pub(crate) const SUCCESS: Self = Self(bindings::IB_WC_SUCCESS);
    /// Its queue pair failed first.
    pub(crate) const FLUSHED: Self = Self(bindings::IB_WC_WR_FLUSH_ERR);

    /// Whether the peer did not answer.
    pub(crate) fn is_unanswered(self) -> bool {
        self.0 == bindings::IB_WC_RETRY_EXC_ERR
    }

    /// Whether a key, an address or a length was wrong.
    pub(crate) fn is_access_error(self) -> bool {
        matches!(
            self.0,
            bindings::IB_WC_LOC_LEN_ERR
                | bindings::IB_WC_LOC_PROT_ERR
                | bindings::IB_WC_LOC_ACCESS_ERR
                | bindings::IB_WC_REM_ACCESS_ERR
        )
    }

    /// The number that verbs gives it.
    pub(crate) fn code(self) -> u8 {
        self.0 as u8
    }

    /// What it means.
    pub(crate) fn description(self) -> &'static BStr {
        // SAFETY: This returns a static string for any value.
        let text = unsafe { CStr::from_char_ptr(bindings::ib_wc_status_msg(self.0)) };
        BStr::from_bytes(text.to_bytes())
    }
}

/// A completion that a device has reported. Safe code cannot make one up.
#[repr(transparent)]
pub(crate) struct WorkCompletion(bindings::ib_wc);

impl WorkCompletion {
    /// The ID of the request.
    #[inline]
    pub(super) fn id(&self) -> u64 {
        // SAFETY: Every request on these queues has a `wr_id`.
        unsafe { self.0.__bindgen_anon_1.wr_id }
    }

    #[inline]
    pub(super) fn set_id(&mut self, id: u64) {
        self.0.__bindgen_anon_1.wr_id = id;
    }

    /// How the request ended.
    #[inline]
    pub(crate) fn status(&self) -> Status {
        Status(self.0.status)
    }

    /// For a good receive: whether an RDMA write used it, and not a send.
    #[inline]
    pub(crate) fn is_write(&self) -> bool {
        self.0.opcode == bindings::IB_WC_RECV_RDMA_WITH_IMM
    }

    /// For a good receive: the bytes transferred.
    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.0.byte_len
    }

    /// For a good receive: the immediate data, in host order.
    #[inline]
    pub(crate) fn immediate(&self) -> Option<u32> {
        // SAFETY: Both members of the union are plain 32-bit integers.
        let data = u32::from_be(unsafe { self.0.ex.imm_data });
        (self.0.wc_flags as u32 & bindings::IB_WC_WITH_IMM != 0).then_some(data)
    }
}

/// Takes the completions of a queue. All calls are in a softirq, and never two at once.
pub(crate) trait Handler: Send + Sync + 'static {
    /// Working space that only these calls use.
    type Scratch: Send;

    /// How many completions can be taken now. After 0, it is asked again shortly.
    fn capacity(&self, scratch: &mut Self::Scratch) -> usize;

    /// Handles a batch, oldest first, and says how urgent the next one is.
    ///
    /// `earlier` completions have been handled since the driver's last report.
    fn completed(
        &self,
        scratch: &mut Self::Scratch,
        batch: &mut [WorkCompletion],
        earlier: usize,
    ) -> Urgency;

    /// The queue has overflowed or broken, and may have lost completions.
    fn failed(&self);
}

/// An `ib_cq`. Dropping sleeps.
///
/// # Invariants
///
/// `raw` is a queue on `device`, and outlives the queue pairs that use it.
pub(super) struct RawCq {
    raw: *mut bindings::ib_cq,
    device: Device,
    /// Polling finds nothing any more.
    abandoned: AtomicFlag,
}

// SAFETY: Verbs on a queue may be called from any thread, concurrently.
unsafe impl Send for RawCq {}
// SAFETY: As above.
unsafe impl Sync for RawCq {}

impl RawCq {
    /// Creates a queue, which is not armed.
    ///
    /// # Safety
    ///
    /// It must be safe to call the handlers with `context`, in any context, until the result has
    /// been dropped. `on_event` must not look at its event.
    pub(super) unsafe fn new(
        device: &Device,
        entries: u32,
        vector: u32,
        on_completion: unsafe extern "C" fn(*mut bindings::ib_cq, *mut c_void),
        on_event: Option<unsafe extern "C" fn(*mut bindings::ib_event, *mut c_void)>,
        context: *const c_void,
    ) -> Result<Self> {
        let limits = device.limits();
        if !(1..=limits.cq_entries).contains(&entries) || vector >= limits.vectors.max(1) {
            return Err(EINVAL);
        }
        let attr = bindings::ib_cq_init_attr {
            cqe: entries,
            comp_vector: vector,
            flags: 0,
        };
        // SAFETY: The device is valid, and the caller answers for the handlers.
        let raw = from_err_ptr(unsafe {
            let context = context.cast_mut();
            bindings::ib_create_cq(
                device.as_raw(),
                Some(on_completion),
                on_event,
                context,
                &attr,
            )
        })?;
        // INVARIANT: It has just been created.
        Ok(Self {
            raw,
            device: device.clone(),
            abandoned: AtomicFlag::new(false),
        })
    }

    pub(super) fn as_raw(&self) -> *mut bindings::ib_cq {
        self.raw
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    /// Ends the polling from softirqs for good, and reports that as a failure of the queue. Sleeps.
    pub(super) fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
        // SAFETY: This may sleep, and a softirq is a read-side section. The queue is valid, and its
        // creator has made the handler safe to call in any context.
        unsafe {
            kernel::bindings::synchronize_rcu();
            if let Some(handler) = (*self.raw).event_handler {
                handler(ptr::null_mut(), (*self.raw).cq_context);
            }
        }
    }

    /// Takes completions into `buffer`.
    #[inline]
    pub(super) fn poll<'a>(&self, buffer: &'a mut [bindings::ib_wc]) -> &'a mut [WorkCompletion] {
        // SAFETY: By the invariant the queue is valid, and there is room for that many.
        let count =
            unsafe { bindings::ib_poll_cq(self.raw, buffer.len() as c_int, buffer.as_mut_ptr()) };
        // SAFETY: The driver filled no more than it was given, and the wrapper is transparent.
        unsafe { slice::from_raw_parts_mut(buffer.as_mut_ptr().cast(), count.max(0) as usize) }
    }

    /// Asks for a callback at the next completion. Returns whether one may have come before that.
    #[inline]
    pub(super) fn arm(&self) -> bool {
        let flags = bindings::IB_CQ_NEXT_COMP | bindings::IB_CQ_REPORT_MISSED_EVENTS;
        // SAFETY: By the invariant the queue is valid.
        unsafe { bindings::ib_req_notify_cq(self.raw, flags) > 0 }
    }
}

impl Drop for RawCq {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: By the invariant it is valid and unused. This waits for its handlers.
        unsafe { bindings::ib_destroy_cq(self.raw) };
    }
}

struct Polling<S> {
    buffer: [bindings::ib_wc; BATCH],
    scratch: S,
}

/// A completion queue and its handler. Dropping sleeps.
///
/// # Invariants
///
/// `raw` is set before the value is handed out. Only the poller's callback uses `polling`.
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::{
///     rdma::{
///         cq::{CompletionQueue, Handler, Status, Urgency, WorkCompletion, BATCH},
///         device::Device,
///     },
///     shared::Shared,
/// };
///
/// struct ErrorLog;
///
/// impl Handler for ErrorLog {
///     type Scratch = ();
///
///     fn capacity(&self, (): &mut ()) -> usize {
///         BATCH
///     }
///
///     fn completed(&self, (): &mut (), batch: &mut [WorkCompletion], _: usize) -> Urgency {
///         for completion in batch.iter().filter(|it| it.status() != Status::SUCCESS) {
///             pr_warn!("QP {}: {}\n", completion.tag(), completion.status().description());
///         }
///         Urgency::Batched
///     }
///
///     fn failed(&self) {
///         pr_err!("completions have been lost\n");
///     }
/// }
///
/// fn new_cq(device: &Device) -> Result<Shared<CompletionQueue<ErrorLog>>> {
///     let (entries, vector) = (256, 0);
///     CompletionQueue::new(device, entries, vector, ErrorLog, ())
/// }
/// ```
#[pin_data(PinnedDrop)]
pub(crate) struct CompletionQueue<H: Handler> {
    /// Dropped before everything that its handlers use, the poller included.
    raw: SetOnce<RawCq>,
    #[pin]
    poller: Poller,
    failed: Atomic<u32>,
    polling: KBox<UnsafeCell<Polling<H::Scratch>>>,
    handler: H,
}

// SAFETY: The handler and its scratch space are `Send`, and the poller is tied to no thread.
unsafe impl<H: Handler> Send for CompletionQueue<H> {}
// SAFETY: The handler is `Sync`, and by the invariant `polling` is not shared.
unsafe impl<H: Handler> Sync for CompletionQueue<H> {}

impl<H: Handler> CompletionQueue<H> {
    /// Creates a queue that holds at least `entries` completions.
    pub(crate) fn new(
        device: &Device,
        entries: u32,
        vector: u32,
        handler: H,
        scratch: H::Scratch,
    ) -> Result<Shared<Self>> {
        let polling = KBox::init(
            init!(Polling {
                buffer <- pin_init::init_array_from_fn(|_| bindings::ib_wc::default()),
                scratch,
            }),
            GFP_KERNEL_ACCOUNT,
        )?;
        // SAFETY: `UnsafeCell` is transparent.
        let polling = unsafe { KBox::from_raw(KBox::into_raw(polling).cast()) };
        let queue = Shared::pin_init(pin_init!(Self {
            raw: SetOnce::new(),
            // SAFETY: It is the field that `run` expects, and dropping starts by stopping it.
            poller <- unsafe { Poller::new(Self::run) },
            failed: Atomic::new(0),
            polling,
            handler,
        }))?;
        // SAFETY: The context is a pinned `Self`, which owns the result and outlives it.
        let raw = unsafe {
            let context = ptr::from_ref::<Self>(&queue).cast();
            let on_event = Some(Self::on_event as unsafe extern "C" fn(_, _));
            RawCq::new(
                device,
                entries,
                vector,
                Self::on_completion,
                on_event,
                context,
            )
        }?;
        // No queue pair uses it yet, so nothing is missed.
        raw.arm();
        // INVARIANT: It is set here.
        queue.raw.populate(raw);
        Ok(queue)
    }

    /// The handler.
    pub(crate) fn handler(&self) -> &H {
        &self.handler
    }

    #[inline]
    fn pollable(&self) -> Option<&RawCq> {
        self.raw.as_ref().filter(|raw| !raw.abandoned.load(Relaxed))
    }

    pub(super) fn raw(&self) -> Result<&RawCq> {
        self.raw.as_ref().ok_or(EINVAL)
    }

    /// A driver's callback can hold the lock that polling takes, so this is all that it does.
    ///
    /// # Safety
    ///
    /// `this` must be a `Self` whose queue has not been destroyed.
    unsafe extern "C" fn on_completion(_cq: *mut bindings::ib_cq, this: *mut c_void) {
        // SAFETY: The poller outlives the queue. No reference to the whole is made, since it may
        // be in the middle of being dropped.
        unsafe { &(*this.cast::<Self>()).poller }.schedule();
    }

    /// # Safety
    ///
    /// As for [`Self::on_completion`].
    unsafe extern "C" fn on_event(_event: *mut bindings::ib_event, this: *mut c_void) {
        // SAFETY: As there.
        unsafe {
            (*this.cast::<Self>()).failed.xchg(1, Full);
            Self::on_completion(ptr::null_mut(), this);
        }
    }

    /// # Safety
    ///
    /// Only the `poller` of a `Self` may call this.
    unsafe extern "C" fn run(softirq: *mut bindings::irq_poll, _budget: c_int) -> c_int {
        // SAFETY: Guaranteed by the caller.
        let this = unsafe { container_of!(softirq.cast::<Poller>(), Self, poller) };
        let drain = || {
            // SAFETY: Dropping starts by waiting for the turn, and no two drains overlap.
            unsafe { (*this).drain(&mut *(*this).polling.get()) }
        };
        let rearm = || {
            // SAFETY: Dropping starts by waiting for the turn.
            let this = unsafe { &*this };
            // An event that came during the drain could not schedule another turn.
            this.pollable().is_some_and(RawCq::arm) || this.failed.fetch_add(0, Full) != 0
        };
        // SAFETY: This is the poller's callback, and ends here.
        unsafe { Poller::turn(softirq, drain, rearm) }
    }

    /// Handles completions for one turn. Returns how many, if that has emptied the queue.
    #[inline]
    fn drain(&self, Polling { buffer, scratch }: &mut Polling<H::Scratch>) -> Option<usize> {
        if self.failed.load(Relaxed) != 0 && self.failed.xchg(0, Acquire) != 0 {
            self.handler.failed();
        }
        let Some(raw) = self.pollable() else {
            return Some(0);
        };
        let mut handled = 0;
        while handled < BUDGET {
            let wanted = self.handler.capacity(scratch).min(BATCH);
            let batch = raw.poll(buffer.get_mut(..wanted).filter(|_| wanted != 0)?);
            if !batch.is_empty() {
                let urgency = self.handler.completed(scratch, batch, handled);
                self.poller.prefer_thread(urgency == Urgency::Batched);
            }
            handled += batch.len();
            if batch.len() < wanted {
                return Some(handled);
            }
        }
        None
    }
}

#[pinned_drop]
impl<H: Handler> PinnedDrop for CompletionQueue<H> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: This is the only call.
        unsafe { self.poller.stop() };
    }
}
