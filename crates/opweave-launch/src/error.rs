//! The one error of launching, sorted by what the caller can do about it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. It prints the whole cause, with any hint on a line of its own.
///
/// A job that ran and failed is not an error: that is its [`Status`](opweave_job::Status).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What the caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// Change the job or the settings: they are wrong, or ask for what the backend cannot honour.
    Invalid,
    /// Ask for less or look elsewhere: no queue can ever hold the job.
    NoQueue,
    /// Check the id or the name: there is no such job.
    NotFound,
    /// Get credentials or rights.
    Denied,
    /// Try again later: the backend cannot be reached, or is throttling.
    Unavailable,
    /// The backend would not start the job, and nothing is left of it.
    NeverStarted,
    /// The launch was cancelled, and nothing is left of it.
    Cancelled,
    /// Whoever was reading the job's output, such as `head`, has stopped.
    OutputClosed,
    /// Anything else, such as a full disk.
    #[serde(other)]
    Other,
}

impl Error {
    /// An error of `kind`. The message is in lower case and holds no secret.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self { kind, message }
    }

    /// An error of kind [`ErrorKind::Invalid`].
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An error of kind [`ErrorKind::Unavailable`].
    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// An error of kind [`ErrorKind::Other`].
    pub fn other(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Other, message)
    }

    /// The error of a launch that stopped because it was cancelled.
    pub fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the launch was cancelled")
    }

    /// Adds a line that says what to do.
    #[must_use]
    pub fn with_hint(mut self, hint: impl fmt::Display) -> Self {
        self.message = format!("{}\nhint: {hint}", self.message);
        self
    }

    /// What the caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<opweave_job::Error> for Error {
    fn from(error: opweave_job::Error) -> Self {
        Self::invalid(error)
    }
}

impl From<opweave_select::NoQueue> for Error {
    fn from(error: opweave_select::NoQueue) -> Self {
        Self::new(ErrorKind::NoQueue, error)
    }
}

impl From<opweave_store::Error> for Error {
    fn from(error: opweave_store::Error) -> Self {
        let kind = match error {
            opweave_store::Error::NotFound(_) => ErrorKind::NotFound,
            opweave_store::Error::Newer { .. } | opweave_store::Error::Damaged { .. } => {
                ErrorKind::Invalid
            }
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
