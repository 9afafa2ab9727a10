//! What to run: the job file as a value.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::optional_duration;
use crate::{Role, Settings, Sweep};

/// The time from SIGTERM to SIGKILL for a job that sets no `grace`.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(10);

/// A gang of replicas that succeeds only if every one of them does.
///
/// It holds no secret, so it may be shown and stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct JobSpec {
    /// The version of the file format, which is 1.
    #[serde(skip_serializing)]
    #[cfg_attr(test, schemars(range(min = 1, max = 1)))]
    pub(crate) version: Option<u32>,
    /// Where an editor finds this file's schema.
    #[serde(rename = "$schema", skip_serializing)]
    pub(crate) schema: Option<String>,
    /// The job's name. By default, the program's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The backend, or several with commas. By default, `docker` with an image, else `local`.
    #[serde(
        deserialize_with = "crate::file::backends",
        skip_serializing_if = "Option::is_none"
    )]
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Names>"))]
    pub on: Option<String>,
    /// A queue's name, or a pattern with `*` and `?`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// How matching queues are ranked. By default, `soonest`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order_by: Option<String>,
    /// Stay in the last queue after `pending_timeout`, rather than fail.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_waiting: Option<bool>,
    /// Jobs that must succeed first.
    #[serde(
        deserialize_with = "crate::file::names",
        skip_serializing_if = "Vec::is_empty"
    )]
    #[cfg_attr(test, schemars(with = "opweave_schemas::Names"))]
    pub after: Vec<String>,
    /// How many jobs of the sweep may be launched at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(range(min = 1)))]
    pub max_running: Option<u32>,
    /// Variables and their values. Each combination is a job.
    #[serde(skip_serializing_if = "Sweep::is_empty")]
    pub sweep: Sweep,
    /// A folder to copy to the workers, relative to the job file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<PathBuf>,
    /// Restarts after a failure. By default, 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    /// Restarts after a preemption, a lost host or a time limit. By default, 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requeue: Option<u32>,
    /// How long each attempt may run.
    #[serde(with = "optional_duration", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Time>"))]
    pub timeout: Option<Duration>,
    /// How long an attempt may wait in one queue.
    #[serde(with = "optional_duration", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Time>"))]
    pub pending_timeout: Option<Duration>,
    /// How long an attempt may show no progress.
    #[serde(with = "optional_duration", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Time>"))]
    pub stall_timeout: Option<Duration>,
    /// The time from SIGTERM to SIGKILL. By default, 10s.
    #[serde(with = "optional_duration", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Time>"))]
    pub grace: Option<Duration>,
    /// The roles. Ranks are numbered through them in order, with services last.
    #[serde(rename = "role", deserialize_with = "crate::file::roles")]
    pub roles: Vec<Role>,
    /// One table per backend, for what only that backend has.
    #[serde(flatten)]
    #[cfg_attr(test, schemars(skip))]
    pub settings: Settings,
}

/// One replica's place in its job.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Replica<'a> {
    /// Its number among the job's replicas.
    pub index: u32,
    /// The rank of its first worker.
    pub rank: u32,
    /// That worker's number in its role.
    pub role_rank: u32,
    /// Its role's place in [`JobSpec::roles`].
    pub role_index: usize,
    /// Its role.
    pub role: &'a Role,
}

impl Replica<'_> {
    /// The ranks of its workers.
    pub fn ranks(&self) -> Range<u32> {
        self.rank..self.rank.saturating_add(self.role.worker_count())
    }
}

impl JobSpec {
    /// A job of one role.
    pub fn new(role: Role) -> Self {
        Self::default().role(role)
    }

    /// Adds a role, whose ranks follow those of the gang so far.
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

    /// Sets the backend, or several with commas between them.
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

    /// Sets what puts a queue first among those that match.
    #[must_use]
    pub fn order_by(mut self, order: impl Into<String>) -> Self {
        self.order_by = Some(order.into());
        self
    }

    /// Lets it stay in the last queue that it can try, past its `pending_timeout`.
    #[must_use]
    pub fn keep_waiting(mut self) -> Self {
        self.keep_waiting = Some(true);
        self
    }

