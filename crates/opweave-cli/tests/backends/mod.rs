//! A user at the command line, and what that user should see on any backend.

pub(crate) mod scenarios;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

/// Ends with 0 on SIGTERM, and otherwise never.
pub(crate) const IDLE: &str =
    "trap 'exit 0' TERM; echo ready $RANK; while :; do sleep 1 & wait; done";

/// Somebody with an empty home, which is also the working directory. Their jobs go with them.
pub(crate) struct User {
    home: TempDir,
    pub(crate) env: Vec<(&'static str, String)>,
    /// What sends a job to the backend.
    pub(crate) flags: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

pub(crate) fn variable(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: use `cargo xtask test --suite`"))
}

pub(crate) fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// What another program prints.
pub(crate) fn tool(program: &str, args: &[&str]) -> String {
    let output = Command::new(program).args(args).output().unwrap();
    assert!(output.status.success(), "{program} {args:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

pub(crate) fn signal(name: &str, process: u32) {
    tool("sh", &["-c", &format!("kill -s {name} {process}")]);
}

impl User {
    pub(crate) fn new(flags: &[&str]) -> Self {
        Self {
            home: tempfile::tempdir().unwrap(),
            env: Vec::new(),
            flags: flags.iter().map(|&flag| flag.to_owned()).collect(),
        }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    pub(crate) fn write_script(&self, name: &str, body: &str) -> PathBuf {
        // A file that this process has had open for writing may be busy in a thread's child.
        let draft = self.write(&format!("{name}.draft"), &format!("#!/bin/sh\n{body}\n"));
        let path = self.path(name);
        tool("cp", &[text(&draft), text(&path)]);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    pub(crate) fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_opweave"));
        for folder in ["HOME", "XDG_CONFIG_HOME"] {
            command.env(folder, self.home.path());
        }
        command
            .env("OPWEAVE_STATE_DIR", self.path("state"))
            .envs(self.env.clone());
        command
            .current_dir(self.home.path())
            .stdin(Stdio::null())
            .args(args);
        command
    }

    pub(crate) fn opweave(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.command(args))
    }

    /// `opweave run`, with options that hold no spaces and a script for `sh`.
    pub(crate) fn job(&self, options: &str, script: &str) -> Command {
        let mut command = self.command(&["run"]);
        command.args(&self.flags).args(options.split_whitespace());
        command.args(["--", "sh", "-c", script]);
        command
    }

    pub(crate) fn run(&self, options: &str, script: &str) -> Ran {
        Ran::of(&mut self.job(options, script))
    }

    /// Returns the job's id.
    pub(crate) fn detach(&self, options: &str, script: &str) -> String {
        let ran = self.run(&format!("--detach {options}"), script);
        ran.success().trim().to_owned()
    }

    pub(crate) fn status(&self, job: &str) -> Value {
        serde_json::from_str(self.opweave(&["status", job, "--json"]).success()).unwrap()
    }

    pub(crate) fn jobs(&self) -> Vec<Value> {
        serde_json::from_str(self.opweave(&["list", "--json"]).success()).unwrap()
    }

    /// Waits for the job, and returns its status.
    pub(crate) fn outcome(&self, job: &str) -> Value {
        self.opweave(&["wait", job]);
        self.status(job)
    }

    pub(crate) fn logs(&self, job: &str) -> String {
        self.opweave(&["logs", job]).success().to_owned()
    }

    /// Waits until the job has printed `ready` so many times.
    pub(crate) fn await_ready(&self, job: &str, count: usize) {
        let mut follower = self.command(&["logs", "--follow", job]);
        let mut follower = started(&mut follower, count);
        follower.kill().unwrap();
        follower.wait().unwrap();
    }
}

/// Starts `command`, and waits until it has printed `ready` so many times.
pub(crate) fn started(command: &mut Command, count: usize) -> Child {
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    let ready = lines.filter(|line| line.as_ref().unwrap().contains("ready"));
    assert_eq!(ready.take(count).count(), count, "{command:?}");
    child
}

pub(crate) fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

impl Drop for User {
    fn drop(&mut self) {
        let listed = self.opweave(&["list", "--json"]).out;
        for job in serde_json::from_str::<Vec<Value>>(&listed).unwrap_or_default() {
            let id = job["id"].as_str().unwrap();
            self.opweave(&["cancel", id, "--grace", "0"]);
            self.opweave(&["remove", id]);
        }
    }
}

impl Ran {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code().unwrap(),
            out: String::from_utf8_lossy(&output.stdout).into_owned(),
            err: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Standard output.
    #[track_caller]
    pub(crate) fn success(&self) -> &str {
        assert_eq!(self.code, 0, "{self:#?}");
        &self.out
    }

    #[track_caller]
    pub(crate) fn fails(&self, code: i32, saying: &str) {
        assert!(self.code == code && self.err.contains(saying), "{self:#?}");
    }
}
