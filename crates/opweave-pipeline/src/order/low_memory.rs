//! V-Half and V-Min, from Qi et al., "Pipeline Parallelism with Controllable Memory".
//!
//! Every microbatch has the same block of time slots, one period after the one before. The sooner
//! a block ends, the less memory is held. Passes then move up into the idle slots that this leaves
//! at the start and at the end.

use super::Size;
use crate::{Action, Pass};

/// A rank has an F, an I and a W for each of its two stages.
const PERIOD: usize = 6;

/// V-Half: a pass takes two slots to reach the next rank on the way down, and one on the way up.
pub(super) fn half(size: Size) -> Vec<Vec<Action>> {
    let ranks = size.ranks;
    // Without a pause between the two directions, their passes would want the same slots.
    let pause = if ranks.is_multiple_of(2) { 3 } else { 0 };
    repeat(size, 2 * (ranks + 1).div_ceil(2), |rank| {
        let (down, up) = (2 * rank, 3 * ranks - rank - 2);
        [
            down,
            up,
            3 * ranks + pause + down - 1,
            3 * ranks + pause + up,
        ]
    })
}

/// V-Min: a pass takes one slot to reach the next rank.
pub(super) fn least(size: Size) -> Vec<Vec<Action>> {
    let ranks = size.ranks;
    let pause = if ranks.is_multiple_of(3) { 2 } else { 0 };
    repeat(size, 2 * (ranks + 2).div_ceil(3), |rank| {
        let (down, up) = (rank, 2 * ranks - rank - 1);
        [down, up, 2 * ranks + pause + down, 2 * ranks + pause + up]
    })
}

/// `block` gives a rank's slots for its two Fs and its two Is, in the order that they run.
fn repeat(size: Size, most_held: usize, block: impl Fn(usize) -> [usize; 4]) -> Vec<Vec<Action>> {
    let stages = 2 * size.ranks;
    let mut turns = Vec::new();
    for rank in 0..size.ranks {
        let mut slots = block(rank).to_vec();
        for input in [slots[2], slots[3]] {
            let is_free = |slot: &usize| slots.iter().all(|taken| taken % PERIOD != slot % PERIOD);
            slots.extend((input..input + PERIOD).find(is_free));
        }
        let last_forward = slots[1] + PERIOD * (size.microbatches - 1);
        let (down, up) = (rank, stages - 1 - rank);
        let passes = [Pass::Forward, Pass::Input, Pass::Weight]
            .map(|pass| [pass; 2])
            .concat();
        for ((first, stage), pass) in slots
            .into_iter()
            .zip([down, up, up, down, up, down])
            .zip(passes)
        {
            for microbatch in 0..size.microbatches {
                let slot = first + PERIOD * microbatch;
                // No F is left to need its memory, and other ranks wait for the Is.
                let can_wait = pass == Pass::Weight && slot > last_forward;
                turns.push(((can_wait, slot), rank, Action::new(stage, pass, microbatch)));
            }
        }
    }
    turns.sort_by_key(|&(turn, ..)| turn);

    let mut lanes = vec![Lane::default(); size.ranks];
    // When the latest pass of each microbatch ends, and each stage's I.
    let mut ends = vec![0; size.microbatches];
    let mut input_ends = vec![0; stages * size.microbatches];
    for (_, rank, action) in turns {
        let input_end = &mut input_ends[action.stage * size.microbatches + action.microbatch];
        if action.pass == Pass::Weight {
            lanes[rank].insert(action, *input_end, most_held);
        } else {
            let end = &mut ends[action.microbatch];
            *end = lanes[rank].insert(action, *end, most_held) + 1;
            *input_end = *end;
        }
    }
    let actions = |lane: Lane| lane.0.iter().map(|entry| entry.action).collect();
    lanes.into_iter().map(actions).collect()
}

/// One rank's passes, in order of time.
#[derive(Clone, Default)]
struct Lane(Vec<Entry>);

#[derive(Clone, Copy)]
struct Entry {
    action: Action,
    slot: usize,
    /// The live chunks after it.
    held: usize,
}

impl Lane {
    /// Takes the first idle slot from `ready` on that keeps `most_held`, and returns it.
    fn insert(&mut self, action: Action, ready: usize, most_held: usize) -> usize {
        let before = |place: usize| self.0[..place].last();
        let first_slot = |place| before(place).map_or(0, |entry| entry.slot + 1).max(ready);
        let held_at = |place| before(place).map_or(0, |entry| entry.held);
        let place = (0..self.0.len())
            .rev()
            .take_while(|&place| self.0[place].slot > ready)
            .take_while(|&place| action.pass != Pass::Forward || held_at(place) < most_held)
            .filter(|&place| first_slot(place) < self.0[place].slot)
            .last()
            .unwrap_or(self.0.len());
        let (slot, held) = (first_slot(place), held_at(place));
        self.0.insert(place, Entry { action, slot, held });
        for entry in &mut self.0[place..] {
            match action.pass {
                Pass::Forward => entry.held += 1,
                Pass::Weight => entry.held -= 1,
                _ => {}
            }
        }
        slot
    }
}