    /// Adds a job that has to succeed first: an id, a name or a pattern.
    #[must_use]
    pub fn after(mut self, job: impl ToString) -> Self {
        self.after.push(job.to_string());
        self
    }

    /// Sets the most jobs of its sweep that are launched and have not ended.
    #[must_use]
    pub fn max_running(mut self, jobs: u32) -> Self {
        self.max_running = Some(jobs);
        self
    }

    /// The backends that `on` names.
    pub fn backends(&self) -> Vec<&str> {
        backends(self.on.as_deref())
    }

    /// Sets how many times the whole job is restarted after a failure.
    #[must_use]
    pub fn retries(mut self, retries: u32) -> Self {
        self.retries = Some(retries);
        self
    }

    /// Sets how many times it is restarted after a preemption, a lost host or a time limit.
    #[must_use]
    pub fn requeue(mut self, restarts: u32) -> Self {
        self.requeue = Some(restarts);
        self
    }

    /// Sets the folder to ship.
    #[must_use]
    pub fn code(mut self, folder: impl Into<PathBuf>) -> Self {
        self.code = Some(folder.into());
        self
    }

    /// Sets how long an attempt may show no progress.
    #[must_use]
    pub fn stall_timeout(mut self, limit: Duration) -> Self {
        self.stall_timeout = Some(limit);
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
            let program = self.gang().next()?.command.first()?;
            Path::new(program).file_name()?.to_str()
        };
        self.name.as_deref().or_else(program).unwrap_or("job")
    }

    /// The time from SIGTERM to SIGKILL, or else 10 seconds.
    pub fn grace_or_default(&self) -> Duration {
        self.grace.unwrap_or(DEFAULT_GRACE)
    }

    /// How many workers the gang has. Services are not among them.
    pub fn world_size(&self) -> u32 {
        self.gang().map(Role::size).fold(0, u32::saturating_add)
    }

    /// How many processes there are in all roles together. A service's are numbered from the
    /// [`world_size`](Self::world_size) on, in the logs and in the status.
    pub fn rank_count(&self) -> u32 {
        self.first_rank(self.roles.len())
    }

    /// How many replicas there are in all roles together.
    pub fn replica_count(&self) -> u32 {
        self.first_replica(self.roles.len())
    }

    /// The rank of the first worker of the role at `role_index`.
    pub fn first_rank(&self, role_index: usize) -> u32 {
        self.before(role_index)
            .map(Role::size)
            .fold(0, u32::saturating_add)
    }

    /// The index of the first replica of the role at `role_index`.
    pub fn first_replica(&self, role_index: usize) -> u32 {
        self.before(role_index)
            .fold(0, |sum, role| sum.saturating_add(role.replicas))
    }

    /// Each role and its index, in rank order.
    fn ranked(&self) -> impl Iterator<Item = (usize, &Role)> {
        let roles = |service| {
            (self.roles.iter().enumerate()).filter(move |(_, role)| role.service == service)
        };
        roles(false).chain(roles(true))
    }

    fn before(&self, role_index: usize) -> impl Iterator<Item = &Role> {
        let before = self
            .ranked()
            .take_while(move |(index, _)| *index != role_index);
        before.map(|(_, role)| role)
    }

    /// Every replica, in rank order.
    pub fn replicas(&self) -> impl Iterator<Item = Replica<'_>> {
        self.ranked().flat_map(|(role_index, role)| {
            let (index, rank) = (self.first_replica(role_index), self.first_rank(role_index));
            (0..role.replicas).map(move |nth| {
                let role_rank = nth.saturating_mul(role.worker_count());
                Replica {
                    index: index.saturating_add(nth),
                    rank: rank.saturating_add(role_rank),
                    role_rank,
                    role_index,
                    role,
                }
            })
        })
    }
}

pub(crate) fn backends(on: Option<&str>) -> Vec<&str> {
    let mut names = Vec::new();
    for name in on.into_iter().flat_map(|on| on.split(',')).map(str::trim) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}
