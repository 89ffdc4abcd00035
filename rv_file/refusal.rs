// SPDX-License-Identifier: GPL-2.0

//! Keeping the cause of a refusal for the caller, for `rvctl`, and in the log.

use super::File;
use crate::{
    abstractions::{
        process,
        rv::{
            trace::c_text,
            uapi::{self, rv_refusal},
        },
    },
    rv_error::{ExtError, Numbers, Obstacle},
    rv_log::RateLimit,
    rv_open_files::RefusedCall,
};
use kernel::{fmt, prelude::*};

/// One for each obstacle, so that a flood of bad arguments hides no limit that has been reached.
static LOG_LIMITS: [RateLimit; Obstacle::COUNT] = [const { RateLimit::new() }; Obstacle::COUNT];

/// For an argument that cannot be copied.
pub(super) fn bad_address(errno: Error) -> ExtError {
    Obstacle::Argument.error(errno, "the argument cannot be read or written")
}

pub(super) fn encode_refusal(call: Option<RefusedCall>) -> rv_refusal {
    let Some(call @ RefusedCall { error, .. }) = call else {
        return rv_refusal::default();
    };
    let (numbers, value, limit) = match error.numbers {
        Numbers::None => (uapi::RV_NUMBERS_NONE, 0, 0),
        Numbers::Value(value) => (uapi::RV_NUMBERS_VALUE, value, 0),
        Numbers::Limit { value, limit } => (uapi::RV_NUMBERS_LIMIT, value, limit),
        Numbers::Expected { value, expected } => (uapi::RV_NUMBERS_EXPECTED, value, expected),
    };
    rv_refusal {
        count: call.count,
        time_ns: call.time.as_nanos() as u64,
        value,
        limit,
        numbers,
        command: call.command,
        error: error.errno.to_errno().unsigned_abs(),
        cause: match error.obstacle {
            Obstacle::Argument => uapi::RV_REFUSED_ARGUMENT,
            Obstacle::State => uapi::RV_REFUSED_STATE,
            Obstacle::Unsupported => uapi::RV_REFUSED_UNSUPPORTED,
            Obstacle::NoDevice => uapi::RV_REFUSED_NO_DEVICE,
            Obstacle::Address => uapi::RV_REFUSED_ADDRESS,
            Obstacle::Namespace => uapi::RV_REFUSED_NAMESPACE,
            Obstacle::Mismatch => uapi::RV_REFUSED_MISMATCH,
            Obstacle::MrSize => uapi::RV_REFUSED_MR_SIZE,
            Obstacle::CacheSize | Obstacle::CacheInUse => uapi::RV_REFUSED_CACHE_SIZE,
            Obstacle::Memlock => uapi::RV_REFUSED_MEMLOCK,
            Obstacle::Cgroup => uapi::RV_REFUSED_CGROUP,
            Obstacle::OwnLimit => uapi::RV_REFUSED_LIMIT,
            Obstacle::Pages => uapi::RV_REFUSED_PAGES,
            Obstacle::NoMemory => uapi::RV_REFUSED_NO_MEMORY,
            Obstacle::Driver => uapi::RV_REFUSED_DRIVER,
        },
        tid: call.thread,
        resv: 0,
        message: c_text(fmt!("{}", error.message)),
    }
}

impl File {
    /// The cause of an error of the state check, or of the owner check.
    #[cold]
    pub(super) fn state_error(&self, errno: Error) -> ExtError {
        match self.attachment.as_ref() {
            _ if errno != EINVAL => errno.into(),
            None => Obstacle::State.error(errno, "the file is not attached"),
            Some(_) => Obstacle::State.error(errno, "the file was attached by another process"),
        }
    }

    /// Records that `command`, which would `act`, ends in `error`, and returns its number.
    #[cold]
    pub(super) fn refuse(&self, command: u32, act: fmt::Arguments<'_>, error: ExtError) -> Error {
        if error.errno == ERESTARTNOINTR {
            return error.errno;
        }
        let call = RefusedCall::new(command, error);
        let before = call.follow(&mut self.entry.file.activity.lock().refused);
        let job = self.attachment.as_ref().and_then(|a| a.record.as_deref());
        job.inspect(|job| job.refused(call));

        // PSM3 repeats a call a hundred times, and then aborts without asking why.
        let is_news = before.is_none_or(|before| before.error.message != error.message);
        let limit = LOG_LIMITS.get(error.obstacle as usize);
        if is_news && !error.is_routine() && limit.is_some_and(RateLimit::allows) {
            let (uid, pid) = (process::uid(), current!().group_leader().pid());
            match job {
                Some(job) => pr_warn!("{job}: process {pid}: cannot {act}: {error}\n"),
                None => pr_warn!("user {uid}: process {pid}: cannot {act}: {error}\n"),
            }
        }
        error.errno
    }

    pub(super) fn get_refusal(&self, argument: UserPtr) -> Result {
        let call = self.entry.file.activity.lock().refused;
        uapi::write(argument, &encode_refusal(call))
    }
}
