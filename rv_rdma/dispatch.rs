// SPDX-License-Identifier: GPL-2.0

//! Handling a completion queue's batches: first lane by lane, then ring by ring.

use super::{router::Router, vectors::Vector, Channel, Sender};
use crate::{
    abstractions::{
        lock::{new_spinlock_bh, SpinLockBh},
        process::MemoryCgroup,
        rdma::cq::{Handler, Status, WorkCompletion, BATCH},
        shared::Shared,
    },
    rv_mr_cache::Store,
    rv_quota::Charge,
    rv_ring::{Event, EventKind, Ring, Spares},
    rv_table::SlotId,
};
use kernel::{prelude::*, sync::Arc};

/// The most lanes on one completion queue.
pub(super) const SEATS: usize = 8;

/// What is remembered of a write in flight.
pub(super) struct SentWrite {
    pub(super) sender: Shared<Sender>,
    pub(super) wr_id: u64,
    /// The cache entry that it holds a reference on.
    pub(super) entry: SlotId,
    pub(super) len: u32,
}

impl SentWrite {
    #[inline]
    fn event(&self, conn_handle: u64, status: Status) -> Event {
        Event {
            kind: EventKind::Sent {
                wr_id: self.wr_id,
                status,
            },
            conn_handle,
            len: self.len,
        }
    }

    /// Ends a write that no completion will come for.
    pub(super) fn flush(self, conn_handle: u64) {
        let Sender { ring, store } = &*self.sender;
        Store::end_writes(store, core::iter::once(self.entry));
        let event = (self.event(conn_handle, Status::FLUSHED), None);
        Ring::deliver(ring, core::iter::once(event), &mut Spares::one());
    }
}

struct Sent {
    write: SentWrite,
    status: Status,
    tag: u16,
}

struct Received {
    immediate: u32,
    len: u32,
    tag: u16,
}

/// The events of one batch. Each list has room for all of them.
pub(super) struct Outbox {
    sent: KVec<Sent>,
    received: KVec<Received>,
    spares: Spares,
    /// A ring that got some still had earlier ones.
    found_unread: bool,
}

impl Outbox {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            sent: KVec::with_capacity(BATCH, GFP_KERNEL_ACCOUNT)?,
            received: KVec::with_capacity(BATCH, GFP_KERNEL_ACCOUNT)?,
            spares: Spares::new(BATCH)?,
            found_unread: false,
        })
    }

    #[inline]
    pub(super) fn push_sent(&mut self, tag: u16, write: SentWrite, status: Status) {
        let _ = self.sent.push_within_capacity(Sent { write, status, tag });
    }

    #[inline]
    pub(super) fn push_received(&mut self, tag: u16, immediate: u32, len: u32) {
        let _ = self.received.push_within_capacity(Received {
            immediate,
            len,
            tag,
        });
    }
}

/// The lanes of one completion queue. A request's tag is its lane's place here.
#[derive(Default)]
pub(super) struct Seats {
    pub(super) channels: [Option<Shared<Channel>>; SEATS],
    pub(super) queue_failed: bool,
}

impl Seats {
    #[inline]
    fn get(&self, tag: u16) -> Option<&Channel> {
        self.channels.get(usize::from(tag))?.as_deref()
    }
}

/// The handler of one completion queue.
pub(super) struct Dispatcher {
    /// Held for the whole of a batch.
    pub(super) seats: Pin<KBox<SpinLockBh<Seats>>>,
    router: Arc<Router>,
    memcg: Arc<MemoryCgroup>,
    _vector: Vector,
    _charge: Charge,
}

impl Dispatcher {
    pub(super) fn new(
        router: Arc<Router>,
        memcg: Arc<MemoryCgroup>,
        vector: Vector,
        charge: Charge,
    ) -> Result<Self> {
        Ok(Self {
            seats: KBox::pin_init(new_spinlock_bh!(Seats::default()), GFP_KERNEL_ACCOUNT)?,
            router,
            memcg,
            _vector: vector,
            _charge: charge,
        })
    }

    #[inline]
    fn deliver_sent(seats: &Seats, outbox: &mut Outbox) {
        let same_file = |a: &Sent, b: &Sent| Shared::ptr_eq(&a.write.sender, &b.write.sender);
        for run in outbox.sent.chunk_by(same_file) {
            let Some(first) = run.first() else { continue };
            let Sender { ring, store } = &*first.write.sender;
            // Before the events, so that whoever reads one finds the entry free.
            Store::end_writes(store, run.iter().map(|sent| sent.write.entry));
            let events = run.iter().filter_map(|sent| {
                let conn_handle = seats.get(sent.tag)?.conn_handle();
                Some((sent.write.event(conn_handle, sent.status), None))
            });
            outbox.found_unread |= Ring::deliver(ring, events, &mut outbox.spares);
        }
        outbox.sent.clear();
    }

    #[inline]
    fn deliver_received(&self, seats: &Seats, outbox: &mut Outbox) {
        let index = |received: &Received| self.router.index_of(received.immediate);
        for run in outbox.received.chunk_by(|a, b| index(a) == index(b)) {
            let Some(ring) = run.first().and_then(|first| self.router.ring(index(first))) else {
                continue;
            };
            let events = run.iter().filter_map(|received| {
                let channel = seats.get(received.tag)?;
                let event = Event {
                    kind: EventKind::Received {
                        immediate: received.immediate,
                    },
                    conn_handle: channel.conn_handle(),
                    len: received.len,
                };
                Some((event, Some(channel.backlog())))
            });
            outbox.found_unread |= Ring::deliver(&ring, events, &mut outbox.spares);
        }
        outbox.received.clear();
    }
}

impl Handler for Dispatcher {
    type Scratch = Outbox;

    /// A completion stays in the queue until there is memory to hold its event back.
    #[inline]
    fn capacity(&self, outbox: &mut Outbox) -> usize {
        if outbox.spares.len() < BATCH {
            self.memcg.charge(|| outbox.spares.top_up());
        }
        outbox.spares.len()
    }

    #[inline]
    fn completed(&self, outbox: &mut Outbox, batch: &mut [WorkCompletion]) -> bool {
        let seats = self.seats.lock();
        for run in batch.chunk_by_mut(|a, b| a.tag() == b.tag()) {
            if let Some(channel) = run.first().and_then(|first| seats.get(first.tag())) {
                channel.complete(run, outbox);
            }
        }
        Self::deliver_sent(&seats, outbox);
        self.deliver_received(&seats, outbox);
        core::mem::take(&mut outbox.found_unread)
    }

    fn failed(&self) {
        let mut seats = self.seats.lock();
        seats.queue_failed = true;
        let channels = seats.channels.iter().flatten();
        channels.for_each(|channel| channel.queue_failed());
    }
}
