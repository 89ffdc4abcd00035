// SPDX-License-Identifier: GPL-2.0

//! A seeded fuzzer of the ioctls, `mmap` and the ring.
//!
//! In each episode a few threads share four files, two on each port. They make calls that are valid
//! as far as they know, alter some, and change the memory and the rings underneath. Started by
//! root, it has GPU memory too.
//!
//! The seed decides every choice, but not how the threads interleave. `RV_EPISODE=SEED` repeats the
//! episode that a failure names.

mod caller;
mod state;

use super::prelude::*;
use crate::fixture::{
    gpu::Allocation,
    system::{drop_privileges, pinned_bytes},
};
use caller::Caller;
use fastrand::Rng;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use state::{ARENA_PAGES, State, Tally};
use std::thread;

pub const TESTS: &[Test] = tests![ioctls_mmap_and_ring.campaign()];

const STEPS: u32 = 600;

/// Names its episode if that fails.
struct Episode(u64);

impl Drop for Episode {
    fn drop(&mut self) {
        if thread::panicking() {
            println!("RV_EPISODE={} repeats this episode", self.0);
        }
    }
}

impl Episode {
    fn run(&self, env: &Env, gpu: &[Allocation], tally: &Tally) {
        let mut rng = Rng::with_seed(self.0);
        let (usual, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap();
        let pinned = pinned_bytes();
        if rng.u8(..4) == 0 {
            setrlimit(
                Resource::RLIMIT_MEMLOCK,
                pinned + rng.u64(..40) * PAGE,
                hard,
            )
            .unwrap();
        }
        let state = State::new(&env.ports, gpu, tally, &mut rng);
        let mut first = Caller::new(&state, 0, rng.fork());
        if rng.u8(..8) != 0 {
            first.connect_everything();
        }
        let threads = rng.u32(1..=3);
        let others = (1..threads).map(|number| Caller::new(&state, number.into(), rng.fork()));
        thread::scope(|scope| {
            for mut caller in others.chain([first]) {
                scope.spawn(move || (0..STEPS / threads).for_each(|_| caller.step()));
            }
        });
        state.check_and_close();
        setrlimit(Resource::RLIMIT_MEMLOCK, usual, hard).unwrap();
        assert_eq!(pinned_bytes(), pinned);
        // A mapping stays if a child was the last to close its file.
        let is_released =
            |it: &Allocation| it.other_references() == it.other_mappings().len() as u64;
        wait_until("the dma-bufs to be released", || {
            gpu.iter().all(is_released)
        });
    }
}

fn ioctls_mmap_and_ring(env: &Env) {
    let mut gpu = Vec::new();
    if nix::unistd::geteuid().is_root() {
        let first = Allocation::from_heap(ARENA_PAGES);
        gpu.extend([first.successor(), first]);
    }
    drop_privileges();
    let bystanders = Pair::new(env);
    let chosen = std::env::var("RV_EPISODE").ok();
    let chosen = chosen.map(|seed| seed.parse().expect("RV_EPISODE is not a number"));
    let (mut rng, tally) = (env.rng(), Tally::default());
    for _ in env.rounds(8) {
        let episode = Episode(chosen.unwrap_or(rng.u64(..)));
        episode.run(env, &gpu, &tally);
        tally.count("episodes", 1);
        for (from, to) in bystanders.both_ways() {
            assert_fields!(from.send_checked(to, 1), conn_count: 1);
        }
    }
    println!("{tally}");
    assert!(chosen.is_some() || tally.get("writes received") > 0);
    let has_used_gpu = tally.get("GPU MRs") > 0 && tally.get("GPU mappings") > 0;
    assert!(chosen.is_some() || gpu.is_empty() || has_used_gpu);
}
