//! Supervision, the same for every backend: watch the current launch, stop it when there is a
//! reason to, and once the backend confirms its end, launch again or write the outcome.
//!
//! Pure. [`Supervision::step`] takes an event and gives the actions that follow; the clock, the
//! disk and the backend are the caller's. The last action is a call, whose answer is the next
//! event, unless the job is over. All that a successor would need is in the record.

mod elsewhere;
mod ending;
mod stall;
mod start;
mod stop;
#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use opweave_backend::calls::{TRIES, pause_after};
use opweave_backend::{Activity, Attempt, Detached, Failure, Locator, Outcome, Progress};
use opweave_job::{Reason, State, Status};
use opweave_store::Record;
use tokio::time::Instant;

pub(crate) use self::elsewhere::Sought;
pub(crate) use self::ending::fails_over;
use self::stall::Quiet;
use self::stop::Signals;
pub(crate) use self::stop::grace;
use crate::{Error, Result};

pub(crate) struct Supervision {
    pub(crate) record: Record,
    /// What the backend does by itself.
    native: Detached,
    now: Now,
    /// When the current launch began to wait, and to run.
    queued: Instant,
    running: Option<Instant>,
    quiet: Option<Quiet>,
    failed_polls: usize,
    signals: Signals,
    /// Whether this process has seen the current launch in good health. A failure from while nobody
    /// was attached is not retried, since `status` may already have reported it.
    pub(crate) attended: bool,
    /// Between two launches, the job's outcome in case there is no second one, and whether the
    /// first waited too long.
    ending: Option<(Status, bool)>,
    actions: Vec<Action>,
}

/// What is known beside each event.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    /// Limits run on a clock that cannot be set, but records hold the time of day.
    pub(crate) instant: Instant,
    pub(crate) time: SystemTime,
    /// The shortest grace period with which anybody has asked to cancel the job.
    pub(crate) cancel: Option<Duration>,
}

#[derive(Debug)]
pub(crate) enum Event {
    /// The current launch was looked for. The backend lacks it if a launcher was killed half-way.
    Attached(Option<Locator>),
    /// `asked` is when the poll began, or `None` for a single look, which enforces no limit.
    Polled {
        seen: Seen,
        asked: Option<Instant>,
    },
    /// It has no error if it was given up for a signal that is due.
    PollFailed(Option<Error>),
    Signalled {
        grace: Duration,
        outcome: Result<()>,
    },
    /// Whether the launch was also removed.
    Cleared(Result<bool>),
    Sought(Sought),
    Placed(Result<Box<Prepared>>),
    /// With a first look at it, where that costs little.
    Launched(Result<(Locator, Option<Seen>)>),
}

/// A launch that is ready to be made.
#[derive(Debug)]
pub(crate) struct Prepared {
    pub(crate) attempt: Attempt,
    /// What its backend does by itself.
    pub(crate) native: Detached,
    /// Whether no other queue is left to try.
    pub(crate) is_last: bool,
}

/// The answer to a poll.
#[derive(Debug)]
pub(crate) struct Seen {
    pub(crate) progress: Progress,
    /// The attempt by the backend's own count, and how those ended that it has restarted.
    pub(crate) attempt: Option<u32>,
    pub(crate) restarted: Vec<Failure>,
    /// When it first ran and when it ended, by the backend's own account.
    pub(crate) times: (Option<SystemTime>, Option<SystemTime>),
    /// If that was asked for too.
    pub(crate) activity: Option<Result<Activity>>,
}

#[derive(Debug)]
pub(crate) enum Action {
    Warn(String),
    /// Tell whoever is cancelling that asking again cannot help.
    Refuse(Error),
    /// Write the record. With `sync`, wait for the disk.
    Save {
        sync: bool,
    },
    Poll(Wait),
    /// SIGTERM with this grace period, or SIGKILL if it is zero.
    Signal(Duration),
    /// Give back what the launch held, and with `remove`, delete it too.
    Clear {
        remove: bool,
    },
    /// Look for a launch that another machine has made after the one that ended so.
    Seek(Box<Status>),
    /// Find a queue for the attempt of this number.
    Place(u32),
    Launch(Box<Attempt>),
    /// The first launch has failed, so there is no job.
    Abandon(Error),
}

