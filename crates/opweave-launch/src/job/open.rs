//! Finding a job by its id, on this machine or on its backend.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use opweave_backend::calls::retry;
use opweave_backend::{Client, async_trait};
use opweave_job::{JobId, State, Status};
use opweave_store::{Launched, Record};

use super::Job;
use crate::context::Context;
use crate::{ErrorKind, Notice, Result};

impl Job {
    /// One that this machine has no record of is looked for on its backend, and gets a record.
    pub(crate) async fn open(context: &Context, id: &JobId) -> Result<Arc<Self>> {
        let store = context.store()?;
        match store.read(id) {
            Err(opweave_store::Error::NotFound(_)) => {}
            record => return Self::new(context, record?),
        }
        let mut record = Record::new(Status::new(id.clone(), id.slug(), State::Queued), None);
        let mut launched = Launched::new(id.slug(), 1);
        let seeker = Self::new(context, record.clone())?;
        let run = retry(|| seeker.run(&launched)).await?;
        launched.locator = Some(run.locator().into());
        launched.backend_id = run.backend_id();
        launched.attempt = run.attempt().unwrap_or(launched.attempt);
        record.status.attempt = launched.attempt;
        record.launches.push(launched);
        record.status.name = run.job_name().unwrap_or(record.status.name);
        record.status.folder = run.job_folder();
        record.grace = run.job_grace();
        match store.create(&record) {
            Ok(_) | Err(opweave_store::Error::Exists(_)) => Self::new(context, store.read(id)?),
            Err(error) => Err(error.into()),
        }
    }
}

#[async_trait]
impl Client for Context {
    fn notify(&self, notice: Notice) {
        Self::notify(self, notice);
    }

    fn input(&self) -> Option<BorrowedFd<'_>> {
        self.input.as_ref().map(AsFd::as_fd)
    }

    async fn has_ended(&self, id: &str) -> bool {
        let look = async { Job::open(self, &id.parse()?).await?.poll().await };
        match look.await {
            Ok(status) => status.state.is_final(),
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }
}
