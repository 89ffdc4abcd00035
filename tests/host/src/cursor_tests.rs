// SPDX-License-Identifier: GPL-2.0

//! The arithmetic of the event ring.

use std::collections::VecDeque;

use proptest::prelude::*;

use crate::cursor::Cursor;

#[test]
fn the_layout_is_the_one_that_psm3_maps() {
    let mut cursor = Cursor::new(192).unwrap();
    assert_eq!(cursor.ring_size(), 12544);
    assert_eq!([(); 3].map(|()| cursor.advance()), [64, 129, 194]);
}

#[test]
fn a_ring_holds_one_event_less_than_it_has_slots() {
    assert_eq!(Cursor::new(0), None);
    for slots in [1, 2, 192, 10_000] {
        assert_eq!(Cursor::new(slots).unwrap().room(0), slots - 1);
    }
}

proptest! {
    #[test]
    fn no_unread_slot_is_written(slots in 1..40u32, steps: Vec<(u8, u8)>) {
        let mut cursor = Cursor::new(slots).unwrap();
        let (mut head, mut unread) = (0, VecDeque::new());
        for (writes, reads) in steps {
            prop_assert_eq!(cursor.room(head), slots - 1 - unread.len() as u32);
            for _ in 0..cursor.room(head).min(writes.into()) {
                let offset = cursor.advance();
                prop_assert!(!unread.contains(&offset));
                unread.push_back(offset);
            }
            for offset in unread.drain(..unread.len().min(reads.into())) {
                prop_assert_eq!(offset, 64 + 65 * head as usize);
                head = (head + 1) % slots;
            }
            prop_assert_eq!(cursor.tail() == head, unread.is_empty());
        }
    }

    #[test]
    fn a_head_that_is_no_slot_leaves_no_room(slots in 1..10_000u32, written in 0..20_000, past: u32) {
        let mut cursor = Cursor::new(slots).unwrap();
        for _ in 0..written {
            prop_assert!(cursor.advance() + 65 <= cursor.ring_size());
        }
        prop_assert_eq!(cursor.room(slots), 0);
        prop_assert_eq!(cursor.room(slots.saturating_add(past)), 0);
    }
}
