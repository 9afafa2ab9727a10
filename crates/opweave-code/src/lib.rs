//! Packs a job's working folder into one archive, named by its content.
//!
//! ```
//! use opweave_code::Contents;
//!
//! # let scratch = tempfile::tempdir()?;
//! # let (project, copy) = (scratch.path().join("project"), scratch.path().join("copy"));
//! # std::fs::create_dir(&project)?;
//! std::fs::write(project.join("train.py"), "print('hello')")?;
//! let mut packed = Vec::new();
//! let archive = Contents::of(&project, None)?.pack(&mut packed, |_| Ok(()))?;
//! assert_eq!(archive.bytes, packed.len() as u64);
//! opweave_code::unpack(packed.as_slice(), &copy)?;
//! assert!(copy.join("train.py").is_file());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod archive;
mod contents;
mod rules;

use std::path::{Path, PathBuf};
use std::{fmt, io};

pub use archive::{Archive, unpack};
pub use contents::{Contents, MAX_BYTES, MAX_ENTRIES};

/// Why a folder cannot be shipped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// It is past a limit. The text names its largest parts.
    #[error("{0}")]
    TooLarge(String),
    /// A file or folder cannot be read.
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable {
        /// Which.
        path: PathBuf,
        /// What went wrong.
        #[source]
        cause: io::Error,
    },
    /// A folder or its ignore rules cannot be read.
    #[error("cannot list the job's code: {0}")]
    Unlisted(#[from] ignore::Error),
    /// The archive cannot be written, or the caller has stopped that.
    #[error("cannot pack the job's code: {0}")]
    Unwritten(#[source] io::Error),
}

impl Error {
    /// What to do about it.
    pub fn hint(&self) -> Option<&str> {
        let hint = "name what the job does not need in `.opweaveignore`, as in `.gitignore`";
        matches!(self, Self::TooLarge(_)).then_some(hint)
    }
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Unreadable {
        path: path.to_owned(),
        cause,
    }
}

/// A size for people, such as `1.5 MiB`.
pub fn size(bytes: u64) -> impl fmt::Display {
    bytesize::ByteSize(bytes)
}
