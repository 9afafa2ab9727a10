//! What follows the end of a launch: a retry, a move to another queue, or the job's outcome.

use opweave_backend::{Failure, Outcome, Restarts};
use opweave_job::{JobSpec, Reason, State, Status};
use opweave_select::is_pattern;
use opweave_store::Restarted;

use super::{Action, Supervision};
use crate::{Error, ErrorKind, Result};

/// Whether the job leaves a queue for another once it has waited too long.
pub(crate) fn fails_over(job: &JobSpec) -> bool {
    job.pending_timeout.is_some() && has_alternatives(job)
}

/// Whether there may be another queue to move to.
fn has_alternatives(job: &JobSpec) -> bool {
    job.queue.as_deref().is_some_and(is_pattern) || job.backends().len() > 1
}

pub(super) fn restart_warning(ended: &Status) -> String {
    let (number, why) = (ended.attempt, ended.message.as_deref().unwrap_or_default());
    let next = number.saturating_add(1);
    format!("attempt {number} failed, starting attempt {next}: {why}")
}

impl Supervision {
    /// Takes in the confirmed end of the current launch, and says whether to remove it. One that
    /// never started has no logs to keep.
    pub(super) fn conclude(&mut self, outcome: Outcome) -> bool {
        let (status, overdue) = match self.record.stopping.take() {
            // One that got its turn after all must not run a second time elsewhere.
            Some(stopping) if !(stopping.overdue && outcome == Outcome::Succeeded) => {
                let mut cause = stopping.cause;
                cause.attempt = self.record.status.attempt;
                (cause, stopping.overdue)
            }
            _ => (outcome.ending(self.record.status.clone()), false),
        };
        // The backend may have run earlier attempts under this launch.
        let is_first = (self.record.launches.last()).is_some_and(|it| it.attempt == status.attempt);
        let never_started = is_first && status.reason == Some(Reason::NeverStarted);
        // On this machine, it may have come and gone between two looks.
        if self.native.keeper && status.exit_code.is_some() && !never_started {
            let launched = self.record.launches.last().map(|it| it.queued);
            self.record.started = self.record.started.or(launched);
        }
        self.ending = Some((status, overdue));
        never_started
    }

    pub(super) fn cleared(&mut self, outcome: Result<bool>) {
        if let Some(last) = self.record.launches.last_mut() {
            last.removed = outcome == Ok(true);
        }
        if let Err(error) = outcome {
            self.warn(format!(
                "cannot clear up after {}: {error}",
                self.record.status.id
            ));
        }
        match (self.next_attempt(), self.now.cancel) {
            (Some(number), None) => self.actions.push(Action::Place(number)),
            (Some(_), Some(_)) => self.not_launched(Error::cancelled()),
            (None, cancel) => match self.ending.take() {
                Some((status, overdue))
                    if self.record.job.is_none()
                        && cancel.is_none()
                        && status.state != State::Succeeded =>
                {
                    self.actions.push(Action::Seek(Box::new(status.clone())));
                    self.ending = Some((status, overdue));
                }
                Some((status, _)) => self.finish(status),
                None => {}
            },
        }
    }

    /// The number of the attempt to launch next, if there is to be one.
    fn next_attempt(&self) -> Option<u32> {
        let job = self.record.job.as_ref().filter(|_| self.attended)?;
        let (status, overdue) = self.ending.as_ref()?;
        if *overdue {
            return has_alternatives(job).then_some(status.attempt);
        }
        let left = self.restarts_from(status.attempt);
        left.after(status.reason?, status.exit_code)?;
        status.attempt.checked_add(1)
    }

    /// The restarts that are left when the attempt of this number begins.
    pub(crate) fn restarts_from(&self, number: u32) -> Restarts {
        let all = self.record.job.as_ref().map(Restarts::of);
        let known = self
            .record
            .attempts
            .iter()
            .map(|it| (&it.status, it.is_free));
        let ending = self.ending.iter().map(|(status, _)| (status, false));
        let ends = known.chain(ending).filter(|(it, _)| it.attempt < number);
        let (mut left, mut unknown) = (all.unwrap_or_default(), number.saturating_sub(1));
        for (status, is_free) in ends {
            match status
                .reason
                .and_then(|it| left.after(it, status.exit_code))
            {
                _ if is_free => {}
                Some(rest) => left = rest,
                None => continue,
            }
            unknown = unknown.saturating_sub(1);
        }
        left.retries = left.retries.saturating_sub(unknown);
        left
    }

    /// The backend has got to `attempt` by itself, and `ends` are those of the attempts before it.
    pub(super) fn restarted_by_backend(&mut self, attempt: u32, ends: Vec<Failure>) {
        let numbers = (self.record.status.attempt..attempt).rev();
        let news = Vec::from_iter(numbers.zip(ends.into_iter().rev()));
        for (number, failure) in news.into_iter().rev() {
            let (mut status, is_free) = (self.record.status.clone(), failure.is_free);
            status.attempt = number;
            let status = Outcome::Failed(failure).ending(status);
            if self.attended {
                self.warn(restart_warning(&status));
            }
            self.record.attempts.push(Restarted::new(status, is_free));
        }
        self.record.status.attempt = attempt;
    }

    /// The launch that was due has not come about.
    pub(super) fn not_launched(&mut self, error: Error) {
        let current = self.record.status.clone();
        let status = match self.ending.take() {
            // A job that was held has given out its id, so it stays.
            None if self.record.holder.is_none() => {
                return (self.actions)
                    .extend([Action::Save { sync: false }, Action::Abandon(error)]);
            }
            _ if error.kind() == ErrorKind::Cancelled => Outcome::Cancelled.ending(current),
            None => Outcome::Failed(Failure::new(Reason::NeverStarted, error)).ending(current),
            Some((mut status, overdue)) => {
                let why = status.message.unwrap_or_default();
                let doing = if overdue { "moved" } else { "launched again" };
                status.message = Some(format!("{why}; it could not be {doing}: {error}"));
                status
            }
        };
        self.finish(status);
    }

    pub(super) fn finish(&mut self, mut status: Status) {
        if let Some(lost) = &self.record.lost_output {
            let before = status.message.map(|message| message + "; ");
            status.message = Some(before.unwrap_or_default() + lost);
        }
        // A restart may not have come about.
        (self.record.attempts).retain(|it| it.status.attempt < status.attempt);
        self.record.status = status;
        // Whoever has only just looked does not know since when it is over.
        if self.attended || self.now.cancel.is_some() {
            self.record.ended.get_or_insert(self.now.time);
        }
        self.actions.push(Action::Save { sync: true });
    }
}
