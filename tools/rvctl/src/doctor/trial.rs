// SPDX-License-Identifier: GPL-2.0

//! Does on each port what a job does, and says where that stops.

use super::{
    Finding, Outcome, Unfit,
    fabric::OTHER_NAMESPACE,
    job::{Failure, Job, WRITE_SIZE},
    judge, port_name,
    psm3::{Mode, Psm3, WINDOW},
    qp1,
};
use crate::text::plural;
use rv::{Errno, Port, RefusalCause};
use std::{thread, time::Duration};

/// The checks, in order.
const STEPS: [&str; 5] = ["mode", "attach", "register", "connect", "write"];
/// After this long, QP 1 is looked at, so that a dead one is reported without the whole wait.
const USUAL_WAIT: Duration = Duration::from_secs(1);
/// Long enough for a busy node, and too short for a lane to count as failed.
const LONGEST_WAIT: Duration = Duration::from_secs(8);

const NO_KERNEL_MODE: &str = "Set PSM3_RDMA=0, 2 or 3 for jobs, or for all of them with such a \
    line in /etc/psm3.conf. PSM3 takes 1 whenever /dev/rv opens. dmesg may say more.";
const RESET: &str = "Once no job is using the device, reload its driver. For soft-RoCE: `rdma link \
    delete DEVICE; rdma link add DEVICE type rxe netdev INTERFACE`.";
const SEE_LOG: &str = "dmesg may say why. If it persists, reload the device's driver.";

pub fn examine(ports: &[Port], psm3: &Psm3) -> Vec<(&'static str, Finding)> {
    // Together, so that the waits for broken ports do not add up.
    let outcomes: Vec<_> = thread::scope(|scope| {
        let start = |port| scope.spawn(move || Trial::run(port, psm3));
        let threads = Vec::from_iter(ports.iter().map(start));
        let results = threads.into_iter().map(|thread| thread.join());
        results
            .flat_map(|it| it.expect("a trial panicked"))
            .collect()
    });
    let finding = |step| {
        let of_step = outcomes.iter().filter(|(name, _)| *name == step);
        let finding = match step {
            "mode" if psm3.mode != Mode::Kernel => {
                Finding::ok(format!("PSM3_RDMA={} needs no KERNEL mode", psm3.rdma))
            }
            _ => judge(&Vec::from_iter(of_step.map(|(_, it)| it.clone())))?,
        };
        Some((step, finding))
    };
    STEPS.into_iter().filter_map(finding).collect()
}

/// How far one port has come.
struct Trial<'a> {
    port: &'a Port,
    psm3: &'a Psm3,
    outcomes: Vec<(&'static str, Outcome)>,
}

impl<'a> Trial<'a> {
    fn run(port: &'a Port, psm3: &'a Psm3) -> Vec<(&'static str, Outcome)> {
        let outcomes = Vec::new();
        let mut trial = Self {
            port,
            psm3,
            outcomes,
        };
        match psm3.mode {
            Mode::Kernel => trial.attach().and_then(|job| trial.transfer(&job)),
            // The rest would go through libibverbs.
            Mode::User => trial.attach().map(drop),
            Mode::Unused => None,
        };
        trial.outcomes
    }

    fn attach(&mut self) -> Option<Job<'a>> {
        let job = match Job::attach(self.port, self.psm3) {
            Err(Failure::Refused(Errno::EOPNOTSUPP, _)) if self.psm3.mode == Mode::Kernel => {
                let detail = "has no KERNEL mode, which PSM3_RDMA=1 needs";
                return self.fail("mode", detail, NO_KERNEL_MODE);
            }
            result => self.check("attach", result)?,
        };
        self.pass("mode", "has KERNEL mode");
        let (cache, least) = (job.cache_mib, self.psm3.least_cache_mib);
        if u64::from(cache) < least {
            let detail = format!("gives a cache of {cache} MiB, and PSM3 needs {least}");
            return self.fail("attach", &detail, &larger_cache(self.psm3));
        }
        self.pass("attach", &format!("gives a cache of {cache} MiB"));
        Some(job)
    }

    fn transfer(&mut self, job: &Job) -> Option<()> {
        let mut register = || self.check("register", job.register(WINDOW));
        let regions = [register()?, register()?];
        let kib = WINDOW >> 10;
        self.pass("register", &format!("registered 2 buffers of {kib} KiB"));

        let ends = self.check("connect", job.connect())?;
        let mut lanes = job.await_lanes(ends, USUAL_WAIT);
        if lanes.is_err() {
            if let Some(state) = qp1::bad_state(self.port) {
                let detail = format!("cannot connect: QP 1, which the CM uses, is in {state}");
                return self.fail("connect", &detail, RESET);
            }
            lanes = job.await_lanes(ends, LONGEST_WAIT);
        }
        let lanes = plural(self.check("connect", lanes)?, "lane");
        self.pass("connect", &format!("connected {lanes} to itself"));

        self.check("write", job.write(ends, &regions, LONGEST_WAIT))?;
        let kib = WRITE_SIZE >> 10;
        self.pass("write", &format!("carried {kib} KiB each way, intact"));
        Some(())
    }

    fn check<T>(&mut self, step: &'static str, result: Result<T, Failure>) -> Option<T> {
        result.map(Some).unwrap_or_else(|failure| {
            let remedy = remedy(step, &failure, self.psm3);
            self.fail(step, &format!("cannot {step}: {failure}"), &remedy)
        })
    }

    fn pass(&mut self, step: &'static str, detail: &str) {
        let detail = format!("{} {detail}", port_name(self.port));
        self.outcomes.push((step, Ok(detail)));
    }

    fn fail<T>(&mut self, step: &'static str, detail: &str, remedy: &str) -> Option<T> {
        let unfit = Unfit::new(format!("{} {detail}", port_name(self.port)), remedy);
        self.outcomes.push((step, Err(unfit)));
        None
    }
}

fn larger_cache(psm3: &Psm3) -> String {
    let least = psm3.least_cache_mib.max(1);
    match psm3.config.cache_mib {
        0 => format!("Set /sys/module/rv/parameters/mr_cache_size to {least} or more."),
        _ => format!("Unset PSM3_RV_MR_CACHE_SIZE, or raise it to {least} or more."),
    }
}

fn remedy(step: &str, failure: &Failure, psm3: &Psm3) -> String {
    let cause = match failure {
        Failure::Refused(_, Some(refusal)) => refusal.cause(),
        Failure::Timeout if step == "connect" => {
            return format!("`rdma resource show qp` must have QP 1 in RTS. {RESET}");
        }
        _ => return SEE_LOG.into(),
    };
    match cause {
        RefusalCause::CacheSize => return larger_cache(psm3),
        RefusalCause::Argument => {
            "Check the PSM3_ settings, in the environment and /etc/psm3.conf."
        }
        RefusalCause::Unsupported if psm3.mode == Mode::User => {
            "Load rv with enable_user_mr=1, or set PSM3_MR_CACHE_MODE=0 for jobs."
        }
        RefusalCause::NoDevice | RefusalCause::Address => {
            "Check the device and its addresses with `rdma link` and `ip address`."
        }
        RefusalCause::Namespace => OTHER_NAMESPACE,
        RefusalCause::Memlock => "Raise `ulimit -l`.",
        RefusalCause::Cgroup => "Raise hca_object in rdma.max, of this cgroup or one above it.",
        RefusalCause::Limit => {
            "`rvctl status` shows what this user's jobs hold. End one, or raise the limit."
        }
        RefusalCause::NoMemory => "Free some memory, or raise memory.max of the cgroup.",
        _ => SEE_LOG,
    }
    .into()
}
