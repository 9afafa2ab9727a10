//! An order of passes that has no name, such as a user's own or one that a search has found.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use opweave_graph::MAX_TASKS;
use opweave_schedule::Plan;
use opweave_text::{Fault, Source};

use crate::{Action, Error, Pass, csv};

/// The passes of a whole training step, in the order in which each rank makes them.
///
/// It prints and parses as PyTorch's compute-only CSV.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order {
    pub(crate) rows: Vec<Vec<Action>>,
}

impl Order {
    /// The order in which a plan computes, without its transfers.
    ///
    /// Microbatches are numbered anew, so that every stage takes them in turn, as a model's
    /// running statistics need. They are all alike, so that changes no time and no amount of memory.
    ///
    /// # Errors
    ///
    /// The plan is not one copy of a training pipeline whose tasks are named as [`Action`]s.
    pub fn of_plan(plan: &Plan) -> Result<Self, Error> {
        let mut rows = csv::rows_of(plan)
            .map_err(|why| Error::new(format_args!("the plan is no training step: {why}")))?;
        let mut counts = HashMap::new();
        let mut halves: HashMap<usize, Vec<usize>> = HashMap::new();
        for action in rows.iter_mut().flatten() {
            // A stage's B and I passes share one count, since each takes the next gradient.
            let is_input = action.pass == Pass::Input;
            let pass = if is_input {
                Pass::Backward
            } else {
                action.pass
            };
            let count: &mut usize = counts.entry((action.stage, pass)).or_default();
            let halves = halves.entry(action.stage).or_default();
            halves.extend(is_input.then_some(*count));
            action.microbatch = match pass {
                Pass::Weight => halves[*count],
                _ => *count,
            };
            *count += 1;
        }
        Ok(Self { rows })
    }

    /// One microbatch after the other, with a stage on each rank. No order holds less.
    pub(crate) fn one_by_one(ranks: usize, microbatches: usize) -> Self {
        let row = |stage| [Pass::Forward, Pass::Backward].map(|pass| Action::new(stage, pass, 0));
        let rows = (0..ranks).map(|stage| row(stage).to_vec()).collect();
        Self { rows }.repeated(microbatches)
    }

    /// The same again and again, until it has at least so many microbatches.
    ///
    /// It stops once it is past the limit of tasks, so that its graph is refused.
    #[must_use]
    pub fn repeated(&self, microbatches: usize) -> Self {
        let each = self.microbatches();
        let tasks: usize = self.rows.iter().map(Vec::len).sum();
        let row = |row: &Vec<Action>| {
            let shifted = |by| {
                (row.iter()).map(move |one| Action::new(one.stage, one.pass, one.microbatch + by))
            };
            let starts = (0..microbatches.max(1)).step_by(each);
            starts
                .take(MAX_TASKS / tasks + 1)
                .flat_map(shifted)
                .collect()
        };
        Self {
            rows: self.rows.iter().map(row).collect(),
        }
    }

    /// How many ranks it takes.
    pub fn ranks(&self) -> usize {
        self.rows.len()
    }

    /// How many stages there are on all ranks together.
    pub fn stages(&self) -> usize {
        self.count(|action| action.stage)
    }

    /// How many microbatches make a step.
    pub fn microbatches(&self) -> usize {
        self.count(|action| action.microbatch)
    }

    fn count(&self, number: impl Fn(&Action) -> usize) -> usize {
        let numbers = self.rows.iter().flatten().map(number);
        numbers.max().map_or(0, |last| last + 1)
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for row in &self.rows {
            let cells = Vec::from_iter(row.iter().map(Action::to_string));
            writeln!(f, "{}", cells.join(","))?;
        }
        Ok(())
    }
}

impl FromStr for Order {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let source = Source::from_bytes("the order", text).map_err(|error| Error(error.into()))?;
        let plan = opweave_schedule::plan(&csv::read(&source)?.graph)
            .map_err(|error| Error(Fault::new(error.message()).with_source(error)))?;
        Self::of_plan(&plan)
    }
}
