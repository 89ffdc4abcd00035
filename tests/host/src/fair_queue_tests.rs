// SPDX-License-Identifier: GPL-2.0

//! The order in which a fair queue gives out its items.

use proptest::prelude::*;

use crate::fair_queue::{FairQueue, Search, Spare};

/// An item is its sender and its size.
type Queue = FairQueue<(u32, u64)>;

fn push(queue: &mut Queue, sender: u32, bytes: u64) {
    queue.push(sender, bytes, (sender, bytes), Spare::new(()).unwrap());
}

#[test]
fn a_sender_that_was_idle_has_saved_nothing_and_owes_nothing() {
    let mut queue = Queue::new();
    (0..100).for_each(|_| push(&mut queue, 0, 10));
    (0..50).for_each(|_| assert!(queue.pop().is_some()));
    assert_eq!([0, 1].map(|sender| queue.bytes_of(sender)), [500, 0]);
    (0..3).for_each(|_| push(&mut queue, 1, 9));
    assert_eq!(
        [(); 7].map(|()| queue.pop().unwrap().0),
        [1, 0, 1, 0, 1, 0, 0]
    );
}

#[test]
fn taking_one_senders_items_leaves_the_others_and_no_trace() {
    let mut queue = Queue::new();
    (1..=9).for_each(|bytes| push(&mut queue, bytes as u32 % 3, bytes));
    let mut search = Search::default();
    let taken = std::iter::from_fn(|| queue.take_next(&mut search, |item| item.0 == 1));
    assert_eq!(Vec::from_iter(taken), [(1, 1), (1, 4), (1, 7)]);
    assert_eq!((queue.len(), queue.bytes_of(1)), (6, 0));
    let rest = std::iter::from_fn(|| queue.pop()).map(|item| item.1);
    assert_eq!(Vec::from_iter(rest), [2, 3, 5, 6, 8, 9]);
}

proptest! {
    /// Each sender adds an item as soon as one of its own has left, so some have only ever one.
    #[test]
    fn busy_senders_differ_by_at_most_an_item_each(
        senders in proptest::collection::vec((1..5000u64, 1..20u32), 2..6),
    ) {
        let mut queue = Queue::new();
        for (sender, &(bytes, backlog)) in (0..).zip(&senders) {
            (0..backlog).for_each(|_| push(&mut queue, sender, bytes));
        }
        let mut served = vec![0u64; senders.len()];
        for _ in 0..500 {
            let (sender, bytes) = queue.pop().unwrap();
            served[sender as usize] += bytes;
            push(&mut queue, sender, bytes);
            for (own, (own_item, _)) in served.iter().zip(&senders) {
                prop_assert!(served.iter().all(|other| *other <= own + own_item), "{served:?}");
            }
        }
    }
}
