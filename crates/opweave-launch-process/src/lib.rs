//! Runs opweave jobs as processes of this machine, on Linux.
//!
//! Each attempt has a *guard*: a forked copy of the supervising process that starts the workers,
//! adopts every process that they leave behind, and copies their output to the attempt's log. If
//! the supervisor dies, however it dies, the guard kills them all. It holds the job's ports and
//! GPUs until the last is gone. No binary is needed, and the caller's `main` is never run again.
//!
//! ```
//! use opweave_job::{JobSpec, Role, State};
//! use opweave_launch::Launchers;
//! use opweave_launch_process::LocalLauncher;
//!
//! # let state = tempfile::tempdir()?;
//! # tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
//! let launchers = Launchers::new().register(LocalLauncher::new()).state_dir(state.path());
//! let job = JobSpec::new(Role::new(["printenv", "RANK"]).replicas(2));
//! let handle = launchers.launch(job).await?;
//! let status = handle.follow(std::io::stdout(), std::io::stderr()).await?;
//! assert_eq!(status.state, State::Succeeded);
//! # Ok::<(), opweave_backend::Error>(())
//! # })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod environment;
#[cfg(fuzzing)]
mod fuzzing;
mod gang;
mod guard;
mod host;
mod join;
mod log;
mod ports;
mod program;
mod run;

use std::cell::LazyCell;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use opweave_backend::support::{gpus_wanted, role_fault};
use opweave_backend::{
    Attach, Attempt, Detached, Error, ErrorKind, Launch, Launcher, Listing, QueueQuery, Result,
    Run, async_trait,
};
use opweave_gpus::Ledger;
use opweave_job::JobSpec;
use opweave_select::JobQueue;
use serde::Deserialize;
use serde_json::json;

use crate::environment::Layout;
use crate::gang::Gang;
use crate::join::Outer;
use crate::run::{Orphan, Started};

#[cfg(fuzzing)]
pub use crate::fuzzing::fuzz;

const BACKEND: &str = "local";

/// The most processes that one local job may have.
const MAX_REPLICAS: u32 = 4_096;

/// The `local` backend.
#[derive(Debug, Default)]
pub struct LocalLauncher {
    /// Found on first use, unless they were given.
    gpus: OnceLock<Vec<String>>,
    outer: Option<Arc<Outer>>,
}

/// `[local]` has no keys.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct Settings {}

impl LocalLauncher {
    /// The launcher for this machine.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hands out these GPUs, in place of those in `CUDA_VISIBLE_DEVICES` or those that `nvidia-smi`
    /// lists.
    #[must_use]
    pub fn with_gpus(mut self, ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.gpus = OnceLock::from(ids.into_iter().map(Into::into).collect::<Vec<_>>());
        self
    }

    /// A launcher whose workers join the job that this process is a replica of, if every replica
    /// of that job does the same. With N workers, their `RANK` is this replica's × N plus their
    /// index. They inherit the outer job's address, ports, token and GPUs.
    ///
    /// A joined job's output can be read once, and then its disk space is given back.
    pub fn joining() -> Result<Self> {
        let outer = Some(Arc::new(Outer::from_env()?));
        Ok(Self {
            outer,
            ..Self::default()
        })
    }

    /// This machine as a queue, for the selectors.
    pub fn queue(&self) -> JobQueue {
        host::queue(self.gpus().len())
    }

    fn gpus(&self) -> &[String] {
        self.gpus.get_or_init(opweave_gpus::detect)
    }

    /// The GPUs that `job` may be given, without looking for any if it wants none.
    fn gpus_for(&self, job: &JobSpec) -> &[String] {
        if gpus_wanted(job) > 0 {
            self.gpus()
        } else {
            &[]
        }
    }
}

#[async_trait]
impl Launcher for LocalLauncher {
    fn backend(&self) -> &str {
        BACKEND
    }

    fn is_default(&self) -> bool {
        true
    }

    fn runs_workers(&self) -> bool {
        true
    }

    fn runs_services(&self) -> bool {
        true
    }

    fn ships_code(&self) -> bool {
        self.outer.is_none()
    }

