// SPDX-License-Identifier: GPL-2.0

//! KUnit tests of [`Actor`]. None depends on how fast the machine is.

use super::{Actor, Task};
use crate::abstractions::{lock::new_spinlock_bh, shared::Shared, wait::TimedCompletion};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    time::{Delta, Instant, Monotonic},
};

/// How long to wait for what must happen.
const LIMIT: Delta = Delta::from_secs(30);
/// A timer that is set to this does not fire during a test.
const NEVER: Delta = Delta::from_secs(3600);
const SOON: Delta = Delta::from_millis(100);

/// The test's side of a [`Stepped`] task.
#[pin_data]
struct Steps {
    runs: Atomic<u32>,
    #[pin]
    began: TimedCompletion,
    #[pin]
    may_end: TimedCompletion,
    #[pin]
    dropped: TimedCompletion,
}

impl Steps {
    /// Waits for a run to begin, and lets it end.
    fn run_once(&self) -> bool {
        self.may_end.complete();
        self.began.wait(LIMIT)
    }

    /// Waits until the task has been dropped, and returns how often it ran.
    fn total_runs(&self) -> Option<u32> {
        self.dropped.wait(LIMIT).then(|| self.runs.load(Relaxed))
    }
}

/// A task whose runs last until the test ends them.
struct Stepped(Arc<Steps>);

impl Task for Stepped {
    fn run(this: &Actor<Self>) {
        let Self(steps) = &**this;
        steps.runs.add(1, Relaxed);
        steps.began.complete();
        steps.may_end.wait(LIMIT);
    }
}

impl Drop for Stepped {
    fn drop(&mut self) {
        self.0.dropped.complete();
    }
}

fn new_actor() -> Result<(Actor<Stepped>, Arc<Steps>)> {
    let steps = pin_init!(Steps {
        runs: Atomic::new(0),
        began <- TimedCompletion::new(),
        may_end <- TimedCompletion::new(),
        dropped <- TimedCompletion::new(),
    });
    let steps = Arc::pin_init(steps, GFP_KERNEL)?;
    Ok((Actor::new(Stepped(steps.clone()))?, steps))
}

#[kunit_tests(rust_actor)]
mod cases {
    use super::*;

    #[test]
    fn a_wake_up_runs_even_if_the_actor_is_dropped_under_a_spinlock() -> Result {
        let (actor, steps) = new_actor()?;
        let lock = KBox::pin_init(new_spinlock_bh!(()), GFP_KERNEL)?;
        let guard = lock.lock();
        actor.wake();
        drop(actor);
        drop(guard);
        assert!(steps.run_once());
        assert_eq!(steps.total_runs(), Some(1));
        Ok(())
    }

    #[test]
    fn wake_ups_during_a_run_give_one_more_after_it() -> Result {
        let (actor, steps) = new_actor()?;
        actor.wake();
        assert!(steps.began.wait(LIMIT));
        (0..3).for_each(|_| actor.wake());
        assert!(!steps.began.wait(SOON));
        steps.may_end.complete();
        assert!(steps.run_once());
        drop(actor);
        assert_eq!(steps.total_runs(), Some(2));
        Ok(())
    }

    #[test]
    fn a_waker_keeps_its_actor_alive() -> Result {
        let (actor, steps) = new_actor()?;
        let waker = actor.waker();
        assert!(!Shared::release(actor.0));
        waker.wake();
        assert!(steps.run_once());
        drop(waker);
        assert_eq!(steps.total_runs(), Some(1));
        Ok(())
    }

    #[test]
    fn a_timer_waits_for_its_delay() -> Result {
        let (actor, steps) = new_actor()?;
        let start = Instant::<Monotonic>::now();
        actor.wake_after(SOON * 10);
        drop(actor);
        assert!(steps.run_once());
        // The delay counts from `jiffies`, which can lag behind the clock.
        assert!(start.elapsed() >= SOON);
        assert_eq!(steps.total_runs(), Some(1));
        Ok(())
    }

    #[test]
    fn a_timer_has_only_its_last_setting() -> Result {
        let (actor, steps) = new_actor()?;
        actor.wake_after(NEVER);
        actor.wake_after(SOON);
        drop(actor);
        assert!(steps.run_once());
        assert_eq!(steps.total_runs(), Some(1));
        Ok(())
    }

    #[test]
    fn a_cancelled_timer_gives_up_its_reference_once() -> Result {
        let (actor, steps) = new_actor()?;
        actor.wake_after(NEVER);
        assert_eq!(Shared::count(&actor.0), 2);
        for _ in 0..2 {
            actor.cancel_timer();
            assert_eq!(Shared::count(&actor.0), 1);
        }
        drop(actor);
        assert_eq!(steps.total_runs(), Some(0));
        Ok(())
    }
}
