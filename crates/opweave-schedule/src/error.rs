//! Why there is no plan.

/// Why a graph or a schedule gives no plan. The wording may improve between releases; match on
/// [`kind`](Self::kind).
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What is wrong. Every kind but [`BadInput`](Self::BadInput) means that the input was
/// understood, and the answer is no.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The input is not well formed: an unknown key or name, a newer version, a limit passed.
    BadInput,
    /// Tasks of the graph wait for each other in a circle.
    Cycle,
    /// A task is computed twice, never, by the wrong actor, or before what it needs.
    Compute,
    /// A write or a read is missing, doubled, needless or too early.
    Transfer,
    /// The two ends of an NCCL link disagree on which value comes next.
    Mismatch,
    /// Actors wait for each other for ever.
    Hang,
    /// An actor holds more memory than the limit.
    Memory,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    pub(crate) fn with_hint(mut self, hint: &str) -> Self {
        self.message = format!("{}\nhint: {hint}", self.message);
        self
    }

    /// What is wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<opweave_graph::Error> for Error {
    fn from(error: opweave_graph::Error) -> Self {
        Self::new(ErrorKind::BadInput, error.to_string())
    }
}

impl From<opweave_text::Error> for Error {
    fn from(error: opweave_text::Error) -> Self {
        Self::new(ErrorKind::BadInput, error.to_string())
    }
}
