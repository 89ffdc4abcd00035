// SPDX-License-Identifier: GPL-2.0

//! Which of a lane's accepted writes its QP has, and which wait for it.
//!
//! The QP gets only as much as fills the link, since nothing can overtake what it has. The host
//! tests model-check this very file.

use super::{
    credits::SendCredits,
    fair_queue::{FairQueue, Search, Spare},
};

/// What a write counts as beyond its length, so that the shortest do not travel for free.
const WRITE_OVERHEAD: u64 = 1024;

/// How many writes a lane holds.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(crate) struct SendLimits {
    /// In all: the lane's share of `q_depth`.
    pub(crate) accepted: u32,
    /// On the QP. At most `accepted`.
    pub(crate) on_qp: Room,
}

/// How much more a QP may be given. The last write may go beyond `bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(crate) struct Room {
    pub(crate) writes: u32,
    pub(crate) bytes: u64,
}

impl Room {
    #[inline]
    pub(crate) fn is_left(self) -> bool {
        self.writes != 0 && self.bytes != 0
    }

    #[inline]
    pub(crate) fn take(&mut self, len: u32) {
        self.writes = self.writes.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(len.into());
    }
}

/// What becomes of a new write.
pub(crate) enum Admission {
    /// It goes to the QP, and others may follow it.
    Post(Room),
    /// It has to wait, behind so many bytes of its own sender.
    Wait(u64),
    Full,
}

/// The writes of one lane, from their post until their end. Those that wait are a `T`.
///
/// Whenever a write has ended or a grant has come, the caller posts what [`Self::next`] gives.
/// When the QP has failed, it ends all that wait before the lane connects again.
#[cfg_attr(test, derive(Clone, Debug, PartialEq, Hash))]
pub(crate) struct SendQueue<T> {
    limits: SendLimits,
    writes_on_qp: u32,
    bytes_on_qp: u64,
    /// Each with its length.
    waiting: FairQueue<(u32, T)>,
}

/// The memory for one write to wait in.
pub(crate) type WaitingSlot<T> = Spare<(u32, T)>;

impl<T> SendQueue<T> {
    pub(crate) fn new(limits: SendLimits) -> Self {
        Self {
            limits,
            writes_on_qp: 0,
            bytes_on_qp: 0,
            waiting: FairQueue::new(),
        }
    }

    /// How many writes wait.
    #[inline]
    pub(crate) fn waiting(&self) -> u32 {
        self.waiting.len()
    }

    /// How many the QP has.
    #[inline]
    pub(crate) fn on_qp(&self) -> u32 {
        self.writes_on_qp
    }

    /// Whether some wait although the QP has none.
    #[inline]
    pub(crate) fn waits_for_grant(&self) -> bool {
        self.waiting() != 0 && self.on_qp() == 0
    }

    #[inline]
    fn room(&self, credits: &SendCredits) -> Room {
        let Room { writes, bytes } = self.limits.on_qp;
        Room {
            writes: credits.available().min(writes - self.writes_on_qp),
            bytes: bytes.saturating_sub(self.bytes_on_qp),
        }
    }

    /// Says what to do with a write of `sender`.
    #[inline]
    pub(crate) fn admit(&self, sender: u32, credits: &SendCredits) -> Admission {
        let room = self.room(credits);
        if room.is_left() && self.waiting() == 0 {
            Admission::Post(room)
        } else if self.writes_on_qp + self.waiting() < self.limits.accepted {
            Admission::Wait(self.waiting.bytes_of(sender))
        } else {
            Admission::Full
        }
    }

    /// Counts a write that the QP has been given, within its [`Room`].
    #[inline]
    pub(crate) fn on_posted(&mut self, len: u32, credits: &mut SendCredits) {
        self.writes_on_qp += 1;
        self.bytes_on_qp += u64::from(len);
        credits.spend(1);
    }

    /// Counts the end of such a write.
    #[inline]
    pub(crate) fn on_ended(&mut self, len: u32) {
        self.writes_on_qp -= 1;
        self.bytes_on_qp -= u64::from(len);
    }

    /// Keeps a write that has to wait.
    pub(crate) fn push(&mut self, sender: u32, len: u32, write: T, slot: WaitingSlot<T>) {
        let bytes = u64::from(len) + WRITE_OVERHEAD;
        self.waiting.push(sender, bytes, (len, write), slot);
    }

    /// Whether [`Self::next`] would give a write.
    #[inline]
    pub(crate) fn has_next(&self, credits: &SendCredits) -> bool {
        self.waiting() != 0 && self.room(credits).is_left()
    }

    /// Takes the write whose turn it is, if the QP has room, and counts it as posted.
    pub(crate) fn next(&mut self, credits: &mut SendCredits) -> Option<T> {
        let (len, write) = self.has_next(credits).then(|| self.waiting.pop())??;
        self.on_posted(len, credits);
        Some(write)
    }

    /// Takes back the next waiting write that is `wanted`.
    pub(crate) fn take_back(
        &mut self,
        search: &mut Search,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<T> {
        let taken = self.waiting.take_next(search, |(_, write)| wanted(write));
        taken.map(|(_, write)| write)
    }
}
