//! The choice of a measured model's split.

use std::path::PathBuf;

use opweave::graph::Transport;
use opweave::job::Size;
use opweave::pipeline::split::{self, Measurement, Ordering, Rank, Refusal, Setup};
use opweave::pipeline::{Named, Order};
use opweave::text::Source;
use pyo3::prelude::*;

use crate::errors::usage;
use crate::plan::Plan;

/// A measurement file, as JSON.
#[pyfunction]
pub(crate) fn read_measurement(path: PathBuf) -> PyResult<String> {
    let source = Source::read(path).map_err(usage)?;
    Ok(Measurement::read(&source).map_err(usage)?.to_json())
}

/// The bytes in a size such as `40GiB`.
#[pyfunction]
pub(crate) fn size(text: &str) -> PyResult<u64> {
    Ok(text.parse::<Size>().map_err(usage)?.bytes())
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Wanted {
    /// A name or `auto`, unless there is an `order`.
    schedule: String,
    order: Option<String>,
    /// Each one's speed and memory.
    ranks: Vec<(f64, f64)>,
    microbatches: usize,
    copies: usize,
    on_gpus: bool,
    cuts: Option<Vec<usize>>,
}

/// The split as JSON with its plan, or else why none fits and how many ranks would.
#[derive(IntoPyObject)]
pub(crate) enum Chosen {
    Split(String, Plan),
    NoFit(String, Option<usize>),
}

#[pyfunction]
pub(crate) fn choose_split(py: Python<'_>, model: String, wanted: Wanted) -> PyResult<Chosen> {
    let source = Source::from_bytes("the measurement", model).map_err(usage)?;
    let model = Measurement::read(&source).map_err(usage)?;
    let schedule = match (wanted.order, &*wanted.schedule) {
        (Some(order), _) => order.parse::<Order>().map_err(usage)?.into(),
        (None, "auto") => Ordering::Auto,
        (None, name) => name.parse::<Named>().map_err(usage)?.into(),
    };
    let ranks = (wanted.ranks.iter()).map(|&(speed, memory)| Rank::new(speed, memory));
    let mut setup = Setup::new(schedule, ranks, wanted.microbatches);
    setup.copies = wanted.copies;
    if wanted.on_gpus {
        setup.transport = Transport::Nccl;
    }
    let found = py.detach(|| match &wanted.cuts {
        Some(cuts) => {
            setup.chunks = (cuts.len() + 1) / setup.ranks.len().max(1);
            split::evaluate(&model, &setup, cuts)
        }
        None => split::choose(&model, &setup),
    });
    match found {
        Ok(split) => Ok(Chosen::Split(split.to_json(), Plan(split.plan))),
        Err(Refusal::NoFit {
            message,
            ranks_needed,
            ..
        }) => Ok(Chosen::NoFit(message, ranks_needed)),
        Err(refusal) => Err(usage(refusal.to_string())),
    }
}
