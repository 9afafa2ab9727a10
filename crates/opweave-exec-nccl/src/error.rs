//! Why CUDA or NCCL could not be used.

use std::fmt::{self, Display};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a message that is complete by itself.
#[derive(Clone)]
pub struct Error(String);

impl Error {
    pub(crate) fn new(message: impl Display) -> Self {
        Self(message.to_string())
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

// A `main` that returns this error prints it through `Debug`, so that has to read well too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
