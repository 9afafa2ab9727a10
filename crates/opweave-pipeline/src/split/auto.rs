//! Chooses the order of the passes as well as the cuts.
//!
//! Each named schedule gets its own cuts. Then the planner reorders the
//! winner for its real costs. Where memory is short it also starts from two other splits, since an
//! order that holds fewer microbatches may spare the recomputing, or fit where no named one does.

use opweave_schedule::reorder_with_effort;

use super::cuts::{bounds_of, find};
use super::predict::{Split, padded, shares_and_graph};
use super::share::Case;
use super::{Measurement, Rank, Setup};
use crate::{Error, Named, Order};

/// The simplest first. GPipe and `looped-bfs` hold every microbatch, and gain nothing by it.
const NAMED: [Named; 8] = [
    Named::OneForwardOneBackward,
    Named::ZeroBubble,
    Named::Interleaved1F1B,
    Named::InterleavedZeroBubble,
    Named::ZeroBubbleV,
    Named::DualPipeV,
    Named::VHalf,
    Named::VMin,
];

/// A less simple order has to gain this share of the step, which is within a measurement's noise.
const GAIN: f64 = 0.02;

/// The planner's whole effort goes to a step of so many tasks, and less to a smaller one.
const FULL_EFFORT_TASKS: f64 = 8000.0;

/// `None` if nothing fits.
pub(super) fn best(
    model: &Measurement,
    setup: &Setup,
    cuts: Option<&[usize]>,
) -> Result<Option<Split>, Error> {
    let mut best = best_named(model, setup, cuts)?;
    let mut starts = Vec::from_iter(best.iter().map(|split| (setup.clone(), split.clone())));
    if setup.ranks.iter().any(|rank| rank.memory.is_finite()) {
        let mut roomy = setup.clone();
        for rank in &mut roomy.ranks {
            *rank = Rank::new(rank.speed, f64::INFINITY);
        }
        starts.extend(best_named(model, &roomy, cuts)?.map(|split| (roomy, split)));
        if cuts.is_none_or(|cuts| cuts.len() + 1 == setup.ranks.len()) {
            let frugal = find(model, &frugal(setup), cuts)?;
            starts.extend(frugal.iter().map(|split| (setup.clone(), split.clone())));
            keep_better(&mut best, frugal);
        }
    }
    for (found_for, split) in starts {
        if let Some(order) = reordered(model, &found_for, &split, &setup.ranks)? {
            keep_better(&mut best, find(model, &setup.with(order), cuts)?);
        }
    }
    Ok(best)
}

/// The setup with the order that holds the least.
pub(super) fn frugal(setup: &Setup) -> Setup {
    setup.with(Order::one_by_one(setup.ranks.len(), setup.microbatches))
}

fn best_named(
    model: &Measurement,
    setup: &Setup,
    cuts: Option<&[usize]>,
) -> Result<Option<Split>, Error> {
    let ranks = setup.ranks.len();
    let mut best = None;
    let mut is_tried = false;
    for named in NAMED {
        let mut one = setup.with(named);
        let given = cuts.map(|cuts| (cuts.len() + 1) / ranks.max(1));
        one.chunks = named
            .fixed_chunks()
            .or(given)
            .unwrap_or(setup.chunks)
            .max(1);
        let is_possible = match cuts {
            Some(cuts) => cuts.len() + 1 == one.stages(),
            // Several stages on the only rank gain nothing.
            None => one.chunks == 1 || ranks > 1 && one.stages() <= model.blocks.len(),
        };
        if is_possible {
            is_tried = true;
            keep_better(&mut best, find(model, &one, cuts)?);
        }
    }
    match cuts.filter(|_| !is_tried) {
        Some(cuts) => Err(Error::new(format_args!(
            "there are {} stages, which {ranks} ranks cannot share evenly",
            cuts.len() + 1
        ))),
        None => Ok(best),
    }
}

/// The best order that the planner finds for a split's costs within the memory of `ranks`.
fn reordered(
    model: &Measurement,
    setup: &Setup,
    split: &Split,
    ranks: &[Rank],
) -> Result<Option<Order>, Error> {
    let setup = setup.with(split.order.clone());
    let case = Case::new(model, &setup)?;
    let (shares, _, graph) = shares_and_graph(&case, &bounds_of(&case, &split.cuts())?)?;
    let graph = padded(&case, &graph, &shares, ranks).map_err(|error| Error(error.into()))?;
    let effort = (graph.task_count() as f64 / FULL_EFFORT_TASKS).min(1.0);
    let found = reorder_with_effort(&graph, effort).ok();
    found.map(|found| Order::of_plan(found.plan())).transpose()
}

fn keep_better(best: &mut Option<Split>, other: Option<Split>) {
    let bar = best.as_ref().map_or(f64::INFINITY, |best| best.step_time);
    if let Some(other) = other.filter(|other| other.step_time < bar * (1.0 - GAIN)) {
        *best = Some(other);
    }
}
