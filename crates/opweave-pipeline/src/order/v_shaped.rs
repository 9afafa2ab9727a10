//! Schedules whose stages go down the ranks and back up: rank `r` holds stage `r` and its mirror
//! image, so the rank that holds activations longest also holds those that are freed soonest.

use std::collections::VecDeque;

use super::Size;
use crate::{Action, Pass};

/// ZB-V: every backward pass is split, and the steady state repeats F, I, W on each leg in turn.
pub(super) fn zero_bubble(size: Size, rank: usize) -> Vec<Action> {
    use Step::{Forward, Input, Weight};
    let (below, full) = (size.ranks - rank, size.microbatches.max(2 * size.ranks - 1));
    let up_leg = [Forward(UP), Input(UP), Weight];
    let both_legs = [[Forward(DOWN), Input(DOWN), Weight], up_leg].concat();
    let phases: [Phase; _] = [
        // Forwards fill the time until the first microbatch comes back up the V.
        (2 * below - 1, &[Forward(DOWN)]),
        (rank, &[Forward(UP), Forward(DOWN)]),
        (below, &up_leg),
        (full - size.ranks, &both_legs),
        // Input passes go first, since other ranks wait for them.
        (rank, &[Input(DOWN), Input(UP)]),
        (below, &[Input(DOWN), Weight]),
        (2 * rank, &[Weight]),
    ];
    expand(size, rank, &phases)
}

/// DualPipeV: the steady state pairs a forward on one leg with a whole backward on the other.
/// Backward passes are split only while the pipeline fills and drains.
pub(super) fn dual_pipe(size: Size, rank: usize) -> Vec<Action> {
    use Step::{Backward, Forward, Input, Weight};
    let (later, full) = (size.ranks - rank - 1, size.microbatches.max(2 * size.ranks));
    let (pairs, odd) = (rank.div_ceil(2), (rank + 1) % 2);
    let phases: [Phase; _] = [
        (2 * later, &[Forward(DOWN)]),
        (rank + 1, &[Forward(DOWN), Forward(UP)]),
        (later, &[Input(UP), Weight, Forward(UP)]),
        (
            full - size.ranks - later,
            &[Forward(DOWN), Backward(UP), Forward(UP), Backward(DOWN)],
        ),
        (later, &[Backward(UP), Forward(UP), Backward(DOWN)]),
        // The legs take turns, with whole backward passes for the first half of them.
        (pairs, &[Backward(UP), Backward(DOWN)]),
        (odd, &[Backward(UP), Input(DOWN)]),
        (pairs, &[Input(UP), Input(DOWN)]),
        (later, &[Weight, Input(DOWN)]),
        (rank + 1, &[Weight]),
    ];
    expand(size, rank, &phases)
}

/// The rank's two chunks: on the way down the V, and on the way up.
const DOWN: usize = 0;
const UP: usize = 1;

/// A pass over a leg's next microbatch. `Weight` finishes the oldest `Input` of either leg.
#[derive(Clone, Copy)]
enum Step {
    Forward(usize),
    Backward(usize),
    Input(usize),
    Weight,
}

/// How often to repeat some steps.
type Phase<'a> = (usize, &'a [Step]);

/// Numbers the steps, and drops those past the last microbatch. The patterns need enough
/// microbatches to fill the V; leaving some out of a runnable order keeps it runnable.
fn expand(size: Size, rank: usize, phases: &[Phase<'_>]) -> Vec<Action> {
    let mut numbering = Numbering {
        stages: [rank, 2 * size.ranks - 1 - rank],
        microbatches: size.microbatches,
        ..Numbering::default()
    };
    let mut order = Vec::new();
    for &(mut times, steps) in phases {
        while times > 0 {
            let before = order.len();
            order.extend(steps.iter().filter_map(|&step| numbering.take(step)));
            times -= 1;
            if order.len() == before {
                times -= numbering.skip(steps, times);
            }
        }
    }
    order
}

#[derive(Default)]
struct Numbering {
    stages: [usize; 2],
    microbatches: usize,
    /// Each leg's next microbatch.
    forwards: [usize; 2],
    backwards: [usize; 2],
    /// How many `Input` and `Weight` steps there have been, the dropped ones too.
    inputs: usize,
    weights: usize,
    /// The weight passes that are owed, each with the number of the `Weight` step that makes it.
    put_off: VecDeque<(usize, Action)>,
}

impl Numbering {
    /// The step's action, unless it is dropped.
    fn take(&mut self, step: Step) -> Option<Action> {
        let next = |counts: &mut [usize; 2], leg: usize, pass| {
            counts[leg] += 1;
            Some(Action::new(self.stages[leg], pass, counts[leg] - 1))
                .filter(|action| action.microbatch < self.microbatches)
        };
        match step {
            Step::Forward(leg) => next(&mut self.forwards, leg, Pass::Forward),
            Step::Backward(leg) => next(&mut self.backwards, leg, Pass::Backward),
            Step::Input(leg) => {
                self.inputs += 1;
                let action = next(&mut self.backwards, leg, Pass::Input)?;
                self.put_off
                    .push_back((self.inputs, action.with_pass(Pass::Weight)));
                Some(action)
            }
            Step::Weight => {
                self.weights += 1;
                let due = self
                    .put_off
                    .pop_front_if(|(number, _)| *number == self.weights);
                due.map(|(_, action)| action)
            }
        }
    }

    /// Passes over at most `times` repeats of steps whose legs have run out of microbatches, up
    /// to the next weight pass, and says how many. Else a deep, narrow V would take quadratic time.
    fn skip(&mut self, steps: &[Step], times: usize) -> usize {
        let count = |kind: fn(&&Step) -> bool| steps.iter().filter(kind).count();
        let inputs = count(|step| matches!(step, Step::Input(_)));
        let weights = count(|step| matches!(step, Step::Weight));
        let until_due = self
            .put_off
            .front()
            .and_then(|(number, _)| (number - self.weights - 1).checked_div(weights));
        let skipped = until_due.map_or(times, |repeats| repeats.min(times));
        self.inputs += skipped * inputs;
        self.weights += skipped * weights;
        skipped
    }
}
