// SPDX-License-Identifier: GPL-2.0

//! Reaching the module.

use crate::model::Node;
use anyhow::Result;
use rv::{Errno, raw, sys::RV_CAP_STATUS};
use std::{fmt, path::Path};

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

/// Opens `/dev/rv`, whichever module provides it.
pub fn open_any() -> Result<raw::File, Unavailable> {
    raw::File::open().map_err(|errno| {
        if Path::new("/sys/module/rv").exists() {
            Unavailable::CannotOpen(errno)
        } else {
            Unavailable::NotLoaded
        }
    })
}

/// A module that reports its status.
pub struct Module {
    file: raw::File,
    pub abi: String,
}

impl Module {
    pub fn open() -> Result<Self, Unavailable> {
        let file = open_any()?;
        match file.negotiate() {
            Ok(module) if module.capability & RV_CAP_STATUS != 0 => Ok(Self {
                file,
                abi: format!("{}.{}", module.major_rev, module.minor_rev),
            }),
            _ => Err(Unavailable::Foreign),
        }
    }

    pub fn snapshot(&self) -> Result<Node> {
        Ok(Node::new(&rv::status::Node::read(&self.file)?, &self.abi))
    }
}
