//! What an actor holds as it goes through its operations.

use std::collections::HashSet;

use opweave_graph::{Graph, TaskId};

use crate::Op;

/// One actor's memory: what its tasks have added, and the values that it has read but not yet used.
#[derive(Clone, Debug)]
pub struct Holding<'g> {
    graph: &'g Graph,
    of_tasks: f64,
    unused: HashSet<TaskId>,
    read_early: f64,
}

impl<'g> Holding<'g> {
    /// An actor that holds nothing yet.
    pub fn new(graph: &'g Graph) -> Self {
        Self {
            graph,
            of_tasks: 0.0,
            unused: HashSet::new(),
            read_early: 0.0,
        }
    }

    /// Takes the actor's next operation. For a compute, it returns all that is held afterwards.
    #[inline]
    pub fn after(&mut self, op: Op) -> Option<f64> {
        let task = self.graph.task(op.task());
        match op {
            Op::Compute { .. } => {
                self.of_tasks += task.memory();
                if !self.unused.is_empty() {
                    self.used(task.inputs());
                }
                return Some(self.of_tasks + self.read_early);
            }
            Op::Read { value, .. } if task.size() > 0.0 && self.unused.insert(value) => {
                self.read_early += task.size();
            }
            _ => {}
        }
        None
    }

    /// The size of the values that wait for their first use.
    pub fn read_early(&self) -> f64 {
        self.read_early
    }

    fn used(&mut self, values: &[TaskId]) {
        for &value in values.iter().filter(|value| self.unused.remove(value)) {
            self.read_early -= self.graph.task(value).size();
        }
        // Fractions would leave their rounding behind.
        if self.unused.is_empty() {
            self.read_early = 0.0;
        }
    }
}
