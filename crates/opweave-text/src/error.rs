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
}

impl Error {
    pub(crate) fn new(file: impl Into<String>, message: impl fmt::Display) -> Self {
        Self {
            file: file.into(),
            line: None,
            column: None,
            message: printable(&message.to_string()),
        }
    }

    /// Places the fault on a line, counted from 1.
    #[doc(hidden)]
    #[must_use]
    pub fn on_line(mut self, line: usize) -> Self {
        self.line = Some(line);
        self
    }

    /// Says what to do about it.
    #[doc(hidden)]
    #[must_use]
    pub fn with_hint(mut self, hint: impl fmt::Display) -> Self {
        self.message = format!("{}\nhint: {hint}", self.message);
        self
    }

    /// The line of the fault, counted from 1, where it has one.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    /// The fault and any hint, without the file and line.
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
        write!(f, ": {}", self.message)
    }
}

impl std::error::Error for Error {}

/// A parser may repeat any amount of a file, and what is in it could steer a terminal.
fn printable(message: &str) -> String {
    const MAX_CHARS: usize = 4096;
    let is_hidden = |c: char| c.is_control() && c != '\n';
    let shown = message.chars().take(MAX_CHARS);
    shown
        .map(|c| if is_hidden(c) { '\u{fffd}' } else { c })
        .collect()
}
