//! Builds fast sequences by list scheduling, forwards and backwards in turn.
//!
//! A schedule of the reversed problem says how long before the end each step has to start, with
//! the competition for actors and memory counted in. That is a better measure of urgency than
//! the longest path, so each pass gives the next its priorities.

use super::dispatch::dispatch;
use super::pack::pack;
use crate::search::{Problem, Random, Solution};

/// The most passes in one round.
const PASSES: usize = 6;

/// Each of `fitting` keeps the memory limit. `judge` sees each round's result, and says whether
/// to stop.
pub(super) fn construct(
    problem: &Problem,
    fitting: &[Vec<u32>],
    budget: f64,
    random: &mut Random,
    mut judge: impl FnMut(Solution) -> bool,
) {
    let sides = [problem, &problem.reversed()];
    let mut passes_left = ((budget / problem.size() as f64) as usize).max(2);
    // A small problem has few different outcomes, and local search is quick to do the rest.
    for number in 0..problem.len() {
        let round = Round::new(number, fitting, random);
        if passes_left == 0
            || round
                .run(sides, &mut passes_left, random)
                .is_some_and(&mut judge)
        {
            return;
        }
    }
}

struct Round {
    /// A sequence that fits, forwards and backwards.
    fitting: [Vec<u32>; 2],
    /// 0 to make the first pass forwards, 1 backwards.
    first: usize,
    /// Whether the first priorities come from packing the fitting sequence, which keeps what
    /// belongs together close. If not, they come from the longest path.
    packed: bool,
    patience: f64,
    /// How far the first priorities are shaken, in mean costs.
    noise: f64,
}

impl Round {
    /// The first rounds go through every combination, the most promising first. Later ones add chance.
    fn new(number: usize, fitting: &[Vec<u32>], random: &mut Random) -> Self {
        let (combination, lap) = (number % 8, number / 8);
        let forwards = fitting[lap % fitting.len()].clone();
        let by_chance = lap >= fitting.len();
        Self {
            fitting: [forwards.clone(), forwards.into_iter().rev().collect()],
            first: 1 - combination % 2,
            packed: combination < 4 || by_chance && combination < 6,
            patience: if by_chance {
                random.fraction()
            } else {
                [1.0, 0.0][combination / 2 % 2]
            },
            noise: if by_chance {
                3.0 * random.fraction()
            } else {
                0.0
            },
        }
    }

    fn run(
        &self,
        sides: [&Problem; 2],
        passes_left: &mut usize,
        random: &mut Random,
    ) -> Option<Solution> {
        let mut urgency = self.first_urgency(sides[1 - self.first], random);
        let mut best: Option<Solution> = None;
        let mut stale = 0;
        for turn in (self.first..)
            .map(|turn| turn % 2)
            .take(PASSES.min(*passes_left))
        {
            *passes_left -= 1;
            let (side, other) = (sides[turn], sides[1 - turn]);
            let Some(sequence) = dispatch(side, &self.fitting[turn], &urgency, self.patience)
            else {
                break;
            };
            let turned = pack(other, turn_round(side, sequence));
            let mut packed = pack(side, turn_round(other, turned.sequence));
            urgency = side.ends(&packed.sequence);
            if best
                .as_ref()
                .is_none_or(|best| packed.makespan < best.makespan)
            {
                if turn == 1 {
                    packed.sequence.reverse();
                }
                (best, stale) = (Some(packed), 0);
            } else {
                stale += 1;
            }
            if stale == 2 {
                break;
            }
        }
        best
    }

    /// `other` runs the other way than the first pass.
    fn first_urgency(&self, other: &Problem, random: &mut Random) -> Vec<f64> {
        let fitting = &self.fitting[1 - self.first];
        let mut urgency = if self.packed {
            other.ends(&pack(other, fitting.clone()).sequence)
        } else {
            other.earliest_ends(fitting.iter())
        };
        let noise = self.noise * other.mean_cost();
        urgency
            .iter_mut()
            .for_each(|urgency| *urgency += noise * random.fraction());
        urgency
    }
}

/// The sequence for the reversed problem, latest end first.
pub(super) fn turn_round(problem: &Problem, mut sequence: Vec<u32>) -> Vec<u32> {
    let ends = problem.ends(&sequence);
    sequence.sort_by_key(|&step| ends[step as usize].to_bits());
    sequence.reverse();
    sequence
}
