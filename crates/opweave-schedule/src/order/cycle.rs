//! Tells a cycle of the graph by task and actor.

use opweave_graph::{Graph, TaskId};

use crate::lower::{Lowered, NONE, task_id};
use crate::{Error, ErrorKind, story};

/// Each step of `circle` waits for the next, and the last for the first.
pub(super) fn explain(graph: &Graph, lowered: &Lowered, previous: &[u32], circle: &[u32]) -> Error {
    let next_steps = circle.iter().cycle().skip(1);
    let edges: Vec<_> = circle
        .iter()
        .zip(next_steps)
        .filter_map(|(&step, &earlier)| Edge::between(graph, lowered, previous, step, earlier))
        .collect();
    let by_bind_order = edges.iter().any(|edge| edge.reason == Reason::BindOrder);
    if by_bind_order && let Err(deeper) = super::sort(graph, lowered, &vec![NONE; previous.len()]) {
        // No other order would help, so that is the cycle to tell.
        return deeper;
    }

    let name = |task| {
        let task = graph.task(task);
        format!("{} on {}", task.name(), graph.actor_name(task.actor()))
    };
    let mut links = Vec::new();
    for (index, edge) in edges.iter().enumerate() {
        let next = &edges[(index + 1) % edges.len()];
        let runs_on = next.reason == Reason::BindOrder
            && next.task == edge.earlier
            && index + 1 < edges.len();
        match edge.reason {
            Reason::Input => links.push(format!("needs {}", name(edge.earlier))),
            Reason::After => links.push(format!("must run after {}", name(edge.earlier))),
            Reason::BindOrder if runs_on => {}
            Reason::BindOrder => links.push(format!("is listed after {}", name(edge.earlier))),
        }
        if let Some(id) = graph
            .task(next.task)
            .collective()
            .filter(|_| next.task != edge.earlier)
        {
            links.push(format!(
                "is in one {} with {}",
                graph.collective(id).kind(),
                name(next.task)
            ));
        }
    }
    let subject = edges
        .first()
        .map(|edge| name(edge.task))
        .unwrap_or_default();
    let error = Error::new(
        ErrorKind::Cycle,
        format!("the graph has a cycle: {}", story::tell(&subject, &links)),
    );
    if by_bind_order {
        error.with_hint("an actor computes its tasks as listed; list them in another order, or reorder (`--reorder`)")
    } else {
        error
    }
}

/// `task` waits for `earlier`.
struct Edge {
    task: TaskId,
    earlier: TaskId,
    reason: Reason,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reason {
    Input,
    After,
    BindOrder,
}

impl Edge {
    /// The firmest reason why `step` waits for `earlier_step`.
    fn between(
        graph: &Graph,
        lowered: &Lowered,
        previous: &[u32],
        step: u32,
        earlier_step: u32,
    ) -> Option<Self> {
        let edges_of = |&member: &u32| {
            let task = graph.task(task_id(member));
            let before = Some(previous[member as usize]).filter(|&task| task != NONE);
            let inputs = task.inputs().iter().map(|&task| (task, Reason::Input));
            let after = task.after().iter().map(|&task| (task, Reason::After));
            let all = inputs
                .chain(after)
                .chain(before.map(|task| (task_id(task), Reason::BindOrder)));
            all.map(move |(earlier, reason)| Self {
                task: task.id(),
                earlier,
                reason,
            })
        };
        let edges = lowered.members(step as usize).iter().flat_map(edges_of);
        edges
            .filter(|edge| lowered.tasks[edge.earlier.index()].step == earlier_step)
            .min_by_key(|edge| edge.reason)
    }
}
