//! Making a new launch the current one.

use opweave_backend::{Attempt, Locator};
use opweave_job::State;
use opweave_select::JobQueue;
use opweave_store::{Launched, Restarted};

use super::ending::restart_warning;
use super::{Action, Seen, Signals, Supervision};
use crate::{Error, Result};

impl Supervision {
    /// Whether the attempt of this number has already waited in `queue`.
    pub(crate) fn has_tried(&self, number: u32, queue: &JobQueue) -> bool {
        self.record.launches.iter().any(|launched| {
            let place = (launched.queue.as_ref(), &launched.region);
            launched.attempt == number && place == (Some(&queue.name), &queue.region)
        })
    }

    pub(super) fn placed(&mut self, attempt: Result<Box<Attempt>>) {
        let attempt = match (attempt, self.now.cancel) {
            (Ok(attempt), None) => attempt,
            (Ok(_), Some(_)) => return self.not_launched(Error::cancelled()),
            (Err(error), _) => return self.not_launched(error),
        };
        let (number, queue) = (attempt.number(), attempt.queue_name());
        if let Some((ended, _)) = &self.ending {
            let (before, why) = (ended.attempt, ended.message.as_deref().unwrap_or_default());
            let (from, to) = (
                ended.queue.as_deref().unwrap_or_default(),
                queue.unwrap_or_default(),
            );
            if number == before {
                self.warn(format!("moving from {from} to {to}: the job {why}"));
            } else {
                (self.record.attempts).push(Restarted::new(ended.clone(), false));
                self.warn(restart_warning(ended));
            }
        }
        let mut launched = Launched::new(attempt.name(), number);
        launched.queued = self.now.time;
        launched.queue = attempt.queue().map(|queue| queue.name.clone());
        launched.region = attempt.queue().and_then(|queue| queue.region.clone());
        self.record.launches.push(launched);
        self.record.origin = attempt.origin().to_str().map(str::to_owned);
        let status = &mut self.record.status;
        status.state = if self.native.keeper {
            State::Starting
        } else {
            State::Queued
        };
        (status.attempt, status.queue, status.message) = (number, queue.map(Into::into), None);
        // The name is written before the backend hears it, so that a successor can look for it.
        // A job is not kept waiting for the disk until it has something that a power cut would lose:
        // an earlier launch, or a place on a cluster.
        let sync = self.ending.is_some();
        self.actions
            .extend([Action::Save { sync }, Action::Launch(attempt)]);
    }

    pub(super) fn launched(&mut self, outcome: Result<(Locator, Option<Seen>)>) {
        if let Some(last) = self.record.launches.last_mut() {
            last.locator = outcome.as_ref().ok().map(|(at, _)| at.clone().into());
            last.removed = outcome.is_err();
        }
        let seen = match outcome {
            Ok((_, seen)) => seen,
            Err(error) => return self.not_launched(error),
        };
        self.restart_clock();
        (self.signals, self.attended) = (Signals::default(), true);
        // An end is taken in at the next poll.
        seen.and_then(|seen| self.observe(seen));
        let sync = self.ending.take().is_some() || !self.native.keeper;
        self.actions.push(Action::Save { sync });
        self.poll(Some(self.now.instant), false);
    }
}
