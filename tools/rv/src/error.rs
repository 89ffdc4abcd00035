// SPDX-License-Identifier: GPL-2.0

//! The error of the safe interface.

use crate::Errno;
use std::{fmt, io};

/// The result of a call that reaches the module.
pub type Result<T> = std::result::Result<T, Error>;

/// What could not be done, and the error number. `docs/abi.md` gives the causes of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error {
    action: &'static str,
    errno: Errno,
}

impl Error {
    pub(crate) fn new(action: &'static str, errno: Errno) -> Self {
        Self { action, errno }
    }

    /// The error number.
    pub fn errno(&self) -> Errno {
        self.errno
    }

    /// Whether the call may work later: queues or the cache are full, or a lane is recovering.
    pub fn is_retryable(&self) -> bool {
        matches!(self.errno, Errno::EAGAIN | Errno::ENOMEM)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}: {}", self.action, self.errno)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from(error.errno).kind(), error)
    }
}

/// Names the action that an error number came from.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T>;
}

impl<T> Doing<T> for std::result::Result<T, Errno> {
    fn doing(self, action: &'static str) -> Result<T> {
        self.map_err(|errno| Error::new(action, errno))
    }
}
