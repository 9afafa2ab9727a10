//! What to run: the job file as a value.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::optional_duration;
use crate::{Settings, Size, scalar};

/// The time from SIGTERM to SIGKILL for a job that sets no `grace`.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(10);

/// A gang of replicas that succeeds only if every one of them does.
///
/// It holds no secret, so it may be shown and stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct JobSpec {
    /// The version of the file's format.
    #[serde(skip_serializing)]
    #[cfg_attr(feature = "schema", schemars(range(min = 1, max = 1)))]
    pub(crate) version: Option<u32>,
    /// Any text. By default, the name of the first role's program.
    #[serde(
        deserialize_with = "scalar::optional",
        skip_serializing_if = "Option::is_none"
    )]
    pub name: Option<String>,
    /// The backend. By default, the first that accepts the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on: Option<String>,
    /// A queue's name, or a pattern with `*` and `?`.
    #[serde(
        deserialize_with = "scalar::optional",
        skip_serializing_if = "Option::is_none"
    )]
    pub queue: Option<String>,
    /// Whole-job restarts after the first attempt. By default, none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    /// How long an attempt may run, from when it starts running.
    #[serde(with = "optional_duration", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(
        feature = "schema",
        schemars(with = "Option<crate::units::DurationSchema>")
    )]
    pub timeout: Option<Duration>,
    /// How long an attempt may wait in one queue before it starts running.
    #[serde(with = "optional_duration", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(
        feature = "schema",
        schemars(with = "Option<crate::units::DurationSchema>")
    )]
    pub pending_timeout: Option<Duration>,
    /// The time from SIGTERM to SIGKILL. By default, 10 seconds.
    #[serde(with = "optional_duration", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(
        feature = "schema",
        schemars(with = "Option<crate::units::DurationSchema>")
    )]
    pub grace: Option<Duration>,
    /// The roles. Ranks are numbered through them, in order.
    #[serde(rename = "role", deserialize_with = "crate::file::roles")]
    pub roles: Vec<Role>,
    /// One table per backend, for what only that backend has.
    #[serde(flatten)]
    pub settings: Settings,
}

/// Replicas that run the same command with the same resources.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Role {
    /// The worker's `ROLE_NAME`. By default, `worker`.
    #[serde(deserialize_with = "scalar::one")]
    pub name: String,
    /// How many copies run.
    #[cfg_attr(feature = "schema", schemars(range(min = 1, max = crate::MAX_REPLICAS)))]
    pub replicas: u32,
    /// The container image that holds the code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The program and its arguments, which reach it byte for byte. There is no shell.
    #[serde(deserialize_with = "scalar::list")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<scalar::Schema>"))]
    pub command: Vec<String>,
    /// The folder that the command starts in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    /// Environment variables, which reach the worker byte for byte.
    #[serde(
        deserialize_with = "scalar::map",
        skip_serializing_if = "BTreeMap::is_empty"
    )]
    #[cfg_attr(
        feature = "schema",
        schemars(with = "BTreeMap<String, scalar::Schema>")
    )]
    pub env: BTreeMap<String, String>,
    /// Names of variables to take from the caller's environment at launch.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secret_env: Vec<String>,
    /// What one replica needs.
    pub resources: Resources,
    /// Storage that each replica sees.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
}

/// What one replica needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Resources {
    /// CPUs, which may be a fraction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<f64>,
    /// Memory, with its unit, such as `16GiB`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    /// Whole GPUs.
    pub gpus: u32,
    /// The kind of host, by the backend's name for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_type: Option<String>,
    /// Other devices and how many of each, such as `neuron` or `efa`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub devices: BTreeMap<String, u32>,
}

/// Storage that a replica sees.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Mount {
    /// What to mount. Each backend gives this its own meaning.
    pub source: String,
    /// The absolute path at which the replica sees it.
    pub target: String,
    /// Whether the replica is kept from writing to it.
    #[serde(default)]
    pub read_only: bool,
}

/// One replica's place in its job.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Replica<'a> {
    /// Its number in the job.
    pub rank: u32,
    /// Its number in its role.
    pub role_rank: u32,
    /// Its role's place in [`JobSpec::roles`].
    pub role_index: usize,
    /// Its role.
    pub role: &'a Role,
}

impl JobSpec {
    /// A job of one role.
    pub fn new(role: Role) -> Self {
        Self::default().role(role)
    }

    /// Adds a role, whose ranks follow the others'.
    #[must_use]
    pub fn role(mut self, role: Role) -> Self {
        self.roles.push(role);
        self
    }

