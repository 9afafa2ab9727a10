//! Joining a job, and starting runs whose tasks are Python callables.

use std::collections::HashMap;
use std::sync::Arc;

use opweave::exec::{self, Actor, BoxError, Context, JobBuilder, Run, Settings, Value};
use opweave::graph::Graph;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::{self, Raised};
use crate::plan::Plan;
use crate::runs::{Caller, InStep};
use crate::waiting::{Closable, interrupted, seconds, wait};
use crate::{cuda, value};

type Functions = HashMap<String, Py<PyAny>>;

#[pyclass(frozen, module = "opweave._native")]
pub(crate) struct Job {
    job: Closable<exec::Job>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    world_size: usize,
    #[pyo3(get)]
    warning: Option<String>,
}

/// `opweave._exec._Options`.
#[derive(FromPyObject)]
struct Options {
    place: HashMap<String, usize>,
    in_flight: Option<usize>,
    timeout: Option<f64>,
    record: bool,
}

#[pymethods]
impl Job {
    #[staticmethod]
    fn join(py: Python<'_>, timeout: Option<f64>) -> PyResult<Self> {
        let (builder, timeout) = (builder(py, exec::builder())?, seconds(timeout)?);
        let join = || {
            let settings = timeout
                .into_iter()
                .fold(Settings::from_env()?, Settings::join_timeout);
            builder.join_with(settings)
        };
        wait(py, join).map(Self::new)
    }

    #[staticmethod]
    fn threads(py: Python<'_>, ranks: usize) -> PyResult<Vec<Self>> {
        if ranks == 0 {
            return Err(errors::usage("a job needs at least one rank"));
        }
        let builder = builder(py, exec::Job::builder())?;
        let jobs = wait(py, || builder.threads(ranks))?;
        Ok(jobs.into_iter().map(Self::new).collect())
    }

    fn in_step(
        &self,
        py: Python<'_>,
        plan: &Plan,
        functions: Functions,
        options: Options,
    ) -> PyResult<InStep> {
        let (run, tasks) = (self.run(plan, options)?, Tasks::new(plan, functions));
        wait(py, || run.in_step(tasks.actor())).map(InStep::new)
    }

    fn drive(
        &self,
        py: Python<'_>,
        plan: &Plan,
        functions: Functions,
        options: Options,
    ) -> PyResult<Caller> {
        let (run, tasks) = (self.run(plan, options)?, Tasks::new(plan, functions));
        wait(py, || run.drive(|_| tasks.actor())).map(Caller::new)
    }

    fn serve(
        &self,
        py: Python<'_>,
        plan: &Plan,
        functions: Functions,
        options: Options,
    ) -> PyResult<()> {
        let (run, tasks) = (self.run(plan, options)?, Tasks::new(plan, functions));
        wait(py, || run.serve(|_| tasks.actor()))
    }

    fn close(&self, py: Python<'_>) {
        self.job.close(py);
    }
}

impl Job {
    fn new(job: exec::Job) -> Self {
        Self {
            rank: job.rank(),
            world_size: job.world_size(),
            warning: job.warning().map(str::to_owned),
            job: Closable::new(job),
        }
    }

    fn run(&self, plan: &Plan, options: Options) -> PyResult<Run> {
        let run = self.job.get("the job")?.run(&plan.0);
        let run = run
            .timeout(seconds(options.timeout)?)
            .record(options.record);
        let run = options.in_flight.into_iter().fold(run, Run::in_flight);
        Ok(options
            .place
            .into_iter()
            .fold(run, |run, (actor, rank)| run.place(actor, rank)))
    }
}

fn builder(py: Python<'_>, builder: JobBuilder) -> PyResult<JobBuilder> {
    cuda::wire(py, builder.interrupt(interrupted))
}

struct Tasks {
    graph: Graph,
    functions: Vec<(String, Arc<Py<PyAny>>)>,
}

impl Tasks {
    fn new(plan: &Plan, functions: Functions) -> Self {
        let shared = |(name, function)| (name, Arc::new(function));
        Self {
            graph: plan.0.graph().clone(),
            functions: functions.into_iter().map(shared).collect(),
        }
    }

    /// The executor picks each actor's own from all the tasks, and names what is missing or unknown.
    fn actor(&self) -> Actor<'static, ()> {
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
