//! Stopping an attempt and keeping its output.
//!
//! Deleting a pod deletes its log. A pod whose deadline has passed is stopped just the same, and
//! stays. So pods are stopped by moving their deadline, once their Job has been told not to delete
//! the others when one fails.

use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use kube::api::DeleteParams;
use opweave_backend::{Error, ErrorKind, Failure, Outcome, Progress, Result};
use serde_json::{Value, json};

use super::{Followed, Reading, call_all};
use crate::marks;
use crate::render::seconds;
use crate::state::{Objects, end, job, pod};

/// If the client dies before it has stopped every pod, the Job does it this long after the grace
/// period would have ended.
const BACKSTOP: i64 = 60;

/// A SIGKILL that is due this soon is not worth the log that hurrying it would cost.
const SOON: SignedDuration = SignedDuration::from_secs(3);

pub(super) async fn stop(
    followed: &Followed,
    reading: &Reading,
    cause: Option<Failure>,
    grace: Duration,
) -> Result<()> {
    let (objects, now) = (&*reading.objects, Timestamp::now());
    let active = || objects.pods.iter().filter(|pod| pod::is_active(pod, now));
    let overdue = active().find(|pod| pod::deadline(pod).is_some_and(|time| time <= now));
    let outcome = match (&reading.verdict.progress, cause) {
        (Progress::Ended(_), _) => return Ok(()),
        (_, Some(cause)) => Outcome::Failed(cause),
        (Progress::Failing(cause), _) => Outcome::Failed(cause.clone()),
        (Progress::Finishing, _) => Outcome::Succeeded,
        _ => overdue.map_or(Outcome::Cancelled, |pod| {
            Outcome::Failed(end::timed_out(pod))
        }),
    };
    let outcome = objects
        .jobs
        .iter()
        .find_map(job::stopped_as)
        .unwrap_or(outcome);
    let outcome = serde_json::to_string(&outcome).map_err(Error::other)?;

    let present = objects.pods_by_rank();
    let mut patches = Vec::new();
    for job in objects
        .jobs
        .iter()
        .filter(|job| job::stopped_as(job).is_none())
    {
        let is_due = |rank| {
            !present.contains_key(&rank)
                && !job::has_completed(job, rank)
                && !job::has_failed(job, rank)
        };
        let may_make_pods =
            job::is_suspended(job) || job::restarts(job).is_some() || job::ranks(job).any(is_due);
        let is_emptied = !job::is_over(job) && may_make_pods;
        let spec = if job::is_over(job) {
            json!({})
        } else if is_emptied {
            // The one way to keep it from creating more pods that also takes it out of Kueue's
            // queue. It deletes the pods that it has.
            let ranks = job::ranks(job);
            for pod in ranks.filter_map(|rank| present.get(&rank)) {
                followed.saved.save(&followed.cluster.api, pod).await;
            }
            json!({ "parallelism": 0, "completions": 0 })
        } else {
            lenient_spec(job, seconds(grace), now)
        };
        let has_run = |rank| {
            present
                .get(&rank)
                .map_or(!is_due(rank), |it| pod::has_started(it))
        };
        let is_unstarted = !job::ranks(job).any(has_run);
        let annotations =
            json!({ marks::OUTCOME: outcome, marks::UNSTARTED: is_unstarted.to_string() });
        let patch = json!({ "metadata": { "annotations": annotations }, "spec": spec });
        patches.push(async move {
            match patch_job(followed, job, patch).await {
                Err(error) if is_emptied && is_refusal(&error) => {
                    delete_job(followed, objects, job).await
                }
                other => other,
            }
        });
    }
    call_all(patches).await?;
    let stops = active().map(|pod| stop_pod(followed, pod, seconds(grace), now));
    call_all(stops.collect()).await
}

/// Whether a webhook has refused a change, as Kueue's does with a Job of fewer pods than a slice.
fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Invalid | ErrorKind::NeverStarted)
}

async fn delete_job(followed: &Followed, objects: &Objects, job: &Job) -> Result<()> {
    let api = &followed.cluster.api;
    // The first Job takes the others along.
    for pod in &objects.pods {
        followed.saved.save(api, pod).await;
    }
    api.delete::<Job>(&job.name_any(), &DeleteParams::background())
        .await
}

/// Stops `pods` with their own grace period, and leaves the attempt's outcome open.
pub(super) async fn wind_down(
    followed: &Followed,
    objects: &Objects,
    pods: Vec<&Pod>,
) -> Result<()> {
    let now = Timestamp::now();
    if pods.iter().any(|pod| pod::kill_at(pod).is_none()) {
        hold(followed, objects).await?;
    }
    let stops = pods.into_iter().map(|pod| {
        let grace = pod::grace(pod).and_then(|it| it.try_into().ok());
        stop_pod(followed, pod, grace.unwrap_or(0), now)
    });
    call_all(stops.collect()).await
}

