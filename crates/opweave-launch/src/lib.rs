//! One launcher and one handle for every backend.
//!
//! [`Launchers`] takes a [`JobSpec`](opweave_job::JobSpec), chooses its backend and queue, and gives
//! a [`JobHandle`]. Whatever the backend:
//!
//! - A launch gives a live handle or an error, and an error leaves nothing behind.
//! - A job is a gang. The first worker to fail stops the rest, and is named as the cause.
//! - An outcome is written once, and only when the backend has confirmed the end. A failed status
//!   call never ends a job.
//! - Any later process can [attach](Launchers::attach) to a job by its id.
//!
//! One process at a time supervises a job, as a task of its Tokio runtime: the launching process,
//! or a keeper process that it left behind, or else the next one to wait for the job.
//!
//! ```no_run
//! use opweave_job::{JobSpec, Role};
//! use opweave_launch::{Launcher, Launchers, Result};
//!
//! async fn train(backend: impl Launcher) -> Result<()> {
//!     let job = JobSpec::new(Role::new(["python", "train.py"]).replicas(2));
//!     let handle = Launchers::new().register(backend).launch(job).await?;
//!     let status = handle.follow(std::io::stdout(), std::io::stderr()).await?;
//!     println!("{status}");
//!     Ok(())
//! }
//! ```
//!
//! To add a backend, implement the traits of `opweave-backend`, and run `opweave-conformance` on it.

mod advice;
mod choice;
mod code;
mod context;
mod handle;
mod hook;
mod job;
mod launchers;
mod supervision;

pub use choice::order;
pub use handle::{JobHandle, StatusStream, Summary, UserSignals};
pub use hook::Hook;
pub use launchers::{Launchers, Many};
pub use opweave_backend::{
    Error, ErrorKind, Feed, Launcher, Listing, LogChunk, LogQuery, LogStream, Notice, QueueQuery,
    Result, Stream, UserSignal, need,
};
