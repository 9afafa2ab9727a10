//! Ranks of `opweave ping` as processes, started by hand.

#![allow(dead_code, clippy::unwrap_used)]

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, process, thread};

pub(crate) const OPWEAVE: &str = env!("CARGO_BIN_EXE_opweave");
/// More rounds than any test waits for.
pub(crate) const ENDLESS: [&str; 2] = ["--rounds", "1000000000000"];
/// Only a hang takes this long, however loaded the machine.
const AGES: Duration = Duration::from_secs(120);

/// What the ranks of one job have in common.
pub(crate) struct Job {
    id: String,
    size: usize,
    host: String,
}

impl Job {
    pub(crate) fn new(size: usize, host: &str) -> Self {
        Self {
            id: unique_name(),
            size,
            host: host.to_owned(),
        }
    }

    /// Makes `command`, which ends in the `opweave` binary, ping as `rank`.
    pub(crate) fn ping(&self, mut command: Command, rank: usize, args: &[&str]) -> Command {
        let port = 1024
            + self
                .id
                .bytes()
                .fold(0u32, |sum, byte| (sum * 31 + u32::from(byte)) % 60_000);
        command.args(["ping", "--json"]).args(args);
        command
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", self.size.to_string());
        command
            .env("MASTER_ADDR", &self.host)
            .env("MASTER_PORT", port.to_string());
        command
            .env("OPWEAVE_JOB_ID", &self.id)
            .env("OPWEAVE_JOB_TOKEN", "secret");
        command
    }
}

/// Killed when dropped.
pub(crate) struct Process(pub(crate) Child);

/// How a process ended.
#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Process {
    pub(crate) fn start(command: &mut Command) -> Self {
        Self(
            command
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    /// Waits until it has used so much processor time that it must be in its rounds.
    pub(crate) fn wait_until_busy(&mut self) {
        let path = format!("/proc/{}/stat", self.0.id());
        wait_until(|| {
            assert!(self.is_alive(), "{:?}", self.end());
            let stat = fs::read_to_string(&path).unwrap();
            let fields = stat.rsplit(") ").next().unwrap().split(' ');
            fields
                .skip(11)
                .take(2)
                .map(|ticks| ticks.parse::<u64>().unwrap())
                .sum::<u64>()
                >= 20
        });
    }

    pub(crate) fn is_alive(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    pub(crate) fn end(&mut self) -> Ended {
        wait_until(|| !self.is_alive());
        let (mut stdout, mut stderr) = (String::new(), String::new());
        self.0
            .stdout
            .take()
            .unwrap()
            .read_to_string(&mut stdout)
            .unwrap();
        self.0
            .stderr
            .take()
            .unwrap()
            .read_to_string(&mut stderr)
            .unwrap();
        Ended {
            code: self.0.wait().unwrap().code(),
            stdout,
            stderr,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Ended {
    /// The transport of each peer, from a rank 0 that has succeeded.
    #[track_caller]
    pub(crate) fn transports(&self) -> Vec<String> {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.lines()
            .iter()
            .map(|line| line["transport"].as_str().unwrap().to_owned())
            .collect()
    }

    /// The lines of JSON, behind whatever a launcher puts in front.
    pub(crate) fn lines(&self) -> Vec<serde_json::Value> {
        self.stdout
            .lines()
            .map(|line| serde_json::from_str(&line[line.find('{').unwrap()..]).unwrap())
            .collect()
    }

    #[track_caller]
    pub(crate) fn assert_failed(&self, code: i32, parts: &[&str]) {
        assert!(
            self.code == Some(code) && parts.iter().all(|part| self.stderr.contains(part)),
            "{parts:?}: {self:?}"
        );
    }
}

/// What rank 0 says, once all ranks have succeeded.
#[track_caller]
pub(crate) fn transports(ranks: impl IntoIterator<Item = Command>) -> Vec<String> {
    let mut ranks: Vec<_> = ranks
        .into_iter()
        .map(|mut rank| Process::start(&mut rank))
        .collect();
    ranks
        .iter_mut()
        .flat_map(|rank| rank.end().transports())
        .collect()
}

pub(crate) fn unique_name() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!(
        "opweave-test-{}-{}",
        process::id(),
        NEXT.fetch_add(1, Relaxed)
    )
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < AGES, "it hangs");
        thread::sleep(Duration::from_millis(5));
    }
}
