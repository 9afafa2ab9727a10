//! Plays a workload under each chooser, and reports the waits.

use std::ops::Range;

use anyhow::{Context, Result};
use opweave_bench::{Report, Target};
use opweave_select::{Order, Select};
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use crate::fleet::Fleet;
use crate::workload::{Job, WARM_UP, Workload};

const LOADS: [f64; 5] = [0.5, 0.7, 0.8, 0.9, 0.95];
/// The targets are for loads from here up.
const HIGH_LOAD: f64 = 0.9;

#[derive(Clone, Copy)]
enum Chooser {
    FirstMatch,
    Random,
    FreeCapacity,
    Soonest,
    AllKnowing,
    /// A copy goes to every queue that fits, and the first to start stays, as in MultiKueue.
    Everywhere,
}

/// In minutes.
struct Waits {
    mean: f64,
    p95: f64,
}

#[allow(clippy::print_stdout)]
pub(crate) fn report(seeds: Range<u64>) -> Result<()> {
    println!("\n### Simulated wait in minutes: mean (95th percentile), seeds {seeds:?}\n");
    println!(
        "| Load | first match | random | free-capacity | soonest | all-knowing | everywhere |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    let mut high = Vec::new();
    for load in LOADS {
        let workloads: Vec<_> = seeds.clone().map(|s| Workload::new(s, load)).collect();
        let under = |chooser| waits(&workloads, chooser, |_| true);
        let row = [
            under(Chooser::FirstMatch)?,
            under(Chooser::Random)?,
            under(Chooser::FreeCapacity)?,
            under(Chooser::Soonest)?,
            under(Chooser::AllKnowing)?,
            under(Chooser::Everywhere)?,
        ];
        let cells = row
            .each_ref()
            .map(|w| format!("{:.1} ({:.0})", w.mean, w.p95));
        println!("| {:.0}% | {} |", load * 100.0, cells.join(" | "));
        if load >= HIGH_LOAD {
            high.push((load, row.map(|waits| waits.mean)));
        }
    }
    println!("\n### The same with GPU and CPU jobs together\n");
    println!("| Load | GPU jobs: soonest | everywhere | CPU jobs: soonest | everywhere |");
    println!("| --- | --- | --- | --- | --- |");
    for load in LOADS {
        let workloads: Vec<_> = seeds.clone().map(|s| Workload::mixed(s, load)).collect();
        let mut cells = Vec::new();
        for has_gpus in [true, false] {
            for chooser in [Chooser::Soonest, Chooser::Everywhere] {
                let waits = waits(&workloads, chooser, |job| (job.gpus > 0) == has_gpus)?;
                cells.push(format!("{:.1} ({:.0})", waits.mean, waits.p95));
            }
        }
        println!("| {:.0}% | {} |", load * 100.0, cells.join(" | "));
    }
    let report = Report::new("`soonest` at high load");
    for (load, [_, _, free, soonest, knowing, _]) in high {
        let measure = format!("Mean wait at {:.0}% load", load * 100.0);
        let (free, knowing) = (("free-capacity", free), ("all-knowing", knowing));
        report.beside(&measure, "min", soonest, free, Target::TimesFaster(2.0));
        report.beside(&measure, "min", soonest, knowing, Target::Within(1.25));
    }
    Ok(())
}

fn waits(workloads: &[Workload], chooser: Chooser, counts: impl Fn(&Job) -> bool) -> Result<Waits> {
    let mut all = Vec::new();
    for workload in workloads {
        let waits = workload
            .jobs
            .iter()
            .zip(play(workload, chooser)?)
            .skip(WARM_UP);
        all.extend(waits.filter(|(job, _)| counts(job)).map(|(_, wait)| wait));
    }
    all.sort_unstable();
    Ok(Waits {
        mean: all.iter().sum::<u64>() as f64 / all.len() as f64 / 60.0,
        p95: all[all.len() * 95 / 100] as f64 / 60.0,
    })
}

/// Each job's wait, in seconds.
fn play(workload: &Workload, chooser: Chooser) -> Result<Vec<u64>> {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut fleet = Fleet::new(workload);
    let mut waits = vec![None; workload.jobs.len()];
    let mut started = |job: usize, time| waits[job] = Some(time - workload.jobs[job].arrives);
    for (index, job) in workload.jobs.iter().enumerate() {
        fleet.run_until(job.arrives, &mut started);
        let need = job.need();
        let order = match chooser {
            Chooser::FirstMatch | Chooser::Random | Chooser::Everywhere => Order::Name,
            Chooser::FreeCapacity => Order::FreeCapacity,
            Chooser::Soonest | Chooser::AllKnowing => Order::Soonest(need.clone()),
        };
        let direction = order.best_first();
        let ranked = fleet.snapshot().filter_resource(&need);
        let ranked = ranked.order_by(order, direction);
        let ranked = ranked.iter().map(|queue| queue.name.parse());
        let ranked: Vec<usize> = ranked.collect::<Result<_, _>>()?;
        let queue = match chooser {
            Chooser::Random => ranked.choose(&mut rng).copied(),
            Chooser::AllKnowing => earliest(&fleet, index, job.arrives, &ranked),
            _ => ranked.first().copied(),
        };
        let queues = match chooser {
            Chooser::Everywhere => &ranked[..],
            _ => &[queue.context("no queue fits")?],
        };
        fleet.submit(index, queues, &mut started);
    }
    fleet.run_until(u64::MAX, &mut started);
    let waits: Option<_> = waits.into_iter().collect();
    waits.context("a job never started")
}

/// The queue where `job` really would start first; of several, the first in `ranked`.
fn earliest(fleet: &Fleet<'_>, job: usize, now: u64, ranked: &[usize]) -> Option<usize> {
    let (mut best, mut limit) = (None, u64::MAX);
    for &queue in ranked {
        match fleet.foresee(job, queue, limit) {
            Some(start) if start == now => return Some(queue),
            Some(start) => (best, limit) = (Some(queue), start - 1),
            None => {}
        }
    }
    best
}
