//! Cancelling a job, leaving it, and coming back to it.

use std::time::Duration;

use opweave_job::{JobSpec, Reason, State};
use tokio::time::{Instant, sleep};

use crate::Feature;
use crate::case::{Case, Passed, Verdict, heard, output, reaches, require, same, sh};
use crate::endings::IDLE;
use opweave_launch::ErrorKind;

pub(crate) async fn a_dry_run_or_a_refusal_creates_nothing(case: &Case<'_>) -> Verdict {
    let mut spec = JobSpec::new(sh(IDLE).replicas(2)).named("rehearsal");
    let request = case.launchers.dry_run(case.adapted(spec.clone())).await?;
    require(request.contains("rehearsal"), || {
        format!("the dry run does not name the job: {request}")
    })?;
    spec.settings.set(case.backend(), "no_such_key", 1)?;
    case.refused(spec, "no_such_key").await?;
    same("records", case.records()?.len(), 0)?;
    Ok(Passed::Fully)
}

pub(crate) async fn cancel_gives_time_to_save(case: &Case<'_>) -> Verdict {
    const GRACE: Duration = Duration::from_secs(30);
    let script = "trap 'trap \"\" TERM; sleep 2; echo saved; exit 0' TERM; echo ready; while :; do sleep 1 & wait; done";
    let job = case.launch(JobSpec::new(sh(script)).grace(GRACE)).await?;
    heard(&job, 0, "ready").await?;
    reaches(&job, State::Running).await?;
    let began = Instant::now();
    let (status, printed) = tokio::join!(
        async { (job.terminate(None).await, began.elapsed()) },
        output(&job, 0)
    );
    same("the outcome", status.0?.state, State::Cancelled)?;
    require(status.1 < GRACE, || {
        "cancel waited out the grace period of a worker that had ended".into()
    })?;
    require(status.1 >= Duration::from_secs(2), || {
        format!(
            "cancel returned after {:?}, before the worker ended",
            status.1
        )
    })?;
    let printed = printed?;
    let is_saved = printed.contains("saved") || !case.has(Feature::LogsAfterStop);
    require(is_saved, || {
        format!("the worker had no time to save: {printed:?}")
    })?;
    Ok(Passed::Fully)
}

pub(crate) async fn cancel_kills_after_the_grace_period(case: &Case<'_>) -> Verdict {
    if !case.has(Feature::ChosenGrace) {
        return Ok(Passed::Lacking(Feature::ChosenGrace));
    }
    let script = "trap '' TERM; echo ready; while :; do sleep 1; done";
    let job = case.launch(JobSpec::new(sh(script).replicas(2))).await?;
    heard(&job, 0, "ready").await?;
    heard(&job, 1, "ready").await?;
    let status = job.terminate(Some(Duration::from_secs(1))).await?;
    same(
        &status.to_string(),
        (status.state, status.reason),
        (State::Cancelled, None),
    )?;
    Ok(Passed::Fully)
}

pub(crate) async fn cancel_during_launch_leaves_nothing(case: &Case<'_>) -> Verdict {
    for delay in [0, 100].map(Duration::from_millis) {
        let mut id = None;
        // The record gains its launch just before the backend is called.
        let cancel = async {
            while id.is_none() {
                sleep(Duration::from_millis(1)).await;
                let mut records = case.records().into_iter().flatten();
                id = records
                    .find(|record| !record.launches.is_empty())
                    .map(|record| record.status.id);
            }
            sleep(delay).await;
        };
        let spec = case.adapted(JobSpec::new(sh(IDLE).replicas(2)));
        match case.launchers.launch_until(spec, cancel).await {
            Err(error) if error.kind() == ErrorKind::Cancelled => {}
            // The backend was quicker.
            launched => {
                let job = case.keep(launched?);
                id = Some(job.id().clone());
                same(
                    "the outcome",
                    job.terminate(Some(Duration::ZERO)).await?.state,
                    State::Cancelled,
                )?;
                job.remove().await?;
            }
        }
        same("records", case.records()?.len(), 0)?;
        let id = id.ok_or("the launch was cancelled unasked")?;
        case.nothing_is_left(&id).await?;
        // A backend may remember the job, but only as ended.
        match case.stranger(&id).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            found => {
                let status = found?.poll().await?;
                require(status.state.is_final(), || {
                    format!("after a cancelled launch: {status}")
                })?;
            }
        }
    }
    Ok(Passed::Fully)
}

pub(crate) async fn another_client_can_attach(case: &Case<'_>) -> Verdict {
    let job = case
        .launch(JobSpec::new(
            sh(&format!("echo hello $RANK; {IDLE}")).replicas(2),
        ))
        .await?;
    let other = case.launchers.attach(job.id()).await?;
    reaches(&other, State::Running).await?;
    heard(&other, 1, "hello 1").await?;
    let listed = case.launchers.list(Some(case.backend())).await?;
    let states: Vec<State> = listed
        .iter()
        .filter(|status| status.id == *job.id())
        .map(|status| status.state)
        .collect();
    same("the job in the list", states, [State::Running])?;
    require(other.clone().remove().await.is_err(), || {
        "a running job was removed".into()
    })?;

    let status = other.terminate(None).await?;
    same("the outcome", status.state, State::Cancelled)?;
    same(
        "the outcome for the first client",
        job.wait().await?,
        status,
    )?;
    Ok(Passed::Fully)
}

pub(crate) async fn a_detached_job_is_found_again(case: &Case<'_>) -> Verdict {
    if !case.has(Feature::AttachById) {
        return Ok(Passed::Lacking(Feature::AttachById));
    }
    // Without a keeper, as after a client that was killed.
    let detach = async |script: &str| {
        let spec = case.adapted(JobSpec::new(sh(script).replicas(2)));
        let id = case.launchers.clone().without_keeper().detach(spec).await?;
        Ok::<_, opweave_launch::Error>(case.keep(case.launchers.attach(&id).await?))
    };
    let job = detach(&format!(
        "echo hello $RANK; if [ $RANK = 1 ]; then sleep 1; exit 6; fi; {IDLE}"
    ))
    .await?;
    let status = job.wait().await?;
    same(
        &status.to_string(),
        (status.reason, status.failed_rank, status.exit_code),
        (Some(Reason::Exited), Some(1), Some(6)),
    )?;

    let job = detach(&format!("echo hello $RANK; {IDLE}")).await?;
    let found = case.stranger(job.id()).await?;
    let name = reaches(&found, State::Running).await?.name;
    same("its name", name, job.poll().await?.name)?;
    heard(&found, 1, "hello 1").await?;
    same(
        "the outcome",
        found.terminate(None).await?.state,
        State::Cancelled,
    )?;
    let status = job.wait().await?;
    require(status.state != State::Succeeded, || {
        format!("after another machine's cancel: {status}")
    })?;
    Ok(Passed::Fully)
}
