// SPDX-License-Identifier: GPL-2.0

//! Posting requests, and matching completions to them.
//!
//! Every request is signalled, and a queue completes in order, so each send completion of a queue
//! pair ends its oldest send. That also makes draining a matter of counting.
//!
//! The irdma of Linux 6.18 and 7.0 also flushes the padding of its send queue, under the IDs of
//! sends that succeeded earlier. So sends are numbered, and those completions are ignored, but for
//! the rare one whose number has come round again. Failed sends are only counted, since mlx5 can
//! repeat their IDs and irdma can reorder them.

use super::{
    cq::{Status, WorkCompletion},
    mr::Region,
    qp::{Depth, QpResources},
};
use crate::abstractions::{bindings, shared::Shared};
use core::{
    mem::{self, ManuallyDrop, MaybeUninit},
    ptr,
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// The most writes in one call to the driver.
pub(crate) const WRITE_CHAIN: usize = 16;
const RECEIVE_CHAIN: usize = 32;

// From its top, a request's ID is the caller's tag, a serial number of the queue pair, the number
// of a send, which wraps, and a bit for a receive.
const TAG_SHIFT: u32 = 56;
const SERIAL_STEP: u64 = SEND_STEP << u16::BITS;
const SEND_STEP: u64 = 2;
const RECEIVE: u64 = 1;
const SPENT: u64 = 0;
static NEXT_SERIAL: Atomic<u64> = Atomic::new(SPENT + SERIAL_STEP);

impl WorkCompletion {
    /// The tag of the [`WorkQueues`] that the request was posted on.
    #[inline]
    pub(crate) fn tag(&self) -> u8 {
        (self.id() >> TAG_SHIFT) as u8
    }
}

/// Owns the memory that a write is sent from, which is held until the write completes.
pub(crate) trait WriteSource: 'static {
    /// The memory. A write that has none is refused.
    fn region(&self) -> Option<&Region>;
}

/// An RDMA write with immediate data.
pub(crate) struct RdmaWrite<W> {
    /// Comes back with the completion.
    pub(crate) source: W,
    pub(crate) local_address: u64,
    pub(crate) len: u32,
    pub(crate) remote_address: u64,
    pub(crate) remote_key: u32,
    /// In host order.
    pub(crate) immediate: u32,
}

/// The request that a completion was for.
pub(crate) enum Completed<W> {
    Write(W),
    EmptySend,
    EmptySendWithImmediate,
    Receive,
}

