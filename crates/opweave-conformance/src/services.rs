//! Roles that run beside the gang.

use std::time::Duration;

use opweave_job::{JobSpec, Reason, State};
use opweave_launch::UserSignal;

use crate::Feature;
use crate::case::{Case, Passed, Verdict, heard, output, reaches, require, same, sh};
use crate::endings::{IDLE, failed_as};

const LACKING: Verdict = Ok(Passed::Lacking(Feature::Services));

/// Succeeds on SIGUSR1, so that a case can say when.
const UNTIL_TOLD: &str =
    r#"trap 'told=1' USR1; echo ready; while [ -z "$told" ]; do sleep 1 & wait $!; done; exit 0"#;

pub(crate) async fn a_service_is_outside_the_gang_and_ends_with_it(case: &Case<'_>) -> Verdict {
    let show = "echo ${RANK-none} ${PET_NODE_RANK-none} $WORLD_SIZE $ROLE_RANK/$ROLE_WORLD_SIZE \
                $OPWEAVE_ROLE_THE_PS_ADDR $OPWEAVE_ROLE_THE_PS_ADDRS";
    let can_tell = case.has(Feature::UserSignals);
    let end = if can_tell { UNTIL_TOLD } else { "exit 0" };
    // One replica ends well by itself. The other ends badly, but only when it is stopped.
    let serve = format!(
        "trap 'echo stopped; exit 3' TERM; {show}
        [ $ROLE_RANK = 0 ] || while :; do sleep 1 & wait; done"
    );
    let service = sh(&serve).named("the ps").replicas(2).service();
    let spec = JobSpec::new(service).role(sh(&format!("{show}; {end}")).replicas(2));
    if !case.has(Feature::Services) {
        case.refused(spec, "service").await?;
        return LACKING;
    }
    let job = case.launch(spec).await?;
    if can_tell {
        for (rank, text) in [(0, "ready"), (1, "ready"), (2, "\n"), (3, "\n")] {
            heard(&job, rank, text).await?;
        }
        reaches(&job, State::Running).await?;
        job.signal(UserSignal::Usr1).await?;
    }
    let status = job.wait().await?;
    same(&status.to_string(), status.state, State::Succeeded)?;
    if case.has(Feature::AttachById) {
        let status = case.stranger(job.id()).await?.wait().await?;
        same("the outcome elsewhere", status.state, State::Succeeded)?;
    }

    let printed = output(&job, 0).await?;
    let words = Vec::from_iter(printed.lines().next().unwrap_or_default().split(' '));
    let ["0", "0", "2", "0/2", first, all] = words[..] else {
        return Err(format!("rank 0 was told {printed:?}").into());
    };
    let listed = Vec::from_iter(all.split(','));
    require(
        matches!(listed[..], [it, second] if it == first && !second.is_empty()),
        || format!("the service is at {first}, and its replicas are at {all}"),
    )?;
    let mut expected = vec![(1, format!("1 1 2 1/2 {first} {all}\n"))];
    // Otherwise the gang may have ended before the service began.
    if can_tell && case.has(Feature::LogsAfterStop) {
        expected.push((2, format!("none none 2 0/2 {first} {all}\n")));
        expected.push((3, format!("none none 2 1/2 {first} {all}\nstopped\n")));
    }
    for (rank, start) in expected {
        // A shell may report on the `sleep` that was stopped with it.
        let printed = output(&job, rank).await?.replace("Terminated\n", "");
        require(printed.starts_with(&start), || {
            format!("rank {rank} wrote {printed:?}, not {start:?}")
        })?;
    }
    Ok(Passed::Fully)
}

pub(crate) async fn a_failed_service_fails_the_attempt(case: &Case<'_>) -> Verdict {
    if !case.has(Feature::Services) {
        return LACKING;
    }
    let service = sh("exit 1$OPWEAVE_ATTEMPT").named("ps").service();
    let (_, status) = case
        .run(JobSpec::new(sh(IDLE)).role(service).retries(1))
        .await?;
    failed_as(&status, 1, 12)?;
    require(status.to_string().contains("service `ps`"), || {
        format!("the service is not named: {status}")
    })?;
    Ok(Passed::Fully)
}

pub(crate) async fn a_service_hides_no_stall(case: &Case<'_>) -> Verdict {
    let mut needed = [Feature::Services, Feature::Stalls].into_iter();
    if let Some(feature) = needed.find(|it| !case.has(*it)) {
        return Ok(Passed::Lacking(feature));
    }
    let chatty = sh("while :; do echo serving; sleep 0.3; done").named("board");
    let spec = JobSpec::new(sh(IDLE)).role(chatty.service());
    let (_, status) = case.run(spec.stall_timeout(Duration::from_secs(3))).await?;
    same(&status.to_string(), status.reason, Some(Reason::Stalled))?;
    Ok(Passed::Fully)
}
