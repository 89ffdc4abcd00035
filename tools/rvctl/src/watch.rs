// SPDX-License-Identifier: GPL-2.0

//! `rvctl watch`.

use crate::{
    Versioned, cli,
    clock::{Clock, UnixTime},
    model::{Fault, Summary},
    module::Module,
    text::{or_dash, plural},
};
use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rv::{
    Errno, snapshot,
    watch::{NoticeKind, Notices, Watcher},
};
use serde::Serialize;
use std::{
    collections::HashMap,
    fmt::{self, Display, Formatter},
    io::{self, Write},
    os::fd::AsFd,
    time::Duration,
};

/// A line of the output.
#[derive(Serialize)]
struct Event {
    event: &'static str,
    time: UnixTime,
    /// It was found in the status, since its notice came too early or was lost.
    late: bool,
    lost: u64,
    fault: Option<Fault>,
    job: Option<Summary>,
}

/// What has been reported so far.
#[derive(Default)]
struct Reported {
    lost: u64,
    /// For each running job that has failed, the time of its first failure.
    failures: HashMap<u64, Duration>,
}

/// Runs until a signal ends it, or nobody reads the output.
pub fn run(options: &cli::Jobs) -> Result<()> {
    // Subscribing comes before the status, so that no failure falls between the two.
    let watcher = Module::open()?.with_history()?.watch()?;
    let mut reported = Reported::default();
    let mut events = reported.unreported_failures(&watcher.module().snapshot()?);
    loop {
        let (lost, notices) = (reported.lost, watcher.take()?);
        events.extend(reported.events(&notices));
        if reported.lost != lost {
            events.extend(reported.unreported_failures(&watcher.module().snapshot()?));
        }
        let is_shown = |event: &Event| event.job.as_ref().is_none_or(|it| options.filter.shows(it));
        for event in events.drain(..).filter(is_shown) {
            match write(&event, options.format) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                result => result.context("cannot write the output")?,
            }
        }
        if !sleep_while_read(&watcher).context("cannot wait for notices")? {
            return Ok(());
        }
    }
}

fn write(event: &Event, format: cli::Format) -> io::Result<()> {
    let line = match format.json {
        true => serde_json::to_string(&Versioned::new(event))?,
        false => event.to_string(),
    };
    let mut output = io::stdout().lock();
    output.write_all((line + "\n").as_bytes())?;
    output.flush()
}

/// Sleeps until a notice waits. Gives false as soon as the reader has gone, as `grep -m 1` does:
/// the next write might be days away, and until then the module could not be unloaded.
fn sleep_while_read(watcher: &Watcher) -> nix::Result<bool> {
    let output = io::stdout();
    let mut fds = [
        PollFd::new(watcher.as_fd(), PollFlags::POLLIN),
        PollFd::new(output.as_fd(), PollFlags::empty()),
    ];
    match poll(&mut fds, PollTimeout::NONE) {
        Err(Errno::EINTR) => Ok(true),
        result => result.map(|_| fds[1].any() == Some(false)),
    }
}

impl Reported {
    fn events(&mut self, notices: &Notices) -> Vec<Event> {
        let (clock, mut events) = (Clock::new(notices.time), Vec::new());
        for notice in &notices.notices {
            if notice.lost > self.lost {
                events.push(Event {
                    lost: notice.lost - self.lost,
                    ..Event::new("lost", clock.unix(notices.time))
                });
                self.lost = notice.lost;
            }
            let (job, fault) = (&notice.job, notice.fault.as_ref());
            let event = match notice.kind {
                NoticeKind::Started => "started",
                NoticeKind::Recovered => "recovered",
                NoticeKind::Ended => {
                    self.failures.remove(&job.id);
                    "ended"
                }
                NoticeKind::Failed => {
                    let time = fault.map_or(notice.time, |fault| fault.time);
                    if self.failures.get(&job.id) == Some(&time) {
                        continue;
                    }
                    self.failures.entry(job.id).or_insert(time);
                    "failed"
                }
                _ => "unknown",
            };
            events.push(Event {
                fault: fault.map(|fault| Fault::new(fault, clock)),
                job: Some(Summary::new(job, clock)),
                ..Event::new(event, clock.unix(notice.time))
            });
        }
        events
    }

