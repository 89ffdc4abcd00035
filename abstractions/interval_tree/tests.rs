// SPDX-License-Identifier: GPL-2.0

//! KUnit tests of [`IntervalTree`].

use super::{Interval, IntervalTree, Node};
use kernel::prelude::*;

fn interval(start: usize, last: usize) -> Interval {
    Interval { start, last }
}

/// A tree in which the value of each interval is its position in `intervals`.
fn tree_of(intervals: impl IntoIterator<Item = Interval>) -> Result<IntervalTree<usize>> {
    let mut tree = IntervalTree::default();
    for (value, interval) in intervals.into_iter().enumerate() {
        tree.insert(Node::new()?, interval, value);
    }
    Ok(tree)
}

/// The 55 intervals of the addresses 0 to 9.
fn small_intervals() -> impl Iterator<Item = Interval> {
    (0..10).flat_map(|last| (0..=last).map(move |start| interval(start, last)))
}

/// Adds up one bit for each value, so that a repeated value shows too.
fn bits(values: impl Iterator<Item = usize>) -> u64 {
    values.map(|value| 1 << value).sum()
}

#[kunit_tests(rust_interval_tree)]
mod cases {
    use super::*;

    #[test]
    fn searches_agree_with_a_list_while_the_tree_empties() -> Result {
        let mut tree = tree_of(small_intervals())?;
        for (oldest, to_remove) in small_intervals().enumerate() {
            let listed = |matches: &dyn Fn(Interval) -> bool| {
                let left = small_intervals().enumerate().skip(oldest);
                bits(left.filter_map(|(value, other)| matches(other).then_some(value)))
            };
            for wanted in small_intervals() {
                let contains = |it: Interval| it.start <= wanted.start && wanted.last <= it.last;
                let overlaps = |it: Interval| it.start <= wanted.last && wanted.start <= it.last;
                assert_eq!(bits(tree.containing(wanted)), listed(&contains));
                assert_eq!(bits(tree.overlapping(wanted)), listed(&overlaps));
            }
            assert!(tree.remove(to_remove, oldest).is_some());
        }
        assert_eq!(tree.overlapping(Interval::ALL).next(), None);
        Ok(())
    }

    #[test]
    fn the_lowest_start_comes_first() -> Result {
        let tree = tree_of([interval(30, 60), interval(10, 90), interval(20, 50)])?;
        assert!(tree.containing(interval(40, 45)).eq([1, 2, 0]));
        assert!(tree.overlapping(interval(55, 95)).eq([1, 0]));
        Ok(())
    }

    #[test]
    fn an_interval_can_reach_either_end_of_the_address_space() -> Result {
        let (bottom, top) = (interval(0, 0), interval(usize::MAX, usize::MAX));
        let tree = tree_of([Interval::ALL, top])?;
        assert!(tree.containing(Interval::ALL).eq([0]));
        assert!(tree.containing(bottom).eq([0]));
        assert!(tree.containing(top).eq([0, 1]));
        assert_eq!((top.len(), Interval::ALL.len()), (1, usize::MAX));
        Ok(())
    }

    #[test]
    fn removal_needs_the_very_interval_and_its_value() -> Result {
        let twice = interval(10, 20);
        let mut tree = tree_of([twice, twice])?;
        assert!(tree.remove(twice, 2).is_none());
        assert!(tree.remove(interval(11, 19), 1).is_none());
        assert!(tree.remove(twice, 1).is_some());
        assert!(tree.remove(twice, 1).is_none());
        assert!(tree.containing(twice).eq([0]));
        Ok(())
    }

    #[test]
    fn a_removed_node_can_hold_another_interval() -> Result {
        let mut tree = tree_of([interval(0, 99), interval(10, 20)])?;
        let node = tree.remove(interval(0, 99), 0).ok_or(ENOENT)?;
        tree.insert(node, interval(30, 40), 2);
        assert!(tree.overlapping(Interval::ALL).eq([1, 2]));
        assert_eq!(tree.overlapping(interval(41, 99)).next(), None);
        Ok(())
    }
}
