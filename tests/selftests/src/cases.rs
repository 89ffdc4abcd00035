// SPDX-License-Identifier: GPL-2.0

//! The tests, a file for each subject.

use crate::{
    fixture::{fabric::KernelMrs, user_mrs::UserMrs},
    harness::Suite,
};

mod addresses;
mod allocation_failures;
mod attach;
mod awkward;
mod batch;
mod cache;
mod client;
mod connect;
mod counters;
mod credits;
mod data;
mod dead_keys;
mod examples;
mod extremes;
mod fuzz;
mod gpu_attach;
mod gpu_client;
mod gpu_exporter;
mod gpu_mappings;
mod gpu_mrs;
mod history;
mod in_flight;
mod infiniband;
mod invalidation;
mod irdma;
mod isolation;
mod lane_failures;
mod late_acks;
mod leaving;
mod limits;
mod link;
mod lost_messages;
mod memlock;
mod mlx5;
mod module;
mod negotiation;
mod nic;
mod observing;
mod pin_limit;
mod poll;
mod post;
mod queued_writes;
mod recovery;
mod refusals;
mod release;
mod ring;
mod room;
mod sharing;
mod slow_readers;
mod status;
mod strangers;
mod teardown;
mod unmoved;
mod user_mrs;
mod vectors;
mod versions;
mod waiting;
mod watch;

pub const SUITES: &[Suite] = &[
    ("addresses", addresses::TESTS),
    ("allocation_failures", allocation_failures::TESTS),
    ("attach", attach::TESTS),
    ("awkward", awkward::TESTS),
    ("batch", batch::TESTS),
    ("cache", cache::TESTS),
    ("client", client::TESTS),
    ("connect", connect::TESTS),
    ("counters", counters::TESTS),
    ("credits", credits::TESTS),
    ("data", data::TESTS),
    ("dead_keys", dead_keys::tests::<KernelMrs>()),
    ("examples", examples::TESTS),
    ("extremes", extremes::TESTS),
    ("fuzz", fuzz::TESTS),
    ("gpu_attach", gpu_attach::TESTS),
    ("gpu_client", gpu_client::TESTS),
    ("gpu_exporter", gpu_exporter::TESTS),
    ("gpu_mappings", gpu_mappings::TESTS),
    ("gpu_mrs", gpu_mrs::TESTS),
    ("history", history::TESTS),
    ("in_flight", in_flight::TESTS),
    ("infiniband", infiniband::TESTS),
    ("invalidation", invalidation::tests::<KernelMrs>()),
    ("irdma", irdma::TESTS),
    ("isolation", isolation::TESTS),
    ("lane_failures", lane_failures::TESTS),
    ("late_acks", late_acks::TESTS),
    ("leaving", leaving::TESTS),
    ("limits", limits::TESTS),
    ("link", link::TESTS),
    ("lost_messages", lost_messages::TESTS),
    ("memlock", memlock::tests::<KernelMrs>()),
    ("mlx5", mlx5::TESTS),
    ("module", module::TESTS),
    ("negotiation", negotiation::TESTS),
    ("nic", nic::TESTS),
    ("observing", observing::TESTS),
    ("pin_limit", pin_limit::tests::<KernelMrs>()),
    ("poll", poll::TESTS),
    ("post", post::TESTS),
    ("queued_writes", queued_writes::TESTS),
    ("recovery", recovery::TESTS),
    ("refusals", refusals::TESTS),
    ("release", release::TESTS),
    ("ring", ring::TESTS),
    ("room", room::TESTS),
    ("room", room::tests::<KernelMrs>()),
    ("sharing", sharing::TESTS),
    ("slow_readers", slow_readers::TESTS),
    ("status", status::TESTS),
    ("strangers", strangers::TESTS),
    ("teardown", teardown::TESTS),
    ("unmoved", unmoved::tests::<KernelMrs>()),
    ("user_dead_keys", dead_keys::tests::<UserMrs>()),
    ("user_invalidation", invalidation::tests::<UserMrs>()),
    ("user_memlock", memlock::tests::<UserMrs>()),
    ("user_mrs", user_mrs::TESTS),
    ("user_pin_limit", pin_limit::tests::<UserMrs>()),
    ("user_room", room::tests::<UserMrs>()),
    ("user_unmoved", unmoved::tests::<UserMrs>()),
    ("user_waiting", waiting::tests::<UserMrs>()),
    ("vectors", vectors::TESTS),
    ("versions", versions::TESTS),
    ("waiting", waiting::TESTS),
    ("waiting", waiting::tests::<KernelMrs>()),
    ("watch", watch::TESTS),
];

/// What every file of tests uses.
mod prelude {
    pub(crate) use crate::{
        fixture::*,
        harness::{Env, Group, Test, tests},
    };
    pub use rv::{Config, RemoteBuffer, raw, sys::*};
}
