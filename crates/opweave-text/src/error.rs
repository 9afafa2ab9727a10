//! What is wrong with a file, and where.

use std::fmt;

/// A file that cannot be read or makes no sense. It prints as `file:line:column: message`, with
/// any hint on a line of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    file: String,
    line: Option<usize>,
    column: Option<usize>,
    message: String,
    hint: Option<String>,
}

impl Error {
    /// A fault of `file` as a whole.
    pub fn new(file: impl Into<String>, message: impl fmt::Display) -> Self {
        Self {
            file: file.into(),
            line: None,
            column: None,
            message: message.to_string(),
            hint: None,
        }
    }

    /// Places the fault on a line, counted from 1.
    #[must_use]
    pub fn on_line(mut self, line: usize) -> Self {
        self.line = Some(line);
        self
    }

    /// Says what to do about it.
    #[must_use]
    pub fn with_hint(mut self, hint: impl fmt::Display) -> Self {
        self.hint = Some(hint.to_string());
        self
    }

    /// The line of the fault, counted from 1, where it has one.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    /// The fault alone, without its place or hint.
    pub fn message(&self) -> &str {
        &self.message
    }

    pub(crate) fn at(mut self, place: Option<(usize, usize)>) -> Self {
        (self.line, self.column) = place.unzip();
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        for number in self.line.iter().chain(&self.column) {
            write!(f, ":{number}")?;
        }
        write!(f, ": {}", self.message)?;
        match &self.hint {
            Some(hint) => write!(f, "\nhint: {hint}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}
