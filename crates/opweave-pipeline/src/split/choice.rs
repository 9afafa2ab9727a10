//! From a measurement to a split, or to the reason why there is none.

use std::fmt;

use bytesize::ByteSize;
use opweave_graph::Transport;
use opweave_text::quoted;

use super::predict::{Split, predict};
use super::share::Case;
use super::{Measurement, Ordering, Setup, auto, search};
use crate::Error;

/// The most tasks that are planned in all, to judge the best splits.
const PLANNED_TASKS: usize = 32_000;

/// Chooses the cuts that give the shortest step within each rank's memory. Where memory is short,
/// it also chooses the blocks to recompute. With [`Ordering::Auto`], it chooses the order too.
///
/// # Errors
///
/// Numbers that make no sense, fewer blocks than stages, or too little memory.
pub fn choose(model: &Measurement, setup: &Setup) -> Result<Split, Refusal> {
    find(model, setup, None)?.ok_or_else(|| no_fit(model, setup))
}

/// `None` if nothing fits.
pub(super) fn find(
    model: &Measurement,
    setup: &Setup,
    cuts: Option<&[usize]>,
) -> Result<Option<Split>, Error> {
    if setup.schedule == Ordering::Auto {
        return auto::best(model, setup, cuts);
    }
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

/// As [`choose`], for cuts that are given: the number of the first block of each stage but the first.
///
/// # Errors
///
/// As [`choose`], and cuts that do not rise or do not give the schedule's number of stages.
pub fn evaluate(model: &Measurement, setup: &Setup, cuts: &[usize]) -> Result<Split, Refusal> {
    if let Some(split) = find(model, setup, Some(cuts))? {
        return Ok(split);
    }
    let message = if setup.schedule == Ordering::Auto {
        "with these cuts, found no order that fits the ranks' memory".to_owned()
    } else {
        let case = Case::new(model, setup)?;
        let (rank, excess) = first_excess(&case, &bounds_of(&case, cuts)?).unwrap_or_default();
        format!(
            "with these cuts, rank {rank} needs {} more memory",
            bytes(excess)
        )
    };
    Err(Refusal::NoFit {
        message,
        ranks_needed: None,
    })
}

fn bounds_of(case: &Case<'_>, cuts: &[usize]) -> Result<Vec<usize>, Error> {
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
fn first_excess(case: &Case<'_>, bounds: &[usize]) -> Option<(usize, f64)> {
    let excess = |rank| (rank, case.share_of(rank, bounds).excess);
    let mut ranks = (0..case.setup.ranks.len()).map(excess);
    ranks.find(|&(_, excess)| excess > 0.0)
}

/// Why there is no split.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Refusal {
    /// The measurement, the setup or the cuts make no sense.
    BadInput(Error),
    /// No split was found that fits the ranks' memory.
    #[non_exhaustive]
    NoFit {
        /// What it prints.
        message: String,
        /// The fewest ranks found to fit, if those that are added are like the last.
        ranks_needed: Option<usize>,
    },
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::BadInput(error)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BadInput(error) => error.fmt(f),
            Self::NoFit { message, .. } => f.write_str(message),
        }
    }
}

impl std::error::Error for Refusal {}

fn no_fit(model: &Measurement, setup: &Setup) -> Refusal {
    let each = if setup.copies > 1 {
        " in each copy"
    } else {
        ""
    };
    let start = format!(
        "found no split that fits the memory of {}{each}",
        ranks(setup.ranks.len())
    );
    let largest = setup
        .ranks
        .iter()
        .map(|rank| rank.memory)
        .fold(0.0, f64::max);
    for block in &model.blocks {
        let ties = model
            .tied
            .iter()
            .filter(|tie| tie.blocks.contains(&block.name));
        let tied: f64 = ties
            .map(|tie| tie.fixed_memory + model.state(tie.gradient_size, setup.copies))
            .sum();
        let alone = tied
            + block.fixed_memory
            + model.state(block.gradient_size, setup.copies)
            + (block.working_memory + block.memory) * f64::from(model.joined.max(1));
        if alone > largest {
            let (name, alone) = (quoted(&block.name), bytes(alone));
            let message =
                format!("{start}, and no number would do: block {name} alone needs {alone}");
            return Refusal::NoFit {
                message,
                ranks_needed: None,
            };
        }
    }
    let fixed: f64 = model.blocks.iter().map(|block| block.fixed_memory).sum();
    let most = model.blocks.len() / (setup.stages() / setup.ranks.len()).max(1);
    let mut more = setup.clone();
    let ranks_needed = (setup.ranks.len() + 1..=most).find(|_| {
        more.ranks.extend(setup.ranks.last());
        let tried = match more.schedule {
            Ordering::Auto => auto::frugal(&more),
            _ => more.clone(),
        };
        more.ranks.iter().map(|rank| rank.memory).sum::<f64>() >= fixed
            && Case::new(model, &tried).is_ok_and(|case| search::fits(&case))
    });
    let message = match ranks_needed {
        Some(needed) => format!("{start}; {needed} ranks{each} would do"),
        None if matches!(setup.schedule, Ordering::Given(_)) => format!("{start} in this order"),
        None => format!(
            "{start}, or of any number up to {most}, which is all that the blocks allow; \
             smaller microbatches or another schedule may fit"
        ),
    };
    Refusal::NoFit {
        message,
        ranks_needed,
    }
}

fn ranks(count: usize) -> String {
    format!("{count} rank{}", if count == 1 { "" } else { "s" })
}

fn bytes(amount: f64) -> ByteSize {
    ByteSize(amount.ceil() as u64)
}
