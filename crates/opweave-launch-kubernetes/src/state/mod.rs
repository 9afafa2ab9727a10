//! What an attempt's objects say about it. Pure.

pub(crate) mod end;
mod facts;
pub(crate) mod job;
mod notes;
pub(crate) mod pod;
pub(crate) mod restarts;
mod start;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use opweave_backend::{Fault, ReplicaState};
use opweave_job::Reason;

pub(crate) use self::facts::{Verdict, judge};
pub(crate) use self::notes::{Note, Notes, quote};
pub(crate) use self::start::NO_SHELL;
use crate::marks;

/// One attempt, as the API server last showed it.
#[derive(Debug, Default)]
pub(crate) struct Objects {
    pub(crate) jobs: Vec<Job>,
    pub(crate) pods: Vec<Pod>,
    pub(crate) notes: Arc<Notes>,
}

impl Objects {
    /// Sorts objects by the name of their attempt.
    pub(crate) fn by_attempt(jobs: Vec<Job>, pods: Vec<Pod>) -> HashMap<String, Self> {
        let mut attempts = HashMap::<String, Self>::new();
        for job in jobs {
            let name = marks::label(&job, marks::LAUNCH).unwrap_or_default();
            attempts.entry(name.to_owned()).or_default().jobs.push(job);
        }
        for pod in pods {
            let name = marks::label(&pod, marks::LAUNCH).unwrap_or_default();
            attempts.entry(name.to_owned()).or_default().pods.push(pod);
        }
        attempts
    }

    /// Whether something waits for a reason that its own status may not give.
    pub(crate) fn needs_notes(&self) -> bool {
        let open = || self.jobs.iter().filter(|job| !job::is_over(job));
        let expected: usize = open().map(|job| job::ranks(job).len()).sum();
        let is_setting_up = |pod: &Pod| pod::is_placed(pod) && !pod::has_started(pod);
        expected > 0 && (self.pods.len() < expected || self.pods.iter().any(is_setting_up))
    }

    /// The workers of all the attempt's Jobs together.
    pub(crate) fn world_size(&self) -> Option<u32> {
        let size: u32 = marks::annotation(self.jobs.first()?, marks::WORLD_SIZE)?;
        Some(size.min(opweave_job::MAX_REPLICAS))
    }

    /// The number of the attempt that it was launched as.
    pub(crate) fn first_number(&self) -> Option<u32> {
        marks::annotation(self.jobs.first()?, marks::ATTEMPT)
    }

    /// The current attempt's number.
    pub(crate) fn number(&self) -> Option<u32> {
        self.first_number()?.checked_add(restarts::count(self))
    }

    /// When its first worker started, and when the last one ended that has.
    pub(crate) fn times(&self) -> (Option<SystemTime>, Option<SystemTime>) {
        let ended = |pod| Some(pod::exit(pod)?.finished_at.as_ref()?.0);
        let known = |time: Timestamp| (time.as_second() > 0).then(|| time.into());
        let first = self
            .pods
            .iter()
            .filter_map(pod::started_at)
            .min()
            .map(Into::into);
        (
            first,
            self.pods.iter().filter_map(ended).filter_map(known).max(),
        )
    }

    /// Each rank's newest pod. A rank has several if its Job was resumed, or restarts the gang.
    pub(crate) fn pods_by_rank(&self) -> HashMap<u32, &Pod> {
        newest_by_rank(self.pods.iter())
    }
}

/// The pods that this process has seen being deleted, by uid. The API server soon forgets them.
#[derive(Debug, Default)]
pub(crate) struct Deletions(HashMap<String, Deletion>);

#[derive(Debug)]
struct Deletion {
    /// As first seen: the pod's own record of it moves when the kubelet confirms.
    at: Timestamp,
    /// The pod's resource version then, which orders the deletions of one second.
    version: Option<u64>,
    /// Whether it was given a grace period, which a pod that has ended is not.
    was_live: bool,
    pod: Pod,
}

impl Deletions {
    /// Keeps `pod` if it is being deleted.
    pub(crate) fn note(&mut self, pod: &Pod) {
        let (Some(uid), Some(at)) = (pod.uid(), pod::deleted_at(pod)) else {
            return;
        };
        let pod = pod.clone();
        let known = self.0.get(&uid);
        let at = known.map_or(at, |known| known.at.min(at));
        let version = pod.resource_version().and_then(|it| it.parse().ok());
        let version = known
            .and_then(|it| it.version)
            .into_iter()
            .chain(version)
            .min();
        let was_live = known.is_some_and(|it| it.was_live)
            || pod.metadata.deletion_grace_period_seconds > Some(0);
        let deletion = Deletion {
            at,
            version,
            was_live,
            pod,
        };
        self.0.insert(uid, deletion);
    }

    /// Of the replicas that were deleted, blames only the first. A Job that has lost a pod deletes
    /// the others at once, and may then list those as failed too.
    fn excuse_followers(&self, replicas: &mut [ReplicaState]) {
        let ranked = |it: &Deletion| Some((pod::rank(&it.pod)?, it.version?));
        let mut versions: Vec<_> = self.0.values().filter_map(ranked).collect();
        // Of a rank's pods, the last.
        versions.sort_unstable();
        let versions = HashMap::<_, _>::from_iter(versions);
        let version = |replica: &ReplicaState| match replica {
            ReplicaState::Failed(Fault {
                failure,
                at: Some(at),
            }) if failure.reason == Reason::Lost => Some((*at, versions.get(&failure.rank?)?)),
            _ => None,
        };
        let first = replicas.iter().filter_map(version).min();
        for replica in replicas.iter_mut().filter(|it| version(it) > first) {
            *replica = ReplicaState::Stopped;
        }
    }

    fn time_of(&self, pod: &Pod) -> Option<Timestamp> {
        let known = pod.metadata.uid.as_ref().and_then(|uid| self.0.get(uid));
        known.map(|known| known.at).or_else(|| pod::deleted_at(pod))
    }

    fn was_live(&self, pod: &Pod) -> bool {
        let known = pod.metadata.uid.as_ref().and_then(|uid| self.0.get(uid));
        known.is_some_and(|known| known.was_live)
    }

    fn by_rank(&self) -> HashMap<u32, &Pod> {
        newest_by_rank(self.0.values().map(|deletion| &deletion.pod))
    }
}

fn newest_by_rank<'a>(pods: impl Iterator<Item = &'a Pod>) -> HashMap<u32, &'a Pod> {
    let mut pods: Vec<_> = pods.collect();
    pods.sort_by_key(|pod| pod.creation_timestamp());
    let ranked = pods.into_iter().map(|pod| Some((pod::rank(pod)?, pod)));
    ranked.flatten().collect()
}
