// SPDX-License-Identifier: GPL-2.0

//! Shell commands in either guest, and checks of what they print.

use crate::harness::note;
use regex_lite::Regex;
use std::{
    fs::{self, File},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

/// The first is the guest that runs this program.
pub const HOSTS: [&str; 2] = ["n1", "n2"];

/// What a command printed on both of its streams.
pub struct Output {
    pub command: String,
    /// `None` after a signal.
    pub status: Option<i32>,
    pub text: String,
}

fn command_on(host: &str, command: &str) -> Command {
    let mut process = if host == HOSTS[0] {
        let mut process = Command::new("sh");
        process.args(["-c", &format!("exec 2>&1; {command}")]);
        process
    } else {
        let mut process = Command::new("on");
        process.args([host, command]);
        process
    };
    process.stdin(Stdio::null()).stderr(Stdio::inherit());
    process
}

pub fn try_on(host: &str, command: &str) -> Output {
    let output = command_on(host, command).output().expect(command);
    Output {
        command: format!("{host}: {command}"),
        status: output.status.code(),
        text: String::from_utf8_lossy(&output.stdout).into(),
    }
}

pub fn try_run(command: &str) -> Output {
    try_on(HOSTS[0], command)
}

/// Runs a command that must succeed.
#[track_caller]
pub fn on(host: &str, command: &str) -> Output {
    try_on(host, command).exits(0)
}

#[track_caller]
pub fn run(command: &str) -> Output {
    on(HOSTS[0], command)
}

#[track_caller]
pub fn on_both(command: &str) {
    for host in HOSTS {
        on(host, command);
    }
}

/// Starts a command, with its output in the file `log` of this guest.
pub fn start_on(host: &str, command: &str, log: &str) -> Child {
    let log = File::create(log).expect(log);
    command_on(host, command)
        .stdout(log)
        .spawn()
        .expect(command)
}

/// A prefix that runs a command as this user.
pub fn as_user(uid: u32) -> String {
    format!("setpriv --reuid {uid} --regid {uid} --clear-groups")
}

/// A command that succeeds if a program listens on this TCP port.
pub fn listens(port: u16) -> String {
    format!("grep -q ':{port:04X} 00000000:0000 0A' /proc/net/tcp")
}

#[track_caller]
pub fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).expect(path)).into()
}

/// Makes a directory that any user may write, with the same name on each of `hosts`.
pub fn new_directory(hosts: &[&str]) -> String {
    let path = format!("/tmp/case-{}", fastrand::u32(..));
    for host in hosts {
        on(host, &format!("mkdir -m 777 {path}"));
    }
    path
}

/// Repeats a command until its output is as `wanted`.
#[track_caller]
pub fn eventually(command: &str, wanted: impl Fn(&Output) -> bool) -> Output {
    let start = Instant::now();
    loop {
        let expired = start.elapsed() > Duration::from_secs(180);
        let output = try_run(command);
        if wanted(&output) {
            return output;
        }
        output.require(!expired, "gave up waiting");
        thread::sleep(Duration::from_millis(200));
    }
}

/// Runs a command on these hosts when it is dropped, even if the case has failed.
pub struct Undo(pub &'static [&'static str], pub String);

impl Drop for Undo {
    fn drop(&mut self) {
        for output in self.0.iter().map(|host| try_on(host, &self.1)) {
            if !thread::panicking() {
                output.exits(0);
            } else if !output.succeeded() {
                note(format!("{}: {}", output.command, output.text));
            }
        }
    }
}

/// The lines of `text` in which the regular expression matches.
pub fn matching<'a>(text: &'a str, pattern: &str) -> Vec<&'a str> {
    let pattern = Regex::new(pattern).unwrap();
    let lines = text.split_terminator('\n');
    lines.filter(|line| pattern.is_match(line)).collect()
}

impl Output {
    pub fn succeeded(&self) -> bool {
        self.status == Some(0)
    }

    /// The number of lines that match.
    pub fn count(&self, pattern: &str) -> usize {
        matching(&self.text, pattern).len()
    }

    /// Fails the case, showing the output, unless `condition` holds.
    #[track_caller]
    pub fn require(&self, condition: bool, complaint: &str) {
        let start = Vec::from_iter(self.text.lines().take(80)).join("\n");
        assert!(condition, "{}: {complaint}, in:\n{start}", self.command);
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        let complaint = format!("the status is {:?}, not {status}", self.status);
        self.require(self.status == Some(status), &complaint);
        self
    }

    /// Some line must match.
    #[track_caller]
    pub fn prints(&self, pattern: &str) -> &Self {
        self.require(self.count(pattern) > 0, &format!("no '{pattern}'"));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_streams_are_read_and_matched_by_line() {
        let output = try_run("echo one; echo two >&2; exit 3").exits(3);
        output.prints("^one$").prints("^two$");
        assert_eq!((output.count(r"one\stwo"), output.count("o")), (0, 2));
    }

    #[test]
    #[should_panic(expected = "no 'three'")]
    fn a_missing_line_fails() {
        run("echo one").prints("three");
    }

    #[test]
    #[should_panic(expected = "not 0")]
    fn another_status_fails() {
        run("false");
    }
}
