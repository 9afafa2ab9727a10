//! `opweave pipeline`.

use opweave::pipeline::Named;

use super::model::{Model, schedules};
use crate::failure::{Failure, Result};
use crate::output;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Args {
    /// The schedule
    #[arg(ignore_case = true, value_parser = schedules())]
    schedule: Named,
    /// Costs and memory are the whole model's, which the stages share evenly
    #[arg(long)]
    whole_model: bool,
    #[command(flatten)]
    model: Model,
}

pub(crate) fn run(args: &Args) -> Result {
    let mut pipeline = args.model.pipeline(args.schedule, args.whole_model)?;
    if let Some(chunks) = args.model.chunks {
        pipeline = pipeline.chunks(chunks);
    }
    if let Some(limit) = args.model.memory_limit {
        pipeline = pipeline.memory_limit(limit);
    }
    let graph = pipeline.graph().map_err(Failure::usage)?;
    output::exact(graph.to_json())
}
