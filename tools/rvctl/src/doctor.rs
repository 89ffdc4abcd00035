// SPDX-License-Identifier: GPL-2.0

//! `rvctl doctor`: why a job could not use rv here.

mod cgroup;
mod fabric;
mod job;
mod libfabric;
mod options;
mod parameters;
mod psm3;
mod qp1;
mod trial;
mod version;

pub use options::Options;

use crate::{
    module::{Module, Unavailable},
    text::{plural, printable},
};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use psm3::Psm3;
use serde::Serialize;
use std::{fmt, fs, path::Path};

/// Below this, PSM3's own buffers and its smallest cache do not fit.
const LEAST_MEMLOCK_MIB: u64 = 64;
/// `mr_cache_size`, for when no module is there to ask.
const DEFAULT_CACHE_MIB: u64 = 256;
/// `modprobe -r` would also unload whatever rv needs that is idle, and /dev/infiniband with it.
const RELOAD: &str = "rmmod rv && modprobe rv";

#[derive(Serialize)]
pub struct Diagnosis {
    pub ok: bool,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

/// Its strings are printable.
#[derive(Serialize)]
struct Finding {
    verdict: Verdict,
    detail: String,
    remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Jobs can use rv, but may be slower or harder to watch.
    Warning,
    /// A job would fail, or run without rv.
    Problem,
}

impl Finding {
    fn ok(detail: impl Into<String>) -> Self {
        Self {
            verdict: Verdict::Ok,
            detail: detail.into(),
            remedy: None,
        }
    }
}

impl Verdict {
    fn because(self, detail: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding {
            verdict: self,
            detail: detail.into(),
            remedy: Some(remedy.into()),
        }
    }
}

/// What a check makes of one device or port: a description, and whether it is fit for use.
type Outcome = Result<String, Unfit>;

#[derive(Clone)]
struct Unfit {
    detail: String,
    remedy: String,
}

impl Unfit {
    fn new(detail: String, remedy: &str) -> Self {
        let remedy = remedy.to_owned();
        Self { detail, remedy }
    }
}

/// One that is fit is enough for a job.
fn judge(outcomes: &[Outcome]) -> Option<Finding> {
    let (mut details, mut remedies) = (Vec::new(), Vec::new());
    for outcome in outcomes {
        let (Ok(detail) | Err(Unfit { detail, .. })) = outcome;
        details.push(detail.as_str());
        let remedy = outcome.as_ref().err().map(|unfit| unfit.remedy.as_str());
        remedies.extend(remedy.filter(|remedy| !remedies.contains(remedy)));
    }
    let (detail, remedy) = (details.join("; "), remedies.join(" "));
    match outcomes.iter().filter(|outcome| outcome.is_ok()).count() {
        _ if outcomes.is_empty() => None,
        0 => Some(Verdict::Problem.because(detail, remedy)),
        fit if fit < outcomes.len() => Some(Verdict::Warning.because(detail, remedy)),
        _ => Some(Finding::ok(detail)),
    }
}

pub fn examine(options: &Options) -> Diagnosis {
    let (is_ours, psm3) = (Module::open().is_ok(), Psm3::read());
    let mut findings = vec![("module", module())];
    let parameters = is_ours.then(parameters::examine).flatten();
    findings.extend(parameters.map(|finding| ("parameters", finding)));
    let (fabric, mut ports) = fabric::examine(options.device.as_ref());
    findings.extend(fabric);
    findings.extend(cgroup::examine(&mut ports, &psm3).map(|finding| ("cgroup", finding)));
    if is_ours {
        findings.extend(trial::examine(&ports, &psm3));
    }
    findings.push(("memlock", memlock()));
    let libfabric = libfabric::examine(options.libfabric.as_deref());
    findings.push(("libfabric", libfabric));
    let checks = findings.into_iter();
    let checks: Vec<_> = checks
        .map(|(name, finding)| Check { name, finding })
        .collect();
    let passes = |check: &Check| match check.finding.verdict {
        Verdict::Ok => true,
        Verdict::Warning => !options.strict,
        Verdict::Problem => false,
    };
    Diagnosis {
        ok: checks.iter().all(passes),
        checks,
    }
}

fn module() -> Finding {
    let why = match Module::open() {
        Ok(module) => return version::examine(&module.abi),
        Err(why) => why,
    };
    let (verdict, remedy) = match why {
        Unavailable::NotLoaded => (
            Verdict::Problem,
            "Run `modprobe rv`. If that finds no module, install rv-dkms or rv-modules-RELEASE."
                .into(),
        ),
        Unavailable::CannotOpen(_) => (
            Verdict::Problem,
            "/dev/rv must exist with mode 0666, and a container must be given it.".into(),
        ),
        Unavailable::Foreign => (
            Verdict::Warning,
            format!(
                "Jobs can use it. To change over, remove Intel's rv.ko (`modinfo -n rv`), then run \
                 `depmod && {RELOAD}`."
            ),
        ),
    };
    verdict.because(why.to_string(), remedy)
}

fn memlock() -> Finding {
    let limit = match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((RLIM_INFINITY, _)) => return Finding::ok("locked memory is unlimited"),
        Ok((limit, _)) => limit,
        Err(_) => 0,
    };
    let cache = parameters::read("mr_cache_size");
    let full_use = LEAST_MEMLOCK_MIB + cache.unwrap_or(DEFAULT_CACHE_MIB);
    let detail = format!("locked memory is limited to {} KiB", limit >> 10);
    let (verdict, effect) = match limit >> 20 {
        mib if mib >= full_use => return Finding::ok(detail),
        LEAST_MEMLOCK_MIB.. => (Verdict::Warning, "a full cache does not fit"),
        _ if nix::unistd::geteuid().is_root() => (Verdict::Warning, "only root is exempt"),
        _ => (Verdict::Problem, "too little for PSM3"),
    };
    verdict.because(
        format!("{detail}: {effect}"),
        format!(
            "Raise it to {full_use} MiB or more: `* - memlock unlimited` in \
             /etc/security/limits.conf, and LimitMEMLOCK=infinity in the launcher's service."
        ),
    )
}

fn port_name(port: &rv::Port) -> String {
    format!("{}/{}", printable(port.device.as_bytes()), port.number)
}

/// Empty if it cannot be read.
fn read_line(path: &Path) -> String {
    let text = fs::read_to_string(path).unwrap_or_default();
    text.trim_end().to_owned()
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Check { name, finding } in &self.checks {
            let verdict = match finding.verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Problem => "PROBLEM",
            };
            writeln!(f, "{verdict:8} {name:10} {}", finding.detail)?;
            if let Some(remedy) = &finding.remedy {
                writeln!(f, "{:19} {remedy}", "")?;
            }
        }
        let count = |verdict| {
            let checks = self.checks.iter();
            checks.filter(|it| it.finding.verdict == verdict).count()
        };
        match (count(Verdict::Problem), count(Verdict::Warning)) {
            _ if self.ok => writeln!(f, "\nNothing here would keep a job from using rv."),
            (0, warnings) => {
                let warnings = plural(warnings, "warning");
                writeln!(f, "\nA job could use rv, but --strict fails on {warnings}.")
            }
            (problems, _) => {
                let problems = plural(problems, "problem");
                writeln!(f, "\n{problems} would keep a job from using rv.")
            }
        }
    }
}
