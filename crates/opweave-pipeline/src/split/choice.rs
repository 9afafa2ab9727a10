//! From a measurement to a split, or to the reason why there is none.

use std::fmt;

use bytesize::ByteSize;
use opweave_text::quoted;

use super::cuts::{self, bounds_of, first_excess};
use super::predict::Split;
use super::share::Case;
use super::{Measurement, Ordering, Setup, auto, search};
use crate::Error;

/// Chooses the cuts that give the shortest step within each rank's memory. Where memory is short,
/// it also chooses the blocks to recompute. With [`Ordering::Auto`], it chooses the order too.
///
/// # Errors
///
/// Numbers that make no sense, fewer blocks than stages, or too little memory.
pub fn choose(model: &Measurement, setup: &Setup) -> Result<Split, Refusal> {
    find(model, setup, None)?.ok_or_else(|| no_fit(model, setup))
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

fn find(
    model: &Measurement,
    setup: &Setup,
    cuts: Option<&[usize]>,
) -> Result<Option<Split>, Error> {
    match setup.schedule {
        Ordering::Auto => auto::best(model, setup, cuts),
        _ => cuts::find(model, setup, cuts),
    }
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
