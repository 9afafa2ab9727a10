//! Runs an actor's part of a [`Plan`](opweave_schedule::Plan).
//!
//! Every rank runs the same program: it joins the [`Job`], builds the same plan, and gives the
//! tasks of its own [`Actor`] as closures. The plan then runs any number of times, in one of two ways:
//!
//! - [`InStep`], for training: every rank calls `step` once for each execution.
//! - Driven, for serving: a [`Caller`] on one rank submits executions, and the actors serve them.
//!
//! A task's error or panic fails that execution wherever it is waited for, and the next one
//! works. Only a lost rank or a broken transport ends the job, on every rank and by name.
//!
//! ```
//! use opweave_exec::{Actor, Job, Tensor};
//! use opweave_graph::{Graph, Task};
//!
//! let graph = Graph::builder()
//!     .task(Task::new("double", "A").takes_input())
//!     .task(Task::new("total", "B").input("double"))
//!     .output("total")
//!     .build()?;
//! let plan = opweave_schedule::plan(&graph)?;
//!
//! // Alone in its job, this process runs both actors, as threads.
//! let caller = Job::alone()?.run(&plan).drive(|_name| {
//!     Actor::new(0.0f32)
//!         .task("double", |_, task| Ok(Tensor::scalar(2.0 * task.argument().tensor()?.item::<f32>()?)))
//!         .task("total", |total, task| {
//!             *total += task.input(0)?.tensor()?.item::<f32>()?;
//!             Ok(Tensor::scalar(*total))
//!         })
//! })?;
//! caller.call(Tensor::scalar(1.0f32))?;
//! assert_eq!(caller.call(Tensor::scalar(2.0f32))?[0][0].item::<f32>()?, 6.0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! This crate knows no transport but threads. The `opweave` crate wires in the others.

#[doc(hidden)]
pub mod device;
#[doc(hidden)]
pub mod internal;
pub mod transport;

mod actor;
mod board;
mod builder;
mod collective;
mod deadlock;
mod driven;
mod engine;
mod error;
mod in_step;
mod job;
mod post;
mod recording;
mod run;
mod setup;
mod task;
mod tensor;
mod watch;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use actor::Actor;
pub use builder::JobBuilder;
pub use driven::{Caller, Pending};
pub use error::{BoxError, Error, ErrorKind};
pub use in_step::InStep;
pub use job::Job;
pub use run::Run;
pub use task::Context;
pub use tensor::Tensor;
pub use tensor::dtype::{DType, Element};
pub use tensor::layout::Layout;
pub use tensor::value::{Outputs, Value};
pub use tensor::writable::TensorMut;

/// No lock here is held across a user's code, so a poisoned one guards nothing half-done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
