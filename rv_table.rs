// SPDX-License-Identifier: GPL-2.0

//! A table that handles index, made to live under a spinlock: it never frees or drops in place.
//!
//! A handle is a slot's number and how often that slot has been reused, so a stale one finds
//! nothing. It is never 0.

use core::{mem, num::NonZeroU32};
use kernel::{prelude::*, task::might_sleep};

/// Names a slot, for those who know that its value is still there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SlotId(NonZeroU32);

impl SlotId {
    #[inline]
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

struct Slot<T> {
    generation: u32,
    next_free: Option<SlotId>,
    value: Option<T>,
}

/// Memory for a table, allocated before its lock is taken and freed after. Dropping sleeps.
pub(crate) struct Storage<T>(KVVec<Slot<T>>);

impl<T> Storage<T> {
    /// Allocates `slots` slots, charged to the caller.
    pub(crate) fn new(slots: usize) -> Result<Self> {
        Ok(Self(KVVec::with_capacity(slots, GFP_KERNEL_ACCOUNT)?))
    }
}

impl<T> Drop for Storage<T> {
    fn drop(&mut self) {
        might_sleep();
    }
}

/// Values by handle. Only dropping it sleeps.
pub(crate) struct Table<T> {
    slots: Storage<T>,
    free: Option<SlotId>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            slots: Storage(KVVec::new()),
            free: None,
        }
    }
}

impl<T> Table<T> {
    /// If the table is full, the size of the [`Storage`] that it should grow into.
    pub(crate) fn storage_needed(&self) -> Option<usize> {
        let full = self.free.is_none() && self.slots.0.len() == self.slots.0.capacity();
        full.then(|| (self.slots.0.len() * 2).max(8))
    }

    /// Moves into `storage` if that is larger, and returns the memory that is left over.
    #[must_use]
    pub(crate) fn grow(&mut self, mut storage: Storage<T>) -> Storage<T> {
        if storage.0.capacity() > self.slots.0.capacity() {
            for slot in self.slots.0.drain_all() {
                let _ = storage.0.push_within_capacity(slot);
            }
            mem::swap(&mut self.slots, &mut storage);
        }
        storage
    }

    /// Stores `value` and returns its handle and slot, or hands it back if there is no room.
    pub(crate) fn insert(&mut self, value: T) -> Result<(u64, SlotId), T> {
        if self.free.is_none() {
            let id = NonZeroU32::new((self.slots.0.len() as u32).wrapping_add(1)).map(SlotId);
            let slot = Slot {
                generation: 0,
                next_free: None,
                value: None,
            };
            self.free = id.filter(|_| self.slots.0.push_within_capacity(slot).is_ok());
        }
        let free = self.free;
        let Some((id, slot)) = free.and_then(|id| Some((id, self.slots.0.get_mut(id.index())?)))
        else {
            return Err(value);
        };
        self.free = slot.next_free;
        slot.value = Some(value);
        Ok((handle(id, slot.generation), id))
    }

    /// The slot and value that `handle` names.
    #[inline]
    pub(crate) fn find(&self, handle: u64) -> Option<(SlotId, &T)> {
        let id = SlotId(NonZeroU32::new(handle as u32)?);
        let slot = self.slots.0.get(id.index())?;
        let value = slot.value.as_ref()?;
        (slot.generation == (handle >> u32::BITS) as u32).then_some((id, value))
    }

    /// The handle and value of a slot.
    #[inline]
    pub(crate) fn get(&self, id: SlotId) -> Option<(u64, &T)> {
        let slot = self.slots.0.get(id.index())?;
        Some((handle(id, slot.generation), slot.value.as_ref()?))
    }

    /// The value of a slot.
    #[inline]
    pub(crate) fn get_mut(&mut self, id: SlotId) -> Option<&mut T> {
        self.slots.0.get_mut(id.index())?.value.as_mut()
    }

    /// Empties a slot, which makes its handle stale.
    pub(crate) fn remove(&mut self, id: SlotId) -> Option<T> {
        let slot = self.slots.0.get_mut(id.index())?;
        let value = slot.value.take()?;
        slot.generation = slot.generation.wrapping_add(1);
        slot.next_free = self.free.replace(id);
        Some(value)
    }

    /// Takes the table apart.
    pub(crate) fn into_values(mut self) -> impl Iterator<Item = T> {
        mem::take(&mut self.slots.0)
            .into_iter()
            .filter_map(|slot| slot.value)
    }
}

#[inline]
fn handle(id: SlotId, generation: u32) -> u64 {
    (u64::from(generation) << u32::BITS) | u64::from(id.0.get())
}

/// Gathers `items` in memory that is charged to the caller.
pub(crate) fn collect<T>(items: impl Iterator<Item = T>) -> Result<KVVec<T>> {
    let mut all = KVVec::new();
    for item in items {
        all.push(item, GFP_KERNEL_ACCOUNT)?;
    }
    Ok(all)
}

#[cfg(CONFIG_INFINIBAND_RV_KUNIT_TEST)]
mod tests;
