// SPDX-License-Identifier: GPL-2.0

//! Ranks that are processes of their own, as in a real job.

use rv_fixture::{Process, Rank};

pub struct Worker(Process);

impl Worker {
    /// Forks a process that calls `join` on one message, and closes the rank on the next.
    ///
    /// It holds every file that is open now, so spawn it first.
    pub fn spawn(join: impl Fn() -> Rank) -> Self {
        Self(Process::spawn(|parent| {
            let mut rank = None;
            loop {
                let message: u64 = parent.receive();
                if rank.take().is_none() {
                    rank = Some(join());
                }
                parent.send(message);
            }
        }))
    }

    /// Has the process join or leave, and waits until it has.
    pub fn toggle(&self) {
        self.0.channel.swap(0);
    }

    /// Joins and leaves, so that the page faults after the fork are not measured.
    pub fn warm_up(&self) {
        self.toggle();
        self.toggle();
    }
}
