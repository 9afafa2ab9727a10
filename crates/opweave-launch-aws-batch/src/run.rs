//! One submitted job.
//!
//! A terminated job may stay in its queue until it reaches the front. After `lookup_timeout` of
//! that, it counts as ended.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use aws_sdk_batch::types::{JobDetail, JobStatus};
use futures::future::{join_all, try_join_all};
use opweave_backend::{
    Activity, Error, Failure, Locator, LogQuery, LogStream, Outcome, Progress, Relaunch, Result,
    Run, async_trait, follow,
};
use opweave_bucket::Claim;
use opweave_job::Reason;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::aws::Region;
use crate::clock::{since, time_of};
use crate::facts::{self, STOP_REASON};
use crate::reports::{self, FirstFailure};
use crate::request::{ATTEMPT_TAG, REMOVED_TAG};
use crate::{ranks, restarts};

/// Batch remembers an ended job for at least this long.
const REMEMBERED: Duration = Duration::from_secs(7 * 24 * 3600);

/// Where a job is. This is stored in its record, so it only ever gains optional keys.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Spot {
    pub(crate) region: String,
    pub(crate) job_id: String,
    /// In milliseconds since 1970.
    pub(crate) submitted: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) claim: Option<Claim>,
}

#[derive(Clone)]
pub(crate) struct BatchRun {
    pub(crate) region: Arc<Region>,
    spot: Spot,
    /// As last seen: the number of its first attempt, and how those ended that Batch has restarted.
    history: Arc<Mutex<Option<History>>>,
    /// As last seen: when it first ran, and when it ended.
    times: Arc<Mutex<(Option<SystemTime>, Option<SystemTime>)>>,
    /// When it was first seen in its queue although it had been told to stop.
    withdrawn: Arc<OnceLock<Instant>>,
    /// By log stream, what was found there once that was final.
    reports: Arc<Mutex<HashMap<String, Option<FirstFailure>>>>,
    /// The name in its tag, if it was found by a search.
    pub(crate) name: Option<String>,
    /// From its parameters, likewise.
    pub(crate) relaunch: Option<Relaunch>,
}

type History = (u32, Vec<Failure>);

/// A job as Batch describes it.
pub(crate) struct Sighting {
    pub(crate) job: Arc<JobDetail>,
    /// In order. A single-node job is its own only node.
    pub(crate) nodes: Vec<Node>,
}

pub(crate) struct Node {
    /// Those of its workers.
    pub(crate) ranks: Range<u32>,
    /// If Batch has it yet.
    pub(crate) detail: Option<Arc<JobDetail>>,
    /// Whether some exit codes are the script's own.
    pub(crate) has_own_codes: bool,
    /// Whether `detail` still tells of an earlier attempt.
    pub(crate) is_stale: bool,
    /// From its log, if it has failed.
    pub(crate) first_failure: Option<FirstFailure>,
}

impl Sighting {
    pub(crate) fn first_attempt(&self) -> u32 {
        let tag = self.job.tags().and_then(|tags| tags.get(ATTEMPT_TAG));
        tag.and_then(|number| number.parse().ok()).unwrap_or(1)
    }
}

impl Node {
    /// Whether its log ends in a report if a worker fails.
    pub(crate) fn reports(&self) -> bool {
        self.has_own_codes || self.ranks.len() > 1
    }

    /// What Batch has of it in the current attempt.
    pub(crate) fn current(&self) -> Option<&JobDetail> {
        self.detail.as_deref().filter(|_| !self.is_stale)
    }
}

impl BatchRun {
    pub(crate) fn new(region: Arc<Region>, spot: Spot) -> Self {
        Self {
            region,
            spot,
            history: Arc::default(),
            times: Arc::default(),
            withdrawn: Arc::default(),
            reports: Arc::default(),
            name: None,
            relaunch: None,
        }
    }

