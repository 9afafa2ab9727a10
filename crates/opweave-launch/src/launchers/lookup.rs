//! Finding what is already there: jobs and queues.

use std::collections::{HashMap, HashSet};

use futures::{StreamExt, stream};
use opweave_backend::calls::traced;
use opweave_job::{JobId, JobSpec, Settings, Status};
use opweave_select::{Selection, is_pattern, name_matches};
use opweave_store::Record;
use opweave_text::closest;

use super::Launchers;
use crate::job::Job;
use crate::{Error, ErrorKind, JobHandle, Listing, QueueQuery, Result, Summary, choice};

/// How many jobs a listing asks their backends about at once.
const POLLS_AT_ONCE: usize = 100;

impl Launchers {
    /// The job with this id. One that this machine has no record of is looked for on its backend.
    pub async fn attach(&self, id: &JobId) -> Result<JobHandle> {
        Job::open(&self.context, id).await.map(JobHandle::new)
    }

    /// The job with this id, or the only recorded one with this name, slug or id on its backend.
    pub async fn find(&self, id_or_name: &str) -> Result<JobHandle> {
        let id = id_or_name.parse::<JobId>();
        if let Ok(id) = &id {
            return self.attach(id).await;
        }
        let records = self.context.store()?.list()?.into_iter().flatten();
        let is_meant = |record: &Record| {
            record.status.name == id_or_name || record.status.id.slug() == id_or_name
        };
        let (mut meant, mut others): (Vec<Record>, Vec<Record>) = records.partition(is_meant);
        if meant.is_empty() {
            let has_it = |record: &Record| {
                (record.launches.iter()).any(|it| it.backend_id.as_deref() == Some(id_or_name))
            };
            (meant, others) = others.into_iter().partition(has_it);
        }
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
            (Some(record), _) => Job::new(&self.context, record).map(JobHandle::new),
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

    /// The jobs that these words mean, each once. A word is what [`Launchers::find`] takes, or a
    /// pattern for names, which has to match some recorded job.
    pub async fn find_all(&self, words: &[String]) -> Result<Vec<JobId>> {
        self.find_each(words, true).await
    }

    /// As [`Launchers::find_all`], but a pattern passes over a job that has since been run again.
    pub async fn find_latest(&self, words: &[String]) -> Result<Vec<JobId>> {
        self.find_each(words, false).await
    }

    async fn find_each(&self, words: &[String], with_replaced: bool) -> Result<Vec<JobId>> {
        let mut ids = Vec::new();
        for word in words {
            if !is_pattern(word) {
                ids.push(self.find(word).await?.id().clone());
                continue;
            }
            let mut records = Vec::from_iter(self.context.store()?.list()?.into_iter().flatten());
            let replaced: HashSet<_> = records
                .iter()
                .filter_map(|it| it.rerun_of.clone())
                .collect();
            let matches = name_matches(word);
            records.retain(|it| {
                matches(&it.status.name) && (with_replaced || !replaced.contains(&it.status.id))
            });
            if records.is_empty() {
                let error = Error::new(
                    ErrorKind::NotFound,
                    format_args!("no job's name matches `{word}`"),
                );
                return Err(error.with_hint("`opweave list` shows the jobs"));
            }
            ids.extend(records.into_iter().map(|record| record.status.id));
        }
        let mut seen = HashSet::new();
        ids.retain(|id| seen.insert(id.clone()));
        Ok(ids)
    }

    /// For each id, the job that has last been run in its place, or else the job itself.
    pub(super) fn newest_runs(&self, ids: &[String]) -> Result<Vec<JobId>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let records = self.context.store()?.list()?.into_iter().flatten();
        let mut next: HashMap<_, _> = records
            .filter_map(|it| Some((it.rerun_of?, it.status.id)))
            .collect();
        let newest = |id: &String| {
            let mut id: JobId = id.parse()?;
            while let Some(newer) = next.remove(&id) {
                id = newer;
            }
            Ok(id)
        };
        ids.iter().map(newest).collect()
    }

