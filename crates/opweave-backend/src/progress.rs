//! What a backend sees when it polls an attempt.

use std::fmt::Display;

use opweave_job::{JobId, Reason, State, Status};
use serde::{Deserialize, Serialize};

/// Where an attempt stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Waiting for resources, for the backend's own reason, which may be empty.
    Queued(String),
    /// Placed, and being set up as the text says. Some replica has yet to start.
    Starting(String),
    /// Every replica has started, and none has failed.
    Running,
    /// It cannot succeed any more, but some of it is still there: a replica has failed, or one can
    /// never start. It will be terminated, and the first such failure is kept as the cause.
    Failing(Failure),
    /// The gang has succeeded, and so has the attempt, but some service is still there. It will be
    /// terminated.
    Finishing,
    /// Nothing of it runs or waits any more.
    Ended(Outcome),
}

/// How an attempt ended. After [`Run::terminate`](crate::Run::terminate) any of these will do,
/// since the reason for stopping it takes their place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Outcome {
    /// Every replica succeeded.
    Succeeded,
    /// The first thing that went wrong, not what followed from it.
    Failed(Failure),
    /// Somebody stopped it.
    Cancelled,
}

/// The cause of a failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failure {
    /// Its kind.
    pub reason: Reason,
    /// The worker, where that is known.
    pub rank: Option<u32>,
    /// The worker's code, or 128 plus its signal.
    pub exit_code: Option<i32>,
    /// The whole cause in words, naming a worker as `rank N` and quoting the backend.
    pub message: String,
    /// Whether only its queue stood in its way, so that it moves to another if it may.
    #[serde(skip)]
    pub of_queue: bool,
    /// Whether the backend has restarted it without using up `retries` or `requeue`.
    #[serde(skip)]
    pub is_free: bool,
}

/// How a replica's process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// It exited with this code.
    Code(i32),
    /// This signal ended it.
    Signal(i32),
}

/// How much of a result file's message is kept.
const MAX_RESULT_CHARS: usize = 1_000;

impl Exit {
    /// From a status as a shell or a container's runtime gives it, where 129 to 159 stand for
    /// signals 1 to 31.
    pub fn from_status(status: i32) -> Self {
        match status {
            129..=159 => Self::Signal(status - 128),
            code => Self::Code(code),
        }
    }
}

impl Progress {
    /// The status of a job whose first attempt stands so, for
    /// [`Launcher::list`](crate::Launcher::list).
    pub fn status(self, id: JobId, name: impl Into<String>) -> Status {
        let mut status = Status::new(id, name, State::Running);
        let (state, message) = match self {
            Self::Queued(why) => (State::Queued, why),
            Self::Starting(what) => (State::Starting, what),
            Self::Running | Self::Finishing => return status,
            Self::Failing(failure) => (State::Running, failure.message),
            Self::Ended(outcome) => return outcome.ending(status),
        };
        status.state = state;
        status.message = Some(message).filter(|message| !message.is_empty());
        status
    }
}

impl Outcome {
    /// `status`, ended in this way.
    pub fn ending(self, mut status: Status) -> Status {
        status.message = None;
        match self {
            Self::Succeeded => (status.state, status.exit_code) = (State::Succeeded, Some(0)),
            Self::Cancelled => status.state = State::Cancelled,
            Self::Failed(failure) => {
                status.state = State::Failed;
                status.reason = Some(failure.reason);
                status.exit_code = failure.exit_code;
                status.failed_rank = failure.rank;
                status.message = Some(failure.message);
            }
        }
        status
    }
}

impl Failure {
    /// A failure of no replica in particular.
    pub fn new(reason: Reason, message: impl Display) -> Self {
        let message = message.to_string();
        Self {
            reason,
            rank: None,
            exit_code: None,
            message,
            of_queue: false,
            is_free: false,
        }
    }

    /// A failure whose message is "rank N" and then `what`.
    pub fn of_rank(rank: u32, reason: Reason, what: impl Display) -> Self {
        Self::new(reason, format_args!("rank {rank} {what}")).rank(rank)
    }

    /// Names the worker.
    #[must_use]
    pub fn rank(mut self, rank: u32) -> Self {
        self.rank = Some(rank);
        self
    }

    /// Sets the worker's code.
    #[must_use]
    pub fn exit_code(mut self, code: i32) -> Self {
        self.exit_code = Some(code);
        self
    }

    /// Says whether only its queue stood in its way.
    #[must_use]
    pub fn of_queue(mut self, of_queue: bool) -> Self {
        self.of_queue = of_queue;
        self
    }

    /// The failure of a replica that ended by itself, or `None` if it succeeded.
    ///
    /// `result` is what its result file holds, or nothing. `CODE` or `CODE message` there beats the
    /// exit status. So do not pass it for a replica that the backend killed.
    pub fn of_replica(rank: u32, exit: Exit, result: &[u8]) -> Option<Self> {
        let failure =
            |reason, code, what: String| Some(Self::of_rank(rank, reason, what).exit_code(code));
        match (parse_result(result), exit) {
            (Some((0, _)), _) | (None, Exit::Code(0)) => None,
            (Some((code, text)), _) if text.is_empty() => {
                failure(Reason::Exited, code, format!("reported {code}"))
            }
            (Some((code, text)), _) => {
                failure(Reason::Exited, code, format!("reported {code}: {text}"))
            }
            (None, Exit::Code(code)) => {
                failure(Reason::Exited, code, format!("exited with {code}"))
            }
            (None, Exit::Signal(signal)) => {
                let what = format!("was killed by signal {signal}{}", signal_name(signal));
                failure(Reason::Signalled, signal.saturating_add(128), what)
            }
        }
    }
}

fn parse_result(result: &[u8]) -> Option<(i32, String)> {
    let (text, ..) = encoding_rs::UTF_8.decode(result);
    let text = text.trim();
    let (code, message) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    // The message is shown on one line of a terminal.
    let message = message.trim_start().chars().take(MAX_RESULT_CHARS);
    let message = message.map(|c| if c.is_control() { ' ' } else { c });
    Some((code.parse().ok()?, message.collect()))
}

/// Linux's names, since that is where workers run.
fn signal_name(signal: i32) -> &'static str {
    match signal {
        1 => " (SIGHUP)",
        2 => " (SIGINT)",
        3 => " (SIGQUIT)",
        4 => " (SIGILL)",
        6 => " (SIGABRT)",
        7 => " (SIGBUS)",
        8 => " (SIGFPE)",
        9 => " (SIGKILL)",
        11 => " (SIGSEGV)",
        13 => " (SIGPIPE)",
        15 => " (SIGTERM)",
        _ => "",
    }
}
