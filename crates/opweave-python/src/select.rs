//! The queue selectors. Each gives a new selection, which remembers what was dropped and why.

use std::path::PathBuf;

use opweave::launch;
use opweave::select::{self, Direction, JobQueue, Need, Order, Select};
use opweave::text::Source;
use pyo3::prelude::*;

use crate::errors::{Message, raise, usage};
use crate::launch::parse_job;

#[pyclass(frozen, module = "opweave._native")]
pub(crate) struct Selection(pub(crate) select::Selection);

impl Selection {
    /// Sorted by name, as on the command line, so that ties do not depend on the backend.
    pub(crate) fn of(queues: Vec<JobQueue>) -> Self {
        Self(queues.order_by(Order::Name, Direction::Ascending).explain())
    }
}

#[pymethods]
impl Selection {
    #[new]
    fn new(queues: String) -> PyResult<Self> {
        Ok(Self(parse(queues)?.explain()))
    }

    #[staticmethod]
    fn read(path: PathBuf) -> PyResult<Self> {
        Source::read(path)
            .and_then(|source| source.parse())
            .map(Self::of)
            .map_err(usage)
    }

    fn get_matching(&self, pattern: &str) -> Self {
        Self(self.0.clone().get_matching(pattern))
    }

    fn filter_resource(&self, job: String) -> PyResult<Self> {
        Ok(Self(self.0.clone().filter_resource(&need(Some(job))?)))
    }

    fn order_by(&self, order: &str, job: Option<String>, reverse: bool) -> PyResult<Self> {
        let unknown = || {
            let hint = format!("the orders are {}", Order::NAMES.join(", "));
            let what = format!("unknown order `{order}`");
            usage(Message::new(what, Some(&hint)))
        };
        let order = Order::from_name(order, &need(job)?).ok_or_else(unknown)?;
        let direction = match (order.best_first() == Direction::Ascending) != reverse {
            true => Direction::Ascending,
            false => Direction::Descending,
        };
        Ok(Self(self.0.clone().order_by(order, direction)))
    }

    /// Takes what a user's selector has returned.
    fn then(&self, stage: &str, queues: String) -> PyResult<Self> {
        let queues = parse(queues)?;
        Ok(Self(self.0.clone().then(stage, |_| queues)))
    }

    fn kept(&self) -> PyResult<String> {
        serde_json::to_string(self.0.kept()).map_err(usage)
    }

    /// Each queue's name, the stage that dropped it, and why.
    fn dropped(&self) -> Vec<(&str, &str, &str)> {
        let dropped = self.0.dropped().iter();
        dropped
            .map(|one| (&*one.queue.name, &*one.stage, &*one.reason))
            .collect()
    }

    fn warnings(&self) -> &[String] {
        self.0.warnings()
    }

    fn require_one(&self) -> PyResult<()> {
        self.0
            .clone()
            .into_result()
            .map(drop)
            .map_err(|error| raise("NoQueueError", error))
    }
}

fn parse(queues: String) -> PyResult<Vec<JobQueue>> {
    let queues = Source::from_bytes("the queues", queues).and_then(|source| source.parse());
    queues.map_err(|error| usage(Message::new(error.message(), error.hint())))
}

fn need(job: Option<String>) -> PyResult<Need> {
    job.map_or(Ok(Need::default()), |job| {
        Ok(launch::need(&parse_job(job)?))
    })
}
