//! How one replica ended.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStateTerminated, Pod};
use k8s_openapi::jiff::Timestamp;
use opweave_backend::shell::Report;
use opweave_backend::{Exit, Failure, Fault};
use opweave_job::Reason;

use super::notes::quote;
use super::pod;
use super::start::{missing_shell, never_started};
use crate::marks;

/// What the start-up program leaves in place of a report.
const STOPPED: &str = "opweave: stopped";
const FOLLOWED: &str = "opweave: followed";
const INTERRUPTED: &str = "opweave: interrupted";
const TIMED_OUT: &str = "opweave: timed out";
const NO_CODE: &str = "opweave: no code";
const NO_PROGRAM: &str = "opweave: no program ";

/// A report's time may be up to a second early, and must not come before the eviction that it
/// followed from.
const CLOCK_ERROR: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) enum End {
    Succeeded,
    /// Its result file says 0, but its Job counts this failure of its process.
    Excused(Failure),
    Failed(Fault),
    /// Deleted before it ended, by a person or by its Job.
    Deleted(Fault),
    /// Stopped by a client, or for a peer, while its workers were sound.
    Stopped,
}

/// `None` while the replica may yet succeed.
pub(super) fn of_pod(rank: u32, pod: &Pod, deleted_at: Option<Timestamp>) -> Option<End> {
    let exit = pod::exit(pod);
    let (ended_at, message) = (finished_at(pod), exit.and_then(|it| it.message.as_deref()));
    // There is a report only if a worker failed before anything told the pod to stop.
    let report = message.and_then(|message| Report::parse(message.as_bytes()));
    if let Some((report, exit)) = report.zip(exit)
        && let Some(failure) = out_of_memory(report.rank, pod, exit).or_else(|| report.failure())
    {
        let at = report
            .at
            .and_then(|at| Timestamp::UNIX_EPOCH.checked_add(at + CLOCK_ERROR).ok());
        return Some(End::Failed(fault(failure, at.or(ended_at))));
    }
    match message {
        Some(FOLLOWED) => return Some(End::Stopped),
        Some(TIMED_OUT) => {
            let failure = Failure::new(Reason::TimedOut, "ran past its timeout");
            return Some(End::Failed(fault(failure, None)));
        }
        _ => {}
    }
    // Whether something that began at `time` came too late to have stopped the worker.
    let ended_before = |time: Option<Timestamp>| ended_at.zip(time).is_some_and(|(a, b)| a < b);

    if let Some((why, at)) = eviction(pod)
        && !ended_before(at)
    {
        let failure = preempted(rank, &why);
        return Some(End::Failed(fault(failure, at.or(ended_at))));
    }
    // The kubelet says so itself, but only some time after it has reported the worker's exit.
    let deadline = pod::deadline(pod);
    let said = pod.status.as_ref().and_then(|it| it.reason.as_deref()) == Some("DeadlineExceeded");
    if deadline.is_some() && (said || ended_at.is_some()) && !ended_before(deadline) {
        return at_deadline(pod).map(End::Failed);
    }
    if deleted_at.is_some() && !ended_before(deleted_at) {
        return Some(End::Deleted(fault(deleted(rank), deleted_at)));
    }
    let never_ran = exit.is_none() && pod::is_finished(pod);
    if (message == Some(STOPPED) || never_ran) && pod::kill_at(pod).is_some() {
        return Some(End::Stopped);
    }
    let failure = match exit {
        _ if message == Some(INTERRUPTED) => interrupted(),
        // Another launch has a new link.
        _ if message == Some(NO_CODE) => Failure::of_rank(
            rank,
            Reason::Lost,
            "could not fetch or unpack the job's code",
        ),
        _ if failed_init(pod).is_some() => never_started(rank, &failed_init(pod)?),
        Some(exit) => match of_exit(rank, pod, exit) {
            Some(failure) => failure,
            None => return Some(raw(rank, exit, b"").map_or(End::Succeeded, End::Excused)),
        },
        // The node turned it away, such as for a GPU that has just broken.
        None if pod::is_finished(pod) => never_started(rank, &status_words(pod)),
        None => return None,
    };
    Some(End::Failed(fault(failure, ended_at)))
}

/// The fault that `pod` comes to if it runs until its deadline.
pub(super) fn at_deadline(pod: &Pod) -> Option<Fault> {
    Some(fault(timed_out(pod), Some(pod::deadline(pod)?)))
}

pub(super) fn finished_at(pod: &Pod) -> Option<Timestamp> {
    Some(pod::exit(pod)?.finished_at.as_ref()?.0)
}

/// The latest time at which a fault may have come before the last of the gang's `pods` ended.
pub(super) fn of_gang<'a>(pods: impl Iterator<Item = &'a Pod>) -> Option<i64> {
    let gang = pods.filter(|pod| !marks::is_service(*pod));
    let last = gang
        .map(finished_at)
        .collect::<Option<Vec<_>>>()?
        .into_iter()
        .max()?;
    // Its end is rounded down, and a report's time is taken as later than it says.
    Some(last.checked_add(2 * CLOCK_ERROR).ok()?.as_millisecond())
}

