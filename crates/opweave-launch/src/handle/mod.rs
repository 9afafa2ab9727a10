//! A caller's hold on one job.

mod lines;
mod output;
mod signals;
mod summary;
mod tail;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::stream;
use opweave_backend::calls::retry;
use opweave_job::{JobId, JobSpec, State, Status};
use tokio::sync::watch;

pub use self::signals::UserSignals;
pub use self::summary::Summary;
use crate::job::{Job, View};
use crate::{Error, ErrorKind, Feed, Result, code};

/// A job's status each time that it changes. The last item is the outcome, or an error.
pub type StatusStream = Feed<Status>;

/// One job, through all its attempts. Clones share it, and all methods need a Tokio runtime.
///
/// Dropping the handle does not stop the job. Local processes end with the process that supervises
/// them; a cluster's job goes on.
#[derive(Clone)]
pub struct JobHandle {
    pub(crate) job: Arc<Job>,
    pub(crate) view: watch::Receiver<View>,
}

impl JobHandle {
    pub(crate) fn new(job: Arc<Job>) -> Self {
        let view = job.view.subscribe();
        Self { job, view }
    }

    /// The id by which any process can attach to the job.
    pub fn id(&self) -> &JobId {
        &self.job.id
    }

    /// The job with its settings filled in, unless it was launched from another machine.
    pub fn spec(&self) -> Option<&JobSpec> {
        self.job.spec.as_deref()
    }

    /// The job as it was launched, to launch it again.
    pub fn recorded(&self) -> Result<JobSpec> {
        self.spec().cloned().ok_or_else(|| {
            let id = self.id();
            Error::invalid(format_args!(
                "{id} was launched from another machine, which has its record"
            ))
        })
    }

    /// Its status when it was last seen, with its times and its earlier attempts.
    pub fn summary(&self) -> Summary {
        Summary::of(&self.job.record())
    }

    /// For how long a running job has shown no progress, as of now. `None` if it did not run when
    /// it was last seen.
    pub async fn silence(&self) -> Result<Option<Duration>> {
        let record = self.job.record();
        let is_running = record.status.state == State::Running && self.job.launcher.sees_activity();
        let Some(launched) = record.launches.last().filter(|_| is_running) else {
            return Ok(None);
        };
        let run = self.job.run(launched).await?;
        let activity = retry(|| self.job.call("activity", run.activity())).await?;
        let last = activity.last().or(launched.running);
        Ok(last.map(|last| last.elapsed().unwrap_or_default()))
    }

    /// Whether its current attempt was being stopped when it was last seen.
    pub fn is_stopping(&self) -> bool {
        self.job.record().stopping.is_some()
    }

    /// Whether it runs on this machine, as on `local` and `docker`, and not on a cluster.
    pub fn is_on_this_machine(&self) -> bool {
        self.job.context.native(&self.job.record()).keeper
    }

    /// Where the job stands. Never waits for the job.
    ///
    /// If nobody supervises the job, this asks the backend, and fails if that cannot be reached. It
    /// also stops the rest of a gang that it finds to have failed.
    pub async fn poll(&self) -> Result<Status> {
        self.job.poll().await
    }

    /// Waits for the outcome, and supervises the job meanwhile if nobody else does. An error means
    /// that the outcome cannot be learnt, not that the job failed.
    pub async fn wait(&self) -> Result<Status> {
        self.wait_unless(|_| None).await
    }

    /// Cancels the job: SIGTERM now, and SIGKILL after `grace`, by default the job's own. Returns as
    /// soon as the backend confirms the end. A job that has already ended keeps its outcome.
    ///
    /// A second call with a shorter `grace` brings SIGKILL forward.
    pub async fn terminate(&self, grace: Option<Duration>) -> Result<Status> {
        if !self.job.record().status.state.is_final() {
            let grace = grace.unwrap_or_else(|| self.job.grace());
            self.job
                .view
                .send_if_modified(|view| view.refusal.take().is_some());
            self.job.request_stop_here(grace);
            self.job.store.request_stop(&self.job.id, grace)?;
        }
        tokio::select! {
            outcome = self.wait_unless(|view| view.refusal.clone()) => outcome,
            error = self.job.keep_supervisor_awake() => Err(error),
        }
    }

    /// The status now, and after each change until the outcome. A slow reader skips to the latest.
    /// Like [`JobHandle::wait`], this supervises the job if nobody else does.
    pub fn changes(&self) -> StatusStream {
        let next = |state: Option<(Self, Option<Status>)>| async move {
            let (handle, last) = state?;
            let is_news =
                |view: &View| view.fault.is_some() || Some(&view.record.status) != last.as_ref();
            let view = handle.view_when(is_news).await;
            let status = view.record.status.clone();
            Some(match view.fault {
                _ if status.state.is_final() => (Ok(status), None),
                Some(fault) => (Err(fault), None),
                None => (Ok(status.clone()), Some((handle, Some(status)))),
            })
        };
        Feed::new(stream::unfold(Some((self.clone(), None)), next))
    }

    /// Deletes a job that has ended: what is left of it on the backend, its logs and its record.
    /// The workers' [folder](Status::folder) stays.
    pub async fn remove(self) -> Result<()> {
        self.delete(false).await
    }

    /// [`JobHandle::remove`], and the workers' folder too, with all that they wrote in it.
    pub async fn remove_with_folder(self) -> Result<()> {
        self.delete(true).await
    }

    async fn delete(self, with_folder: bool) -> Result<()> {
        let status = self.poll().await?;
        if !status.state.is_final() {
            let error = Error::other(format_args!("{} is still {}", status.id, status.state));
            return Err(error.with_hint("cancel it first"));
        }
        if let Some(copy) = status.folder.filter(|_| with_folder) {
            code::remove_copy(&status.id, copy).await?;
        }
        self.job.outwait_readers().await;
        self.job.doom();
        match self.job.lease().await {
            Ok(lease) => self.job.remove(lease, &self.job.record()).await,
            // Somebody else has just done it.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        }
    }

    async fn wait_unless(&self, objection: impl Fn(&View) -> Option<Error>) -> Result<Status> {
        let trouble = |view: &View| view.fault.clone().or_else(|| objection(view));
        let view = self
            .view_when(|view| view.record.status.state.is_final() || trouble(view).is_some())
            .await;
        match trouble(&view) {
            Some(error) if !view.record.status.state.is_final() => Err(error),
            _ => Ok(view.record.status.clone()),
        }
    }

    /// The first view that passes `test`.
    pub(crate) async fn view_when(&self, test: impl FnMut(&View) -> bool) -> View {
        self.job.drive();
        let mut views = self.view.clone();
        let view = views.wait_for(test).await.map(|view| view.clone());
        // The sender is in `self.job`, so it cannot be gone.
        view.unwrap_or_else(|_| self.view.borrow().clone())
    }
}

impl fmt::Debug for JobHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JobHandle").field(&self.job.id).finish()
    }
}
