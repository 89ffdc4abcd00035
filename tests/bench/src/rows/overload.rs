// SPDX-License-Identifier: GPL-2.0

//! Many senders and one receiver that cannot keep up, with credits and without.

use super::writes::SMALL;
use crate::{
    Result,
    machine::{Machine, expect, sleep_until},
    report::{Figure, INSTRUCTIONS, MILLISECONDS, Samples},
    steps::{Span, attach_each, good_event, prepare_write},
};
use rv::{Buffer, Errno, Port, sys::rv_post_write_params_in};
use rv_fixture::{Rank, Reloaded};
use std::{
    fs,
    time::{Duration, Instant},
};

const SENDERS: usize = 8;
/// In all, about three times what the receiver holds back before it pushes back on senders.
const WRITES_EACH: usize = 1500;
const WRITES: usize = SENDERS * WRITES_EACH;
/// PSM3's limit.
const IN_FLIGHT: usize = 128;
/// About a fifth of the rate at which writes can be made.
const READ_INTERVAL: Duration = Duration::from_micros(100);

struct Sender {
    rank: Rank,
    write: rv_post_write_params_in,
    posted: usize,
    /// From each post to its event, in milliseconds.
    delays: Vec<f64>,
}

impl Sender {
    /// Reads events, and posts until it is refused. A write's ID is the time of its post.
    fn read_and_post(&mut self, start: Instant) -> Result<()> {
        let now = start.elapsed().as_nanos() as u64;
        while let Some(posted_at) = good_event(&self.rank)? {
            self.delays.push(now.saturating_sub(posted_at) as f64 / 1e6);
        }
        self.write.wr_id = now;
        while self.posted < WRITES_EACH.min(self.delays.len() + IN_FLIGHT) {
            match self.rank.file.post(self.write) {
                Ok(_) => self.posted += 1,
                Err(Errno::EAGAIN | Errno::ENOMEM) => break,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

pub fn rnr_naks(port: &Port) -> Result<f64> {
    let Port { device, number, .. } = port;
    let path = format!("/sys/class/infiniband/{device}/ports/{number}/hw_counters/rcvd_rnr_err");
    Ok(fs::read_to_string(path)?.trim_end().parse()?)
}

fn overload(machine: &Machine, label: &str) -> Result<[(&'static str, f64, &'static str); 4]> {
    let [node, sender_nodes @ ..] = machine.nodes::<{ SENDERS + 1 }>()?;
    let job = machine.new_job();
    let (buffer, receiver) = (Buffer::new(SMALL)?, Rank::attach(node, &job));
    let (span, mut senders) = (Span::whole(&buffer), Vec::new());
    for rank in attach_each(sender_nodes, &job) {
        senders.push(Sender {
            write: prepare_write(&rank, &receiver, span, span)?,
            rank,
            posted: 0,
            delays: Vec::with_capacity(WRITES_EACH),
        });
    }

    let (naks_before, mut received) = (rnr_naks(node)?, 0);
    let cost = machine.meter.cost(label, WRITES, || {
        let start = Instant::now();
        let mut next_read = start;
        sleep_until("the last write", || {
            senders
                .iter_mut()
                .try_for_each(|sender| sender.read_and_post(start))?;
            let now = Instant::now();
            while next_read <= now {
                // Time spent with nothing to read is lost.
                let found = good_event(&receiver)?.is_some();
                received += usize::from(found);
                next_read = if found { next_read } else { now } + READ_INTERVAL;
            }
            let all_sent = senders
                .iter()
                .all(|sender| sender.delays.len() == WRITES_EACH);
            Ok(all_sent && received == WRITES)
        })
    })?;
    expect("lost events", receiver.ring.lost(), 0)?;
    let delays = senders.into_iter().flat_map(|sender| sender.delays);
    let delays = Samples::new(delays).ok_or("no samples")?;
    Ok([
        ("cost", cost.instructions, INSTRUCTIONS),
        ("time", cost.milliseconds * WRITES as f64, MILLISECONDS),
        ("send-p99", delays.percentile(99), MILLISECONDS),
        ("rnr-naks", rnr_naks(node)? - naks_before, "NAKs"),
    ])
}

pub fn slow_receiver(machine: &Machine) -> Result<Vec<Figure>> {
    let with = overload(machine, "overload")?;
    let _module = Reloaded::with("negotiate=0");
    let without = overload(machine, "overload baseline")?;
    let figures = with
        .into_iter()
        .zip(without)
        .map(|((name, value, unit), (_, baseline, _))| {
            Figure::new(format!("overload/{name}"), value, unit).beside("without credits", baseline)
        });
    Ok(figures.collect())
}
