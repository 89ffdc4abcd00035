// SPDX-License-Identifier: GPL-2.0

//! The error of the safe interface.

use crate::{Errno, Refusal, raw, sys::RV_CAP_REFUSAL};
use std::{fmt, io};

/// The result of a call that reaches the module.
pub type Result<T> = std::result::Result<T, Error>;

/// What could not be done, and the error number. `docs/abi.md` gives the causes of each.
///
/// Errors are equal if those two are, whatever their [refusals](Error::refusal).
#[derive(Clone, Copy, Debug, Eq)]
pub struct Error {
    action: &'static str,
    errno: Errno,
    refusal: Option<Refusal>,
}

impl Error {
    pub(crate) fn new(action: &'static str, errno: Errno) -> Self {
        Self {
            action,
            errno,
            refusal: None,
        }
    }

    /// Adds the module's reason for failing `command`, if it gives reasons.
    #[cold]
    pub(crate) fn explained(mut self, file: &raw::File, capabilities: u64, command: u32) -> Self {
        if capabilities & RV_CAP_REFUSAL != 0 {
            self.refusal = Refusal::of_call(file, command, self.errno);
        }
        self
    }

    /// Why the module refused to attach, register or connect.
    ///
    /// That takes [`Capability::Refusals`](crate::Capability). It is also `None` if another thread
    /// was refused on the same endpoint at the same moment.
    pub fn refusal(&self) -> Option<Refusal> {
        self.refusal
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

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.action, self.errno) == (other.action, other.errno)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { action, errno, .. } = self;
        match self.refusal {
            Some(refusal) => write!(f, "cannot {action}: {errno:?}: {refusal}"),
            None => write!(f, "cannot {action}: {errno}"),
        }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::{RV_NUMBERS_LIMIT, rv_refusal};

    #[test]
    fn a_refusal_is_printed_and_leaves_an_error_small_and_equal() {
        let mut record = rv_refusal::default();
        (record.count, record.numbers) = (1, RV_NUMBERS_LIMIT);
        (record.value, record.limit, record.message[0]) = (9, 8, b'x' as _);
        let bare = Error::new("register", Errno::EINVAL);
        let refusal = Refusal::from_record(&record);
        let error = Error { refusal, ..bare };
        let text = "cannot register: EINVAL: x: 9, with a limit of 8";
        assert_eq!((error, error.to_string()), (bare, text.into()));
        assert!(size_of::<Error>() <= 48);
    }
}
