//! Takes a distributed ML job from "which queue?" to "last tensor delivered".
//!
//! This crate only gathers the others, and wires in their defaults. It is two pipes of plain
//! values, which meet only in a worker's environment variables:
//!
//! | Step | Modules | From | To |
//! | --- | --- | --- | --- |
//! | Select | [`select`] | `Vec<JobQueue>` | the queues that fit, best first |
//! | Launch | [`job`], [`launch`] | `JobSpec` | `JobHandle`, `Status`, logs |
//! | Plan | [`graph`], [`pipeline`], [`schedule`], [`timeline`] | `Graph` | a `Plan` that cannot deadlock |
//! | Execute | [`exec`] | `Plan` | outputs |
//!
//! This program launches two copies of itself, and one sends the other a number:
//!
//! ```no_run
//! use opweave::exec::{self, Actor, BoxError, Tensor};
//! use opweave::graph::{Graph, Task};
//! use opweave::job::{JobSpec, Role};
//!
//! fn main() -> Result<(), BoxError> {
//!     if std::env::var_os("RANK").is_none() {
//!         let program = std::env::current_exe()?.display().to_string();
//!         let status = opweave::launch::run(JobSpec::new(Role::new([program]).replicas(2)))?;
//!         println!("{status}");
//!         return Ok(());
//!     }
//!
//!     let graph = Graph::builder()
//!         .task(Task::new("make", "A"))
//!         .task(Task::new("show", "B").input("make"))
//!         .build()?;
//!     let actor = Actor::new(())
//!         .task("make", |(), _| Ok(Tensor::scalar(7i64)))
//!         .task("show", |(), task| {
//!             println!("{}", task.input(0)?.tensor()?.item::<i64>()?);
//!             Ok(())
//!         });
//!     let plan = opweave::schedule::plan(&graph)?;
//!     exec::join()?.run(&plan).in_step(actor)?.step(())?;
//!     Ok(())
//! }
//! ```
//!
//! # Features
//!
//! None is on by default, which leaves local processes, shared memory and TCP.
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `docker`, `kubernetes`, `aws-batch`, `slurm` | that backend, to [`launch::launchers`] |
//! | `dag` | the graph of [`schedule::Operations`] as a `daggy::Dag` |
//! | `nccl` | GPU tensors over NCCL, to [`exec::join`]. It builds without CUDA |

pub mod exec;
pub mod launch;
#[doc(hidden)]
pub mod logging;

pub use opweave_graph as graph;
pub use opweave_job as job;
pub use opweave_pipeline as pipeline;
pub use opweave_schedule as schedule;
pub use opweave_select as select;
pub use opweave_timeline as timeline;

/// A file's text, which the readers of jobs, queues, graphs and plans take.
pub mod text {
    pub use opweave_text::{Error, Source};
}

/// Compiles the Rust in the manual, and runs what needs no job.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../../docs/executing.md")]
    struct Executing;
    #[doc = include_str!("../../../docs/jobs.md")]
    struct Jobs;
    #[cfg(feature = "nccl")]
    #[doc = include_str!("../../../docs/nccl.md")]
    struct Nccl;
}
