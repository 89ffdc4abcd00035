// SPDX-License-Identifier: GPL-2.0

//! The unsafe code that is rv's own: its ABI and its tracepoints. No wrapper depends on it.

pub(crate) mod trace;
pub(crate) mod uapi;
