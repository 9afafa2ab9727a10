//! Starting this program again, once for each rank.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::{env, process};

use anyhow::{Context, Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::NamedTempFile;

pub(crate) const WORKER_FLAG: &str = "--worker";
/// Names a file in shared memory, for the bare floors.
pub(crate) const FILE: &str = "BENCH_FILE";

/// Dropping it kills the ranks that are still there.
pub(crate) struct Gang {
    pub(crate) ranks: Vec<Child>,
    _file: NamedTempFile,
}

impl Gang {
    pub(crate) fn start(worker: &str, ranks: usize, bytes: usize) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?
            .local_addr()?
            .port()
            .to_string();
        let file = NamedTempFile::with_prefix_in("bench-", "/dev/shm")?;
        let path = file.path().to_owned();
        let mut gang = Self {
            ranks: Vec::new(),
            _file: file,
        };
        for rank in 0..ranks {
            let mut command = Command::new(env::current_exe()?);
            command
                .args([WORKER_FLAG, worker, &bytes.to_string()])
                .env(FILE, &path);
            command
                .env("RANK", rank.to_string())
                .env("WORLD_SIZE", ranks.to_string());
            command
                .env("MASTER_ADDR", "127.0.0.1")
                .env("MASTER_PORT", &port);
            // A backtrace takes longer to print than a failure takes to spread.
            command.env("RUST_BACKTRACE", "0");
            command.env("OPWEAVE_JOB_ID", format!("bench-{}", process::id()));
            gang.ranks.push(
                command
                    .stdout(Stdio::piped())
                    .stderr(Stdio::piped())
                    .spawn()?,
            );
        }
        Ok(gang)
    }

    /// The first line that `rank` prints.
    pub(crate) fn line(&mut self, rank: usize) -> Result<String> {
        let mut line = String::new();
        BufReader::new(self.ranks[rank].stdout.as_mut().context("no stdout")?)
            .read_line(&mut line)?;
        if line.is_empty() {
            bail!("rank {rank} failed: {}", self.complaint(rank)?);
        }
        Ok(line.trim().to_owned())
    }

    /// The number that rank 0 prints.
    pub(crate) fn figure(mut self) -> Result<f64> {
        Ok(self.line(0)?.parse()?)
    }

    /// All that `rank` writes to stderr until it ends.
    pub(crate) fn complaint(&mut self, rank: usize) -> Result<String> {
        let mut text = String::new();
        self.ranks[rank]
            .stderr
            .as_mut()
            .context("no stderr")?
            .read_to_string(&mut text)?;
        Ok(text)
    }
}

impl Drop for Gang {
    fn drop(&mut self) {
        for rank in &mut self.ranks {
            let _ = rank.kill();
            let _ = rank.wait();
        }
    }
}

/// This worker's rank, and how many there are.
pub(crate) fn place() -> Result<(usize, usize)> {
    Ok((env::var("RANK")?.parse()?, env::var("WORLD_SIZE")?.parse()?))
}

/// Confines this process and its children to some of the cores that it has, counted from 0.
pub(crate) fn confine_to(cores: Range<usize>) -> Result<()> {
    let (allowed, mut chosen) = (sched_getaffinity(None)?, CpuSet::new());
    let allowed = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    allowed
        .take(cores.end)
        .skip(cores.start)
        .for_each(|cpu| chosen.set(cpu));
    sched_setaffinity(None, &chosen).context("this benchmark needs two cores")
}
