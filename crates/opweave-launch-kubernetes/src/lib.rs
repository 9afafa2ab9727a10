//! Runs opweave jobs on a plain Kubernetes cluster, with no operator or add-on.
//!
//! An attempt is an Indexed Job, a headless Service through which its pods find rank 0, and a
//! Secret. The cluster itself enforces the time limit and stops a role's other pods when one fails,
//! so both hold with no client attached. Where Kueue is installed, its local queues are the queues.
//!
//! ```
//! use opweave_job::{JobSpec, Role};
//! use opweave_backend::Launcher;
//! use opweave_launch_kubernetes::KubernetesLauncher;
//!
//! let role = Role::new(["python", "train.py"]).image("trainer:1.4").replicas(4).gpus(8);
//! let mut job = JobSpec::new(role).on("kubernetes");
//! job.settings.set("kubernetes", "namespace", "research")?;
//! KubernetesLauncher::new().accepts(&job)?;
//! # Ok::<(), opweave_backend::Error>(())
//! ```
//!
//! `docs/kubernetes.md` has the keys of the `[kubernetes]` table, and the role that a user needs.
//!
//! The default feature `latest` turns on k8s-openapi's of that name. A program can have only one of
//! its version features, so one that picks its own depends on this crate with
//! `default-features = false`, and registers the launcher itself.

mod cluster;
mod code;
mod kueue;
mod launcher;
mod logs;
mod marks;
mod place;
mod render;
mod run;
mod settings;
mod state;

pub use launcher::KubernetesLauncher;

/// The name in `--on`, in job ids and of the settings table.
const BACKEND: &str = "kubernetes";
