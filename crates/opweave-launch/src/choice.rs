//! Choosing a job's launcher, and then its queue.

use std::sync::Arc;

use opweave_job::JobSpec;
use opweave_select::{JobQueue, Order, choose, is_pattern};
use opweave_text::closest;

use crate::backend::Placement;
use crate::notice::Notices;
use crate::{Error, ErrorKind, Launcher, QueueQuery, Result, need};

/// The launcher for `backend`.
pub(crate) fn named<'a>(
    launchers: &'a [Arc<dyn Launcher>],
    backend: &str,
) -> Result<&'a Arc<dyn Launcher>> {
    launchers
        .iter()
        .find(|launcher| launcher.backend() == backend)
        .ok_or_else(|| {
            let names = names(launchers);
            let hint = match closest(backend, names.iter().copied()) {
                Some(meant) => format!("did you mean `{meant}`?"),
                None => format!("the backends are {}", names.join(", ")),
            };
            Error::invalid(format_args!("unknown backend `{backend}`")).with_hint(hint)
        })
}

pub(crate) fn names(launchers: &[Arc<dyn Launcher>]) -> Vec<&str> {
    launchers
        .iter()
        .map(|launcher| launcher.backend())
        .collect()
}

/// The launcher that the job names, or else the first default one that accepts it.
pub(crate) fn launcher<'a>(
    launchers: &'a [Arc<dyn Launcher>],
    job: &JobSpec,
) -> Result<&'a Arc<dyn Launcher>> {
    if let Some(backend) = &job.on {
        let launcher = named(launchers, backend)?;
        launcher.accepts(job)?;
        if job.queue.is_some() && !launcher.has_queues() {
            return Err(needs_queues(
                launchers,
                &format!("`{backend}` has no queues to choose from"),
            ));
        }
        return Ok(launcher);
    }
    let mut defaults = launchers
        .iter()
        .filter(|launcher| launcher.is_default())
        .peekable();
    if defaults.peek().is_none() {
        let error = Error::invalid("the job names no backend, and there is no default one");
        return Err(error.with_hint(format_args!(
            "set `on` to one of {}",
            names(launchers).join(", ")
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

    pub(crate) fn queue_name(&self) -> Option<String> {
        let chosen = self.queue.as_ref().map(|queue| &queue.name);
        self.placement.queue.as_ref().or(chosen).cloned()
    }
}

/// Whether there may be another queue to move to.
pub(crate) fn has_alternatives(job: &JobSpec) -> bool {
    job.queue.as_deref().is_some_and(is_pattern)
}

/// The queues to try, best first. `None` leaves the choice to the backend.
pub(crate) async fn candidates(
    launcher: &dyn Launcher,
    job: &JobSpec,
    notices: &Notices,
) -> Result<Vec<Option<JobQueue>>> {
    let pattern = match job.queue.as_deref() {
        Some(name) if !is_pattern(name) => return Ok(vec![Some(JobQueue::new(name))]),
        Some(pattern) => pattern,
        None if launcher.has_queues() => return Ok(vec![None]),
        None => "*",
    };
    let need = need(job);
    let listing = launcher
        .queues(&QueueQuery {
            settings: job.settings.clone(),
            need: Some(need.clone()),
            wants_gpus: job.roles.iter().any(|role| role.resources.gpus > 0),
            ..QueueQuery::new(pattern)
        })
        .await?;
    listing
        .warnings
        .iter()
        .for_each(|warning| notices.warn(warning));
    if listing.queues.is_empty() && !launcher.has_queues() {
        return Ok(vec![None]);
    }
    let selection = choose(listing.queues, pattern, &need, Order::Soonest(need.clone()));
    selection
        .warnings()
        .iter()
        .for_each(|warning| notices.warn(warning));
    Ok(selection.into_result()?.into_iter().map(Some).collect())
}

/// The first of `candidates` that the backend does not rule out.
pub(crate) async fn place(
    launcher: &dyn Launcher,
    job: &JobSpec,
    candidates: Vec<Option<JobQueue>>,
    notices: &Notices,
) -> Result<Placed> {
    let mut refusals = Vec::new();
    for queue in candidates {
        match launcher.place(job, queue.as_ref()).await {
            Ok(placement) => {
                refusals
                    .iter()
                    .chain(&placement.warnings)
                    .for_each(|warning| notices.warn(warning));
                return Ok(Placed { queue, placement });
            }
            Err(error) if error.kind() == ErrorKind::NoQueue => refusals.push(error.to_string()),
            Err(error) => return Err(error),
        }
    }
    let message = match refusals.as_slice() {
        [] => "no other queue fits the job".to_owned(),
        [only] => only.clone(),
        all => format!("no queue takes the job:\n  {}", all.join("\n  ")),
    };
    Err(Error::new(ErrorKind::NoQueue, message))
}
