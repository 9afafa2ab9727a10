//! Runs opweave jobs as Docker containers: one per replica, on a network of the job's own.
//!
//! The containers carry labels that say which job and ranks they run, and stay, with their logs,
//! until the job is removed. Docker does not stop a gang or enforce a time limit, so some process
//! has to supervise the job for those to work.
//!
//! ```
//! use opweave_job::{JobSpec, Role};
//! use opweave_backend::Launcher;
//! use opweave_launch_docker::DockerLauncher;
//!
//! let role = Role::new(["python", "train.py"]).replicas(2);
//! let docker = DockerLauncher::new();
//! assert!(docker.accepts(&JobSpec::new(role.clone().image("trainer:1.4"))).is_ok());
//! assert!(docker.accepts(&JobSpec::new(role)).is_err());
//! ```

mod container;
mod ends;
mod engine;
mod facts;
mod gpus;
mod host;
mod launcher;
mod login;
mod logs;
mod network;
mod note;
mod options;
mod podman;
mod pull;
mod reference;
mod request;
mod result_file;
mod run;
mod start;
mod startup;
mod unlogged;
mod upload;

pub use launcher::DockerLauncher;

const BACKEND: &str = "docker";
