// SPDX-License-Identifier: GPL-2.0

//! From the module's clock, which starts at boot, to the calendar.

use chrono::{DateTime, Local};
use nix::time::ClockId;
use serde::Serialize;
use std::{
    fmt,
    time::{Duration, SystemTime},
};

/// A clock that is further ahead of a reading than this is that of a time namespace.
const LONGEST_READING: Duration = Duration::from_secs(10);

/// Seconds since 1970, to the millisecond. It prints as the local time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct UnixTime(pub f64);

#[derive(Clone, Copy)]
pub struct Clock {
    /// Since 1970.
    boot: Duration,
    /// Of the reading, since boot.
    pub now: Duration,
}

impl Clock {
    /// For a reading that the module has just made, at its time `now`.
    pub fn new(now: Duration) -> Self {
        let own = ClockId::CLOCK_MONOTONIC.now().map_or(now, Duration::from);
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self::from_clocks(now, own, wall)
    }

    /// `own` and `wall` were read together, so they give an event the same time in every reading.
    fn from_clocks(now: Duration, own: Duration, wall: Duration) -> Self {
        let is_modules = (now..now + LONGEST_READING).contains(&own);
        let boot = wall.saturating_sub(if is_modules { own } else { now });
        Self { boot, now }
    }

    pub fn unix(self, since_boot: Duration) -> UnixTime {
        UnixTime((self.boot + since_boot).as_millis() as f64 / 1000.0)
    }

    pub fn age_seconds(self, since_boot: Duration) -> f64 {
        self.now.saturating_sub(since_boot).as_secs_f64()
    }
}

impl fmt::Display for UnixTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = DateTime::from_timestamp(self.0 as i64, 0).unwrap_or_default();
        time.with_timezone(&Local).format("%FT%T").fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_slow_reading_nor_a_time_namespace_moves_an_event() {
        let event = |now, own, wall| {
            let [now, own, wall] = [now, own, wall].map(Duration::from_secs);
            Clock::from_clocks(now, own, wall).unix(Duration::from_millis(40_500))
        };
        assert_eq!(event(100, 100, 5100), UnixTime(5040.5));
        assert_eq!(event(100, 103, 5103), UnixTime(5040.5));
        assert_eq!(event(100, 9100, 5100), UnixTime(5040.5));
        assert_eq!(event(100, 7, 5100), UnixTime(5040.5));
    }
}
