// SPDX-License-Identifier: GPL-2.0

//! The barrier at the sending end, for peers that reconnect without waiting for a slow reader.
//!
//! Once a lane's count has risen, a rank may ask a receiver for any write that it made before, and
//! the answer is right only if that write's event is not still held back. So for as long as the
//! peer says that a receiver is behind, those who wrote to it see the lane as recovering.

const CLASSES: usize = u64::BITS as usize;

/// Some ranks of a job, and those whose `rv_index` is the same modulo 64.
#[derive(Clone, Copy, Default)]
pub(crate) struct RankSet(pub(crate) u64);

impl RankSet {
    #[inline]
    pub(super) fn insert(&mut self, index: usize) {
        self.0 |= 1 << (index % CLASSES);
    }

    #[inline]
    fn contains(self, index: usize) -> bool {
        (self.0 >> (index % CLASSES)) & 1 != 0
    }
}

/// Which local ranks may not yet see that a lane has recovered.
pub(super) struct Barrier {
    /// The ranks that the peer named in its latest handshake, until its notice.
    pub(super) behind: RankSet,
    waiting: RankSet,
    /// For each sender, the receivers that may have yet to see one of its writes.
    receivers: [RankSet; CLASSES],
    /// For each sender that waits, the last connection count that it may see.
    counts: [u32; CLASSES],
}

impl Barrier {
    pub(super) const EMPTY: Self = Self {
        behind: RankSet(0),
        waiting: RankSet(0),
        receivers: [RankSet(0); CLASSES],
        counts: [0; CLASSES],
    };

    /// Notes a write that has ended, however it did.
    #[inline]
    pub(super) fn add(&mut self, sender: u32, receiver: usize) {
        if let Some(receivers) = self.receivers.get_mut(sender as usize % CLASSES) {
            receivers.insert(receiver);
        }
    }

    /// Has those who wrote to a rank that is behind wait, at `conn_count` unless they already do.
    pub(super) fn hold(&mut self, conn_count: u32) {
        let earlier = core::mem::take(&mut self.waiting);
        let senders = self.receivers.iter_mut().zip(&mut self.counts);
        for (sender, (receivers, count)) in senders.enumerate() {
            receivers.0 &= self.behind.0;
            if receivers.0 != 0 {
                self.waiting.insert(sender);
            }
            if !earlier.contains(sender) {
                *count = conn_count;
            }
        }
    }

    /// Lets the waiting senders go on. They have written nothing since they began to wait.
    pub(super) fn release(&mut self) {
        self.behind = RankSet::default();
        let released = core::mem::take(&mut self.waiting);
        for (sender, receivers) in self.receivers.iter_mut().enumerate() {
            if released.contains(sender) {
                *receivers = RankSet::default();
            }
        }
    }

    /// The connection count that `sender` must still see, if it has to wait.
    #[inline]
    pub(super) fn count_for(&self, sender: u32) -> Option<u32> {
        let count = self.counts.get(sender as usize % CLASSES).copied();
        count.filter(|_| self.waiting.contains(sender as usize))
    }
}

#[cfg(CONFIG_INFINIBAND_RV_KUNIT_TEST)]
mod tests;
