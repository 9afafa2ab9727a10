//! Noticing that a running attempt shows no progress.
//!
//! The times of its signs of life are another host's, so all that counts is whether they change.

use std::time::{Duration, SystemTime};

use opweave_backend::{Activity, Outcome};
use tokio::time::Instant;

use super::{Supervision, grace};
use crate::Result;

/// A sign of life may take so long to show.
const DELAY: Duration = Duration::from_secs(2);
/// The workers' activity is asked for so many times in a `stall_timeout`, within these bounds.
const LOOKS: u32 = 8;
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(120)];

pub(super) struct Quiet {
    /// The latest sign of life, and when it was first seen.
    last: Option<SystemTime>,
    since: Instant,
    looked: Instant,
    failures: usize,
}

impl Supervision {
    fn stall_timeout(&self) -> Option<Duration> {
        let is_watched = self.record.stopping.is_none() && !self.native.stall_timeout;
        let job = self.running.and(self.record.job.as_ref())?;
        job.stall_timeout.filter(|_| is_watched)
    }

    pub(super) fn activity_due(&self) -> Option<Instant> {
        let pause = (self.stall_timeout()? / LOOKS).clamp(PAUSES[0], PAUSES[1]);
        let looked = self.quiet.as_ref().map(|quiet| quiet.looked);
        Some(looked.map_or(self.now.instant, |looked| looked + pause))
    }

    pub(super) fn stop_if_stalled(&mut self, activity: Result<Activity>, asked: Instant) {
        let (Some(limit), now) = (self.stall_timeout(), self.now.instant) else {
            return;
        };
        let quiet = self.quiet.get_or_insert(Quiet {
            last: None,
            since: now,
            looked: now,
            failures: 0,
        });
        quiet.looked = now;
        match activity {
            Ok(activity) if activity.last() > quiet.last => {
                (quiet.last, quiet.since) = (activity.last(), now);
            }
            Ok(activity) if asked.saturating_duration_since(quiet.since) >= limit + DELAY => {
                let failure = Outcome::Failed(activity.stall(limit));
                self.begin_stop(failure, false, grace(&self.record));
            }
            Ok(_) => {}
            Err(error) => {
                quiet.failures += 1;
                let failures = quiet.failures;
                self.warn_once(failures, "see the progress of", &error);
            }
        }
    }
}
