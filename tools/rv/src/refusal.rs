// SPDX-License-Identifier: GPL-2.0

//! Why the module has refused to attach, register or connect.

use crate::{Errno, raw, status::name_bytes, sys::*};
use nix::unistd::gettid;
use std::{
    fmt,
    sync::{Mutex, PoisonError},
};

/// The module's reason for an error. It prints as its message, with its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    reason: &'static Reason,
    value: u64,
    limit: u64,
}

/// What stood in the way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RefusalCause {
    /// No call could succeed with this argument.
    Argument,
    /// The file is not ready for this call.
    State,
    /// The device, or the module's settings, do not allow it.
    Unsupported,
    /// The device is unknown, or has been removed.
    NoDevice,
    /// The port does not have that GID.
    Address,
    /// The address belongs to another network namespace.
    Namespace,
    /// Another rank of the job has asked for something else.
    Mismatch,
    /// It is above [`Endpoint::max_registration`](crate::Endpoint::max_registration).
    MrSize,
    /// The cache has no room for it.
    CacheSize,
    /// `RLIMIT_MEMLOCK`.
    Memlock,
    /// `hca_object` in the cgroup's `rdma.max`.
    Cgroup,
    /// One of the module's own limits, such as `mr_user_limit`.
    Limit,
    /// The memory cannot be pinned.
    Pages,
    /// The kernel or the memory cgroup has no memory.
    NoMemory,
    /// The device is full, or has failed.
    Driver,
    /// One that a later module has added.
    Unknown,
}

/// The part of a refusal that is one of a fixed set.
#[derive(Debug, PartialEq, Eq)]
struct Reason {
    cause: RefusalCause,
    numbers: u32,
    message: String,
}

impl Reason {
    /// Keeps one copy of each for good, which lets an error be `Copy`.
    fn intern(self) -> &'static Self {
        static KNOWN: Mutex<Vec<&Reason>> = Mutex::new(Vec::new());
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = known.iter().find(|reason| ***reason == self) {
            return found;
        }
        let new = Box::leak(Box::new(self));
        known.push(new);
        new
    }
}

impl Refusal {
    /// Gives `None` if the record says that there has been none.
    pub fn from_record(record: &rv_refusal) -> Option<Self> {
        let reason = (record.count != 0).then(|| Reason {
            cause: RefusalCause::new(record.cause),
            numbers: record.numbers,
            message: String::from_utf8_lossy(&name_bytes(&record.message)).into(),
        })?;
        Some(Self {
            reason: reason.intern(),
            value: record.value,
            limit: record.limit,
        })
    }

    /// Why this thread's `command` has just failed with `errno`. Needs `RV_CAP_REFUSAL`.
    ///
    /// A file keeps only its latest refusal, so this gives `None` if another thread's came since.
    pub fn of_call(file: &raw::File, command: u32, errno: Errno) -> Option<Self> {
        Self::matching(&file.refusal().ok()?, command, errno)
    }

    fn matching(record: &rv_refusal, command: u32, errno: Errno) -> Option<Self> {
        let call = (command, errno as u32, gettid().as_raw() as u32);
        if (record.command, record.error, record.tid) != call {
            return None;
        }
        Self::from_record(record)
    }

    /// What stood in the way.
    pub fn cause(&self) -> RefusalCause {
        self.reason.cause
    }

    /// The same in words, which may change. They give the unit of the numbers.
    pub fn message(&self) -> &'static str {
        &self.reason.message
    }

    /// What the call asked for, or would have come to.
    pub fn value(&self) -> Option<u64> {
        (self.reason.numbers != RV_NUMBERS_NONE).then_some(self.value)
    }

    /// The most that [`Refusal::value`] may be.
    pub fn limit(&self) -> Option<u64> {
        (self.reason.numbers == RV_NUMBERS_LIMIT).then_some(self.limit)
    }

    /// What [`Refusal::value`] must equal.
    pub fn expected(&self) -> Option<u64> {
        (self.reason.numbers == RV_NUMBERS_EXPECTED).then_some(self.limit)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        if let Some(value) = self.value() {
            write!(f, ": {value}")?;
        }
        if let Some(limit) = self.limit() {
            write!(f, ", with a limit of {limit}")?;
        }
        if let Some(expected) = self.expected() {
            write!(f, ", not {expected}")?;
        }
        Ok(())
    }
}

impl RefusalCause {
    fn new(cause: u32) -> Self {
        match cause {
            RV_REFUSED_ARGUMENT => Self::Argument,
            RV_REFUSED_STATE => Self::State,
            RV_REFUSED_UNSUPPORTED => Self::Unsupported,
            RV_REFUSED_NO_DEVICE => Self::NoDevice,
            RV_REFUSED_ADDRESS => Self::Address,
            RV_REFUSED_NAMESPACE => Self::Namespace,
            RV_REFUSED_MISMATCH => Self::Mismatch,
            RV_REFUSED_MR_SIZE => Self::MrSize,
            RV_REFUSED_CACHE_SIZE => Self::CacheSize,
            RV_REFUSED_MEMLOCK => Self::Memlock,
            RV_REFUSED_CGROUP => Self::Cgroup,
            RV_REFUSED_LIMIT => Self::Limit,
            RV_REFUSED_PAGES => Self::Pages,
            RV_REFUSED_NO_MEMORY => Self::NoMemory,
            RV_REFUSED_DRIVER => Self::Driver,
            _ => Self::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(numbers: u32) -> rv_refusal {
        let mut record = rv_refusal {
            count: 1,
            value: 9,
            limit: 8,
            numbers,
            command: RV_IOCTL_REG_MEM,
            error: Errno::EINVAL as u32,
            cause: RV_REFUSED_MR_SIZE,
            tid: gettid().as_raw() as u32,
            ..Default::default()
        };
        record.message[..3].copy_from_slice(&b"big".map(|byte| byte as _));
        record
    }

    #[test]
    fn only_the_numbers_that_it_has_are_shown() {
        let text = |numbers| Refusal::from_record(&record(numbers)).unwrap().to_string();
        assert_eq!(text(RV_NUMBERS_NONE), "big");
        assert_eq!(text(RV_NUMBERS_VALUE), "big: 9");
        assert_eq!(text(RV_NUMBERS_LIMIT), "big: 9, with a limit of 8");
        assert_eq!(text(RV_NUMBERS_EXPECTED), "big: 9, not 8");
        assert_eq!(Refusal::from_record(&rv_refusal::default()), None);
    }

    #[test]
    fn a_message_is_kept_once() {
        let [first, second] = [1, 2].map(|value| {
            let record = rv_refusal {
                value,
                ..record(RV_NUMBERS_VALUE)
            };
            Refusal::from_record(&record).unwrap()
        });
        assert!(std::ptr::eq(first.message(), second.message()));
        assert_ne!(first, second);
    }

    #[test]
    fn the_refusal_of_another_call_is_not_taken() {
        let record = record(RV_NUMBERS_NONE);
        let cause = move |command, errno| Some(Refusal::matching(&record, command, errno)?.cause());
        let own = cause(RV_IOCTL_REG_MEM, Errno::EINVAL);
        assert_eq!(own, Some(RefusalCause::MrSize));
        assert_eq!(cause(RV_IOCTL_ATTACH, Errno::EINVAL), None);
        assert_eq!(cause(RV_IOCTL_REG_MEM, Errno::ENOMEM), None);
        let other_thread = std::thread::spawn(move || cause(RV_IOCTL_REG_MEM, Errno::EINVAL));
        assert_eq!(other_thread.join().unwrap(), None);
    }
}
