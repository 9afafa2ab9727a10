//! Following a job that another machine supervises, and so may launch again.

use std::time::Duration;

use opweave_job::State;
use opweave_store::{Launched, Restarted};

use super::ending::restart_warning;
use super::{Action, Signals, Supervision};

/// How long after the end of a launch the next one is waited for. The other machine may be gone.
const PATIENCE: Duration = Duration::from_secs(60);
const SEEK_INTERVAL: Duration = Duration::from_secs(2);

/// What the backend has after the launch that has ended.
#[derive(Debug)]
pub(crate) enum Sought {
    Newer(Box<Launched>),
    /// Nothing so far, but the job has a restart left, or the backend did not answer.
    NotYet,
    Nothing,
}

impl Supervision {
    pub(super) fn sought(&mut self, sought: Sought) {
        let Some((mut ended, overdue)) = self.ending.take() else {
            return;
        };
        let since = *self.record.ended.get_or_insert(self.now.time);
        let is_late = self.now.time.duration_since(since).unwrap_or_default() >= PATIENCE;
        let why = ended.message.clone().unwrap_or(ended.state.to_string());
        match sought {
            Sought::Newer(launched) => {
                if launched.attempt > ended.attempt {
                    self.warn(restart_warning(&ended));
                    self.record.attempts.push(Restarted::new(ended, false));
                }
                let status = &mut self.record.status;
                (status.state, status.attempt) = (State::Queued, launched.attempt);
                (status.message, self.record.ended) = (None, None);
                self.record.launches.push(*launched);
                self.restart_clock();
                self.signals = Signals::default();
                self.actions.push(Action::Save { sync: true });
                self.poll(Some(self.now.instant), false);
            }
            Sought::NotYet if self.now.cancel.is_none() && !is_late => {
                let message = format!("{why}; the machine that launched the job may restart it");
                let status = &mut self.record.status;
                (status.state, status.message) = (State::Queued, Some(message));
                self.ending = Some((ended, overdue));
                self.actions.push(Action::Save { sync: true });
                self.poll(Some(self.now.instant + SEEK_INTERVAL), false);
            }
            Sought::NotYet => {
                let note = "the machine that launched the job has not restarted it so far";
                ended.message = Some(format!("{why}; {note}"));
                self.finish(ended);
            }
            Sought::Nothing => self.finish(ended),
        }
    }
}
