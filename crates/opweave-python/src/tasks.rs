//! Python callables as an actor's tasks.

use std::collections::HashMap;
use std::sync::Arc;

use opweave::exec::{Actor, BoxError, Context, Value};
use opweave::graph::Graph;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::Raised;
use crate::plan::Plan;
use crate::value;

pub(crate) type Functions = HashMap<String, Py<PyAny>>;

pub(crate) struct Tasks {
    graph: Graph,
    functions: Vec<(String, Arc<Py<PyAny>>)>,
}

impl Tasks {
    pub(crate) fn new(plan: &Plan, functions: Functions) -> Self {
        let shared = |(name, function)| (name, Arc::new(function));
        Self {
            graph: plan.0.graph().clone(),
            functions: functions.into_iter().map(shared).collect(),
        }
    }

    /// The executor picks each actor's own from all the tasks, and names what is missing or unknown.
    pub(crate) fn actor(&self) -> Actor<'static, ()> {
        self.functions
            .iter()
            .fold(Actor::new(()), |actor, (name, function)| {
                let task = self.graph.find_task(name).map(|id| self.graph.task(id));
                let takes_input = task.is_some_and(|task| task.takes_input());
                let shared = task.is_some_and(|task| task.collective().is_some());
                let function = Arc::clone(function);
                actor.task(name, move |(), context| {
                    let outcome = Python::try_attach(|py| {
                        call(function.bind(py), context, takes_input, shared)
                            .map_err(|exception| BoxError::from(Raised::new(py, exception)))
                    });
                    outcome.unwrap_or_else(|| Err("Python is shutting down".into()))
                })
            })
    }
}

fn call(
    function: &Bound<'_, PyAny>,
    context: &Context<'_>,
    takes_input: bool,
    shared: bool,
) -> PyResult<Value> {
    let py = function.py();
    let values = takes_input
        .then(|| context.argument())
        .into_iter()
        .chain(context.inputs());
    let arguments: PyResult<Vec<_>> = values.map(|value| value::decode(py, value)).collect();
    let result = function.call1(PyTuple::new(py, arguments?)?)?;
    value::encode(
        &result,
        &|dtype, shape| context.output(dtype, shape),
        shared,
    )
}
