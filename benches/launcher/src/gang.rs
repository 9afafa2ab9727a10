//! The three launchers, and watching their processes from outside.

use std::fs;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);

/// The time given to a launcher to finish starting up, once its workers run.
const SETTLING: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub(crate) enum Tool {
    Opweave,
    TorchX,
    Torchrun,
}

impl Tool {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Opweave => "opweave",
            Self::TorchX => "TorchX",
            Self::Torchrun => "torchrun",
        }
    }

    /// Runs `workers` copies of `program`, and keeps all its files in `scratch`.
    pub(crate) fn command(
        self,
        workers: usize,
        program: &[&str],
        scratch: &Path,
    ) -> Result<Command> {
        let peer = |name| {
            Ok::<_, anyhow::Error>(Command::new(opweave_bench::python()?.with_file_name(name)))
        };
        let (mut command, words) = match self {
            Self::Opweave => (
                Command::new(opweave_bench::opweave()?),
                format!("run --on local -n {workers} --"),
            ),
            Self::TorchX => (
                peer("torchx")?,
                format!("run -s local_cwd utils.binary --num_replicas {workers} --entrypoint"),
            ),
            Self::Torchrun => {
                let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
                (
                    peer("torchrun")?,
                    format!(
                        "--master-addr 127.0.0.1 --master-port {port} --nproc-per-node {workers} --no-python"
                    ),
                )
            }
        };
        let no_settings = scratch.join("torchxconfig");
        fs::write(&no_settings, "")?;
        command
            .args(words.split(' '))
            .args(program)
            .current_dir(scratch)
            .stdin(Stdio::null());
        command
            .env("OPWEAVE_STATE_DIR", scratch)
            .env("TMPDIR", scratch)
            .env("TORCHXCONFIG", no_settings);
        Ok(command)
    }
}

/// A launcher whose workers all sleep. Dropping it ends them.
pub(crate) struct Sleepers {
    launcher: Child,
    workers: Vec<OwnedFd>,
    _scratch: TempDir,
}

impl Sleepers {
    pub(crate) fn start(tool: Tool, count: usize) -> Result<Self> {
        let scratch = TempDir::new()?;
        let mut command = tool.command(count, &["sleep", "600"], scratch.path())?;
        let launcher = command
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let mut sleepers = Self {
            launcher,
            workers: Vec::new(),
            _scratch: scratch,
        };
        let began = Instant::now();
        while sleepers.workers.len() < count {
            ensure!(
                began.elapsed() < PATIENCE,
                "{} did not start its workers",
                tool.name()
            );
            sleep(Duration::from_millis(20));
            let workers = family(sleepers.launcher.id())
                .into_iter()
                .filter(|&pid| is_worker(pid));
            sleepers.workers = workers
                .filter_map(|pid| {
                    pidfd_open(Pid::from_raw(pid.cast_signed())?, PidfdFlags::empty()).ok()
                })
                .collect();
        }
        sleep(SETTLING);
        Ok(sleepers)
    }

    pub(crate) fn memory_mib(&self) -> Result<f64> {
        memory_mib(self.launcher.id())
    }

    pub(crate) fn millis_to_stop(&self) -> Result<f64> {
        let (patience, began) = (Timespec::try_from(PATIENCE)?, Instant::now());
        pidfd_send_signal(self.workers.last().context("no worker")?, Signal::KILL)?;
        for worker in &self.workers {
            let ended = poll(&mut [PollFd::new(worker, PollFlags::IN)], Some(&patience))?;
            ensure!(ended == 1, "a worker was not stopped");
        }
        Ok(began.elapsed().as_secs_f64() * 1e3)
    }
}

impl Drop for Sleepers {
    fn drop(&mut self) {
        // Each error means that the process has already ended.
        for worker in &self.workers {
            let _ = pidfd_send_signal(worker, Signal::KILL);
        }
        let _ = interrupt(&self.launcher);
        let _ = self.launcher.wait();
    }
}

pub(crate) fn interrupt(launcher: &Child) -> Result<()> {
    Ok(kill_process(Pid::from_child(launcher), Signal::TERM)?)
}

/// Of `launcher` and its descendants, down to the workers but without them.
pub(crate) fn memory_mib(launcher: u32) -> Result<f64> {
    let rollup = fs::read_to_string(format!("/proc/{launcher}/smaps_rollup"))?;
    let kib = rollup
        .lines()
        .find_map(|line| line.strip_prefix("Pss:")?.trim().strip_suffix(" kB"));
    let own = kib.context("no Pss")?.parse::<f64>()? / 1024.0;
    let helpers = children(launcher)
        .into_iter()
        .filter(|&pid| !is_worker(pid));
    helpers
        .map(memory_mib)
        .try_fold(own, |sum, mib| Ok(sum + mib?))
}

/// One that has ended has no name, and no memory either.
fn is_worker(pid: u32) -> bool {
    let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    matches!(name.trim_end(), "sleep" | "sh" | "")
}

fn family(pid: u32) -> Vec<u32> {
    children(pid)
        .into_iter()
        .flat_map(family)
        .chain([pid])
        .collect()
}

pub(crate) fn children(parent: u32) -> Vec<u32> {
    let line = format!("\nPPid:\t{parent}\n");
    let is_child = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| status.contains(&line))
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(is_child)
        .collect()
}
