//! What can be wrong with a pipeline or a schedule file.

use std::fmt::Display;

/// A pipeline that makes no sense, or a schedule that cannot be read or written as CSV.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    pub(crate) fn new(message: impl Display) -> Self {
        Self(message.to_string())
    }
}
