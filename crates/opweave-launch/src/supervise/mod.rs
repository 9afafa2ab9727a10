//! Supervision, the same for every backend: watch the current launch, stop it when there is a
//! reason to, and once the backend confirms its end, launch again or write the outcome.
//!
//! Only the holder of the job's lease does this, and it keeps all that a successor would need in
//! the record.

mod ending;
mod start;
mod stop;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use opweave_job::{Reason, State};
use opweave_store::{Lease, Record};
use tokio::time::{Instant, sleep, sleep_until};

pub(crate) use self::start::attempt;
use self::stop::Signals;
use crate::backend::{Failure, Outcome, Progress, Run};
use crate::job::Job;
use crate::{Error, ErrorKind, Result};

/// The pause after a failed call, which doubles while calls go on failing.
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// How many times a call is made for a caller who is waiting for its answer.
const TRIES: u32 = 4;

/// How long stopping waits for a last poll, which may show that the job has ended by itself.
const LAST_POLL: Duration = Duration::from_secs(2);

pub(crate) struct Supervisor {
    job: Arc<Job>,
    lease: Lease,
    record: Record,
    saved: Record,
    /// When the current launch began to wait, and to run.
    queued: Instant,
    running: Option<Instant>,
    signals: Signals,
    /// Whether this process has seen the current launch in good health. A failure from while nobody
    /// was attached is not retried, since `status` may already have reported it.
    attended: bool,
}

impl Supervisor {
    pub(crate) fn new(job: Arc<Job>, lease: Lease, record: Record) -> Self {
        let last = record.launches.last();
        Self {
            queued: last.map_or_else(Instant::now, |last| instant_of(last.queued)),
            running: last.and_then(|last| last.running).map(instant_of),
            signals: record
                .stopping
                .as_ref()
                .map(Signals::resume)
                .unwrap_or_default(),
            attended: false,
            saved: record.clone(),
            job,
            lease,
            record,
        }
    }

    /// Runs until the job has its outcome.
    pub(crate) async fn supervise(&mut self) -> Result<()> {
        while !self.record.status.state.is_final() {
            let outcome = match self.current_run().await? {
                Some(run) => self.watch(run.as_ref()).await,
                None => never_handed_over(),
            };
            self.conclude(outcome).await;
        }
        Ok(())
    }

    /// Looks once. This stops a gang that has failed, but enforces no limit and launches nothing.
    pub(crate) async fn glance(mut self) -> Result<()> {
        let Some(run) = self.current_run().await? else {
            self.conclude(never_handed_over()).await;
            return Ok(());
        };
        match self.observe(insist(|| run.poll()).await?, run.as_ref()) {
            Some(outcome) => self.conclude(outcome).await,
            None => self.signal(run.as_ref()).await,
        }
        self.save();
        Ok(())
    }

    /// Deletes a job that has ended, and all that is left of it.
    pub(crate) async fn remove(self) -> Result<()> {
        self.job.remove(self.lease, &self.record).await
    }