/// When to poll: at the first of these.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    pub(crate) until: Option<Instant>,
    /// When the backend says that it is worth it.
    pub(crate) on_change: bool,
    /// When to ask for the workers' activity too.
    pub(crate) activity: Option<Instant>,
    /// When a signal is due, which a slow poll must not hold up for long.
    pub(crate) signal: Option<Instant>,
    /// When a request to cancel is more urgent than this one, likewise.
    pub(crate) heeded: Option<Duration>,
}

impl Supervision {
    /// Takes over where `record` stands.
    pub(crate) fn new(record: Record, native: Detached, now: Now) -> Self {
        let (last, stopping) = (record.launches.last(), record.stopping.as_ref());
        Self {
            queued: last.map_or(now.instant, |last| now.instant_of(last.queued)),
            running: last.and_then(|last| Some(now.instant_of(last.running?))),
            signals: stopping.map_or_else(Signals::default, |it| Signals::resume(it, now)),
            quiet: None,
            failed_polls: 0,
            attended: false,
            ending: None,
            actions: Vec::new(),
            record,
            native,
            now,
        }
    }

    pub(crate) fn step(&mut self, event: Event, now: Now) -> Vec<Action> {
        self.now = now;
        match event {
            Event::Attached(locator) => self.attached(locator),
            Event::Polled { seen, asked } => self.polled(seen, asked),
            Event::PollFailed(error) => self.poll_failed(error),
            Event::Signalled { grace, outcome } => self.signalled(grace, outcome),
            Event::Cleared(outcome) => self.cleared(outcome),
            Event::Sought(sought) => self.sought(sought),
            Event::Placed(attempt) => self.placed(attempt),
            Event::Launched(outcome) => self.launched(outcome),
        }
        std::mem::take(&mut self.actions)
    }

    fn attached(&mut self, locator: Option<Locator>) {
        if let (Some(last), Some(locator)) = (self.record.launches.last_mut(), &locator) {
            last.locator.get_or_insert_with(|| locator.clone().into());
            return self.poll(Some(self.now.instant), false);
        }
        if self.record.is_held() {
            let gone = || Error::other("the process that was to launch it has ended");
            return self.not_launched(self.now.cancel.map_or_else(gone, |_| Error::cancelled()));
        }
        let message = "the process that was launching it ended before the backend had it";
        self.conclude(Outcome::Failed(Failure::new(Reason::Lost, message)));
        self.cleared(Ok(true));
    }

    fn polled(&mut self, mut seen: Seen, asked: Option<Instant>) {
        self.failed_polls = 0;
        if let Some((ended, _)) = &self.ending {
            return self.actions.push(Action::Seek(Box::new(ended.clone())));
        }
        let activity = seen.activity.take();
        if let Some(outcome) = self.observe(seen) {
            let remove = self.conclude(outcome);
            return self.actions.push(Action::Clear { remove });
        }
        self.attended |= self.record.stopping.is_none();
        // Only on a fresh answer: while calls fail, the job may have started or ended.
        if asked
            .zip(self.limit())
            .is_some_and(|(asked, limit)| asked >= limit)
        {
            self.stop_at_limit();
        }
        if let Some((activity, asked)) = activity.zip(asked) {
            self.stop_if_stalled(activity, asked);
        }
        self.signal_or_wait();
    }

    fn poll_failed(&mut self, error: Option<Error>) {
        if let Some(error) = error {
            self.failed_polls += 1;
            self.warn_once(self.failed_polls, "get the status of", &error);
        }
        self.signal_or_wait();
    }

