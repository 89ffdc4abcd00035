// SPDX-License-Identifier: GPL-2.0

//! What can be measured.

mod cache;
mod cache_scale;
mod contention;
mod fairness;
mod gpu;
mod job_scale;
mod large_node;
mod overload;
mod psm3;
mod setup;
mod unlimited_peer;
mod writes;

pub use large_node::play_peers;

use crate::{Result, machine::Machine, report::Figure};

/// Measures one round: rv and then its baseline, so that repeated rounds interleave the two.
type Round = fn(&Machine) -> Result<Vec<Figure>>;

pub struct Row {
    pub section: &'static str,
    pub name: &'static str,
    pub rounds: usize,
    pub run: Round,
}

impl Row {
    const fn new(section: &'static str, name: &'static str, rounds: usize, run: Round) -> Self {
        Self {
            section,
            name,
            rounds,
            run,
        }
    }

    pub fn answers_to(&self, name: &str) -> bool {
        name == self.name || name == self.section
    }

    /// The kind of guest that the row needs, as `scripts/bench` names it.
    pub fn guest(&self) -> &'static str {
        match self.section {
            "contention" => "smp",
            "psm3" => "pair",
            "mpi" => "three",
            "large" => "peers",
            _ => "icount",
        }
    }
}

pub const ROWS: &[Row] = &[
    Row::new("paths", "hit", 3, cache::hit),
    Row::new("paths", "hit-2000", 3, cache::hit_among_many),
    Row::new("paths", "gpu-hit", 3, gpu::hit),
    Row::new("paths", "gpu-mmap-hit", 3, gpu::mapping_hit),
    Row::new("paths", "miss", 3, cache::miss),
    Row::new("paths", "write", 3, writes::single),
    Row::new("paths", "stream", 7, writes::streamed),
    Row::new("paths", "batch", 5, writes::batched),
    Row::new("paths", "write-128k", 3, writes::large),
    Row::new("paths", "rank", 3, setup::further_rank),
    Row::new("paths", "peer", 1, setup::further_peer),
    Row::new("paths", "recovery", 3, setup::recovery),
    Row::new("scale", "ranks", 1, job_scale::ranks),
    Row::new("scale", "peers", 1, job_scale::peers),
    Row::new("scale", "entries", 1, cache_scale::entries),
    Row::new("fairness", "neighbour", 1, fairness::neighbour),
    Row::new("fairness", "share", 1, fairness::share),
    Row::new("credits", "overload", 1, overload::slow_receiver),
    Row::new("credits", "no-credits", 1, unlimited_peer::floods),
    Row::new("contention", "shared", 31, contention::shared_connection),
    Row::new("contention", "latency", 31, contention::busy_latency),
    Row::new("psm3", "pingpong", 5, psm3::pingpong),
    Row::new("mpi", "all-to-all", 3, psm3::all_to_all),
    Row::new("large", "node", 1, large_node::memory),
];
