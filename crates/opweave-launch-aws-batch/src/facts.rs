//! What Batch's descriptions say of a job and its nodes.
//!
//! Batch calls every bad ending FAILED, judges a multi-node job by its main node alone, and gives
//! causes only as English text.

use std::time::Duration;

use aws_sdk_batch::types::{AttemptDetail, JobDetail, JobStatus};
use opweave_backend::{Exit, Facts, Failure, Outcome, ReplicaState, Restarts};
use opweave_job::Reason;

use crate::accept::GRACE;
use crate::clock::since;
use crate::node::TIMED_OUT;
use crate::run::{Node, Sighting};
use crate::{ranks, restarts};

/// What opweave gives TerminateJob.
pub(crate) const STOP_REASON: &str = "Stopped by opweave";

/// How much later than another a node's end may show, beyond the grace period.
const STOP_SLACK: Duration = Duration::from_secs(15);

/// Whether this is how Batch says that a waiting job cannot be placed.
pub(crate) fn is_stuck(reason: &str) -> bool {
    let causes = ["CAPACITY:", "MISCONFIGURATION:", "UNDETERMINED"];
    causes.iter().any(|cause| reason.starts_with(cause))
}

/// How many attempts Batch may make.
pub(crate) fn tries(job: &JobDetail) -> usize {
    let most = job.retry_strategy().and_then(|it| it.attempts());
    most.and_then(|most| most.try_into().ok()).unwrap_or(1)
}

/// How each attempt ended that Batch has followed with another.
pub(crate) fn restarted(sighting: &Sighting) -> Vec<Failure> {
    fn ended(node: &JobDetail) -> Vec<&AttemptDetail> {
        let all = node.attempts().iter();
        all.filter(|it| it.stopped_at().is_some()).collect()
    }
    let (job, nodes) = (&*sighting.job, &sighting.nodes);
    let main = nodes
        .first()
        .and_then(|it| it.detail.as_deref())
        .unwrap_or(job);
    let count = ended(main).len().max(ended(job).len());
    // The last one is followed by another only once the job is back in its queue, or beyond.
    let is_over = has_ended(job) || (has_ended(main) && job.status() == Some(&JobStatus::Running));
    let count = count
        .saturating_sub(is_over.into())
        .min(tries(job).saturating_sub(1));
    let has_own_codes = nodes.iter().any(|node| node.has_own_codes);
    let failure = |index: usize| {
        let ends = nodes.iter().filter_map(|node| {
            let rank = Some(node.ranks.start).filter(|_| node.ranks.len() == 1);
            Some((rank, *ended(node.detail.as_deref()?).get(index)?))
        });
        restarts::failure(&Vec::from_iter(ends), has_own_codes)
    };
    (0..count).map(failure).collect()
}

/// Whether Batch may yet start the job again, after its gang has stopped for `cause`.
pub(crate) fn may_restart(sighting: &Sighting, cause: &Failure) -> bool {
    let plenty = Restarts {
        retries: 1,
        requeue: 1,
    };
    restarted(sighting).len() + 1 < tries(&sighting.job)
        && plenty.after(cause.reason, cause.exit_code).is_some()
}

/// Whether `node` ended before the `main` one was started again.
pub(crate) fn is_stale(node: &JobDetail, main: Option<&JobDetail>) -> bool {
    let Some(main) = main.filter(|it| !has_ended(it) && !it.attempts().is_empty()) else {
        return false;
    };
    let runs = main.status() == Some(&JobStatus::Running);
    has_ended(node) && (!runs || node.stopped_at() <= main.started_at())
}

pub(crate) fn has_ended(job: &JobDetail) -> bool {
    matches!(job.status(), Some(JobStatus::Succeeded | JobStatus::Failed))
}

/// Whether it was told to stop, and still waits in its queue.
pub(crate) fn is_withdrawn(job: &JobDetail) -> bool {
    use JobStatus::{Pending, Runnable, Submitted};
    was_stopped(job) && matches!(job.status(), Some(Submitted | Pending | Runnable))
}

fn was_stopped(job: &JobDetail) -> bool {
    job.is_cancelled() == Some(true)
        || job.is_terminated() == Some(true)
        || job.status_reason() == Some(STOP_REASON)
}

