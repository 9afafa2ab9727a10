//! The graph itself: immutable, and cheap to clone.

use std::fmt;
use std::sync::Arc;

use crate::collective::Group;
use crate::names::Names;
use crate::resolve;
use crate::{
    ActorId, Collective, CollectiveId, CollectiveRef, Error, GraphBuilder, Name, Task, TaskId,
    TaskRef, Transport,
};

/// A well-formed graph of tasks. Clones share their data.
///
/// Like a slice, a method that takes an id panics if the id is out of this graph's range.
#[derive(Clone)]
pub struct Graph {
    pub(crate) data: Arc<Data>,
}

#[derive(Clone)]
pub(crate) struct Data {
    pub(crate) transport: Transport,
    pub(crate) latency: f64,
    pub(crate) bandwidth: Option<f64>,
    pub(crate) memory_limit: Option<f64>,
    pub(crate) actor_names: Names,
    pub(crate) task_names: Names,
    pub(crate) rows: Vec<Row>,
    /// Each task's inputs, then its `after`, end to end.
    pub(crate) edges: Vec<TaskId>,
    pub(crate) bind_order: Vec<Vec<TaskId>>,
    pub(crate) groups: Vec<Group>,
    pub(crate) outputs: Vec<TaskId>,
}

#[derive(Clone)]
pub(crate) struct Row {
    pub(crate) cost: f64,
    pub(crate) memory: f64,
    pub(crate) size: f64,
    pub(crate) actor: ActorId,
    pub(crate) inputs_at: u32,
    pub(crate) after_at: u32,
    pub(crate) edges_end: u32,
    pub(crate) collective: Option<CollectiveId>,
    pub(crate) transport: Option<Transport>,
    pub(crate) takes_input: bool,
}

impl Graph {
    /// Starts an empty graph.
    pub fn builder() -> GraphBuilder {
        GraphBuilder::default()
    }

    pub(crate) fn new(data: Data) -> Self {
        Self {
            data: Arc::new(data),
        }
    }

    /// How many tasks there are: at least one.
    #[inline]
    pub fn task_count(&self) -> usize {
        self.data.rows.len()
    }

    /// The tasks, as listed.
    pub fn tasks(
        &self,
    ) -> impl ExactSizeIterator<Item = TaskRef<'_>> + DoubleEndedIterator + Clone {
        (0..self.task_count()).map(|index| self.task(TaskId::from_index(index)))
    }

    /// The task with this id.
    #[inline]
    pub fn task(&self, id: TaskId) -> TaskRef<'_> {
        TaskRef {
            data: &self.data,
            row: &self.data.rows[id.index()],
            id,
        }
    }

    /// The task with this name.
    pub fn find_task(&self, name: &str) -> Option<TaskId> {
        self.data.task_names.find(name).map(TaskId::from_index)
    }

    /// How many actors there are: at least one.
    #[inline]
    pub fn actor_count(&self) -> usize {
        self.data.actor_names.len()
    }

    /// The actors, in rank order.
    pub fn actors(
        &self,
    ) -> impl ExactSizeIterator<Item = ActorId> + DoubleEndedIterator + Clone + use<> {
        (0..self.actor_count()).map(ActorId::from_index)
    }

    /// The name of an actor.
    #[inline]
    pub fn actor_name(&self, actor: ActorId) -> &str {
        self.data.actor_names.get(actor.index())
    }

    /// The actor with this name.
    pub fn find_actor(&self, name: &str) -> Option<ActorId> {
        self.data.actor_names.find(name).map(ActorId::from_index)
    }

    /// An actor's tasks as listed, which is its bind order.
    pub fn tasks_of(&self, actor: ActorId) -> &[TaskId] {
        &self.data.bind_order[actor.index()]
    }

    /// The collectives, as listed.
    pub fn collectives(&self) -> impl ExactSizeIterator<Item = CollectiveRef<'_>> + Clone {
        (0..self.data.groups.len()).map(|index| self.collective(CollectiveId::from_index(index)))
    }

    /// The collective with this id.
    pub fn collective(&self, id: CollectiveId) -> CollectiveRef<'_> {
        CollectiveRef {
            group: &self.data.groups[id.index()],
            id,
            graph_transport: self.data.transport,
        }
    }

    /// The tasks whose values an execution returns.
    pub fn outputs(&self) -> &[TaskId] {
        &self.data.outputs
    }

    /// The transport of the tasks and collectives that name none.
    pub fn transport(&self) -> Transport {
        self.data.transport
    }

    /// How long a transfer takes, whatever its size.
    pub fn latency(&self) -> f64 {
        self.data.latency
    }

    /// How much [`size`](TaskRef::size) crosses in one unit of time. With none, size takes no time.
    pub fn bandwidth(&self) -> Option<f64> {
        self.data.bandwidth
    }

    /// The most memory that an actor may hold after any task.
    pub fn memory_limit(&self) -> Option<f64> {
        self.data.memory_limit
    }

    /// The same graph, with the same ids, and each task's cost as `cost` gives it.
    ///
    /// # Errors
    ///
    /// Names the first task whose new cost is negative or not finite.
    pub fn with_costs(&self, mut cost: impl FnMut(TaskRef<'_>) -> f64) -> Result<Self, Error> {
        let mut data = Data::clone(&self.data);
        for (task, row) in self.tasks().zip(&mut data.rows) {
            row.cost = resolve::cost(task.name(), cost(task)).map_err(Error)?;
        }
        Ok(Self::new(data))
    }

    /// The same graph, in which each task changes its actor's memory by what `memory` gives.
    ///
    /// # Errors
    ///
    /// Names a task whose amount is not finite or is too large.
    pub fn with_memory(&self, mut memory: impl FnMut(TaskRef<'_>) -> f64) -> Result<Self, Error> {
        let mut builder = self.to_builder();
        for (task, copy) in self.tasks().zip(&mut builder.tasks) {
            copy.memory = memory(task);
        }
        builder.build()
    }

    /// A builder that holds this graph, to change its settings or add to it.
    pub fn to_builder(&self) -> GraphBuilder {
        let name = |id: TaskId| Name::new(self.task(id).name());
        let names = |ids: &[TaskId]| ids.iter().copied().map(name).collect();
        let task = |task: TaskRef<'_>| Task {
            name: task.name().into(),
            actor: self.actor_name(task.actor()).into(),
            inputs: names(task.inputs()),
            after: names(task.after()),
            cost: task.cost(),
            memory: task.memory(),
            size: task.size(),
            transport: task.row.transport,
            takes_input: task.takes_input(),
        };
        let collective = |group: &Group| Collective {
            kind: group.kind,
            tasks: names(&group.tasks),
            op: Some(group.op),
            root: Some(name(group.root).into()),
            transport: group.transport,
        };
        GraphBuilder {
            transport: self.transport(),
            latency: self.latency(),
            bandwidth: self.bandwidth(),
            memory_limit: self.memory_limit(),
            actors: Some(self.data.actor_names.iter().map(Name::new).collect()),
            tasks: self.tasks().map(task).collect(),
            collectives: self.data.groups.iter().map(collective).collect(),
            outputs: names(self.outputs()),
        }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("actors", &self.actor_count())
            .field("tasks", &self.task_count())
            .finish_non_exhaustive()
    }
}
