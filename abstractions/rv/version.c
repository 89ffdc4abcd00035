// SPDX-License-Identifier: GPL-2.0
/* Rust's module! has no key for a version. */

#include <linux/module.h>

MODULE_VERSION(RV_VERSION);
