//! Graphs, plans and their pictures.

use std::collections::HashMap;
use std::path::PathBuf;

use opweave::graph::{Graph, TaskRef};
use opweave::pipeline::{Action, Order, Pipeline, csv};
use opweave::schedule::{self, Schedule, Timing};
use opweave::text::Source;
use opweave::timeline;
use pyo3::prelude::*;

use crate::errors::{of_plan, usage};

/// A graph file or one of PyTorch's schedule CSVs, as JSON.
#[pyfunction]
pub(crate) fn read_graph(path: PathBuf) -> PyResult<String> {
    let source = Source::read(path).map_err(usage)?;
    if csv::is_csv(&source) {
        return Ok(csv::read(&source).map_err(usage)?.graph.to_json());
    }
    Ok(Graph::read(&source).map_err(usage)?.to_json())
}

/// A named schedule's graph, as JSON.
#[pyfunction]
pub(crate) fn pipeline(
    schedule: &str,
    ranks: usize,
    microbatches: usize,
    chunks: Option<usize>,
    copies: usize,
) -> PyResult<String> {
    let pipeline = Pipeline::new(schedule.parse().map_err(usage)?, ranks, microbatches);
    let pipeline = chunks.into_iter().fold(pipeline, Pipeline::chunks);
    let graph = pipeline.data_parallel(copies).graph();
    Ok(graph.map_err(usage)?.to_json())
}

/// The graph of an order that is given as CSV, repeated until it has so many microbatches.
#[pyfunction]
pub(crate) fn ordered(order: &str, microbatches: usize, copies: usize) -> PyResult<String> {
    let order = order.parse::<Order>().map_err(usage)?;
    let pipeline = Pipeline::in_order(order.repeated(microbatches));
    let graph = pipeline.data_parallel(copies).graph();
    Ok(graph.map_err(usage)?.to_json())
}

/// The stage, the pass and the microbatch of a named schedule's task.
#[pyfunction]
pub(crate) fn action(task: &str) -> Option<(usize, String, usize)> {
    Action::parse(task).map(|one| (one.stage, format!("{:?}", one.pass), one.microbatch))
}

#[pyclass(frozen, module = "opweave._native")]
pub(crate) struct Plan(pub(crate) schedule::Plan);

#[pymethods]
impl Plan {
    #[new]
    fn new(py: Python<'_>, graph: String, reorder: bool) -> PyResult<Self> {
        let plan = py.detach(|| {
            let graph = Graph::read(&Source::from_bytes("the graph", graph)?)?;
            match reorder {
                true => schedule::reorder(&graph).map(schedule::Reordered::into_plan),
                false => schedule::plan(&graph),
            }
        });
        plan.map(Self).map_err(of_plan)
    }

    #[staticmethod]
    fn read(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        let source = Source::read(path).map_err(usage)?;
        let (graph, schedule) = if csv::is_csv(&source) {
            let contents = csv::read(&source).map_err(usage)?;
            (contents.graph, contents.schedule)
        } else {
            let schedule = Schedule::read(&source).map_err(of_plan)?;
            (schedule.graph().clone(), Some(schedule))
        };
        let plan = py.detach(|| schedule.map_or_else(|| schedule::plan(&graph), schedule::check));
        plan.map(Self).map_err(of_plan)
    }

    #[getter]
    fn makespan(&self) -> f64 {
        self.0.makespan()
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    /// Its order as CSV, with its numbers of ranks, stages and microbatches.
    fn order(&self) -> PyResult<(String, usize, usize, usize)> {
        let order = Order::of_plan(&self.0).map_err(usage)?;
        Ok((
            order.to_string(),
            order.ranks(),
            order.stages(),
            order.microbatches(),
        ))
    }

    fn timeline(&self) -> Timeline {
        Timeline {
            timing: self.0.timing(),
            picture: timeline::Timeline::of_plan(&self.0),
        }
    }
}

#[pyclass(frozen, module = "opweave._native")]
pub(crate) struct Timeline {
    timing: Timing,
    picture: timeline::Timeline,
}

impl Timeline {
    pub(crate) fn of_run(timing: Timing) -> Self {
        Self {
            picture: timeline::Timeline::of_run(timing.clone()),
            timing,
        }
    }
}

#[pymethods]
impl Timeline {
    fn to_text(&self, width: usize) -> String {
        self.picture.to_text(width)
    }

    fn to_svg(&self) -> String {
        self.picture.to_svg()
    }

    fn to_trace(&self) -> String {
        self.picture.to_trace()
    }

    /// The same run, in which these tasks have changed their actor's memory by so much.
    fn with_memory(&self, changes: HashMap<String, f64>) -> PyResult<Self> {
        let change = |task: TaskRef<'_>| changes.get(task.name()).copied().unwrap_or(0.0);
        let graph = self.timing.graph().with_memory(change).map_err(usage)?;
        let mut timing = Timing::new(&graph);
        for actor in graph.actors() {
            let spans = self.timing.spans(actor).iter();
            spans.for_each(|&span| timing.push(actor, span));
        }
        Ok(Self::of_run(timing))
    }

    fn costed_graph(&self) -> PyResult<String> {
        Ok(self.timing.costed_graph().map_err(usage)?.to_json())
    }
}
