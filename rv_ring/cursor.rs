// SPDX-License-Identifier: GPL-2.0

//! The arithmetic of the event ring. It makes no kernel calls, so the host tests compile this file.

/// The bytes before the first slot.
pub(crate) const HEADER_SIZE: usize = 64;
/// The bytes in a slot. Not 64: Intel's declaration of an event has a hole.
pub(crate) const SLOT_SIZE: usize = 65;

/// The writer's place in a ring.
///
/// The tail that the process sees is only a copy of this one, and its head may be any number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cursor {
    slots: u32,
    tail: u32,
}

impl Cursor {
    /// The start of an empty ring. `None` if it would have no slot.
    pub(crate) fn new(slots: u32) -> Option<Self> {
        (slots != 0).then_some(Self { slots, tail: 0 })
    }

    /// The size of the ring in bytes.
    pub(crate) fn ring_size(&self) -> usize {
        HEADER_SIZE + SLOT_SIZE * self.slots as usize
    }

    /// The next slot to fill.
    #[inline]
    pub(crate) fn tail(&self) -> u32 {
        self.tail
    }

    /// How many events fit while the reader is at `head`. None do if that is not a slot.
    #[inline]
    pub(crate) fn room(&self, head: u32) -> u32 {
        if head >= self.slots {
            0
        } else if head > self.tail {
            head - self.tail - 1
        } else {
            self.slots - (self.tail - head) - 1
        }
    }

    /// Takes the next slot, and returns its offset in the ring.
    #[inline]
    pub(crate) fn advance(&mut self) -> usize {
        let offset = HEADER_SIZE + SLOT_SIZE * self.tail as usize;
        self.tail += 1;
        if self.tail == self.slots {
            self.tail = 0;
        }
        offset
    }
}
