//! What a rank costs while it waits, and how soon it learns of another's death.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use opweave_bench::Report;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::gang::Gang;

const IDLE: Duration = Duration::from_secs(2);
const KILLS: usize = 30;
const RANKS: usize = 4;

/// Rank 1 waits for a message that rank 0 never sends.
pub(crate) fn idle(report: &Report) -> Result<()> {
    let mut gang = Gang::start("idle", 2, 8)?;
    gang.line(0)?;
    let pid = gang.ranks[1].id();
    let (before, start) = (cpu_time(pid)?, Instant::now());
    thread::sleep(IDLE);
    let share = (cpu_time(pid)? - before).div_duration_f64(start.elapsed());
    report.under("A waiting rank's share of a core", "%", 100.0 * share, 1.0);

    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let resident = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    let resident: f64 = resident.context("no VmHWM")?.parse()?;
    report.under(
        "A waiting rank's peak resident memory",
        "MiB",
        resident / 1024.0,
        20.0,
    );
    Ok(())
}

/// Kills a random rank of a chain at a random moment after they have met, and times how long it
/// takes until all others have exited. It is an error if one does not name the dead rank, or if
/// anything is left in `/dev/shm`.
pub(crate) fn kill(report: &Report) -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let (before, mut slowest) = (segments()?, Duration::ZERO);
    for _ in 0..KILLS {
        let mut gang = Gang::start("restless", RANKS, 4096)?;
        (0..RANKS).try_for_each(|rank| gang.line(rank).map(drop))?;
        thread::sleep(Duration::from_micros(random.random_range(0..30_000)));
        let victim = random.random_range(0..RANKS);
        gang.ranks[victim].kill()?;
        let start = Instant::now();
        for rank in (0..RANKS).filter(|&rank| rank != victim) {
            let complaint = gang.complaint(rank)?;
            ensure!(
                !gang.ranks[rank].wait()?.success(),
                "rank {rank} did not fail"
            );
            ensure!(
                complaint.contains(&format!("rank {victim} was lost")),
                "rank {victim} was killed, and rank {rank} said: {complaint}"
            );
        }
        slowest = slowest.max(start.elapsed());
        let left: Vec<_> = segments()?.difference(&before).cloned().collect();
        ensure!(left.is_empty(), "{left:?} were left in /dev/shm");
    }
    let measure = format!("From `kill -9` until all ranks have failed, worst of {KILLS}");
    report.under(&measure, "ms", slowest.as_secs_f64() * 1e3, 1000.0);
    Ok(())
}

/// Of all the process's threads.
fn cpu_time(pid: u32) -> Result<Duration> {
    let mut nanos = 0;
    for task in fs::read_dir(format!("/proc/{pid}/task"))? {
        let stat = fs::read_to_string(task?.path().join("schedstat"))?;
        nanos += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    ensure!(nanos > 0, "this kernel keeps no scheduler statistics");
    Ok(Duration::from_nanos(nanos))
}

fn segments() -> Result<BTreeSet<OsString>> {
    let names = fs::read_dir("/dev/shm")?
        .flatten()
        .map(|entry| entry.file_name());
    Ok(names
        .filter(|name| name.to_string_lossy().starts_with("opweave-"))
        .collect())
}
