//! The best split for one order of the passes.

use opweave_graph::Transport;

use super::predict::{Split, predict};
use super::share::Case;
use super::{Measurement, Setup, search};
use crate::Error;

/// The most tasks that are planned in all, to judge the best splits.
const PLANNED_TASKS: usize = 32_000;

/// `None` if nothing fits.
pub(super) fn find(
    model: &Measurement,
    setup: &Setup,
    cuts: Option<&[usize]>,
) -> Result<Option<Split>, Error> {
    let case = Case::new(model, setup)?;
    if let Some(cuts) = cuts {
        let bounds = bounds_of(&case, cuts)?;
        let fits = first_excess(&case, &bounds).is_none();
        return fits.then(|| predict(&case, &bounds)).transpose();
    }
    let found = search::best(&case);
    // Playing is exact unless transfers block. Then only the planner can tell the best few apart.
    let planned = match setup.transport {
        Transport::Host => 1,
        _ => (PLANNED_TASKS / case.layout.task_count()).max(1),
    };
    let mut best: Option<Split> = None;
    for (score, bounds) in found.iter().take(planned) {
        // Blocking seldom leaves a split faster than its estimate, and then only a little.
        if score.excess > 0.0
            || best
                .as_ref()
                .is_some_and(|best| best.step_time <= score.time)
        {
            break;
        }
        let split = predict(&case, bounds)?;
        if best
            .as_ref()
            .is_none_or(|best| split.step_time < best.step_time)
        {
            best = Some(split);
        }
    }
    Ok(best)
}

pub(super) fn bounds_of(case: &Case<'_>, cuts: &[usize]) -> Result<Vec<usize>, Error> {
    let needed = case.layout.rank_of.len() - 1;
    if cuts.len() != needed {
        let message = format!("the schedule needs {needed} cuts, not {}", cuts.len());
        return Err(Error::new(message));
    }
    let bounds = [&[0], cuts, &[case.model.blocks.len()]].concat();
    if !bounds.is_sorted_by(|one, next| one < next) {
        let message = "the cuts must be in the model's order, and leave each stage a block";
        return Err(Error::new(message));
    }
    Ok(bounds)
}

/// The first rank that is over its memory, and by how much.
pub(super) fn first_excess(case: &Case<'_>, bounds: &[usize]) -> Option<(usize, f64)> {
    let excess = |rank| (rank, case.share_of(rank, bounds).excess);
    let mut ranks = (0..case.setup.ranks.len()).map(excess);
    ranks.find(|&(_, excess)| excess > 0.0)
}
