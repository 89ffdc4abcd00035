// SPDX-License-Identifier: GPL-2.0

//! What becomes of entries when the address space changes.

use super::{Entries, EntryState, Keys};
use crate::{
    abstractions::{interval_tree::Interval, rv::trace, user_pages::PageId},
    rv_mr_cache::MrParams,
    rv_table::SlotId,
};

/// An entry whose pages are to be compared with the process's, while the lock is not held.
#[derive(Clone, Copy)]
pub(crate) struct Unconfirmed {
    pub(crate) range: Interval,
    handle: u64,
    changes: u32,
}

impl Entries {
    fn first_in(&self, state: EntryState, range: Interval) -> Option<SlotId> {
        self.trees.get(state).overlapping(range).next()
    }

    /// Makes sure that no entry which overlaps `range` gives another hit.
    pub(crate) fn invalidate(&mut self, range: Interval) {
        for state in EntryState::USABLE {
            while let Some(id) = self.first_in(state, range) {
                self.invalidate_entry(id);
            }
        }
    }

    pub(super) fn invalidate_entry(&mut self, id: SlotId) {
        let Some((_, entry)) = self.table.get(id) else {
            return;
        };
        trace::cache_invalidate(self.file, entry.range);
        if entry.is_idle() {
            self.counters.remove += 1;
            self.mark_dead(id);
        } else {
            self.set_state(id, EntryState::Invalidated);
        }
    }

    /// Stops trusting the entries that overlap `range`.
    pub(crate) fn begin_change(&mut self, range: Interval) {
        while let Some(id) = self.first_in(EntryState::Cached, range) {
            self.set_state(id, EntryState::Changing);
        }
    }

    /// Has the background look at those that are not trusted.
    pub(crate) fn end_change(&mut self, range: Interval) {
        while let Some(id) = self.first_in(EntryState::Changing, range) {
            self.set_state(id, EntryState::Changed);
        }
        for id in self.trees.get(EntryState::Changed).overlapping(range) {
            if let Some(entry) = self.table.get_mut(id) {
                entry.changes = entry.changes.wrapping_add(1);
            }
            self.has_new_work = true;
        }
    }

    fn unconfirmed(&self, id: SlotId) -> Option<Unconfirmed> {
        let (handle, entry) = self.table.get(id)?;
        Some(Unconfirmed {
            range: entry.range,
            handle,
            changes: entry.changes,
        })
    }

    /// An entry in `range` that waits for the background.
    pub(crate) fn find_changed(&self, range: Interval) -> Option<Unconfirmed> {
        self.unconfirmed(self.first_in(EntryState::Changed, range)?)
    }

    /// An entry that can serve `request` if it still has the right pages.
    pub(crate) fn find_unconfirmed(&self, request: &MrParams) -> Option<Unconfirmed> {
        let find = |state| self.serving(state, request.range, request.access).next();
        self.unconfirmed(find(EntryState::Changing).or_else(|| find(EntryState::Changed))?)
    }

    /// The slot of `entry`, unless it has been invalidated or evicted since.
    fn slot_of(&self, entry: Unconfirmed) -> Option<SlotId> {
        let (id, entry) = self.table.find(entry.handle)?;
        EntryState::USABLE.contains(&entry.state).then_some(id)
    }

    /// Whether `pages` are those of `entry`, from number `first` on.
    pub(crate) fn has_pages(&self, entry: Unconfirmed, first: usize, pages: &[PageId]) -> bool {
        let own = self.table.find(entry.handle);
        own.and_then(|(_, own)| own.mr.pages().get(first..first + pages.len())) == Some(pages)
    }

    /// Notes that `entry` had the right pages, and whether nothing has changed since they were seen.
    pub(crate) fn confirm(&mut self, entry: Unconfirmed, is_unchanged: bool) {
        let Some(id) = self.slot_of(entry) else {
            return;
        };
        let is_up_to_date = |(_, now): (_, &super::Entry)| {
            now.state == EntryState::Changed && now.changes == entry.changes
        };
        if is_unchanged {
            self.set_state(id, EntryState::Cached);
        } else if self.table.get(id).is_some_and(is_up_to_date) {
            // The change may be elsewhere. If it is not, its end brings the entry back.
            self.set_state(id, EntryState::Changing);
        }
    }

    /// Notes that it did not.
    pub(crate) fn refute(&mut self, entry: Unconfirmed) {
        if let Some(id) = self.slot_of(entry) {
            self.invalidate_entry(id);
        }
    }

    /// Takes a user reference on an entry that has had the right pages during the caller's call.
    pub(crate) fn hit_confirmed(&mut self, entry: Unconfirmed, request: &MrParams) -> Option<Keys> {
        self.hit_on(self.slot_of(entry)?, request.range)
    }
}