/// Kubernetes gives whole seconds, and a report finer times.
fn fault(failure: Failure, at: Option<Timestamp>) -> Fault {
    let at = at.map(Timestamp::as_millisecond);
    Fault { failure, at }
}

pub(crate) fn preempted(rank: u32, why: &str) -> Failure {
    let why = quote("", why.trim_start_matches("Evicted: "));
    Failure::of_rank(rank, Reason::Preempted, format_args!("was evicted: {why}"))
}

pub(super) fn interrupted() -> Failure {
    Failure::new(
        Reason::Preempted,
        "one of the job's pods was evicted, deleted or lost",
    )
}

pub(crate) fn timed_out(pod: &Pod) -> Failure {
    let limit = humantime::format_duration(pod::timeout(pod).unwrap_or_default());
    Failure::new(Reason::TimedOut, format!("ran past its timeout of {limit}"))
}

pub(super) fn deleted(rank: u32) -> Failure {
    let message = format!("the pod of rank {rank} was deleted");
    Failure::new(Reason::Lost, message).rank(rank)
}

fn of_exit(rank: u32, pod: &Pod, exit: &ContainerStateTerminated) -> Option<Failure> {
    let reason = exit.reason.as_deref().unwrap_or_default();
    let message = exit.message.as_deref().unwrap_or_default();
    if let Some(program) = message.strip_prefix(NO_PROGRAM) {
        let why = format!("the image has no program {program:?} that can be run");
        return Some(never_started(rank, &why));
    }
    match reason {
        "StartError" | "ContainerCannotRun" => {
            let why = missing_shell(pod, message).unwrap_or_else(|| quote("", message));
            Some(never_started(rank, &why))
        }
        "ContainerStatusUnknown" | "Unknown" => {
            let what = format!("was lost: {}", quote(reason, message));
            Some(Failure::of_rank(rank, Reason::Lost, what))
        }
        _ => out_of_memory(rank, pod, exit).or_else(|| raw(rank, exit, message.as_bytes())),
    }
}

/// With code 0, the kernel killed a child and the worker coped.
fn out_of_memory(rank: u32, pod: &Pod, exit: &ContainerStateTerminated) -> Option<Failure> {
    if exit.reason.as_deref() != Some("OOMKilled") || exit.exit_code == 0 {
        return None;
    }
    let limit = memory_limit(pod).map(|limit| format!(", with a limit of {limit}"));
    let what = format!("ran out of memory (OOMKilled){}", limit.unwrap_or_default());
    Some(Failure::of_rank(rank, Reason::OutOfMemory, what).exit_code(exit.exit_code))
}

fn raw(rank: u32, exit: &ContainerStateTerminated, result: &[u8]) -> Option<Failure> {
    Failure::of_replica(rank, Exit::from_status(exit.exit_code), result)
}

/// Why and when the cluster took the pod's node away.
fn eviction(pod: &Pod) -> Option<(String, Option<Timestamp>)> {
    if let Some(condition) = pod::condition(pod, "DisruptionTarget")
        && condition.status == "True"
        // An eviction that was announced may still be given up.
        && (pod::deleted_at(pod).is_some() || pod::is_finished(pod) || pod::exit(pod).is_some())
    {
        let reason = condition.reason.as_deref().unwrap_or_default();
        let why = quote(reason, condition.message.as_deref().unwrap_or_default());
        let at = condition.last_transition_time.as_ref().map(|time| time.0);
        return Some((why, at));
    }
    let reason = pod.status.as_ref()?.reason.as_deref()?;
    let reasons = ["Evicted", "Preempting", "NodeShutdown", "Terminated"];
    reasons.contains(&reason).then(|| (status_words(pod), None))
}

fn failed_init(pod: &Pod) -> Option<String> {
    let mut containers = pod
        .status
        .as_ref()?
        .init_container_statuses
        .iter()
        .flatten();
    // A sidecar is an init container too, and is killed once the worker has ended.
    if pod::exit(pod).is_some_and(|exit| exit.started_at.is_some()) || !pod::is_finished(pod) {
        return None;
    }
    containers.find_map(|container| {
        let code = container.state.as_ref()?.terminated.as_ref()?.exit_code;
        (code != 0).then(|| format!("its init container {} exited with {code}", container.name))
    })
}

fn status_words(pod: &Pod) -> String {
    let status = pod.status.as_ref();
    let reason = status.and_then(|it| it.reason.as_deref());
    let message = status.and_then(|it| it.message.as_deref());
    quote(reason.unwrap_or("Failed"), message.unwrap_or_default())
}

fn memory_limit(pod: &Pod) -> Option<&str> {
    let mut containers = pod.spec.as_ref()?.containers.iter();
    let worker = containers.find(|it| it.name == marks::CONTAINER)?;
    Some(&worker.resources.as_ref()?.limits.as_ref()?.get("memory")?.0)
}
