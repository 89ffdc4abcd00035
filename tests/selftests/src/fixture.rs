// SPDX-License-Identifier: GPL-2.0

//! What tests share. These helpers panic on any error, unless they return a `Result`.
//!
//! Ranks, buffers and processes are in `tests/fixture`, since the benchmark uses them too.

pub mod calls;
pub mod cgroup;
pub mod exporter;
pub mod fabric;
pub mod filter;
pub mod gpu;
mod host;
pub mod mapping;
pub mod mock_peer;
mod network;
mod pair;
pub mod stand_in;
pub mod system;
pub mod user_mrs;
pub mod userfault;

pub use host::*;
pub use network::*;
pub use pair::*;
pub use rv_fixture::*;

use crate::harness::Env;
use rv::{raw, sys::rv_attach_params_in};

/// The input of ATTACH for a new job on the first port.
pub fn attach_params(env: &Env) -> rv_attach_params_in {
    raw::attach_params(&env.ports[0], &env.new_job()).unwrap()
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
