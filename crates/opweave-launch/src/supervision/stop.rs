//! Stopping a launch: SIGTERM, the grace period, then SIGKILL until the backend confirms the end.

use std::time::Duration;

use humantime::format_duration;
use opweave_backend::calls::pause_after;
use opweave_backend::{Failure, Outcome};
use opweave_job::{DEFAULT_GRACE, Reason, State};
use opweave_store::{Record, Stopping};
use tokio::time::Instant;

use super::{Action, Now, Supervision};
use crate::{ErrorKind, Result};

/// How often SIGKILL is repeated while the backend has not confirmed the end.
const KILL_INTERVAL: Duration = Duration::from_secs(10);

/// The job's own time from SIGTERM to SIGKILL.
pub(crate) fn grace(record: &Record) -> Duration {
    let own = record.job.as_ref().and_then(|job| job.grace);
    own.or(record.grace).unwrap_or(DEFAULT_GRACE)
}

#[derive(Default)]
pub(super) struct Signals {
    /// The most urgent request to cancel that has been taken in.
    pub(super) heeded: Option<Duration>,
    /// When to signal next.
    pub(super) next: Option<Instant>,
    /// When the grace period ends. It begins once the backend has taken the first signal.
    kill: Option<Instant>,
    failures: usize,
}

impl Signals {
    /// Carries on from an earlier supervisor, whose SIGTERM may not have got through.
    pub(super) fn resume(stopping: &Stopping, now: Now) -> Self {
        Self {
            next: Some(now.instant),
            kill: now.instant_of(stopping.since).checked_add(stopping.grace),
            ..Self::default()
        }
    }
}

impl Supervision {
    /// When the current launch has run, or waited, for too long.
    pub(super) fn limit(&self) -> Option<Instant> {
        let job = self.record.job.as_ref()?;
        let is_carried_on = self.native.timeout && self.native.retries && job.requeue > Some(0);
        match (&self.record.stopping, self.running) {
            (Some(_), _) => None,
            // The backend restarts it at its limit, which stopping it here would prevent.
            (None, Some(_)) if is_carried_on => None,
            (None, Some(running)) => running.checked_add(job.timeout?),
            (None, None)
                if job.keep_waiting == Some(true)
                    && self.record.launches.last()?.is_last_choice =>
            {
                None
            }
            (None, None) => self.queued.checked_add(job.pending_timeout?),
        }
    }

    pub(super) fn stop_at_limit(&mut self) {
        let Some(job) = &self.record.job else {
            return;
        };
        let time = |limit: Option<Duration>| format_duration(limit.unwrap_or_default());
        let overdue = self.running.is_none();
        let failure = if overdue {
            let why = self.record.status.message.as_ref();
            let why = why.map(|why| format!(": {why}")).unwrap_or_default();
            let limit = time(job.pending_timeout);
            let message = format!("did not start within its pending_timeout of {limit}{why}");
            Failure::new(Reason::NeverStarted, message)
        } else {
            let message = format!("ran past its timeout of {}", time(job.timeout));
            Failure::new(Reason::TimedOut, message)
        };
        self.begin_stop(Outcome::Failed(failure), overdue, grace(&self.record));
    }

    /// Starts stopping the current launch, for a reason that will take the place of its outcome.
    pub(super) fn begin_stop(&mut self, why: Outcome, overdue: bool, grace: Duration) {
        let cause = why.ending(self.record.status.clone());
        self.record.status.message = Some(match &cause.message {
            Some(message) if cause.state == State::Failed => format!("stopping: {message}"),
            _ if cause.state == State::Succeeded => "stopping its services".to_owned(),
            _ => "stopping".to_owned(),
        });
        let mut stopping = Stopping::new(cause, overdue, grace);
        stopping.since = self.now.time;
        self.record.stopping = Some(stopping);
        self.signals.next = Some(self.now.instant);
    }

    /// A signal that is due goes before the record, since writing that waits for the disk.
    pub(super) fn signal_or_wait(&mut self) {
        self.heed_request();
        let (now, Signals { next, kill, .. }) = (self.now.instant, &self.signals);
        match &self.record.stopping {
            Some(stopping) if next.is_some_and(|next| next <= now) => {
                let left = kill.map_or(stopping.grace, |kill| kill.saturating_duration_since(now));
                self.actions.push(Action::Signal(left));
            }
            _ => self.save_and_wait(),
        }
    }

    pub(super) fn signalled(&mut self, grace: Duration, outcome: Result<()>) {
        let (now, signals) = (self.now.instant, &mut self.signals);
        match outcome {
            Ok(()) if grace.is_zero() => signals.next = Some(now + KILL_INTERVAL),
            Ok(()) => {
                signals.kill = signals.kill.or(now.checked_add(grace));
                signals.next = signals.kill;
            }
            Err(error) => {
                signals.failures += 1;
                signals.next = Some(now + pause_after(signals.failures));
                self.warn_once(self.signals.failures, "stop", &error);
                if error.kind() == ErrorKind::Denied {
                    self.actions.push(Action::Refuse(error));
                }
            }
        }
        self.save_and_wait();
    }

    fn heed_request(&mut self) {
        let is_news = |asked: &Duration| self.signals.heeded.is_none_or(|heeded| *asked < heeded);
        let Some(grace) = self.now.cancel.filter(is_news) else {
            return;
        };
        self.signals.heeded = Some(grace);
        let Some(stopping) = &mut self.record.stopping else {
            return self.begin_stop(Outcome::Cancelled, false, grace);
        };
        // Already stopping: the cause stands, and the request can only bring SIGKILL forward.
        stopping.grace = stopping.grace.min(grace);
        if let (Some(kill), Some(sooner)) = (self.signals.kill, self.now.instant.checked_add(grace))
        {
            self.signals.kill = Some(kill.min(sooner));
            self.signals.next = self.signals.next.min(self.signals.kill);
        }
    }
}
