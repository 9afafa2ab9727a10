//! Searches for a block: time slots for one copy of a repeating piece, such that each further copy
//! can follow one period later without two steps wanting one actor at once.
//!
//! Under a tight memory limit, list scheduling lets early copies take memory that later steps then
//! wait for. A block holds the same memory in every period, so it is judged without playing it.
//! Each step counts as one slot here; the real costs come in when the copies are packed.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use super::construct::turn_round;
use super::pack::pack;
use super::{fit, repeats};
use crate::search::{Problem, Random, Solution, later};

/// A period's slots are the bits of a `u64`.
const LONGEST_PERIOD: usize = 64;

/// A step that waits for another actor is delayed by fewer slots than this.
const LEG_DELAYS: usize = 3;

/// How many blocks are tried for one period, and how many of those that fit are packed.
const MOST_TRIED: usize = 40_000;
const MOST_PACKED: usize = 64;

/// The shortest sequence that some block gives. `budget` is in visits to a step or an edge.
pub(super) fn search(problem: &Problem, budget: f64) -> Option<Solution> {
    if problem.limit.is_infinite() || budget < 16.0 * problem.size() as f64 {
        return None;
    }
    let copies = repeats::find(problem)?;
    let piece = Piece::new(problem, &copies[0]);
    let mut tries_left = (budget / piece.steps.len() as f64) as usize;
    // A longer period leaves actors idle, and holds less.
    let (period, mut blocks) = (piece.busiest..=LONGEST_PERIOD).find_map(|period| {
        let blocks = piece.blocks(period, &mut tries_left);
        (!blocks.is_empty()).then_some((period, blocks))
    })?;
    blocks.sort_by_cached_key(|slots| (slots.iter().copied().max(), slots.iter().sum::<usize>()));
    let packed = (budget / (8.0 * problem.size() as f64)) as usize;
    let reversed = problem.reversed();
    (blocks.iter().take(packed.min(MOST_PACKED)))
        .map(|slots| unroll(problem, &copies, slots, period))
        .filter(|sequence| {
            fit::peaks(problem, sequence)
                .iter()
                .all(|&peak| peak <= problem.limit)
        })
        .map(|sequence| tighten(problem, &reversed, sequence))
        .min_by(|one, other| one.makespan.total_cmp(&other.makespan))
}

/// One copy. A path through it has *legs*, which go from actor to actor, and *turns* between them,
/// where it stays on one actor. A block is given by a delay for each leg and each turn.
struct Piece<'a> {
    problem: &'a Problem,
    steps: Vec<Step>,
    /// For each delay, whether it is a turn's.
    is_turn: Vec<bool>,
    /// The most steps that one actor has.
    busiest: usize,
}

struct Step {
    /// Its number in the problem, and its place in the copy.
    number: usize,
    place: usize,
    /// The places of the steps that it waits for.
    before: Vec<usize>,
    /// Which delay it takes. A step that none waits for, or that waits for none, has no delay.
    delay: Option<usize>,
}

impl<'a> Piece<'a> {
    fn new(problem: &'a Problem, copy: &[u32]) -> Self {
        let places: HashMap<u32, usize> = copy.iter().copied().zip(0..).collect();
        let actor = |step: u32| problem.usages[step as usize][0].actor;
        let (mut delays, mut is_turn) = (HashMap::new(), Vec::new());
        let mut loads = vec![0; problem.actors()];
        // The steps and the turns on the longest path to each step.
        let mut paths: Vec<(usize, usize)> = Vec::new();
        let (mut steps, mut last) = (Vec::new(), Vec::new());
        for (place, &step) in copy.iter().enumerate() {
            let number = step as usize;
            for usage in &problem.usages[number] {
                loads[usage.actor as usize] += 1;
            }
            let before = problem.before[number].iter();
            let before = Vec::from_iter(before.filter_map(|edge| places.get(&edge.step).copied()));
            let deepest = before.iter().copied().max_by_key(|&other| paths[other]);
            let turns = deepest.is_some_and(|other| actor(copy[other]) == actor(step));
            let (depth, leg) = deepest.map_or((0, 0), |other| paths[other]);
            paths.push((depth + 1, leg + usize::from(turns)));
            let is_needed = problem.after[number]
                .iter()
                .any(|edge| places.contains_key(&edge.step));
            let delay = deepest.filter(|_| is_needed).map(|_| {
                *delays.entry((leg, turns)).or_insert_with(|| {
                    is_turn.push(turns);
                    is_turn.len() - 1
                })
            });
            // The steps that others wait for choose their slots first.
            let list = if is_needed { &mut steps } else { &mut last };
            list.push(Step {
                number,
                place,
                before,
                delay,
            });
        }
        steps.append(&mut last);
        Self {
            problem,
            steps,
            is_turn,
            busiest: loads.into_iter().fold(1, usize::max),
        }
    }

