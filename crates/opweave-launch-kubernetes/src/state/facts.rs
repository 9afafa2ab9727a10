//! What a whole attempt's objects say of its replicas.

use std::collections::HashMap;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use opweave_backend::{Facts, Failure, Fault, Outcome, Progress, ReplicaState};
use opweave_job::Reason;

use super::end::{self, End};
use super::notes::quote;
use super::start::Unstarted;
use super::{Deletions, Objects, job, pod, restarts};
use crate::marks;

/// How long a launch in another process may take to create all of an attempt's Jobs.
const LAUNCH_TIME: SignedDuration = SignedDuration::from_secs(60);

#[derive(Debug)]
pub(crate) struct Verdict {
    pub(crate) progress: Progress,
    /// The replicas that failed first, as far as whole seconds tell, each with its pod unless that
    /// has vanished unseen.
    pub(crate) suspects: Vec<(Failure, Option<String>)>,
    /// The failures that a Job counts, although the worker's result file says 0.
    pub(crate) excused: Vec<Failure>,
}

/// `launched` says that all of the attempt's Jobs are known to have been created.
pub(crate) fn judge(
    objects: &Objects,
    deletions: &Deletions,
    launched: bool,
    now: Timestamp,
) -> Verdict {
    let (mut facts, mut excused) = (Facts::default(), Vec::new());
    facts.lingers = objects.pods.iter().any(|pod| pod::is_active(pod, now));
    let (mut pods, mut workers) = (deletions.by_rank(), 0u32);
    pods.extend(objects.pods_by_rank());
    for job in objects.jobs.iter().filter(|job| !job::is_deleted(job)) {
        for rank in job::ranks(job) {
            let pod = pods.get(&rank).map(|pod| (*pod, deletions.time_of(pod)));
            let replica = Unstarted {
                rank,
                job,
                notes: &objects.notes,
                now,
            };
            let mut state = match pod.filter(|(_, deleted_at)| !was_suspended(job, *deleted_at)) {
                Some((pod, _)) => of_pod(&replica, pod, deletions, &mut facts, &mut excused),
                None => of_missing(&replica, &mut facts),
            };
            // Until it fails, the Job replaces every pod that has.
            let goes_on = job::restarts(job).is_some()
                && !job::is_over(job)
                && job::stopped_as(job).is_none();
            if goes_on && matches!(state, ReplicaState::Failed(_) | ReplicaState::Stopped) {
                state = ReplicaState::Queued("waiting for the cluster to replace its pods".into());
            }
            if let (ReplicaState::Stopped, Some(condition)) = (&state, job::failure(job)) {
                let reason = condition.reason.as_deref().unwrap_or_default();
                let why = quote(reason, condition.message.as_deref().unwrap_or_default());
                facts.unexplained =
                    Some(Failure::new(Reason::Lost, format!("its Job failed: {why}")));
            }
            match marks::is_service(job) {
                true => facts.services.push(state),
                false => facts.replicas.push(state),
            }
            workers = workers.saturating_add(marks::workers(job));
        }
    }
    deletions.excuse_followers(&mut facts.replicas);
    facts.gang_ended = end::of_gang(pods.values().copied());
    if let Some(mut failure) = excused.first().cloned() {
        failure.message += ", at which Kubernetes stopped the others";
        facts.unexplained = Some(failure);
    }

    let stopped = objects.jobs.iter().find_map(job::stopped_as);
    let failure = || restarts::spent(objects).or_else(|| broken_up(objects, &pods));
    facts.stopped = stopped.or_else(|| failure().map(Outcome::Failed));
    let is_whole = objects.world_size() == Some(workers);
    if facts.stopped.is_none() && !is_whole {
        let mut created = objects.jobs.iter().filter_map(Job::creation_timestamp);
        if !launched && created.any(|time| now.duration_since(time.0) < LAUNCH_TIME) {
            facts = Facts::new([ReplicaState::Queued(
                "its Jobs are being created".to_owned(),
            )]);
        } else {
            let failure = Failure::new(Reason::Lost, "its Job was deleted from the cluster");
            facts.stopped = Some(Outcome::Failed(failure));
        }
    }
    let with_pod = |failure: &Failure| (failure.clone(), name_of(&pods, failure));
    Verdict {
        progress: facts.verdict(),
        suspects: facts.suspects().into_iter().map(with_pod).collect(),
        excused,
    }
}