/// Keeps the Jobs from deleting their pods, and saves the output of those that are already going.
pub(super) async fn hold(followed: &Followed, objects: &Objects) -> Result<()> {
    let now = Timestamp::now();
    let open = objects.jobs.iter().filter(|job| !job::is_over(job));
    let gangs = open.filter(|job| job::ranks(job).len() > 1);
    let patches = gangs.map(|job| {
        let patch = json!({ "spec": lenient_spec(job, 0, now) });
        patch_job(followed, job, patch)
    });
    let deleted = objects
        .pods
        .iter()
        .filter(|it| pod::deleted_at(it).is_some());
    let saves = deleted.map(|pod| async {
        followed.saved.save(&followed.cluster.api, pod).await;
        Ok(())
    });
    let (held, _) = tokio::join!(call_all(patches.collect()), call_all(saves.collect()));
    held
}

/// Keeps the Jobs from stopping the others for a worker whose result file says that it succeeded.
pub(super) async fn excuse(followed: &Followed, reading: &Reading) -> Result<()> {
    let open = reading.objects.jobs.iter().filter(|job| !job::is_over(job));
    let patches = open.filter_map(|job| {
        let excused = reading.verdict.excused.iter();
        let own = excused.filter(|it| job::ranks(job).any(|rank| it.rank == Some(rank)));
        let count = i32::try_from(own.count()).ok()?;
        let patch = json!({ "spec": { "backoffLimit": count } });
        (count > job.spec.as_ref()?.backoff_limit?).then(|| patch_job(followed, job, patch))
    });
    call_all(patches.collect()).await
}

/// A container beside the worker would keep its pod, and so its GPUs, for ever.
pub(super) async fn stop_sidecars(followed: &Followed) -> Result<()> {
    let objects = followed.read().await?.objects;
    let has_sidecar = |pod: &Pod| pod.spec.as_ref().is_some_and(|it| it.containers.len() > 1);
    let pods = objects.pods.iter();
    let pods = pods.filter(|pod| has_sidecar(pod) && !pod::is_finished(pod));
    let stops = pods.map(|pod| expire(followed, pod, Timestamp::now()));
    call_all(stops.collect()).await
}

/// Lets every pod of `job` fail, but not run on for long.
fn lenient_spec(job: &Job, grace: u32, now: Timestamp) -> Value {
    let age = job::started_at(job).map_or(0, |start| now.duration_since(start).as_secs().max(0));
    json!({
        "backoffLimit": job::ranks(job).len(),
        "activeDeadlineSeconds": age + i64::from(grace) + BACKSTOP,
    })
}

async fn patch_job(followed: &Followed, job: &Job, mut patch: Value) -> Result<()> {
    patch["metadata"]["annotations"][marks::REQUEUED] = job::was_requeued(job).to_string().into();
    let api = &followed.cluster.api;
    api.patch::<Job>(&job.name_any(), &patch).await
}

async fn stop_pod(followed: &Followed, pod: &Pod, grace: u32, now: Timestamp) -> Result<()> {
    let (api, name) = (&followed.cluster.api, pod.name_any());
    let after = |seconds: i64| now.checked_add(SignedDuration::from_secs(seconds)).ok();
    let wanted = after(grace.into()).unwrap_or(Timestamp::MAX);

    match pod::kill_at(pod) {
        Some(kill_at) if kill_at.duration_since(wanted) <= SOON => {
            if pod::deleted_at(pod).is_some() {
                followed.saved.save(api, pod).await;
            }
            Ok(())
        }
        // A deadline gives the pod's own grace period, and no other.
        None if pod::is_running(pod) && pod::grace(pod) == Some(grace.into()) => {
            expire(followed, pod, wanted).await
        }
        _ => {
            followed.saved.save(api, pod).await;
            // With 0, the pod would go at once, and leave its worker to end unseen.
            let params = DeleteParams::default().grace_period(grace.max(1));
            api.delete::<Pod>(&name, &params).await
        }
    }
}

/// Moves the pod's deadline into the past.
async fn expire(followed: &Followed, pod: &Pod, kill_at: Timestamp) -> Result<()> {
    let patch = json!({
        "metadata": { "annotations": { marks::KILL_AT: kill_at.to_string() } },
        "spec": { "activeDeadlineSeconds": 1 },
    });
    let api = &followed.cluster.api;
    api.patch::<Pod>(&pod.name_any(), &patch).await
}
