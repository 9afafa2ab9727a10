//! Locks that any number of processes share, and that tell others whether one of them is still alive.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use opweave_job::JobId;

use crate::store::{AWAITED, io_error, open_private, private_folder};
use crate::{Error, Store};

/// A promise that lasts until it is dropped, or its process ends.
#[derive(Debug)]
pub struct Holder {
    path: PathBuf,
    lock: File,
}

impl Store {
    /// Promises to launch the jobs whose records name this holder. One lock stands for any number.
    pub fn hold(&self, name: &str) -> Result<Holder, Error> {
        let folder = self.dir().join("holders");
        let created = private_folder().recursive(true).create(&folder);
        created.map_err(io_error(&folder))?;
        Holder::at(folder.join(name))
    }

    /// Whether some process still has the holder of this name.
    pub fn is_held(&self, name: &str) -> bool {
        is_locked(&self.dir().join("holders").join(name))
    }

    /// Promises to read the job's outcome as soon as it has one.
    pub fn await_outcome(&self, id: &JobId) -> Result<Holder, Error> {
        Holder::at(self.job_dir(id).join(AWAITED))
    }

    /// Whether somebody has yet to read the job's outcome.
    pub fn is_awaited(&self, id: &JobId) -> bool {
        is_locked(&self.job_dir(id).join(AWAITED))
    }
}

impl Holder {
    fn at(path: PathBuf) -> Result<Self, Error> {
        // Over NFS, a shared lock needs a file that is open for reading.
        let opened = open_private(&path).and_then(|_| File::open(&path));
        let lock = opened.and_then(|file| file.lock_shared().map(|()| file));
        let lock = lock.map_err(io_error(&path))?;
        Ok(Self { path, lock })
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        // Closing is not enough: a child that another thread has just forked shares the lock.
        let _ = self.lock.unlock();
        is_locked(&self.path);
    }
}

/// Deletes a file that nobody has locked.
fn is_locked(path: &Path) -> bool {
    match File::options().write(true).open(path) {
        Ok(file) if file.try_lock().is_ok() => {
            // Somebody else may have been quicker.
            let _ = fs::remove_file(path).and(file.unlock());
            false
        }
        Ok(_) => true,
        Err(cause) => cause.kind() != std::io::ErrorKind::NotFound,
    }
}
