//! Which ends of an attempt lead to another. The start-up programs that restart a job by themselves
//! follow the same rule.

use opweave_job::{JobSpec, Reason};
use serde::{Deserialize, Serialize};

/// The restarts that a job has left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restarts {
    /// After any failure but a time limit.
    pub retries: u32,
    /// After a preemption, a lost host or a time limit. These are used up first.
    pub requeue: u32,
}

impl Restarts {
    /// Those of a job that has had none.
    pub fn of(job: &JobSpec) -> Self {
        Self {
            retries: job.retries.unwrap_or(0),
            requeue: job.requeue.unwrap_or(0),
        }
    }

    /// Both kinds together.
    pub fn total(self) -> u32 {
        self.retries.saturating_add(self.requeue)
    }

    /// What is left once an attempt that ended so is restarted, or `None` if it may not be.
    pub fn after(mut self, reason: Reason, exit_code: Option<i32>) -> Option<Self> {
        let count = match reason {
            Reason::Preempted | Reason::Lost | Reason::TimedOut if self.requeue > 0 => {
                &mut self.requeue
            }
            Reason::TimedOut | Reason::NeverStarted => return None,
            // A shell's codes for a command that cannot be run.
            Reason::Exited if matches!(exit_code, Some(126 | 127)) => return None,
            _ => &mut self.retries,
        };
        *count = count.checked_sub(1)?;
        Some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interruption_uses_up_requeue_before_retries() {
        let after = |retries, requeue, reason, code| {
            let left = Restarts { retries, requeue }.after(reason, code);
            left.map(|it| (it.retries, it.requeue))
        };
        assert_eq!(after(1, 1, Reason::Preempted, None), Some((1, 0)));
        assert_eq!(after(1, 0, Reason::Lost, None), Some((0, 0)));
        assert_eq!(after(1, 1, Reason::TimedOut, None), Some((1, 0)));
        assert_eq!(after(1, 0, Reason::TimedOut, None), None);
        assert_eq!(after(1, 1, Reason::Stalled, None), Some((0, 1)));
        assert_eq!(after(0, 1, Reason::Exited, Some(1)), None);
        assert_eq!(after(1, 1, Reason::Exited, Some(127)), None);
        assert_eq!(after(1, 1, Reason::NeverStarted, None), None);
    }
}
