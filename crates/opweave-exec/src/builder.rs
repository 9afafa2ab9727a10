//! A job's transports and settings, and joining with them.

use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use bytesize::ByteSize;
use opweave_meet::{Meeting, Settings};

use crate::device::DeviceTransport;
use crate::error::{Error, Result};
use crate::job::Job;
use crate::transport::{Threads, Transport};

const POOL_LIMIT: usize = 4 << 30;
/// A pool is mapped whole, and address space ends somewhere.
const MOST_POOL_LIMIT: usize = 1 << 40;

/// The transports and settings of a job that has not been joined yet.
#[derive(Clone, Default)]
#[must_use]
pub struct JobBuilder(Options);

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub(crate) transports: Vec<Arc<dyn Transport>>,
    pub(crate) device: Option<Arc<dyn DeviceTransport>>,
    emulate_nccl: Option<bool>,
    pool_limit: Option<usize>,
    join_timeout: Option<Duration>,
    link_timeout: Option<Duration>,
    interrupt: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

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
        let mut options = self.0.completed_by(&variables)?;
        let settings = settings.timeouts(options.join_timeout, options.link_timeout);
        let only = word(&variables, "OPWEAVE_HOST_TRANSPORT");
        if let Some(name) = only.filter(|name| name != "auto") {
            let known: Vec<_> = options
                .transports
                .iter()
                .map(|transport| transport.name())
                .collect();
            options
                .transports
                .retain(|transport| transport.name() == name);
            if options.transports.is_empty() {
                let known = known.join(", ");
                return Err(Error::usage(format_args!(
                    "OPWEAVE_HOST_TRANSPORT is {name:?}, but must be one of: auto, {known}"
                )));
            }
        }
        let meeting = Meeting::join(settings, &|| options.interrupted())?;
        Ok(Job::new(options, meeting))
    }

    /// As [`Job::alone`].
    pub fn alone(self) -> Result<Job> {
        Ok(self.threads(1)?.swap_remove(0))
    }

    /// As [`Job::threads`]. Edges that no added transport takes hand their tensors over directly.
    pub fn threads(self, ranks: usize) -> Result<Vec<Job>> {
        let options = self
            .transport(Threads::default())
            .0
            .completed_by(&environment)?;
        let meetings = Meeting::on_loopback(ranks)?;
        Ok(meetings
            .into_iter()
            .map(|meeting| Job::new(options.clone(), meeting))
            .collect())
    }
}

impl Options {
    pub(crate) fn emulate_nccl(&self) -> bool {
        self.emulate_nccl.unwrap_or(false)
    }

    pub(crate) fn pool_limit(&self) -> usize {
        self.pool_limit.unwrap_or(POOL_LIMIT).min(MOST_POOL_LIMIT)
    }

    pub(crate) fn interrupted(&self) -> bool {
        self.interrupt
            .as_ref()
            .is_some_and(|interrupted| interrupted())
    }

    fn completed_by(mut self, variables: &impl Fn(&str) -> Option<String>) -> Result<Self> {
        if let (None, Some(mode)) = (self.emulate_nccl, word(variables, "OPWEAVE_NCCL")) {
            if mode != "emulate" {
                return Err(Error::usage(format_args!(
                    "OPWEAVE_NCCL is {mode:?}, but must be `emulate` or unset"
                )));
            }
            self.emulate_nccl = Some(true);
        }
        if let (None, Some(size)) = (self.pool_limit, word(variables, "OPWEAVE_POOL_LIMIT")) {
            let wrong = |_| {
                Error::usage(format_args!(
                    "OPWEAVE_POOL_LIMIT is {size:?}, which is not a size such as 8GiB"
                ))
            };
            let bytes = size.parse::<ByteSize>().map_err(wrong)?.as_u64();
            self.pool_limit = Some(bytes.try_into().unwrap_or(usize::MAX));
        }
        Ok(self)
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
        let transports: Vec<_> = self
            .0
            .transports
            .iter()
            .map(|transport| transport.name())
            .collect();
        f.debug_struct("JobBuilder")
            .field("transports", &transports)
            .finish_non_exhaustive()
    }
}
