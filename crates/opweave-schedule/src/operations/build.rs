//! The operations of a graph or of a schedule, and their edges.

use std::collections::{HashMap, HashSet};

use opweave_graph::{Graph, TaskId, Transport};

use super::{Dependency, Operation, Operations};
use crate::lists::Lists;
use crate::lower::Lowered;
use crate::{Error, ErrorKind, Op, Schedule};

impl Operations {
    /// A graph lowered to operations, before any order is chosen: what [`reorder`](crate::reorder)
    /// must keep.
    pub fn of_graph(graph: &Graph) -> Self {
        Self::new(graph, lower(graph), Vec::new())
    }

    /// As [`of_graph`](Self::of_graph), with each actor's tasks in their listed order: what
    /// [`plan`](crate::plan) must keep.
    pub fn in_bind_order(graph: &Graph) -> Self {
        let pairs = graph
            .actors()
            .flat_map(|actor| graph.tasks_of(actor).windows(2));
        let order = pairs.map(|pair| (pair[0].index(), pair[1].index(), Dependency::Order));
        Self::new(graph, lower(graph), order.collect())
    }

    /// A schedule as it stands, checked or not. An operation that it lacks has no edges.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::BadInput`] for an id from another graph.
    pub fn of_schedule(schedule: &Schedule) -> Result<Self, Error> {
        let graph = schedule.graph();
        let (mut nodes, mut order) = (Vec::new(), Vec::new());
        for actor in graph.actors() {
            for (place, &op) in schedule.ops(actor).iter().enumerate() {
                if op.task().index() >= graph.task_count()
                    || op.peer().unwrap_or(actor).index() >= graph.actor_count()
                {
                    let message = format!("an operation has an id from another graph: {op:?}");
                    return Err(Error::new(ErrorKind::BadInput, message));
                }
                if place > 0 {
                    order.push((nodes.len() - 1, nodes.len(), Dependency::Order));
                }
                nodes.push(Operation { actor, op });
            }
        }
        Ok(Self::new(graph, nodes, order))
    }

    fn new(
        graph: &Graph,
        nodes: Vec<Operation>,
        mut edges: Vec<(usize, usize, Dependency)>,
    ) -> Self {
        let numbers: HashMap<_, _> = nodes.iter().copied().zip(0..nodes.len()).rev().collect();
        let find = |actor, op| numbers.get(&Operation { actor, op }).copied();
        let value_on = |actor, value: TaskId| match graph.task(value).actor() {
            from if from == actor => find(actor, Op::Compute { task: value }),
            from => find(actor, Op::Read { value, from }),
        };
        // Operations that end together. The first of a pair waits for all that the second does.
        let mut meetings = Vec::new();
        for (node, &Operation { actor, op }) in nodes.iter().enumerate() {
            let task = graph.task(op.task());
            let mut needs =
                |from: Option<usize>, why| edges.extend(from.map(|from| (from, node, why)));
            match op {
                Op::Compute { .. } => {
                    for &input in task.inputs() {
                        needs(value_on(actor, input), Dependency::Value);
                    }
                    for &earlier in task.after() {
                        needs(value_on(actor, earlier), Dependency::After);
                    }
                    let first = (task.collective())
                        .map(|id| graph.task(graph.collective(id).tasks()[0]))
                        .and_then(|first| value_on(first.actor(), first.id()))
                        .filter(|&first| first != node);
                    meetings.extend(first.map(|first| (first, node, Dependency::Collective)));
                }
                Op::Write { value, .. } => needs(value_on(actor, value), Dependency::Value),
                Op::Read { value, from } => {
                    let write = find(from, Op::Write { value, to: actor });
                    if task.transport() == Transport::Host {
                        needs(write, Dependency::Transfer);
                    } else {
                        meetings.extend(write.map(|write| (write, node, Dependency::Transfer)));
                    }
                }
            }
        }
        let earlier = Lists::grouped(nodes.len(), edges.iter().map(|&(from, to, _)| (to, from)));
        for (first, second, why) in meetings {
            edges.push((first, second, why));
            edges.extend(
                earlier[second]
                    .iter()
                    .map(|&from| (from, first, Dependency::Peer)),
            );
        }
        let mut seen = HashSet::new();
        edges.retain(|&edge| seen.insert(edge));
        Self {
            graph: graph.clone(),
            nodes,
            edges,
        }
    }
}

/// The computes, numbered as their tasks are, and then each write with its read.
fn lower(graph: &Graph) -> Vec<Operation> {
    let lowered = Lowered::new(graph);
    let computes = graph.tasks().map(|task| Operation {
        actor: task.actor(),
        op: Op::Compute { task: task.id() },
    });
    let transfers = (0..lowered.transfers.items().len() as u32)
        .flat_map(|transfer| lowered.ends(transfer))
        .map(|(actor, op)| Operation { actor, op });
    computes.chain(transfers).collect()
}
