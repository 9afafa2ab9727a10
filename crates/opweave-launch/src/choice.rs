//! Choosing a job's launcher, and then its queue.

use std::env;
use std::sync::Arc;

use opweave_backend::calls::traced;
use opweave_backend::{Attempt, Placement};
use opweave_job::{JobId, JobSpec, State, Status};
use opweave_select::{JobQueue, Order, choose, is_pattern};
use opweave_store::{Record, Store};

use crate::context::Context;
use crate::{Error, ErrorKind, Launcher, QueueQuery, Result, need};

/// Checks the job, and fills in its backend and that backend's default queue.
pub(crate) fn launcher(context: &Context, job: &mut JobSpec) -> Result<Arc<dyn Launcher>> {
    let backends = context.backends();
    context.config.check_backends(&backends)?;
    job.check_backends(&backends)?;
    job.validate()?;
    let launcher = match &job.on {
        Some(backend) => context.launcher(backend)?,
        None => first_default(context, job)?,
    };
    let backend = launcher.backend();
    context.config.apply_on(backend, job)?;
    if job.queue.is_none() && launcher.has_queues() {
        let queue = job
            .settings
            .queue(backend)
            .or(context.config.queue(backend));
        job.queue = queue.map(str::to_owned);
    }
    if job.on.is_some() {
        launcher.accepts(job)?;
    }
    if job.world_size() > job.replica_count() && !launcher.runs_workers() {
        let message = format!("`{backend}` cannot run several `workers` in a replica");
        return Err(Error::invalid(message));
    }
    let lacking = [
        ("code", job.code.is_some() && !launcher.ships_code()),
        (
            "stall_timeout",
            job.stall_timeout.is_some() && !launcher.sees_activity(),
        ),
    ];
    if let Some((key, _)) = lacking.into_iter().find(|(_, is_lacking)| *is_lacking) {
        return Err(Error::invalid(format!("`{backend}` cannot honour `{key}`")));
    }
    if job.queue.is_some() && !launcher.has_queues() {
        let message = format!("`{backend}` has no queues to choose from");
        return Err(needs_queues(&context.launchers, &message));
    }
    job.on = Some(backend.to_owned());
    Ok(Arc::clone(launcher))
}

/// The first default launcher that accepts the job.
fn first_default<'a>(context: &'a Context, job: &JobSpec) -> Result<&'a Arc<dyn Launcher>> {
    let launchers = &context.launchers;
    let mut defaults = launchers
        .iter()
        .filter(|launcher| launcher.is_default())
        .peekable();
    if defaults.peek().is_none() {
        let error = Error::invalid("the job names no backend, and there is no default one");
        return Err(error.with_hint(format_args!(
            "set `on` to one of {}",
            context.backends().join(", ")
        )));
    }
    let mut reasons = String::new();
    for launcher in defaults.filter(|launcher| job.queue.is_none() || launcher.has_queues()) {
        match launcher.accepts(job) {
            Ok(()) => return Ok(launcher),
            Err(reason) => {
                let reason = reason.to_string().replace('\n', "\n    ");
                reasons.push_str(&format!("\n  {}: {reason}", launcher.backend()));
            }
        }
    }
    if reasons.is_empty() {
        return Err(needs_queues(
            launchers,
            "the job names a queue, but no backend that has queues",
        ));
    }
    Err(Error::invalid(format_args!(
        "no backend accepts the job:{reasons}"
    )))
}

fn needs_queues(launchers: &[Arc<dyn Launcher>], message: &str) -> Error {
    let with_queues = launchers.iter().filter(|launcher| launcher.has_queues());
    let names: Vec<&str> = with_queues.map(|launcher| launcher.backend()).collect();
    let hint = match names.as_slice() {
        [] => "leave out the queue".to_owned(),
        names => format!("leave out the queue, or run on {}", names.join(", ")),
    };
    Error::invalid(message).with_hint(hint)
}

/// Where one launch goes.
#[derive(Debug, Default)]
pub(crate) struct Placed {
    pub(crate) queue: Option<JobQueue>,
    pub(crate) placement: Placement,
}

