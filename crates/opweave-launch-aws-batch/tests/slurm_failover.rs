//! A job that may go to real Slurm or to the stand-in, and so belongs to the `slurm` suite.

#![allow(clippy::unwrap_used, dead_code)]

#[path = "it/stand_in/mod.rs"]
mod stand_in;
#[path = "it/world.rs"]
mod world;

use std::process::Command;
use std::time::Duration;

use opweave_job::{JobSpec, State};
use opweave_launch_slurm::SlurmLauncher;
use world::{World, assert_has, output, script, wait};

#[tokio::test]
#[ignore = "needs Slurm"]
async fn a_job_that_waits_on_slurm_moves_to_batch_and_runs_once() {
    let world = World::new();
    let launchers = world.launchers.clone().register(SlurmLauncher::new());
    let mut job = JobSpec::new(script(2, "echo $RANK of $OPWEAVE_JOB_ID"))
        .on("slurm,aws-batch")
        .order_by("name")
        .pending_timeout(Duration::from_secs(5))
        .keep_waiting();
    for setting in [
        "slurm.queue=cpu",
        "slurm.container=none",
        "aws-batch.queue=main",
        r#"slurm.sbatch=["--begin=now+1hour"]"#,
    ] {
        job.settings.assign(setting).unwrap();
    }
    let handle = launchers.launch(job).await.unwrap();
    let (id, number) = (handle.id(), handle.summary().backend_id.unwrap());
    assert_eq!(id.backend(), "slurm");

    let status = wait(&handle).await;
    assert_eq!(
        (status.state, status.attempt),
        (State::Succeeded, 1),
        "{status}"
    );
    assert_has(&world.warnings(), "moving from cpu to main on aws-batch");
    assert_eq!(world.aws.state().submitted().len(), 1);
    let left = Command::new("squeue")
        .args(["-h", "--name", id.slug()])
        .output()
        .unwrap();
    assert!(left.status.success() && left.stdout.is_empty(), "{left:?}");

    // A later process finds it by the same id, and by Slurm's.
    let found = launchers.find(&number).await.unwrap();
    assert_eq!(found.summary().backend, "aws-batch");
    let lines = Vec::from_iter(output(&found).await.into_values());
    assert_eq!(lines, [0, 1].map(|rank| format!("{rank} of {id}\n")));
    found.remove().await.unwrap();
}
