//! Commands that make, plan and check graphs.

mod check;
mod compare;
mod exports;
mod model;
mod pipeline;
mod plan;
mod split;

use opweave::schedule::{self, ErrorKind};

use crate::failure::{Failure, Result};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print a named pipeline schedule as a graph
    Pipeline(Box<pipeline::Args>),
    /// Plan every named schedule for one model, and list them fastest first
    Compare(Box<compare::Args>),
    /// Choose where to cut a measured model, and predict its step time and memory
    Split(Box<split::Args>),
    /// Place a graph's transfers so that it cannot deadlock, and show its timeline
    Plan(plan::Args),
    /// Check that a schedule delivers every value, keeps its memory limit and cannot hang
    Check(check::Args),
}

impl Command {
    pub(crate) fn run(self) -> Result {
        match self {
            Self::Pipeline(args) => pipeline::run(&args),
            Self::Compare(args) => compare::run(&args),
            Self::Split(args) => split::run(&args),
            Self::Plan(args) => plan::run(&args),
            Self::Check(args) => check::run(&args),
        }
    }
}

impl From<schedule::Error> for Failure {
    fn from(error: schedule::Error) -> Self {
        match error.kind() {
            ErrorKind::BadInput => Self::usage(error),
            _ => Self::no(error),
        }
    }
}
