//! A schedule that nobody has checked yet.

use opweave_graph::{ActorId, Graph, TaskId};

/// One operation of one actor. A value is named by the task that computes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Computes a task. For a member of a collective, this includes the collective.
    Compute {
        /// The task.
        task: TaskId,
    },
    /// Sends a value, by its task's transport.
    Write {
        /// The value, which this actor has computed.
        value: TaskId,
        /// The actor that reads it.
        to: ActorId,
    },
    /// Receives a value, by its task's transport.
    Read {
        /// The value.
        value: TaskId,
        /// The actor that computes it.
        from: ActorId,
    },
}

impl Op {
    /// The task that is computed, or whose value is moved.
    pub fn task(self) -> TaskId {
        match self {
            Self::Compute { task }
            | Self::Write { value: task, .. }
            | Self::Read { value: task, .. } => task,
        }
    }

    /// The actor at the other end of a write or a read.
    pub fn peer(self) -> Option<ActorId> {
        match self {
            Self::Compute { .. } => None,
            Self::Write { to: peer, .. } | Self::Read { from: peer, .. } => Some(peer),
        }
    }
}

/// A list of operations for each actor of a graph. It promises nothing until
/// [`check`](crate::check) has turned it into a [`Plan`](crate::Plan).
#[derive(Clone, Debug)]
pub struct Schedule {
    pub(crate) graph: Graph,
    pub(crate) ops: Vec<Vec<Op>>,
}

impl Schedule {
    /// A schedule in which no actor does anything yet.
    pub fn new(graph: &Graph) -> Self {
        Self {
            graph: graph.clone(),
            ops: vec![Vec::new(); graph.actor_count()],
        }
    }

    /// The graph that the operations refer to.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// An actor's operations, in order. Panics if the graph has no such actor.
    pub fn ops(&self, actor: ActorId) -> &[Op] {
        &self.ops[actor.index()]
    }

    /// An actor's operations, to change. Panics if the graph has no such actor.
    pub fn ops_mut(&mut self, actor: ActorId) -> &mut Vec<Op> {
        &mut self.ops[actor.index()]
    }

    /// Adds an operation to the end of an actor's list. Panics if the graph has no such actor.
    pub fn push(&mut self, actor: ActorId, op: Op) {
        self.ops_mut(actor).push(op);
    }
}
