//! What a job is: its specification, its id and its status, and the files that describe it.
//!
//! These are plain values. Nothing here launches anything or knows how a backend works.
//!
//! ```
//! use opweave_job::{JobSpec, Role, Workers};
//!
//! let role = Role::new(["python", "train.py"]).replicas(4).gpus(8).workers(Workers::Gpus);
//! let job = JobSpec::new(role).named("train");
//! job.validate()?;
//! assert_eq!(job.world_size(), 32);
//! # Ok::<(), opweave_job::Error>(())
//! ```

mod config;
mod defaults;
mod error;
mod file;
mod id;
mod origin;
mod project;
mod role;
mod service;
mod settings;
mod spec;
mod status;
mod sweep;
mod torchx;
mod units;
mod validate;
mod weight;
mod workers;

pub use config::Config;
pub use error::Error;
pub use id::JobId;
pub use role::{Mount, Resources, Role};
pub use settings::Settings;
#[doc(hidden)]
pub use spec::DEFAULT_GRACE;
pub use spec::{JobSpec, Replica};
pub use status::{Reason, State, Status};
pub use sweep::{Member, Sweep};
pub use units::{Size, parse_duration};
pub use validate::MAX_REPLICAS;
pub use workers::Workers;