    fn unreported_failures(&mut self, node: &snapshot::Node) -> Vec<Event> {
        let (clock, mut events) = (Clock::new(node.time), Vec::new());
        let jobs = node.devices.iter().flat_map(|device| &device.jobs);
        for job in jobs.filter_map(|job| job.summary.as_ref()) {
            let is_new = !self.failures.contains_key(&job.id);
            if let Some(fault) = job.first_failure.as_ref().filter(|_| is_new) {
                self.failures.insert(job.id, fault.time);
                events.push(Event {
                    late: true,
                    fault: Some(Fault::new(fault, clock)),
                    job: Some(Summary::new(job, clock)),
                    ..Event::new("failed", clock.unix(fault.time))
                });
            }
        }
        events
    }
}

impl Event {
    fn new(event: &'static str, time: UnixTime) -> Self {
        Self {
            event,
            time,
            late: false,
            lost: 0,
            fault: None,
            job: None,
        }
    }
}

/// What a user can choose comes last, so that a script can trust the words before it.
impl Display for Event {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.time, self.event)?;
        let Some(job) = &self.job else {
            let notices = plural(self.lost as usize, "notice");
            return write!(f, " {notices}: the output was read too slowly");
        };
        let slurm_job = or_dash(job.slurm_job);
        write!(f, " job {} slurm {slurm_job} user {}", job.id, job.user)?;
        write!(f, " on {}/{}", job.device, job.port)?;
        match &self.fault {
            Some(fault) => write!(f, ", {fault}")?,
            None if job.end_time.is_some() => write!(f, ", outcome {}", job.outcome)?,
            None => {}
        }
        write!(f, "; command {}", job.command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::examples::{self, fault, troubled_job};
    use rv::{status::Series, sys::*};

    /// Each is a kind, the second of its fault and the total that was lost.
    fn hear(reported: &mut Reported, notices: &[(u32, u64, u64)]) -> Vec<String> {
        let mut series = Series::default();
        for &(kind, second, lost) in notices {
            let mut notice = rv_status_notice::default();
            (notice.kind, notice.fault, notice.lost) = (kind, fault(second), lost);
            series.notices.push(notice);
            series.summaries.push(troubled_job());
        }
        let events = reported.events(&(&series).into());
        let words = events.iter().map(|it| format!("{} {}", it.event, it.lost));
        words.collect()
    }

    #[test]
    fn a_failure_in_both_the_status_and_a_notice_is_reported_once() {
        let (mut reported, node) = (Reported::default(), (&examples::series()).into());
        let [event] = &reported.unreported_failures(&node)[..] else {
            panic!("not one failed job");
        };
        let line = r"failed job 1 slurm 4711 user 70001 on /0, peer 192.0.2.2, cause unreachable: no answer; command a\x1b\x0a";
        assert!(event.late && event.to_string().ends_with(line), "{event}");
        assert!(reported.unreported_failures(&node).is_empty());
        let same_and_next = [(RV_NOTICE_FAILED, 50, 0), (RV_NOTICE_FAILED, 51, 0)];
        assert_eq!(hear(&mut reported, &same_and_next), ["failed 0"]);

        let mut reported = Reported::default();
        assert_eq!(hear(&mut reported, &same_and_next[..1]), ["failed 0"]);
        assert!(reported.unreported_failures(&node).is_empty());
        hear(&mut reported, &[(RV_NOTICE_ENDED, 0, 0)]);
        assert!(reported.failures.is_empty());
    }

    #[test]
    fn each_loss_is_reported_once() {
        let notices = [3, 3, 5].map(|lost| (RV_NOTICE_STARTED, 0, lost));
        let expected = ["lost 3", "started 0", "started 0", "lost 2", "started 0"];
        assert_eq!(hear(&mut Reported::default(), &notices), expected);
    }
}