/// A node ends only once its other workers have saved. So the node whose worker failed first may
/// still be there when a node that lost it as a peer has gone. The gang stops by itself meanwhile.
pub(crate) fn cause_may_be_stopping(sighting: &Sighting) -> bool {
    let failures = sighting.nodes.iter().filter_map(failed_by_itself);
    let first_end = failures.filter_map(JobDetail::stopped_at).min();
    let mut details = sighting.nodes.iter().filter_map(Node::current);
    details.any(|node| node.status() == Some(&JobStatus::Running))
        && first_end.is_some_and(|at| since(at) < GRACE + STOP_SLACK)
}

/// The log stream that should name `node`'s failed worker, and when that stream ended.
pub(crate) fn log_with_report(node: &Node) -> Option<(String, i64)> {
    let detail = failed_by_itself(node).filter(|_| node.reports())?;
    let last = || detail.attempts().last()?.container()?.log_stream_name();
    let stream = detail.container().and_then(|c| c.log_stream_name());
    Some((stream.or_else(last)?.to_owned(), detail.stopped_at()?))
}

fn failed_by_itself(node: &Node) -> Option<&JobDetail> {
    let detail = node.current().filter(|it| has_ended(it))?;
    match exit_code(detail)? {
        0 => None,
        code if node.has_own_codes && restarts::is_own_code(code) => None,
        _ => Some(detail),
    }
}

pub(crate) fn of(sighting: &Sighting) -> Facts {
    let job = &sighting.job;
    let reason = job.status_reason().unwrap_or_default();
    if !has_ended(job) && !matches!(job.status(), Some(JobStatus::Starting | JobStatus::Running)) {
        // A state that this release does not know is no outcome either.
        return Facts::new([ReplicaState::Queued(reason.to_owned())]);
    }
    let mut facts = Facts::new(sighting.nodes.iter().map(|node| of_node(sighting, node)));
    facts.lingers = !has_ended(job);
    if job.status() == Some(&JobStatus::Succeeded) {
        // Batch stops the services once the main node has ended, and how they go does not count.
        let gang = ranks::gang_nodes(job).min(facts.replicas.len());
        facts.lingers = facts
            .replicas
            .split_off(gang)
            .contains(&ReplicaState::Running);
        let mut nodes = sighting.nodes.iter().zip(&facts.replicas);
        let cut_short = nodes.find(|(_, state)| **state == ReplicaState::Stopped);
        facts.unexplained = cut_short.map(|(node, _)| {
            let rank = node.ranks.start;
            let message = format!(
                "AWS Batch stopped rank {rank} before it had finished, because rank 0 had ended\n\
                 hint: rank 0's node waits for the others, unless `straggler_timeout` is set"
            );
            Failure::new(Reason::Signalled, message).rank(rank)
        });
        return facts;
    }

    // The job has not succeeded, even if its nodes have.
    facts.replicas.push(ReplicaState::Stopped);
    let failed = |kind, what| Failure::new(kind, format_args!("{what}: {reason}"));
    facts.unexplained = Some(match job.started_at() {
        None | Some(0) => failed(Reason::NeverStarted, "the job did not start"),
        _ => failed(Reason::Signalled, "the job's nodes were told to stop"),
    });
    // A job is also terminated because a node has failed, which its script tells apart.
    let of_main = main(sighting).and_then(exit_code);
    let by_itself = of_main.is_some_and(was_told)
        && (facts.suspects().first())
            .is_some_and(|it| it.reason != Reason::Signalled && it.exit_code.is_some());
    let has_own_codes = sighting.nodes.iter().any(|node| node.has_own_codes);
    facts.stopped = if has_own_codes && of_main == Some(TIMED_OUT) {
        let message = "the job ran past its timeout";
        Some(Outcome::Failed(Failure::new(Reason::TimedOut, message)))
    } else if has_ended(job) && reason.contains("exceeded timeout") {
        Some(Outcome::Failed(failed(
            Reason::TimedOut,
            "the job ran past its time limit",
        )))
    } else if has_ended(job) && (is_stuck(reason) || reason.contains("JobStateTimeLimit")) {
        // A queue can be set to cancel jobs that are stuck in it.
        Some(Outcome::Failed(failed(
            Reason::NeverStarted,
            "the queue gave up on the job",
        )))
    } else {
        (was_stopped(job) && !by_itself).then_some(Outcome::Cancelled)
    };
    facts
}

/// Whether a gang's main node that exits so was stopped because of another.
fn was_told(code: i32) -> bool {
    code != TIMED_OUT && restarts::is_own_code(code)
}

