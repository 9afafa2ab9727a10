//! A model of a run that searches can work on, and the local search that shortens one.

mod anneal;
mod bound;
mod problem;
mod random;
mod window;

pub(crate) use bound::lower_bound;
pub(crate) use problem::{Problem, Solution, later};
pub(crate) use random::Random;
pub(crate) use window::{Budget, improve};
