//! The folders, and who may write in them.

use std::env;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use etcetera::base_strategy::{BaseStrategy, Xdg};
use opweave_job::JobId;
use serde::Deserialize;
use tempfile::NamedTempFile;

use crate::record::VERSION;
use crate::{Error, Record};

const RECORD: &str = "record.json";
const STOP: &str = "stop-";
pub(crate) const AWAITED: &str = "awaited";
const SPARE: &str = "spare";
/// By how much a record may grow before it has its outcome.
const SPARE_BYTES: usize = 8 << 10;
/// How long to wait, and how often to look, while another process makes or removes the same record.
const CREATE_TIMEOUT: Duration = Duration::from_secs(5);
const CREATE_PAUSE: Duration = Duration::from_millis(1);

/// `$OPWEAVE_STATE_DIR`, or else `opweave` in `$XDG_STATE_HOME`, by default `~/.local/state`.
pub fn default_dir() -> Result<PathBuf, Error> {
    if let Some(dir) = env::var_os("OPWEAVE_STATE_DIR").filter(|dir| !dir.is_empty()) {
        return Ok(dir.into());
    }
    let state = Xdg::new().ok().and_then(|folders| folders.state_dir());
    Ok(state.ok_or(Error::NoHome)?.join("opweave"))
}

/// The records under one folder, which any number of processes may use at once.
#[derive(Clone, Debug)]
pub struct Store {
    dir: PathBuf,
}

/// The sole right to change one job's record, until it is dropped.
#[derive(Debug)]
pub struct Lease {
    folder: PathBuf,
    lock: File,
}

impl Store {
    /// The store in `dir`, which is made when the first record is.
    pub fn new(dir: impl AsRef<Path>) -> Self {
        let dir = dir.as_ref();
        // Workers are told paths in here, and start in other folders.
        Self {
            dir: path::absolute(dir).unwrap_or_else(|_| dir.to_owned()),
        }
    }

    /// The store's folder.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// A job's folder, whether or not it exists.
    pub fn job_dir(&self, id: &JobId) -> PathBuf {
        self.dir
            .join("jobs")
            .join(format!("{}_{}", id.backend(), id.slug()))
    }

    /// Stores a new job's record, as [`Lease::write_unsynced`] does.
    pub fn create(&self, record: &Record) -> Result<Lease, Error> {
        let id = &record.status.id;
        let folder = self.job_dir(id);
        // A folder that a crash has left without a record is taken over.
        let began = Instant::now();
        let lease = loop {
            private_folder()
                .recursive(true)
                .create(&folder)
                .map_err(io_error(&folder))?;
            let lease = self.try_lease(id)?;
            let is_stuck = lease.is_none() && began.elapsed() > CREATE_TIMEOUT;
            if is_stuck || !matches!(read_record(&folder), Ok(None)) {
                return Err(Error::Exists(id.clone()));
            }
            match lease {
                Some(lease) => break lease,
                None => thread::sleep(CREATE_PAUSE),
            }
        };
        lease.write_unsynced(record).inspect_err(|_| {
            // The first error is the one to report.
            let _ = fs::remove_dir_all(&folder);
        })?;
        // The job is worth running without it.
        let _ = lease.set_room_aside();
        Ok(lease)
    }

    /// A job's record.
    pub fn read(&self, id: &JobId) -> Result<Record, Error> {
        let record = read_record(&self.job_dir(id))?;
        record
            .filter(|record| record.status.id == *id)
            .ok_or_else(|| Error::NotFound(id.clone()))
    }

    /// Every record, oldest first, and then an error for each that cannot be read.
    pub fn list(&self) -> Result<Vec<Result<Record, Error>>, Error> {
        let jobs = self.dir.join("jobs");
        let entries = match fs::read_dir(&jobs) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(io_error(&jobs))?,
        };
        let mut records = Vec::new();
        for entry in entries {
            let folder = entry.map_err(io_error(&jobs))?.path();
            records.extend(read_record(&folder).transpose());
        }
        records.sort_by_key(|record| record.as_ref().map(|record| record.created).map_err(|_| ()));
        Ok(records)
    }

    /// The right to change a job's record, unless somebody has it. Read the record after this.
    pub fn try_lease(&self, id: &JobId) -> Result<Option<Lease>, Error> {
        let folder = self.job_dir(id);
        let lock = open_private(&folder.join("lease")).map_err(missing(id, &folder))?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(Lease { folder, lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(io_error(&folder)(cause)),
        }
    }

    /// Whether the process `pid` of this machine has the job's lease open.
    pub fn has_lease_open(&self, id: &JobId, pid: i32) -> bool {
        let lease = fs::canonicalize(self.job_dir(id).join("lease")).unwrap_or_default();
        let open = fs::read_dir(format!("/proc/{pid}/fd"))
            .into_iter()
            .flatten();
        (open.flatten()).any(|fd| fs::read_link(fd.path()).is_ok_and(|path| path == lease))
    }

    /// Asks whoever holds the job's lease, now or later, to cancel the job.
    pub fn request_stop(&self, id: &JobId, grace: Duration) -> Result<(), Error> {
        let folder = self.job_dir(id);
        // The name says it all, so requests cannot overwrite each other or be seen half-written.
        let millis = u64::try_from(grace.as_millis()).unwrap_or(u64::MAX);
        let request = open_private(&folder.join(format!("{STOP}{millis}")));
        request.map(drop).map_err(missing(id, &folder))
    }

    /// The shortest grace period with which anybody has asked to cancel the job.
    pub fn stop_request(&self, id: &JobId) -> Option<Duration> {
        let grace =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(STOP)?.parse().ok();
        let entries = fs::read_dir(self.job_dir(id)).ok()?.flatten();
        entries.filter_map(grace).min().map(Duration::from_millis)
    }
}

