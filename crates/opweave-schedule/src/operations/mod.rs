//! The READ, COMPUTE and WRITE operations as a graph, to look at. Planning does not use it.

mod build;
#[cfg(feature = "dag")]
mod dag;
mod dot;

use opweave_graph::{ActorId, Graph};

use crate::Op;
use crate::lists::Lists;

/// Every read, compute and write, and what each must wait for. It has a cycle exactly when some
/// operation could never end.
///
/// ```
/// use opweave_graph::{Graph, Task};
/// use opweave_schedule::Operations;
///
/// let graph = Graph::builder()
///     .task(Task::new("encode", "A"))
///     .task(Task::new("decode", "B").input("encode"))
///     .build()?;
/// let operations = Operations::of_graph(&graph);
/// assert_eq!(operations.nodes().len(), 4);
/// assert!(operations.order().is_ok());
/// # Ok::<(), opweave_graph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Operations {
    graph: Graph,
    nodes: Vec<Operation>,
    edges: Vec<(usize, usize, Dependency)>,
}

/// An operation, and who runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Operation {
    /// The actor that runs it.
    pub actor: ActorId,
    /// What it does.
    pub op: Op,
}

/// Why one operation cannot end before another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dependency {
    /// It takes the value that the other computes or reads, on the same actor.
    Value,
    /// It reads what the other writes.
    Transfer,
    /// Its task names the other's in `after`.
    After,
    /// It comes next in the actor's order.
    Order,
    /// It is in the collective whose first member is the other.
    Collective,
    /// It blocks until a peer joins its `nccl` transfer or its collective, and the peer must end
    /// the other first.
    Peer,
}

impl Operations {
    /// The graph that the operations refer to.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The operations. Their places here number them.
    pub fn nodes(&self) -> &[Operation] {
        &self.nodes
    }

    /// The earlier operation, the later one, and the reason.
    pub fn edges(&self) -> &[(usize, usize, Dependency)] {
        &self.edges
    }

    /// Every operation's number, after all that it waits for.
    ///
    /// # Errors
    ///
    /// The operations of one cycle. Each waits for the one before it, and the first for the last.
    pub fn order(&self) -> Result<Vec<usize>, Vec<usize>> {
        let count = self.nodes.len();
        let later = Lists::grouped(count, self.edges.iter().map(|&(from, to, _)| (from, to)));
        let mut missing = vec![0_usize; count];
        self.edges.iter().for_each(|&(_, to, _)| missing[to] += 1);
        let mut order = Vec::from_iter((0..count).filter(|&node| missing[node] == 0));
        let mut done = 0;
        while let Some(&node) = order.get(done) {
            done += 1;
            for &next in &later[node] {
                missing[next] -= 1;
                if missing[next] == 0 {
                    order.push(next);
                }
            }
        }
        let Some(mut node) = missing.iter().position(|&count| count > 0) else {
            return Ok(order);
        };
        // Each operation that is left waits for another that is left, so going back ends in a cycle.
        let mut waits_for = vec![0; count];
        for &(from, to, _) in self.edges.iter().filter(|edge| missing[edge.0] > 0) {
            waits_for[to] = from;
        }
        let (mut path, mut places) = (Vec::new(), vec![None; count]);
        loop {
            if let Some(start) = places[node].replace(path.len()) {
                return Err(path.drain(start..).rev().collect());
            }
            path.push(node);
            node = waits_for[node];
        }
    }

    /// Such as `WRITE a0 to B`.
    fn label(&self, node: usize) -> String {
        let op = self.nodes[node].op;
        let task = self.graph.task(op.task()).name();
        match op {
            Op::Compute { .. } => format!("COMPUTE {task}"),
            Op::Write { to, .. } => format!("WRITE {task} to {}", self.graph.actor_name(to)),
            Op::Read { from, .. } => format!("READ {task} from {}", self.graph.actor_name(from)),
        }
    }
}
