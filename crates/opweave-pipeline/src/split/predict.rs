//! Plans one split, and says what a step will take.

use std::ops::Range;

use opweave_graph::{ActorId, Graph, Task, TaskId};
use opweave_schedule::{Plan, Schedule};
use opweave_text::Fault;
use serde_json::json;

use super::share::{Case, Share};
use super::{Ordering, Rank};
use crate::{Error, Named, Order, Pass, Stage};

/// A model cut into stages, and the step that the planner predicts for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Split {
    /// The stages, in the model's order.
    pub stages: Vec<Part>,
    /// The order in which each rank computes.
    pub order: Order,
    /// That order's name, if it has one.
    pub schedule: Option<Named>,
    /// The seconds of one step: the plan's makespan, and adding up gradients.
    pub step_time: f64,
    /// The most bytes that each rank holds in a step, or in the optimizer's.
    pub peak_memory: Vec<f64>,
    /// The same when the measurement's `joined` microbatches run as one.
    pub joined_memory: Vec<f64>,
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
            "schedule": self.schedule.map(Named::name),
            "order": self.order.to_string(),
            "step_time": self.step_time,
            "peak_memory": self.peak_memory,
            "joined_memory": self.joined_memory,
        });
        format!("{report}\n")
    }
}

/// Plans a split in which every rank fits.
pub(super) fn predict(case: &Case<'_>, bounds: &[usize]) -> Result<Split, Error> {
    let (shares, stages, graph) = shares_and_graph(case, bounds)?;
    let plan = plan_within_memory(case, &graph, &shares)
        .map_err(|error| Error(Fault::new(error.message()).with_source(error)))?;
    Ok(Split {
        stages,
        order: Order::of_plan(&plan)?,
        schedule: match case.setup.schedule {
            Ordering::Named(named) => Some(named),
            _ => None,
        },
        step_time: plan.makespan() + case.closing_time(bounds),
        peak_memory: graph
            .actors()
            .map(|actor| plan.peak_memory(actor).max(shares[actor.index()].updating))
            .collect(),
        joined_memory: shares.iter().map(|share| share.joined).collect(),
        plan,
    })
}

pub(super) fn shares_and_graph(
    case: &Case<'_>,
    bounds: &[usize],
) -> Result<(Vec<Share>, Vec<Part>, Graph), Error> {
    let Case {
        model,
        setup,
        layout,
        ..
    } = case;
    let shares = Vec::from_iter((0..setup.ranks.len()).map(|rank| case.share_of(rank, bounds)));
    let part = |(stage, &rank): (usize, &usize)| {
        let share = &shares[rank];
        let chunk = layout.chunk_of(stage);
        let blocks = bounds[stage]..bounds[stage + 1];
        let halfway = share.memory[chunk] + share.memory[share.costs.len() + chunk];
        let held = (Stage::default().memory(share.memory[chunk]))
            .weight_memory(halfway.max(0.0))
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
        .pipeline()?
        .stages(stages.iter().map(|part| part.stage))
        .graph()?;
    Ok((shares, stages, graph))
}

/// A graph has one memory limit. So this one has the smaller `ranks` padded up to that limit, which
/// keeps what each holds within its own.
pub(super) fn padded(
    case: &Case<'_>,
    graph: &Graph,
    shares: &[Share],
    ranks: &[Rank],
) -> Result<Graph, opweave_graph::Error> {
    let base = |actor: ActorId| shares[actor.index()].base;
    let amounts = graph.tasks().map(|task| task.memory().abs() + task.size());
    let all: f64 = amounts.sum();
    // A rank cannot hold more than this, which stands in for a limit that is higher or infinite.
    let most = |actor: ActorId| (base(actor) + all).ceil() + 1.0;
    let room = |actor: ActorId| ranks[actor.index()].memory.min(most(actor));
    let rooms = Vec::from_iter(graph.actors().map(room));
    let limit = rooms.iter().copied().fold(0.0, f64::max);
    let held = |actor: ActorId| base(actor) + (limit - rooms[actor.index()]);
    with_base(case, graph, held, Some(limit))
}

/// Plans the padded graph, and checks the result without the padding.
fn plan_within_memory(
    case: &Case<'_>,
    graph: &Graph,
    shares: &[Share],
) -> Result<Plan, opweave_schedule::Error> {
    let planned = opweave_schedule::plan(&padded(case, graph, shares, &case.setup.ranks)?)?;
    let base = |actor: ActorId| shares[actor.index()].base;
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
        let mut copy = Task::new(task.name(), graph.actor_name(task.actor())).inputs(inputs);
        // Whatever the order becomes, these two must stay the first and the last.
        let name = |&other: &TaskId| graph.task(other).name();
        if own.last() == Some(&task.id()) {
            copy = own[..own.len() - 1]
                .iter()
                .map(name)
                .fold(copy, Task::after);
        } else if own.first() != Some(&task.id()) {
            copy = copy.after(name(&own[0]));
        }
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
