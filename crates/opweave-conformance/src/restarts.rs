//! Jobs that look after themselves.

use std::fs;
use std::time::Duration;

use futures::TryStreamExt;
use opweave_job::{JobSpec, Reason, State, Status};
use opweave_launch::{JobHandle, LogChunk, LogQuery};

use crate::Feature;
use crate::case::{
    Case, Checked, Passed, Verdict, by_rank, heard, output, reaches, require, same, sh,
};
use crate::code::project;
use crate::endings::{IDLE, failed_as};

const NOBODY: Verdict = Ok(Passed::Lacking(Feature::DetachedRestarts));

fn succeeded_in(status: &Status, attempt: u32) -> Checked {
    let found = (status.state, status.attempt);
    same(&status.to_string(), found, (State::Succeeded, attempt))
}

async fn output_in(job: &JobHandle, rank: u32, attempt: u32) -> Checked<String> {
    let query = LogQuery::default().rank(rank).attempt(attempt).follow();
    let chunks: Vec<LogChunk> = job.logs(query).try_collect().await?;
    Ok(String::from_utf8(by_rank(&chunks, rank))?)
}

pub(crate) async fn a_detached_gang_restarts_after_a_crash(case: &Case<'_>) -> Verdict {
    let root = case.has(Feature::Code).then(|| project(case)).transpose()?;
    let show = root.as_ref().map_or("echo first", |_| "./show");
    // The worker that ends well has to run again too.
    let script = format!(
        "echo $OPWEAVE_ATTEMPT $({show})
        case $OPWEAVE_ATTEMPT$RANK in 11) sleep 1; exit 5 ;; 12) {IDLE} ;; esac"
    );
    let mut spec = JobSpec::new(sh(&script).replicas(3)).retries(2);
    spec.code.clone_from(&root);
    let Some(job) = case.leave(spec).await? else {
        return NOBODY;
    };
    root.map(fs::remove_dir_all).transpose()?;
    succeeded_in(&job.wait().await?, 2)?;
    same(
        "rank 1's output",
        output(&job, 1).await?,
        "1 first\n2 first\n",
    )?;
    same(
        "rank 0's second output",
        output_in(&job, 0, 2).await?,
        "2 first\n",
    )?;
    Ok(Passed::Fully)
}

pub(crate) async fn a_detached_gang_stops_restarting(case: &Case<'_>) -> Verdict {
    // When its retries are used up, and at once for a command that cannot be run.
    for (last, code, attempt) in [
        ("exit 1$OPWEAVE_ATTEMPT", 12, 2),
        ("no-such-program", 127, 1),
    ] {
        let script = format!("if [ $RANK = 0 ]; then {IDLE}; fi; sleep 1; {last}");
        let spec = JobSpec::new(sh(&script).replicas(2)).retries(1).requeue(2);
        let Some(job) = case.leave(spec).await? else {
            return NOBODY;
        };
        let status = job.wait().await?;
        failed_as(&status, 1, code)?;
        same("the last attempt", status.attempt, attempt)?;
    }
    Ok(Passed::Fully)
}

pub(crate) async fn a_detached_gang_is_carried_over_its_timeout(case: &Case<'_>) -> Verdict {
    let script = "[ $OPWEAVE_ATTEMPT = 2 ] && exit
        trap 'echo saved; exit 0' TERM; while :; do sleep 1 & wait; done";
    let spec = JobSpec::new(sh(script).replicas(2)).requeue(1);
    let Some(job) = case.leave(spec.timeout(Duration::from_secs(10))).await? else {
        return NOBODY;
    };
    succeeded_in(&job.wait().await?, 2)?;
    if case.has(Feature::LogsAfterStop) {
        same(
            "rank 1's first output",
            output_in(&job, 1, 1).await?,
            "saved\n",
        )?;
    }
    Ok(Passed::Fully)
}

pub(crate) async fn a_silent_attempt_is_restarted_and_a_progress_bar_is_not(
    case: &Case<'_>,
) -> Verdict {
    const TICKS: usize = 14;
    let script = format!(
        r"if [ $OPWEAVE_ATTEMPT = 1 ]; then echo ready; {IDLE}; fi; [ $RANK = 0 ] && exit
        i=0; while [ $((i += 1)) -le {TICKS} ]; do printf '\r.'; sleep 1; done; echo ."
    );
    let spec = JobSpec::new(sh(&script).replicas(2)).retries(1);
    let spec = spec.stall_timeout(Duration::from_secs(7));
    if !case.has(Feature::Stalls) {
        case.refused(spec, "stall_timeout").await?;
        return Ok(Passed::Lacking(Feature::Stalls));
    }
    let job = case.launch(spec).await?;
    heard(&job, 1, "ready").await?;
    reaches(&job, State::Running).await?;
    require(job.silence().await?.is_some(), || {
        "it does not say how long it has been silent".into()
    })?;
    succeeded_in(&job.wait().await?, 2)?;
    let ends = case.records()?.into_iter().flat_map(|it| it.attempts);
    let reasons = Vec::from_iter(ends.map(|it| it.status.reason));
    same("the first attempt's end", reasons, [Some(Reason::Stalled)])?;
    let bar = output_in(&job, 1, 2).await?.replace(['\r', '\n'], "");
    same("the progress bar", bar, ".".repeat(TICKS + 1))?;
    Ok(Passed::Fully)
}
