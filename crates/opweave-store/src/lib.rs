//! Job records on disk, so that any later process can find a job.
//!
//! Each job has a folder that only its user can enter:
//!
//! | File | Holds |
//! | --- | --- |
//! | `record.json` | the [`Record`], replaced whole, so a reader never sees half of one |
//! | `lease` | a lock held by the one process that may write the record |
//! | `stop-MILLISECONDS` | a request from any process to cancel the job with that grace period |
//! | `awaited` | a lock shared by those who have yet to read the outcome |
//! | `spare` | room for the outcome, until there is one |
//! | `code.tar.gz` | its code: a hard link to `code/DIGEST.tar.gz`, which goes with its last link |
//! | a folder per launch | whatever the backend keeps, such as logs |
//!
//! The kernel drops a lease when its holder dies, so a crash leaves nothing to clear up.
//!
//! ```
//! use opweave_job::{JobId, State, Status};
//! use opweave_store::{Record, Store};
//!
//! # let folder = tempfile::tempdir()?;
//! let store = Store::new(folder.path());
//! let id = JobId::generate("local", None, "train")?;
//! let lease = store.create(&Record::new(Status::new(id.clone(), "train", State::Queued), None))?;
//! assert!(store.try_lease(&id)?.is_none());
//! drop(lease);
//! assert_eq!(store.read(&id)?.status.name, "train");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod code;
mod holder;
mod record;
mod store;

use std::path::PathBuf;
use std::{fmt, io};

use opweave_job::JobId;

pub use holder::Holder;
pub use record::{Launched, Locator, Record, Restarted, Stopping};
pub use store::{Lease, Store, default_dir};

/// Why a record cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no such record.
    NotFound(JobId),
    /// Another job has this id.
    Exists(JobId),
    /// Nothing says where records live.
    NoHome,
    /// A later release wrote the record.
    #[non_exhaustive]
    Newer {
        /// The record's file.
        path: PathBuf,
        /// Its version.
        version: u64,
    },
    /// The record is not what opweave wrote.
    #[non_exhaustive]
    Damaged {
        /// The record's file.
        path: PathBuf,
        /// What is wrong with it.
        #[source]
        cause: serde_json::Error,
    },
    /// The file system refused.
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What went wrong.
        #[source]
        cause: io::Error,
    },
}

impl Error {
    /// What it prints, less the hint.
    pub fn message(&self) -> String {
        match self {
            Self::NotFound(id) => format!("there is no job {id}"),
            Self::Exists(id) => format!("there is a job {id} already"),
            Self::NoHome => "there is no home folder to keep job records in".to_owned(),
            Self::Newer { path, version } => format!(
                "{}: version {version} is newer than this opweave reads",
                path.display()
            ),
            Self::Damaged { path, cause } => {
                format!("{}: the job's record is damaged: {cause}", path.display())
            }
            Self::Io { path, cause } => format!("cannot use {}: {cause}", path.display()),
        }
    }

    /// What to do about it.
    pub fn hint(&self) -> Option<&str> {
        match self {
            Self::NotFound(_) | Self::Exists(_) => None,
            Self::NoHome => Some("set OPWEAVE_STATE_DIR"),
            Self::Newer { .. } => Some("upgrade opweave"),
            Self::Damaged { .. } => Some("delete its folder to forget the job"),
            Self::Io { .. } => Some("OPWEAVE_STATE_DIR sets where job records live"),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message())?;
        (self.hint().iter()).try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}
