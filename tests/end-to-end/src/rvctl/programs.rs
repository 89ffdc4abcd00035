// SPDX-License-Identifier: GPL-2.0

//! Programs that run in the background of one case.

use super::{Node, node::OWNER};
use crate::shell::{Output, Undo, as_user, eventually, run, start_on};
use std::{
    fs::{self, File},
    process::{Child, Command},
};

const SLURM_SCOPE: &str = "/sys/fs/cgroup/system.slice/slurmstepd.scope";
/// The last part of a job's cgroup. The kernel refuses only a line break there.
const STEP_NAME: &str = "s\x1b[2J\"\\\u{9b}";
pub const STEP_SHOWN: &str = r#"s\x1b[2J"\\\xc2\x9b"#;

/// It is killed when it is dropped.
pub struct Program {
    child: Child,
    log: String,
}

fn new_log(node: &Node) -> String {
    format!("{}/{}.log", node.directory, fastrand::u32(..))
}

impl Program {
    /// In the second guest, it has to end by itself.
    pub fn start_on(node: &Node, host: &str, command: &str) -> Self {
        let log = new_log(node);
        let child = start_on(host, &format!("exec {command}"), &log);
        Self { child, log }
    }

    pub fn start(node: &Node, command: &str) -> Self {
        Self::start_on(node, "n1", command)
    }

    /// `rvctl watch`, once it has subscribed.
    pub fn watch(node: &Node, uid: u32, options: &str) -> Self {
        let program = Self::start(node, &format!("{} rvctl watch {options}", as_user(uid)));
        let row = format!("^ +{} +[^ ]+ +watching +rvctl", program.pid());
        eventually("rvctl status", |status| status.count(&row) > 0);
        program
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn output(&self) -> Output {
        run(&format!("cat {}", self.log))
    }

    /// Gives all of its output so far.
    #[track_caller]
    pub fn await_line(&self, pattern: &str) -> Output {
        self.await_output(|log| log.count(pattern) > 0)
    }

    /// It may be in the middle of a line, which does not count.
    #[track_caller]
    pub fn await_output(&self, wanted: impl Fn(&Output) -> bool) -> Output {
        let command = format!("cat {}", self.log);
        eventually(&command, |log| log.text.ends_with('\n') && wanted(log))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// `rv-small-job` of [`OWNER`] in a cgroup like Slurm's. Both have names that a terminal would act on.
pub struct SlurmRank {
    pub program: Program,
    _cgroup: Undo,
}

impl SlurmRank {
    pub fn start(node: &Node, slurm_job: u32, arguments: &str) -> Self {
        let job = format!("{SLURM_SCOPE}/job_{slurm_job}");
        let step = format!("{job}/{STEP_NAME}");
        fs::create_dir_all(&step).unwrap();
        let _cgroup = Undo(&["n1"], format!("rmdir '{step}' {job}"));
        let log = new_log(node);
        let file = File::create(&log).unwrap();
        let script = format!(
            "echo 0 >'{step}/cgroup.procs' && exec {} \"$0\" {arguments}",
            as_user(OWNER)
        );
        let mut command = Command::new("sh");
        command.args(["-c", &script]);
        command.arg(node.hostile_link("rv-small-job"));
        command.stderr(file.try_clone().unwrap()).stdout(file);
        let child = command.spawn().unwrap();
        let program = Program { child, log };
        program.await_line("^(ready$|Error)").prints("^ready$");
        Self { program, _cgroup }
    }
}

/// A rank in the first guest that keeps writing to one in the second.
pub struct Pair {
    caller: Option<SlurmRank>,
    listener: Program,
}

impl Pair {
    pub fn start(node: &Node, slurm_job: u32) -> Self {
        let command = format!("{} rv-small-job listen 192.0.2.2", as_user(OWNER));
        let listener = Program::start_on(node, "n2", &command);
        listener.await_line("^ready$");
        let caller = SlurmRank::start(node, slurm_job, "call 192.0.2.1 192.0.2.2");
        let caller = Some(caller);
        Self { caller, listener }
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.caller = None;
        let _ = self.listener.child.wait();
    }
}
