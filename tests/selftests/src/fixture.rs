// SPDX-License-Identifier: GPL-2.0

//! What tests share. These helpers panic on any error, unless they return a `Result`.

pub mod calls;
mod channel;
pub mod fabric;
pub mod filter;
mod host;
pub mod mapping;
mod memory;
pub mod mock_peer;
mod network;
mod pair;
mod process;
mod rank;
pub mod system;
pub mod user_mrs;

pub use channel::*;
pub use host::*;
pub use memory::*;
pub use network::*;
pub use pair::*;
pub use process::*;
pub use rank::*;

use std::{
    thread,
    time::{Duration, Instant},
};

/// How long to wait for something that must happen. It is generous, for kernels with KASAN.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let expired = start.elapsed() > PATIENCE;
        if let Some(value) = probe() {
            return value;
        }
        assert!(!expired, "gave up waiting for {what}");
        thread::sleep((start.elapsed() / 8).min(Duration::from_millis(50)));
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Asserts that a call failed with this error number, whatever it gives on success.
macro_rules! assert_errno {
    ($result:expr, $errno:ident $(, $($message:tt)+)?) => {
        assert_eq!($result.map(drop), Err(rv::Errno::$errno) $(, $($message)+)?)
    };
}
pub(crate) use assert_errno;

/// Asserts some members of a structure: `assert_fields!(stats, hit: 1, miss: 2)`.
macro_rules! assert_fields {
    ($value:expr, $($field:ident: $expected:expr),+ $(,)?) => {{
        let value = $value;
        $(assert_eq!(value.$field, $expected, "{} in {value:?}", stringify!($field));)+
    }};
}
pub(crate) use assert_fields;

/// Lists ways to alter a value, each with its own text: `changes![Type: |value| value.x = 1]`.
macro_rules! changes {
    ($type:ty: $($change:expr),+ $(,)?) => {
        [$({
            let change: fn(&mut $type) = $change;
            (stringify!($change), change)
        }),+]
    };
}
pub(crate) use changes;

/// A copy of `value` after `change`.
pub fn changed<T>(mut value: T, change: fn(&mut T)) -> T {
    change(&mut value);
    value
}
