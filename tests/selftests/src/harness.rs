// SPDX-License-Identifier: GPL-2.0

//! Chooses tests, runs them and reports in KTAP.

mod env;
mod isolate;
mod options;

pub use env::Env;
pub use isolate::skip;
pub use options::Options;

use clap::ValueEnum;
use env::Site;
use isolate::Verdict;
use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

/// The exit status that kselftest reads as "skipped".
const KSFT_SKIP: u8 = 4;

/// What a test needs. Only the groups that are asked for are run, or counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Group {
    /// Two addresses on one host, and no privilege
    Basic,
    /// Root, on a host that nobody else is using: reloads rv, changes devices and addresses
    Disruptive,
    /// Root, with the same command running on a second host: disturbs the link between them
    TwoNode,
    /// Root, and a kernel with fault injection and kmemleak
    Debug,
    /// Root, kprobes, KSM, soft-RoCE, and two NUMA nodes with several CPUs each
    Numa,
    /// Root, in a guest of `scripts/vm --nic`: adds devices that behave like certain NICs
    StandIn,
}

/// A test fails by panicking.
#[derive(Clone, Copy)]
pub struct Test {
    name: &'static str,
    body: fn(&Env),
    group: Group,
    campaign: bool,
    soak_only: bool,
    roce_only: bool,
}

impl Test {
    pub const fn new(name: &'static str, body: fn(&Env)) -> Self {
        Self {
            name,
            body,
            group: Group::Basic,
            campaign: false,
            soak_only: false,
            roce_only: false,
        }
    }

    pub const fn group(self, group: Group) -> Self {
        Self { group, ..self }
    }

    /// Marks a test that loops over [`Env::rounds`], so that `--soak` can prolong it.
    pub const fn campaign(self) -> Self {
        Self {
            campaign: true,
            ..self
        }
    }

    /// Marks a test of IP addresses, routes or GRHs, which is not run or counted on InfiniBand.
    pub const fn roce_only(self) -> Self {
        Self {
            roce_only: true,
            ..self
        }
    }

    /// Marks a campaign that runs only under `--soak`.
    pub const fn soak_only(self) -> Self {
        Self {
            soak_only: true,
            ..self.campaign()
        }
    }
}

/// Lists test functions, each with any [`Test`] methods: `tests![a, b.group(Group::Debug)]`.
macro_rules! tests {
    ($($body:ident $(.$method:ident($($argument:expr)?))*),* $(,)?) => {
        &[$($crate::harness::Test::new(stringify!($body), $body)$(.$method($($argument)?))*),*]
    };
}
pub(crate) use tests;

/// The tests of one file, under its name.
pub type Suite = (&'static str, &'static [Test]);

pub fn run(options: &Options, suites: &[Suite]) -> ExitCode {
    let chosen = choose(options, suites);
    if options.list {
        for (name, test) in &chosen {
            let group = test.group.to_possible_value().expect("no group is hidden");
            let campaign = if test.campaign { " campaign" } else { "" };
            println!("{name} {}{campaign}", group.get_name());
        }
        return ExitCode::SUCCESS;
    }
    println!("KTAP version 1");
    let outcome = check_filters(options, suites).and_then(|()| report(options, &chosen));
    outcome.unwrap_or_else(|reason| {
        println!("Bail out! {reason}");
        ExitCode::FAILURE
    })
}

/// A misspelt name would leave its tests out without a word.
fn check_filters(options: &Options, suites: &[Suite]) -> Result<(), String> {
    let names = suites.iter().flat_map(|&(suite, tests)| {
        tests
            .iter()
            .map(move |test| format!("{suite}.{}", test.name))
    });
    let is_unknown = |part: &&String| !names.clone().any(|name| name.contains(*part));
    match options.filters.iter().find(is_unknown) {
        Some(part) => Err(format!("no test has '{part}' in its name")),
        None => Ok(()),
    }
}

fn choose(options: &Options, suites: &[Suite]) -> Vec<(String, Test)> {
    let in_group = |test: &Test| match options.groups.as_slice() {
        [] => options.list || test.group == Group::Basic,
        groups => groups.contains(&test.group),
    };
    let fits = |test: &Test| match options.soak {
        Some(_) => test.campaign,
        None => options.list || !test.soak_only,
    };
    let matches = |name: &str, parts: &[String]| parts.iter().any(|part| name.contains(part));
    suites
        .iter()
        .flat_map(|&(suite, tests)| {
            let named = move |test: &Test| (format!("{suite}.{}", test.name), *test);
            tests.iter().map(named)
        })
        .filter(|(_, test)| in_group(test) && fits(test))
        .filter(|(name, _)| options.filters.is_empty() || matches(name, &options.filters))
        .filter(|(name, _)| !matches(name, &options.exclude))
        .collect()
}

fn report(options: &Options, chosen: &[(String, Test)]) -> Result<ExitCode, String> {
    let needs = |group| chosen.iter().any(|(_, test)| test.group == group);
    if chosen.is_empty() {
        return Err("no test matches; --list shows each test's group".into());
    }
    let privileged = chosen.iter().any(|(_, test)| test.group != Group::Basic);
    if privileged && !nix::unistd::geteuid().is_root() {
        return Err("only the basic group runs without root".into());
    }
    let site = Site::new(options, needs(Group::TwoNode))?;
    let fits = |(_, test): &&(String, Test)| !(test.roce_only && site.is_infiniband);
    let chosen: Vec<_> = chosen.iter().filter(fits).collect();
    if chosen.is_empty() {
        return Err("these tests need a RoCE port".into());
    }
    let limit = Duration::from_secs(options.time_limit + options.soak.unwrap_or(0));

    println!("1..{}", chosen.len());
    println!("# seed {}", site.seed);
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    for ((name, test), number) in chosen.iter().zip(1..) {
        let env = site.env_for(name, test.group)?;
        let start = Instant::now();
        let verdict = isolate::run(limit, move || (test.body)(&env));
        if options.times {
            println!("# {name} took {:.2?}", start.elapsed());
        }
        match verdict {
            Verdict::Passed => {
                passed += 1;
                println!("ok {number} {name}");
            }
            Verdict::Skipped => {
                skipped += 1;
                println!("ok {number} {name} # SKIP");
            }
            Verdict::Failed(how) => {
                failed += 1;
                println!("# {name} {how}, with --seed {}", site.seed);
                println!("not ok {number} {name}");
            }
        }
    }
    println!("# Totals: pass:{passed} fail:{failed} xfail:0 xpass:0 skip:{skipped} error:0");
    Ok(match (failed, skipped) {
        (0, 0) => ExitCode::SUCCESS,
        (0, _) => KSFT_SKIP.into(),
        _ => ExitCode::FAILURE,
    })
}
