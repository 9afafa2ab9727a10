//! Runs opweave jobs on Slurm: one allocation per job, and one task per replica.
//!
//! It uses Slurm's own commands, and a folder on a disk that the compute nodes share with this
//! machine. The batch script stops the gang, keeps the time limits, restarts the job and writes down
//! how it ended, so none of that needs a client or Slurm's accounting.
//!
//! ```
//! use opweave_job::{JobSpec, Role};
//! use opweave_backend::Launcher;
//! use opweave_launch_slurm::SlurmLauncher;
//!
//! let mut job = JobSpec::new(Role::new(["python", "train.py"]).replicas(4).gpus(8)).queue("gpu-*");
//! job.settings.set("slurm", "account", "research")?;
//! SlurmLauncher::new().accepts(&job)?;
//! # Ok::<(), opweave_backend::Error>(())
//! ```
//!
//! The tests run on real Slurm, with and without accounting, and as a federation. Its nodes are
//! emulated on one host.

mod advice;
mod allocation;
mod cluster;
mod commands;
mod environment;
mod facts;
mod folder;
mod following;
#[cfg(fuzzing)]
mod fuzzing;
mod history;
mod launcher;
mod logs;
mod nesting;
mod options;
mod partitions;
mod placement;
mod quote;
mod record;
mod run;
mod script;
mod search;
mod submit;
mod time_limit;

#[cfg(fuzzing)]
pub use fuzzing::fuzz;
pub use launcher::SlurmLauncher;

const BACKEND: &str = "slurm";