    /// Where the job stands, and what that was read from.
    pub(crate) async fn describe(&self) -> Result<(Progress, Option<Sighting>)> {
        let Spot {
            job_id,
            region,
            submitted,
            ..
        } = &self.spot;
        if let Some(job) = self.region.jobs.get(job_id.clone()).await? {
            let starts = job.attempts().iter().filter_map(|it| it.started_at());
            let started = starts.chain(job.started_at()).filter(|&at| at > 0).min();
            *self.times.lock() = (started.map(time_of), job.stopped_at().map(time_of));
            let details = self.nodes(&job).await?;
            let has_own_codes = details.len() > 1 || restarts::has_asked(&job);
            let main = details.first().cloned().flatten();
            let nodes = ranks::by_node(&job).zip(details);
            let nodes = nodes.map(|(ranks, detail)| Node {
                ranks,
                is_stale: detail
                    .as_deref()
                    .is_some_and(|it| facts::is_stale(it, main.as_deref())),
                detail,
                has_own_codes,
                first_failure: None,
            });
            let nodes = nodes.collect();
            let mut sighting = Sighting { job, nodes };
            *self.history.lock() = Some((sighting.first_attempt(), facts::restarted(&sighting)));
            return Ok((self.judge(&mut sighting).await, Some(sighting)));
        }
        let missing = format!("AWS Batch has no job {job_id} in {region}");
        let progress = match since(*submitted) {
            age if age < self.region.api.timing.lookup_timeout => Progress::Queued(String::new()),
            // It cannot have been forgotten yet, so this is no outcome.
            age if age < REMEMBERED => {
                let hint = "are these the credentials of the account that it was launched in?";
                return Err(Error::unavailable(missing).with_hint(hint));
            }
            _ => Progress::Ended(Outcome::Failed(Failure::new(Reason::Lost, missing))),
        };
        Ok((progress, None))
    }

    async fn judge(&self, sighting: &mut Sighting) -> Progress {
        // A terminated job has been known to stay in its queue until it reaches the front. It will
        // never start, unless it was being placed just then, which the pause allows for.
        if facts::is_withdrawn(&sighting.job)
            && self.withdrawn.get_or_init(Instant::now).elapsed()
                >= self.region.api.timing.lookup_timeout
        {
            return Progress::Ended(Outcome::Cancelled);
        }
        if let waiting @ Progress::Queued(_) = facts::of(sighting).verdict() {
            return waiting;
        }
        // The first cause that is named stands, so none is named too early.
        if facts::cause_may_be_stopping(sighting) {
            return Progress::Running;
        }
        let Sighting { job, nodes } = sighting;
        let group = reports::log_group(job);
        let finals = join_all(nodes.iter_mut().map(|node| self.add_report(group, node))).await;
        match facts::of(sighting).verdict() {
            _ if finals.contains(&false) => Progress::Running,
            // The gang stops by itself. Terminating it would keep Batch from starting it again.
            Progress::Failing(cause) if facts::may_restart(sighting, &cause) => Progress::Running,
            progress => progress,
        }
    }

    /// Returns false while the report may still be on its way to CloudWatch.
    async fn add_report(&self, group: &str, node: &mut Node) -> bool {
        let Some((stream, stopped_at)) = facts::log_with_report(node) else {
            return true;
        };
        let known = self.reports.lock().get(&stream).copied();
        node.first_failure = match known {
            Some(known) => known,
            None => {
                let is_overdue = since(stopped_at) >= self.region.api.timing.log_delay;
                // A job's outcome does not depend on its log being readable.
                let found = reports::read(&self.region, group, &stream).await;
                let found = found.ok().flatten();
                let found = found.filter(|it| node.ranks.contains(&it.rank));
                if found.is_none() && !is_overdue {
                    return false;
                }
                self.reports.lock().insert(stream, found);
                found
            }
        };
        true
    }

