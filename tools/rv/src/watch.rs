// SPDX-License-Identifier: GPL-2.0

//! Hearing at once when a job starts, ends, recovers or fails.
//!
//! ```no_run
//! let watcher = rv::Module::open()?.watch()?;
//! loop {
//!     for notice in watcher.wait(None)?.notices {
//!         println!("job {}: {:?}", notice.job.id, notice.kind);
//!     }
//! }
//! # Ok::<(), rv::Error>(())
//! ```

use crate::{
    Errno, Module, Result,
    error::Doing,
    history::{Fault, Summary},
    status::Series,
    sys::*,
};
use std::{
    cell::Cell,
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

/// An open `/dev/rv` that is told of the jobs which the caller may see. It keeps the module loaded.
///
/// Its descriptor can join an event loop: call [`Watcher::take`] once at the start, and then
/// whenever it is readable.
pub struct Watcher {
    module: Module,
    /// What came with the call that subscribed.
    first: Cell<Option<Notices>>,
}

/// What one reading gave.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Notices {
    /// When it was made, since boot.
    pub time: Duration,
    /// Oldest first.
    pub notices: Vec<Notice>,
}

/// Something that has happened to a job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Notice {
    /// When, on the clock of [`Notices::time`].
    pub time: Duration,
    /// How many notices this watcher has missed in all, by reading too slowly.
    pub lost: u64,
    /// What.
    pub kind: NoticeKind,
    /// The fault behind a recovery or a failure.
    pub fault: Option<Fault>,
    /// To whom.
    pub job: Summary,
}

/// What can happen to a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NoticeKind {
    /// Its first rank has attached.
    Started,
    /// Its last rank has gone.
    Ended,
    /// All lanes to a peer are back.
    Recovered,
    /// The first lane to a peer has failed for good.
    Failed,
    /// One that a later module has added.
    Unknown,
}

impl Module {
    /// Subscribes to what happens from now on. Needs [`Capability::History`](crate::Capability).
    pub fn watch(self) -> Result<Watcher> {
        self.need_history("watch the jobs")?;
        let first = Notices::from(&Series::read_notices(&self.file)?);
        Ok(Watcher {
            module: self,
            first: Cell::new(Some(first).filter(|first| !first.notices.is_empty())),
        })
    }
}

impl Watcher {
    /// For a [snapshot](Module::snapshot) of what happened before, or while notices were lost.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// Takes notices that wait, if there are any.
    pub fn take(&self) -> Result<Notices> {
        match self.first.take() {
            Some(first) => Ok(first),
            None => Ok(Notices::from(&Series::read_notices(&self.module.file)?)),
        }
    }

    /// Sleeps until there are notices, and takes them. Gives none after the timeout.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Notices> {
        let start = Instant::now();
        loop {
            let taken = self.take()?;
            let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            if !taken.notices.is_empty() || left == Some(Duration::ZERO) {
                return Ok(taken);
            }
            match self.module.file.poll(left) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno).doing("wait for notices"),
            }
        }
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.module.file.as_fd()
    }
}

impl From<&Series> for Notices {
    fn from(series: &Series) -> Self {
        let pairs = series.notices.iter().zip(&series.summaries);
        let notices = pairs.map(|(notice, job)| Notice {
            time: Duration::from_nanos(notice.time_ns),
            lost: notice.lost,
            kind: match notice.kind {
                RV_NOTICE_STARTED => NoticeKind::Started,
                RV_NOTICE_ENDED => NoticeKind::Ended,
                RV_NOTICE_RECOVERED => NoticeKind::Recovered,
                RV_NOTICE_FAILED => NoticeKind::Failed,
                _ => NoticeKind::Unknown,
            },
            fault: Fault::new(&notice.fault),
            job: job.into(),
        });
        Self {
            time: Duration::from_nanos(series.node.record.time_ns),
            notices: notices.collect(),
        }
    }
}