impl Placed {
    /// `job` with the settings that the backend wants it to keep.
    pub(crate) fn settle(&self, backend: &str, mut job: JobSpec) -> Result<JobSpec> {
        for (key, value) in &self.placement.settings {
            job.settings.set(backend, key, value)?;
        }
        Ok(job)
    }

    /// The next launch of `job`, whose record is `record`.
    pub(crate) fn attempt(self, store: &Store, record: &Record, job: JobSpec) -> Attempt {
        let here = || env::current_dir().unwrap_or_default();
        let origin = record.origin.as_ref().map_or_else(here, Into::into);
        let first = Attempt::first(record.status.id.clone(), job, self.queue, self.placement);
        first.recorded(store, record, origin)
    }

    /// The record of `job` under a new id.
    pub(crate) fn new_record(
        &self,
        launcher: &dyn Launcher,
        job: &JobSpec,
        store: &Store,
    ) -> Result<Record> {
        let (scope, name) = (self.placement.scope.as_deref(), job.name_or_default());
        let id = JobId::generate(launcher.backend(), scope, name)?;
        let mut status = Status::new(id, name, State::Queued);
        let work_dir = job.code.as_ref().and(launcher.work_dir(job, store.dir()));
        status.folder = work_dir.map(|it| it.join(status.id.slug()));
        if let Some(folder) = status.folder.as_ref().filter(|it| it.to_str().is_none()) {
            let message = format!("the code cannot go in {folder:?}, which is not UTF-8");
            return Err(Error::invalid(message));
        }
        Ok(Record::new(status, Some(job.clone())))
    }
}

/// The queues to try, best first. `None` leaves the choice to the backend.
pub(crate) async fn candidates(
    launcher: &dyn Launcher,
    job: &JobSpec,
    context: &Context,
) -> Result<Vec<Option<JobQueue>>> {
    let pattern = match job.queue.as_deref() {
        Some(name) if !is_pattern(name) => return Ok(vec![Some(JobQueue::new(name))]),
        Some(pattern) => pattern,
        None if launcher.has_queues() => return Ok(vec![None]),
        None => "*",
    };
    let need = need(job);
    let (query, what) = (QueueQuery::for_job(pattern, job), launcher.backend());
    let listing = traced(
        &format!("{what}: queues {pattern}"),
        launcher.queues(&query),
    )
    .await?;
    listing
        .warnings
        .iter()
        .for_each(|warning| context.warn(warning));
    if listing.queues.is_empty() && !launcher.has_queues() {
        return Ok(vec![None]);
    }
    let selection = choose(listing.queues, pattern, &need, Order::Soonest(need.clone()));
    selection
        .warnings()
        .iter()
        .for_each(|warning| context.warn(warning));
    Ok(selection.into_result()?.into_iter().map(Some).collect())
}

/// The first of `candidates` that the backend does not rule out.
pub(crate) async fn place(
    launcher: &dyn Launcher,
    job: &JobSpec,
    candidates: Vec<Option<JobQueue>>,
    context: &Context,
) -> Result<Placed> {
    let mut refusals = Vec::new();
    for queue in candidates {
        let name = queue.as_ref().map_or("its default", |queue| &queue.name);
        let what = format!("{}: place in {name}", launcher.backend());
        match traced(&what, launcher.place(job, queue.as_ref())).await {
            Ok(placement) => {
                refusals.iter().for_each(|refusal| context.warn(refusal));
                placement
                    .warnings
                    .iter()
                    .for_each(|warning| context.warn(warning));
                return Ok(Placed { queue, placement });
            }
            Err(error) if error.kind() == ErrorKind::NoQueue => refusals.push(error),
            Err(error) => return Err(error),
        }
    }
    let message = match refusals.as_slice() {
        [] => "no other queue fits the job".to_owned(),
        [only] => return Err(only.clone()),
        all => {
            let each = all.iter().map(|refusal| format!("\n  {refusal}"));
            format!("no queue takes the job:{}", each.collect::<String>())
        }
    };
    Err(Error::new(ErrorKind::NoQueue, message))
}
