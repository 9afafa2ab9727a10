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
    let legs = [UP, DOWN]
        .into_iter()
        .cycle()
        .take(2 * (rank + 1))
        .enumerate();
    let drain: Vec<_> = legs
        .map(|(i, leg)| if i <= rank { Backward(leg) } else { Input(leg) })
        .collect();
    let phases: [Phase; _] = [
        (2 * later, &[Forward(DOWN)]),
        (rank + 1, &[Forward(DOWN), Forward(UP)]),
        (later, &[Input(UP), Weight, Forward(UP)]),
        (
            full - size.ranks - later,
            &[Forward(DOWN), Backward(UP), Forward(UP), Backward(DOWN)],
        ),
        (later, &[Backward(UP), Forward(UP), Backward(DOWN)]),
        (1, &drain),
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
    let stages = [rank, 2 * size.ranks - 1 - rank];
    let (mut forwards, mut backwards) = ([0, 0], [0, 0]);
    let next = |counts: &mut [usize; 2], leg: usize, pass| {
        counts[leg] += 1;
        Action::new(stages[leg], pass, counts[leg] - 1)
    };
    let mut put_off = VecDeque::new();
    let steps = phases
        .iter()
        .flat_map(|&(times, steps)| std::iter::repeat_n(steps, times).flatten());
    let actions = steps.filter_map(|&step| match step {
        Step::Forward(leg) => Some(next(&mut forwards, leg, Pass::Forward)),
        Step::Backward(leg) => Some(next(&mut backwards, leg, Pass::Backward)),
        Step::Input(leg) => {
            let action = next(&mut backwards, leg, Pass::Input);
            put_off.push_back(action.with_pass(Pass::Weight));
            Some(action)
        }
        Step::Weight => put_off.pop_front(),
    });
    actions
        .filter(|action| action.microbatch < size.microbatches)
        .collect()
}
