// SPDX-License-Identifier: GPL-2.0

//! The tests, a file for each subject.

use crate::harness::Suite;

mod data;
mod examples;
mod module;

pub const SUITES: &[Suite] = &[
    ("data", data::TESTS),
    ("examples", examples::TESTS),
    ("module", module::TESTS),
];

/// What every file of tests uses.
mod prelude {
    pub(crate) use crate::{
        fixture::*,
        harness::{Env, Group, Test, tests},
    };
    pub use rv::{Config, RemoteBuffer, raw, sys::*};
}