/// The two queues of a [`super::qp::QueuePair`], with a `W` for each write in flight.
///
/// Nothing here sleeps or allocates, dropping included. But only [`super::qp::QueuePair::destroy`]
/// frees its memory: dropping leaks that, with every `W` in it.
///
/// # Invariants
///
/// The `sends` slots from `oldest` on, wrapping, are the sends that the device may still be
/// working on, in order. Their sources are only ever borrowed immutably, so the regions that they
/// have named stay alive. No other queue pair's requests have the serial number in `id`.
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::rdma::{
///     cq::WorkCompletion,
///     mr::Region,
///     work_queues::{Completed, RdmaWrite, WorkQueues, WriteSource},
/// };
/// use crate::abstractions::shared::Shared;
///
/// struct Buffer(Shared<Region>);
///
/// impl WriteSource for Buffer {
///     fn region(&self) -> Option<&Region> {
///         Some(&self.0)
///     }
/// }
///
/// /// The queues hold the buffer while the device may read it.
/// fn post(queues: &mut WorkQueues<Buffer>, write: RdmaWrite<Buffer>) -> Result {
///     queues.post_writes([write].into_iter(), |_| {}).map(drop)
/// }
///
/// /// For the handler of the completion queue.
/// fn take_back(queues: &mut WorkQueues<Buffer>, wc: &mut WorkCompletion) -> Option<Buffer> {
///     match queues.retire(wc)? {
///         Completed::Write(buffer) => Some(buffer),
///         _ => None,
///     }
/// }
/// ```
pub(crate) struct WorkQueues<W> {
    qp: Shared<QpResources>,
    id: u64,
    /// Leaked unless the queue pair is known to be destroyed.
    slots: ManuallyDrop<KVVec<Option<Completed<W>>>>,
    oldest: usize,
    sends: usize,
    /// How many sends there have been, and how many have succeeded. Both wrap.
    posted: u16,
    succeeded: u16,
    receives: u32,
    depth: Depth,
}

impl<W: WriteSource> WorkQueues<W> {
    pub(super) fn new(qp: &Shared<QpResources>, depth: Depth, tag: u8) -> Result<Self> {
        let mut slots = KVVec::with_capacity(depth.sends as usize, GFP_KERNEL_ACCOUNT)?;
        for _ in 0..depth.sends {
            slots.push_within_capacity(None).map_err(|_| ENOMEM)?;
        }
        let serial = NEXT_SERIAL.fetch_add(SERIAL_STEP, Relaxed);
        if serial >> TAG_SHIFT != 0 {
            return Err(ENOSPC);
        }
        // INVARIANT: Nothing is posted yet, and the serial number is new.
        Ok(Self {
            qp: qp.clone(),
            id: (u64::from(tag) << TAG_SHIFT) | serial,
            slots: ManuallyDrop::new(slots),
            oldest: 0,
            sends: 0,
            posted: 0,
            succeeded: 0,
            receives: 0,
            depth,
        })
    }

    pub(super) fn belong_to(&self, qp: &Shared<QpResources>) -> bool {
        Shared::ptr_eq(&self.qp, qp)
    }

    /// Whether every request has completed.
    pub(crate) fn is_idle(&self) -> bool {
        self.sends == 0 && self.receives == 0
    }

    /// The sources that it holds, in no order.
    pub(crate) fn sources(&self) -> impl Iterator<Item = &W> {
        self.slots.iter().filter_map(|slot| match slot {
            Some(Completed::Write(source)) => Some(source),
            _ => None,
        })
    }

    /// The slot that is `distance` after the oldest, which must be at most a full turn.
    #[inline]
    fn position(&self, distance: usize) -> usize {
        let position = self.oldest + distance;
        position.checked_sub(self.slots.len()).unwrap_or(position)
    }

    #[inline]
    fn replace(&mut self, distance: usize, slot: Option<Completed<W>>) -> Option<Completed<W>> {
        let position = self.position(distance);
        mem::replace(self.slots.get_mut(position)?, slot)
    }

    /// A request that follows the sends in flight, and `ahead` more.
    #[inline]
    fn send_request(
        &self,
        ahead: usize,
        opcode: bindings::ib_wr_opcode,
        data: u32,
    ) -> bindings::ib_send_wr {
        let wr_id = self.id | (u64::from(self.posted.wrapping_add(ahead as u16)) * SEND_STEP);
        bindings::ib_send_wr {
            next: ptr::null_mut(),
            __bindgen_anon_1: bindings::ib_send_wr__bindgen_ty_1 { wr_id },
            sg_list: ptr::null_mut(),
            num_sge: 0,
            opcode,
            send_flags: bindings::IB_SEND_SIGNALED as c_int,
            ex: bindings::ib_send_wr__bindgen_ty_2 {
                imm_data: data.to_be(),
            },
        }
    }

    /// Posts up to [`WRITE_CHAIN`] writes as one chain, and takes no more than there is room for.
    ///
    /// Returns how many the driver accepted. `EINVAL` for no write at all. `posted` sees the source
    /// of each that was accepted. The others that were taken are kept for `destroy` to return,
    /// unless the next send or [`Self::drop_refused`] drops them.
    #[inline]
    pub(crate) fn post_writes(
        &mut self,
        writes: impl Iterator<Item = RdmaWrite<W>>,
        mut posted: impl FnMut(&W),
    ) -> Result<usize> {
        #[repr(C)]
        struct Link {
            request: bindings::ib_rdma_wr,
            segment: bindings::ib_sge,
        }

        let mut chain = [const { MaybeUninit::<Link>::uninit() }; WRITE_CHAIN];
        let first = chain.as_mut_ptr().cast::<Link>();
        let room = (self.slots.len() - self.sends).min(WRITE_CHAIN);
        let mut count = 0;
        for write in writes.take(room) {
            // Another domain's key could name anything here, even the one for all of memory.
            let is_ours = |region: &&Region| Shared::ptr_eq(region.pd(), self.qp.raw.pd());
            let lkey = write.source.region().filter(is_ours).map(Region::local_key);
            self.replace(self.sends + count, Some(Completed::Write(write.source)));
            let Some(lkey) = lkey else {
                break;
            };
            // SAFETY: `count` is below `room`, so the link and the one before it are in `chain`.
            unsafe {
                let link = first.add(count);
                let mut wr =
                    self.send_request(count, bindings::IB_WR_RDMA_WRITE_WITH_IMM, write.immediate);
                wr.sg_list = &raw mut (*link).segment;
                // To some devices a segment of length 0 means 2 GiB.
                wr.num_sge = (write.len != 0).into();
                link.write(Link {
                    request: bindings::ib_rdma_wr {
                        wr,
                        remote_addr: write.remote_address,
                        rkey: write.remote_key,
                    },
                    segment: bindings::ib_sge {
                        addr: write.local_address,
                        length: write.len,
                        lkey,
                    },
                });
                if count > 0 {
                    (*link.sub(1)).request.wr.next = link.cast();
                }
            }
            count += 1;
        }
        if count == 0 {
            return Err(if room == 0 { ENOMEM } else { EINVAL });
        }

        // A driver that refuses the whole chain need not say where it stopped.
        let mut refused = first.cast_const().cast();
        // SAFETY: The chain is well formed. The device checks each range against its region,
        // which a slot holds until the completion.
        let status =
            unsafe { bindings::ib_post_send(self.qp.raw.as_raw(), first.cast(), &mut refused) };
        let accepted = match status {
            0 => count,
            _ => count.min((refused as usize).wrapping_sub(first as usize) / size_of::<Link>()),
        };
        for _ in 0..accepted {
            if let Some(Some(Completed::Write(source))) = self.slots.get(self.position(self.sends))
            {
                posted(source);
            }
            // INVARIANT: It is the newest send.
            self.sends += 1;
        }
        self.posted = self.posted.wrapping_add(accepted as u16);
        match accepted {
            0 => Err(Error::from_errno(status)),
            _ => Ok(accepted),
        }
    }

    /// Drops the writes that [`Self::post_writes`] has taken and not posted.
    #[cold]
    pub(crate) fn drop_refused(&mut self) {
        let unused = self.sends..self.slots.len().min(self.sends + WRITE_CHAIN);
        unused.for_each(|distance| drop(self.replace(distance, None)));
    }

    /// Posts a send of no bytes, with or without immediate data in host order.
    pub(crate) fn post_empty_send(&mut self, immediate: Option<u32>) -> Result {
        if self.sends == self.slots.len() {
            return Err(ENOMEM);
        }
        let request = match immediate {
            Some(data) => self.send_request(0, bindings::IB_WR_SEND_WITH_IMM, data),
            None => self.send_request(0, bindings::IB_WR_SEND, 0),
        };
        // SAFETY: The request is well formed, and names no memory.
        to_result(unsafe {
            bindings::ib_post_send(self.qp.raw.as_raw(), &request, ptr::null_mut())
        })?;
        let slot = immediate.map_or(Completed::EmptySend, |_| Completed::EmptySendWithImmediate);
        // INVARIANT: It is the newest send.
        self.replace(self.sends, Some(slot));
        self.sends += 1;
        self.posted = self.posted.wrapping_add(1);
        Ok(())
    }

    /// Posts `count` receives that have no buffer. On an error, some may have been posted.
    pub(crate) fn post_receives(&mut self, mut count: u32) -> Result {
        if count > self.depth.receives - self.receives {
            return Err(ENOMEM);
        }
        let mut chain = [const { MaybeUninit::<bindings::ib_recv_wr>::uninit() }; RECEIVE_CHAIN];
        let links = RECEIVE_CHAIN.min(count as usize);
        // The chain is built from its end, so that any tail of it is a chain too.
        let base = chain.as_mut_ptr().cast::<bindings::ib_recv_wr>();
        let mut next = ptr::null_mut();
        for index in (0..links).rev() {
            let request = bindings::ib_recv_wr {
                next,
                __bindgen_anon_1: bindings::ib_recv_wr__bindgen_ty_1 {
                    wr_id: self.id | RECEIVE,
                },
                sg_list: ptr::null_mut(),
                num_sge: 0,
            };
            next = base.wrapping_add(index);
            // SAFETY: `index` is inside `chain`.
            unsafe { next.write(request) };
        }
        while count > 0 {
            let len = links.min(count as usize);
            let first = base.wrapping_add(links - len).cast_const();
            let mut refused = first;
            // SAFETY: The chain is well formed, and names no memory.
            let status =
                unsafe { bindings::ib_post_recv(self.qp.raw.as_raw(), first, &mut refused) };
            if status != 0 {
                let bytes = (refused as usize).wrapping_sub(first as usize);
                self.receives += (bytes / size_of::<bindings::ib_recv_wr>()).min(len) as u32;
                return Err(Error::from_errno(status));
            }
            self.receives += len as u32;
            count -= len as u32;
        }
        Ok(())
    }

    fn has_succeeded(&self, number: u16) -> bool {
        number.wrapping_sub(self.succeeded) >= self.posted.wrapping_sub(self.succeeded)
    }

    /// Retires the request that `completion` is for. `None` if it is another queue pair's, or padding.
    #[inline]
    pub(crate) fn retire(&mut self, completion: &mut WorkCompletion) -> Option<Completed<W>> {
        let id = completion.id();
        if id & !(SERIAL_STEP - 1) != self.id {
            return None;
        }
        // Used a second time, it would let go of a send that is still in flight.
        completion.set_id(SPENT);
        if id & RECEIVE != 0 {
            self.receives = self.receives.checked_sub(1)?;
            return Some(Completed::Receive);
        }
        if completion.status() == Status::SUCCESS {
            self.succeeded = self.succeeded.wrapping_add(1);
        } else if self.has_succeeded((id / SEND_STEP) as u16) {
            return None;
        }
        // INVARIANT: The device has finished with the oldest send.
        self.sends = self.sends.checked_sub(1)?;
        let slot = self.replace(0, None);
        self.oldest = self.position(1);
        slot
    }

    /// Lets go of the queue pair. If that has destroyed it, returns the sends that never completed.
    pub(super) fn into_unfinished(self) -> impl Iterator<Item = Completed<W>> {
        let mut unfinished = KVVec::new();
        if Shared::release(self.qp) {
            unfinished = ManuallyDrop::into_inner(self.slots);
            unfinished.rotate_left(self.oldest);
        }
        unfinished.into_iter().flatten()
    }
}
