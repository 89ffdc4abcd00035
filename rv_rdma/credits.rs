// SPDX-License-Identifier: GPL-2.0

//! The accounting of one lane's receives and credits.
//!
//! Every inbound write uses up a receive. With credits in force, the receiver tells the sender how
//! many writes it may have sent since they connected, as a wrapping 32-bit count: a *grant*. Grants
//! and heartbeats need no credit and draw on a reserve of receives, so two ends that have both run
//! out can still hear each other.
//!
//! The two directions share nothing, so [`SendCredits`] and [`Receives`] can live under different
//! locks. Both are made anew for each connection, before the QP can receive.

/// Receives kept out of the window for grants and heartbeats.
///
/// A window holds at most four grants. So four may be in the batch of completions being handled,
/// four more on their way, and [`CONTROL_CHAIN`] less one not yet reposted. The rest is for
/// heartbeats and a barrier notice.
pub(crate) const RESERVE: u16 = 16;
/// Reposting does not wait once this much of the reserve is in use.
const CONTROL_CHAIN: u32 = 4;
/// Otherwise it waits for this many receives, or a quarter of the window if that is less.
const CHAIN: u32 = 32;

/// What sets a barrier notice apart from a grant, which is never that far from the sender's count.
const NOTICE: u32 = 1 << 31;

/// Returns the window to offer for a lane that keeps `depth` receives posted.
///
/// It is 0, which offers no credits, if `depth` does not exceed the reserve.
pub(crate) const fn window(depth: u16) -> u16 {
    depth.saturating_sub(RESERVE)
}

/// How many writes this end may still send.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SendCredits {
    /// The peer's window, or `None` with credits off.
    window: Option<u16>,
    sent: u32,
    limit: u32,
}

impl SendCredits {
    /// Starts a connection with the peer's window, or with `None` for no limit.
    pub(crate) fn new(window: Option<u16>) -> Self {
        Self {
            window,
            sent: 0,
            limit: window.map_or(0, u32::from),
        }
    }

    /// Returns how many writes may be posted now.
    #[inline]
    pub(crate) fn available(&self) -> u32 {
        match self.window {
            Some(_) => self.limit.wrapping_sub(self.sent),
            None => u32::MAX,
        }
    }

    /// Counts `count` posted writes, no more than were [available](Self::available).
    ///
    /// The caller keeps [`Self::on_grant`] out from before the post until this call.
    #[inline]
    pub(crate) fn spend(&mut self, count: u32) {
        self.sent = self.sent.wrapping_add(count.min(self.available()));
    }

    /// Tells whether an immediate value is a barrier notice, and not a grant.
    #[inline]
    pub(crate) fn is_notice(&self, value: u32) -> bool {
        (value ^ NOTICE)
            .wrapping_sub(self.limit)
            .wrapping_add(NOTICE / 2)
            < NOTICE
    }

    /// Takes a grant's immediate value. One that goes back, or beyond the window, is ignored.
    #[inline]
    pub(crate) fn on_grant(&mut self, limit: u32) {
        let ahead = limit.wrapping_sub(self.sent);
        if ahead > self.available() && ahead <= self.window.map_or(0, u32::from) {
            self.limit = limit;
        }
    }
}

/// Which receives to post again, and when to tell the peer.
///
/// After each batch of completions, and after [`Self::release`], the caller posts what
/// [`Self::take_repost`] returns, and then sends what [`Self::take_grant`] returns. It also tries
/// for a grant when the lane opens and after [`Self::on_grant_sent`]. If a post fails, so does the
/// lane.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Receives {
    credits: bool,
    chain: u32,
    window: u32,
    /// Since the last grant.
    has_had_long_write: bool,
    writes_due: u32,
    control_due: u32,
    withheld: u32,
    /// The last limit that the peer was told.
    granted: u32,
    /// The limit that the posted receives allow.
    limit: u32,
    grant_outstanding: bool,
    notice_due: bool,
}

impl Receives {
    /// Starts a connection on which the caller posts `depth` receives.
    pub(crate) fn new(depth: u16, credits: bool) -> Self {
        let window = u32::from(window(depth));
        Self {
            credits,
            chain: window.div_ceil(4).clamp(1, CHAIN),
            window,
            has_had_long_write: false,
            writes_due: 0,
            control_due: 0,
            withheld: 0,
            granted: window,
            limit: window,
            grant_outstanding: false,
            notice_due: false,
        }
    }

    /// The least that a grant adds.
    ///
    /// A grant costs as much as a short write, so those earn few. Among long ones it can be a
    /// QP's depth of writes late, so it leaves early.
    #[inline]
    fn grant_step(&self) -> u32 {
        let quarter = self.window.div_ceil(4).max(1);
        match self.has_had_long_write {
            true => quarter,
            false => quarter.max(self.window * 2 / 3),
        }
    }

    /// Notes that a write which has arrived is not a short one.
    #[inline]
    pub(crate) fn note_long_write(&mut self) {
        self.has_had_long_write = true;
    }

    /// Counts a receive that a write used.
    #[inline]
    pub(crate) fn on_write(&mut self) {
        self.writes_due = self.writes_due.saturating_add(1);
    }

    /// Counts a receive that a write used, and keeps it back until [`Self::release`].
    #[inline]
    pub(crate) fn on_write_withheld(&mut self) {
        self.withheld = self.withheld.saturating_add(1);
    }

    /// Counts a receive that a heartbeat or a grant used.
    #[inline]
    pub(crate) fn on_control(&mut self) {
        self.control_due = self.control_due.saturating_add(1);
    }

    /// Makes up to `count` withheld receives due. `u32::MAX` releases them all.
    #[inline]
    pub(crate) fn release(&mut self, count: u32) {
        let count = count.min(self.withheld);
        self.withheld -= count;
        self.writes_due = self.writes_due.saturating_add(count);
    }

    /// Returns how many receives to post now, often 0, and counts them as posted.
    #[inline]
    pub(crate) fn take_repost(&mut self) -> u32 {
        let due = self.writes_due.saturating_add(self.control_due);
        let limit = self.limit.wrapping_add(self.writes_due);
        let earns_grant = self.credits && limit.wrapping_sub(self.granted) >= self.grant_step();
        // While some are withheld there may be no further completion to fill the chain.
        let is_urgent = earns_grant || self.control_due >= CONTROL_CHAIN || self.withheld != 0;
        if due < self.chain && !is_urgent {
            return 0;
        }
        self.limit = limit;
        self.writes_due = 0;
        self.control_due = 0;
        due
    }

    /// Has a barrier notice sent ahead of the next grant.
    pub(crate) fn queue_notice(&mut self) {
        self.notice_due = true;
    }

    /// Returns the immediate value of a grant or notice to send now, and counts it as outstanding.
    #[inline]
    pub(crate) fn take_grant(&mut self) -> Option<u32> {
        let earned = self.limit.wrapping_sub(self.granted);
        if !self.credits
            || self.grant_outstanding
            || (earned < self.grant_step() && !self.notice_due)
        {
            return None;
        }
        self.grant_outstanding = true;
        if core::mem::take(&mut self.notice_due) {
            return Some(self.granted ^ NOTICE);
        }
        (self.granted, self.has_had_long_write) = (self.limit, false);
        Some(self.limit)
    }

    /// Counts the completion of the outstanding grant.
    #[inline]
    pub(crate) fn on_grant_sent(&mut self) {
        self.grant_outstanding = false;
    }
}
