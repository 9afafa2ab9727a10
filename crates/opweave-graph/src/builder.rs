//! Describing a graph in code.

use crate::{Collective, Error, Graph, Name, Task, Transport};

/// Collects the parts of a [`Graph`]. Nothing is checked until [`build`](Self::build).
#[derive(Clone, Debug, Default)]
pub struct GraphBuilder {
    pub(crate) transport: Transport,
    pub(crate) latency: f64,
    pub(crate) bandwidth: Option<f64>,
    pub(crate) memory_limit: Option<f64>,
    pub(crate) actors: Option<Vec<Name>>,
    pub(crate) tasks: Vec<Task>,
    pub(crate) collectives: Vec<Collective>,
    pub(crate) outputs: Vec<Name>,
}

impl GraphBuilder {
    /// Adds a task. An actor computes its tasks in the order that they are added.
    pub fn task(&mut self, task: Task) -> &mut Self {
        self.tasks.push(task);
        self
    }

    /// Adds tasks, in order.
    pub fn tasks(&mut self, tasks: impl IntoIterator<Item = Task>) -> &mut Self {
        self.tasks.extend(tasks);
        self
    }

    /// Adds a collective.
    pub fn collective(&mut self, collective: Collective) -> &mut Self {
        self.collectives.push(collective);
        self
    }

    /// Adds a task whose value the execution returns.
    pub fn output(&mut self, task: impl Into<String>) -> &mut Self {
        self.outputs.push(task.into().into());
        self
    }

    /// Sets the actors in rank order, in place of the order in which tasks first name them.
    pub fn actors(&mut self, actors: impl IntoIterator<Item = impl Into<String>>) -> &mut Self {
        self.actors = Some(
            actors
                .into_iter()
                .map(|actor| Name::from(actor.into()))
                .collect(),
        );
        self
    }

    /// Sets the transport of the tasks and collectives that name none, in place of `host`.
    pub fn transport(&mut self, transport: Transport) -> &mut Self {
        self.transport = transport;
        self
    }

    /// Sets how long a transfer takes, in the unit of the costs.
    pub fn latency(&mut self, latency: f64) -> &mut Self {
        self.latency = latency;
        self
    }

    /// Sets how much [`size`](Task::size) crosses in one unit of time, on top of the latency.
    pub fn bandwidth(&mut self, bandwidth: f64) -> &mut Self {
        self.bandwidth = Some(bandwidth);
        self
    }

    /// Sets the most memory that an actor may hold after any task.
    pub fn memory_limit(&mut self, limit: f64) -> &mut Self {
        self.memory_limit = Some(limit);
        self
    }

    /// Resolves the names and checks the numbers.
    ///
    /// # Errors
    ///
    /// Names the first thing that is wrong, such as an unknown input or a negative cost.
    pub fn build(&self) -> Result<Graph, Error> {
        crate::resolve::resolve(self).map(Graph::new).map_err(Error)
    }
}
