// SPDX-License-Identifier: GPL-2.0

//! Who holds pinned memory, and who holds the module.

use super::{Node, Refusal, name, user_name};
use crate::clock::Clock;
use rv::snapshot;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Serialize)]
pub struct UserTotal {
    pub uid: u32,
    pub user: String,
    pub pinned_bytes: u64,
    pub jobs: Vec<JobTotal>,
}

/// Without an `id`, the ranks in USER mode that share a device and a Slurm job.
#[derive(Serialize)]
pub struct JobTotal {
    pub id: Option<u64>,
    pub slurm_job: Option<u32>,
    pub device: String,
    pub rank_count: usize,
    pub pinned_bytes: u64,
}

#[derive(Serialize)]
pub struct OpenFile {
    pub id: Option<u64>,
    pub pid: Option<u32>,
    pub uid: u32,
    pub user: String,
    pub command: String,
    pub state: &'static str,
    pub last_refusal: Option<Refusal>,
}

pub fn totals(node: &Node) -> Vec<UserTotal> {
    let mut users = BTreeMap::<u32, BTreeMap<_, JobTotal>>::new();
    for (device, job, rank) in node.ranks() {
        let (id, slurm_job) = (job.map(|job| job.id), rank.slurm_job);
        let jobs = users.entry(rank.uid).or_default();
        let total = jobs.entry((slurm_job, id, &device.name));
        let total = total.or_insert_with(|| JobTotal {
            id,
            slurm_job,
            device: device.name.clone(),
            rank_count: 0,
            pinned_bytes: 0,
        });
        total.rank_count += 1;
        total.pinned_bytes += rank.cache.bytes;
    }
    let users = users.into_iter().map(|(uid, jobs)| UserTotal {
        uid,
        user: user_name(uid),
        pinned_bytes: jobs.values().map(|job| job.pinned_bytes).sum(),
        jobs: jobs.into_values().collect(),
    });
    users.collect()
}

impl OpenFile {
    pub fn new(file: &snapshot::OpenFile, clock: Clock) -> Self {
        Self {
            id: file.id,
            pid: file.pid,
            uid: file.uid,
            user: user_name(file.uid),
            command: name(&file.command),
            state: match (file.id, file.is_watching) {
                (Some(_), _) => "attached",
                (None, true) => "watching",
                (None, false) => "open",
            },
            last_refusal: file.last_refusal.map(|call| Refusal::new(call, clock)),
        }
    }
}
