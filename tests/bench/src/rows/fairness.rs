// SPDX-License-Identifier: GPL-2.0

//! What one rank's flood does to another that shares its connection.
//!
//! The baseline is the module with QPs so deep that no write waits in the kernel.

use super::writes::SMALL;
use crate::{
    Result,
    machine::{Machine, sleep_until},
    paths::RvPath,
    report::Figure,
    steps::good_event,
};
use rv::{Config, Errno};
use rv_fixture::{Reloaded, run};
use std::process;

/// Room for the default `q_depth` of any writes that are made here.
pub const DEEP_QPS: &str = "in_flight_size=4096";

const QUEUED: usize = 900;
/// PSM3's limit.
const IN_FLIGHT: usize = 128;
/// The shares are taken between these totals, so that they leave out who began first.
const SHARED_BYTES: [usize; 2] = [32 << 20, 96 << 20];

/// A rank that writes to one of its own at the peer.
pub struct Sender {
    path: RvPath,
    posted: usize,
    pub ended: usize,
}

impl Sender {
    pub fn new(path: RvPath) -> Self {
        Self {
            path,
            posted: 0,
            ended: 0,
        }
    }

    fn pair(machine: &Machine, lengths: [usize; 2]) -> Result<[Self; 2]> {
        let job = Config {
            ring_slots: 1024,
            ..machine.new_job()
        };
        let nodes = machine.nodes()?;
        let [one, other] = lengths.map(|len| RvPath::new(nodes, &job, len).map(Self::new));
        Ok([one?, other?])
    }

    /// Reads the events of both ends, and counts the writes that have ended.
    pub fn read(&mut self) -> Result<usize> {
        while good_event(&self.path.receiver)?.is_some() {}
        while good_event(&self.path.sender)?.is_some() {
            self.ended += 1;
        }
        Ok(self.ended)
    }

    /// Posts until there have been `total` writes, or one is refused.
    pub fn post_up_to(&mut self, total: usize) -> Result<()> {
        while self.posted < total {
            match self.path.sender.file.post(self.path.write) {
                Ok(_) => self.posted += 1,
                Err(Errno::EAGAIN | Errno::ENOMEM) => break,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.ended * self.path.write.length as usize
    }
}

/// Runs `work` ahead of all kernel threads. A rank is far quicker than its link, but soft-RoCE's
/// threads would otherwise take the CPU from it after each post.
pub fn ahead_of_the_device<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    run(&format!(
        "chrt --reset-on-fork --fifo --pid 1 {}",
        process::id()
    ));
    let result = work();
    run(&format!("chrt --other --pid 0 {}", process::id()));
    result
}

fn writes_ahead(machine: &Machine) -> Result<f64> {
    let [mut flood, mut rank] = Sender::pair(machine, [128 << 10, SMALL])?;
    ahead_of_the_device(|| {
        flood.post_up_to(QUEUED)?;
        rank.post_up_to(1)?;
        if (flood.posted, rank.posted, flood.read()?) != (QUEUED, 1, 0) {
            return Err("the writes were not all queued".into());
        }
        sleep_until("the small write", || {
            flood.read().and(rank.read().map(|ended| ended == 1))
        })?;
        Ok(flood.ended as f64)
    })
}

/// The percentage of the bytes that the luckier of two flooding ranks gets.
fn greater_share(machine: &Machine) -> Result<f64> {
    let mut senders = Sender::pair(machine, [1 << 20, 64 << 10])?;
    let mut flood_until = |total| -> Result<[usize; 2]> {
        sleep_until("the floods", || {
            for sender in &mut senders {
                let ended = sender.read()?;
                sender.post_up_to(ended + IN_FLIGHT)?;
            }
            Ok(senders.iter().map(Sender::bytes).sum::<usize>() >= total)
        })?;
        Ok(senders.each_ref().map(Sender::bytes))
    };
    let [start, end] = ahead_of_the_device(|| Ok(SHARED_BYTES.map(&mut flood_until)))?;
    let (start, end) = (start?, end?);
    let [one, other] = [0, 1].map(|sender| (end[sender] - start[sender]) as f64);
    Ok(100.0 * one.max(other) / (one + other))
}

fn beside_deep_qps(
    machine: &Machine,
    (name, unit): (&str, &'static str),
    measure: fn(&Machine) -> Result<f64>,
) -> Result<Figure> {
    let figure = Figure::new(name, measure(machine)?, unit);
    let _module = Reloaded::with(DEEP_QPS);
    Ok(figure.beside("deep QPs", measure(machine)?))
}

pub fn neighbour(machine: &Machine) -> Result<Vec<Figure>> {
    Ok(vec![
        beside_deep_qps(machine, ("neighbour", "ahead"), writes_ahead)?.at_most(80.0),
    ])
}

pub fn share(machine: &Machine) -> Result<Vec<Figure>> {
    Ok(vec![
        beside_deep_qps(machine, ("share", "%"), greater_share)?.at_most(60.0),
    ])
}
