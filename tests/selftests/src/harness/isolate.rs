// SPDX-License-Identifier: GPL-2.0

//! Runs one test in a process group of its own, so that nothing it does outlives it.

use super::KSFT_SKIP;
use crate::fixture::fork_with;
use nix::{
    errno::Errno,
    fcntl::OFlag,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        signal::{Signal, killpg},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{Pid, dup2_stderr, dup2_stdout, pipe2, read, setpgid},
};
use std::{
    os::fd::{AsFd, OwnedFd},
    thread,
    time::{Duration, Instant},
};

/// How long killed processes get to close their files.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

pub enum Verdict {
    Passed,
    Skipped,
    Failed(String),
}

/// Ends a test that this host cannot run. It does not count as a pass.
pub fn skip(reason: &str) -> ! {
    println!("skipped: {reason}");
    std::process::exit(KSFT_SKIP.into())
}

pub fn run(limit: Duration, body: impl FnOnce()) -> Verdict {
    // Orphans come to us, so that the next test starts only when all of them have gone.
    prctl::set_child_subreaper(true).expect("cannot become a subreaper");
    let (output, input) = pipe2(OFlag::O_CLOEXEC).expect("cannot make a pipe");
    let test = fork_with(move || {
        setpgid(Pid::from_raw(0), Pid::from_raw(0)).expect("cannot start a process group");
        dup2_stdout(&input).expect("cannot redirect output");
        dup2_stderr(&input).expect("cannot redirect errors");
        body();
    });
    // Whichever of the two calls comes first makes the group.
    let _ = setpgid(test, test);

    let deadline = Instant::now() + limit;
    relay(&output, deadline);
    let status = reap(test, deadline);
    let _ = killpg(test, Signal::SIGKILL);
    let deadline = Instant::now() + EXIT_TIMEOUT;
    loop {
        match reap(Pid::from_raw(-test.as_raw()), deadline) {
            Ok(WaitStatus::StillAlive) => return Verdict::Failed("cannot be killed".into()),
            Ok(_) => {}
            Err(_) => break,
        }
    }
    match status {
        Ok(WaitStatus::Exited(_, 0)) => Verdict::Passed,
        Ok(WaitStatus::Exited(_, code)) if code == KSFT_SKIP.into() => Verdict::Skipped,
        Ok(WaitStatus::Exited(..)) => Verdict::Failed("failed".into()),
        Ok(WaitStatus::StillAlive) => Verdict::Failed(format!("ran for over {limit:?}")),
        Ok(WaitStatus::Signaled(_, signal, _)) => Verdict::Failed(format!("died of {signal}")),
        other => Verdict::Failed(format!("ended with {other:?}")),
    }
}

/// Prints what the test writes as KTAP comments, so that none of it can pass for a result.
fn relay(output: &OwnedFd, deadline: Instant) {
    let print = |line: &[u8]| println!("# {}", String::from_utf8_lossy(line).trim_end());
    let mut pending = Vec::new();
    let mut chunk = [0; 4096];
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let mut fds = [PollFd::new(output.as_fd(), PollFlags::POLLIN)];
        if poll(&mut fds, left.try_into().unwrap_or(PollTimeout::MAX)) != Ok(1) {
            continue;
        }
        let Ok(len @ 1..) = read(output, &mut chunk) else {
            break;
        };
        pending.extend(&chunk[..len]);
        while let Some(end) = pending.iter().position(|&byte| byte == b'\n') {
            print(pending.drain(..=end).as_slice());
        }
    }
    if !pending.is_empty() {
        print(&pending);
    }
}

/// `waitpid`, except that it gives `StillAlive` at the deadline.
fn reap(target: Pid, deadline: Instant) -> Result<WaitStatus, Errno> {
    loop {
        let status = waitpid(target, Some(WaitPidFlag::WNOHANG))?;
        if status != WaitStatus::StillAlive || Instant::now() >= deadline {
            return Ok(status);
        }
        thread::sleep(Duration::from_millis(2));
    }
}