    /// Sets the name.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Sets the backend.
    #[must_use]
    pub fn on(mut self, backend: impl Into<String>) -> Self {
        self.on = Some(backend.into());
        self
    }

    /// Sets the queue's name or pattern.
    #[must_use]
    pub fn queue(mut self, pattern: impl Into<String>) -> Self {
        self.queue = Some(pattern.into());
        self
    }

    /// Sets how many times the whole job is restarted after a failure.
    #[must_use]
    pub fn retries(mut self, retries: u32) -> Self {
        self.retries = Some(retries);
        self
    }

    /// Sets how long an attempt may run.
    #[must_use]
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Some(limit);
        self
    }

    /// Sets how long an attempt may wait in one queue.
    #[must_use]
    pub fn pending_timeout(mut self, limit: Duration) -> Self {
        self.pending_timeout = Some(limit);
        self
    }

    /// Sets the time from SIGTERM to SIGKILL.
    #[must_use]
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = Some(grace);
        self
    }

    /// The name, or else that of the first role's program.
    pub fn name_or_default(&self) -> &str {
        let program = || {
            let program = self.roles.first()?.command.first()?;
            Path::new(program).file_name()?.to_str()
        };
        self.name.as_deref().or_else(program).unwrap_or("job")
    }

    /// The time from SIGTERM to SIGKILL, or else [`DEFAULT_GRACE`].
    pub fn grace_or_default(&self) -> Duration {
        self.grace.unwrap_or(DEFAULT_GRACE)
    }

    /// How many replicas there are in all roles together.
    pub fn world_size(&self) -> u32 {
        self.first_rank(self.roles.len())
    }

    /// The rank of the first replica of the role at `role_index`.
    pub fn first_rank(&self, role_index: usize) -> u32 {
        let before = self.roles.iter().take(role_index);
        before.fold(0, |sum, role| sum.saturating_add(role.replicas))
    }

    /// Every replica, in rank order.
    pub fn replicas(&self) -> impl Iterator<Item = Replica<'_>> {
        self.roles
            .iter()
            .enumerate()
            .flat_map(|(role_index, role)| {
                let first = self.first_rank(role_index);
                (0..role.replicas).map(move |role_rank| Replica {
                    rank: first.saturating_add(role_rank),
                    role_rank,
                    role_index,
                    role,
                })
            })
    }
}

impl Default for Role {
    fn default() -> Self {
        Self {
            name: "worker".to_owned(),
            replicas: 1,
            image: None,
            command: Vec::new(),
            workdir: None,
            env: BTreeMap::new(),
            secret_env: Vec::new(),
            resources: Resources::default(),
            mounts: Vec::new(),
        }
    }
}

impl Role {
    /// One replica of `command`: a program and its arguments.
    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            command: command.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// Sets the name.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Sets how many copies run.
    #[must_use]
    pub fn replicas(mut self, replicas: u32) -> Self {
        self.replicas = replicas;
        self
    }

    /// Sets the container image.
    #[must_use]
    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// Sets the folder that the command starts in.
    #[must_use]
    pub fn workdir(mut self, folder: impl Into<String>) -> Self {
        self.workdir = Some(folder.into());
        self
    }

    /// Sets one environment variable.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Passes on one variable of the caller's environment, without recording its value.
    #[must_use]
    pub fn secret_env(mut self, name: impl Into<String>) -> Self {
        self.secret_env.push(name.into());
        self
    }

    /// Sets the CPUs of one replica.
    #[must_use]
    pub fn cpus(mut self, cpus: f64) -> Self {
        self.resources.cpus = Some(cpus);
        self
    }

    /// Sets the memory of one replica.
    #[must_use]
    pub fn memory(mut self, memory: Size) -> Self {
        self.resources.memory = Some(memory);
        self
    }

    /// Sets the GPUs of one replica.
    #[must_use]
    pub fn gpus(mut self, gpus: u32) -> Self {
        self.resources.gpus = gpus;
        self
    }

    /// Adds a mount.
    #[must_use]
    pub fn mount(mut self, mount: Mount) -> Self {
        self.mounts.push(mount);
        self
    }
}

impl Mount {
    /// A mount of `source` at `target` that the replica may write to.
    pub fn new(source: impl Into<String>, target: impl Into<String>) -> Self {
        Self {
            source: source.into(),
            target: target.into(),
            read_only: false,
        }
    }

    /// Keeps the replica from writing to it.
    #[must_use]
    pub fn read_only(mut self) -> Self {
        self.read_only = true;
        self
    }
}
