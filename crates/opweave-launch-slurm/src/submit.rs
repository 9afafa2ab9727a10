//! Handing a job to `sbatch`.

use std::sync::Arc;
use std::time::Duration;

use opweave_backend::calls::{backoff, retry_when};
use opweave_backend::{Env, Error, ErrorKind, Launch, Result};

use crate::allocation::Fit;
use crate::cluster::Cluster;
use crate::commands::Commands;
use crate::environment::{Environment, may_launch_again};
use crate::folder::{Folder, Label, SCRIPT};
use crate::options::{Options, given};
use crate::run::{Place, SlurmRun};
use crate::{script, time_limit};

/// Between the looks for a job after `sbatch` got no answer.
const LOOK_PAUSE: Duration = Duration::from_secs(1);

pub(crate) async fn submit(
    cluster: Arc<Cluster>,
    launch: &Launch,
    options: &Options,
    environment: &Environment,
) -> Result<SlurmRun> {
    let attempt = launch.attempt();
    let job = attempt.job();
    let script = script::render(attempt)?;
    let halves = may_launch_again(job).then(|| environment.split());
    let (pad, half) = halves.transpose()?.unzip();
    let padded = pad.map(|pad| format!("{script}{pad}"));
    let commands = (cluster.commands).as_from(environment.clone(), attempt.origin());
    let cluster_name = cluster.name().await?.to_owned();
    launch.check_cancelled()?;

    let folder = Folder::of(attempt, options);
    let roles = (job.roles.iter()).map(|role| (role.replicas, role.worker_count()));
    let label = Label {
        id: attempt.id().clone(),
        name: job.name_or_default().to_owned(),
        attempt: attempt.number(),
        ranks: job.rank_count(),
        grace: job.grace_or_default(),
        roles: roles
            .filter(|_| job.rank_count() > job.replica_count())
            .collect(),
        first_service: job.has_services().then(|| job.world_size()),
        restarts: Some(attempt.restarts()).filter(|it| it.total() > 0),
        stall_timeout: job.stall_timeout,
        copy: attempt.code().and_then(|code| code.folder.clone()),
    };
    let submitted = async {
        folder
            .with(move |folder| folder.create(&label, &script, half.as_deref()))
            .await?;
        sbatch(&cluster, &commands, launch, &folder, padded.as_deref()).await
    };
    let id = match submitted.await {
        Ok(id) => id,
        Err(error) => {
            // Should the job turn up after all, it ends at once without its folder.
            let _ = folder.with(Folder::remove).await;
            return Err(error);
        }
    };
    let fit: Fit = attempt.details().unwrap_or_default();
    let is_ours = given(&options.sbatch, "time").is_none();
    let place = Place {
        least_minutes: time_limit::fallback(job, fit.minutes).filter(|_| is_ours),
        cluster: cluster_name,
        bin_dir: options.bin_dir.clone(),
        name: attempt.name().to_owned(),
        ranks: job.rank_count(),
        older: Vec::new(),
        folder,
        id,
    };
    let run = SlurmRun::new(cluster, place);
    // No client may look again. One that does also tries this again.
    if run.place.least_minutes.is_some()
        && let Ok(Some(record)) = run.record().await
        && let Ok(Some(minutes)) = run.shorten_if_barred(&record).await
        && let Some(warning) = time_limit::warning(job, minutes)
    {
        launch.warn(warning);
    }
    Ok(run)
}

/// Slurm's number for the job. It is never submitted twice. A `script` that is given takes the place
/// of the folder's, and is written nowhere.
async fn sbatch(
    cluster: &Cluster,
    commands: &Commands,
    launch: &Launch,
    folder: &Folder,
    script: Option<&str>,
) -> Result<u64> {
    let (name, roles) = (launch.attempt().name(), &launch.attempt().job().roles);
    let secrets: Env = (0..roles.len())
        .flat_map(|role| launch.secret_env(role))
        .collect();
    let mut args = vec!["--parsable".into()];
    args.extend(script.is_none().then(|| folder.path().join(SCRIPT)));
    let answer = commands.run_with("sbatch", &args, &secrets, script.unwrap_or_default());
    let doubt = match answer.await {
        Ok(answer) => match job_number(&answer) {
            Some(id) => return Ok(id),
            None => Error::unavailable(format_args!(
                "`sbatch` gave no job number: {}",
                answer.trim()
            )),
        },
        Err(error) if error.kind() == ErrorKind::Unavailable => error,
        Err(error) => return Err(error.with_kind(ErrorKind::NeverStarted)),
    };
    // A busy controller may take the job and answer too late.
    let look = || async {
        let records = cluster.all_current(Some(name)).await.unwrap_or_default();
        records
            .iter()
            .map(|record| record.id)
            .min()
            .ok_or("squeue does not show the job")
    };
    let found = retry_when(backoff(LOOK_PAUSE, LOOK_PAUSE), |_| true, look).await;
    found.map_err(|_| {
        doubt.with_hint(format_args!(
            "if the job `{name}` shows in squeue after all, cancel it with `scancel --name={name}`"
        ))
    })
}

/// From `NUMBER` or `NUMBER;CLUSTER`, which a site's own wrapper may print other lines around.
fn job_number(answer: &str) -> Option<u64> {
    let mut lines = answer.lines().rev();
    lines.find_map(|line| line.split(';').next()?.trim().parse().ok())
}
