//! Starts this binary again as each rank of a job, and watches them under a time limit.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use cudarc::driver::result;
use tempfile::TempDir;

/// Names the worker that a process is to be.
pub(crate) const WORKER: &str = "OPWEAVE_TEST_WORKER";
pub(crate) const RUN_AHEAD: &str = "OPWEAVE_NCCL_RUN_AHEAD";
/// Longer than `self_test` gives NCCL to load its kernels.
const TIME_LIMIT: Duration = Duration::from_secs(130);
/// How many of each rank's last lines a failure shows.
const SHOWN: usize = 30;

/// NCCL refuses two ranks on one GPU, unless they seem to be on different hosts. Then they talk
/// over sockets. That shows correctness and real blocking, but neither speed nor NVLink.
const AS_IF_ON_TWO_HOSTS: [(&str, &str); 5] = [
    ("NCCL_NET", "Socket"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_P2P_DISABLE", "1"),
    ("NCCL_SHM_DISABLE", "1"),
    ("NCCL_NVLS_ENABLE", "0"),
];

pub(crate) struct Machine {
    /// The library, and how many GPUs it has.
    pub(crate) stand_in: Option<(PathBuf, usize)>,
    pub(crate) run_ahead: usize,
}

/// The processes of one job. Dropping this ends those that are left.
pub(crate) struct Ranks {
    folder: TempDir,
    children: Vec<Child>,
    start: Instant,
}

impl Machine {
    pub(crate) fn is_real(&self) -> bool {
        self.stand_in.is_none()
    }

    fn gpus(&self) -> usize {
        let real = || result::init().and_then(|()| result::device::get_count());
        let stand_in = self.stand_in.as_ref();
        stand_in.map_or_else(|| real().unwrap() as usize, |&(_, gpus)| gpus)
    }

    pub(crate) fn start(&self, worker: &str, size: usize) -> Ranks {
        self.start_with(worker, size, |_, _, _| {})
    }

    /// `adjust` gets each rank's number and command, and the folder on its library path.
    pub(crate) fn start_with(
        &self,
        worker: &str,
        size: usize,
        adjust: impl Fn(usize, &mut Command, &Path),
    ) -> Ranks {
        let mut ranks = Ranks {
            folder: TempDir::new().unwrap(),
            children: Vec::new(),
            start: Instant::now(),
        };
        let job = ranks.folder.path().to_owned();
        // Nothing binds this port. It only spreads the jobs over the ports where ranks meet.
        let port = job
            .as_os_str()
            .as_encoded_bytes()
            .iter()
            .fold(0u16, |port, &byte| port.wrapping_mul(31) ^ u16::from(byte));
        for rank in 0..size {
            let libraries = job.join(format!("lib{rank}"));
            let output = File::create(job.join(rank.to_string())).unwrap();
            let mut command = Command::new(env::current_exe().unwrap());
            command
                .stdin(Stdio::null())
                .stdout(output.try_clone().unwrap())
                .stderr(output);
            command.env(WORKER, worker).env("OPWEAVE_JOB_ID", &job);
            command
                .env("RANK", rank.to_string())
                .env("WORLD_SIZE", size.to_string());
            command
                .env("MASTER_ADDR", "127.0.0.1")
                .env("MASTER_PORT", port.max(1).to_string());
            command
                .env("NCCL_SOCKET_IFNAME", "lo")
                .env(RUN_AHEAD, self.run_ahead.to_string());
            command.env(
                "NCCL_DEBUG",
                env::var_os("NCCL_DEBUG").unwrap_or("WARN".into()),
            );
            for name in [
                "LOCAL_RANK",
                "OPWEAVE_NCCL",
                "OPWEAVE_PORT",
                "OPWEAVE_HOST_TRANSPORT",
            ] {
                command.env_remove(name);
            }
            if self.gpus() >= size {
                command.env("LOCAL_RANK", rank.to_string());
            } else {
                command
                    .env("NCCL_HOSTID", format!("rank-{rank}"))
                    .envs(AS_IF_ON_TWO_HOSTS);
            }
            if let Some((library, gpus)) = &self.stand_in {
                fs::create_dir(&libraries).unwrap();
                // The workers' own kernels go through cudarc, which tries the first of these first.
                for name in ["libcuda.so", "libcuda.so.1", "libnccl.so.2"] {
                    symlink(library, libraries.join(name)).unwrap();
                }
                command
                    .env("LD_LIBRARY_PATH", &libraries)
                    .env("STAND_IN_GPUS", gpus.to_string())
                    .env_remove("OPWEAVE_NCCL_LIBRARY");
            }
            adjust(rank, &mut command, &libraries);
            ranks.children.push(command.spawn().unwrap());
        }
        ranks
    }
}

impl Ranks {
    /// Waits for all ranks, which must succeed.
    #[track_caller]
    pub(crate) fn succeed(mut self) -> Self {
        (0..self.children.len()).for_each(|rank| self.ends_with(rank, 0));
        self
    }

    /// Waits for `rank`, which must end with an error that holds each of `words`.
    #[track_caller]
    pub(crate) fn fails(&mut self, rank: usize, words: &[&str]) {
        self.ends_with(rank, 1);
        let output = self.output(rank);
        let error = output
            .rsplit_once("\nerror: ")
            .map_or(&*output, |(_, error)| error);
        assert!(
            words.iter().all(|word| error.contains(word)),
            "rank {rank} did not say {words:?}{}",
            self.report()
        );
    }

    #[track_caller]
    pub(crate) fn wait_for_word(&mut self, rank: usize, word: &str) {
        self.wait(|ranks| {
            let has_ended = ranks.children[rank].try_wait().unwrap().is_some();
            let said = ranks.output(rank).contains(word);
            assert!(
                said || !has_ended,
                "rank {rank} never said {word:?}{}",
                ranks.report()
            );
            said.then_some(())
        });
    }

    pub(crate) fn kill(&mut self, rank: usize) {
        self.children[rank].kill().unwrap();
    }

    /// Its stdout and stderr so far.
    pub(crate) fn output(&self, rank: usize) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join(rank.to_string())).unwrap())
            .into_owned()
    }

    #[track_caller]
    pub(crate) fn ends_with(&mut self, rank: usize, code: i32) {
        let status = self.wait(|ranks| ranks.children[rank].try_wait().unwrap());
        assert!(
            status.code() == Some(code),
            "rank {rank} ended with {status}{}",
            self.report()
        );
    }

    #[track_caller]
    fn wait<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        loop {
            if let Some(found) = attempt(self) {
                return found;
            }
            assert!(
                self.start.elapsed() < TIME_LIMIT,
                "not done within {TIME_LIMIT:?}{}",
                self.report()
            );
            thread::sleep(Duration::from_millis(5));
        }
    }

    fn report(&self) -> String {
        let tail = |rank| {
            let output = self.output(rank);
            let lines = output
                .lines()
                .skip(output.lines().count().saturating_sub(SHOWN));
            lines
                .map(|line| format!("\n[{rank}] {line}"))
                .collect::<String>()
        };
        (0..self.children.len()).map(tail).collect()
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = child.kill();
        }
        for child in &mut self.children {
            let _ = child.wait();
        }
    }
}
