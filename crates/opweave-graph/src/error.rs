//! Why a graph is not well formed.

use opweave_text::Source;

/// A graph or graph file that is not well formed: always bad input, never "the answer is no".
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    /// The text to look for in the file, to give a line number.
    needle: Option<String>,
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            needle: None,
        }
    }

    pub(crate) fn at(needle: &str, message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            needle: Some(needle.to_owned()),
        }
    }

    /// `message` says that `name` is unknown; adds the known name that was probably meant.
    pub(crate) fn unknown<'a>(
        name: &str,
        message: String,
        known: impl Iterator<Item = &'a str>,
    ) -> Self {
        match opweave_text::closest(name, known) {
            Some(meant) => Self::at(name, format!("{message}\nhint: did you mean `{meant}`?")),
            None => Self::at(name, message),
        }
    }

    /// Adds the file, and the line where it can be told.
    pub(crate) fn in_file(self, source: &Source) -> Self {
        match self.needle {
            Some(needle) => source.error_at(&needle, self.message).into(),
            None => Self::new(format!("{}: {}", source.name(), self.message)),
        }
    }
}

impl From<opweave_text::Error> for Error {
    fn from(error: opweave_text::Error) -> Self {
        Self::new(error.to_string())
    }
}
