// SPDX-License-Identifier: GPL-2.0

//! Programs that are slow to start, and so stay running from one case to the next.

use crate::shell::{Output, eventually, new_directory, run, start_on};
use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
    process::{Child, Command},
};

/// The user of the large job.
pub const OWNER: u32 = 65001;
/// The name of its processes. A terminal, JSON and Prometheus each have a use for some of the bytes.
const COMMAND_NAME: &[u8] = b"a\x1b[2J\n\"\\\xff\xc2\x9b";
pub const COMMAND_SHOWN: &str = r#"a\x1b[2J\x0a"\\\xff\xc2\x9b"#;

pub struct Node {
    pub directory: String,
    job: Option<Child>,
    server: Option<Child>,
}

impl Default for Node {
    fn default() -> Self {
        Self {
            directory: new_directory(&["n1"]),
            job: None,
            server: None,
        }
    }
}

impl Node {
    /// A path that runs `program` under the name that shows as [`COMMAND_SHOWN`].
    pub fn hostile_link(&self, program: &str) -> PathBuf {
        let directory = Path::new(&self.directory).join(program);
        let link = directory.join(OsStr::from_bytes(COMMAND_NAME));
        if !link.exists() {
            fs::create_dir(directory).unwrap();
            symlink(run(&format!("command -v {program}")).text.trim_end(), &link).unwrap();
        }
        link
    }

    /// Has 128 ranks on 192.0.2.1 write to one on 192.0.2.101. Gives the first one's PID.
    pub fn need_job(&mut self) -> u32 {
        if let Some(job) = &self.job {
            return job.id();
        }
        let program = self.hostile_link("rv-many-ranks");
        run("chmod a+r /dev/udmabuf");
        let path = format!("{}/job.log", self.directory);
        let log = File::create(&path).unwrap();
        let mut command = Command::new("setpriv");
        command.arg(format!("--reuid={OWNER}")).arg(program);
        command.args(["128", "192.0.2.1", "192.0.2.101"]);
        command.stderr(log.try_clone().unwrap()).stdout(log);
        let pid = self.job.insert(command.spawn().unwrap()).id();
        eventually(&format!("cat {path}"), |log| log.text.contains('\n')).prints("^ready$");
        pid
    }

    pub fn need_no_job(&mut self) {
        if let Some(mut job) = self.job.take() {
            job.kill().unwrap();
            job.wait().unwrap();
            eventually("grep -x 0 /sys/module/rv/refcnt", Output::succeeded);
        }
    }

    /// Has `rvctl serve` run in the second guest, and nothing else use rv.
    pub fn need_server(&mut self) {
        self.need_no_job();
        if self.server.is_none() {
            let log = format!("{}/server.log", self.directory);
            self.server = Some(start_on("n2", "rvctl serve --timeout 180", &log));
            self.await_server_line("^listening");
        }
    }

    #[track_caller]
    pub fn await_server_line(&self, pattern: &str) {
        let command = format!("cat {}/server.log", self.directory);
        eventually(&command, |log| log.count(pattern) > 0);
    }
}
