// SPDX-License-Identifier: GPL-2.0

//! A client for `/dev/rv`.

pub mod sys;
