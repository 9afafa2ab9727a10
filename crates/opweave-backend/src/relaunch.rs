//! What another machine needs to know to follow a job across its launches.

use opweave_job::{Reason, Status};
use serde::{Deserialize, Serialize};

use crate::{Attempt, Failure, Restarts};

/// Tells another machine after which ends of a launch its supervisor makes another. It is stored on
/// the backend, so every later release must read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relaunch {
    left: Restarts,
    has_timeout: bool,
    has_stall_timeout: bool,
}

impl Relaunch {
    /// `None` if the job has no restarts left.
    pub fn of(attempt: &Attempt) -> Option<Self> {
        let (job, left) = (attempt.job(), attempt.restarts());
        (left.total() > 0).then_some(Self {
            left,
            has_timeout: job.timeout.is_some(),
            has_stall_timeout: job.stall_timeout.is_some(),
        })
    }

    /// Whether one may follow the end in `status`, once the backend itself has `restarted` these.
    pub fn may_follow(&self, restarted: &[Failure], status: &Status) -> bool {
        let counted = restarted.iter().filter(|it| !it.is_free);
        let left = counted.fold(self.left, |left, it| {
            left.after(it.reason, it.exit_code).unwrap_or(left)
        });
        let restarts = |reason| left.after(reason, status.exit_code).is_some();
        match status.reason {
            Some(reason) => restarts(reason),
            // Only the supervisor knows why it has stopped a launch. To others, that is cancelled.
            None => {
                self.has_timeout && restarts(Reason::TimedOut)
                    || self.has_stall_timeout && restarts(Reason::Stalled)
            }
        }
    }
}
