//! The restarts that Batch makes itself. It starts a whole job again when its main node fails.
//!
//! Batch has one count, of up to 10 attempts, and a container knows only which of them it is. So with
//! `requeue` the script asks for a restart only where the job has one left, whatever ended the
//! earlier attempts. Any that are then still unused are the supervisor's.

use aws_sdk_batch::types::{AttemptDetail, JobDetail};
use opweave_backend::shell::compact;
use opweave_backend::{Attempt, Detached, Exit, Failure, Restarts};
use opweave_job::{JobSpec, Reason};
use serde_json::{Value, json};

use crate::node::{STOPPED, TIMED_OUT};

const MAX_RESTARTS: u32 = 9;

/// The exit codes with which again.sh asks for a restart.
const AFTER_FAILURE: i32 = 220;
const AFTER_TIMEOUT: i32 = 221;
const AFTER_INTERRUPTION: i32 = 222;
const ASKS: &str = "22*";

fn asks(job: &JobSpec) -> bool {
    job.requeue > Some(0)
}

/// Whether the script keeps `timeout` itself, and has exit codes of its own.
pub(crate) fn has_own_codes(job: &JobSpec) -> bool {
    job.replica_count() > 1 || asks(job)
}

/// Whether a submitted job's script asks for its restarts.
pub(crate) fn has_asked(job: &JobDetail) -> bool {
    let rules = job
        .retry_strategy()
        .map_or(&[][..], |it| it.evaluate_on_exit());
    rules.iter().any(|rule| rule.on_exit_code() == Some(ASKS))
}

pub(crate) fn is_own_code(code: i32) -> bool {
    [STOPPED, TIMED_OUT].contains(&code) || (AFTER_FAILURE..=AFTER_INTERRUPTION).contains(&code)
}

/// `alone`, with the restarts of `job` that Batch may leave unused.
pub(crate) fn detached(job: &JobSpec, alone: Detached) -> Detached {
    let all = Restarts::of(job);
    let is_mixed = all.retries > 0 && all.requeue > 0;
    (alone.retries(true))
        .urgent((all.total() > MAX_RESTARTS).then_some("restarts after the ninth"))
        .urgent(is_mixed.then_some("counting `retries` and `requeue` apart"))
}

fn tries(attempt: &Attempt) -> u32 {
    attempt.restarts().total().min(MAX_RESTARTS) + 1
}

/// The part of the script that asks.
pub(crate) fn script(attempt: &Attempt) -> Option<String> {
    let (Restarts { retries, requeue }, tries) = (attempt.restarts(), tries(attempt));
    let (retries, requeue) = (retries.min(MAX_RESTARTS), requeue.min(MAX_RESTARTS));
    let again = compact(include_str!("node/again.sh"));
    asks(attempt.job())
        .then(|| format!("ow_tries={tries} ow_retries={retries} ow_requeue={requeue}\n{again}"))
}

/// The submission's `retryStrategy`. It may have five rules, and without a match Batch retries.
pub(crate) fn strategy(attempt: &Attempt) -> Value {
    let rule = |action: &str, key: &str, pattern: &str| json!({ "action": action, key: pattern });
    let (job, tries) = (attempt.job(), tries(attempt));
    let rules = if asks(job) {
        // A node that is killed cannot ask.
        let for_memory = attempt.restarts().retries > 0;
        vec![
            Some(rule("RETRY", "onStatusReason", "Host EC2*")),
            Some(rule("RETRY", "onStatusReason", "Your Spot Task*")),
            Some(rule("RETRY", "onExitCode", ASKS)),
            for_memory.then(|| rule("RETRY", "onReason", "OutOfMemory*")),
            Some(rule("EXIT", "onStatusReason", "*")),
        ]
    } else if tries > 1 {
        vec![
            Some(rule("EXIT", "onExitCode", "126")),
            Some(rule("EXIT", "onExitCode", "127")),
            Some(rule("EXIT", "onReason", "Cannot*")),
            has_own_codes(job).then(|| rule("EXIT", "onExitCode", &TIMED_OUT.to_string())),
        ]
    } else {
        Vec::new()
    };
    json!({ "attempts": tries, "evaluateOnExit": Vec::from_iter(rules.into_iter().flatten()) })
}

/// How an attempt ended, from Batch's record of each node in it and that node's rank, if it has one.
pub(crate) fn failure(nodes: &[(Option<u32>, &AttemptDetail)], has_own_codes: bool) -> Failure {
    let code = |node: &AttemptDetail| node.container()?.exit_code();
    let is_own = |code: &i32| has_own_codes && is_own_code(*code);
    let of_main = nodes
        .first()
        .and_then(|(_, main)| code(main))
        .filter(is_own);
    let mut said = nodes.iter().flat_map(|(_, node)| {
        let of_container = node.container().and_then(|it| it.reason());
        [node.status_reason(), of_container].into_iter().flatten()
    });
    let failed = nodes.iter().filter_map(|(rank, node)| {
        let code = code(node).filter(|code| !is_own(code))?;
        let failure = Failure::of_replica((*rank)?, Exit::from_status(code), b"")?;
        Some((node.stopped_at(), failure))
    });
    match (of_main, said.clone().find(|it| is_preemption(it))) {
        (Some(AFTER_TIMEOUT), _) => Failure::new(Reason::TimedOut, "the job ran past its timeout"),
        (_, Some(why)) => Failure::new(
            Reason::Preempted,
            format_args!("the job lost a host: {why}"),
        ),
        (Some(AFTER_INTERRUPTION), _) => {
            Failure::new(Reason::Lost, "one of the job's nodes was stopped or lost")
        }
        _ if said.any(|it| it.contains("OutOfMemory")) => Failure::new(
            Reason::OutOfMemory,
            "one of the job's nodes ran out of memory",
        ),
        _ => (failed.min_by_key(|(at, _)| *at).map(|(_, failure)| failure))
            .unwrap_or_else(|| Failure::new(Reason::Exited, "one of the job's workers failed")),
    }
}

/// Whether this is how Batch says that a host was taken away.
pub(crate) fn is_preemption(reason: &str) -> bool {
    reason.starts_with("Host EC2") || reason.contains("Spot Task was interrupted")
}
