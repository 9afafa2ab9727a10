//! What follows the end of a launch: a retry, a move to another queue, or the job's outcome.

use std::sync::Arc;

use opweave_job::{JobSpec, Reason, Status};
use opweave_select::JobQueue;

use super::{Supervisor, insist};
use crate::backend::Outcome;
use crate::secrets::Secrets;
use crate::{ErrorKind, Result, choice};

impl Supervisor {
    /// The job's status if `outcome` were its end.
    pub(super) fn status_after(&self, outcome: Outcome) -> Status {
        outcome.ending(self.record.status.clone())
    }

    /// Called once the backend has confirmed that the current launch has ended.
    pub(super) async fn conclude(&mut self, outcome: Outcome) {
        let (mut status, overdue) = match self.record.stopping.take() {
            // It got its turn after all, and must not run a second time elsewhere.
            Some(stopping) if stopping.overdue && outcome == Outcome::Succeeded => {
                (self.status_after(outcome), false)
            }
            Some(stopping) => (stopping.cause, stopping.overdue),
            None => (self.status_after(outcome), false),
        };
        self.tidy_up(status.reason == Some(Reason::NeverStarted))
            .await;

        if let Some((spec, attempt)) = self.next_attempt(&status, overdue) {
            let why = status.message.clone().unwrap_or_default();
            match self.launch_again(&spec, attempt, &why).await {
                Ok(()) => return,
                Err(error) if error.kind() == ErrorKind::Cancelled => {
                    status = self.status_after(Outcome::Cancelled)
                }
                Err(error) => {
                    status.message = Some(format!("{why}; it could not be launched again: {error}"))
                }
            }
        }
        self.record.status = status;
        self.save();
    }

    /// Gives back what the launch held. One that never started has no logs to keep, so it goes.
    async fn tidy_up(&mut self, never_started: bool) {
        let Ok(Some(run)) = self.current_run().await else {
            return;
        };
        let mut outcome = insist(|| run.finish()).await;
        if never_started {
            outcome = insist(|| run.remove()).await;
            if let Some(last) = self.record.launches.last_mut() {
                last.removed = outcome.is_ok();
            }
        }
        if let Err(error) = outcome {
            self.warn(format_args!(
                "cannot clear up after {}: {error}",
                self.job.id
            ));
        }
    }

    /// The number of the attempt to launch next, if there is to be one.
    fn next_attempt(&self, status: &Status, overdue: bool) -> Option<(Arc<JobSpec>, u32)> {
        let spec = self.job.spec.clone().filter(|_| self.attended)?;
        if overdue {
            return choice::has_alternatives(&spec).then_some((spec, status.attempt));
        }
        // Neither of these would go better a second time.
        let may_pass = !matches!(status.reason?, Reason::TimedOut | Reason::NeverStarted);
        let is_ours = !self.job.launcher.detached(&spec).retries;
        let has_retries = status.attempt <= spec.retries.unwrap_or(0);
        let next = status.attempt.checked_add(1)?;
        (may_pass && is_ours && has_retries).then_some((spec, next))
    }

    /// Ranks the queues afresh, leaving out those in which this attempt has already waited.
    async fn launch_again(&mut self, spec: &JobSpec, attempt: u32, why: &str) -> Result<()> {
        if self.job.stop_request().is_some() {
            return Err(crate::Error::cancelled());
        }
        let job = Arc::clone(&self.job);
        let (launcher, notices) = (job.launcher.as_ref(), &job.launchers.notices);
        let secrets = Secrets::of(spec, &job.launchers.secrets)?;
        let is_new = |queue: &JobQueue| {
            let mut waited = self
                .record
                .launches
                .iter()
                .filter(|launched| launched.attempt == attempt);
            !waited.any(|launched| {
                launched.queue.as_ref() == Some(&queue.name) && launched.region == queue.region
            })
        };
        let placed = insist(|| async {
            let mut candidates = choice::candidates(launcher, spec, notices).await?;
            candidates.retain(|queue| queue.as_ref().is_none_or(is_new));
            choice::place(launcher, spec, candidates, notices).await
        })
        .await?;

        let before = &self.record.status;
        if attempt == before.attempt {
            let (from, to) = (
                before.queue.clone().unwrap_or_default(),
                placed.queue_name().unwrap_or_default(),
            );
            self.warn(format_args!("moving from {from} to {to}: the job {why}"));
        } else {
            self.warn(format_args!(
                "attempt {} failed, starting attempt {attempt}: {why}",
                before.attempt
            ));
        }
        self.launch(placed, attempt, secrets).await
    }
}