    /// The blocks that keep the memory limit: of all choices of delays, or of a sample if they are many.
    fn blocks(&self, period: usize, tries_left: &mut usize) -> Vec<Vec<usize>> {
        let range = |&is_turn: &bool| if is_turn { period } else { LEG_DELAYS };
        let choices = self
            .is_turn
            .iter()
            .map(range)
            .fold(1, usize::saturating_mul);
        let tries = choices.min(MOST_TRIED).min(*tries_left);
        *tries_left -= tries;
        let mut random = Random::new();
        let (mut blocks, mut seen) = (Vec::new(), HashSet::new());
        for mut choice in 0..tries {
            let delays = self.is_turn.iter().map(range).map(|range| {
                if tries < choices {
                    // The smaller of two, since short delays hold less.
                    let mut draw = || (random.bits() % range as u64) as usize;
                    return draw().min(draw());
                }
                let delay = choice % range;
                choice /= range;
                delay
            });
            let slots = self.slots(&Vec::from_iter(delays), period);
            if self.fits(&slots, period) && seen.insert(slots.clone()) {
                blocks.push(slots);
            }
        }
        blocks
    }

    /// Each step takes the first slot after its delay that is free in every period.
    fn slots(&self, delays: &[usize], period: usize) -> Vec<usize> {
        let mut taken = vec![0_u64; self.problem.actors()];
        let mut slots = vec![0; self.steps.len()];
        for step in &self.steps {
            let actors = self.problem.usages[step.number]
                .iter()
                .map(|usage| usage.actor as usize);
            let busy = actors.clone().fold(0, |busy, actor| busy | taken[actor]);
            let ready = step
                .before
                .iter()
                .map(|&other| slots[other] + 1)
                .max()
                .unwrap_or(0);
            let first = ready + step.delay.map_or(0, |delay| delays[delay]);
            // Only a collective can find none. It then shares a slot, which packing undoes.
            let slot = (first..first + period).find(|slot| busy >> (slot % period) & 1 == 0);
            slots[step.place] = slot.unwrap_or(first);
            actors.for_each(|actor| taken[actor] |= 1 << (slots[step.place] % period));
        }
        slots
    }

    /// Whether endless copies keep the memory limit.
    fn fits(&self, slots: &[usize], period: usize) -> bool {
        // For each actor: what it holds as a period begins, and then what each slot adds.
        let mut changes = vec![0.0; self.problem.actors() * (period + 1)];
        for step in &self.steps {
            let slot = slots[step.place];
            for usage in &self.problem.usages[step.number] {
                let row = usage.actor as usize * (period + 1);
                changes[row] -= usage.memory * (slot / period) as f64;
                changes[row + 1 + slot % period] += usage.memory;
            }
        }
        changes.chunks(period + 1).all(|changes| {
            let add = |(held, peak), change: &f64| (held + change, later(peak, held + change));
            changes.iter().fold((0.0, 0.0), add).1 <= self.problem.limit
        })
    }
}

/// All steps by their slots. One that is in no copy runs as soon as it can.
fn unroll(problem: &Problem, copies: &[Vec<u32>], slots: &[usize], period: usize) -> Vec<u32> {
    let mut times = vec![0; problem.len()];
    for (number, copy) in copies.iter().enumerate() {
        for (&step, slot) in copy.iter().zip(slots) {
            times[step as usize] = slot + number * period;
        }
    }
    let mut missing = Vec::from_iter((0..problem.len()).map(|step| problem.before[step].len()));
    let first = (0..problem.len()).filter(|&step| missing[step] == 0);
    let mut ready = BinaryHeap::from_iter(first.map(|step| Reverse((times[step], step))));
    let mut sequence = Vec::with_capacity(problem.len());
    while let Some(Reverse((_, step))) = ready.pop() {
        sequence.push(step as u32);
        for next in problem.after[step].iter().map(|edge| edge.step as usize) {
            missing[next] -= 1;
            if missing[next] == 0 {
                ready.push(Reverse((times[next], next)));
            }
        }
    }
    sequence
}

/// Fills the idle time at the start and at the end, by packing in each direction in turn.
fn tighten(problem: &Problem, reversed: &Problem, sequence: Vec<u32>) -> Solution {
    let mut best = pack(problem, sequence);
    loop {
        let turned = pack(reversed, turn_round(problem, best.sequence.clone()));
        let packed = pack(problem, turn_round(reversed, turned.sequence));
        if packed.makespan >= best.makespan * (1.0 - 1e-4) {
            return best;
        }
        best = packed;
    }
}
