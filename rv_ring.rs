// SPDX-License-Identifier: GPL-2.0

//! A file's event ring.
//!
//! Events that find it full are held back, in order. A reader makes no system call, so a timer
//! looks for the room that it leaves.

mod cursor;
mod held;
mod memory;

pub(crate) use cursor::{HEADER_SIZE, SLOT_SIZE};
pub(crate) use held::{Backlog, HeldEventPool};
pub(crate) use memory::{EventCounters, EventKind, RingEvent, SlotWriter, HEAD, LOST, TAIL};

use crate::{
    abstractions::{
        actor::{Actor, Task},
        lock::{new_spinlock_bh, SpinLockBh},
        misc_device::Readiness,
    },
    rv_clock::now,
};
use held::{Queue, HOLD_LIMIT};
use kernel::{
    fs::File,
    mm::virt::VmaNew,
    prelude::*,
    static_lock_class,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        poll::{PollCondVarBox, PollTable},
        Arc,
    },
    time::Delta,
};
use memory::Memory;

/// The timer starts at the first pause, and tends to the second while the reader stands still.
const SHORTEST_PAUSE: Delta = Delta::from_millis(1);
const LONGEST_PAUSE: Delta = Delta::from_millis(20);

/// Whether a process had read all of its events when more came.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reader {
    Waiting,
    HasUnread,
}

struct State {
    memory: Option<Memory>,
    held: Queue,
    /// When the first held event came, or the reader last made room for one.
    last_progress: Delta,
    /// The reader has stalled its job. Until it reads again, a full ring drops events.
    cut_off: bool,
    /// Someone has called `poll`, and may be asleep.
    polled: bool,
    /// The device has gone, so no lane may wait for this reader.
    hung_up: bool,
    /// The file has been released.
    closed: bool,
}

/// Where the events for one file go.
#[pin_data]
pub(crate) struct Ring {
    #[pin]
    state: SpinLockBh<State>,
    mapped: AtomicFlag,
    backed_up: AtomicFlag,
    readable: PollCondVarBox,
}

impl Ring {
    /// A ring that drops every event until it is mapped.
    pub(crate) fn new() -> Result<Actor<Self>> {
        let readable = PollCondVarBox::new(c"rv_ring", static_lock_class!())?;
        Actor::new(pin_init!(Self {
            state <- new_spinlock_bh!(State {
                memory: None,
                held: Queue::default(),
                last_progress: Delta::ZERO,
                cut_off: false,
                polled: false,
                hung_up: false,
                closed: false,
            }),
            mapped: AtomicFlag::new(false),
            backed_up: AtomicFlag::new(false),
            readable,
        }))
    }

    /// Creates the ring's memory, with `slots` slots. A file can do that once.
    pub(crate) fn map(&self, slots: u32, writer: SlotWriter, vma: &VmaNew) -> Result {
        if self.mapped.xchg(true, Relaxed) {
            return Err(EINVAL);
        }
        let memory =
            Memory::map(slots, writer, vma).inspect_err(|_| self.mapped.store(false, Relaxed))?;
        self.state.lock().memory = Some(memory);
        Ok(())
    }

    /// Stores or holds `events`, and moves the tail once. Each that is held draws on `pool`.
    #[inline]
    pub(crate) fn deliver<'a>(
        this: &Actor<Self>,
        mut events: impl Iterator<Item = (RingEvent, Option<&'a Arc<Backlog>>)>,
        pool: &mut HeldEventPool,
    ) -> Reader {
        let state = &mut *this.state.lock();
        if state.held.len() != 0 {
            this.move_held(state);
        }
        let Some(memory) = &mut state.memory else {
            return Reader::Waiting;
        };
        let reader = match memory.has_unread() {
            true => Reader::HasUnread,
            false => Reader::Waiting,
        };
        let room = match state.held.len() {
            0 => memory.room(),
            _ => 0,
        };
        if room != 0 {
            let fitting = events.by_ref().take(room as usize);
            fitting.for_each(|(event, _)| memory.store(event));
            memory.publish();
            state.cut_off = false;
            this.notify(state);
        }
        for (event, backlog) in events {
            Self::hold(this, state, event, backlog, pool);
        }
        reader
    }

