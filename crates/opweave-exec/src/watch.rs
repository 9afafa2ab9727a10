//! The reasons to stop waiting.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use opweave_meet::Meeting;

use crate::error::{Error, ErrorKind, Result};
use crate::job::Job;

/// How long a wait sleeps before it looks for a reason to stop. An idle rank wakes this often.
const SLICE: Duration = Duration::from_millis(25);

/// Lets a background thread see whether the job is over. The rank stays in the job while one exists.
#[derive(Clone, Debug)]
pub struct Watch(pub(crate) Arc<Meeting>);

impl Watch {
    /// Whether a rank has been lost.
    pub fn is_over(&self) -> bool {
        self.0.check().is_err()
    }
}

/// Says when one wait must end: the job is over, the user has interrupted, or time is up.
pub struct Cancel<'a> {
    job: &'a Job,
    run: u64,
    wait: Wait,
}

impl<'a> Cancel<'a> {
    pub(crate) fn new(job: &'a Job, run: u64, limits: Limits) -> Self {
        Self {
            job,
            run,
            wait: Wait::new(limits),
        }
    }

    /// Fails if the wait must end. Cheap enough to call in a polling loop.
    pub fn check(&self) -> Result<()> {
        self.wait.check(self.job, self.run)
    }

    pub(crate) fn slice(&self) -> Duration {
        self.wait.slice()
    }
}

impl fmt::Debug for Cancel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cancel").field(&self.wait.limits).finish()
    }
}

/// What, beside the end of the job, may end a wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) timeout: Option<Duration>,
    /// Only waits on the user's own threads are.
    pub(crate) interruptible: bool,
}

impl Limits {
    pub(crate) const NONE: Self = Self {
        timeout: None,
        interruptible: false,
    };

    /// For a wait on one of the user's threads.
    pub(crate) fn user(timeout: Option<Duration>) -> Self {
        Self {
            timeout,
            interruptible: true,
        }
    }
}

/// One wait, taken in slices.
pub(crate) struct Wait {
    limits: Limits,
    /// Without a timeout, a wait that ends within its first slice never reads the clock.
    started: Option<Instant>,
    next_interrupt_check: Cell<Option<Instant>>,
}

impl Wait {
    #[inline]
    pub(crate) fn new(limits: Limits) -> Self {
        let started = limits.timeout.map(|_| Instant::now());
        Self {
            limits,
            started,
            next_interrupt_check: Cell::new(None),
        }
    }

    /// How long to sleep before the next `check`.
    #[inline]
    pub(crate) fn slice(&self) -> Duration {
        match (self.limits.timeout, self.started) {
            (Some(timeout), Some(started)) => timeout.saturating_sub(started.elapsed()).min(SLICE),
            _ => SLICE,
        }
    }

    pub(crate) fn check(&self, job: &Job, run: u64) -> Result<()> {
        job.check()?;
        let now = Instant::now();
        if self.limits.interruptible
            && self
                .next_interrupt_check
                .get()
                .is_none_or(|next| next <= now)
        {
            self.next_interrupt_check.set(Some(now + SLICE / 2));
            if job.interrupted() {
                return Err(Error::new(
                    ErrorKind::Interrupted,
                    "the wait was interrupted",
                ));
            }
        }
        match self.limits.timeout {
            Some(timeout) if self.slice().is_zero() => {
                let (timeout, report) = (humantime::format_duration(timeout), job.report(run));
                job.check()?;
                Err(Error::new(
                    ErrorKind::Timeout,
                    format_args!("still waiting after {timeout}:{report}"),
                ))
            }
            _ => Ok(()),
        }
    }
}
