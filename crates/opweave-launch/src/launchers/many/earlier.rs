//! The jobs in `after`: leaving the wait for them to the backend, or else waiting here.

use std::collections::HashSet;
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::join_all;
use opweave_backend::Locator;
use opweave_job::{JobId, JobSpec, State, Status};
use opweave_store::Record;
use tokio::time::{Instant, sleep};

use crate::job::unmet;
use crate::launchers::Launchers;
use crate::supervision::fails_over;
use crate::{ErrorKind, Notice, Result};

/// The most jobs that a backend is asked to wait for.
const MOST_LEFT_TO_BACKEND: usize = 100;
/// For how long one look serves the next members of a sweep.
const LOOK_LIFE: Duration = Duration::from_secs(2);
/// The pause after a job could not be followed, as while its backend is away.
const PAUSE: Duration = Duration::from_secs(5);

impl Launchers {
    /// For a dry run: the launches that the job's backend would wait for. Tells of any other wait.
    pub(in crate::launchers) async fn rehearse_wait(&self, job: &JobSpec) -> Vec<Locator> {
        let advice = match Earlier::default().look(self, job).await {
            Ok(Some(left_to_the_backend)) => return left_to_the_backend,
            Ok(None) => match job.after.as_slice() {
                [only] => format!("this machine would launch it once {only} has succeeded"),
                all => format!(
                    "this machine would launch it once {} jobs have succeeded",
                    all.len()
                ),
            },
            Err(error) => format!("it would never start: {error}"),
        };
        self.context.notify(Notice::Advice(advice));
        Vec::new()
    }
}

#[derive(Default)]
pub(super) struct Earlier {
    succeeded: HashSet<JobId>,
    /// The last jobs that were left to a backend, since when, and their launches.
    left: Option<(Vec<JobId>, Instant, Vec<Locator>)>,
}

impl Earlier {
    /// The launches that the job's backend is to wait for, or `None` if the wait is this process's.
    pub(super) async fn look(
        &mut self,
        launchers: &Launchers,
        job: &JobSpec,
    ) -> Result<Option<Vec<Locator>>> {
        let ids = self.open(job)?;
        let known = self
            .left
            .as_ref()
            .filter(|it| it.0 == ids && it.1.elapsed() < LOOK_LIFE);
        if let Some((_, _, locators)) = known {
            return Ok(Some(locators.clone()));
        }
        if ids.len() > MOST_LEFT_TO_BACKEND {
            return Ok(None);
        }
        let look = |id: JobId| async move {
            let handle = launchers.attach(&id).await?;
            handle.poll().await.map(|_| handle.job.record())
        };
        let mut locators = Some(Vec::new());
        for record in join_all(Vec::from_iter(ids.into_iter().map(look))).await {
            match record {
                Ok(record) if self.take_in(&record.status)? => {}
                record => {
                    let both = locators.zip(record.ok().and_then(|it| lasting_launch(&it, job)));
                    locators = both.map(|(all, one)| [all, vec![one]].concat());
                }
            }
        }
        let Some(all) = locators.as_ref().filter(|it| !it.is_empty()) else {
            return Ok(locators);
        };
        // The backend's wait would count as a wait in its queue.
        let is_sound = job.pending_timeout.is_none();
        let launcher = launchers.get(job.on.as_deref().unwrap_or_default())?;
        if !(is_sound && launcher.can_follow(job, all).await) {
            return Ok(None);
        }
        self.left = Some((self.open(job)?, Instant::now(), all.clone()));
        Ok(locators)
    }

    pub(super) async fn wait(&mut self, launchers: &Launchers, job: &JobSpec) -> Result<()> {
        loop {
            let mut changes = launchers.changes(self.open(job)?);
            let error = loop {
                match changes.try_next().await {
                    Ok(Some(status)) => drop(self.take_in(&status)?),
                    Ok(None) => return Ok(()),
                    Err(error) => break error,
                }
            };
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid) {
                return Err(error.context("it was to start after another job"));
            }
            sleep(PAUSE).await;
        }
    }

    /// Those that are not known to have succeeded.
    fn open(&self, job: &JobSpec) -> Result<Vec<JobId>> {
        let mut ids: Vec<JobId> =
            (job.after.iter().map(|id| id.parse())).collect::<Result<_, _>>()?;
        ids.retain(|id| !self.succeeded.contains(id));
        Ok(ids)
    }

    /// Whether the job has succeeded. Any other end is an error.
    fn take_in(&mut self, status: &Status) -> Result<bool> {
        match status.state {
            State::Succeeded => drop(self.succeeded.insert(status.id.clone())),
            state if state.is_final() => return Err(unmet(status)),
            _ => {}
        }
        Ok(status.state.is_final())
    }
}

/// The launch in which an earlier job stays to its end, if that is on the only backend of `later`.
fn lasting_launch(record: &Record, later: &JobSpec) -> Option<Locator> {
    let job = record.job.as_ref()?;
    let launched = record
        .launches
        .last()
        .filter(|it| !it.removed && !fails_over(job))?;
    let is_near = later.backends() == [record.backend()] && record.stopping.is_none();
    launched.locator.clone().filter(|_| is_near).map(Into::into)
}
