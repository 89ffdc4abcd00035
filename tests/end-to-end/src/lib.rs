// SPDX-License-Identifier: GPL-2.0

//! Tests of rv through unmodified programs, in two guests of `scripts/vm`.
//!
//! The first guest runs the cases, and reaches the second with `on`. A case fails by panicking.

pub mod harness;
pub mod mpi;
pub mod network;
pub mod psm3;
pub mod rvctl;
mod shell;
