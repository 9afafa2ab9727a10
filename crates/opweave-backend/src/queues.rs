//! Asking a backend for its queues, and what it says about the chosen one.

use std::fmt::Display;

use opweave_job::{JobSpec, Role, Settings};
use opweave_select::{JobQueue, Need};
use serde::Serialize;

use crate::Locator;

/// Which queues to describe.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueQuery {
    /// A name, or a pattern with `*` and `?`.
    pub pattern: String,
    /// Where to look, in place of what the settings say. Empty for a job.
    pub regions: Vec<String>,
    /// The backends' tables.
    pub settings: Settings,
    /// What the queues are wanted for, so that a backend can skip what does not bear on it. `None`
    /// where they are to be shown.
    pub need: Option<Need>,
    wants_gpus: bool,
}

/// A backend's queues.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Listing {
    /// The queues, in any order.
    pub queues: Vec<JobQueue>,
    /// What could not be found out, and what was used in its place.
    pub warnings: Vec<String>,
}

/// What a backend has looked up about where an attempt goes.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// The region or namespace that the job's id carries.
    pub scope: Option<String>,
    /// The keys to write into the backend's table.
    pub settings: Vec<(String, String)>,
    /// What the user should know.
    pub warnings: Vec<String>,
    pub(crate) queue: Option<String>,
    pub(crate) details: Option<Locator>,
}

impl QueueQuery {
    /// The queues that match `pattern`.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self {
            pattern: pattern.into(),
            regions: Vec::new(),
            settings: Settings::default(),
            need: None,
            wants_gpus: true,
        }
    }

    /// The queues that match `pattern`, as candidates for `job`.
    pub fn for_job(pattern: &str, job: &JobSpec) -> Self {
        Self {
            settings: job.settings.clone(),
            need: Some(need(job)),
            wants_gpus: job.roles.iter().any(|role| role.resources.gpus > 0),
            ..Self::new(pattern)
        }
    }

    /// False for a job without GPUs, so that a backend need not spend time on finding them.
    pub fn wants_gpus(&self) -> bool {
        self.wants_gpus
    }
}

impl Listing {
    /// These queues, without a warning.
    pub fn new(queues: Vec<JobQueue>) -> Self {
        Self {
            queues,
            warnings: Vec::new(),
        }
    }
}

impl Placement {
    /// Sets the region or namespace that the job's id carries, so that the id alone finds the job.
    #[must_use]
    pub fn scope(mut self, scope: impl Into<String>) -> Self {
        self.scope = Some(scope.into());
        self
    }

    /// Sets the queue that the job's status shows, where the backend picked one itself.
    #[must_use]
    pub fn queue(mut self, name: impl Into<String>) -> Self {
        self.queue = Some(name.into());
        self
    }

    /// Sets what [`Attempt::details`](crate::Attempt::details) gives back.
    #[must_use]
    pub fn details(mut self, details: &impl Serialize) -> Self {
        self.details = Some(Locator::new(details));
        self
    }

    /// Writes a key into the backend's table of a job that is launched for the first time. Use it
    /// for a default that came from the user's surroundings, such as the current cluster: a retry
    /// then stays there, whichever process makes it and whatever the default is by then.
    #[must_use]
    pub fn setting(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.push((key.into(), value.into()));
        self
    }

    /// Adds something that the user should know.
    #[must_use]
    pub fn warning(mut self, message: impl Display) -> Self {
        self.warnings.push(message.to_string());
        self
    }
}

/// What `job` asks of a queue, for the selectors.
pub fn need(job: &JobSpec) -> Need {
    job.roles
        .iter()
        .map(need_of_role)
        .reduce(Need::and)
        .unwrap_or_default()
        .with_seconds(job.timeout.map_or(0, |it| it.as_secs_f64().ceil() as u64))
}

fn need_of_role(role: &Role) -> Need {
    let resources = &role.resources;
    let mut need = Need::new(role.replicas.into())
        .with_cpus(resources.cpus.unwrap_or(0.0))
        .with_memory_mib(resources.memory.map_or(0, |memory| memory.mib()))
        .with_gpus(resources.gpus.into());
    for (device, &count) in &resources.devices {
        need = need.with_device(device, count.into());
    }
    match &resources.instance_type {
        Some(name) => need.with_instance_type(name),
        None => need,
    }
}
