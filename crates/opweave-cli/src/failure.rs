//! How a command ends badly: an exit code and what to tell the user.

use std::fmt::Display;

use crate::output;

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub(crate) struct Failure {
    code: u8,
    message: Option<String>,
}

impl Failure {
    /// The answer is no: nothing fits, the plan hangs, the backend cannot be reached.
    pub(crate) fn no(message: impl Display) -> Self {
        Self::new(1, message)
    }

    /// Bad usage or a bad file.
    pub(crate) fn usage(message: impl Display) -> Self {
        Self::new(2, message)
    }

    pub(crate) fn new(code: u8, message: impl Display) -> Self {
        let message = Some(message.to_string());
        Self { code, message }
    }

    /// For a command that has already said all there is to say.
    pub(crate) fn silent(code: u8) -> Self {
        let message = None;
        Self { code, message }
    }

    /// Tells the user, and returns the exit code.
    pub(crate) fn report(self) -> u8 {
        if let Some(message) = self.message {
            output::note(format_args!("error: {message}"));
        }
        self.code
    }
}
