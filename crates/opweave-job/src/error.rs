//! A job, id or setting that makes no sense.

use std::fmt;

/// Bad input. It prints the cause, with the file and line where there is one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    message: String,
}

impl Error {
    pub(crate) fn new(message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self { message }
    }
}

impl From<opweave_text::Error> for Error {
    fn from(error: opweave_text::Error) -> Self {
        Self::new(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
