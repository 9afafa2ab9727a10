//! Schedules whose stages go round the ranks: rank `r` holds stages `r`, `r + ranks`, and so on.
//! With one chunk per rank they are the plain pipelines.

use std::collections::VecDeque;
use std::iter::once;
use std::ops::Range;

use super::Size;
use crate::{Action, Pass};

/// GPipe: every forward, then every backward.
pub(super) fn gpipe(size: Size, rank: usize) -> Vec<Action> {
    let (forwards, backwards) = passes(size, rank, once(0..size.microbatches));
    [forwards, backwards].concat()
}

/// Breadth first: a chunk sees every microbatch before the next chunk sees any, and the backward
/// passes mirror the forward ones.
pub(super) fn breadth_first(size: Size, rank: usize) -> Vec<Action> {
    let (forwards, _) = passes(size, rank, once(0..size.microbatches));
    let backwards = forwards
        .iter()
        .rev()
        .map(|action| action.with_pass(Pass::Backward));
    forwards.iter().copied().chain(backwards).collect()
}

/// 1F1B: after a warm-up, forwards and backwards take turns.
pub(super) fn alternating(size: Size, rank: usize) -> Vec<Action> {
    // Interleaved, a rank runs two microbatches ahead of the next, so that a transfer can pass
    // while both compute.
    let lead = if size.chunks == 1 { 1 } else { 2 };
    take_turns(size, rank, lead)
}

/// ZB-H1: 1F1B with the backward pass split. Rank `r` holds `r` fewer chunks than rank 0, so it
/// can put off `r` weight passes at no cost in peak memory, and they fill the closing bubble.
pub(super) fn zero_bubble(size: Size, rank: usize) -> Vec<Action> {
    let mut order = Vec::new();
    let mut put_off = VecDeque::new();
    for action in take_turns(size, rank, 1) {
        if action.pass == Pass::Forward {
            order.push(action);
            continue;
        }
        order.push(action.with_pass(Pass::Input));
        put_off.push_back(action.with_pass(Pass::Weight));
        if put_off.len() > rank {
            order.extend(put_off.pop_front());
        }
    }
    order.extend(put_off);
    order
}

/// Warms up until the first microbatch reaches this rank's last chunk, and by `lead` more forwards
/// for each later rank; then alternates.
fn take_turns(size: Size, rank: usize, lead: usize) -> Vec<Action> {
    let rounds = rounds(size);
    let longest = rounds.iter().map(Range::len).max().unwrap_or(0);
    let warm_up = (size.chunks - 1) * longest + lead * (size.ranks - 1 - rank);
    let (forwards, backwards) = passes(size, rank, rounds);
    let mut forwards = forwards.into_iter();
    let mut order: Vec<_> = forwards.by_ref().take(warm_up).collect();
    for backward in backwards {
        order.extend(forwards.next());
        order.push(backward);
    }
    order
}

/// The groups of microbatches that go through the chunks together. A group needs a microbatch for
/// each rank to keep the loop full, so a remainder is spread over the groups.
fn rounds(size: Size) -> Vec<Range<usize>> {
    let count = (size.microbatches / size.ranks).max(1);
    let start = |round: usize| (round * size.microbatches).div_ceil(count);
    (0..count)
        .map(|round| start(round)..start(round + 1))
        .collect()
}

/// The rank's forward and backward passes, each in order: round by round, then chunk by chunk.
fn passes(
    size: Size,
    rank: usize,
    rounds: impl IntoIterator<Item = Range<usize>>,
) -> (Vec<Action>, Vec<Action>) {
    let stage = |chunk: usize| chunk * size.ranks + rank;
    let (mut forwards, mut backwards) = (Vec::new(), Vec::new());
    for round in rounds {
        for (up, down) in (0..size.chunks).zip((0..size.chunks).rev()) {
            for microbatch in round.clone() {
                forwards.push(Action::new(stage(up), Pass::Forward, microbatch));
                backwards.push(Action::new(stage(down), Pass::Backward, microbatch));
            }
        }
    }
    (forwards, backwards)
}
