//! Finding what is already there: jobs and queues.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{StreamExt, stream};
use opweave_job::{JobId, JobSpec, Settings, State, Status};
use opweave_store::{Launched, Record, Store};
use opweave_text::closest;

use crate::job::Job;
use crate::supervise::insist;
use crate::{Error, ErrorKind, JobHandle, Launchers, Listing, QueueQuery, Result, choice};

/// How many jobs a listing asks their backends about at once.
const POLLS_AT_ONCE: usize = 100;

impl Launchers {
    /// The job with this id. One that this machine has no record of is looked for on its backend.
    pub async fn attach(&self, id: &JobId) -> Result<JobHandle> {
        let store = self.store()?;
        match store.read(id) {
            Err(opweave_store::Error::NotFound(_)) => self.adopt(id, store).await,
            record => self.handle(record?, store),
        }
    }

    /// The job with this id, or the only recorded one with this name or slug.
    pub async fn find(&self, id_or_name: &str) -> Result<JobHandle> {
        let id = id_or_name.parse::<JobId>();
        if let Ok(id) = &id {
            return self.attach(id).await;
        }
        let store = self.store()?;
        let records = store.list()?.into_iter().flatten();
        let is_meant = |record: &Record| {
            record.status.name == id_or_name || record.status.id.slug() == id_or_name
        };
        let (mut meant, others): (Vec<Record>, Vec<Record>) = records.partition(is_meant);
        if meant.len() > 1 {
            let ids: Vec<String> = meant
                .iter()
                .map(|record| format!("\n  {} ({})", record.status.id, record.status.state))
                .collect();
            let error = Error::invalid(format_args!(
                "{} jobs are called `{id_or_name}`:{}",
                ids.len(),
                ids.concat()
            ));
            return Err(error.with_hint("give one of these ids"));
        }
        match (meant.pop(), id) {
            (Some(record), _) => self.handle(record, store),
            (None, Err(bad_id)) if id_or_name.contains("://") => Err(bad_id.into()),
            (None, _) => {
                let hint = match closest(
                    id_or_name,
                    others.iter().map(|record| record.status.name.as_str()),
                ) {
                    Some(name) => format!("did you mean `{name}`?"),
                    None => "`opweave list` shows the jobs".to_owned(),
                };
                Err(Error::new(
                    ErrorKind::NotFound,
                    format_args!("there is no job `{id_or_name}`"),
                )
                .with_hint(hint))
            }
        }
    }

    /// The status of every recorded job, oldest first. With a `backend`, only its jobs, and also
    /// those that it knows from other machines.
    ///
    /// A job whose backend cannot be reached keeps its last known status, with a warning.
    pub async fn list(&self, backend: Option<&str>) -> Result<Vec<Status>> {
        let launcher = backend.map(|backend| self.get(backend)).transpose()?;
        let store = self.store()?;
        let records = store.list()?.into_iter();
        let records =
            records.filter_map(|record| record.inspect_err(|error| self.notices.warn(error)).ok());
        let records: Vec<Record> = records
            .filter(|record| backend.is_none_or(|backend| record.status.id.backend() == backend))
            .collect();
        let polls = stream::iter(records).map(|record| self.current_status(record, store.clone()));
        let statuses: Vec<Option<Status>> = polls.buffered(POLLS_AT_ONCE).collect().await;
        let mut statuses: Vec<Status> = statuses.into_iter().flatten().collect();

        if let Some(launcher) = launcher {
            let mut theirs = launcher.list(&self.default_settings()).await?;
            let ours: HashSet<_> = statuses.iter().map(|status| status.id.slug()).collect();
            theirs.retain(|their| !ours.contains(their.id.slug()));
            statuses.append(&mut theirs);
        }
        Ok(statuses)
    }

    /// A backend's queues, looked up with the settings files below the query's own settings.
    pub async fn queues(&self, backend: &str, mut query: QueueQuery) -> Result<Listing> {
        let launcher = self.get(backend)?;
        self.config.check_backends(&choice::names(&self.list))?;
        query.settings = self.filled_in(query.settings);
        launcher.queues(&query).await
    }

    /// `None` for a job that has been removed meanwhile.
    async fn current_status(&self, record: Record, store: Store) -> Option<Status> {
        let known = record.status.clone();
        if known.state.is_final() {
            return Some(known);
        }
        match async { self.handle(record, store)?.poll().await }.await {
            Ok(status) => Some(status),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => {
                self.notices
                    .warn(format_args!("{} is shown as last seen: {error}", known.id));
                Some(known)
            }
        }
    }

    /// Makes a record for a job that another machine launched.
    async fn adopt(&self, id: &JobId, store: Store) -> Result<JobHandle> {
        let mut record = Record::new(Status::new(id.clone(), id.slug(), State::Queued), None);
        let mut launched = Launched::new(id.slug(), 1);
        let seeker = self.handle(record.clone(), store.clone())?;
        let run = insist(|| seeker.job.run(&launched)).await?;
        launched.locator = Some(run.locator().0);
        launched.attempt = run.attempt().unwrap_or(launched.attempt);
        record.status.attempt = launched.attempt;
        record.launches.push(launched);
        record.status.name = run.job_name().unwrap_or(record.status.name);
        record.grace = run.job_grace();
        match store.create(&record) {
            Ok(_) | Err(opweave_store::Error::Exists(_)) => self.handle(store.read(id)?, store),
            Err(error) => Err(error.into()),
        }
    }

    fn handle(&self, record: Record, store: Store) -> Result<JobHandle> {
        let launcher = Arc::clone(choice::named(&self.list, record.status.id.backend())?);
        let job = Job::new(record, launcher, store, self);
        Ok(JobHandle::new(job))
    }

    pub(crate) fn default_settings(&self) -> Settings {
        self.filled_in(Settings::default())
    }

    fn filled_in(&self, settings: Settings) -> Settings {
        let mut job = JobSpec::default();
        job.settings = settings;
        self.config.apply(&mut job);
        job.settings
    }
}
