//! Job records on disk, so that any later process can find a job.
//!
//! Each job has a folder that only its user can enter:
//!
//! | File | Holds |
//! | --- | --- |
//! | `record.json` | the [`Record`], replaced whole, so a reader never sees half of one |
//! | `lease` | a lock held by the one process that may write the record |
//! | `stop-MILLISECONDS` | a request from any process to cancel the job with that grace period |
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

mod record;
mod store;

use std::io;
use std::path::PathBuf;

use opweave_job::JobId;

pub use record::{Launched, Locator, Record, Stopping};
pub use store::{Lease, Store, default_dir};

/// Why a record cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no such record.
    #[error("there is no job {0}")]
    NotFound(JobId),
    /// Another job has this id.
    #[error("there is a job {0} already")]
    Exists(JobId),
    /// Nothing says where records live.
    #[error("there is no home folder to keep job records in\nhint: set OPWEAVE_STATE_DIR")]
    NoHome,
    /// A later release wrote the record.
    #[error("{}: version {version} is newer than this opweave reads\nhint: upgrade opweave", path.display())]
    #[non_exhaustive]
    Newer {
        /// The record's file.
        path: PathBuf,
        /// Its version.
        version: u64,
    },
    /// The record is not what opweave wrote.
    #[error("{}: the job's record is damaged: {why}\nhint: delete its folder to forget the job", path.display())]
    #[non_exhaustive]
    Damaged {
        /// The record's file.
        path: PathBuf,
        /// What is wrong with it.
        why: String,
    },
    /// The file system refused.
    #[error("cannot use {}: {cause}\nhint: OPWEAVE_STATE_DIR sets where job records live", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
}
