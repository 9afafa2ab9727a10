//! A makespan that no order can beat.
//!
//! It takes each actor alone: the best that it could do if its tasks could be interrupted, or its work
//! and the idle time that the memory limit forces at the start and the end. So it is loose where
//! memory throttles the whole run, and where many `nccl` transfers block.

use std::collections::BinaryHeap;

use ordered_float::OrderedFloat;

use super::{Problem, later};
use crate::lists::Lists;

/// A step as one actor sees it.
#[derive(Clone, Copy, Default)]
struct Job {
    /// The least time before it starts, and after it ends.
    head: f64,
    tail: f64,
    cost: f64,
    memory: f64,
}

/// Takes each actor alone, as if all others were never busy. Steps are numbered along the edges.
pub(crate) fn lower_bound(problem: &Problem) -> f64 {
    let steps: Vec<u32> = (0..problem.len() as u32).collect();
    let reversed = problem.reversed();
    let (ends, tails) = (
        problem.earliest_ends(steps.iter()),
        reversed.earliest_ends(steps.iter().rev()),
    );
    let jobs_of = |step: usize| {
        let (head, tail) = (problem.release(step, &ends), reversed.release(step, &tails));
        let job = move |memory| Job {
            head,
            tail,
            cost: problem.cost[step],
            memory,
        };
        problem.usages[step]
            .iter()
            .map(move |usage| (usage.actor as usize, job(usage.memory)))
    };
    let jobs = Lists::grouped(problem.actors(), (0..problem.len()).flat_map(jobs_of));
    let bound = |actor| {
        later(
            interruptible(&jobs[actor]),
            starved(&jobs[actor], problem.limit),
        )
    };
    let bound = (0..problem.actors()).map(bound).fold(0.0, later);
    let mut times = problem
        .cost
        .iter()
        .chain(problem.before.items().iter().map(|edge| &edge.lag));
    // Whole costs give a whole makespan. The margin keeps rounding from raising the bound by one.
    if times.all(|time| time.fract() == 0.0) {
        (bound * (1.0 - 1e-12)).ceil()
    } else {
        bound
    }
}

/// The best makespan if jobs could be interrupted: always work on the longest tail (Jackson's rule).
fn interruptible(jobs: &[Job]) -> f64 {
    let mut jobs = jobs.to_vec();
    jobs.sort_by(|one, other| one.head.total_cmp(&other.head));
    let mut waiting = BinaryHeap::new();
    let (mut now, mut bound) = (0.0, 0.0);
    for (index, job) in jobs.iter().enumerate() {
        now = later(now, job.head);
        waiting.push((OrderedFloat(job.tail), OrderedFloat(job.cost)));
        let next_head = jobs.get(index + 1).map_or(f64::INFINITY, |next| next.head);
        while let Some((tail, left)) = waiting.pop() {
            if now + left.0 > next_head {
                waiting.push((tail, OrderedFloat(left.0 - later(next_head - now, 0.0))));
                break;
            }
            now += left.0;
            bound = later(bound, now + tail.0);
        }
    }
    bound
}

/// An actor's work, plus the time for which the memory limit keeps it idle. Until it first frees
/// memory it can run only what fits, and after it last takes memory only what frees that much.
fn starved(jobs: &[Job], limit: f64) -> f64 {
    let taken: f64 = jobs.iter().map(|job| later(job.memory, 0.0)).sum();
    if taken <= limit {
        return 0.0;
    }
    // So some free comes before some take, and the two idle times do not overlap.
    let kept: f64 = jobs.iter().map(|job| job.memory).sum();
    let mirrored: Vec<_> = jobs
        .iter()
        .map(|job| Job {
            head: job.tail,
            memory: -job.memory,
            ..*job
        })
        .collect();
    jobs.iter().map(|job| job.cost).sum::<f64>()
        + idle_at_start(jobs, limit)
        + idle_at_start(&mirrored, limit - kept)
}

fn idle_at_start(jobs: &[Job], mut room: f64) -> f64 {
    let first_free = jobs
        .iter()
        .filter(|job| job.memory < 0.0)
        .map(|job| job.head)
        .reduce(f64::min);
    // The most work that fits in `room`, if jobs could be split.
    let mut work: f64 = jobs
        .iter()
        .filter(|job| job.memory == 0.0)
        .map(|job| job.cost)
        .sum();
    let mut takers: Vec<_> = jobs.iter().filter(|job| job.memory > 0.0).collect();
    takers.sort_by(|one, other| (other.cost / other.memory).total_cmp(&(one.cost / one.memory)));
    for job in takers {
        work += job.cost * (room / job.memory).clamp(0.0, 1.0);
        room -= job.memory;
    }
    let first_job = jobs.iter().map(|job| job.head).reduce(f64::min);
    later(first_free.unwrap_or(0.0) - work, first_job.unwrap_or(0.0))
}
