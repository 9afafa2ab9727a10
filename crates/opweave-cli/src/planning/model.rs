//! The flags that describe a pipeline's size and costs.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use opweave::graph::Transport;
use opweave::pipeline::{Named, Pass, Pipeline, Stage};

use crate::failure::{Failure, Result};

const PER_STAGE: &str = "Costs and memory (one value, or one for each stage, as in 1,2,2,1)";

#[derive(clap::Args)]
pub(super) struct Model {
    /// How many ranks share the model
    #[arg(long, value_name = "P")]
    ranks: usize,
    /// How many microbatches make a batch
    #[arg(long, value_name = "M")]
    microbatches: usize,
    /// Stages on each rank [default: 1, or 2 where the schedule needs several]
    #[arg(long, value_name = "V")]
    pub(super) chunks: Option<usize>,
    /// Copies of the pipeline, each with P ranks and M microbatches, that add up their gradients
    #[arg(long, value_name = "D", default_value_t = 1)]
    data_parallel: usize,
    /// How values cross between ranks
    #[arg(long, default_value = "host", value_parser = transports())]
    transport: Transport,
    /// How long a transfer takes
    #[arg(long, value_name = "COST", default_value_t = 0.0)]
    latency: f64,
    /// How much of --output-size crosses in one unit of time, on top of the latency
    #[arg(long, value_name = "RATE")]
    bandwidth: Option<f64>,
    /// The most memory that a rank may hold
    #[arg(long, value_name = "MEMORY")]
    pub(super) memory_limit: Option<f64>,

    /// The forward pass, F [default: 1]
    #[arg(long, value_name = "COSTS", value_delimiter = ',', help_heading = PER_STAGE)]
    forward_cost: Vec<f64>,
    /// The input's gradient, I [default: 1, or its share of B]
    #[arg(long, value_name = "COSTS", value_delimiter = ',', help_heading = PER_STAGE)]
    input_cost: Vec<f64>,
    /// The weights' gradient, W [default: 1, or its share of B]
    #[arg(long, value_name = "COSTS", value_delimiter = ',', help_heading = PER_STAGE)]
    weight_cost: Vec<f64>,
    /// The whole backward pass, B [default: I + W]
    #[arg(long, value_name = "COSTS", value_delimiter = ',', help_heading = PER_STAGE)]
    backward_cost: Vec<f64>,
    /// Adding up the copies' gradients, R [default: 1]
    #[arg(long, value_name = "COSTS", value_delimiter = ',', help_heading = PER_STAGE)]
    reduce_cost: Vec<f64>,
    /// What F leaves held [default: 1]
    #[arg(long, value_name = "MEMORY", value_delimiter = ',', help_heading = PER_STAGE)]
    memory: Vec<f64>,
    /// What is still held between I and W [default: all of it]
    #[arg(long, value_name = "MEMORY", value_delimiter = ',', help_heading = PER_STAGE)]
    weight_memory: Vec<f64>,
    /// What crosses to the next stage, in the unit of memory [default: 0]
    #[arg(long, value_name = "SIZES", value_delimiter = ',', help_heading = PER_STAGE)]
    output_size: Vec<f64>,
}

impl Model {
    /// The pipeline, less its chunks and its memory limit.
    pub(super) fn pipeline(&self, schedule: Named, is_whole: bool) -> Result<Pipeline> {
        let mut pipeline = Pipeline::new(schedule, self.ranks, self.microbatches)
            .data_parallel(self.data_parallel)
            .transport(self.transport)
            .latency(self.latency);
        if let Some(bandwidth) = self.bandwidth {
            pipeline = pipeline.bandwidth(bandwidth);
        }
        match stages(self)?.as_slice() {
            &[model] if is_whole => Ok(pipeline.whole_model(model)),
            _ if is_whole => Err(Failure::usage(
                "a cost or an amount of memory of the whole model is one value, not a list",
            )),
            stages => Ok(pipeline.stages(stages.iter().copied())),
        }
    }
}

fn stages(args: &Model) -> Result<Vec<Stage>> {
    type Set = fn(Stage, f64) -> Stage;
    let lists: [(&str, &[f64], Set); _] = [
        ("forward-cost", &args.forward_cost, |stage, cost| {
            stage.cost(Pass::Forward, cost)
        }),
        ("input-cost", &args.input_cost, |stage, cost| {
            stage.cost(Pass::Input, cost)
        }),
        ("weight-cost", &args.weight_cost, |stage, cost| {
            stage.cost(Pass::Weight, cost)
        }),
        ("backward-cost", &args.backward_cost, |stage, cost| {
            stage.cost(Pass::Backward, cost)
        }),
        ("reduce-cost", &args.reduce_cost, Stage::reduce_cost),
        ("memory", &args.memory, Stage::memory),
        ("weight-memory", &args.weight_memory, Stage::weight_memory),
        ("output-size", &args.output_size, Stage::output_size),
    ];
    let count = lists
        .iter()
        .map(|(_, values, _)| values.len())
        .fold(1, usize::max);
    let mut stages = vec![Stage::default(); count];
    for (flag, values, set) in lists {
        if values.len() > 1 && values.len() != count {
            let given = values.len();
            return Err(Failure::usage(format_args!(
                "--{flag} has {given} values, but another list has {count}"
            )));
        }
        for (stage, &value) in stages.iter_mut().zip(values.iter().cycle()) {
            *stage = set(*stage, value);
        }
    }
    Ok(stages)
}

pub(super) fn schedules() -> impl TypedValueParser<Value = Named> {
    PossibleValuesParser::new(Named::ALL.iter().map(|one| one.name())).try_map(|name| name.parse())
}

pub(super) fn transports() -> impl TypedValueParser<Value = Transport> {
    let transport = |name: String| {
        if name == "nccl" {
            Transport::Nccl
        } else {
            Transport::Host
        }
    };
    PossibleValuesParser::new(["host", "nccl"]).map(transport)
}
