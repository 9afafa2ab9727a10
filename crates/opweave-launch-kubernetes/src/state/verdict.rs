//! Where a whole attempt stands.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use opweave_job::Reason;
use opweave_launch::backend::{Failure, Outcome, Progress};

use super::end::{self, End, Fault};
use super::notes::quote;
use super::start::{Unstarted, Wait};
use super::{Deletions, Objects, job, pod};

/// How long a launch in another process may take to create all of an attempt's Jobs.
const LAUNCH_TIME: SignedDuration = SignedDuration::from_secs(60);

#[derive(Debug)]
pub(crate) struct Verdict {
    pub(crate) progress: Progress,
    /// The replicas that failed first, as far as whole seconds tell, the likeliest cause in front.
    /// There are none once somebody has stopped the attempt, and so has named the cause.
    pub(crate) suspects: Vec<Fault>,
    /// The ranks whose result file says 0, but whose Job counts them as failed.
    pub(crate) excused: Vec<u32>,
}

/// What the replicas have to say, gathered.
#[derive(Default)]
struct Tally {
    /// Some worker runs, or may yet.
    active: bool,
    replicas: usize,
    succeeded: usize,
    queued: Option<String>,
    starting: Option<String>,
    faults: Vec<Fault>,
    /// What the running workers will fail with at their deadlines, which may have passed.
    overdue: Vec<Fault>,
    /// The first replica that can never start.
    hopeless: Option<Failure>,
    excused: Vec<Failure>,
    /// Why a Job ended short of success, for when no replica accounts for it.
    unexplained: Option<Failure>,
}

/// `launched` says that all of the attempt's Jobs are known to have been created.
pub(crate) fn judge(
    objects: &Objects,
    deletions: &Deletions,
    launched: bool,
    now: Timestamp,
) -> Verdict {
    let mut tally = Tally::of(objects, deletions, now);
    let active = tally.active;
    let excused: Vec<_> = tally.excused.iter().filter_map(|it| it.rank).collect();
    let verdict = |progress, suspects| Verdict {
        progress,
        suspects,
        excused,
    };
    let failed = |failure| match active {
        true => Progress::Failing(failure),
        false => Progress::Ended(Outcome::Failed(failure)),
    };

    let stopped = objects.jobs.iter().find_map(job::stopped_as);
    match &stopped {
        Some(Outcome::Failed(failure)) => return verdict(failed(failure.clone()), Vec::new()),
        Some(outcome) if !active => return verdict(Progress::Ended(outcome.clone()), Vec::new()),
        Some(_) => return verdict(tally.waiting_or_running(), Vec::new()),
        None => {}
    }

    let whole = objects.world_size().map(|size| size as usize) == Some(tally.replicas);
    if whole && tally.succeeded == tally.replicas {
        return verdict(Progress::Ended(Outcome::Succeeded), Vec::new());
    }
    if !whole {
        let mut created = objects.jobs.iter().filter_map(Job::creation_timestamp);
        if !launched && created.any(|time| now.duration_since(time.0) < LAUNCH_TIME) {
            let progress = Progress::Queued("its Jobs are being created".to_owned());
            return verdict(progress, Vec::new());
        }
        let failure = Failure::new(Reason::Lost, "its Job was deleted from the cluster");
        return verdict(failed(failure), Vec::new());
    }
    let mut suspects = tally.suspects();
    deletions.clear_followers(&mut suspects);
    let cause = suspects.first().map(|fault| fault.failure.clone());
    match cause.or_else(|| tally.last_resort()) {
        Some(failure) => verdict(failed(failure), suspects),
        None => verdict(tally.waiting_or_running(), suspects),
    }
}

impl Tally {
    fn of(objects: &Objects, deletions: &Deletions, now: Timestamp) -> Self {
        let mut tally = Self {
            active: objects.pods.iter().any(|pod| pod::is_active(pod, now)),
            ..Self::default()
        };
        let (present, deleted) = (objects.pods_by_rank(), deletions.by_rank());
        for job in objects.jobs.iter().filter(|job| !job::is_deleted(job)) {
            let succeeded_before = tally.succeeded;
            for rank in job::ranks(job) {
                let replica = Unstarted {
                    rank,
                    job,
                    notes: &objects.notes,
                    now,
                };
                let pod = present.get(&rank).or(deleted.get(&rank));
                let pod = pod.map(|pod| (*pod, deletions.time_of(pod)));
                match pod.filter(|(_, deleted_at)| !was_suspended(job, *deleted_at)) {
                    Some((pod, deleted_at)) => tally.add_pod(&replica, pod, deleted_at),
                    None => tally.add_missing(&replica),
                }
                tally.replicas += 1;
            }
            if let Some(condition) = job::failure(job)
                && tally.succeeded - succeeded_before < job::ranks(job).len()
            {
                let reason = condition.reason.as_deref().unwrap_or_default();
                let why = quote(reason, condition.message.as_deref().unwrap_or_default());
                let message = format!("its Job failed: {why}");
                tally.unexplained = Some(Failure::new(Reason::Lost, message));
            }
        }
        tally
    }

