// SPDX-License-Identifier: GPL-2.0

//! Reaching the module.

use crate::{model::Node, text::printable};
use anyhow::Result;
use rv::{Capability, Errno};
use std::{fmt, fs, path::Path};

/// Why the module cannot be asked.
#[derive(Clone, Copy, Debug)]
pub enum Unavailable {
    NotLoaded,
    CannotOpen(Errno),
    /// Some other module provides `/dev/rv`.
    Foreign,
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotLoaded => f.write_str("the rv module is not loaded"),
            Self::CannotOpen(errno) => write!(f, "cannot open /dev/rv: {}", errno.desc()),
            Self::Foreign => f.write_str("the loaded rv reports no status; it is probably Intel's"),
        }
    }
}

impl std::error::Error for Unavailable {}

/// The module reports its status, but is older than `history` and `watch`.
#[derive(Debug)]
pub struct NoHistory;

impl fmt::Display for NoHistory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the loaded rv keeps no history; it is older than this rvctl")
    }
}

impl std::error::Error for NoHistory {}

/// Opens `/dev/rv`, whichever module provides it.
pub fn open_any() -> Result<rv::Module, Unavailable> {
    rv::Module::open().map_err(|error| {
        if Path::new("/sys/module/rv").exists() {
            Unavailable::CannotOpen(error.errno())
        } else {
            Unavailable::NotLoaded
        }
    })
}

/// The loaded module's own version, if it has one and sysfs is mounted.
pub fn loaded_version() -> Option<String> {
    let version = fs::read("/sys/module/rv/version").ok()?;
    Some(printable(version.trim_ascii_end()))
}

/// A module that reports its status.
pub struct Module {
    module: rv::Module,
    pub abi: String,
}

impl Module {
    pub fn open() -> Result<Self, Unavailable> {
        let module = open_any()?;
        if !module.has(Capability::Status) {
            return Err(Unavailable::Foreign);
        }
        let abi = module.version().to_string();
        Ok(Self { module, abi })
    }

    pub fn snapshot(&self) -> Result<Node> {
        let node = Node::new(&self.module.snapshot()?, &self.abi);
        let counts_kills = self.module.has(Capability::History);
        Ok(Node {
            version: loaded_version(),
            killed_ranks: node.killed_ranks.filter(|_| counts_kills),
            ..node
        })
    }

    pub fn with_history(self) -> Result<rv::Module, NoHistory> {
        let has_history = self.module.has(Capability::History);
        has_history.then_some(self.module).ok_or(NoHistory)
    }
}
