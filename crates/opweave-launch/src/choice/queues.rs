//! Ranking the queues of a job's backends, and asking the best whether it takes the job.

use std::fmt::Display;
use std::time::Duration;

use futures::future::join_all;
use opweave_backend::Placement;
use opweave_backend::calls::traced;
use opweave_job::JobSpec;
use opweave_select::{JobQueue, book, choose, get_matching, is_pattern};
use tokio::time::Instant;

use super::Placed;
use super::backends::{order, variant};
use crate::context::Context;
use crate::{Error, ErrorKind, QueueQuery, Result, need};

/// For how long jobs of one shape go by the same look at the queues.
const SNAPSHOT_LIFE: Duration = Duration::from_secs(5);

/// Places jobs one after another, and counts each against those that follow.
#[derive(Default)]
pub(crate) struct Chooser {
    /// The job that the rest is known for, less what has no bearing on its place, and since when.
    shape: Option<(JobSpec, Instant)>,
    queues: Option<Vec<JobQueue>>,
    answers: Vec<(Option<JobQueue>, Result<Placement>)>,
    /// What the user has been told, or `None` if they have heard it all elsewhere.
    said: Option<Vec<String>>,
}

impl Chooser {
    /// One that warns of what it finds. The default one does not.
    pub(crate) fn new() -> Self {
        let said = Some(Vec::new());
        Self {
            said,
            ..Self::default()
        }
    }

    /// The best place for a job whose archive has so many bytes, if that is known.
    pub(crate) async fn choose(
        &mut self,
        context: &Context,
        job: &JobSpec,
        bytes: Option<u64>,
    ) -> Result<Placed> {
        let candidates = self.candidates(context, job).await?;
        self.place(context, job, candidates, bytes).await
    }

    /// The queues to try, best first. `None` leaves the choice to the backend.
    pub(crate) async fn candidates(
        &mut self,
        context: &Context,
        job: &JobSpec,
    ) -> Result<Vec<Option<JobQueue>>> {
        self.forget_unless_for(job);
        let pattern = match (&job.backends()[..], job.queue.as_deref()) {
            ([_], Some(name)) if !is_pattern(name) => return Ok(vec![Some(JobQueue::new(name))]),
            ([backend], None) if context.launcher(backend)?.has_queues() => return Ok(vec![None]),
            ([_], Some(pattern)) => pattern,
            _ => "*",
        };
        if self.queues.is_none() {
            let (queues, warnings) = list(context, job, QueueQuery::for_job).await?;
            warnings.iter().for_each(|it| self.warn(context, it));
            self.queues = Some(queues);
        }
        let queues = self.queues.clone().unwrap_or_default();
        if queues.is_empty() && job.queue.is_none() {
            return Ok(vec![None]);
        }
        let selection = choose(queues, pattern, &need(job), order(job)?);
        (selection.warnings().iter()).for_each(|it| self.warn(context, it));
        Ok(selection.into_result()?.into_iter().map(Some).collect())
    }

    /// The first of `candidates` that its backend does not rule out.
    pub(crate) async fn place(
        &mut self,
        context: &Context,
        job: &JobSpec,
        candidates: Vec<Option<JobQueue>>,
        bytes: Option<u64>,
    ) -> Result<Placed> {
        let (mut refusals, count) = (Vec::new(), candidates.len());
        for (index, queue) in candidates.into_iter().enumerate() {
            let backend = queue.as_ref().and_then(|it| it.backend.clone());
            match (self.ask(context, job, queue, bytes).await, backend) {
                (Ok(mut placed), _) => {
                    refusals.iter().for_each(|it| self.warn(context, it));
                    (placed.placement.warnings.iter()).for_each(|it| self.warn(context, it));
                    if let (Some(queues), Some(chosen)) = (&mut self.queues, &placed.queue) {
                        book(queues, chosen, &need(job));
                    }
                    placed.is_last = index + 1 == count;
                    return Ok(placed);
                }
                (Err(error), Some(backend)) => refusals.push(error.context(backend)),
                (Err(error), None) if error.kind() == ErrorKind::NoQueue => refusals.push(error),
                (Err(error), None) => return Err(error),
            }
        }
        let message = match refusals.as_slice() {
            [] => "every matching queue is busy, and it has waited in each that fits".to_owned(),
            [only] => return Err(only.clone()),
            all => {
                let each = all.iter().map(|refusal| format!("\n  {refusal}"));
                format!("no queue takes the job:{}", each.collect::<String>())
            }
        };
        Err(Error::new(ErrorKind::NoQueue, message))
    }

