//! Stopping a launch: SIGTERM, the grace period, then SIGKILL until the backend confirms the end.

use std::time::Duration;

use opweave_job::State;
use opweave_store::Stopping;
use tokio::time::Instant;

use super::{Supervisor, TRIES, backoff, instant_of, until};
use crate::ErrorKind;
use crate::backend::{Outcome, Run};

/// How often SIGKILL is repeated while the backend has not confirmed the end.
const KILL_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Signals {
    /// The most urgent request to cancel that has been taken in.
    heeded: Option<Duration>,
    /// When to call `terminate` next.
    next: Option<Instant>,
    /// When the grace period ends. It begins once the backend has taken the first call.
    kill: Option<Instant>,
    failures: u32,
}

impl Signals {
    /// Carries on from an earlier supervisor, whose SIGTERM may not have got through.
    pub(super) fn resume(stopping: &Stopping) -> Self {
        let kill = instant_of(stopping.since).checked_add(stopping.grace);
        Self {
            next: Some(Instant::now()),
            kill,
            ..Self::default()
        }
    }
}

impl Supervisor {
    /// Starts stopping the current launch, for a reason that will take the place of its outcome.
    pub(super) fn begin_stop(&mut self, why: Outcome, overdue: bool, grace: Duration) {
        let cause = self.status_after(why);
        self.record.status.message = Some(match &cause.message {
            Some(message) if cause.state == State::Failed => format!("stopping: {message}"),
            _ => "stopping".to_owned(),
        });
        self.record.stopping = Some(Stopping::new(cause, overdue, grace));
        self.signals.next = Some(Instant::now());
    }

    /// Returns when [`Supervisor::signal`] has something to do.
    pub(super) async fn signal_due(&self) {
        tokio::select! {
            () = until(self.signals.next) => {}
            () = self.job.stop_requested(self.signals.heeded) => {}
        }
    }

    /// Takes in any request to cancel, and sends the signal that is due.
    pub(super) async fn signal(&mut self, run: &dyn Run) {
        self.heed_request();
        let now = Instant::now();
        let Some(stopping) = &self.record.stopping else {
            return;
        };
        if self.signals.next.is_none_or(|next| now < next) {
            return;
        }
        let grace = self
            .signals
            .kill
            .map_or(stopping.grace, |kill| kill.saturating_duration_since(now));
        let outcome = run.terminate(grace).await;
        let (now, signals) = (Instant::now(), &mut self.signals);
        match outcome {
            Ok(()) if grace.is_zero() => signals.next = Some(now + KILL_INTERVAL),
            Ok(()) => {
                signals.kill = signals.kill.or(now.checked_add(grace));
                signals.next = signals.kill;
            }
            Err(error) => {
                signals.failures += 1;
                signals.next = Some(now + backoff(signals.failures));
                if signals.failures == TRIES {
                    self.warn(format_args!(
                        "cannot stop {}; still trying: {error}",
                        self.job.id
                    ));
                }
                if error.kind() == ErrorKind::Denied {
                    self.job.view.send_modify(|view| view.refusal = Some(error));
                }
            }
        }
    }

    fn heed_request(&mut self) {
        let is_news = |asked: &Duration| self.signals.heeded.is_none_or(|heeded| *asked < heeded);
        let Some(grace) = self.job.stop_request().filter(is_news) else {
            return;
        };
        self.signals.heeded = Some(grace);
        let Some(stopping) = &mut self.record.stopping else {
            return self.begin_stop(Outcome::Cancelled, false, grace);
        };
        // Already stopping: the cause stands, and the request can only bring SIGKILL forward.
        stopping.grace = stopping.grace.min(grace);
        if let (Some(kill), Some(sooner)) = (self.signals.kill, Instant::now().checked_add(grace)) {
            self.signals.kill = Some(kill.min(sooner));
            self.signals.next = self.signals.next.min(self.signals.kill);
        }
    }
}
