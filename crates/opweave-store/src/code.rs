//! The jobs' archives. The file system counts each one's jobs, so no two processes can race.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use opweave_code::Archive;
use opweave_job::JobId;

use crate::store::{io_error, private_folder};
use crate::{Error, Store};

impl Store {
    /// Where a job's archive is, if it has one.
    pub fn archive(&self, id: &JobId) -> PathBuf {
        self.job_dir(id).join("code.tar.gz")
    }

    /// Has a job whose archive has been written share it with all that have the same.
    pub fn share_archive(&self, id: &JobId, archive: &Archive) {
        let (own, folder) = (self.archive(id), self.dir().join("code"));
        let shared = folder.join(format!("{}.tar.gz", archive.digest));
        let link = own.with_extension("link");
        // Whatever fails here, the job has its own copy.
        let _ = match fs::hard_link(&shared, &link) {
            Ok(()) => fs::rename(&link, &own),
            Err(_) => (private_folder().recursive(true).create(&folder))
                .and_then(|()| fs::hard_link(&own, &shared)),
        };
    }

    /// Gives the job `id` the archive of the job `from`.
    pub fn copy_archive(&self, from: &JobId, id: &JobId) -> Result<(), Error> {
        let (from, to) = (self.archive(from), self.archive(id));
        let copied = fs::hard_link(&from, &to).or_else(|_| fs::copy(&from, &to).map(drop));
        copied.map_err(io_error(&from))
    }

    /// Deletes the archives that no job has any more.
    pub fn sweep_archives(&self) {
        let archives = fs::read_dir(self.dir().join("code")).into_iter().flatten();
        for archive in archives.flatten() {
            if archive.metadata().is_ok_and(|it| it.nlink() == 1) {
                // Somebody else may have been quicker.
                let _ = fs::remove_file(archive.path());
            }
        }
    }
}
