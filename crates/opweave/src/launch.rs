//! Launching jobs, with the default launchers wired in.
//!
//! [`run`] is the short way:
//!
//! ```no_run
//! use opweave::job::{JobSpec, Role};
//!
//! let job = JobSpec::new(Role::new(["python", "train.py"]).replicas(4));
//! let status = opweave::launch::run(job)?;
//! println!("{status}");
//! # Ok::<(), opweave::launch::Error>(())
//! ```
//!
//! [`launchers`] gives the rest: dry runs, detaching, attaching, hooks and launchers of your own.

use std::io;

pub use opweave_backend as backend;
pub use opweave_conformance as conformance;
use opweave_job::{JobSpec, Status};
pub use opweave_launch::{
    Error, ErrorKind, Feed, Hook, JobHandle, Launcher, Launchers, Listing, LogChunk, LogQuery,
    LogStream, Many, Notice, QueueQuery, Result, StatusStream, Stream, Summary, UserSignal,
    UserSignals, need, order,
};
#[cfg(feature = "aws-batch")]
pub use opweave_launch_aws_batch::AwsBatchLauncher;
#[cfg(feature = "docker")]
pub use opweave_launch_docker::DockerLauncher;
#[cfg(feature = "kubernetes")]
pub use opweave_launch_kubernetes::KubernetesLauncher;
pub use opweave_launch_process::LocalLauncher;
#[cfg(feature = "slurm")]
pub use opweave_launch_slurm::SlurmLauncher;

use crate::logging;

/// Every backend that is built in: `local`, and one for each Cargo feature. Nothing is touched
/// until one is used.
///
/// A job that names no backend runs on `docker` if it has an image, and otherwise on `local`. The
/// settings files are not read; add them with [`Launchers::config`].
pub fn launchers() -> Launchers {
    logging::init_or_complain();
    let mut launchers = Launchers::new().register(LocalLauncher::new());
    for backend in ["docker", "kubernetes", "aws-batch", "slurm"] {
        launchers = launchers.absent(
            backend,
            &format!("build opweave with its `{backend}` feature"),
        );
    }
    #[cfg(feature = "aws-batch")]
    let launchers = launchers.register(AwsBatchLauncher::new());
    #[cfg(feature = "docker")]
    let launchers = launchers.register(DockerLauncher::new());
    #[cfg(feature = "kubernetes")]
    let launchers = launchers.register(KubernetesLauncher::new());
    #[cfg(feature = "slurm")]
    let launchers = launchers.register(SlurmLauncher::new());
    launchers
}

/// Launches `job` on [`launchers`], copies its output to this process's own, and blocks until it
/// has its outcome. Local workers end with this process.
pub fn run(job: JobSpec) -> Result<Status> {
    logging::init().map_err(|fault| Error::invalid(fault.message).with_hints(fault.hint))?;
    launchers().run(job, io::stdout(), io::stderr())
}
