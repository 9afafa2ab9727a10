//! A job's code, as a backend gets it.

use std::path::{Path, PathBuf};

use opweave_code::Archive;
use opweave_job::Role;

use crate::{Error, ErrorKind};

/// The variable that names a worker's copy of the job's code.
pub const CODE_VAR: &str = "OPWEAVE_CODE";

/// Where a container has its copy.
pub const CONTAINER_CODE: &str = "/opweave-code";

/// The folder that was packed at the job's first launch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Code {
    /// The archive's name and size.
    pub archive: Archive,
    /// The archive on this machine, a tar file with gzip. In a dry run it is not there.
    pub path: PathBuf,
    /// Where it has been unpacked, for a backend that has a [`work_dir`](crate::Launcher::work_dir).
    pub folder: Option<PathBuf>,
}

/// The folder that `role`'s workers start in, if their copy of the code is at `copy`.
pub fn workdir_in(copy: &Path, role: &Role) -> PathBuf {
    let mut folder = copy.to_owned();
    folder.extend(&role.workdir);
    folder
}

impl From<opweave_code::Error> for Error {
    fn from(error: opweave_code::Error) -> Self {
        let kind = match error {
            opweave_code::Error::Unwritten(_) => ErrorKind::Other,
            _ => ErrorKind::Invalid,
        };
        Self::new(kind, &error)
            .with_hints(error.hint())
            .with_source(error)
    }
}
