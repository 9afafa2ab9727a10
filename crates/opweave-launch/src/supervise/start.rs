//! Handing one attempt to its backend.

use std::env;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;

use opweave_job::{JobId, JobSpec, State};
use opweave_store::{Launched, Store};
use tokio::sync::watch;

use super::{Signals, Supervisor};
use crate::backend::{Attempt, Launch};
use crate::choice::Placed;
use crate::secrets::Secrets;
use crate::{Error, Result};

/// The job's launch that follows `earlier` others.
pub(crate) fn attempt(
    store: &Store,
    id: &JobId,
    job: Arc<JobSpec>,
    placed: Placed,
    number: u32,
    earlier: usize,
) -> Attempt {
    let name = match earlier {
        0 => id.slug().to_owned(),
        _ => format!("{}-{}", id.slug(), earlier + 1),
    };
    Attempt {
        id: id.clone(),
        dir: store.job_dir(id).join(&name),
        state_dir: store.dir().to_owned(),
        origin: env::current_dir().unwrap_or_default(),

        queue: placed.queue,
        placement: placed.placement,
        job,
        number,
        name,
    }
}

impl Supervisor {
    /// Makes a new launch the current one. On an error, nothing of it is left on the backend.
    pub(crate) async fn launch(
        &mut self,
        placed: Placed,
        number: u32,
        secrets: Secrets,
    ) -> Result<()> {
        let job = Arc::clone(&self.job);
        let spec = job
            .spec
            .clone()
            .ok_or_else(|| Error::other("the job was launched from another machine"))?;
        let (queue, is_nearby) = (placed.queue_name(), job.launcher.detached(&spec).keeper);
        let mut attempt = attempt(
            &job.store,
            &job.id,
            spec,
            placed,
            number,
            self.record.launches.len(),
        );
        match &self.record.origin {
            Some(origin) => attempt.origin = origin.into(),
            None => self.record.origin = attempt.origin.to_str().map(str::to_owned),
        }
        DirBuilder::new()
            .mode(0o700)
            .create(&attempt.dir)
            .map_err(|cause| {
                Error::other(format_args!(
                    "cannot create {}: {cause}",
                    attempt.dir.display()
                ))
            })?;

        // The name is on disk before the backend hears it, so that a successor can look for it.
        let mut launched = Launched::new(&attempt.name, number);
        launched.queue = attempt.queue.as_ref().map(|queue| queue.name.clone());
        launched.region = attempt
            .queue
            .as_ref()
            .and_then(|queue| queue.region.clone());
        self.record.launches.push(launched);
        let state = if is_nearby {
            State::Starting
        } else {
            State::Queued
        };
        let status = &mut self.record.status;
        (status.state, status.attempt, status.queue, status.message) = (state, number, queue, None);
        // A job is not kept waiting for the disk until it has something that a power cut would lose:
        // an earlier launch, or a place on a cluster.
        let is_first = self.record.launches.len() == 1;
        self.save_synced(!is_first);

        let (cancel, cancelled) = watch::channel(false);

        let launch = Launch {
            attempt,
            secrets,
            launchers: job.launchers.clone(),
            cancelled,
        };
        let mut launching = job.launcher.launch(&launch);
        let outcome = tokio::select! {
            outcome = &mut launching => outcome,
            () = job.stop_requested(None) => {
                cancel.send_replace(true);
                launching.await
            }
        };

        let outcome = outcome
            .map(|run| job.keep_run(&launch.attempt.name, run))
            .map_err(|error| Error::new(error.kind(), launch.without_secrets(&error)));
        if let Some(launched) = self.record.launches.last_mut() {
            launched.locator = outcome.as_ref().ok().map(|run| run.locator().0);
            launched.removed = outcome.is_err();
        }
        self.restart_clock();
        (self.signals, self.attended) = (Signals::default(), true);
        // Asking this machine costs little, and then `status` is right from the first.
        if let Some(run) = outcome.as_ref().ok().filter(|_| is_nearby)
            && let Ok(progress) = run.poll().await
        {
            self.observe(progress, run.as_ref());
        }
        self.save_synced(!(is_first && is_nearby));
        outcome.map(drop)
    }
}
