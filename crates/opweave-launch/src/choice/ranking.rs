//! Showing the choice that a launch would make.

use opweave_job::{JobSpec, Role};
use opweave_select::{Need, Selection, choose};

use super::backends::{launcher, order};
use super::queues::{Chooser, list};
use crate::context::Context;
use crate::{Error, ErrorKind, QueueQuery, Result, need};

/// See [`Launchers::rank`](crate::Launchers::rank).
pub(crate) async fn rank(
    context: &Context,
    job: &mut JobSpec,
    pattern: Option<&str>,
) -> Result<Selection> {
    let says_nothing = job.roles == [Role::default()];
    let is_size = job.roles.iter().all(|role| role.command.is_empty());
    context.config.apply(job);
    if is_size {
        (job.roles.iter_mut()).for_each(|role| role.command = vec!["true".to_owned()]);
    }
    // This machine is a queue to show, though no job can name it.
    job.queue = (pattern.filter(|_| has_queues(context, job)).map(Into::into)).or(job.queue.take());
    let is_listing = is_size && job.backends().len() < 2;
    let mut doubts = Doubts {
        is_listing,
        all: Vec::new(),
    };

    let named = job.queue.clone();
    match launcher(context, job) {
        Ok(_) if job.backends().len() > 1 || !has_queues(context, job) => {}
        Ok(_) => doubt_pattern(context, job, named.is_some(), &mut doubts).await?,
        Err(refusal) => {
            doubts.refuse(refusal)?;
            context.config.check_backends(&context.backends())?;
            job.check_backends(&context.backends())?;
            let on = job.on.get_or_insert_with(|| "local".to_owned()).clone();
            context.config.apply_on(&on, job)?;
        }
    }
    let own = if is_listing { named } else { job.queue.take() };
    job.queue = pattern.map(Into::into).or(own);

    let mut selection = select(context, job, is_listing).await?;
    while let Some(best) = selection.kept().first().cloned() {
        let is_among_several = best.backend.is_some();
        match Chooser::default().ask(context, job, Some(best), None).await {
            Err(error) if error.kind() == ErrorKind::NoQueue || is_among_several => {
                selection.pass_over("place", error.message());
            }
            answer => {
                answer.map(drop).or_else(|error| doubts.refuse(error))?;
                break;
            }
        }
    }
    if !says_nothing && !selection.kept().is_empty() {
        doubts.all.dedup();
        doubts.all.iter().for_each(|doubt| context.warn(doubt));
    }
    Ok(selection)
}

/// Why a launch would not go to the first queue.
struct Doubts {
    /// Whether the queues are to be shown even if the job cannot be launched as it stands.
    is_listing: bool,
    all: Vec<String>,
}

impl Doubts {
    fn refuse(&mut self, error: Error) -> Result<()> {
        if !self.is_listing {
            return Err(error);
        }
        self.all.push(format!("a launch would be refused: {error}"));
        Ok(())
    }
}

/// For a job on one backend, whose queue has been filled in from the settings unless it `is_named`.
async fn doubt_pattern(
    context: &Context,
    job: &JobSpec,
    is_named: bool,
    doubts: &mut Doubts,
) -> Result<()> {
    let doubt = match job.queue.as_deref() {
        Some(pattern) if doubts.is_listing && !is_named && pattern != "*" => {
            format!("a launch would keep to the settings' queue, `{pattern}`")
        }
        Some(_) => return Ok(()),
        None => match Chooser::default().ask(context, job, None, None).await {
            Ok(placed) => format!(
                "the job names no queue, so a launch would leave the choice to {}",
                placed.launcher.backend()
            ),
            Err(refusal) => return doubts.refuse(refusal),
        },
    };
    doubts.all.push(doubt);
    Ok(())
}

/// The selectors' chain, over queues that are described in full.
async fn select(context: &Context, job: &JobSpec, is_listing: bool) -> Result<Selection> {
    fn to_show(pattern: &str, job: &JobSpec) -> QueueQuery {
        let mut query = QueueQuery::new(pattern);
        query.settings = job.settings.clone();
        query
    }
    let to_fit = |pattern: &str, job: &JobSpec| {
        let mut query = to_show(pattern, job);
        query.need = Some(need(job));
        query
    };
    let (mut listing, mut need) = (list(context, job, to_fit).await?, need(job));
    // Docker holds no job to the size of its host, and so offers it only to be shown.
    if listing.0.is_empty() && !has_queues(context, job) {
        listing = list(context, job, to_show).await?;
        need = if is_listing { need } else { Need::default() };
    }
    let (queues, warnings) = listing;
    warnings.iter().for_each(|warning| context.warn(warning));
    let pattern = job.queue.as_deref().filter(|_| job.backends().len() == 1);
    Ok(choose(queues, pattern.unwrap_or("*"), &need, order(job)?))
}

fn has_queues(context: &Context, job: &JobSpec) -> bool {
    let mut backends = job.backends().into_iter();
    backends.any(|it| context.launcher(it).is_ok_and(|it| it.has_queues()))
}
