//! A file's name and text.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::Deserialize;

use crate::decode::{decode, last_line};
use crate::suggest::reword;
use crate::{Error, Format};

/// The size of the largest file that is read.
pub const MAX_BYTES: usize = 256 << 20;

/// A file's text: UTF-8, without a byte order mark, and with `\n` line ends.
#[derive(Clone)]
pub struct Source {
    name: String,
    text: String,
}

impl Source {
    /// Reads the file at `path`, or standard input for `-`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::read_at_most(path, MAX_BYTES)
    }

    /// As [`Source::read`], for a kind of file that has a lower limit on its size.
    pub fn read_at_most(path: impl AsRef<Path>, limit: usize) -> Result<Self, Error> {
        let path = path.as_ref();
        let limit = limit.min(MAX_BYTES);
        let (name, bytes) = if path == Path::new("-") {
            ("stdin".to_owned(), read_stream(io::stdin(), 0, limit))
        } else {
            (path.display().to_string(), read_file(path, limit))
        };
        match bytes {
            Ok(Some(bytes)) => Self::from_bytes(name, bytes),
            Ok(None) => Err(too_large(name, limit)),
            Err(cause) => Err(Error::new(name, format_args!("cannot be read: {cause}"))),
        }
    }

    /// Decodes `bytes`. Errors call the file `name`, whose ending also tells its [`Format`].
    pub fn from_bytes(name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Result<Self, Error> {
        let (name, bytes) = (name.into(), bytes.into());
        if bytes.len() > MAX_BYTES {
            return Err(too_large(name, MAX_BYTES));
        }
        let text = decode(&name, bytes)?;
        Ok(Self { name, text })
    }

    /// What errors call the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The decoded text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The notation, by the name's ending or else by the text.
    pub fn format(&self) -> Format {
        Format::of(&self.name, &self.text)
    }

    /// Parses the text. `T` may borrow from it.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        self.format().parse(&self.text).map_err(|(message, place)| {
            if self.text.trim().is_empty() {
                return self.error("the file is empty");
            }
            let (message, hint) = reword(&message);
            hint.into_iter()
                .fold(self.error(message).at(place), Error::with_hint)
        })
    }

    /// Refuses a file whose top-level `version` is not from 1 to `newest`.
    ///
    /// A newer file may have keys that this release does not know, so its version is the better
    /// error. This takes a pass of its own over the text, and leaves any other fault to
    /// [`Source::parse`].
    pub fn check_version(&self, newest: u32) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let Ok(Versioned { version }) = self.format().parse(&self.text) else {
            return Ok(());
        };
        if version == 0 {
            return Err(self.error_at("version", "there is no version 0; the first is 1"));
        }
        if version > u64::from(newest) {
            let message = format!("version {version} is newer than this opweave reads ({newest})");
            return Err(self
                .error_at("version", message)
                .with_hint("upgrade opweave"));
        }
        Ok(())
    }

    /// A fault of the file as a whole.
    pub fn error(&self, message: impl Display) -> Error {
        Error::new(&self.name, message)
    }

    /// A fault found after parsing, placed where `needle` first stands as a whole word.
    pub fn error_at(&self, needle: &str, message: impl Display) -> Error {
        let in_word = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-');
        let found = self
            .text
            .match_indices(needle)
            .map(|(at, _)| at)
            .find(|&at| {
                let (before, after) = (&self.text[..at], &self.text[at + needle.len()..]);
                !before.ends_with(in_word) && !after.starts_with(in_word)
            });
        match found.filter(|_| !needle.is_empty()) {
            Some(at) => self
                .error(message)
                .on_line(last_line(&self.text.as_bytes()[..at])),
            None => self.error(message),
        }
    }
}

/// Leaves out the text, which may be huge or hold a secret.
impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

/// `None` if the file is over `limit`.
fn read_file(path: &Path, limit: usize) -> io::Result<Option<Vec<u8>>> {
    let file = File::open(path)?;
    match usize::try_from(file.metadata()?.len()) {
        Ok(size) if size <= limit => read_stream(file, size, limit),
        _ => Ok(None),
    }
}

fn read_stream(stream: impl Read, expected: usize, limit: usize) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::with_capacity(expected);
    let mut stream = stream.take(limit as u64);
    stream.read_to_end(&mut bytes)?;
    // Asking for one more byte apart keeps the buffer from doubling past the limit.
    let over = bytes.len() == limit && stream.into_inner().read(&mut [0])? > 0;
    Ok((!over).then_some(bytes))
}

fn too_large(name: String, limit: usize) -> Error {
    let limit = match limit {
        _ if limit.is_multiple_of(1 << 20) => format!("{} MiB", limit >> 20),
        _ => format!("{limit} bytes"),
    };
    Error::new(
        name,
        format_args!("the file is larger than the limit of {limit}"),
    )
}
