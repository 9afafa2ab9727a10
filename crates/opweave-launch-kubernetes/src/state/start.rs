//! Why a replica has not started, and whether it ever will.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use opweave_backend::{Failure, ReplicaState};
use opweave_job::Reason;

use super::notes::{FAILED_PULL, quote};
use super::{Note, Notes, job, pod};
use crate::{code, marks};

/// What registries say when asking again will not help.
const PULL_REFUSALS: [&str; 6] = [
    "not found",
    "manifest unknown",
    "unauthorized",
    "denied",
    "403 forbidden",
    "no match for platform",
];

const UPLOAD_TIME: SignedDuration = SignedDuration::from_mins(15);

/// How the reason begins for a pod that lacks the start-up program's shell.
pub(crate) const NO_SHELL: &str = "its image has no /bin/sh";

/// What is known of a replica that has not started.
pub(super) struct Unstarted<'a> {
    pub(super) rank: u32,
    pub(super) job: &'a Job,
    pub(super) notes: &'a Notes,
    pub(super) now: Timestamp,
}

impl Unstarted<'_> {
    pub(super) fn without_pod(&self) -> ReplicaState {
        let note = self.notes(&self.job.metadata.uid).last();
        if job::is_suspended(self.job) {
            if let Some(refusal) = note.and_then(|note| note.refusal.clone()) {
                return ReplicaState::Stuck(refusal);
            }
            let why = note.map(|note| quote("", &note.message));
            let why = why.filter(|why| !why.is_empty());
            return ReplicaState::Queued(match (marks::label(self.job, marks::QUEUE), why) {
                (Some(queue), Some(why)) => format!("Kueue holds it in {queue}: {why}"),
                (Some(queue), None) => format!("Kueue has yet to admit it from {queue}"),
                (None, _) => "its Job is suspended".to_owned(),
            });
        }
        let Some(note) = note.filter(|note| note.reason == "FailedCreate") else {
            return ReplicaState::Queued("waiting for its pods to be created".to_owned());
        };
        let why = quote("", note.message.trim_start_matches("Error creating: "));
        let wait = ReplicaState::Queued(format!("rank {} has no pod yet: {why}", self.rank));
        if why.contains("exceeded quota") {
            wait
        } else if why.contains("is forbidden") || why.contains("is invalid") {
            // A new namespace gets its service account and its quota's status a moment later.
            let may_pass = why.contains("\"default\" not found") || why.contains("status unknown");
            match may_pass {
                true => self.unless_lasting(wait, note.since, &why),
                false => self.hopeless(&why),
            }
        } else {
            self.unless_lasting(wait, note.since, &why)
        }
    }

    pub(super) fn with_pod(&self, pod: &Pod) -> ReplicaState {
        if pod::is_placed(pod) {
            return self.on_node(pod);
        }
        let rank = self.rank;
        let condition = pod::condition(pod, "PodScheduled");
        let Some(message) = condition.and_then(|it| it.message.as_deref()) else {
            return ReplicaState::Queued(format!("rank {rank} waits for a node"));
        };
        // The rest lists the remedies that the scheduler has ruled out.
        let remedies = [" no new claims", " preemption:"];
        let end = remedies.iter().filter_map(|it| message.find(it)).min();
        let why = quote("", &message[..end.unwrap_or(message.len())]);
        let wait = ReplicaState::Queued(format!("rank {rank} waits for a node: {why}"));
        // Any other lack may be made good by an autoscaler, or by a job that ends.
        if why.contains("persistentvolumeclaim") && why.contains("not found") {
            let since = condition.and_then(|it| it.last_transition_time.as_ref());
            return self.unless_lasting(wait, since.map(|time| time.0), &why);
        }
        wait
    }

    fn on_node(&self, pod: &Pod) -> ReplicaState {
        let notes = self.notes(&pod.metadata.uid);
        let note_of = |reasons: &[&str]| notes.iter().rfind(|it| reasons.contains(&&*it.reason));
        let starting = |why: &str| ReplicaState::Starting(format!("rank {}: {why}", self.rank));
        let waits = pod::containers(pod).filter_map(|it| it.state.as_ref()?.waiting.as_ref());
        for wait in waits {
            let reason = wait.reason.as_deref().unwrap_or_default();
            let why = quote(reason, wait.message.as_deref().unwrap_or_default());
            let launch = marks::label(pod, marks::LAUNCH).unwrap_or_default();
            let lower = why.to_lowercase();
            // The attempt's own Secret is created just after its first Job.
            let is_early = why.contains(&format!("secret \"{launch}\""));
            let is_final = match reason {
                "" | "ContainerCreating" | "PodInitializing" => continue,
                "InvalidImageName" | "ErrImageNeverPull" => true,
                "CreateContainerConfigError" => !is_early && !why.contains("timed out"),
                "ErrImagePull" | "ImagePullBackOff" => {
                    PULL_REFUSALS.iter().any(|words| lower.contains(words))
                }
                _ => false,
            };
            let no_shell = missing_shell(pod, &why);
            if is_final || no_shell.is_some() {
                return self.hopeless(&no_shell.unwrap_or(why));
            }
            if matches!(reason, "ErrImagePull" | "ImagePullBackOff") {
                // The status keeps the error while the next pull is under way, which may take
                // minutes. So only the time from one failed pull to another counts.
                let pulls = note_of(&[FAILED_PULL]);
                return match pulls.filter(|it| self.has_lasted(it.since, it.until)) {
                    Some(last) => self.hopeless(&quote(reason, &last.message)),
                    None => starting(&why),
                };
            }
            let note = note_of(&["Failed", "InspectFailed"]);
            let (since, until) = note.map_or((None, None), |it| (it.since, it.until));
            // The status keeps the error until the kubelet has tried again, 15 s later or more.
            if is_early && !(since < until && self.has_lasted(since, until)) {
                return starting(&why);
            }
            return self.unless_lasting(starting(&why), since, &why);
        }

        let Some(note) = notes
            .last()
            .filter(|note| note.reason != "FailedScheduling")
        else {
            let mut states = pod::containers(pod).filter_map(|it| Some((it, it.state.as_ref()?)));
            return match states.find(|(_, state)| state.running.is_some()) {
                Some((init, _)) => starting(&format!("its container {} runs first", init.name)),
                None => starting("pulling the image and creating the container"),
            };
        };
        let why = quote(&note.reason, &note.message);
        // A volume that is slow to attach also fails to mount, for minutes on end.
        let is_missing = why.contains("not found") || why.contains("type check failed");
        // The code is sent once there is a Job to own it.
        let is_on_its_way = why.contains(code::NAME_PREFIX)
            && note
                .since
                .is_none_or(|it| self.now.duration_since(it) < UPLOAD_TIME);
        let is_missing = is_missing && !is_on_its_way;
        match note.reason == "FailedMount" && is_missing {
            true => self.unless_lasting(starting(&why), note.since, &why),
            false => starting(&why),
        }
    }

    fn notes(&self, uid: &Option<String>) -> &[Note] {
        let notes = uid.as_ref().and_then(|uid| self.notes.get(uid));
        notes.map_or(&[], Vec::as_slice)
    }

    fn has_lasted(&self, since: Option<Timestamp>, until: Option<Timestamp>) -> bool {
        let span = since.zip(until);
        let lasted = span.and_then(|(since, until)| until.duration_since(since).try_into().ok());
        lasted >= Some(job::error_timeout(self.job))
    }

    /// Gives up on an error that has lasted for `error_timeout`.
    fn unless_lasting(
        &self,
        wait: ReplicaState,
        since: Option<Timestamp>,
        why: &str,
    ) -> ReplicaState {
        match self.has_lasted(since, Some(self.now)) {
            true => self.hopeless(why),
            false => wait,
        }
    }

    fn hopeless(&self, why: &str) -> ReplicaState {
        ReplicaState::Stuck(never_started(self.rank, why))
    }
}

/// Explains the runtime's `message`, if that is about the start-up program's shell.
pub(super) fn missing_shell(pod: &Pod, message: &str) -> Option<String> {
    let is_missing = message.contains("/bin/sh")
        && (message.contains("no such file") || message.contains("not found"));
    let remedy = match marks::workers(pod) {
        1 => "set `shell = false` in [kubernetes], without `code` and `stall_timeout`",
        _ => "several `workers` need one",
    };
    (is_missing && pod::has_start_up_program(pod)).then(|| format!("{NO_SHELL}; {remedy}"))
}

pub(super) fn never_started(rank: u32, why: &str) -> Failure {
    Failure::of_rank(
        rank,
        Reason::NeverStarted,
        format_args!("cannot start: {why}"),
    )
}
