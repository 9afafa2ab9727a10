//! What a cluster of one sound node cannot be made to show.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use opweave_backend::{Failure, Outcome, Progress};
use opweave_job::Reason;
use serde_json::{Value, json};

use super::{Deletions, Note, Objects, judge};
use crate::render::overlay::merge;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

fn time(second: i64) -> String {
    at(second).to_string()
}

/// A Job of two replicas.
fn job(status: Value) -> Job {
    let annotations =
        json!({ "opweave/world-size": "2", "opweave/first-rank": "0", "opweave/replicas": "2" });
    let metadata =
        json!({ "name": "train", "annotations": annotations, "creationTimestamp": time(0) });
    serde_json::from_value(json!({ "metadata": metadata, "status": status })).unwrap()
}

fn failed_job(indexes: &str) -> Job {
    let condition =
        json!({ "type": "FailureTarget", "status": "True", "reason": "BackoffLimitExceeded" });
    job(json!({ "failedIndexes": indexes, "conditions": [condition] }))
}

/// A pod that its node took at second 0.
fn pod(rank: u32, state: Value, more: Value) -> Pod {
    let index = rank.to_string();
    let mut pod = json!({
        "metadata": { "name": format!("train-{rank}"), "uid": index, "annotations": {
            "opweave/first-rank": "0", "batch.kubernetes.io/job-completion-index": index,
        } },
        "spec": { "nodeName": "node", "containers": [] },
        "status": { "startTime": time(0), "containerStatuses": [{ "name": "worker", "state": state }] },
    });
    merge(&mut pod, &more);
    serde_json::from_value(pod).unwrap()
}

fn running(rank: u32, more: Value) -> Pod {
    pod(rank, json!({ "running": {} }), more)
}

fn exited(rank: u32, code: i32, second: i64, more: Value) -> Pod {
    let exit = json!({ "exitCode": code, "finishedAt": time(second) });
    pod(rank, json!({ "terminated": exit }), more)
}

fn deleted(second: i64) -> Value {
    json!({ "metadata": { "deletionTimestamp": time(second + 10), "deletionGracePeriodSeconds": 10 } })
}

fn progress(job: Job, pods: Vec<Pod>, now: i64) -> Progress {
    let objects = Objects {
        jobs: vec![job],
        pods,
        ..Objects::default()
    };
    judge(&objects, &Deletions::default(), true, at(now)).progress
}

