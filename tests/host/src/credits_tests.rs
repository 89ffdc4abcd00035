// SPDX-License-Identifier: GPL-2.0

//! The credit accounting of one end, at its thresholds.

use proptest::prelude::*;

use crate::credits::{window, Receives, SendCredits};

fn receive_writes(receives: &mut Receives, count: u32) {
    (0..count).for_each(|_| receives.on_write());
}

#[test]
fn receives_are_reposted_in_chains() {
    for (depth, chain) in [(510, 32), (64, 12)] {
        let mut receives = Receives::new(depth, false);
        receive_writes(&mut receives, chain - 1);
        assert_eq!(receives.take_repost(), 0);
        receives.on_write();
        assert_eq!(receives.take_repost(), chain);
        assert_eq!(receives.take_repost(), 0);
    }
}

#[test]
fn control_messages_are_reposted_early_and_earn_nothing() {
    let mut receives = Receives::new(64, true);
    for _ in 0..100 {
        let reposts = [(); 4].map(|()| {
            receives.on_control();
            receives.take_repost()
        });
        assert_eq!(reposts, [0, 0, 0, 4]);
        assert_eq!(receives.take_grant(), None);
    }
}

#[test]
fn a_grant_waits_for_two_thirds_of_the_window_the_repost_and_the_grant_before() {
    assert_eq!(window(63), 47);
    let mut receives = Receives::new(63, true);
    receive_writes(&mut receives, 30);
    assert_eq!((receives.take_repost(), receives.take_grant()), (30, None));
    receives.on_write();
    assert_eq!(receives.take_grant(), None);
    assert_eq!(receives.take_repost(), 1, "it waits for no chain");
    assert_eq!(receives.take_grant(), Some(47 + 31));
    receive_writes(&mut receives, 31);
    assert_eq!((receives.take_repost(), receives.take_grant()), (31, None));
    receives.on_grant_sent();
    assert_eq!(receives.take_grant(), Some(47 + 62));
}

#[test]
fn after_a_long_write_the_next_grant_waits_for_only_a_quarter() {
    let mut receives = Receives::new(63, true);
    receives.note_long_write();
    receive_writes(&mut receives, 12);
    assert_eq!(
        (receives.take_repost(), receives.take_grant()),
        (12, Some(47 + 12))
    );
    receives.on_grant_sent();
    receive_writes(&mut receives, 30);
    assert_eq!((receives.take_repost(), receives.take_grant()), (30, None));
}

#[test]
fn withheld_receives_stay_out_until_released() {
    let mut receives = Receives::new(64, true);
    (0..48).for_each(|_| receives.on_write_withheld());
    assert_eq!((receives.take_repost(), receives.take_grant()), (0, None));
    receives.on_control();
    assert_eq!((receives.take_repost(), receives.take_grant()), (1, None));
    receives.release(8);
    assert_eq!(receives.take_repost(), 8);
    receives.release(u32::MAX);
    assert_eq!(receives.take_repost(), 40);
    assert_eq!(receives.take_grant(), Some(96));
}

#[test]
fn with_credits_off_nothing_is_granted_or_limited() {
    let mut receives = Receives::new(64, false);
    receive_writes(&mut receives, 64);
    assert_eq!((receives.take_repost(), receives.take_grant()), (64, None));
    let mut credits = SendCredits::new(None);
    credits.spend(1 << 31);
    credits.on_grant(5);
    assert_eq!(credits.available(), u32::MAX);
}

#[test]
fn a_grant_that_goes_back_or_too_far_is_ignored() {
    let mut credits = SendCredits::new(Some(48));
    credits.spend(40);
    for limit in [0, 39, 47, 48, 89, 1 << 31, u32::MAX] {
        credits.on_grant(limit);
        assert_eq!(credits.available(), 8, "{limit}");
    }
    credits.on_grant(88);
    assert_eq!(credits.available(), 48);
}

#[test]
fn the_senders_count_wraps() {
    let window = u32::from(u16::MAX);
    let mut credits = SendCredits::new(Some(u16::MAX));
    let mut limit = window;
    for _ in 0..70_000 {
        credits.spend(window);
        assert_eq!(credits.available(), 0);
        limit = limit.wrapping_add(window);
        credits.on_grant(limit);
        assert_eq!(credits.available(), window);
    }
}

#[test]
fn the_receivers_count_wraps() {
    let window = window(u16::MAX);
    let mut receives = Receives::new(u16::MAX, true);
    let mut credits = SendCredits::new(Some(window));
    for _ in 0..70_000 {
        credits.spend(u32::from(window));
        receive_writes(&mut receives, u32::from(window));
        assert_eq!(receives.take_repost(), u32::from(window));
        credits.on_grant(receives.take_grant().unwrap());
        receives.on_grant_sent();
        assert_eq!(credits.available(), u32::from(window));
    }
}

proptest! {
    #[test]
    fn no_grant_takes_credits_away_or_exceeds_the_window(
        window in 1..600u16,
        steps in proptest::collection::vec((0..700u32, prop_oneof![0..3000u32, any::<u32>()]), 50),
    ) {
        let mut credits = SendCredits::new(Some(window));
        for (writes, limit) in steps {
            credits.spend(writes);
            let before = credits.available();
            credits.on_grant(limit);
            prop_assert!((before..=u32::from(window)).contains(&credits.available()));
        }
    }
}

#[test]
fn a_notice_is_told_from_a_grant() {
    let (mut receives, mut credits) = (
        Receives::new(u16::MAX, true),
        SendCredits::new(Some(window(u16::MAX))),
    );
    for _ in 0..3 {
        let count = credits.available();
        credits.spend(count);
        (0..count).for_each(|_| receives.on_write());
        receives.take_repost();
        receives.queue_notice();
        for is_notice in [true, false] {
            let value = receives.take_grant().unwrap();
            assert_eq!(receives.take_grant(), None, "one at a time");
            assert_eq!(credits.is_notice(value), is_notice);
            credits.on_grant(value);
            assert_eq!(credits.available() == 0, is_notice);
            receives.on_grant_sent();
        }
    }
}