fn name_of(pods: &HashMap<u32, &Pod>, failure: &Failure) -> Option<String> {
    let rank = failure.rank?;
    let runs_it = |first: u32, pod: &Pod| (first..first + marks::workers(pod)).contains(&rank);
    let mut sharing = pods.iter().filter(|(first, pod)| runs_it(**first, pod));
    let pod = pods.get(&rank).or_else(|| Some(sharing.next()?.1))?;
    Some(pod.name_any())
}

/// A Job that goes back to its queue starts again without the other Jobs, and without its replicas
/// that had ended. The gang would wait for those in vain.
fn broken_up(objects: &Objects, pods: &HashMap<u32, &Pod>) -> Option<Failure> {
    let mut requeued = objects.jobs.iter().filter(|job| job::was_requeued(job));
    requeued.find_map(|job| {
        let is_suspended = job::is_suspended(job);
        let stays_out = |rank: &u32| {
            let ended_at = pods.get(rank).and_then(|pod| end::finished_at(pod));
            job::has_completed(job, *rank) && (is_suspended || ended_at < job::resumed_at(job))
        };
        let why = match job::ranks(job).find(stays_out) {
            _ if job::is_complete(job) => return None,
            Some(rank) => format!("rank {rank} had ended"),
            None if is_suspended && objects.jobs.len() > 1 => "it has several roles".to_owned(),
            None => return None,
        };
        let message = format!("was put back in its queue, but cannot start again, since {why}");
        Some(Failure::new(Reason::Preempted, message))
    })
}

fn of_pod(
    replica: &Unstarted<'_>,
    pod: &Pod,
    deletions: &Deletions,
    facts: &mut Facts,
    excused: &mut Vec<Failure>,
) -> ReplicaState {
    let (rank, job) = (replica.rank, replica.job);
    match end::of_pod(rank, pod, deletions.time_of(pod)) {
        Some(End::Stopped) => ReplicaState::Stopped,
        Some(End::Succeeded) => ReplicaState::Succeeded,
        Some(End::Excused(failure)) => {
            excused.push(failure);
            ReplicaState::Succeeded
        }
        // A Job also counts a worker that exits with 0 as soon as its pod is deleted.
        Some(End::Deleted(_)) if job::has_completed(job, rank) && !deletions.was_live(pod) => {
            ReplicaState::Succeeded
        }
        // The Job itself deleted it, because another had failed.
        Some(End::Deleted(_)) if job::failure(job).is_some() && !job::has_failed(job, rank) => {
            ReplicaState::Stopped
        }
        Some(End::Failed(fault) | End::Deleted(fault)) => ReplicaState::Failed(fault),
        None if pod::is_running(pod) => {
            // A worker may take its whole grace period to end, while its peers fail at once.
            let deadlines = facts
                .deadline
                .take()
                .into_iter()
                .chain(end::at_deadline(pod));
            facts.deadline = deadlines.min_by_key(|fault| fault.at);
            ReplicaState::Running
        }
        None => replica.with_pod(pod),
    }
}

fn of_missing(replica: &Unstarted<'_>, facts: &mut Facts) -> ReplicaState {
    let (rank, job) = (replica.rank, replica.job);
    if job::has_completed(job, rank) {
        ReplicaState::Succeeded
    } else if job::evicted_rank(job) == Some(rank) {
        let failure = end::preempted(rank, "its node was drained or needed, and its pod is gone");
        ReplicaState::ended(Some(failure), None)
    } else if job::has_failed(job, rank) && job::evicted_rank(job).is_none() {
        ReplicaState::Failed(Fault {
            failure: end::deleted(rank),
            at: None,
        })
    } else if job::is_over(job) || job::was_emptied(job) {
        let message = format!("its Job ended without running rank {rank}");
        facts.unexplained = Some(Failure::new(Reason::Lost, message));
        ReplicaState::Stopped
    } else {
        facts.lingers = true;
        replica.without_pod()
    }
}

/// Whether a pod went because its Job was suspended, as Kueue does to put it back in its queue.
fn was_suspended(job: &Job, deleted_at: Option<Timestamp>) -> bool {
    deleted_at.is_some() && (job::is_suspended(job) || deleted_at <= job::resumed_at(job))
}