/// The reason, the rank, and whether the attempt has ended.
fn cause(progress: Progress) -> (Reason, Option<u32>, bool) {
    let parts = |failure: Failure, ended| (failure.reason, failure.rank, ended);
    match progress {
        Progress::Failing(failure) => parts(failure, false),
        Progress::Ended(Outcome::Failed(failure)) => parts(failure, true),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_pod_that_the_kubelet_evicts_for_memory_was_preempted() {
    let status = json!({ "phase": "Failed", "reason": "Evicted", "message": "low on memory" });
    let evicted = exited(1, 137, 5, json!({ "status": status }));
    let seen = progress(job(json!({})), vec![exited(0, 1, 5, json!({})), evicted], 6);
    assert_eq!(cause(seen), (Reason::Preempted, Some(1), true));
}

#[test]
fn a_pod_that_its_node_turns_away_never_started() {
    let status = json!({ "phase": "Failed", "reason": "UnexpectedAdmissionError", "containerStatuses": null });
    let refused = pod(1, json!({}), json!({ "status": status }));
    let seen = progress(job(json!({})), vec![running(0, json!({})), refused], 6);
    assert_eq!(cause(seen), (Reason::NeverStarted, Some(1), false));
}

#[test]
fn a_pod_that_was_stopped_before_it_could_start_is_no_cause() {
    let status =
        json!({ "phase": "Failed", "reason": "DeadlineExceeded", "containerStatuses": null });
    let metadata = json!({ "annotations": { "opweave/kill-at": time(15) } });
    let late = pod(
        0,
        json!({}),
        json!({ "status": status, "metadata": metadata }),
    );
    let seen = progress(job(json!({})), vec![late, exited(1, 5, 4, json!({}))], 6);
    assert_eq!(cause(seen), (Reason::Exited, Some(1), true));
}

#[test]
fn a_pod_on_a_dead_node_is_not_waited_for_for_ever() {
    let condition =
        json!({ "type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager" });
    let mut more = deleted(300);
    more["status"] = json!({ "conditions": [condition] });
    let pods = || vec![running(1, more.clone())];
    let seen = |now| cause(progress(failed_job("1"), pods(), now));
    assert_eq!(seen(320), (Reason::Preempted, Some(1), false));
    assert_eq!(seen(400), (Reason::Preempted, Some(1), true));
}

#[test]
fn an_eviction_that_is_only_announced_is_no_failure() {
    let condition = json!({ "type": "DisruptionTarget", "status": "True" });
    let marked = running(1, json!({ "status": { "conditions": [condition] } }));
    let seen = progress(job(json!({})), vec![running(0, json!({})), marked], 6);
    assert_eq!(seen, Progress::Running);
}

#[test]
fn in_one_second_the_job_tells_a_deletion_from_its_own() {
    let pods = || vec![exited(0, 1, 5, json!({})), running(1, deleted(5))];
    let seen = |indexes| cause(progress(failed_job(indexes), pods(), 6));
    assert_eq!(seen("0"), (Reason::Exited, Some(0), false));
    assert_eq!(seen("0-1"), (Reason::Lost, Some(1), false));
}

#[test]
fn of_pods_deleted_in_one_second_the_first_is_named() {
    let pod = |rank: u32, version: &str| {
        let mut pod = running(rank, deleted(5));
        pod.metadata.resource_version = Some(version.to_owned());
        pod
    };
    // A listing shows later versions than the watch, and may arrive before it.
    let pods = vec![pod(0, "101"), pod(1, "102")];
    let mut deletions = Deletions::default();
    for pod in pods.iter().chain(&[pod(1, "99"), pod(0, "100")]) {
        deletions.note(pod);
    }
    let objects = Objects {
        jobs: vec![failed_job("0-1")],
        pods,
        ..Objects::default()
    };
    let verdict = judge(&objects, &deletions, true, at(6));
    assert_eq!(verdict.suspects.len(), 1);
    assert_eq!(cause(verdict.progress), (Reason::Lost, Some(1), false));
}

#[test]
fn a_crash_after_a_peers_deadline_is_the_timeouts_doing() {
    let saving = || running(0, json!({ "spec": { "activeDeadlineSeconds": 60 } }));
    let seen = |second| {
        let pods = vec![saving(), exited(1, 1, second, json!({}))];
        cause(progress(job(json!({})), pods, 62))
    };
    assert_eq!(seen(59), (Reason::Exited, Some(1), false));
    assert_eq!(seen(60), (Reason::TimedOut, None, false));
}

#[test]
fn pods_that_were_cleared_away_after_their_success_still_count() {
    let seen = progress(job(json!({ "completedIndexes": "0,1" })), Vec::new(), 6);
    assert_eq!(seen, Progress::Ended(Outcome::Succeeded));
    let half = job(json!({ "completedIndexes": "1" }));
    assert_eq!(
        progress(half, vec![running(0, json!({}))], 6),
        Progress::Running
    );
}

#[test]
fn a_result_of_0_that_came_too_late_for_the_peers_is_no_success() {
    let exit = json!({ "exitCode": 5, "message": "0", "finishedAt": time(5) });
    let excused = || pod(0, json!({ "terminated": exit }), json!({}));
    let seen = progress(
        failed_job("0"),
        vec![excused(), exited(1, 0, 5, json!({}))],
        9,
    );
    assert_eq!(seen, Progress::Ended(Outcome::Succeeded));
    let seen = progress(failed_job("0"), vec![excused()], 9);
    assert_eq!(cause(seen), (Reason::Exited, Some(0), true));
}

#[test]
fn a_registry_that_refuses_is_not_asked_again() {
    let seen = |message: &str| {
        let state = json!({ "waiting": { "reason": "ErrImagePull", "message": message } });
        let pods = [0, 1].map(|rank| pod(rank, state.clone(), json!({})));
        progress(job(json!({})), pods.into(), 1)
    };
    let hopeless = (Reason::NeverStarted, Some(0), false);
    assert_eq!(cause(seen("trainer:1.5: not found")), hopeless);
    assert_eq!(cause(seen("401 Unauthorized")), hopeless);
}

#[test]
fn only_pulls_that_keep_failing_end_a_gang() {
    // Each event's message, and the first and the last time that it came.
    let seen = |events: &[(&str, i64, i64)]| {
        let events = events.iter().map(|&(message, first, last)| {
            let event = json!({
                "metadata": {}, "involvedObject": { "uid": "0" }, "reason": "Failed", "message": message,
                "firstTimestamp": time(first), "lastTimestamp": time(last),
            });
            serde_json::from_value(event).unwrap()
        });
        let state =
            json!({ "waiting": { "reason": "ImagePullBackOff", "message": "i/o timeout" } });
        let objects = Objects {
            jobs: vec![job(json!({}))],
            pods: vec![pod(0, state, json!({})), running(1, json!({}))],
            notes: Note::of_events(events.collect()).into(),
        };
        judge(&objects, &Deletions::default(), true, at(600)).progress
    };
    let (pull, pause) = (
        "Failed to pull image: i/o timeout",
        "Error: ImagePullBackOff",
    );
    for events in [
        &[][..],
        &[("Error: something else", 1, 1), (pull, 300, 300)],
        &[(pull, 300, 312), (pause, 301, 590)],
    ] {
        assert!(matches!(seen(events), Progress::Starting(_)), "{events:?}");
    }
    let thrice = seen(&[(pull, 300, 312), ("Failed to pull image: EOF", 340, 340)]);
    assert_eq!(cause(thrice), (Reason::NeverStarted, Some(0), false));
}

#[test]
fn a_pod_that_came_before_its_secret_gets_another_try() {
    let seen = |last: i64| {
        let message = "secret \"mine\" not found";
        let event = json!({
            "metadata": {}, "involvedObject": { "uid": "0" }, "reason": "Failed", "message": message,
            "firstTimestamp": time(300), "lastTimestamp": time(last),
        });
        let waiting = json!({ "reason": "CreateContainerConfigError", "message": message });
        let mut early = pod(0, json!({ "waiting": waiting }), json!({}));
        let labels = early.metadata.labels.get_or_insert_default();
        labels.insert(crate::marks::LAUNCH.into(), "mine".into());
        let objects = Objects {
            jobs: vec![job(json!({}))],
            pods: vec![early, running(1, json!({}))],
            notes: Note::of_events(vec![serde_json::from_value(event).unwrap()]).into(),
        };
        judge(&objects, &Deletions::default(), true, at(600)).progress
    };
    assert!(matches!(seen(300), Progress::Starting(_)));
    assert_eq!(cause(seen(340)), (Reason::NeverStarted, Some(0), false));
}

#[test]
fn a_pod_that_was_seen_to_be_deleted_is_no_success_whatever_its_job_counts() {
    let mut deletions = Deletions::default();
    deletions.note(&running(1, deleted(5)));
    let objects = Objects {
        jobs: vec![job(json!({ "completedIndexes": "1" }))],
        pods: vec![running(0, json!({})), exited(1, 0, 5, deleted(5))],
        ..Objects::default()
    };
    let seen = judge(&objects, &deletions, true, at(6)).progress;
    assert_eq!(cause(seen), (Reason::Lost, Some(1), false));
}

#[test]
fn a_suspended_job_that_was_emptied_has_ended_though_it_never_completes() {
    let mut job = json!(job(json!({})));
    let annotations = json!({ "opweave/outcome": "\"cancelled\"" });
    let spec = json!({ "suspend": true, "completions": 0, "template": {} });
    merge(
        &mut job,
        &json!({ "metadata": { "annotations": annotations }, "spec": spec }),
    );
    let seen = progress(serde_json::from_value(job).unwrap(), Vec::new(), 6);
    assert_eq!(seen, Progress::Ended(Outcome::Cancelled));
}

#[test]
fn a_rank_that_ended_before_its_job_was_admitted_again_is_missed() {
    let seen = |generation, ended_at| {
        let resumed =
            json!({ "type": "Suspended", "status": "False", "lastTransitionTime": time(50) });
        let mut job = job(json!({ "completedIndexes": "0", "conditions": [resumed] }));
        job.metadata.generation = Some(generation);
        job.metadata.labels = Some([("kueue.x-k8s.io/queue-name".into(), "a".into())].into());
        progress(
            job,
            vec![exited(0, 0, ended_at, json!({})), running(1, json!({}))],
            60,
        )
    };
    assert_eq!(cause(seen(4, 20)), (Reason::Preempted, None, false));
    assert_eq!(
        [seen(4, 55), seen(2, 49)],
        [Progress::Running, Progress::Running]
    );
}

#[test]
fn a_job_that_lacks_some_of_its_ranks_never_succeeds() {
    let mut first = job(json!({ "completedIndexes": "0-1" }));
    let annotations = first.metadata.annotations.as_mut().unwrap();
    annotations.insert("opweave/world-size".into(), "3".into());
    let objects = Objects {
        jobs: vec![first],
        ..Objects::default()
    };
    let seen = |launched, now| judge(&objects, &Deletions::default(), launched, at(now)).progress;
    assert!(matches!(seen(false, 5), Progress::Queued(_)));
    assert_eq!(cause(seen(false, 90)), (Reason::Lost, None, true));
    assert_eq!(cause(seen(true, 5)), (Reason::Lost, None, true));
}