    fn work_dir(&self, _job: &JobSpec, state_dir: &Path) -> Option<PathBuf> {
        Some(state_dir.join("work"))
    }

    fn sees_activity(&self) -> bool {
        true
    }

    fn accepts(&self, job: &JobSpec) -> Result<()> {
        let Settings {} = job.settings.get(BACKEND)?;
        let counts = [
            ("replicas", job.replica_count()),
            ("workers", job.rank_count()),
        ];
        if let Some((key, _)) = counts.iter().find(|(_, count)| *count > MAX_REPLICAS) {
            return Err(Error::invalid(format_args!(
                "the job has more `{key}` than the limit of {MAX_REPLICAS} local processes"
            )));
        }
        job.check_copies(BACKEND, |_, role| role.replicas * role.worker_count())?;
        for role in &job.roles {
            let (resources, has_gpus) = (&role.resources, role.resources.gpus > 0);
            let refused = [
                (
                    role.image.is_some(),
                    "a local process cannot run in an `image`",
                ),
                (
                    !role.mounts.is_empty(),
                    "a local process cannot have `mounts`",
                ),
                (
                    resources.instance_type.is_some(),
                    "a local process cannot ask for an `instance_type`",
                ),
                (
                    !resources.devices.is_empty(),
                    "a local process cannot be given `devices`",
                ),
                (
                    has_gpus && role.env.contains_key(environment::VISIBLE_GPUS),
                    "`gpus` sets CUDA_VISIBLE_DEVICES, so `env` cannot",
                ),
                (
                    role.service && self.outer.is_some(),
                    "workers that join a job are all of its gang, so none can be a `service`",
                ),
                (
                    has_gpus && self.outer.is_some(),
                    "workers that join a job inherit its GPUs, and cannot ask for `gpus`",
                ),
            ];
            if let Some((_, why)) = refused.into_iter().find(|(applies, _)| *applies) {
                return Err(role_fault(role, Error::invalid(why)));
            }
        }
        self.outer.iter().try_for_each(|outer| outer.accepts(job))
    }

    fn detached(&self, _job: &JobSpec) -> Detached {
        Detached::default().keeper(true)
    }

    async fn queues(&self, query: &QueueQuery) -> Result<Listing> {
        let queue = if query.wants_gpus() {
            self.queue()
        } else {
            host::queue(0)
        };
        Ok(Listing::new(vec![queue]))
    }

    /// The ports and GPUs shown are examples, since those are picked at launch.
    fn render(&self, attempt: &Attempt) -> Result<String> {
        let layout = Layout {
            gpus: self.gpus_for(attempt.job()),
            cpus: LazyCell::new(host::cpus),
            ports: ports::USUAL,
            outer: self.outer.as_deref(),
        };
        let process = |(rank, (replica, env)): (u32, (opweave_job::Replica<'_>, _))| {
            json!({"rank": rank, "command": replica.role.command, "workdir": replica.role.workdir,
                   "env": env, "secret_env": replica.role.secret_env})
        };
        let processes: Vec<_> = (0..)
            .zip(layout.environments(attempt))
            .map(process)
            .collect();
        serde_json::to_string_pretty(&json!({"backend": BACKEND, "processes": processes}))
            .map_err(Error::other)
    }

    async fn launch(&self, launch: &Launch) -> Result<Box<dyn Run>> {
        let attempt = launch.attempt();
        let ledger = Ledger::new(attempt.state_dir(), self.gpus_for(attempt.job()));
        let gang = Gang::new(launch.clone(), ledger, self.outer.clone())?;
        Ok(Box::new(Started::new(gang).await?))
    }

    async fn attach(&self, target: &Attach) -> Result<Box<dyn Run>> {
        if target.job().is_none() {
            let error = Error::new(
                ErrorKind::NotFound,
                format_args!("there is no job {}", target.id()),
            );
            return Err(error.with_hint("`opweave list` shows the jobs"));
        }
        Ok(Box::new(Orphan::new(target.dir())))
    }
}

#[test]
fn the_schema_is_published() {
    opweave_schemas::assert_backend_published::<Settings>(BACKEND);
}