    /// `None` if the last supervisor was killed before the backend had the job.
    async fn current_run(&mut self) -> Result<Option<Arc<dyn Run>>> {
        let Some(last) = self.record.launches.last_mut().filter(|last| !last.removed) else {
            return Ok(None);
        };
        match insist(|| self.job.run(last)).await {
            Ok(run) => {
                last.locator.get_or_insert_with(|| run.locator().0);
                Ok(Some(run))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                last.removed = true;
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Polls until the backend says that the launch has ended.
    async fn watch(&mut self, run: &dyn Run) -> Outcome {
        let mut failures = 0;
        loop {
            let asked = Instant::now();
            let polled = tokio::select! {
                biased;
                polled = run.poll() => Some(polled),
                () = async { self.signal_due().await; sleep(LAST_POLL).await } => None,
            };
            match polled {
                Some(Ok(progress)) => {
                    failures = 0;
                    let healthy = !matches!(progress, Progress::Failing(_));
                    if let Some(outcome) = self.observe(progress, run) {
                        return outcome;
                    }
                    self.attended |= healthy && self.record.stopping.is_none();
                    // Only on a fresh answer: while calls fail, the job may have started or ended.
                    if self.limit().is_some_and(|limit| asked >= limit) {
                        self.stop_at_limit();
                    }
                }
                Some(Err(error)) => {
                    failures += 1;
                    if failures == TRIES {
                        self.warn(format_args!(
                            "cannot get the status of {}; still trying: {error}",
                            self.job.id
                        ));
                    }
                }
                None => {}
            }
            // Signals go first, since writing the record waits for the disk.
            self.signal(run).await;
            self.save();
            if failures > 0 {
                tokio::select! {
                    () = sleep(backoff(failures)) => {}
                    () = self.signal_due() => {}
                }
            } else {
                tokio::select! {
                    () = run.changed() => {}
                    () = until(self.limit()) => {}
                    () = self.signal_due() => {}
                }
            }
        }
    }

    /// Takes in one answer of the backend, and returns the outcome if that is what it is.
    fn observe(&mut self, progress: Progress, run: &dyn Run) -> Option<Outcome> {
        if let Some(attempt) = run
            .attempt()
            .filter(|&attempt| attempt > self.record.status.attempt)
        {
            self.record.status.attempt = attempt;
            self.restart_clock();
        }
        let (state, message) = match progress {
            Progress::Ended(outcome) => return Some(outcome),
            _ if self.record.stopping.is_some() => return None,
            Progress::Failing(failure) => {
                if failure.reason != Reason::NeverStarted {
                    self.record.status.state = State::Running;
                }
                self.begin_stop(Outcome::Failed(failure), false, self.job.grace());
                return None;
            }
            Progress::Queued(why) => (State::Queued, why),
            Progress::Starting(what) => (State::Starting, what),
            Progress::Running => (State::Running, String::new()),
        };
        if state == State::Running && self.running.is_none() {
            self.running = Some(Instant::now());
            if let Some(last) = self.record.launches.last_mut() {
                last.running = Some(SystemTime::now());
            }
        }
        self.record.status.state = state;
        self.record.status.message = Some(message).filter(|message| !message.is_empty());
        None
    }

    fn restart_clock(&mut self) {
        (self.queued, self.running) = (Instant::now(), None);
        if let Some(last) = self.record.launches.last_mut() {
            (last.queued, last.running) = (SystemTime::now(), None);
        }
    }

    /// When the current launch has run, or waited, for too long.
    fn limit(&self) -> Option<Instant> {
        let spec = self
            .job
            .spec
            .as_ref()
            .filter(|_| self.record.stopping.is_none())?;
        match self.running {
            Some(running) => running.checked_add(spec.timeout?),
            None => self.queued.checked_add(spec.pending_timeout?),
        }
    }

    fn stop_at_limit(&mut self) {
        let Some(spec) = self.job.spec.clone() else {
            return;
        };
        let time = |limit: Option<Duration>| humantime::format_duration(limit.unwrap_or_default());
        let overdue = self.running.is_none();
        let failure = if overdue {
            let why = self
                .record
                .status
                .message
                .as_ref()
                .map(|why| format!(": {why}"));
            let message = format!(
                "did not start within its pending_timeout of {}{}",
                time(spec.pending_timeout),
                why.unwrap_or_default()
            );
            Failure::new(Reason::NeverStarted, message)
        } else {
            Failure::new(
                Reason::TimedOut,
                format_args!("ran past its timeout of {}", time(spec.timeout)),
            )
        };
        self.begin_stop(Outcome::Failed(failure), overdue, spec.grace_or_default());
    }

    /// Shows the record to handles, and to other processes. A full disk does not end supervision.
    fn save(&mut self) {
        self.save_synced(true);
    }

    fn save_synced(&mut self, sync: bool) {
        if self.record == self.saved {
            return;
        }
        let written = match sync {
            true => self.lease.write(&self.record),
            false => self.lease.write_unsynced(&self.record),
        };
        if let Err(error) = written {
            self.warn(error);
        }
        self.job.publish(&self.record);
        self.saved = self.record.clone();
    }

    fn warn(&self, message: impl std::fmt::Display) {
        self.job.launchers.notices.warn(message);
    }
}

fn never_handed_over() -> Outcome {
    let message = "the process that was launching it ended before the backend had it";
    Outcome::Failed(Failure::new(Reason::Lost, message))
}

/// Makes a call again, a few times, while the backend is unavailable.
pub(crate) async fn insist<T, F>(mut call: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T, Error>>,
{
    for failures in 1..TRIES {
        match call().await {
            Err(error) if error.kind() == ErrorKind::Unavailable => {}
            outcome => return outcome,
        }
        sleep(backoff(failures)).await;
    }
    call().await
}

fn backoff(failures: u32) -> Duration {
    let doublings = 2u32.saturating_pow(failures.saturating_sub(1));
    FIRST_BACKOFF.saturating_mul(doublings).min(MAX_BACKOFF)
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// Records hold the time of day, but limits run on a clock that cannot be set.
fn instant_of(time: SystemTime) -> Instant {
    let now = Instant::now();
    now.checked_sub(time.elapsed().unwrap_or_default())
        .unwrap_or(now)
}
