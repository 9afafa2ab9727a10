//! Where one launch goes.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use opweave_backend::{Attempt, Locator, Placement};
use opweave_job::{JobId, JobSpec, State, Status};
use opweave_select::JobQueue;
use opweave_store::{Record, Store};

use crate::{Error, Launcher, Result};

pub(crate) struct Placed {
    pub(crate) launcher: Arc<dyn Launcher>,
    /// As it is on that backend.
    pub(crate) job: JobSpec,
    pub(crate) queue: Option<JobQueue>,
    pub(crate) placement: Placement,
    /// Whether no other queue is left to try.
    pub(crate) is_last: bool,
    /// What the backend is to keep it waiting for.
    pub(crate) earlier: Vec<Locator>,
}

impl Placed {
    /// `job` with the settings that the backend wants it to keep.
    pub(crate) fn settle(&self, mut job: JobSpec) -> Result<JobSpec> {
        for (key, value) in &self.placement.settings {
            job.settings.set(self.launcher.backend(), key, value)?;
        }
        Ok(job)
    }

    /// Where the workers get their copy of the code, if they share a disk with this machine.
    pub(crate) fn copy(&self, store: &Store, id: &JobId) -> Result<Option<PathBuf>> {
        let work_dir = self.launcher.work_dir(&self.job, store.dir());
        let copy = self.job.code.as_ref().and(work_dir);
        match copy.map(|it| it.join(id.slug())) {
            Some(folder) if folder.to_str().is_none() => Err(Error::invalid(format_args!(
                "the code cannot go in {folder:?}, which is not UTF-8"
            ))),
            copy => Ok(copy),
        }
    }

    /// The next launch of the job whose record is `record`.
    pub(crate) fn attempt(self, store: &Store, record: &Record) -> Result<Attempt> {
        let here = || env::current_dir().unwrap_or_default();
        let origin = record.origin.as_ref().map_or_else(here, Into::into);
        let (id, job) = (&record.status.id, self.settle(self.job.clone())?);
        // The record's folder may be that of another backend.
        let mut record = record.clone();
        record.status.folder = self.copy(store, id)?;
        let first = Attempt::first(id.clone(), job, self.queue, self.placement);
        Ok(first.recorded(store, &record, origin).after(self.earlier))
    }

    /// The record of `job` under a new id. It may be `like` an earlier one.
    pub(crate) fn new_record(&self, job: JobSpec, like: Option<&Record>) -> Result<Record> {
        let (scope, name) = (self.placement.scope.as_deref(), job.name_or_default());
        let id = JobId::generate(self.launcher.backend(), scope, name)?;
        let status = Status::new(id, name, State::Queued);
        let mut record = Record::new(status, Some(self.settle(job)?));
        if let Some(like) = like {
            (record.origin, record.values) = (like.origin.clone(), like.values.clone());
            record.rerun_of = Some(like.status.id.clone());
        }
        Ok(record)
    }
}
