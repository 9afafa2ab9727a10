//! Where a job stands, and how it ended.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::JobId;

/// What is known of a job. Once [`State::is_final`], it never changes again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The job.
    pub id: JobId,
    /// Its name.
    pub name: String,
    /// The queue of the current attempt, where one was chosen.
    pub queue: Option<String>,
    /// The current attempt, counted from 1.
    pub attempt: u32,
    /// Where it stands.
    pub state: State,
    /// Why it failed, if it did.
    pub reason: Option<Reason>,
    /// 0 after success. After a failure, the code of the worker that failed first, or 128 plus
    /// its signal, where it has one.
    pub exit_code: Option<i32>,
    /// The worker that failed first, where that is known.
    pub failed_rank: Option<u32>,
    /// Why it waits, or how it ended, in words.
    pub message: Option<String>,
    /// The workers' copy of the job's `code`, where that outlasts the job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<PathBuf>,
}

/// The stages of a job's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum State {
    /// Waiting for resources.
    Queued,
    /// Placed, and being set up.
    Starting,
    /// Its replicas have started, and some have not ended.
    Running,
    /// Every replica succeeded.
    Succeeded,
    /// It ended for a [`Reason`].
    Failed,
    /// It was stopped on request, and the backend has confirmed that.
    Cancelled,
}

/// Why a job failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Reason {
    /// A replica exited with a code other than 0.
    Exited,
    /// A signal ended a replica.
    Signalled,
    /// A replica was killed for lack of memory.
    OutOfMemory,
    /// The backend took a replica's host away.
    Preempted,
    /// It ran past its `timeout`.
    TimedOut,
    /// It could not start, or waited past its `pending_timeout`.
    NeverStarted,
    /// It is gone, and nothing says how it ended.
    Lost,
    /// It showed no progress for its `stall_timeout`.
    Stalled,
}

impl Status {
    /// The first attempt of a job, in `state`.
    pub fn new(id: JobId, name: impl Into<String>, state: State) -> Self {
        Self {
            id,
            name: name.into(),
            queue: None,
            attempt: 1,
            state,
            reason: None,
            exit_code: None,
            failed_rank: None,
            message: None,
            folder: None,
        }
    }

    /// The exit code of a command that waited for the job, or `None` while it has not ended: 0, the
    /// code of the worker that failed first, 124 for a timeout, 130 if cancelled, and otherwise 1.
    pub fn process_exit_code(&self) -> Option<u8> {
        let of_replica = self.exit_code.and_then(|code| u8::try_from(code).ok());
        match (self.state, self.reason) {
            (State::Queued | State::Starting | State::Running, _) => None,
            (State::Succeeded, _) => Some(0),
            (State::Cancelled, _) => Some(130),
            (State::Failed, Some(Reason::TimedOut)) => Some(124),
            (State::Failed, Some(Reason::NeverStarted)) => Some(1),
            (State::Failed, _) => Some(of_replica.filter(|&code| code != 0).unwrap_or(1)),
        }
    }

    /// The status as NVFlare's launchers report it: success 0, execution error 1, aborted 9, never
    /// started 101, and 127 while there is no outcome yet.
    pub fn nvflare_return_code(&self) -> u8 {
        match (self.state, self.reason) {
            (State::Queued | State::Starting | State::Running, _) => 127,
            (State::Succeeded, _) => 0,
            (State::Cancelled, _) => 9,
            (State::Failed, Some(Reason::NeverStarted)) => 101,
            (State::Failed, _) => 1,
        }
    }
}

/// One line, such as `local://train-7f3k2 failed: rank 2 exited with 3`.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.id, self.state)?;
        if self.attempt > 1 {
            write!(f, " (attempt {})", self.attempt)?;
        }
        match &self.message {
            Some(message) => write!(f, ": {message}"),
            None => Ok(()),
        }
    }
}

impl State {
    /// Whether the job has ended.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

/// From the word that it prints as.
impl std::str::FromStr for State {
    type Err = crate::Error;

    fn from_str(word: &str) -> Result<Self, crate::Error> {
        serde_json::from_value(word.to_lowercase().into()).map_err(|_| {
            crate::Error::new(
                "the states are queued, starting, running, succeeded, failed and cancelled",
            )
        })
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
