//! Facts about one Job.

use std::iter::StepBy;
use std::ops::Range;
use std::time::Duration;

use k8s_openapi::api::batch::v1::{Job, JobCondition};
use k8s_openapi::jiff::Timestamp;
use opweave_backend::{Outcome, Restarts};
use opweave_job::MAX_REPLICAS;

use crate::marks;
use crate::settings::DEFAULT_ERROR_TIMEOUT;

/// The rank of each replica's first worker, by which the replica goes.
pub(crate) fn ranks(job: &Job) -> StepBy<Range<u32>> {
    let number = |key| marks::annotation(job, key).unwrap_or(0).min(MAX_REPLICAS);
    let (first, workers) = (number(marks::FIRST_RANK), marks::workers(job));
    let size = number(marks::REPLICAS).saturating_mul(workers);
    (first..first + size.min(MAX_REPLICAS)).step_by(workers as usize)
}

/// The replica that ran in its pod of this name, which is JOB-INDEX-RANDOM.
pub(crate) fn rank_of_pod(job: &Job, pod: &str) -> Option<u32> {
    let (rest, _) = pod.rsplit_once('-')?;
    let (name, index) = rest.rsplit_once('-')?;
    let is_own = job.metadata.name.as_deref() == Some(name);
    ranks(job).nth(index.parse().ok()?).filter(|_| is_own)
}

/// The replica for whose eviction it has failed. Its condition names the pod as NAMESPACE/NAME.
pub(super) fn evicted_rank(job: &Job) -> Option<u32> {
    let condition = failure(job).filter(|it| it.reason.as_deref() == Some("PodFailurePolicy"))?;
    let mut words = condition.message.as_deref()?.split([' ', '/']);
    words.find_map(|word| rank_of_pod(job, word))
}

/// Whether it will create no more pods. Some may still be ending.
pub(crate) fn is_over(job: &Job) -> bool {
    is_complete(job) || failure(job).is_some() || is_deleted(job)
}

pub(super) fn is_deleted(job: &Job) -> bool {
    job.metadata.deletion_timestamp.is_some()
}

/// The condition that says that it has failed, or is about to.
pub(super) fn failure(job: &Job) -> Option<&JobCondition> {
    holds(job, "FailureTarget").or_else(|| holds(job, "Failed"))
}

pub(crate) fn is_suspended(job: &Job) -> bool {
    let asked = job.spec.as_ref().and_then(|spec| spec.suspend) == Some(true);
    (asked || holds(job, "Suspended").is_some()) && !is_over(job)
}

/// Those that its pods may make themselves, if any.
pub(crate) fn restarts(job: &Job) -> Option<Restarts> {
    marks::json_annotation(job, marks::RESTARTS)
}

/// Whether Kueue may start its pods anew.
pub(crate) fn is_queued(job: &Job) -> bool {
    marks::label(job, marks::QUEUE).is_some() || is_suspended(job)
}

/// Whether it has been suspended after it was let run. Only the count of changes to its spec keeps
/// a trace of that, where Kueue's admission is the first.
pub(crate) fn was_requeued(job: &Job) -> bool {
    let admitted = 1 + i64::from(marks::label(job, marks::QUEUE).is_some());
    let was_suspended = is_suspended(job) || condition(job, "Suspended").is_some();
    let counted = was_suspended && job.metadata.generation > Some(admitted);
    marks::annotation(job, marks::REQUEUED).unwrap_or(counted)
}

/// Whether it was stopped while suspended. Some releases of Kubernetes never complete such a Job.
pub(super) fn was_emptied(job: &Job) -> bool {
    is_suspended(job) && job.spec.as_ref().and_then(|spec| spec.completions) == Some(0)
}

pub(super) fn is_complete(job: &Job) -> bool {
    holds(job, "Complete").is_some()
}

pub(super) fn resumed_at(job: &Job) -> Option<Timestamp> {
    let condition = condition(job, "Suspended").filter(|it| it.status == "False")?;
    Some(condition.last_transition_time.as_ref()?.0)
}

pub(crate) fn started_at(job: &Job) -> Option<Timestamp> {
    Some(job.status.as_ref()?.start_time.as_ref()?.0)
}

pub(crate) fn has_completed(job: &Job, rank: u32) -> bool {
    let status = job.status.as_ref();
    lists(
        job,
        status.and_then(|it| it.completed_indexes.as_deref()),
        rank,
    )
}

/// Whether `rank` failed while the Job was sound, rather than being deleted because it was not.
pub(crate) fn has_failed(job: &Job, rank: u32) -> bool {
    let status = job.status.as_ref();
    lists(
        job,
        status.and_then(|it| it.failed_indexes.as_deref()),
        rank,
    )
}

/// The outcome that whoever stopped the attempt gave it.
pub(crate) fn stopped_as(job: &Job) -> Option<Outcome> {
    let text: String = marks::annotation(job, marks::OUTCOME)?;
    Some(serde_json::from_str(&text).unwrap_or(Outcome::Cancelled))
}

pub(super) fn error_timeout(job: &Job) -> Duration {
    let seconds = marks::annotation(job, marks::ERROR_TIMEOUT);
    seconds.map_or(DEFAULT_ERROR_TIMEOUT, Duration::from_secs)
}

fn condition<'a>(job: &'a Job, kind: &str) -> Option<&'a JobCondition> {
    let conditions = job.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|it| it.type_ == kind)
}

fn holds<'a>(job: &'a Job, kind: &str) -> Option<&'a JobCondition> {
    condition(job, kind).filter(|it| it.status == "True")
}

/// `indexes` looks like `1,3-5`.
fn lists(job: &Job, indexes: Option<&str>, rank: u32) -> bool {
    let index = rank.saturating_sub(ranks(job).next().unwrap_or(0)) / marks::workers(job);
    indexes.unwrap_or_default().split(',').any(|run| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        matches!((first.parse(), last.parse()), (Ok(first), Ok(last)) if (first..=last).contains(&index))
    })
}
