// SPDX-License-Identifier: GPL-2.0

//! KUnit tests of [`Shared`]. They use the module's runtime.

use super::{Runtime, Shared};
use crate::abstractions::{lock::new_spinlock_bh, wait::TimedCompletion};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    task::might_sleep,
    time::Delta,
};

/// What has happened to a [`Value`].
#[pin_data]
struct Drops {
    count: Atomic<u32>,
    pid: Atomic<i32>,
    #[pin]
    done: TimedCompletion,
}

impl Drops {
    fn count(&self) -> u32 {
        self.count.load(Relaxed)
    }

    fn was_in_this_task(&self) -> bool {
        self.pid.load(Relaxed) == current!().pid()
    }
}

struct Value(Arc<Drops>);

impl Drop for Value {
    fn drop(&mut self) {
        might_sleep();
        self.0.count.add(1, Relaxed);
        self.0.pid.store(current!().pid(), Relaxed);
        self.0.done.complete();
    }
}

fn new_value() -> Result<(Shared<Value>, Arc<Drops>)> {
    let drops = pin_init!(Drops {
        count: Atomic::new(0),
        pid: Atomic::new(0),
        done <- TimedCompletion::new(),
    });
    let drops = Arc::pin_init(drops, GFP_KERNEL)?;
    Ok((Shared::new(Value(drops.clone()))?, drops))
}

#[kunit_tests(rust_shared)]
mod cases {
    use super::*;

    #[test]
    fn clones_are_counted_and_share_one_value() -> Result {
        let (first, other) = (Shared::new(1)?, Shared::new(1)?);
        let second = first.clone();
        assert!(Shared::ptr_eq(&first, &second) && !Shared::ptr_eq(&first, &other));
        assert_eq!(Shared::count(&first), 2);
        drop(second);
        assert_eq!(Shared::count(&first), 1);
        Ok(())
    }

    #[test]
    fn the_last_drop_leaves_the_value_to_a_work_item() -> Result {
        let (value, drops) = new_value()?;
        let lock = KBox::pin_init(new_spinlock_bh!(Some(value)), GFP_KERNEL)?;
        *lock.lock() = None;
        assert!(drops.done.wait(Delta::from_secs(30)));
        assert_eq!(drops.count(), 1);
        assert!(!drops.was_in_this_task());
        Ok(())
    }

    #[test]
    fn the_last_release_drops_the_value_in_place() -> Result {
        let (value, drops) = new_value()?;
        assert!(!Shared::release(value.clone()));
        assert_eq!(drops.count(), 0);
        assert!(Shared::release(value));
        assert_eq!(drops.count(), 1);
        assert!(drops.was_in_this_task());
        Ok(())
    }

    #[test]
    fn only_the_last_reference_gives_the_value() -> Result {
        let (value, drops) = new_value()?;
        assert!(Shared::into_inner(value.clone()).is_none());
        let inner = Shared::into_inner(value);
        assert!(inner.is_some());
        assert_eq!(drops.count(), 0);
        drop(inner);
        assert_eq!(drops.count(), 1);
        Ok(())
    }

    #[test]
    fn a_failed_initialiser_gives_its_error() {
        let failing = Err::<u32, Error>(EDOM);
        assert_eq!(Shared::<u32>::pin_init::<Error>(failing).err(), Some(EDOM));
    }

    #[test]
    fn a_second_runtime_is_refused_and_leaves_the_first_running() {
        assert_eq!(Runtime::start(c"second").err(), Some(EBUSY));
        assert!(Shared::new(()).is_ok());
    }
}
