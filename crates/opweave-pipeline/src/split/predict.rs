//! Plans one split, and says what a step will take.

use std::ops::Range;

use opweave_graph::{ActorId, Graph, Task};
use opweave_schedule::{Plan, Schedule};
use opweave_text::Fault;
use serde_json::json;

use super::share::{Case, Share};
use crate::{Error, Pass, Stage};

/// A model cut into stages, and the step that the planner predicts for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Split {
    /// The stages, in the model's order.
    pub stages: Vec<Part>,
    /// The seconds of one step: the plan's makespan, and then the exchange of tied gradients.
    pub step_time: f64,
    /// The most bytes that each rank holds.
    pub peak_memory: Vec<f64>,
    /// The step. A rank's first task takes its fixed and working memory, and its last frees them.
    pub plan: Plan,
}

/// One stage of a [`Split`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Part {
    /// The rank that runs it.
    pub rank: usize,
    /// The numbers of its blocks.
    pub blocks: Range<usize>,
    /// The name of its first block.
    pub first: String,
    /// The numbers of the blocks that it recomputes.
    pub recomputed: Vec<usize>,
    /// Its costs on that rank, and what it holds for each microbatch, as a `Pipeline` takes them.
    pub stage: Stage,
}

impl Split {
    /// The number of the first block of each stage but the first.
    pub fn cuts(&self) -> Vec<usize> {
        self.stages
            .iter()
            .skip(1)
            .map(|part| part.blocks.start)
            .collect()
    }

    /// All but the plan, as JSON that ends with a newline.
    pub fn to_json(&self) -> String {
        let stage = |part: &Part| {
            let Range { start, end } = part.blocks;
            json!({"rank": part.rank, "start": start, "end": end, "recomputed": part.recomputed})
        };
        let report = json!({
            "cuts": self.cuts(),
            "split": Vec::from_iter(self.stages.iter().skip(1).map(|part| &part.first)),
            "stages": Vec::from_iter(self.stages.iter().map(stage)),
            "step_time": self.step_time,
            "peak_memory": self.peak_memory,
        });
        format!("{report}\n")
    }
}

/// Plans a split in which every rank fits.
pub(super) fn predict(case: &Case<'_>, bounds: &[usize]) -> Result<Split, Error> {
    let Case {
        model,
        setup,
        layout,
        ..
    } = case;
    let shares = Vec::from_iter((0..setup.ranks.len()).map(|rank| case.share_of(rank, bounds)));
    let part = |(stage, &rank): (usize, &usize)| {
        let share = &shares[rank];
        let chunk = layout.stages_of[rank].partition_point(|&other| other < stage);
        let blocks = bounds[stage]..bounds[stage + 1];
        let held = (Stage::default().memory(share.memory[chunk]))
            .output_size(model.blocks[blocks.end - 1].output_size);
        let costs = Pass::ALL.into_iter().zip(share.costs[chunk]);
        Part {
            rank,
            first: model.blocks[blocks.start].name.clone(),
            recomputed: share
                .recomputed
                .iter()
                .copied()
                .filter(|block| blocks.contains(block))
                .collect(),
            blocks,
            stage: costs.fold(held, |stage, (pass, cost)| stage.cost(pass, cost)),
        }
    };
    let stages = Vec::from_iter(layout.rank_of.iter().enumerate().map(part));
    let graph = setup
        .pipeline()
        .stages(stages.iter().map(|part| part.stage))
        .graph()?;
    let plan = plan_within_memory(case, &graph, &shares)
        .map_err(|error| Error(Fault::new(error.message()).with_source(error)))?;
    Ok(Split {
        stages,
        step_time: plan.makespan() + case.tie_time(bounds),
        peak_memory: graph
            .actors()
            .map(|actor| plan.peak_memory(actor))
            .collect(),
        plan,
    })
}

/// A graph has one memory limit. So it is planned with the smaller ranks padded up to that limit,
/// which keeps their early reads within their own, and then checked without the padding.
fn plan_within_memory(
    case: &Case<'_>,
    graph: &Graph,
    shares: &[Share],
) -> Result<Plan, opweave_schedule::Error> {
    let memory = |actor: ActorId| case.setup.ranks[actor.index()].memory;
    // A rank cannot hold more than this, which stands in for a limit that is higher or infinite.
    let most = |actor: ActorId| {
        let amounts = graph.tasks().map(|task| task.memory().abs() + task.size());
        (shares[actor.index()].base + amounts.sum::<f64>()).ceil() + 1.0
    };
    let rooms = Vec::from_iter(graph.actors().map(|actor| memory(actor).min(most(actor))));
    let limit = rooms.iter().copied().fold(0.0, f64::max);
    let base = |actor: ActorId| shares[actor.index()].base;
    let padded = with_base(
        case,
        graph,
        |actor| base(actor) + (limit - rooms[actor.index()]),
        Some(limit),
    )?;
    let planned = opweave_schedule::plan(&padded)?;
    let mut schedule = Schedule::new(&with_base(case, graph, base, None)?);
    for actor in graph.actors() {
        schedule
            .ops_mut(actor)
            .extend_from_slice(planned.ops(actor));
    }
    opweave_schedule::check(schedule)
}

/// The graph with the model's link, in which each actor holds `base` throughout.
fn with_base(
    case: &Case<'_>,
    graph: &Graph,
    base: impl Fn(ActorId) -> f64,
    limit: Option<f64>,
) -> Result<Graph, opweave_graph::Error> {
    let mut builder = Graph::builder();
    builder
        .transport(graph.transport())
        .latency(case.model.latency);
    for task in graph.tasks() {
        let own = graph.tasks_of(task.actor());
        let at = |end: Option<&_>| f64::from(end == Some(&task.id()));
        let change = base(task.actor()) * (at(own.first()) - at(own.last()));
        let inputs = task.inputs().iter().map(|&input| graph.task(input).name());
        let copy = Task::new(task.name(), graph.actor_name(task.actor())).inputs(inputs);
        builder.task(
            copy.cost(task.cost())
                .memory(task.memory() + change)
                .size(task.size()),
        );
    }
    if let Some(bandwidth) = case.model.bandwidth {
        builder.bandwidth(bandwidth);
    }
    if let Some(limit) = limit {
        builder.memory_limit(limit);
    }
    builder.build()
}