    pub(super) async fn ask(
        &mut self,
        context: &Context,
        job: &JobSpec,
        queue: Option<JobQueue>,
        bytes: Option<u64>,
    ) -> Result<Placed> {
        let mut placed = Placed::unasked(context, job, queue)?;
        let Placed {
            launcher,
            job,
            queue,
            ..
        } = &placed;
        bytes.map_or(Ok(()), |bytes| launcher.check_code(job, bytes))?;
        let key = queue.as_ref().map(|queue| {
            let mut bare = JobQueue::new(&queue.name);
            (bare.region, bare.backend) = (queue.region.clone(), queue.backend.clone());
            bare
        });
        let answer = match self.answers.iter().find(|(asked, _)| *asked == key) {
            Some((_, answer)) => answer.clone(),
            None => {
                let name = queue.as_ref().map_or("its default", |queue| &queue.name);
                let what = format!("{}: place in {name}", launcher.backend());
                let answer = traced(&what, launcher.place(job, queue.as_ref())).await;
                if answer
                    .as_ref()
                    .err()
                    .is_none_or(|it| it.kind() == ErrorKind::NoQueue)
                {
                    self.answers.push((key, answer.clone()));
                }
                answer
            }
        };
        placed.placement = answer?;
        Ok(placed)
    }

    fn forget_unless_for(&mut self, job: &JobSpec) {
        let mut shape = job.clone();
        shape.name = None;
        for role in &mut shape.roles {
            (role.command, role.env) = Default::default();
        }
        let holds =
            |(known, since): &(_, Instant)| *known == shape && since.elapsed() < SNAPSHOT_LIFE;
        if !self.shape.as_ref().is_some_and(holds) {
            (self.shape, self.queues) = (Some((shape, Instant::now())), None);
            self.answers.clear();
        }
    }

    fn warn(&mut self, context: &Context, message: impl Display) {
        let message = message.to_string();
        if let Some(said) = self.said.as_mut().filter(|it| !it.contains(&message)) {
            context.warn(&message);
            said.push(message);
        }
    }
}

impl Placed {
    /// `job` in `queue`, about which its backend has not been asked.
    pub(crate) fn unasked(
        context: &Context,
        job: &JobSpec,
        queue: Option<JobQueue>,
    ) -> Result<Self> {
        let backend = queue.as_ref().and_then(|it| it.backend.as_deref());
        let backend = backend.or(job.backends().first().copied());
        let (launcher, job) = variant(context, job, backend.unwrap_or_default())?;
        Ok(Self {
            launcher,
            job,
            queue,
            placement: Placement::default(),
            is_last: true,
            earlier: Vec::new(),
        })
    }
}

/// The queues of the job's backends, and the warnings about them. Of several backends only the
/// matching queues are given, and one that has none shows as a disabled queue, with the reason.
pub(super) async fn list(
    context: &Context,
    job: &JobSpec,
    query: fn(&str, &JobSpec) -> QueueQuery,
) -> Result<(Vec<JobQueue>, Vec<String>)> {
    let ask = |backend| async move {
        let (launcher, job) = variant(context, job, backend)?;
        let query = query(job.queue.as_deref().unwrap_or("*"), &job);
        let what = format!("{backend}: queues {}", query.pattern);
        traced(&what, launcher.queues(&query)).await
    };
    let backends = job.backends();
    if let [only] = backends[..] {
        return ask(only).await.map(|it| (it.queues, it.warnings));
    }
    let listings = join_all(Vec::from_iter(backends.iter().copied().map(ask))).await;
    let (mut all, mut warnings) = (Vec::new(), Vec::new());
    for (backend, listing) in backends.into_iter().zip(listings) {
        let pattern = job.queue.as_deref().or(job.settings.queue(backend));
        let pattern = pattern.unwrap_or("*");
        let mut queues = match listing {
            Ok(listing) => {
                warnings.extend(listing.warnings.iter().map(|it| format!("{backend}: {it}")));
                get_matching(listing.queues, pattern)
            }
            Err(error) => {
                warnings.push(format!("{backend} is ruled out: {error}"));
                vec![JobQueue::new(pattern).disabled(error.message())]
            }
        };
        if queues.is_empty() {
            queues.push(JobQueue::new(pattern).disabled("no queue there matches"));
        }
        (queues.iter_mut()).for_each(|it| it.backend = Some(backend.to_owned()));
        all.extend(queues);
    }
    Ok((all, warnings))
}