    fn add_pod(&mut self, replica: &Unstarted<'_>, pod: &Pod, deleted_at: Option<Timestamp>) {
        let (rank, job) = (replica.rank, replica.job);
        let job_failed = job::failure(job).is_some();
        match end::of_pod(rank, pod, deleted_at) {
            Some(End::Succeeded) => self.succeeded += 1,
            Some(End::Excused(failure)) => {
                self.succeeded += 1;
                self.excused.push(failure);
            }
            Some(End::Deleted(_)) if job::has_completed(job, rank) => self.succeeded += 1,
            // The Job itself deleted it, because another had failed.
            Some(End::Deleted(_)) if job_failed && !job::has_failed(job, rank) => {}
            Some(End::Failed(fault) | End::Deleted(fault)) => self.faults.push(fault),
            None if pod::is_running(pod) => self.overdue.extend(end::at_deadline(pod)),
            None => self.add_wait(replica.with_pod(pod)),
        }
    }

    fn add_missing(&mut self, replica: &Unstarted<'_>) {
        let (rank, job) = (replica.rank, replica.job);
        if job::has_completed(job, rank) {
            self.succeeded += 1;
        } else if job::has_failed(job, rank) {
            self.faults.push(Fault {
                failure: Fault::deleted(rank),
                at: None,
                pod: None,
            });
        } else if !job::is_over(job) {
            self.active = true;
            self.add_wait(replica.without_pod());
        } else if job::failure(job).is_none() {
            let message = format!("its Job ended without running rank {rank}");
            self.unexplained = Some(Failure::new(Reason::Lost, message));
        }
    }

    fn add_wait(&mut self, wait: Wait) {
        match wait {
            Wait::Queued(why) => _ = self.queued.get_or_insert(why),
            Wait::Starting(why) => _ = self.starting.get_or_insert(why),
            Wait::Hopeless(failure) => _ = self.hopeless.get_or_insert(failure),
        }
    }

    fn waiting_or_running(&mut self) -> Progress {
        match (self.queued.take(), self.starting.take()) {
            (Some(why), _) => Progress::Queued(why),
            (None, Some(why)) => Progress::Starting(why),
            (None, None) => Progress::Running,
        }
    }

    /// Why the attempt cannot succeed, if that is so although no replica has failed.
    fn last_resort(&mut self) -> Option<Failure> {
        // The pods were read a moment before the Jobs, so while any is active there is more to come.
        let Some(unexplained) = self.unexplained.take().filter(|_| !self.active) else {
            return self.hopeless.take();
        };
        let excused = self.excused.first().cloned().map(|mut failure| {
            failure.message += ", at which Kubernetes stopped the others";
            failure
        });
        excused.or(Some(unexplained))
    }

    fn suspects(&mut self) -> Vec<Fault> {
        if self.faults.is_empty() {
            return Vec::new();
        }
        // A worker may take its whole grace period to end, while its peers fail at once.
        self.faults.append(&mut self.overdue);
        // A pod that vanished unseen sorts first. So does whatever was done to a worker, before a
        // worker's own exit in the same second: peers exit when they lose one of their number.
        let key = |fault: &Fault| (fault.at, fault.failure.reason == Reason::Exited);
        let first = self.faults.iter().map(key).min();
        let mut suspects = std::mem::take(&mut self.faults);
        suspects.retain(|fault| Some(key(fault)) == first);
        suspects.sort_by_key(|fault| fault.failure.rank);
        suspects
    }
}

/// Whether a pod went because its Job was suspended, as Kueue does to put it back in its queue.
fn was_suspended(job: &Job, deleted_at: Option<Timestamp>) -> bool {
    deleted_at.is_some() && (job::is_suspended(job) || deleted_at <= job::resumed_at(job))
}
