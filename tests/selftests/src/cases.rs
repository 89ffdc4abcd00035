// SPDX-License-Identifier: GPL-2.0

//! The tests, a file for each subject.

use crate::{fixture::fabric::KernelMrs, harness::Suite};

mod data;
mod dead_keys;
mod examples;
mod invalidation;
mod memlock;
mod module;

pub const SUITES: &[Suite] = &[
    ("data", data::TESTS),
    ("dead_keys", dead_keys::tests::<KernelMrs>()),
    ("examples", examples::TESTS),
    ("invalidation", invalidation::tests::<KernelMrs>()),
    ("memlock", memlock::tests::<KernelMrs>()),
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
