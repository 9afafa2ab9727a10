//! The names and labels by which a job's containers are found again.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::ops::Range;
use std::time::Duration;

use bollard::models::{ContainerSummary, ContainerSummaryStateEnum as State};
use opweave_backend::Attempt;
use opweave_job::JobId;

/// The job's id.
pub(crate) const JOB: &str = "opweave.job";
/// The attempt's name.
pub(crate) const ATTEMPT: &str = "opweave.attempt";
/// The rank of the container's first worker, and how many it has.
pub(crate) const RANK: &str = "opweave.rank";
pub(crate) const WORKERS: &str = "opweave.workers";
/// Who launched it, since an engine serves all of a host's users.
pub(crate) const USER: &str = "opweave.user";
const NAME: &str = "opweave.name";
const NUMBER: &str = "opweave.attempt-number";
/// Counts workers and services. Stored containers have it under this name.
const WORLD_SIZE: &str = "opweave.replicas";
/// Of a job with services: the first rank that is a service's.
const FIRST_SERVICE: &str = "opweave.first-service";
const GRACE: &str = "opweave.grace-ms";

/// One replica's container, as the engine lists it.
#[derive(Clone, Debug)]
pub(crate) struct Container {
    pub(crate) job: JobId,
    pub(crate) job_name: String,
    pub(crate) attempt: String,
    pub(crate) number: u32,
    pub(crate) world_size: u32,
    pub(crate) rank: u32,
    pub(crate) workers: u32,
    pub(crate) first_service: Option<u32>,
    pub(crate) grace: Option<Duration>,
    pub(crate) phase: Phase,
    pub(crate) created: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Created,
    Running,
    Exited,
}

impl Container {
    /// `None` for a container that is not a replica.
    pub(crate) fn of(summary: ContainerSummary) -> Option<Self> {
        let mut labels = summary.labels?;
        let container = Self {
            job: labels.get(JOB)?.parse().ok()?,
            job_name: labels.remove(NAME)?,
            attempt: labels.remove(ATTEMPT)?,
            number: labels.get(NUMBER)?.parse().ok()?,
            world_size: labels.get(WORLD_SIZE)?.parse().ok()?,
            rank: labels.get(RANK)?.parse().ok()?,
            workers: (labels.get(WORKERS).and_then(|count| count.parse().ok()))
                .map_or(1, NonZeroU32::get),
            first_service: labels.get(FIRST_SERVICE).and_then(|rank| rank.parse().ok()),
            grace: labels
                .get(GRACE)
                .and_then(|millis| millis.parse().ok())
                .map(Duration::from_millis),
            phase: match summary.state? {
                State::CREATED => Phase::Created,
                State::EXITED | State::DEAD | State::REMOVING => Phase::Exited,
                _ => Phase::Running,
            },
            created: summary.created.unwrap_or_default(),
        };
        // An image made with `docker commit` hands the labels down to other containers.
        let name = format!("/{}", container.name());
        summary.names?.contains(&name).then_some(container)
    }

    pub(crate) fn ranks(&self) -> Range<u32> {
        self.rank..self.rank.saturating_add(self.workers)
    }

    pub(crate) fn is_service(&self) -> bool {
        self.first_service.is_some_and(|first| self.rank >= first)
    }

    pub(crate) fn name(&self) -> String {
        name(&self.attempt, self.rank)
    }
}

/// Of the container whose first worker is `rank`. It is also its host name.
pub(crate) fn name(attempt: &str, rank: u32) -> String {
    format!("{attempt}-rank{rank}")
}

/// A regular expression for the names of an attempt's containers.
pub(crate) fn name_pattern(attempt: &str) -> String {
    format!("^/?{attempt}-rank[0-9]+$")
}

pub(crate) fn network_name(attempt: &str) -> String {
    format!("opweave-{attempt}")
}

/// What the attempt's network and all of its containers carry.
pub(crate) fn labels(attempt: &Attempt) -> HashMap<String, String> {
    let job = attempt.job();
    let labels = [
        (JOB, attempt.id().to_string()),
        (NAME, job.name_or_default().to_owned()),
        (ATTEMPT, attempt.name().to_owned()),
        (NUMBER, attempt.number().to_string()),
        (WORLD_SIZE, job.rank_count().to_string()),
        (GRACE, job.grace_or_default().as_millis().to_string()),
        (USER, user()),
    ];
    let services = job
        .has_services()
        .then(|| (FIRST_SERVICE, job.world_size().to_string()));
    let labels = labels.into_iter().chain(services);
    labels.map(|(key, value)| (key.to_owned(), value)).collect()
}

pub(crate) fn user() -> String {
    rustix::process::getuid().as_raw().to_string()
}
