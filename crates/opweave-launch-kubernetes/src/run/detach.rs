//! Launching an attempt that no client will follow.
//!
//! Nothing in a plain cluster can delete a Secret when a Job ends, short of deleting the Job and its
//! logs too. But a pod reads its Secret only as it starts. So the launch stays a moment for that,
//! and leaves only a job that has to wait to the keeper.

use std::time::Duration;

use opweave_backend::{Error, ErrorKind, Launch, Outcome, Progress, Result, Run};
use opweave_job::JobSpec;
use tokio::time::sleep;

use super::KubernetesRun;
use crate::state::{NO_SHELL, job, pod};

const STAY: Duration = Duration::from_secs(20);

impl KubernetesRun {
    /// Returns once the pods have started, or that may take long. Refuses an image that turns out to
    /// lack a shell.
    pub(crate) async fn see_started(&self, launch: &Launch) -> Result<()> {
        let has_ended = tokio::select! {
            has_ended = self.until_started() => has_ended,
            () = sleep(STAY) => false,
            () = launch.cancelled() => return Err(Error::cancelled()),
        };
        match has_ended {
            true => self.see_ended(launch.attempt().job()).await,
            false => Ok(()),
        }
    }

    /// Says whether the attempt has ended or failed meanwhile.
    async fn until_started(&self) -> bool {
        loop {
            let mut version = self.followed.subscription.version();
            if let Ok(reading) = self.followed.read().await {
                let objects = &reading.objects;
                match reading.verdict.progress {
                    Progress::Queued(_) | Progress::Starting(_) => {}
                    Progress::Running => {
                        self.release_secret(objects).await;
                        return false;
                    }
                    _ => return true,
                }
                if objects.jobs.iter().any(job::is_suspended)
                    || objects.pods.iter().any(pod::lacks_node)
                {
                    return false;
                }
                version = reading.version;
            }
            self.followed.subscription.changed(version, true).await;
        }
    }

    /// Does what the first `opweave status` would. A pod that can never start would hold its GPUs.
    async fn see_ended(&self, job: &JobSpec) -> Result<()> {
        if let Progress::Failing(cause) | Progress::Ended(Outcome::Failed(cause)) =
            self.poll().await?
            && cause.message.contains(NO_SHELL)
        {
            return Err(Error::new(ErrorKind::NeverStarted, cause.message));
        }
        self.terminate(job.grace_or_default()).await?;
        self.finish().await
    }
}
