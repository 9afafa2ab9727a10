//! Finds some sequence that keeps the memory limit, however slow.
//!
//! The question is NP-complete. A step that takes no memory can always run as soon as it is
//! ready, so only the order of the others is in doubt. A few depth-first orders settle pipelines
//! of any size; a bounded backtracking search settles small graphs of any shape.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::no_fit::NoFit;
use super::run::{DONE, Run};
use crate::search::{Problem, Random, later};

/// Returns one or more sequences that fit, the most frugal first.
pub(super) fn fit(
    problem: &Problem,
    budget: f64,
    random: &mut Random,
) -> Result<Vec<Vec<u32>>, NoFit> {
    let listed: Vec<u32> = (0..problem.len() as u32).collect();
    let depths = depths(problem);
    let mut deep_first = listed.clone();
    deep_first.sort_by_key(|&step| Reverse(depths[step as usize]));
    let mut frees_first = listed.clone();
    frees_first.sort_by_key(|&step| {
        (
            problem.usages[step as usize]
                .iter()
                .all(|usage| usage.memory >= 0.0),
            depths[step as usize],
        )
    });

    let mut tries = Vec::new();
    for goals in [listed, deep_first, frees_first] {
        let sequence = depth_first(problem, &goals);
        if tries.iter().all(|(_, other)| *other != sequence) {
            tries.push((peaks(problem, &sequence), sequence));
        }
    }
    let highest = |peaks: &[f64]| peaks.iter().copied().fold(0.0, later);
    tries.sort_by_key(|(peaks, _)| {
        (
            highest(peaks).to_bits(),
            peaks.iter().sum::<f64>().to_bits(),
        )
    });
    let (peaks, frugal) = tries[0].clone();
    tries.retain(|(peaks, _)| highest(peaks) <= problem.limit);
    if !tries.is_empty() {
        return Ok(tries.into_iter().map(|(_, sequence)| sequence).collect());
    }
    let peak = highest(&peaks);
    let actor = peaks.iter().position(|&other| other == peak).unwrap_or(0);
    let keeps_too_much = problem
        .reversed()
        .held
        .iter()
        .any(|&kept| kept > problem.limit);
    let found = if keeps_too_much {
        Err(true)
    } else {
        backtrack(problem, frugal, budget, random)
    };
    found
        .map(|sequence| vec![sequence])
        .map_err(|proven| NoFit {
            proven,
            peak,
            actor,
        })
}

/// The most that each actor holds.
pub(super) fn peaks(problem: &Problem, sequence: &[u32]) -> Vec<f64> {
    let (mut held, mut peaks) = (problem.held.clone(), problem.held.clone());
    for usage in sequence
        .iter()
        .flat_map(|&step| &problem.usages[step as usize])
    {
        let actor = usage.actor as usize;
        held[actor] += usage.memory;
        peaks[actor] = later(peaks[actor], held[actor]);
    }
    peaks
}

/// The most edges on any path to each step.
fn depths(problem: &Problem) -> Vec<u32> {
    let mut depths = vec![0; problem.len()];
    for step in 0..problem.len() {
        depths[step] = problem.before[step]
            .iter()
            .map(|edge| depths[edge.step as usize] + 1)
            .max()
            .unwrap_or(0);
    }
    depths
}

/// Reaches each goal in turn, running no step that takes memory unless the goal needs it.
fn depth_first(problem: &Problem, goals: &[u32]) -> Vec<u32> {
    let mut run = Run::new(problem, goals);
    let mut stack: Vec<_> = goals.iter().rev().map(|&goal| goal as usize).collect();
    while let Some(&step) = stack.last() {
        if run.missing[step] == DONE {
            stack.pop();
        } else if run.missing[step] == 0 {
            run.take(step);
        } else {
            stack.extend(
                problem.before[step]
                    .iter()
                    .rev()
                    .map(|edge| edge.step as usize),
            );
        }
    }
    run.sequence
}

/// Tries every order, starting from `guide`. The budget is shared among several starts, since an
/// early mistake can take very long to undo. The error says whether every order was ruled out.
fn backtrack(
    problem: &Problem,
    mut guide: Vec<u32>,
    budget: f64,
    random: &mut Random,
) -> Result<Vec<u32>, bool> {
    const STARTS: usize = 32;
    const MOST_DEAD_ENDS: usize = 1 << 20;
    let keys: Vec<_> = (0..problem.len())
        .map(|_| u128::from(random.bits()) << 64 | u128::from(random.bits()))
        .collect();
    // Sets of steps from which there is no way on, by the xor of their keys.
    let mut dead_ends = HashSet::new();
    let share = (budget / STARTS as f64).max(4.0 * problem.size() as f64);
    for _ in 0..(budget / share).ceil() as usize {
        let mut run = Run::new(problem, &guide);
        // For each choice made: the length of the sequence and its key before it, and its rank.
        let mut choices: Vec<(usize, u128, u32)> = Vec::new();
        let (mut key, mut from_rank) = (0, 0);
        while (run.work as f64) < share {
            if run.sequence.len() == problem.len() {
                return Ok(run.sequence);
            }
            if let Some(rank) = run.next_that_fits(from_rank) {
                choices.push((run.sequence.len(), key, rank));
                let step = guide[rank as usize] as usize;
                run.take(step);
                key ^= keys[step];
                from_rank = if dead_ends.contains(&key) {
                    u32::MAX
                } else {
                    0
                };
            } else {
                if dead_ends.len() < MOST_DEAD_ENDS {
                    dead_ends.insert(key);
                }
                let (length, earlier_key, rank) = choices.pop().ok_or(true)?;
                run.undo_to(length);
                (key, from_rank) = (earlier_key, rank + 1);
            }
        }
        let mut goals = guide.clone();
        goals.sort_by_cached_key(|_| random.bits());
        guide = depth_first(problem, &goals);
    }
    Err(false)
}
