//! When each operation ran, as played by the checker or as recorded in a real run.

use opweave_graph::{ActorId, Graph};

use crate::Op;

/// When one operation ran. Time 0 is the start of the execution.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Span {
    /// The operation.
    pub op: Op,
    /// When the actor came to the operation. It waited from then until `start`.
    pub reached: f64,
    /// When the work began.
    pub start: f64,
    /// When the work ended.
    pub end: f64,
}

impl Span {
    /// An operation that was waited for from `reached`, and worked on from `start` to `end`.
    pub fn new(op: Op, reached: f64, start: f64, end: f64) -> Self {
        Self {
            op,
            reached,
            start,
            end,
        }
    }
}

/// One execution of a graph, as a list of [`Span`]s for each actor.
///
/// [`Plan::timing`](crate::Plan::timing) gives the expected one, in the unit of the costs. A
/// recording of a real run has its own unit, and may leave out actors.
#[derive(Clone, Debug)]
pub struct Timing {
    graph: Graph,
    spans: Vec<Vec<Span>>,
}

impl Timing {
    /// An execution in which nothing has happened yet.
    pub fn new(graph: &Graph) -> Self {
        Self {
            graph: graph.clone(),
            spans: vec![Vec::new(); graph.actor_count()],
        }
    }

    /// Adds an actor's next span. Panics if the graph has no such actor.
    pub fn push(&mut self, actor: ActorId, span: Span) {
        self.spans[actor.index()].push(span);
    }

    /// The graph that the operations refer to.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// An actor's spans, in order. Panics if the graph has no such actor.
    pub fn spans(&self, actor: ActorId) -> &[Span] {
        &self.spans[actor.index()]
    }

    /// When the last actor ends.
    pub fn makespan(&self) -> f64 {
        self.spans
            .iter()
            .flatten()
            .map(|span| span.end)
            .fold(0.0, f64::max)
    }

    /// The graph, with each task's cost set to how long it computed here. A task that did not run
    /// keeps its cost, and the latency stays as it is.
    ///
    /// # Errors
    ///
    /// Names a task whose span ends before it starts, or is not finite.
    pub fn costed_graph(&self) -> Result<Graph, opweave_graph::Error> {
        let mut measured = vec![None; self.graph.task_count()];
        for span in self.spans.iter().flatten() {
            if let Op::Compute { task } = span.op
                && let Some(cost) = measured.get_mut(task.index())
            {
                *cost = Some(span.end - span.start);
            }
        }
        self.graph
            .with_costs(|task| measured[task.id().index()].unwrap_or(task.cost()))
    }
}