    /// The status of every recorded job, oldest first. With a `backend`, only its jobs, and also
    /// those that it knows from other machines.
    ///
    /// A job whose backend cannot be reached keeps its last known status, with a warning.
    pub async fn list(&self, backend: Option<&str>) -> Result<Vec<Status>> {
        let summaries = self.summaries(backend, "*").await?;
        Ok(summaries.into_iter().map(|it| it.status).collect())
    }

    /// As [`Launchers::list`], in full, and of the jobs whose names match `pattern`.
    pub async fn summaries(&self, backend: Option<&str>, pattern: &str) -> Result<Vec<Summary>> {
        let launcher = backend.map(|backend| self.get(backend)).transpose()?;
        let (records, matches) = (
            self.context.store()?.list()?.into_iter(),
            name_matches(pattern),
        );
        let mut records: Vec<Record> = records
            .filter_map(|record| record.inspect_err(|error| self.context.warn(error)).ok())
            .collect();
        let ours: HashSet<_> = records
            .iter()
            .map(|it| it.status.id.slug().to_owned())
            .collect();
        records.retain(|it| {
            matches(&it.status.name) && backend.is_none_or(|backend| it.backend() == backend)
        });
        let polls = stream::iter(records).map(|record| self.current(record));
        let summaries: Vec<Option<Summary>> = polls.buffered(POLLS_AT_ONCE).collect().await;
        let mut summaries: Vec<Summary> = summaries.into_iter().flatten().collect();

        if let Some(launcher) = launcher {
            let settings = self.context.filled_in(Settings::default());
            let what = format!("{}: list", launcher.backend());
            let (mut theirs, warning) = traced(&what, launcher.list_in_part(&settings)).await?;
            warning.inspect(|warning| self.context.warn(warning));
            theirs.retain(|their| !ours.contains(their.id.slug()) && matches(&their.name));
            summaries.extend(theirs.into_iter().map(|status| Summary {
                backend: launcher.backend().to_owned(),
                ..status.into()
            }));
        }
        Ok(summaries)
    }

    /// The queues as a launch of `job` would rank them, with the reasons against the others. A
    /// `pattern` takes the place of the job's own. The job may have no command, and is then only a size.
    pub async fn rank(&self, mut job: JobSpec, pattern: Option<&str>) -> Result<Selection> {
        let context = &self.context;
        context.config.apply(&mut job);
        let has_queues = job
            .backends()
            .iter()
            .any(|it| self.get(it).is_ok_and(|it| it.has_queues()));
        job.queue = pattern.filter(|_| has_queues).map(Into::into).or(job.queue);
        if job.roles.iter().any(|role| !role.command.is_empty()) {
            choice::launcher(context, &mut job)?;
        } else {
            context.config.check_backends(&context.backends())?;
            job.check_backends(&context.backends())?;
            let on = job.on.get_or_insert_with(|| "local".to_owned()).clone();
            context.config.apply_on(&on, &mut job)?;
        }
        job.queue = pattern.map(Into::into).or(job.queue);
        choice::explain(context, &job).await
    }

    /// A backend's queues, looked up with the settings files below the query's own settings.
    pub async fn queues(&self, backend: &str, mut query: QueueQuery) -> Result<Listing> {
        let launcher = self.get(backend)?;
        self.context
            .config
            .check_backends(&self.context.backends())?;
        query.settings = self.context.filled_in(query.settings);
        let what = format!("{backend}: queues {}", query.pattern);
        traced(&what, launcher.queues(&query)).await
    }

    /// `None` for a job that has been removed meanwhile.
    async fn current(&self, record: Record) -> Option<Summary> {
        let known = Summary::of(&record);
        if known.status.state.is_final() {
            return Some(known);
        }
        let look = async {
            let job = Job::new(&self.context, record)?;
            job.poll().await.map(|_| Summary::of(&job.record()))
        };
        match look.await {
            Ok(summary) => Some(summary),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => {
                let id = &known.status.id;
                (self.context).warn(format_args!("{id} is shown as last seen: {error}"));
                Some(known)
            }
        }
    }
}
