// SPDX-License-Identifier: GPL-2.0

//! The examples in the documentation of `abstractions`, which see only what the driver sees.

use kernel::prelude::*;

include!(concat!(env!("RV_GENERATED"), "/examples_generated.rs"));
