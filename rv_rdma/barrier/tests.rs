// SPDX-License-Identifier: GPL-2.0

//! KUnit tests of the barrier at the sending end.

use super::{Barrier, RankSet};
use kernel::prelude::*;

/// The lane recovers from `conn_count`, and the peer says that these ranks are behind.
fn recover(barrier: &mut Barrier, conn_count: u32, behind: &[usize]) {
    barrier.behind = RankSet::default();
    behind.iter().for_each(|rank| barrier.behind.insert(*rank));
    barrier.hold(conn_count);
}

#[kunit_tests(rv_barrier)]
mod cases {
    use super::*;

    #[test]
    fn only_those_who_wrote_to_a_rank_that_is_behind_wait() {
        let mut barrier = Barrier::EMPTY;
        barrier.add(1, 5);
        barrier.add(2, 6);
        barrier.add(64 + 3, 128 + 5);
        recover(&mut barrier, 7, &[5]);
        let counts = [0, 1, 2, 64 + 3].map(|sender| barrier.count_for(sender));
        assert_eq!(counts, [None, Some(7), None, Some(7)]);
    }

    #[test]
    fn a_sender_keeps_its_count_through_another_recovery() {
        let mut barrier = Barrier::EMPTY;
        barrier.add(1, 5);
        recover(&mut barrier, 7, &[5]);
        barrier.add(2, 5);
        recover(&mut barrier, 8, &[5]);
        assert_eq!(barrier.count_for(1), Some(7));
        assert_eq!(barrier.count_for(2), Some(8));
        recover(&mut barrier, 9, &[]);
        assert_eq!(barrier.count_for(1), None);
    }

    #[test]
    fn a_release_forgets_only_the_writes_of_those_who_waited() {
        let mut barrier = Barrier::EMPTY;
        barrier.add(1, 5);
        recover(&mut barrier, 7, &[5]);
        barrier.add(2, 5);
        barrier.release();
        assert_eq!(barrier.count_for(1), None);
        recover(&mut barrier, 8, &[5]);
        assert_eq!(barrier.count_for(1), None);
        assert_eq!(barrier.count_for(2), Some(8));
    }
}