    async fn nodes(&self, job: &Arc<JobDetail>) -> Result<Vec<Option<Arc<JobDetail>>>> {
        use JobStatus::{Pending, Runnable, Submitted};
        let Some(count) = job.node_properties().and_then(|nodes| nodes.num_nodes()) else {
            return Ok(vec![Some(Arc::clone(job))]);
        };
        // Only its nodes tell of its earlier attempts.
        if matches!(job.status(), Some(Submitted | Pending | Runnable)) && facts::tries(job) == 1 {
            return Ok(Vec::new());
        }
        let ids = (0..count).map(|index| format!("{}#{index}", self.spot.job_id));
        let nodes = try_join_all(ids.map(|id| self.region.jobs.get(id))).await?;
        // A job that never started has no nodes, and nor has any job on an emulator.
        Ok(match nodes.iter().any(Option::is_some) {
            true => nodes,
            false => vec![Some(Arc::clone(job))],
        })
    }
}

#[async_trait]
impl Run for BatchRun {
    fn locator(&self) -> Locator {
        Locator::new(&self.spot)
    }

    async fn poll(&self) -> Result<Progress> {
        Ok(self.describe().await?.0)
    }

    async fn changed(&self) {
        tokio::time::sleep(self.region.api.timing.poll_interval).await;
    }

    async fn terminate(&self, _grace: Duration) -> Result<()> {
        // CancelJob would succeed without doing anything once the job has been placed.
        let api = &self.region.api;
        let request = api.batch.terminate_job().job_id(&self.spot.job_id);
        api.call("batch:TerminateJob", request.reason(STOP_REASON).send())
            .await?;
        Ok(())
    }

    async fn logs(&self, query: LogQuery) -> Result<LogStream> {
        Ok(follow(self.clone(), query))
    }

    async fn activity(&self) -> Result<Activity> {
        let (mut activity, (_, sighting)) = (Activity::default(), self.describe().await?);
        let group = sighting
            .as_ref()
            .map_or("", |it| reports::log_group(&it.job));
        for node in sighting
            .iter()
            .flat_map(|it| it.nodes.iter().take(ranks::gang_nodes(&it.job)))
            .filter_map(Node::current)
        {
            node.started_at().inspect(|&at| activity.saw(time_of(at)));
            let Some(stream) = node.container().and_then(|it| it.log_stream_name()) else {
                continue;
            };
            for (at, line) in reports::tail(&self.region, group, stream, Activity::LINES).await? {
                activity.saw_line(time_of(at), &line);
            }
        }
        Ok(activity)
    }

    /// Batch cannot delete a job. A tag keeps it out of opweave's sight until Batch forgets it.
    async fn remove(&self) -> Result<()> {
        if let Some(claim) = &self.spot.claim {
            claim
                .open(Some(&self.region.config))
                .await?
                .release()
                .await?;
        }
        let job = self.region.jobs.get(self.spot.job_id.clone()).await?;
        let Some(arn) = job.as_ref().and_then(|job| job.job_arn()) else {
            return Ok(());
        };
        let api = &self.region.api;
        let request = api.batch.tag_resource().resource_arn(arn);
        api.call(
            "batch:TagResource",
            request.tags(REMOVED_TAG, "true").send(),
        )
        .await?;
        Ok(())
    }

    fn backend_id(&self) -> Option<String> {
        Some(self.spot.job_id.clone())
    }

    fn times(&self) -> (Option<SystemTime>, Option<SystemTime>) {
        *self.times.lock()
    }

    fn job_name(&self) -> Option<String> {
        self.name.clone()
    }

    fn relaunch(&self) -> Option<Relaunch> {
        self.relaunch
    }

    fn restarted(&self) -> Vec<Failure> {
        self.history.lock().clone().unwrap_or_default().1
    }

    fn attempt(&self) -> Option<u32> {
        let (first, restarted) = self.history.lock().clone()?;
        first.checked_add(restarted.len().try_into().ok()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_releases_locator_reads_back_whole() {
        let stored = Locator::new(&serde_json::json!({
            "region": "us-east-1",
            "job_id": "876da822-4198-45f2-a252-6cea32512ea8",
            "submitted": 1_798_182_001_000_i64,
        }));
        assert_eq!(Locator::new(&stored.parse::<Spot>().unwrap()), stored);
    }
}
