//! Signals that let a job save.

use std::time::Duration;

use opweave_job::{JobSpec, Reason, Role, State};

use crate::Feature;
use crate::case::{Case, Checked, Passed, Verdict, heard, output, reaches, require, same, sh};
use opweave_launch::{JobHandle, UserSignal};

const GRACE: Duration = Duration::from_secs(25);

/// Like a trainer, it needs its child, which loads its data, until it has saved. It says so each
/// time that it gets SIGTERM.
const TRAINER: &str = r#"trap 'echo asked; asked=1' TERM
    sh -c 'trap "echo loader stopped; exit" TERM; echo ready; while :; do sleep 1 & wait; done' &
    while [ -z "$asked" ]; do sleep 1 & wait $!; done; sleep 2; echo saved"#;

/// Cancels the job once it is ready, and checks that what each worker wrote begins with `expected`.
async fn cancelled(case: &Case<'_>, role: Role, expected: &str) -> Checked {
    let (what, workers) = (format!("{:?}", role.command), role.worker_count());
    let job = case.launch(JobSpec::new(role).grace(GRACE)).await?;
    for rank in 0..workers {
        heard(&job, rank, "ready").await?;
    }
    reaches(&job, State::Running).await?;
    same(
        "the outcome",
        job.terminate(None).await?.state,
        State::Cancelled,
    )?;
    for rank in 0..workers {
        let printed = without_remarks(&job, rank).await?;
        require(printed.starts_with(expected), || {
            format!("rank {rank} of {workers} wrote {printed:?}, not {expected:?}, in {what}")
        })?;
    }
    Ok(())
}

/// A shell remarks on a command that a signal has ended.
async fn without_remarks(job: &JobHandle, rank: u32) -> Checked<String> {
    Ok(output(job, rank).await?.replace("Terminated\n", ""))
}

fn lacking(case: &Case<'_>) -> Option<Verdict> {
    let mut needed = [Feature::Workers, Feature::LogsAfterStop].into_iter();
    Some(Ok(Passed::Lacking(needed.find(|it| !case.has(*it))?)))
}

pub(crate) async fn sigterm_reaches_a_worker_before_its_children(case: &Case<'_>) -> Verdict {
    if let Some(skipped) = lacking(case) {
        return skipped;
    }
    for workers in [1, 2] {
        let expected = "ready\nasked\nsaved\nloader stopped\n";
        cancelled(case, sh(TRAINER).workers(workers), expected).await?;
    }
    Ok(Passed::Fully)
}

pub(crate) async fn a_trainer_behind_a_script_can_save(case: &Case<'_>) -> Verdict {
    if let Some(skipped) = lacking(case) {
        return skipped;
    }
    // The first script dies of SIGTERM. The others wait for the trainer without passing it on.
    for (script, workers) in [
        (r#"sh -c "$0"; echo went on"#, 1),
        (r#"trap : TERM; sh -c "$0"; true"#, 1),
        (r#"trap : TERM; sh -c "$0" | cat; true"#, 2),
    ] {
        let mut role = sh(script).workers(workers);
        role.command.push(TRAINER.to_owned());
        cancelled(case, role, "ready\nasked\nsaved\n").await?;
    }
    Ok(Passed::Fully)
}

pub(crate) async fn what_a_worker_leaves_gets_sigterm(case: &Case<'_>) -> Verdict {
    if let Some(skipped) = lacking(case) {
        return skipped;
    }
    // The worker reads from what it leaves until that has set its trap, and lets go of the pipe.
    let script = r#"exec 3>&1
        : "$(exec sh -c 'trap "sleep 1; echo flushed; exit" TERM; exec >&3; while :; do sleep 1 & wait; done' &)""#;
    let job = case
        .succeed(JobSpec::new(sh(script).workers(2)).grace(GRACE))
        .await?;
    same("the output", without_remarks(&job, 1).await?, "flushed\n")?;
    Ok(Passed::Fully)
}

pub(crate) async fn the_grace_period_holds_at_the_timeout(case: &Case<'_>) -> Verdict {
    if let Some(skipped) = lacking(case) {
        return skipped;
    }
    let spec = JobSpec::new(sh(TRAINER).workers(2)).grace(GRACE);
    let (job, status) = case.run(spec.timeout(Duration::from_secs(12))).await?;
    same(&status.to_string(), status.reason, Some(Reason::TimedOut))?;
    let printed = output(&job, 1).await?;
    require(printed.contains("saved"), || {
        format!("the worker had no time to save: {printed:?}")
    })?;
    Ok(Passed::Fully)
}

pub(crate) async fn user_signals_reach_every_worker(case: &Case<'_>) -> Verdict {
    let mut needed = [Feature::Workers, Feature::UserSignals].into_iter();
    if let Some(feature) = needed.find(|it| !case.has(*it)) {
        return Ok(Passed::Lacking(feature));
    }
    // The child would die of either.
    let script = r#"trap 'echo first' USR1; trap 'done=1' USR2; sleep 600 & child=$!
        echo ready; while [ -z "$done" ]; do sleep 1 & wait $!; done
        trap '' USR1 USR2; sleep 1; kill $child; wait $child; [ $? = 143 ]"#;
    for workers in [1, 2] {
        let role = sh(script).replicas(2).workers(workers);
        let job = case.launch(JobSpec::new(role)).await?;
        for (text, signal) in [("ready", UserSignal::Usr1), ("first", UserSignal::Usr2)] {
            for rank in 0..2 * workers {
                heard(&job, rank, text).await?;
            }
            reaches(&job, State::Running).await?;
            job.signal(signal).await?;
        }
        let status = job.wait().await?;
        same(&status.to_string(), status.state, State::Succeeded)?;
    }
    Ok(Passed::Fully)
}