fn main(sighting: &Sighting) -> Option<&JobDetail> {
    sighting.nodes.first()?.current()
}

fn of_node(sighting: &Sighting, whole: &Node) -> ReplicaState {
    let (rank, node) = (whole.ranks.start, whole.current());
    let Some(node) = node.filter(|node| has_ended(node)) else {
        return match (node.and_then(JobDetail::status), has_ended(&sighting.job)) {
            (Some(JobStatus::Running), _) | (Some(JobStatus::Starting), true) => {
                ReplicaState::Running
            }
            (_, true) => ReplicaState::Stopped,
            (_, false) => ReplicaState::Starting(format!("AWS Batch is starting rank {rank}")),
        };
    };
    if has_succeeded(node) {
        return ReplicaState::Succeeded;
    }
    let failure = worker_failure(whole, node);
    let at = whole.first_failure.and_then(|first| first.at);
    let at = at.or(node.stopped_at()).unwrap_or(i64::MAX);
    // Once the main node has ended, Batch stops the others, whether they have started or not. But a
    // main node that was stopped may have been so by this one's death.
    let after_main = rank > 0
        && main(sighting).is_some_and(|main| {
            main.stopped_at().is_some_and(|end| end <= at) && !exit_code(main).is_some_and(was_told)
        })
        && node.container().and_then(|c| c.reason()).is_none();
    let job_succeeded = sighting.job.status() == Some(&JobStatus::Succeeded);
    match failure.reason {
        // Batch learns of these well after the node's peers have, so they come before all else.
        Reason::OutOfMemory | Reason::Preempted => {
            ReplicaState::ended(Some(failure), Some(at.saturating_sub(i64::MAX)))
        }
        _ if whole.first_failure.is_some() => ReplicaState::ended(Some(failure), Some(at)),
        Reason::Exited if failed_by_itself(whole).is_none() => ReplicaState::Stopped,
        Reason::Signalled if job_succeeded => ReplicaState::Stopped,
        Reason::Signalled | Reason::NeverStarted | Reason::Lost if after_main => {
            ReplicaState::Stopped
        }
        _ => ReplicaState::ended(Some(failure), Some(at)),
    }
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

/// `node`'s failure, said of the worker that caused it.
fn worker_failure(whole: &Node, node: &JobDetail) -> Failure {
    let ranks = &whole.ranks;
    let (rank, exit) = whole.first_failure.map(|it| (it.rank, it.exit)).unzip();
    let failure = failure(rank.unwrap_or(ranks.start), exit, node);
    let is_workers = matches!(failure.reason, Reason::Exited | Reason::Signalled);
    match failure.exit_code {
        Some(code) if is_workers && rank.is_none() && ranks.len() > 1 => {
            let (first, last) = (ranks.start, ranks.end - 1);
            let message = format!(
                "the node of ranks {first} to {last} ended with {code}, and its log does not say which of them failed"
            );
            Failure::new(failure.reason, message).exit_code(code)
        }
        _ => failure,
    }
}

fn failure(rank: u32, reported: Option<Exit>, node: &JobDetail) -> Failure {
    let last = || node.attempts().last()?.container()?.reason();
    let of_container = node.container().and_then(|c| c.reason()).or_else(last);
    let of_job = node.status_reason().unwrap_or_default();
    let quoted = of_container.unwrap_or(of_job);
    let code = exit_code(node);
    let because = |reason, what, quoted| {
        let failure = Failure::of_rank(rank, reason, format_args!("{what}: {quoted}"));
        code.into_iter().fold(failure, Failure::exit_code)
    };
    if restarts::is_preemption(of_job) {
        return because(Reason::Preempted, "lost its host", of_job);
    }
    if quoted.contains("OutOfMemory") {
        return because(Reason::OutOfMemory, "ran out of memory", quoted);
    }
    let exit = reported.or(code.map(Exit::from_status));
    let started = node.started_at().is_some_and(|at| at > 0) && !quoted.starts_with("Cannot");
    match exit.and_then(|exit| Failure::of_replica(rank, exit, &[])) {
        _ if !started && (code.is_none() || of_container.is_some()) => {
            because(Reason::NeverStarted, "did not start", quoted)
        }
        Some(failure) => failure,
        None => because(Reason::Lost, "ended without an exit code", quoted),
    }
}
