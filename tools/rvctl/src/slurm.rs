// SPDX-License-Identifier: GPL-2.0

//! The Slurm job that a cgroup belongs to.

use std::fs;

/// Only paths that root alone can make count. Otherwise a user with a delegated cgroup could name
/// it after another's job, and have a site's script cancel that.
pub fn job_of_cgroup(path: &str) -> Option<u32> {
    let names: Vec<_> = path.strip_prefix('/')?.split('/').collect();
    // systemd delegates no slice.
    let slices = names.iter().take_while(|name| name.ends_with(".slice"));
    let job = match names[slices.count()..] {
        [scope, job, ..] if is_version_2_scope(scope) => job,
        [top, user, job, ..] if is_version_1_top(top) && user.starts_with("uid_") => job,
        _ => return None,
    };
    let digits = job.strip_prefix("job_")?;
    digits.parse().ok().filter(|_| !digits.starts_with('+'))
}

/// With several slurmd on a host, this and the next have the node's name too.
fn is_version_2_scope(name: &str) -> bool {
    name == "slurmstepd.scope" || name.ends_with("_slurmstepd.scope")
}

fn is_version_1_top(name: &str) -> bool {
    name == "slurm" || name.starts_with("slurm_")
}

pub fn job_of_process(pid: u32) -> Option<u32> {
    let list = fs::read(format!("/proc/{pid}/cgroup")).ok()?;
    job_in_list(&String::from_utf8_lossy(&list))
}

/// Each line is `NUMBER:CONTROLLERS:PATH`.
fn job_in_list(list: &str) -> Option<u32> {
    let mut paths = list.lines().filter_map(|line| line.splitn(3, ':').nth(2));
    paths.find_map(job_of_cgroup)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_of_cgroups_give_the_job() {
        for path in [
            "/system.slice/slurmstepd.scope/job_4711/step_0/user/task_3",
            "/system.slice/n1_slurmstepd.scope/job_4711",
            "/slurm/uid_1000/job_4711/step_batch",
            "/slurm_n1/uid_1000/job_4711/step_0/job_1",
        ] {
            assert_eq!(job_of_cgroup(path), Some(4711), "{path}");
        }
        let list = "5:pids:/system.slice/slurmd.service\n4:cpuset:/slurm/uid_0/job_9\n0::/\n";
        assert_eq!(job_in_list(list), Some(9));
    }

    #[test]
    fn a_name_that_a_user_could_choose_gives_none() {
        for path in [
            "/user.slice/user-7.slice/user@7.service/slurmstepd.scope/job_1",
            "/user.slice/user-7.slice/user@7.service/slurm/uid_0/job_1",
            "/system.slice/slurmstepd.scope/system/job_1",
            "/system.slice/slurmstepd.scope/job_1;reboot",
            "/system.slice/slurmstepd.scope/job_+1",
            "/system.slice/slurmstepd.scope/job_",
            "/job_1",
            "/",
            "",
        ] {
            assert_eq!(job_of_cgroup(path), None, "{path}");
        }
    }
}
