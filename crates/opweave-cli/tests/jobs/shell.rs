//! A user with an empty home folder.

#![allow(clippy::unwrap_used, reason = "a test's helpers")]

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const OPWEAVE: &str = env!("CARGO_BIN_EXE_opweave");

pub(crate) struct Shell(TempDir);

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Shell {
    pub(crate) fn new() -> Self {
        let shell = Self(TempDir::new().unwrap());
        fs::create_dir(shell.path("project")).unwrap();
        shell
    }

    /// From the home folder. Commands run in its `project`.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// `opweave` with `words`, which are split at spaces, and then `script` as a job's command.
    pub(crate) fn command(&self, words: &str, script: Option<&str>) -> Command {
        let mut command = Command::new(OPWEAVE);
        command.args(words.split(' ')).args(
            script
                .into_iter()
                .flat_map(|script| ["--", "sh", "-c", script]),
        );
        command
            .env_clear()
            .env("HOME", self.0.path())
            .env("PATH", "/usr/bin:/bin")
            .env("OPWEAVE", OPWEAVE);
        command
            .env("CUDA_VISIBLE_DEVICES", "0,1,2,3")
            .current_dir(self.path("project"))
            .stdin(Stdio::null());
        command
    }

    pub(crate) fn opweave(&self, words: &str) -> Ran {
        finish(&mut self.command(words, None))
    }

    pub(crate) fn run(&self, flags: &str, script: &str) -> Ran {
        finish(&mut self.command(format!("run {flags}").trim_end(), Some(script)))
    }

    pub(crate) fn detach(&self, flags: &str, script: &str) -> String {
        let ran = self.run(format!("--detach {flags}").trim_end(), script);
        assert_eq!((ran.code, ran.stdout.lines().count()), (0, 1), "{ran:?}");
        ran.stdout.trim_end().to_owned()
    }

    /// Starts a job called `job`, and returns once it has written its first line.
    pub(crate) fn start(&self, flags: &str, script: &str) -> (Child, String) {
        let mut command = self.command(format!("run --name job {flags}").trim_end(), Some(script));
        let mut client = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::with_capacity(1, client.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        (client, line.trim_end().to_owned())
    }

    pub(crate) fn status(&self, job: &str) -> Value {
        serde_json::from_str(&self.opweave(&format!("status {job} --json")).stdout).unwrap()
    }

    pub(crate) fn jobs(&self) -> Vec<Value> {
        serde_json::from_str(&self.opweave("list --json").stdout).unwrap()
    }
}

/// Leaves no job running after a failed test.
impl Drop for Shell {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for job in self.jobs() {
                self.opweave(&format!("cancel {} --grace 0", job["id"].as_str().unwrap()));
            }
        }
    }
}

pub(crate) fn finish(command: &mut Command) -> Ran {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ran {
        code: output.status.code().unwrap(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

pub(crate) fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines
}

pub(crate) fn signal(pid: impl ToString, signal: Signal) {
    kill_process(
        Pid::from_raw(pid.to_string().parse().unwrap()).unwrap(),
        signal,
    )
    .unwrap();
}

pub(crate) fn is_alive(pid: &str) -> bool {
    proc_field(pid, "State").is_some_and(|state| state != "Z")
}

/// The first word of a line of a process's status.
pub(crate) fn proc_field(pid: &str, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(str::to_owned)
}

#[track_caller]
pub(crate) fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came to pass");
        sleep(Duration::from_millis(10));
    }
}
