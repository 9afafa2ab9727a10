//! The labels and annotations by which any later process, on any machine, reads an attempt.
//!
//! They stay on the cluster, so every later release must understand them.

use std::str::FromStr;

use kube::ResourceExt;
use serde::de::DeserializeOwned;

/// Label: `opweave` on everything that is created.
pub(crate) const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
/// Selects everything that opweave has created.
pub(crate) const MANAGED: &str = "app.kubernetes.io/managed-by=opweave";
/// Label: the slug of the job's id.
pub(crate) const JOB: &str = "opweave/job";
/// Label: the attempt's name.
pub(crate) const LAUNCH: &str = "opweave/launch";
/// Label: who launched it.
pub(crate) const USER: &str = "opweave/user";
/// Kueue's label for the local queue.
pub(crate) const QUEUE: &str = "kueue.x-k8s.io/queue-name";

/// Annotation of a Job: the job's id.
pub(crate) const ID: &str = "opweave/id";
/// Annotation of a Job: the job's name, which may be any text.
pub(crate) const NAME: &str = "opweave/name";
/// Annotation of a Job: the attempt's number.
pub(crate) const ATTEMPT: &str = "opweave/attempt";
/// Annotation of a Job: the workers of all the attempt's Jobs together, services included.
pub(crate) const WORLD_SIZE: &str = "opweave/world-size";
/// Annotation of a Job: its replicas. Its spec forgets them if it is stopped while it waits.
pub(crate) const REPLICAS: &str = "opweave/replicas";
/// Annotation of a Job: the setting `error_timeout`, in seconds.
pub(crate) const ERROR_TIMEOUT: &str = "opweave/error-timeout";
/// Annotation of a Job whose pods restart the gang themselves: how often they may, as JSON.
pub(crate) const RESTARTS: &str = "opweave/restarts";
/// Annotation of a Job after which its supervisor may launch another: when it does, as JSON.
pub(crate) const RELAUNCH: &str = "opweave/relaunch";
/// Annotation of a Job whose code is in a bucket: its claim there, as JSON.
pub(crate) const CODE: &str = "opweave/code";
/// Annotation of a Job and its pods: the rank of completion index 0.
pub(crate) const FIRST_RANK: &str = "opweave/first-rank";
/// Annotation of a Job and its pods: the workers in each replica, where they are several.
pub(crate) const WORKERS: &str = "opweave/workers";
/// Annotation of a Job and its pods: that they run a service.
pub(crate) const SERVICE: &str = "opweave/service";
/// Annotation of a Job whose spec a client has changed: whether it had gone back to its queue before.
pub(crate) const REQUEUED: &str = "opweave/requeued";
/// Annotation of a Job that was stopped: whether none of its workers had started.
pub(crate) const UNSTARTED: &str = "opweave/unstarted";
/// Annotation of a Job that was stopped: the attempt's outcome, as JSON.
pub(crate) const OUTCOME: &str = "opweave/outcome";
/// Annotation of a pod that was stopped: when its grace period ends.
pub(crate) const KILL_AT: &str = "opweave/kill-at";
/// The annotation in which Kubernetes numbers an Indexed Job's pods.
pub(crate) const INDEX: &str = "batch.kubernetes.io/job-completion-index";
/// The annotations in which it counts a pod's predecessors that failed, and those that it ignored.
pub(crate) const FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
pub(crate) const INTERRUPTIONS: &str = "batch.kubernetes.io/job-index-ignored-failure-count";
/// A node's label for its type.
pub(crate) const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";

/// The start-up program's `$0`, by which a pod's command shows that it runs that.
pub(crate) const START_UP_PROGRAM: &str = "opweave-pod";
/// The first line of the start-up program's log.
pub(crate) const FIRST_LINE: &str = "opweave: the replica starts";

/// The container that runs the role's command. An overlay or a webhook may add others.
pub(crate) const CONTAINER: &str = "worker";

const MAX_LABEL: usize = 63;

/// Selects the objects of the attempt called `name`.
pub(crate) fn of_launch(name: &str) -> String {
    format!("{LAUNCH}={name}")
}

pub(crate) fn label<'a>(object: &'a impl ResourceExt, key: &str) -> Option<&'a str> {
    object.labels().get(key).map(String::as_str)
}

pub(crate) fn annotation<T: FromStr>(object: &impl ResourceExt, key: &str) -> Option<T> {
    object.annotations().get(key)?.parse().ok()
}

pub(crate) fn json_annotation<T: DeserializeOwned>(
    object: &impl ResourceExt,
    key: &str,
) -> Option<T> {
    serde_json::from_str(object.annotations().get(key)?).ok()
}

/// The workers in each replica of a Job, or in a pod.
pub(crate) fn workers(object: &impl ResourceExt) -> u32 {
    let workers = annotation(object, WORKERS).unwrap_or(1);
    workers.clamp(1, opweave_job::MAX_REPLICAS)
}

/// Whether a Job or a pod runs a service.
pub(crate) fn is_service(object: &impl ResourceExt) -> bool {
    annotation(object, SERVICE) == Some(true)
}

/// The nearest thing to `text` that a label may hold.
pub(crate) fn label_value(text: &str) -> String {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let chars = text.chars().map(|c| if allowed(c) { c } else { '-' });
    let value: String = chars.take(MAX_LABEL).collect();
    let value = value.trim_matches(|c: char| !c.is_ascii_alphanumeric());
    value.to_owned()
}

/// Whether `text` may name a namespace.
pub(crate) fn is_dns_label(text: &str) -> bool {
    let allowed = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-');
    (1..=MAX_LABEL).contains(&text.len())
        && text.chars().all(allowed)
        && !text.starts_with('-')
        && !text.ends_with('-')
}

/// Whether `text` may name most other objects.
pub(crate) fn is_object_name(text: &str) -> bool {
    let allowed = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-');
    let is_part = |part: &str| {
        !part.is_empty() && part.chars().all(allowed) && part.trim_matches('-') == part
    };
    text.len() <= 253 && text.split('.').all(is_part)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_user_name_becomes_a_label() {
        assert_eq!(label_value("CORP\\j.doe@example"), "CORP-j.doe-example");
        assert_eq!(label_value("_svc$"), "svc");
        assert_eq!(label_value("名前"), "");
        assert_eq!(label_value(&format!("{}-b", "a".repeat(62))).len(), 62);
    }
}
