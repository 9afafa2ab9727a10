//! Reading the job file.

use std::path::Path;

use opweave_text::Source;

use crate::{Error, JobSpec, scalar, validate};

/// The newest format of job and settings files.
pub(crate) const VERSION: u32 = 1;

/// The size of the largest job or settings file.
pub(crate) const MAX_FILE_BYTES: usize = 16 << 20;

/// The top-level keys, apart from the backends' tables.
pub(crate) const KEYS: &[&str] = &[
    "version",
    "name",
    "on",
    "queue",
    "retries",
    "timeout",
    "pending_timeout",
    "grace",
    "role",
];

impl JobSpec {
    /// Reads a job file in TOML, JSON or YAML. `-` is standard input.
    ///
    /// The file may leave out its command, for the caller to fill in; [`JobSpec::validate`] asks
    /// for one.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::from_source(&Source::read_at_most(path, MAX_FILE_BYTES)?)
    }

    /// As [`JobSpec::read`], for a file that is already in memory.
    pub fn from_source(source: &Source) -> Result<Self, Error> {
        source.check_version(VERSION)?;
        let mut job: Self = scalar::parse(source)?;
        job.version = None;
        job.settings.read_from(source, KEYS)?;
        validate::check_values(&job)
            .map_err(|fault| source.error_at(&fault.word, fault.message))?;
        Ok(job)
    }
}
