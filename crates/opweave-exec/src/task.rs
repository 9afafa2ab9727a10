//! What a running task can see.

use std::cell::RefCell;
use std::fmt;

use opweave_graph::{Graph, TaskId};

use crate::engine::{Links, Slot};
use crate::error::{Error, Result};
use crate::tensor::{DType, Layout, TensorMut, Value};

/// What a running task can see: which task it is, its inputs, and room for its output.
pub struct Context<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) task: TaskId,
    pub(crate) execution: u64,
    pub(crate) argument: Option<&'a Value>,
    pub(crate) slots: &'a [Slot],
    pub(crate) inputs: &'a [usize],
    /// Those to whom the value will be sent.
    pub(crate) readers: &'a [usize],
    pub(crate) links: RefCell<&'a mut Links>,
}

impl<'a> Context<'a> {
    /// The task's name.
    pub fn name(&self) -> &'a str {
        self.graph.task(self.task).name()
    }

    /// The task's id in the graph.
    pub fn id(&self) -> TaskId {
        self.task
    }

    /// The name of its actor.
    pub fn actor(&self) -> &'a str {
        self.graph.actor_name(self.graph.task(self.task).actor())
    }

    /// How many executions of this run came before this one.
    pub fn execution(&self) -> u64 {
        self.execution
    }

    /// The values of the task's `inputs`, in the order in which the graph lists them.
    #[inline]
    pub fn inputs(
        &self,
    ) -> impl ExactSizeIterator<Item = &'a Value> + DoubleEndedIterator + use<'a> {
        let slots = self.slots;
        self.inputs.iter().map(move |&slot| &slots[slot].value)
    }

    /// One of those values. Fails if the task has no such input.
    #[inline]
    pub fn input(&self, index: usize) -> Result<&'a Value> {
        let missing = || {
            Error::usage(format_args!(
                "there is no input {index}: the task has {} inputs",
                self.inputs.len()
            ))
        };
        self.inputs
            .get(index)
            .map(|&slot| &self.slots[slot].value)
            .ok_or_else(missing)
    }

    /// The input of the whole execution, as given to `step` or `submit`. It is empty unless the
    /// graph marks this task as `takes_input`.
    #[inline]
    pub fn argument(&self) -> &'a Value {
        static EMPTY: Value = Value::EMPTY;
        self.argument.unwrap_or(&EMPTY)
    }

    /// Room for a tensor of the task's value, right in the channel where that saves a copy.
    /// It holds whatever was there before, so write all of it.
    ///
    /// Fails without taking any memory if the value goes to another rank, and the tensor is past
    /// the [pool limit](crate::JobBuilder::pool_limit).
    #[inline]
    pub fn output(&self, dtype: DType, shape: &[usize]) -> Result<TensorMut> {
        self.links
            .borrow_mut()
            .tensor(Layout::new(dtype, shape)?, self.readers)
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Context(task {:?}, execution {})",
            self.name(),
            self.execution
        )
    }
}
