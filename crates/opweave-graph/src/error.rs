//! Why a graph is not well formed.

use opweave_text::Source;

/// A graph or graph file that is not well formed: always bad input, never "the answer is no".
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    place: Place,
}

/// What to look for in the file, to give a line number.
#[derive(Clone, Debug)]
enum Place {
    Nowhere,
    Word(String),
    /// Where a task is given this name, after `skip` others that are.
    Task {
        name: String,
        skip: usize,
    },
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            place: Place::Nowhere,
        }
    }

    pub(crate) fn at(word: &str, message: impl Into<String>) -> Self {
        Self {
            place: Place::Word(word.to_owned()),
            ..Self::new(message)
        }
    }

    pub(crate) fn at_task(name: &str, message: String) -> Self {
        Self {
            message,
            place: Place::Task {
                name: name.to_owned(),
                skip: 0,
            },
        }
    }

    pub(crate) fn named_twice(name: &str) -> Self {
        let place = Place::Task {
            name: name.to_owned(),
            skip: 1,
        };
        Self {
            message: format!("two tasks are named `{name}`"),
            place,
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
        let error = match self.place {
            Place::Nowhere => source.error(self.message),
            Place::Word(word) => source.error_at(&word, self.message),
            Place::Task { name, skip } => match line_of_task(source.text(), &name, skip) {
                Some(line) => source.error(self.message).on_line(line),
                None => source.error(self.message),
            },
        };
        error.into()
    }
}

/// Looks for `name` as the value of the key `name`, as JSON, TOML and YAML write that.
fn line_of_task(text: &str, name: &str, skip: usize) -> Option<usize> {
    const PADDING: [char; 4] = [' ', '\t', '"', '\''];
    let is_definition = |&at: &usize| {
        let key = text[..at]
            .trim_end_matches(PADDING)
            .strip_suffix([':', '=']);
        let after = text[at + name.len()..].trim_start_matches([' ', '\t']);
        key.is_some_and(|key| key.trim_end_matches(PADDING).ends_with("name"))
            && after
                .chars()
                .next()
                .is_none_or(|next| "\"',}#\n".contains(next))
    };
    let at = text
        .match_indices(name)
        .map(|(at, _)| at)
        .filter(is_definition)
        .nth(skip)?;
    Some(text[..at].matches('\n').count() + 1)
}

impl From<opweave_text::Error> for Error {
    fn from(error: opweave_text::Error) -> Self {
        Self::new(error.to_string())
    }
}
