// SPDX-License-Identifier: GPL-2.0

//! An error number together with its cause, like netlink's extended errors.

use kernel::{alloc::AllocError, fmt, prelude::*};

/// The result of a call that a process may ask the cause of.
pub(crate) type ExtResult<T = ()> = Result<T, ExtError>;

/// What has stood in a call's way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Obstacle {
    Argument,
    State,
    Unsupported,
    NoDevice,
    Address,
    Namespace,
    Mismatch,
    MrSize,
    CacheSize,
    /// The cache would have room if some entries were not in use, as happens in healthy jobs.
    CacheInUse,
    Memlock,
    Cgroup,
    OwnLimit,
    Pages,
    NoMemory,
    Driver,
}

impl Obstacle {
    pub(crate) const COUNT: usize = Self::Driver as usize + 1;

    /// `message` gives the unit of any numbers, and has at most 127 bytes.
    #[inline]
    pub(crate) fn error(self, errno: Error, message: &'static str) -> ExtError {
        ExtError {
            errno,
            obstacle: self,
            message,
            numbers: Numbers::None,
        }
    }
}

/// The numbers that go with a message.
#[derive(Clone, Copy)]
pub(crate) enum Numbers {
    None,
    Value(u64),
    Limit { value: u64, limit: u64 },
    Expected { value: u64, expected: u64 },
}

/// Why a call is refused.
#[derive(Clone, Copy)]
pub(crate) struct ExtError {
    pub(crate) errno: Error,
    pub(crate) obstacle: Obstacle,
    pub(crate) message: &'static str,
    pub(crate) numbers: Numbers,
}

fn widen(number: impl TryInto<u64>) -> u64 {
    number.try_into().unwrap_or(u64::MAX)
}

impl ExtError {
    /// `EINVAL` for an argument that is wrong in itself.
    #[inline]
    pub(crate) fn invalid(message: &'static str) -> Self {
        Obstacle::Argument.error(EINVAL, message)
    }

    /// Adds the value that is wrong.
    pub(crate) fn value(self, value: impl TryInto<u64>) -> Self {
        let numbers = Numbers::Value(widen(value));
        Self { numbers, ..self }
    }

    /// Adds a value, and the limit that it is above.
    pub(crate) fn above(self, value: impl TryInto<u64>, limit: impl TryInto<u64>) -> Self {
        let (value, limit) = (widen(value), widen(limit));
        let numbers = Numbers::Limit { value, limit };
        Self { numbers, ..self }
    }

    /// Adds a value, and what it should have been.
    pub(crate) fn expected(self, value: impl TryInto<u64>, expected: impl TryInto<u64>) -> Self {
        let (value, expected) = (widen(value), widen(expected));
        let numbers = Numbers::Expected { value, expected };
        Self { numbers, ..self }
    }

    /// The same cause, under the number that the ABI has for it.
    pub(crate) fn with_errno(self, errno: Error) -> Self {
        Self { errno, ..self }
    }

    /// Whether a healthy job can get it. PSM3 tries to register each message whole, however long,
    /// and then falls back to its windows.
    pub(crate) fn is_routine(&self) -> bool {
        matches!(
            (self.obstacle, self.errno),
            (Obstacle::MrSize | Obstacle::CacheInUse, _) | (Obstacle::CacheSize, ENOMEM)
        )
    }
}

/// Refuses the first of `members`, each a message with two numbers, whose numbers differ.
pub(crate) fn check_equal(
    obstacle: Obstacle,
    errno: Error,
    members: &[(&'static str, u64, u64)],
) -> ExtResult {
    match members.iter().find(|(_, value, wanted)| value != wanted) {
        Some(&(message, value, wanted)) => {
            Err(obstacle.error(errno, message).expected(value, wanted))
        }
        None => Ok(()),
    }
}

/// Pairs the named members of `$value` and `$wanted` for [`check_equal`]. `$what` names the latter.
macro_rules! members {
    ($value:expr, $wanted:expr, $what:literal: $($name:ident)*) => {
        [$((
            concat!(stringify!($name), " differs from ", $what),
            u64::from($value.$name),
            u64::from($wanted.$name),
        )),*]
    };
}
pub(crate) use members;

/// For what comes from the kernel or a driver, and means the same wherever it does.
impl From<Error> for ExtError {
    #[cold]
    fn from(errno: Error) -> Self {
        match errno {
            ENOMEM => Obstacle::NoMemory.error(
                errno,
                "the kernel, the memory cgroup or the device is out of memory",
            ),
            ENXIO => Obstacle::NoDevice.error(errno, "the device has been removed"),
            _ => Obstacle::Driver
                .error(errno, "the device's driver has failed, with errno")
                .value(-errno.to_errno()),
        }
    }
}

impl From<AllocError> for ExtError {
    fn from(_: AllocError) -> Self {
        ENOMEM.into()
    }
}

impl fmt::Display for ExtError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message)?;
        match self.numbers {
            Numbers::None => Ok(()),
            Numbers::Value(value) => f.write_fmt(fmt!(": {value}")),
            Numbers::Limit { value, limit } => {
                f.write_fmt(fmt!(": {value}, with a limit of {limit}"))?;
                match self.obstacle {
                    // The unit of `ulimit`.
                    Obstacle::Memlock => f.write_fmt(fmt!(", or {} KiB", limit >> 10)),
                    _ => Ok(()),
                }
            }
            Numbers::Expected { value, expected } => f.write_fmt(fmt!(": {value}, not {expected}")),
        }
    }
}