    #[cold]
    fn hold(
        this: &Actor<Self>,
        state: &mut State,
        event: RingEvent,
        backlog: Option<&Arc<Backlog>>,
        pool: &mut HeldEventPool,
    ) {
        let backlog = backlog.filter(|_| !state.hung_up);
        if state.cut_off || state.closed || !state.held.push(event, backlog, pool) {
            state.memory.iter_mut().for_each(|memory| memory.lose(1));
        } else if state.held.len() == 1 {
            state.last_progress = now();
            this.wake_after(SHORTEST_PAUSE);
        } else if state.held.len() >= HOLD_LIMIT {
            this.backed_up.store(true, Relaxed);
        }
    }

    fn move_held(&self, state: &mut State) {
        let Some(memory) = &mut state.memory else {
            return;
        };
        let room = memory.room();
        if room == 0 || state.held.len() == 0 {
            return;
        }
        state.held.oldest(room).for_each(|e| memory.store(e));
        // First, since removing the events may let their senders see that a lane has recovered.
        memory.publish();
        state.held.remove_oldest(room);
        state.last_progress = now();
        let backed_up = state.held.len() >= HOLD_LIMIT;
        self.backed_up.store(backed_up, Relaxed);
        self.notify(state);
    }

    #[inline]
    fn notify(&self, state: &State) {
        if state.polled {
            self.readable.notify_all();
        }
    }

    /// Wakes those who poll the file, for something other than an event.
    pub(crate) fn wake_pollers(&self) {
        self.readable.notify_all();
    }

    /// Whether so many events are held that the file should post no more.
    #[inline]
    pub(crate) fn is_backed_up(&self) -> bool {
        self.backed_up.load(Relaxed)
    }

    /// Drops the held events if they hold up the lane with `backlog`, and the reader has stood
    /// still for `stall_limit`. Returns whether it did.
    pub(crate) fn cut_off_if_stalled(&self, backlog: &Arc<Backlog>, stall_limit: Delta) -> bool {
        let mut state = self.state.lock();
        self.move_held(&mut state);
        if now() - state.last_progress < stall_limit || !state.held.holds_up(backlog) {
            return false;
        }
        let lost = state.held.len();
        state.memory.iter_mut().for_each(|memory| memory.lose(lost));
        let held = core::mem::take(&mut state.held);
        state.cut_off = true;
        self.backed_up.store(false, Relaxed);
        drop(state);
        drop(held);
        true
    }

    /// Whether events are held that came before the barrier of the lane with `backlog`.
    pub(crate) fn is_behind_barrier(&self, backlog: &Arc<Backlog>) -> bool {
        self.state.lock().held.is_behind_barrier(backlog)
    }

    /// Answers `poll`.
    pub(crate) fn poll(&self, file: &File, table: PollTable<'_>) -> Readiness {
        table.register_wait(file, &self.readable);
        let state = &mut *self.state.lock();
        state.polled = true;
        self.move_held(state);
        Readiness {
            readable: state.memory.as_ref().is_some_and(Memory::has_unread),
            hung_up: state.hung_up,
        }
    }

    /// What has become of the file's events.
    pub(crate) fn counters(&self) -> EventCounters {
        let state = self.state.lock();
        let counters = state.memory.as_ref().map(|memory| memory.counters);
        EventCounters {
            held: state.held.len() as u32,
            ..counters.unwrap_or_default()
        }
    }

    /// The device has gone. What is held can still be read.
    pub(crate) fn hang_up(&self) {
        let state = &mut *self.state.lock();
        state.hung_up = true;
        state.held.release_lanes();
        self.notify(state);
    }

    /// The file is being released, so nobody will read what is held.
    pub(crate) fn close(this: &Actor<Self>) {
        let mut state = this.state.lock();
        state.closed = true;
        let held = core::mem::take(&mut state.held);
        drop(state);
        drop(held);
        this.cancel_timer();
    }
}

impl Task for Ring {
    fn run(this: &Actor<Self>) {
        let state = &mut *this.state.lock();
        this.move_held(state);
        if state.held.len() != 0 {
            let idle = Delta::from_nanos((now() - state.last_progress).as_nanos() / 4);
            this.wake_after(idle.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
    }
}
