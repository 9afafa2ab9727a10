//! From a measurement to a split, or to the reason why there is none.

use std::fmt;

use bytesize::ByteSize;
use opweave_graph::Transport;
use opweave_text::quoted;

use super::predict::{Split, predict};
use super::share::Case;
use super::{Measurement, Setup, search};
use crate::Error;

/// The most tasks that are planned in all, to judge the best splits.
const PLANNED_TASKS: usize = 32_000;

/// Chooses the cuts that give the shortest step within each rank's memory. Where memory is short,
/// it also chooses the blocks to recompute.
///
/// # Errors
///
/// Numbers that make no sense, fewer blocks than stages, or too little memory.
pub fn choose(model: &Measurement, setup: &Setup) -> Result<Split, Refusal> {
    let case = Case::new(model, setup)?;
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
    best.ok_or_else(|| no_fit(model, setup))
}

/// As [`choose`], for cuts that are given: the number of the first block of each stage but the first.
///
/// # Errors
///
/// As [`choose`], and cuts that do not rise or do not give the schedule's number of stages.
pub fn evaluate(model: &Measurement, setup: &Setup, cuts: &[usize]) -> Result<Split, Refusal> {
    let case = Case::new(model, setup)?;
    let needed = case.layout.rank_of.len() - 1;
    if cuts.len() != needed {
        let message = format!("the schedule needs {needed} cuts, not {}", cuts.len());
        return Err(Error::new(message).into());
    }
    let bounds = [&[0], cuts, &[model.blocks.len()]].concat();
    if !bounds.is_sorted_by(|one, next| one < next) {
        let message = "the cuts must be in the model's order, and leave each stage a block";
        return Err(Error::new(message).into());
    }
    for rank in 0..setup.ranks.len() {
        let excess = case.share_of(rank, &bounds).excess;
        if excess > 0.0 {
            let message = format!(
                "with these cuts, rank {rank} needs {} more memory",
                bytes(excess)
            );
            return Err(Refusal::NoFit {
                message,
                ranks_needed: None,
            });
        }
    }
    Ok(predict(&case, &bounds)?)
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
    let start = format!(
        "found no split that fits the memory of {}",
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
        let tied: f64 = ties.map(|tie| tie.fixed_memory).sum();
        let alone = tied + block.fixed_memory + block.working_memory + block.memory;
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
    let most = model.blocks.len() / setup.chunks;
    let mut more = setup.clone();
    let ranks_needed = (setup.ranks.len() + 1..=most).find(|_| {
        more.ranks.extend(setup.ranks.last());
        more.ranks.iter().map(|rank| rank.memory).sum::<f64>() >= fixed
            && Case::new(model, &more).is_ok_and(|case| search::fits(&case))
    });
    let message = match ranks_needed {
        Some(needed) => format!("{start}; {needed} ranks would do"),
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
