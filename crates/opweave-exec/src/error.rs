//! Why a run, or one execution of it, failed.

use std::fmt::{self, Display};
use std::sync::Arc;

/// Any error. This is what a task returns, so `?` works on everything.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a message that is complete by itself.
#[derive(Clone)]
pub struct Error(Arc<Details>);

/// The kinds of [`Error`], by what can be done next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an argument is missing or makes no sense. Nothing has happened.
    Usage,
    /// The ranks did not meet in time, or this process was refused.
    Join,
    /// The ranks disagree on the plan or on how to run it. The job can still run another.
    Mismatch,
    /// A task returned an error or panicked. Only that execution has failed.
    Task,
    /// A value did not fit in the memory that may be used for it. Only that execution has failed.
    Limit,
    /// A wait has lasted too long. It can be taken up again.
    Timeout,
    /// A wait was interrupted. It can be taken up again.
    Interrupted,
    /// The run has been closed, here or by a rank that was waited for.
    Closed,
    /// A rank was lost, a transport broke, or ranks wait for each other in different plans. The job
    /// is over, on every rank.
    Lost,
}

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    rank: Option<usize>,
    /// The task and its actor.
    origin: Option<(String, String)>,
    cause: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of a transport's own making.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = message.to_string();
        Self(Arc::new(Details {
            kind,
            message,
            rank: None,
            origin: None,
            cause: None,
        }))
    }

    /// The kind of error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank at fault, where there is one.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// The task that failed.
    pub fn task(&self) -> Option<&str> {
        self.0.origin.as_ref().map(|(task, _)| task.as_str())
    }

    /// The actor whose task failed.
    pub fn actor(&self) -> Option<&str> {
        self.0.origin.as_ref().map(|(_, actor)| actor.as_str())
    }

    /// The very error that the task returned, if it has not had to travel between actors.
    /// Its text is part of this error's message everywhere.
    pub fn task_error(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        self.0.cause.as_deref()
    }

    pub(crate) fn usage(message: impl Display) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    pub(crate) fn at_rank(mut self, rank: usize) -> Self {
        Arc::make_mut(&mut self.0).rank = Some(rank);
        self
    }

    pub(crate) fn in_task(mut self, task: &str, actor: &str) -> Self {
        Arc::make_mut(&mut self.0).origin = Some((task.to_owned(), actor.to_owned()));
        self
    }

    pub(crate) fn caused_by(mut self, cause: BoxError) -> Self {
        Arc::make_mut(&mut self.0).cause = Some(cause.into());
        self
    }

    /// Whether this ends only a wait, which can be taken up again.
    pub(crate) fn is_pause(&self) -> bool {
        matches!(self.kind(), ErrorKind::Timeout | ErrorKind::Interrupted)
    }
}

#[doc(hidden)]
impl From<opweave_meet::Error> for Error {
    fn from(error: opweave_meet::Error) -> Self {
        use opweave_meet::ErrorKind as Meet;
        let kind = match error.kind() {
            Meet::Usage => ErrorKind::Usage,
            Meet::Interrupted => ErrorKind::Interrupted,
            Meet::Left => ErrorKind::Closed,
            Meet::Lost => ErrorKind::Lost,
            _ => ErrorKind::Join,
        };
        let ours = Self::new(kind, &error);
        match error.rank() {
            Some(rank) => ours.at_rank(rank),
            None => ours,
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// A `main` that returns this error prints it through `Debug`, so that has to read well too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

/// An error and its sources, each told once.
pub(crate) fn with_sources(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |source| source.source()) {
        let source = source.to_string();
        if !text.contains(&source) {
            text = format!("{text}: {source}");
        }
    }
    text
}
