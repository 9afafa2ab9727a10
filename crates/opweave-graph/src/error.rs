//! Why a graph is not well formed.

use opweave_text::{Place, Source};

/// A graph or graph file that is not well formed: always bad input, never "the answer is no".
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    /// Where the fault would stand in a file.
    place: Place,
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        let (message, place) = (message.into(), Place::default());
        Self { message, place }
    }

    /// `message` says that `name` is unknown; adds the known name that was probably meant.
    pub(crate) fn unknown<'a>(
        name: &str,
        message: String,
        known: impl Iterator<Item = &'a str>,
    ) -> Self {
        match opweave_text::closest(name, known) {
            Some(meant) => Self::new(format!("{message}\nhint: did you mean `{meant}`?")),
            None => Self::new(message),
        }
    }

    /// Places the fault within the value of `key`.
    pub(crate) fn under(mut self, key: &str) -> Self {
        self.place = Place::of(key).join(self.place);
        self
    }

    /// Places the fault within one item of the list `key`.
    pub(crate) fn in_item(mut self, key: &str, index: usize) -> Self {
        self.place = Place::of(key).item(index).join(self.place);
        self
    }

    /// Adds the file and the line.
    pub(crate) fn in_file(self, source: &Source) -> Self {
        source.error_at(&self.place, self.message).into()
    }
}

impl From<opweave_text::Error> for Error {
    fn from(error: opweave_text::Error) -> Self {
        Self::new(error.to_string())
    }
}
