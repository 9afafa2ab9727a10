//! A job's transports and settings, and joining with them.

use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use bytesize::ByteSize;
use opweave_meet::{Meeting, Settings};
use opweave_tensor::{Error, Result};
use opweave_transport::device::DeviceTransport;
use opweave_transport::host::Transport;
use opweave_transport::threads::Threads;

use super::Job;
use crate::diagnostics::ProgressFile;
use crate::rank::{JobOptions, Rank};

/// The transports and settings of a job that has not been joined yet.
#[derive(Clone, Default)]
#[must_use]
pub struct JobBuilder(JobOptions);

impl JobBuilder {
    /// Adds a transport for `host` edges. Each edge takes the first that can carry it.
    pub fn transport(mut self, transport: impl Transport + 'static) -> Self {
        self.0.transports.push(Arc::new(transport));
        self
    }

    /// Sets the transport for `nccl` edges, which is an `opweave::exec::nccl::Nccl`.
    pub fn device(mut self, transport: impl DeviceTransport + 'static) -> Self {
        self.0.device = Some(Arc::new(transport));
        self
    }

    /// Whether `nccl` edges run on the CPU, as a strict rendezvous. By default they do if
    /// `OPWEAVE_NCCL` is `emulate`.
    pub fn emulate_nccl(mut self, emulate: bool) -> Self {
        self.0.emulate_nccl = Some(emulate);
        self
    }

    /// The most bytes that a rank holds for readers that have not come yet, in each run.
    /// By default `OPWEAVE_POOL_LIMIT`, or 4 GiB; at most 1 TiB. Memory is taken only as it is needed.
    pub fn pool_limit(mut self, bytes: usize) -> Self {
        self.0.pool_limit = Some(bytes);
        self
    }

    /// Has `interrupted` asked many times a second during a wait, on the waiting thread. If it
    /// says yes, the wait fails as [`Interrupted`](crate::ErrorKind::Interrupted).
    pub fn interrupt(mut self, interrupted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.0.interrupt = Some(Arc::new(interrupted));
        self
    }

    /// How long to wait for all ranks to come. By default `OPWEAVE_JOIN_TIMEOUT`, or 10 minutes.
    pub fn join_timeout(mut self, timeout: Duration) -> Self {
        self.0.join_timeout = Some(timeout);
        self
    }

    /// How long another rank's host may be silent before that rank counts as lost. By default
    /// `OPWEAVE_LINK_TIMEOUT`, or 10 seconds. A busy process is not silent: its kernel answers.
    pub fn link_timeout(mut self, timeout: Duration) -> Self {
        self.0.link_timeout = Some(timeout);
        self
    }

    /// Joins the job that the environment describes, and waits until all ranks have come.
    pub fn join(self) -> Result<Job> {
        self.join_with(environment)
    }

    /// As [`join`](Self::join), with `variables` giving the value of `RANK`, `MASTER_ADDR` and
    /// each of the others in place of the environment.
    pub fn join_with(self, variables: impl Fn(&str) -> Option<String>) -> Result<Job> {
        let settings = Settings::from_vars(&variables)?;
        let mut options = self.completed_by(&variables)?;
        let settings = settings.timeouts(options.join_timeout, options.link_timeout);
        let only = word(&variables, "OPWEAVE_HOST_TRANSPORT");
        if let Some(name) = only.filter(|name| name != "auto") {
            let known = options.transport_names().join(", ");
            options.transports.retain(|one| one.name() == name);
            if options.transports.is_empty() {
                return Err(Error::usage(format_args!(
                    "OPWEAVE_HOST_TRANSPORT is {name:?}, but must be one of: auto, {known}"
                )));
            }
        }
        let meeting = Meeting::join(settings, &|| options.interrupted())?;
        Rank::new(options, meeting).map(Job)
    }

    /// As [`Job::alone`].
    pub fn alone(self) -> Result<Job> {
        Ok(self.threads(1)?.swap_remove(0))
    }

    /// As [`Job::threads`]. Edges that no added transport takes hand their tensors over directly.
    pub fn threads(self, ranks: usize) -> Result<Vec<Job>> {
        let options = self
            .transport(Threads::default())
            .completed_by(&environment)?;
        let job = |meeting| Rank::new(options.clone(), meeting).map(Job);
        Meeting::on_loopback(ranks)?.into_iter().map(job).collect()
    }

    fn completed_by(self, variables: &impl Fn(&str) -> Option<String>) -> Result<JobOptions> {
        let mut options = self.0;
        let seconds = word(variables, "OPWEAVE_STALL_TIMEOUT").and_then(|it| it.parse().ok());
        let limit = seconds.and_then(|it| Duration::try_from_secs_f64(it).ok());
        let path = variables("OPWEAVE_PROGRESS_FILE").map(Into::into);
        options.progress = path
            .zip(limit)
            .map(|(path, limit)| ProgressFile { path, limit });
        if let (None, Some(mode)) = (options.emulate_nccl, word(variables, "OPWEAVE_NCCL")) {
            if mode != "emulate" {
                return Err(Error::usage(format_args!(
                    "OPWEAVE_NCCL is {mode:?}, but must be `emulate` or unset"
                )));
            }
            options.emulate_nccl = Some(true);
        }
        if let (None, Some(size)) = (options.pool_limit, word(variables, "OPWEAVE_POOL_LIMIT")) {
            let Ok(ByteSize(bytes)) = size.parse() else {
                return Err(Error::usage(format_args!(
                    "OPWEAVE_POOL_LIMIT is {size:?}, which is not a size such as 8GiB"
                )));
            };
            options.pool_limit = Some(bytes.try_into().unwrap_or(usize::MAX));
        }
        Ok(options)
    }
}

fn environment(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().into_owned())
}

/// A variable whose case does not matter.
fn word(variables: &impl Fn(&str) -> Option<String>, name: &str) -> Option<String> {
    Some(variables(name)?.trim().to_lowercase()).filter(|value| !value.is_empty())
}

impl fmt::Debug for JobBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobBuilder")
            .field("transports", &self.0.transport_names())
            .finish_non_exhaustive()
    }
}