impl Lease {
    /// Replaces the record. After a crash or a power cut, it is the old one or the new one.
    pub fn write(&self, record: &Record) -> Result<(), Error> {
        // Each job's outcome has room on a disk that its output has filled.
        if record.status.state.is_final() {
            let _ = fs::remove_file(self.folder.join(SPARE));
        }
        self.replace(record, File::sync_data)
    }

    fn set_room_aside(&self) -> io::Result<()> {
        let size = fs::metadata(self.folder.join(RECORD))?.len() as usize;
        open_private(&self.folder.join(SPARE))?.write_all(&vec![b' '; size + SPARE_BYTES])
    }

    /// Replaces the record without waiting for the disk. That is as safe against a crash, but after
    /// a power cut there may be no record at all. So it is only for a job that is being created.
    pub fn write_unsynced(&self, record: &Record) -> Result<(), Error> {
        self.replace(record, |_| Ok(()))
    }

    fn replace(&self, record: &Record, sync: fn(&File) -> io::Result<()>) -> Result<(), Error> {
        let path = self.folder.join(RECORD);
        let write = || {
            let mut draft = NamedTempFile::new_in(&self.folder)?;
            draft.write_all(&serde_json::to_vec_pretty(record)?)?;
            sync(draft.as_file())?;
            draft.persist(&path).map(drop).map_err(io::Error::from)
        };
        write().map_err(io_error(&path))
    }

    /// Deletes the job's folder.
    pub fn remove(self) -> Result<(), Error> {
        // The record goes first, so that nobody finds a job with half of its files.
        let record = self.folder.join(RECORD);
        ignore_missing(fs::remove_file(&record)).map_err(io_error(&record))?;
        loop {
            match ignore_missing(fs::remove_dir_all(&self.folder)) {
                // Somebody asked for the lease, or to stop the job, at this very moment.
                Err(cause)
                    if cause.kind() == ErrorKind::DirectoryNotEmpty
                        && !self.holds_foreign_files() => {}
                outcome => return outcome.map_err(io_error(&self.folder)),
            }
        }
    }

    fn holds_foreign_files(&self) -> bool {
        let is_ours = |name: &str| ["lease", AWAITED].contains(&name) || name.starts_with(STOP);
        let mut entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.any(|entry| !entry.file_name().to_str().is_some_and(is_ours))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Closing is not enough: a child that another thread has just forked shares the lock.
        let _ = self.lock.unlock();
    }
}

/// `None` for a folder without a record: one being made or removed, or no job's at all.
fn read_record(folder: &Path) -> Result<Option<Record>, Error> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let path = folder.join(RECORD);
    let bytes = match fs::read(&path) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        bytes => bytes.map_err(io_error(&path))?,
    };
    // What a power cut leaves of a file that had not reached the disk.
    if bytes.iter().all(|&byte| byte == 0) {
        return Ok(None);
    }
    let damaged = |cause| Error::Damaged {
        path: path.clone(),
        cause,
    };
    let record = serde_json::from_slice::<Record>(&bytes);
    let version = match &record {
        Ok(record) => record.version,
        Err(_) => (serde_json::from_slice::<Versioned>(&bytes).map_err(damaged)?).version,
    };
    if version > VERSION {
        return Err(Error::Newer { path, version });
    }
    record.map(Some).map_err(damaged)
}

pub(crate) fn private_folder() -> DirBuilder {
    let mut builder = DirBuilder::new();
    builder.mode(0o700);
    builder
}

pub(crate) fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)
}

fn ignore_missing(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

pub(crate) fn io_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Io {
        path: path.to_owned(),
        cause,
    }
}

fn missing(id: &JobId, folder: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        ErrorKind::NotFound => Error::NotFound(id.clone()),
        _ => io_error(folder)(cause),
    }
}
