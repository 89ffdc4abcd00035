// SPDX-License-Identifier: GPL-2.0

//! `--user`, `--job` and `--slurm-job`.

use crate::model::{Node, Summary};
use clap::{Args, ValueHint};
use nix::unistd::User;
use std::collections::HashSet;

#[derive(Args, Clone, Copy, Default)]
pub struct Filter {
    /// Show only this user, given by name or number
    #[arg(short, long, value_parser = uid, value_hint = ValueHint::Username)]
    user: Option<u32>,
    /// Show only the job that has this ID in rv
    #[arg(short, long, value_name = "ID")]
    job: Option<u64>,
    /// Show only what runs in this Slurm job
    #[arg(long, value_name = "ID")]
    slurm_job: Option<u32>,
}

fn uid(text: &str) -> Result<u32, &'static str> {
    match User::from_name(text) {
        Ok(Some(user)) => Ok(user.uid.as_raw()),
        _ => text.parse().map_err(|_| "there is no such user"),
    }
}

impl Filter {
    fn passes(&self, uid: u32, job: Option<u64>, slurm_job: Option<u32>) -> bool {
        self.user.is_none_or(|wanted| wanted == uid)
            && (self.job.is_none() || self.job == job)
            && (self.slurm_job.is_none() || self.slurm_job == slurm_job)
    }

    pub fn shows(&self, job: &Summary) -> bool {
        self.passes(job.uid, Some(job.id), job.slurm_job)
    }

    /// The devices, the node's counters and a remaining user's total stay whole.
    pub fn narrow(&self, mut node: Node) -> Node {
        for device in &mut node.devices {
            let (jobs, ranks) = (&mut device.jobs, &mut device.user_mode_ranks);
            jobs.retain(|job| self.passes(job.uid, Some(job.id), job.slurm_job));
            ranks.retain(|rank| self.passes(rank.uid, None, rank.slurm_job));
        }
        let ranks: HashSet<_> = node.ranks().map(|(_, _, rank)| Some(rank.id)).collect();
        let keeps = |uid, id| ranks.contains(&id) || self.passes(uid, None, None);
        node.gpu_caches.retain(|gpu| keeps(gpu.uid, Some(gpu.id)));
        node.open_files.retain(|file| keeps(file.uid, file.id));
        node.users.retain_mut(|user| {
            let jobs = &mut user.jobs;
            jobs.retain(|job| self.passes(user.uid, job.id, job.slurm_job));
            !jobs.is_empty()
        });
        node
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::examples;

    /// The jobs, ranks, open files and users' totals that remain.
    fn remaining(user: Option<u32>, job: Option<u64>, slurm_job: Option<u32>) -> String {
        let filter = Filter {
            user,
            job,
            slurm_job,
        };
        let node = filter.narrow(examples::node());
        format!(
            "{:?} {:?} {} {:?}",
            Vec::from_iter(node.jobs().map(|(_, job)| job.id)),
            Vec::from_iter(node.ranks().map(|(_, _, rank)| rank.id)),
            node.open_files.len(),
            Vec::from_iter(node.users.iter().map(|user| user.pinned_bytes >> 10)),
        )
    }

    #[test]
    fn what_is_left_meets_every_condition() {
        let all = "[1, 2] [11, 12, 13, 14] 5 [28, 16]";
        assert_eq!(remaining(None, None, None), all);
        let of_user = "[1] [11, 13, 14] 4 [28]";
        assert_eq!(remaining(Some(70001), None, None), of_user);
        assert_eq!(remaining(None, Some(2), None), "[2] [12] 1 [16]");
        assert_eq!(remaining(None, None, Some(4711)), "[1] [11] 1 [28]");
        assert_eq!(remaining(Some(70001), Some(2), None), "[] [] 0 []");
    }

    #[test]
    fn a_user_is_a_name_or_a_number() {
        assert_eq!((uid("root"), uid("70001")), (Ok(0), Ok(70001)));
        assert!(uid("no such user").is_err());
    }
}
