//! The attempts that one batch script has made. `restart.sh` decides on them.

use std::io;
use std::time::Duration;

use opweave_backend::{Failure, Restarts};
use opweave_job::Reason;

use crate::folder::{Cause, Folder, Label, Notes};

/// What a job's folder says.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct History {
    pub(crate) label: Option<Label>,
    /// How each attempt before the current one ended.
    pub(crate) restarted: Vec<Failure>,
    /// The current attempt's.
    pub(crate) notes: Notes,
}

impl History {
    /// Reads on from what is known.
    pub(crate) fn updated(mut self, folder: &Folder) -> io::Result<Self> {
        folder.refresh();
        self.label = self.label.or_else(|| folder.label());
        loop {
            self.notes = folder.after(self.restarted.len()).notes()?;
            if !self.notes.is_restarted {
                return Ok(self);
            }
            let reason = self.notes.reason.as_deref().unwrap_or_default();
            self.restarted.push(self.failure(reason));
        }
    }

    pub(crate) fn attempt(&self) -> Option<u32> {
        let restarts = u32::try_from(self.restarted.len()).ok()?;
        self.label.as_ref()?.attempt.checked_add(restarts)
    }

    pub(crate) fn restarts_left(&self) -> Restarts {
        let all = self.label.as_ref().and_then(|label| label.restarts);
        let paid = self.restarted.iter().filter(|it| !it.is_free);
        paid.fold(all.unwrap_or_default(), |left, it| {
            left.after(it.reason, None).unwrap_or(left)
        })
    }

    /// The failure of the current attempt, from the script's word for it.
    pub(crate) fn failure(&self, reason: &str) -> Failure {
        let label = self.label.as_ref();
        let mut failure = match (reason, &self.notes.cause) {
            ("preempted", _) => Failure::new(Reason::Preempted, "Slurm preempted the job"),
            ("requeued", _) => Failure::new(Reason::Preempted, "the job was requeued on request"),
            ("lost", _) => Failure::new(Reason::Lost, "one of the job's nodes failed"),
            ("timeout", _) => Failure::new(Reason::TimedOut, "ran past its timeout"),
            ("limit" | "cut", _) => {
                Failure::new(Reason::TimedOut, "ran past its time limit on Slurm")
            }
            (_, Some(Cause::Stall(note))) => {
                let limit = label.and_then(|label| label.stall_timeout);
                Failure::stalled(limit.unwrap_or(Duration::ZERO), note)
            }
            ("memory", Some(Cause::Task(task))) => {
                Failure::of_rank(task.rank, Reason::OutOfMemory, "ran out of memory")
                    .exit_code(task.status)
            }
            ("memory", _) => Failure::new(Reason::OutOfMemory, "the job ran out of memory"),
            (_, Some(Cause::Task(task))) => task.failure(),
            _ => Failure::new(Reason::Signalled, "one of the job's tasks was killed"),
        };
        failure.is_free = matches!(reason, "requeued" | "cut");
        failure
    }
}
