//! Finding a job by its id, on this machine or on its backend.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use opweave_backend::calls::retry;
use opweave_backend::{Client, async_trait};
use opweave_job::{JobId, State, Status};
use opweave_store::{Launched, Record};

use super::Job;
use crate::context::Context;
use crate::supervision::Sought;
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

    /// Looks for what follows the last launch of a job from another machine, which has `ended` so.
    pub(super) async fn seek(&self, record: &Record, ended: &Status) -> Sought {
        let Some(known) = record.launches.last().and_then(|it| it.backend_id.clone()) else {
            return Sought::Nothing;
        };
        let look = || async {
            let run = self.attach(&Launched::new(self.id.slug(), 1)).await?;
            self.call("poll", run.poll()).await.map(|_| run)
        };
        let newest = match retry(look).await {
            Ok(run) => run,
            Err(error) if error.kind() == ErrorKind::Unavailable => return Sought::NotYet,
            Err(_) => return Sought::Nothing,
        };
        if newest.backend_id() != Some(known) {
            let name = format!("{}-{}", self.id.slug(), record.launches.len() + 1);
            let mut launched = Launched::new(name, newest.attempt().unwrap_or(ended.attempt));
            launched.locator = Some(newest.locator().into());
            launched.backend_id = newest.backend_id();
            return Sought::Newer(Box::new(launched));
        }
        match newest.relaunch() {
            Some(it) if it.may_follow(&newest.restarted(), ended) => Sought::NotYet,
            _ => Sought::Nothing,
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
