//! Copies of a pipeline that share a batch, as one graph.

use std::collections::HashMap;

use opweave_graph::{Collective, CollectiveKind, Graph, GraphBuilder, Task};

use crate::stages::{Flow, actor};
use crate::{Action, Pass, Stage};

/// A graph in which each of `copies` ranks computes `rows[r]` in order, on its own microbatches.
///
/// The copies of a row are neighbours, since their gradients are the most that ranks exchange.
pub(crate) fn builder(
    rows: &[Vec<Action>],
    copies: usize,
    stage: impl Fn(usize) -> Stage,
) -> GraphBuilder {
    let flow = Flow::new(rows);
    let mut builder = Graph::builder();
    builder.actors((0..rows.len() * copies).map(actor));
    for (place, row) in rows.iter().enumerate() {
        let mut adding: HashMap<usize, Vec<Action>> = HashMap::new();
        let adds =
            |action: &&Action| copies > 1 && matches!(action.pass, Pass::Backward | Pass::Weight);
        for action in row.iter().filter(adds) {
            adding.entry(action.stage).or_default().push(*action);
        }
        let reduction = |stage: usize, copy: usize| format!("{stage}R{copy}");
        for copy in 0..copies {
            let actor = actor(place * copies + copy);
            let name = |action: Action| {
                Action::new(action.stage, action.pass, action.microbatch * copies + copy)
                    .to_string()
            };
            for action in row {
                let before_cut = match action.pass {
                    Pass::Forward => Some(action.stage),
                    Pass::Backward | Pass::Input => action.stage.checked_sub(1),
                    Pass::Weight => None,
                };
                let size = before_cut.map_or(0.0, |before_cut| stage(before_cut).output_size);
                let stage = stage(action.stage);
                let (cost, memory) = stage.cost_and_memory(action.pass);
                let task = Task::new(name(*action), &actor).inputs(flow.inputs(*action).map(name));
                builder.task(task.cost(cost).memory(memory).size(size));
                let whole = adding.get(&action.stage);
                if let Some(all) = whole.filter(|all| all.last() == Some(action)) {
                    let task = Task::new(reduction(action.stage, copy), &actor).cost(stage.reduce);
                    builder.task(all.iter().copied().map(name).fold(task, Task::after));
                }
            }
        }
        let mut stages = Vec::from_iter(adding.into_keys());
        stages.sort_unstable();
        for stage in stages {
            let members = (0..copies).map(|copy| reduction(stage, copy));
            builder.collective(Collective::new(CollectiveKind::AllReduce, members));
        }
    }
    builder
}
