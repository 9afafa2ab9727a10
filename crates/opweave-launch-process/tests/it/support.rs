#![allow(clippy::unwrap_used, reason = "a test's helpers")]

use std::fs;
use std::time::Duration;

use futures::TryStreamExt;
use opweave_job::{JobId, JobSpec, Role, Status};
use opweave_launch::{JobHandle, Launchers, LogChunk, LogQuery};
use opweave_launch_process::LocalLauncher;
use tempfile::TempDir;

/// A machine with four stand-in GPUs and no jobs.
pub(crate) struct Machine {
    pub(crate) launchers: Launchers,
    pub(crate) dir: TempDir,
}

impl Machine {
    pub(crate) fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let local = LocalLauncher::new().with_gpus(["0", "1", "2", "3"]);
        let launchers = Launchers::new()
            .register(local)
            .state_dir(dir.path().join("state"));
        Self { launchers, dir }
    }

    pub(crate) async fn launch(&self, role: Role) -> JobHandle {
        self.launchers.launch(JobSpec::new(role)).await.unwrap()
    }
}

pub(crate) fn sh(script: &str) -> Role {
    Role::new(["/bin/sh", "-c", script])
}

/// The first line that `rank` writes.
pub(crate) async fn first_line(job: &JobHandle, rank: u32) -> String {
    let mut logs = job.logs(LogQuery::default().rank(rank).follow());
    let mut text = String::new();
    while !text.contains('\n') {
        let chunk = logs.try_next().await.unwrap().unwrap();
        text.push_str(std::str::from_utf8(&chunk.bytes).unwrap());
    }
    text.lines().next().unwrap().to_owned()
}

pub(crate) async fn all_output(job: &JobHandle) -> String {
    let chunks: Vec<LogChunk> = job
        .logs(LogQuery::default().follow())
        .try_collect()
        .await
        .unwrap();
    String::from_utf8(chunks.into_iter().flat_map(|chunk| chunk.bytes).collect()).unwrap()
}

pub(crate) async fn status_when(job: &JobHandle, test: impl Fn(&Status) -> bool) -> Status {
    let mut changes = job.changes();
    let found = async {
        loop {
            let status = changes.try_next().await.unwrap().unwrap();
            if test(&status) {
                return status;
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), found)
        .await
        .unwrap()
}

pub(crate) fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// The processes that have the job's id in their environment.
pub(crate) fn processes_of(id: &JobId) -> Vec<String> {
    let mark = format!("OPWEAVE_JOB_ID={id}\0");
    let folders = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|entry| entry.path());
    let is_marked = |environment: Vec<u8>| String::from_utf8_lossy(&environment).contains(&mark);
    let marked = folders.filter(|folder| fs::read(folder.join("environ")).is_ok_and(is_marked));
    marked.map(|folder| folder.display().to_string()).collect()
}
