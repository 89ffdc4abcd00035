// SPDX-License-Identifier: GPL-2.0

//! The data that is sent, and checking it.
//!
//! Both ends make the same random bytes once, and each write sends a shifted window of them. So the
//! sender touches no data, and the receiver only compares.

use super::MAX_DEPTH;
use rv::Buffer;
use std::{ops::Range, sync::Arc};

/// A prime above any depth, so that a slot never gets the same window twice running.
const SHIFTS: u32 = 251;
const _: () = assert!(SHIFTS > MAX_DEPTH);

pub struct Pattern {
    pub bytes: Arc<Vec<u8>>,
    size: usize,
    depth: u32,
}

impl Pattern {
    pub fn new(seed: u64, size: usize, depth: u32) -> Self {
        // SplitMix64, written out because two nodes may run different builds.
        let word = |n: u64| {
            let z = seed.wrapping_add(n.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            (z ^ (z >> 31)).to_le_bytes()
        };
        let bytes = (1..).flat_map(word).take(size + SHIFTS as usize).collect();
        Self {
            bytes: Arc::new(bytes),
            size,
            depth,
        }
    }

    /// The tag of the write with this serial number. It gives the slot and the window.
    pub fn tag(&self, serial: u64) -> u32 {
        (serial % u64::from(SHIFTS * self.depth)) as u32
    }

    pub fn slot(&self, tag: u32) -> usize {
        (tag % self.depth) as usize
    }

    pub fn window(&self, tag: u32) -> Range<usize> {
        let start = (tag % SHIFTS) as usize;
        start..start + self.size
    }

    /// Whether a write of `len` bytes with this tag has left the right data in `buffer`.
    pub fn is_in(&self, buffer: &Buffer, tag: u32, len: u32) -> bool {
        let expected = &self.bytes[self.window(tag)];
        if len as usize != self.size || buffer.len() < self.size {
            return false;
        }
        // SAFETY: Both hold `size` bytes. No reference to the buffer is made, so a peer that writes
        // out of turn only changes the answer. Atomic loads of bytes could not keep up with a NIC.
        unsafe { libc::memcmp(buffer.as_ptr().cast(), expected.as_ptr().cast(), self.size) == 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_short_and_damaged_data_are_caught() {
        let (pattern, buffer) = (Pattern::new(7, 100, 16), Buffer::new(100).unwrap());
        for serial in 0..5000 {
            let (tag, next) = (pattern.tag(serial), pattern.tag(serial + 16));
            let data = &pattern.bytes[pattern.window(tag)];
            buffer.write_at(0, data);
            assert!(pattern.is_in(&buffer, tag, 100));
            assert!(!pattern.is_in(&buffer, tag, 99));
            assert_eq!(pattern.slot(next), pattern.slot(tag));
            assert!(!pattern.is_in(&buffer, next, 100));
            buffer.write_at(99, &[data[99] ^ 1]);
            assert!(!pattern.is_in(&buffer, tag, 100));
        }
    }
}
