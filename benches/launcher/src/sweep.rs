//! A sweep of short jobs, beside HyperQueue and submitit.

use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use opweave_bench::{Report, Target, median, stdout_of};
use tempfile::TempDir;

use crate::gang::children;

const JOBS: usize = 1_000;
/// submitit starts two Pythons for each job.
const SUBMITIT_JOBS: usize = 48;
const RUNS: usize = 3;

/// Its server and worker are up before the clock starts. Like a job of ours, each task has its output kept.
/// Its client looks only once a second, so the clock stops at the start of the last task.
const HYPERQUEUE: &str = "import glob, os, sys, time
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
with LocalCluster() as cluster:
    cluster.start_worker(WorkerConfig(cores=8))
    client, job, began = cluster.client(), Job(), time.time()
    for index in range(int(sys.argv[1])):
        job.program(['true', str(index)])
    assert client.wait_for_jobs([client.submit(job)])
    print(max(map(os.path.getmtime, glob.glob('*.stdout'))) - began)";

const SUBMITIT: &str = "import sys, time, submitit
executor, running, began = submitit.LocalExecutor('logs'), [], time.perf_counter()
for index in range(int(sys.argv[1])):
    while len(running) == 8:
        time.sleep(0.01)
        running = [job for job in running if not job.done()]
    running.append(executor.submit(submitit.helpers.CommandFunction(['true', str(index)], verbose=False)))
while not all(job.done() for job in running):
    time.sleep(0.01)
print(time.perf_counter() - began)";

pub(crate) fn measure(report: &Report) -> Result<()> {
    const MEASURE: &str = "a job in a sweep, 8 at a time";
    let ours = median(RUNS, || Ok(sweep(JOBS, false)?.0))? * 1e3 / JOBS as f64;
    for (peer, script, jobs) in [
        ("HyperQueue", HYPERQUEUE, JOBS),
        ("submitit", SUBMITIT, SUBMITIT_JOBS),
    ] {
        let seconds = median(RUNS, || {
            let (scratch, mut python) = (TempDir::new()?, Command::new(opweave_bench::python()?));
            python
                .args(["-c", script, &jobs.to_string()])
                .current_dir(&scratch);
            let printed = stdout_of(&mut python)?;
            Ok(printed.lines().next_back().context("no figure")?.parse()?)
        })?;
        let theirs = (peer, seconds * 1e3 / jobs as f64);
        report.beside(MEASURE, "ms", ours, theirs, Target::TimesFaster(1.0));
    }
    let (few, many) = (sweep(JOBS / 10, true)?.1, sweep(JOBS, true)?.1);
    let measure = "memory of the keeper of 1,000";
    report.beside(
        measure,
        "MiB",
        many,
        ("that of 100", few),
        Target::Within(1.25),
    );
    Ok(())
}

/// The seconds that the whole command takes, and if asked the most MiB that its one keeper had.
fn sweep(jobs: usize, is_watched: bool) -> Result<(f64, f64)> {
    let (scratch, began, mut peak) = (TempDir::new()?, Instant::now(), 0f64);
    let mut command = Command::new(opweave_bench::opweave()?);
    let words = format!("run --on local --max-running 8 --sweep n=1..{jobs} -- true {{n}}");
    command.args(words.split(' ')).current_dir(&scratch);
    command.env("OPWEAVE_STATE_DIR", scratch.path());
    let mut client = command
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    while is_watched && client.try_wait()?.is_none() {
        let keepers = children(client.id());
        ensure!(keepers.len() <= 1, "there is more than one keeper");
        peak = keepers
            .into_iter()
            .filter_map(resident_mib)
            .fold(peak, f64::max);
        sleep(Duration::from_millis(20));
    }
    ensure!(client.wait()?.success(), "the sweep failed");
    Ok((began.elapsed().as_secs_f64(), peak))
}

fn resident_mib(pid: u32) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<f64>().ok()? / 1024.0)
}
