// SPDX-License-Identifier: GPL-2.0

//! The loaded module itself, apart from any job.

use crate::{Errno, Result, error::Doing, history::History, raw, snapshot, status, sys::*};
use std::fmt;

/// The version of the ABI. It prints as "1.6".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Version {
    pub major: u16,
    pub minor: u16,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// Something that not every module can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Capability {
    /// Registers memory in a PD of libibverbs.
    UserMrs,
    /// Evicts cache entries on request.
    Evict,
    /// Wakes a process that polls its descriptor.
    Poll,
    /// Takes several writes in one call.
    PostBatch,
    /// Takes a connection's handle back.
    ConnectionRelease,
    /// Gives a [snapshot](Module::snapshot).
    Status,
    /// Registers [`GpuMemory`](crate::GpuMemory).
    GpuMemory,
    /// Says [why](crate::Error::refusal) it has refused a call.
    Refusals,
    /// Gives a [history](Module::history) of jobs, and can be [watched](Module::watch).
    History,
}

impl From<Capability> for u64 {
    fn from(capability: Capability) -> Self {
        match capability {
            Capability::UserMrs => RV_CAP_USER_MR.into(),
            Capability::Evict => RV_CAP_EVICT.into(),
            Capability::Poll => RV_CAP_POLL,
            Capability::PostBatch => RV_CAP_POST_BATCH,
            Capability::ConnectionRelease => RV_CAP_CONN_RELEASE,
            Capability::Status => RV_CAP_STATUS,
            Capability::GpuMemory => raw::CAP_DMA_BUF_GPU,
            Capability::Refusals => RV_CAP_REFUSAL,
            Capability::History => RV_CAP_HISTORY,
        }
    }
}

/// An open `/dev/rv` that has joined no job. The module may be Intel's.
#[derive(Debug)]
pub struct Module {
    pub(crate) file: raw::File,
    version: Version,
    pub(crate) capabilities: u64,
}

impl Module {
    /// Opens the device, and asks what is behind it.
    pub fn open() -> Result<Self> {
        let file = raw::File::open().doing("open /dev/rv")?;
        let answer = file.negotiate().or_else(|_| file.query_r2());
        let answer = answer.doing("query the module")?;
        Ok(Self {
            file,
            version: Version {
                major: answer.major_rev,
                minor: answer.minor_rev,
            },
            capabilities: answer.capability,
        })
    }

    /// The newest ABI that it speaks.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Whether it can do this.
    pub fn has(&self, capability: Capability) -> bool {
        let bits = u64::from(capability);
        self.capabilities & bits == bits
    }

    /// The state of the whole node. Needs [`Capability::Status`].
    pub fn snapshot(&self) -> Result<snapshot::Node> {
        status::Series::read(&self.file).map(|series| (&series).into())
    }

    /// The jobs that have ended lately. Fails with `EOPNOTSUPP` without [`Capability::History`].
    pub fn history(&self) -> Result<History> {
        self.need_history("read the history")?;
        status::Series::read_history(&self.file).map(|series| (&series).into())
    }

    /// Another module may have another use for the numbers of these commands.
    pub(crate) fn need_history(&self, action: &'static str) -> Result<()> {
        let has = self.has(Capability::History).then_some(());
        has.ok_or(Errno::EOPNOTSUPP).doing(action)
    }
}
