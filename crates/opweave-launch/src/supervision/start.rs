//! Making a new launch the current one.

use opweave_backend::Locator;
use opweave_job::State;
use opweave_select::JobQueue;
use opweave_store::{Launched, Restarted};

use super::ending::restart_warning;
use super::{Action, Prepared, Seen, Signals, Supervision};
use crate::{Error, Result};

impl Supervision {
    /// Whether the attempt of this number has already waited in `queue`.
    pub(crate) fn has_tried(&self, number: u32, queue: &JobQueue) -> bool {
        self.record.launches.iter().any(|launched| {
            let place = (launched.queue.as_ref(), &launched.region, &launched.backend);
            launched.attempt == number
                && place == (Some(&queue.name), &queue.region, &queue.backend)
        })
    }

    /// Whether the attempt of this number may go to `queue`. Once a job has run it stays on its
    /// backend, since another would not have its checkpoints.
    pub(crate) fn may_use(&self, number: u32, queue: &JobQueue) -> bool {
        let has_run = number > 1 || self.record.started.is_some();
        !has_run || (queue.backend.as_ref()).is_none_or(|it| it == self.record.backend())
    }

    pub(super) fn placed(&mut self, prepared: Result<Box<Prepared>>) {
        let Prepared {
            attempt,
            native,
            is_last,
        } = match (prepared, self.now.cancel) {
            (Ok(prepared), None) => *prepared,
            (Ok(_), Some(_)) => return self.not_launched(Error::cancelled()),
            (Err(error), _) => return self.not_launched(error),
        };
        let (number, queue) = (attempt.number(), attempt.queue_name());
        let backend = attempt.queue().and_then(|queue| queue.backend.clone());
        (self.native, self.record.ended) = (native, None);
        if let Some((ended, _)) = &self.ending {
            let (before, why) = (ended.attempt, ended.message.as_deref().unwrap_or_default());
            let (from, to) = (
                ended.queue.as_deref().unwrap_or_default(),
                queue.unwrap_or_default(),
            );
            if number == before {
                let on = backend.as_ref().map(|it| format!(" on {it}"));
                let on = on.unwrap_or_default();
                self.warn(format!("moving from {from} to {to}{on}: the job {why}"));
            } else {
                (self.record.attempts).push(Restarted::new(ended.clone(), false));
                self.warn(restart_warning(ended));
            }
        }
        let mut launched = Launched::new(attempt.name(), number);
        launched.queued = self.now.time;
        launched.queue = attempt.queue().map(|queue| queue.name.clone());
        launched.region = attempt.queue().and_then(|queue| queue.region.clone());
        (launched.backend, launched.is_last_choice) = (backend, is_last);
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
            .extend([Action::Save { sync }, Action::Launch(Box::new(attempt))]);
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
        let has_ended = seen.and_then(|seen| self.observe(seen)).is_some();
        let sync = self.ending.take().is_some() || !self.native.keeper;
        // Whoever launches a held job on this machine stays to write that end.
        if sync || !has_ended || self.record.holder.is_none() {
            self.actions.push(Action::Save { sync });
        }
        self.poll(Some(self.now.instant), false);
    }
}
