//! Why ranks could not meet, or stay in touch.

use std::fmt;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// What went wrong, in a message that is complete by itself.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    rank: Option<usize>,
    message: String,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an argument is missing or makes no sense.
    Usage,
    /// The job would not admit this process.
    Refused,
    /// Some ranks did not come in time.
    Timeout,
    /// The caller gave up waiting.
    Interrupted,
    /// A rank died, was cut off or gave the job up. The job is over.
    Lost,
    /// The rank that was waited for has left in good order.
    Left,
    /// The operating system refused a socket or a thread.
    System,
}

impl Error {
    /// The kind of error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The rank that was lost or has left.
    pub fn rank(&self) -> Option<usize> {
        self.rank
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let (rank, message) = (None, message.to_string());
        Self {
            kind,
            rank,
            message,
        }
    }

    pub(crate) fn lost(rank: usize, message: impl fmt::Display) -> Self {
        let rank = Some(rank);
        Self {
            rank,
            ..Self::new(ErrorKind::Lost, message)
        }
    }

    pub(crate) fn left(rank: usize) -> Self {
        let error = Self::new(
            ErrorKind::Left,
            format_args!("rank {rank} has left the job"),
        );
        Self {
            rank: Some(rank),
            ..error
        }
    }

    pub(crate) fn system(doing: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::System, format_args!("cannot {doing}: {cause}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
