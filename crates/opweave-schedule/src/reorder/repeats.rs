//! Finds the copies of one piece that make up a problem, such as a pipeline's microbatches.
//!
//! Two steps are alike if they have the same actors and memory, and follow steps that are alike.
//! Costs may differ, as measured ones do. A step like no other, such as one that joins all the
//! copies, is in none of them.

use std::collections::{BTreeMap, HashMap};

use crate::search::Problem;

/// The steps of each copy. They correspond by place, and follow the edges. `None` unless there are
/// several copies, and they hold most of the steps.
pub(super) fn find(problem: &Problem) -> Option<Vec<Vec<u32>>> {
    let kinds = kinds(problem);
    let mut counts = vec![0; problem.len()];
    kinds.iter().for_each(|&kind| counts[kind] += 1);

    let mut unseen = Vec::from_iter(kinds.iter().map(|&kind| counts[kind] > 1));
    let mut pieces = BTreeMap::<Vec<usize>, Vec<Vec<u32>>>::new();
    for first in 0..problem.len() {
        if !std::mem::take(&mut unseen[first]) {
            continue;
        }
        let (mut piece, mut next) = (vec![first as u32], 0);
        while let Some(step) = piece.get(next).map(|&step| step as usize) {
            next += 1;
            let around = problem.before[step].iter().chain(&problem.after[step]);
            let around = around.map(|edge| edge.step);
            piece.extend(around.filter(|&other| std::mem::take(&mut unseen[other as usize])));
        }
        piece.sort_unstable_by_key(|&step| (kinds[step as usize], step));
        let shape = piece.iter().map(|&step| kinds[step as usize]).collect();
        pieces.entry(shape).or_default().push(piece);
    }
    // Pieces of different shapes, such as the pipelines of data parallelism, repeat side by side.
    let count = pieces.values().map(Vec::len).max()?;
    pieces.retain(|_, alike| alike.len() == count);
    let copy = |number: usize| {
        pieces
            .values()
            .flat_map(|alike| &alike[number])
            .copied()
            .collect()
    };
    let copies: Vec<Vec<u32>> = (0..count).map(copy).collect();
    (count > 2 && 2 * count * copies[0].len() > problem.len()).then_some(copies)
}

/// Steps that are alike get the same number, which is higher than those of the steps before them.
fn kinds(problem: &Problem) -> Vec<usize> {
    let mut known = HashMap::new();
    let mut kinds = Vec::with_capacity(problem.len());
    for step in 0..problem.len() {
        let usages = problem.usages[step].iter();
        let usages = Vec::from_iter(usages.map(|usage| (usage.actor, usage.memory.to_bits())));
        let mut before: Vec<usize> = (problem.before[step].iter())
            .map(|edge| kinds[edge.step as usize])
            .collect();
        before.sort_unstable();
        let new = known.len();
        kinds.push(*known.entry((usages, before)).or_insert(new));
    }
    kinds
}
