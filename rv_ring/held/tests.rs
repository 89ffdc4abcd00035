// SPDX-License-Identifier: GPL-2.0

//! KUnit tests of held events.

use super::{Backlog, HeldEventPool, Queue, HOLD_LIMIT};
use crate::{
    abstractions::{
        actor::{Actor, Task},
        wait::TimedCompletion,
    },
    rv_ring::{EventKind, RingEvent},
};
use kernel::{prelude::*, sync::Arc, time::Delta};

const LIMIT: u32 = HOLD_LIMIT as u32;

#[pin_data]
struct Lane {
    #[pin]
    woken: TimedCompletion,
}

impl Task for Lane {
    fn run(this: &Actor<Self>) {
        this.woken.complete();
    }
}

impl Lane {
    fn new() -> Result<(Actor<Self>, Arc<Backlog>)> {
        let lane = Actor::new(pin_init!(Self {
            woken <- TimedCompletion::new(),
        }))?;
        let backlog = Backlog::new(lane.waker())?;
        Ok((lane, backlog))
    }

    fn is_woken(&self) -> bool {
        self.woken.wait(Delta::from_secs(30))
    }
}

/// Events are told apart by their length.
fn event(len: u32) -> RingEvent {
    RingEvent {
        kind: EventKind::Received { immediate: 0 },
        conn_handle: 0,
        len,
    }
}

/// Holds `count` events, whose lengths count from 0.
fn hold(queue: &mut Queue, count: u32, backlog: Option<&Arc<Backlog>>) -> Result {
    let held = (0..count).all(|len| queue.push(event(len), backlog, &mut HeldEventPool::one()));
    held.then_some(()).ok_or(ENOMEM)
}

#[kunit_tests(rv_held_events)]
mod cases {
    use super::*;

    #[test]
    fn events_leave_in_the_order_that_they_came() -> Result {
        let mut queue = Queue::default();
        hold(&mut queue, 5, None)?;
        assert!(queue.oldest(2).map(|event| event.len).eq([0, 1]));
        queue.remove_oldest(3);
        hold(&mut queue, 1, None)?;
        assert!(queue.oldest(9).map(|event| event.len).eq([3, 4, 0]));
        queue.remove_oldest(9);
        assert_eq!((queue.len(), queue.oldest(9).count()), (0, 0));
        Ok(())
    }

    #[test]
    fn each_event_needs_a_spare() -> Result {
        let (_, backlog) = Lane::new()?;
        let (mut queue, mut pool) = (Queue::default(), HeldEventPool::new(2)?);
        assert!(!queue.push(event(0), Some(&backlog), &mut pool));
        assert!(queue.len() == 0 && backlog.is_empty());
        pool.refill();
        assert_eq!(pool.len(), 2);
        assert!(queue.push(event(0), Some(&backlog), &mut pool));
        assert_eq!((queue.len(), pool.len()), (1, 1));
        Ok(())
    }

    #[test]
    fn a_lane_is_woken_when_its_last_event_leaves_any_ring() -> Result {
        let (lane, backlog) = Lane::new()?;
        let (mut first, mut second) = (Queue::default(), Queue::default());
        hold(&mut first, 2, Some(&backlog))?;
        hold(&mut second, 1, Some(&backlog))?;
        first.remove_oldest(2);
        assert!(!backlog.is_empty());
        drop(second);
        assert!(backlog.is_empty() && lane.is_woken());
        Ok(())
    }

    #[test]
    fn only_a_lane_with_events_past_the_limit_is_held_up() -> Result {
        let ((_, early), (lane, late)) = (Lane::new()?, Lane::new()?);
        let mut queue = Queue::default();
        hold(&mut queue, LIMIT, Some(&early))?;
        hold(&mut queue, 1, Some(&late))?;
        assert!(!early.is_backed_up() && !queue.holds_up(&early));
        assert!(late.is_backed_up() && queue.holds_up(&late) && lane.is_woken());

        hold(&mut queue, 1, Some(&late))?;
        queue.remove_oldest(1);
        assert!(late.is_backed_up());
        queue.remove_oldest(1);
        assert!(!late.is_backed_up() && !queue.holds_up(&late) && lane.is_woken());
        assert!(!late.is_empty());
        Ok(())
    }

    #[test]
    fn a_barrier_waits_only_for_earlier_events() -> Result {
        let (lane, backlog) = Lane::new()?;
        let mut queue = Queue::default();
        hold(&mut queue, 2, Some(&backlog))?;
        assert!(!queue.is_behind_barrier(&backlog));
        backlog.set_barrier();
        hold(&mut queue, 1, Some(&backlog))?;

        queue.remove_oldest(1);
        assert!(!backlog.has_passed_barrier() && queue.is_behind_barrier(&backlog));
        queue.remove_oldest(1);
        assert!(backlog.has_passed_barrier() && !queue.is_behind_barrier(&backlog));
        assert!(lane.is_woken() && !backlog.is_empty());
        Ok(())
    }

    #[test]
    fn a_second_barrier_takes_in_what_the_first_waits_for() -> Result {
        let (_, backlog) = Lane::new()?;
        let (mut first, mut second) = (Queue::default(), Queue::default());
        for queue in [&mut first, &mut second] {
            hold(queue, 1, Some(&backlog))?;
            backlog.set_barrier();
        }
        second.remove_oldest(1);
        assert!(!backlog.has_passed_barrier());
        first.remove_oldest(1);
        assert!(backlog.has_passed_barrier() && backlog.is_empty());
        Ok(())
    }

    #[test]
    fn releasing_the_lanes_keeps_the_events() -> Result {
        let (_, backlog) = Lane::new()?;
        let mut queue = Queue::default();
        hold(&mut queue, LIMIT + 1, Some(&backlog))?;
        backlog.set_barrier();
        queue.release_lanes();
        assert!(backlog.is_empty() && !backlog.is_backed_up() && !queue.holds_up(&backlog));
        assert!(queue.oldest(u32::MAX).map(|event| event.len).eq(0..=LIMIT));
        Ok(())
    }
}
