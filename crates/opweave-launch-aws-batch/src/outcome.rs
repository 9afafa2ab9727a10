//! Reads where a job stands, and the true cause of its end, from Batch's descriptions.
//!
//! Batch calls every bad ending FAILED, judges a multi-node job by its main node alone, and gives
//! causes only as English text.

use aws_sdk_batch::types::{JobDetail, JobStatus};
use opweave_job::Reason;
use opweave_launch::backend::{Exit, Failure, Outcome, Progress};

use crate::command::STOPPED;
use crate::run::Sighting;

/// What opweave gives TerminateJob.
pub(crate) const STOP_REASON: &str = "Stopped by opweave";

/// Whether this is how Batch says that a waiting job cannot be placed.
pub(crate) fn is_stuck(reason: &str) -> bool {
    let causes = ["CAPACITY:", "MISCONFIGURATION:", "UNDETERMINED"];
    causes.iter().any(|cause| reason.starts_with(cause))
}

/// The current attempt, if Batch may make more than one.
pub(crate) fn attempt(job: &JobDetail) -> Option<u32> {
    job.retry_strategy()?.attempts().filter(|&most| most > 1)?;
    let ended = job.attempts().iter().filter(|a| a.stopped_at().is_some());
    let ended = u32::try_from(ended.count()).ok()?;
    Some((ended + u32::from(!has_ended(job))).max(1))
}

pub(crate) fn has_ended(job: &JobDetail) -> bool {
    matches!(job.status(), Some(JobStatus::Succeeded | JobStatus::Failed))
}

pub(crate) fn progress(sighting: &Sighting) -> Progress {
    let Sighting { job, nodes } = sighting;
    let nodes: Vec<_> = (0..).zip(nodes.iter().map(Option::as_deref)).collect();
    let is = |node: Option<&JobDetail>, states: &[JobStatus]| {
        node.and_then(JobDetail::status)
            .is_some_and(|s| states.contains(s))
    };
    let placed = [JobStatus::Starting, JobStatus::Running];
    if has_ended(job) && !nodes.iter().any(|(_, node)| is(*node, &placed)) {
        return Progress::Ended(outcome(job, &nodes));
    }
    if !has_ended(job) && !is(Some(job), &placed) {
        // A state that this release does not know is no outcome either.
        return Progress::Queued(job.status_reason().unwrap_or_default().to_owned());
    }
    if !was_stopped(job)
        && let Some(cause) = first_cause(&nodes)
    {
        return Progress::Failing(cause);
    }
    let started = [JobStatus::Running, JobStatus::Succeeded, JobStatus::Failed];
    match nodes.iter().find(|(_, node)| !is(*node, &started)) {
        Some((rank, _)) if !has_ended(job) => {
            Progress::Starting(format!("AWS Batch is starting rank {rank}"))
        }
        _ => Progress::Running,
    }
}

type Node<'a> = (u32, Option<&'a JobDetail>);

