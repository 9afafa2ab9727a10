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
        if let Ok(id) = id_or_name.parse() {
            return self.attach(&id).await;
        }
        let record = called(&self.records()?, id_or_name)?.clone();
        Job::new(&self.context, record).map(JobHandle::new)
    }

    /// Those that can be read, oldest first.
    fn records(&self) -> Result<Vec<Record>> {
        Ok(Vec::from_iter(
            self.context.store()?.list()?.into_iter().flatten(),
        ))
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
        let records = match words.iter().all(|word| word.parse::<JobId>().is_ok()) {
            true => Vec::new(),
            false => self.records()?,
        };
        let replaced: HashSet<_> = records.iter().flat_map(|it| &it.rerun_of).collect();
        let mut ids = Vec::new();
        for word in words {
            if !is_pattern(word) {
                ids.push(match word.parse() {
                    Ok(id) => self.attach(&id).await?.id().clone(),
                    Err(_) => called(&records, word)?.status.id.clone(),
                });
                continue;
            }
            let (matches, before) = (name_matches(word), ids.len());
            let meant = (records.iter().map(|record| &record.status))
                .filter(|it| matches(&it.name) && (with_replaced || !replaced.contains(&it.id)));
            ids.extend(meant.map(|it| it.id.clone()));
            if ids.len() == before {
                let error = Error::new(
                    ErrorKind::NotFound,
                    format_args!("no job's name matches `{word}`"),
                );
                return Err(error.with_hint("`opweave list` shows the jobs"));
            }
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
        let mut next: HashMap<_, _> = (self.records()?.into_iter())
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

    /// The queues as a launch of `job` would rank them, with the reasons against the others. This
    /// fills the job in as a launch does, and refuses what that would. A `pattern` beats the job's.
    ///
    /// A job without a command is only a size. On one backend its queues are then ranked even if a
    /// launch would refuse it, and all of them unless it names some. A warning says how a launch differs.
    pub async fn rank(&self, job: &mut JobSpec, pattern: Option<&str>) -> Result<Selection> {
        choice::rank(&self.context, job, pattern).await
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

/// The only record that has `word` as its name or slug, or else as its id on its backend. A job
/// that has been run again leaves its name to the new run.
fn called<'a>(records: &'a [Record], word: &str) -> Result<&'a Record> {
    let is_named = |it: &&Record| it.status.name == word || it.status.id.slug() == word;
    let has_id =
        |it: &&Record| (it.launches.iter()).any(|it| it.backend_id.as_deref() == Some(word));
    let mut meant = Vec::from_iter(records.iter().filter(is_named));
    let replaced: HashSet<_> = meant.iter().flat_map(|it| &it.rerun_of).collect();
    meant.retain(|it| !replaced.contains(&it.status.id));
    if meant.is_empty() {
        meant.extend(records.iter().filter(has_id));
    }
    match (meant.as_slice(), word.parse::<JobId>()) {
        ([only], _) => Ok(only),
        ([], Err(bad_id)) if word.contains("://") => Err(bad_id.into()),
        ([], _) => {
            let hint = match closest(word, records.iter().map(|it| it.status.name.as_str())) {
                Some(name) => format!("did you mean `{name}`?"),
                None => "`opweave list` shows the jobs".to_owned(),
            };
            let error = Error::new(
                ErrorKind::NotFound,
                format_args!("there is no job `{word}`"),
            );
            Err(error.with_hint(hint))
        }
        (all, _) => {
            let each = (all.iter()).map(|it| format!("\n  {} ({})", it.status.id, it.status.state));
            let (count, ids) = (all.len(), each.collect::<String>());
            let error = Error::invalid(format_args!("{count} jobs are called `{word}`:{ids}"));
            Err(error.with_hint("give one of these ids"))
        }
    }
}
