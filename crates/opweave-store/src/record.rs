//! What is kept of a job. The format only gains optional keys; any other change is a new version.

use std::time::{Duration, SystemTime};

use opweave_code::Archive;
use opweave_job::{JobId, JobSpec, Status};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u64 = 1;

/// All that a later process needs to show a job or take over its supervision. It holds no secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    pub(crate) version: u64,
    /// The last status that was seen.
    pub status: Status,
    /// When the record was made.
    pub created: SystemTime,
    /// The job, unless it was launched from another machine.
    pub job: Option<JobSpec>,
    /// The grace period of a job from another machine, where its backend told.
    pub grace: Option<Duration>,
    /// The working directory of its first launch.
    pub origin: Option<String>,
    /// Each time that it was handed to its backend, oldest first.
    pub launches: Vec<Launched>,
    /// Set while the last launch is being stopped.
    pub stopping: Option<Stopping>,
    /// Why some of its output could not be kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost_output: Option<String>,
    /// Its `code`, once that is packed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<Archive>,
    /// The attempts before the current one, as far as they are known, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attempts: Vec<Restarted>,
    /// When it first ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started: Option<SystemTime>,
    /// When it ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended: Option<SystemTime>,
    /// For a job that had to wait for its launch, the name of the [`Holder`](crate::Holder).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<String>,
    /// The keys of its sweep, and their values in this job.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<(String, String)>,
    /// The job that it runs again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rerun_of: Option<JobId>,
}

/// An attempt that another has followed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Restarted {
    /// How it ended.
    pub status: Status,
    /// Whether the restart used up neither `retries` nor `requeue`.
    pub is_free: bool,
}

/// One attempt in one queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Launched {
    /// Its name on the backend, and of its folder.
    pub name: String,
    /// The attempt, counted from 1.
    pub attempt: u32,
    /// Its queue.
    pub queue: Option<String>,
    /// Its queue's region.
    pub region: Option<String>,
    /// The backend's note of where it is, from when the backend has it.
    pub locator: Option<Locator>,
    /// When it began to wait.
    pub queued: SystemTime,
    /// When it was first seen running.
    pub running: Option<SystemTime>,
    /// Whether nothing is left of it on the backend.
    pub removed: bool,
    /// Its backend, if the job has several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    /// The backend's own id for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend_id: Option<String>,
    /// Whether its attempt has no other queue left to try.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_last_choice: bool,
}

/// A value of a backend's own type.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Locator(serde_json::Value);

/// Why a launch is being stopped, which is not yet the job's outcome.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stopping {
    /// The status that the job will have, unless it is launched again.
    pub cause: Status,
    /// Whether it waited too long, and so may move to another queue.
    pub overdue: bool,
    /// When stopping began.
    pub since: SystemTime,
    /// The time from SIGTERM to SIGKILL.
    pub grace: Duration,
}

impl Record {
    /// The record of a job that has not been launched yet.
    pub fn new(status: Status, job: Option<JobSpec>) -> Self {
        Self {
            version: VERSION,
            status,
            created: SystemTime::now(),
            job,
            grace: None,
            origin: None,
            launches: Vec::new(),
            stopping: None,
            lost_output: None,
            code: None,
            attempts: Vec::new(),
            started: None,
            ended: None,
            holder: None,
            values: Vec::new(),
            rerun_of: None,
        }
    }

    /// The backend of its last launch.
    pub fn backend(&self) -> &str {
        let last = self.launches.last().and_then(|it| it.backend.as_deref());
        last.unwrap_or(self.status.id.backend())
    }

    /// Whether it waits for its holder to launch it.
    pub fn is_held(&self) -> bool {
        self.holder.is_some() && self.launches.is_empty() && !self.status.state.is_final()
    }
}

impl Launched {
    /// A launch that begins now.
    pub fn new(name: impl Into<String>, attempt: u32) -> Self {
        Self {
            name: name.into(),
            attempt,
            queue: None,
            region: None,
            locator: None,
            queued: SystemTime::now(),
            running: None,
            removed: false,
            backend: None,
            backend_id: None,
            is_last_choice: false,
        }
    }
}

impl Restarted {
    /// An attempt that ended as `status` says.
    pub fn new(status: Status, is_free: bool) -> Self {
        Self { status, is_free }
    }
}

impl Locator {
    /// Holds `value`. One that JSON cannot hold gives a locator that cannot be parsed.
    pub fn new(value: &impl Serialize) -> Self {
        Self(serde_json::to_value(value).unwrap_or_default())
    }

    /// The value that it was made from, or why it is no `T`.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, String> {
        T::deserialize(&self.0).map_err(|error| error.to_string())
    }
}

impl Stopping {
    /// Stopping that begins now.
    pub fn new(cause: Status, overdue: bool, grace: Duration) -> Self {
        Self {
            cause,
            overdue,
            since: SystemTime::now(),
            grace,
        }
    }
}
