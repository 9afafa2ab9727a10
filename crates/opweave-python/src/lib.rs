//! `opweave._native`, the part of the Python package that is written in Rust.
//!
//! Nothing here is public: users see the plain classes in `python/opweave`, and `_native.pyi`
//! there lists what this module offers. Jobs, queues and graphs cross as the JSON of their files.
//! Every wait gives up the interpreter lock and ends on Ctrl-C.

#![cfg(feature = "extension")]

mod arrays;
mod calling;
mod cuda;
mod errors;
mod job;
mod launch;
mod plan;
mod runs;
mod select;
mod split;
mod tasks;
mod value;
mod waiting;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `opweave` command, and returns its exit code.
#[pyfunction]
fn main(py: Python<'_>, args: Vec<OsString>) -> u8 {
    py.detach(|| opweave_cli::main(args))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        job::Job,
        launch::{Handle, Launchers, Stream, read_job},
        main,
        plan::{Plan, Timeline, action, ordered, pipeline, read_graph},
        runs::{Caller, InStep, Input, Pending, Run},
        select::Selection,
        split::{choose_split, read_measurement, size},
        waiting::end_other_waits,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
