// SPDX-License-Identifier: GPL-2.0

//! Ranks that are processes of their own, as in a real job.

use crate::Result;
use nix::{
    sys::{
        prctl,
        signal::{Signal, kill},
        wait::waitpid,
    },
    unistd::{ForkResult, Pid, fork},
};
use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    process,
};

pub struct Worker {
    pid: Pid,
    cues: UnixStream,
}

impl Worker {
    /// Forks a process that calls `join` on one cue, and drops the result on the next.
    ///
    /// It holds every file that is open now, so spawn it first.
    pub fn spawn<T>(join: impl Fn() -> Result<T>) -> Result<Self> {
        let (cues, theirs) = UnixStream::pair()?;
        // SAFETY: No row that forks has a second thread.
        match unsafe { fork() }? {
            ForkResult::Parent { child: pid } => Ok(Self { pid, cues }),
            ForkResult::Child => {
                if let Err(error) = serve(&theirs, join) {
                    eprintln!("rv-bench: a rank failed: {error}");
                }
                process::exit(1)
            }
        }
    }

    /// Has the process join or leave, and waits until it has.
    pub fn toggle(&self) -> Result<()> {
        (&self.cues).write_all(&[0])?;
        Ok((&self.cues).read_exact(&mut [0])?)
    }

    /// Joins and leaves, so that the page faults after the fork are not measured.
    pub fn warm_up(&self) -> Result<()> {
        self.toggle()?;
        self.toggle()
    }
}

fn serve<T>(mut cues: &UnixStream, join: impl Fn() -> Result<T>) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let mut joined = None;
    loop {
        cues.read_exact(&mut [0])?;
        if joined.take().is_none() {
            joined = Some(join()?);
        }
        cues.write_all(&[0])?;
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = kill(self.pid, Signal::SIGKILL);
        let _ = waitpid(self.pid, None);
    }
}