    /// Takes in one answer of the backend, and returns the outcome if that is what it is.
    fn observe(&mut self, mut seen: Seen) -> Option<Outcome> {
        self.name_services(&mut seen);
        if let Some(attempt) = seen.attempt.filter(|&it| it > self.record.status.attempt) {
            self.restarted_by_backend(attempt, seen.restarted);
            self.restart_clock();
        }
        self.record.started = self.record.started.or(seen.times.0);
        let (state, message) = match seen.progress {
            Progress::Ended(outcome) => {
                self.record.ended = seen.times.1.or(self.record.ended);
                return Some(outcome);
            }
            _ if self.record.stopping.is_some() => return None,
            Progress::Failing(failure) => {
                if failure.reason != Reason::NeverStarted {
                    self.record.status.state = State::Running;
                }
                let moves_on = failure.of_queue;
                self.begin_stop(Outcome::Failed(failure), moves_on, grace(&self.record));
                return None;
            }
            Progress::Finishing => {
                self.record.status.state = State::Running;
                self.begin_stop(Outcome::Succeeded, false, grace(&self.record));
                return None;
            }
            Progress::Queued(why) => (State::Queued, why),
            Progress::Starting(what) => (State::Starting, what),
            _ => (State::Running, String::new()),
        };
        // The backend has put it back in its queue, as after a preemption.
        if state == State::Queued && self.running.is_some() {
            self.restart_clock();
        }
        if state == State::Running && self.running.is_none() {
            self.running = Some(self.now.instant);
            self.record.started.get_or_insert(self.now.time);
            if let Some(last) = self.record.launches.last_mut() {
                last.running = Some(self.now.time);
            }
        }
        self.record.status.state = state;
        let message = Some(message).filter(|message| !message.is_empty());
        self.record.status.message = message.or(self.record.lost_output.clone());
        None
    }

    /// A backend knows a service only by its rank.
    fn name_services(&self, seen: &mut Seen) {
        let Some(job) = self.record.job.as_ref().filter(|job| job.has_services()) else {
            return;
        };
        let last = match &mut seen.progress {
            Progress::Failing(failure) | Progress::Ended(Outcome::Failed(failure)) => Some(failure),
            _ => None,
        };
        for failure in seen.restarted.iter_mut().chain(last) {
            if let Some(name) = failure.rank.and_then(|it| job.service_names().remove(&it)) {
                failure.message = format!("service `{name}`: {}", failure.message);
            }
        }
    }

    fn restart_clock(&mut self) {
        (self.queued, self.running, self.quiet) = (self.now.instant, None, None);
        if let Some(last) = self.record.launches.last_mut() {
            (last.queued, last.running) = (self.now.time, None);
        }
    }

    fn save_and_wait(&mut self) {
        self.actions.push(Action::Save { sync: true });
        match self.failed_polls {
            0 => self.poll(self.limit(), true),
            failures => self.poll(Some(self.now.instant + pause_after(failures)), false),
        }
    }

    fn poll(&mut self, until: Option<Instant>, on_change: bool) {
        let (signal, heeded) = (self.signals.next, self.signals.heeded);
        self.actions.push(Action::Poll(Wait {
            until,
            on_change,
            activity: self.activity_due().filter(|_| on_change),
            signal,
            heeded,
        }));
    }

    /// Speaks up when a call has failed as often as a caller who waited would have tried.
    fn warn_once(&mut self, failures: usize, doing: &str, error: &Error) {
        if failures == TRIES {
            let id = &self.record.status.id;
            self.warn(format!("cannot {doing} {id}; still trying: {error}"));
        }
    }

    fn warn(&mut self, message: String) {
        self.actions.push(Action::Warn(message));
    }
}

impl Now {
    fn instant_of(&self, time: SystemTime) -> Instant {
        let age = self.time.duration_since(time).unwrap_or_default();
        self.instant.checked_sub(age).unwrap_or(self.instant)
    }
}