fn outcome(job: &JobDetail, nodes: &[Node<'_>]) -> Outcome {
    let reason = job.status_reason().unwrap_or_default();
    let failed = |kind, what| Outcome::Failed(Failure::new(kind, format_args!("{what}: {reason}")));
    let succeeded = job.status() == Some(&JobStatus::Succeeded);
    let cause = first_cause(nodes);
    if !succeeded {
        if reason.contains("exceeded timeout") {
            return failed(Reason::TimedOut, "the job ran past its time limit");
        }
        // A queue can be set to cancel jobs that are stuck in it.
        if is_stuck(reason) || reason.contains("JobStateTimeLimit") {
            return failed(Reason::NeverStarted, "the queue gave up on the job");
        }
        // A job is also terminated because a node has failed, which its script tells apart.
        let main_was_told = nodes.first().and_then(|node| exit_code(node.1?)) == Some(STOPPED);
        let by_itself =
            |c: &Failure| main_was_told && c.reason != Reason::Signalled && c.exit_code.is_some();
        if was_stopped(job) && !cause.as_ref().is_some_and(by_itself) {
            return Outcome::Cancelled;
        }
    }
    if let Some(cause) = cause.filter(|cause| !succeeded || cause.reason != Reason::Signalled) {
        return Outcome::Failed(cause);
    }
    let unfinished = nodes
        .iter()
        .find(|(_, node)| !node.is_some_and(has_succeeded));
    match unfinished {
        None if succeeded => Outcome::Succeeded,
        Some(&(rank, _)) if succeeded => {
            let message = format!(
                "AWS Batch stopped rank {rank} before it had finished, because rank 0 had ended\n\
                 hint: rank 0 stays for `straggler_timeout`, if the image has perl or python3"
            );
            Outcome::Failed(Failure::new(Reason::Signalled, message).rank(rank))
        }
        _ if job.started_at().is_none_or(|at| at == 0) => {
            failed(Reason::NeverStarted, "the job did not start")
        }
        _ => failed(Reason::Signalled, "the job's nodes were told to stop"),
    }
}

fn was_stopped(job: &JobDetail) -> bool {
    job.is_cancelled() == Some(true)
        || job.is_terminated() == Some(true)
        || job.status_reason() == Some(STOP_REASON)
}

/// The failure that the others followed from: one that no peer can cause, or else the earliest.
fn first_cause(nodes: &[Node<'_>]) -> Option<Failure> {
    let main_ended = nodes.first().and_then(|node| node.1?.stopped_at());
    let failures = nodes.iter().filter_map(|&(rank, node)| {
        let node = node.filter(|node| has_ended(node) && !has_succeeded(node))?;
        let failure = failure(rank, node);
        let at = node.stopped_at().unwrap_or(i64::MAX);
        // Once the main node has ended, Batch stops the others, whether they have started or not.
        let swept_away = rank > 0
            && main_ended.is_some_and(|main| main <= at)
            && node.container().and_then(|c| c.reason()).is_none()
            && matches!(
                failure.reason,
                Reason::Signalled | Reason::NeverStarted | Reason::Lost
            );
        let told_to_stop = nodes.len() > 1
            && failure.exit_code == Some(STOPPED)
            && failure.reason == Reason::Exited;
        let by_the_host = matches!(failure.reason, Reason::OutOfMemory | Reason::Preempted);
        (!swept_away && !told_to_stop).then_some(((!by_the_host, at), failure))
    });
    failures
        .min_by_key(|(order, _)| *order)
        .map(|(_, failure)| failure)
}

fn has_succeeded(node: &JobDetail) -> bool {
    // A child may be stopped just as it leaves, and then has FAILED with an exit code of 0.
    let is_child = node
        .node_details()
        .is_some_and(|n| n.is_main_node() != Some(true));
    node.status() == Some(&JobStatus::Succeeded) || (is_child && exit_code(node) == Some(0))
}

fn exit_code(node: &JobDetail) -> Option<i32> {
    let last = || node.attempts().last()?.container()?.exit_code();
    node.container().and_then(|c| c.exit_code()).or_else(last)
}

fn failure(rank: u32, node: &JobDetail) -> Failure {
    let last = || node.attempts().last()?.container()?.reason();
    let of_container = node.container().and_then(|c| c.reason()).or_else(last);
    let of_job = node.status_reason().unwrap_or_default();
    let quoted = of_container.unwrap_or(of_job);
    let code = exit_code(node);
    let because = |reason, what, quoted| {
        let failure = Failure::new(reason, format_args!("rank {rank} {what}: {quoted}")).rank(rank);
        code.into_iter().fold(failure, Failure::exit_code)
    };
    if of_job.starts_with("Host EC2") || of_job.contains("Spot Task was interrupted") {
        return because(Reason::Preempted, "lost its host", of_job);
    }
    if quoted.contains("OutOfMemory") {
        return because(Reason::OutOfMemory, "ran out of memory", quoted);
    }
    let exit = code.map(Exit::from_status);
    let started = node.started_at().is_some_and(|at| at > 0) && !quoted.starts_with("Cannot");
    match exit.and_then(|exit| Failure::of_replica(rank, exit, &[])) {
        _ if !started && (code.is_none() || of_container.is_some()) => {
            because(Reason::NeverStarted, "did not start", quoted)
        }
        Some(failure) => failure,
        None => because(Reason::Lost, "ended without an exit code", quoted),
    }
}
