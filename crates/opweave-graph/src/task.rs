//! A task as it is described, and as a graph shows it.

use std::fmt;

use serde::Deserialize;

use crate::graph::{Data, Row};
use crate::{ActorId, CollectiveId, Name, TaskId};

/// How a value reaches other actors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Transport {
    /// Buffered: the writer never waits, and values may be read in any order.
    #[default]
    Host,
    /// Blocking and untagged: writer and reader wait for each other, and must agree on order.
    Nccl,
}

impl Transport {
    /// The name that files use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Nccl => "nccl",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// One step of one actor, which turns its inputs into one value.
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Task {
    /// Names the task and its value. Unique in the graph.
    #[cfg_attr(test, schemars(with = "String"))]
    pub(crate) name: Name,
    /// The actor that computes it.
    #[cfg_attr(test, schemars(with = "String"))]
    pub(crate) actor: Name,
    /// The tasks whose values it takes, in order.
    #[serde(default, deserialize_with = "crate::limits::names")]
    #[cfg_attr(test, schemars(with = "Vec<String>"))]
    pub(crate) inputs: Vec<Name>,
    /// Tasks of the same actor that must run first, with no data passed.
    #[serde(default, deserialize_with = "crate::limits::names")]
    #[cfg_attr(test, schemars(with = "Vec<String>"))]
    pub(crate) after: Vec<Name>,
    /// How long it computes, in any one unit.
    #[serde(default = "unit_cost")]
    #[cfg_attr(test, schemars(range(min = 0)))]
    pub(crate) cost: f64,
    /// What it adds to its actor's held memory or, if negative, frees.
    #[serde(default)]
    pub(crate) memory: f64,
    /// How large its value is, in the unit of `memory`.
    #[serde(default)]
    #[cfg_attr(test, schemars(range(min = 0)))]
    pub(crate) size: f64,
    /// How its value reaches other actors; by default as the graph says.
    #[serde(default)]
    pub(crate) transport: Option<Transport>,
    /// Whether it also gets the execution's input.
    #[serde(default)]
    pub(crate) takes_input: bool,
}

fn unit_cost() -> f64 {
    1.0
}

impl Task {
    /// A task with no inputs that costs 1 and holds no memory.
    pub fn new(name: impl Into<String>, actor: impl Into<String>) -> Self {
        Self {
            name: name.into().into(),
            actor: actor.into().into(),
            inputs: Vec::new(),
            after: Vec::new(),
            cost: unit_cost(),
            memory: 0.0,
            size: 0.0,
            transport: None,
            takes_input: false,
        }
    }

    /// Adds an input. It may name a task that is added later.
    #[must_use]
    pub fn input(self, task: impl Into<String>) -> Self {
        self.inputs([task])
    }

    /// Adds inputs, in order.
    #[must_use]
    pub fn inputs(mut self, tasks: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.inputs
            .extend(tasks.into_iter().map(|task| Name::from(task.into())));
        self
    }

    /// Adds a task of the same actor that must run first, with no data passed.
    #[must_use]
    pub fn after(mut self, task: impl Into<String>) -> Self {
        self.after.push(task.into().into());
        self
    }

    /// Sets how long the task computes, in any one unit.
    #[must_use]
    pub fn cost(mut self, cost: f64) -> Self {
        self.cost = cost;
        self
    }

    /// Sets what the task adds to its actor's held memory or, if negative, frees.
    #[must_use]
    pub fn memory(mut self, memory: f64) -> Self {
        self.memory = memory;
        self
    }

    /// Sets how large the task's value is. That takes time to cross, at the graph's bandwidth, and
    /// another actor holds it from its read until its first use.
    #[must_use]
    pub fn size(mut self, size: f64) -> Self {
        self.size = size;
        self
    }

    /// Sets how the task's value reaches other actors, in place of the graph's transport.
    #[must_use]
    pub fn transport(mut self, transport: Transport) -> Self {
        self.transport = Some(transport);
        self
    }

    /// Gives the task the execution's input too.
    #[must_use]
    pub fn takes_input(mut self) -> Self {
        self.takes_input = true;
        self
    }

    pub(crate) fn edge_count(&self) -> usize {
        self.inputs.len() + self.after.len()
    }
}

/// A task of a [`Graph`](crate::Graph), with its names resolved.
#[derive(Clone, Copy)]
pub struct TaskRef<'g> {
    pub(crate) data: &'g Data,
    pub(crate) row: &'g Row,
    pub(crate) id: TaskId,
}

impl<'g> TaskRef<'g> {
    /// Its position in the graph.
    #[inline]
    pub fn id(self) -> TaskId {
        self.id
    }

    /// The name of the task and of its value.
    #[inline]
    pub fn name(self) -> &'g str {
        self.data.task_names.get(self.id.index())
    }

    /// The actor that computes it.
    #[inline]
    pub fn actor(self) -> ActorId {
        self.row.actor
    }

    /// The tasks whose values it takes, in order. One may appear several times.
    #[inline]
    pub fn inputs(self) -> &'g [TaskId] {
        &self.data.edges[self.row.inputs_at as usize..self.row.after_at as usize]
    }

    /// The tasks of the same actor that must run first, with no data passed.
    #[inline]
    pub fn after(self) -> &'g [TaskId] {
        &self.data.edges[self.row.after_at as usize..self.row.edges_end as usize]
    }

    /// How long it computes: finite and not negative.
    #[inline]
    pub fn cost(self) -> f64 {
        self.row.cost
    }

    /// What it adds to its actor's held memory or, if negative, frees.
    #[inline]
    pub fn memory(self) -> f64 {
        self.row.memory
    }

    /// How large its value is, in the unit of memory.
    #[inline]
    pub fn size(self) -> f64 {
        self.row.size
    }

    /// How its value reaches other actors: its own transport, or else the graph's.
    #[inline]
    pub fn transport(self) -> Transport {
        self.row.transport.unwrap_or(self.data.transport)
    }

    /// Whether it also gets the execution's input.
    #[inline]
    pub fn takes_input(self) -> bool {
        self.row.takes_input
    }

    /// The collective that it is a member of.
    #[inline]
    pub fn collective(self) -> Option<CollectiveId> {
        self.row.collective
    }
}

impl fmt::Debug for TaskRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskRef")
            .field("id", &self.id)
            .field("name", &self.name())
            .finish_non_exhaustive()
    }
}
