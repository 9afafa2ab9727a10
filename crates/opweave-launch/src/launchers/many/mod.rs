//! Jobs that get their records at once, and their launches in turn: a sweep, a job that comes after
//! others, and several that are run again.
//!
//! Until its turn a job is *held*. Its record names a [`Holder`], a lock that the process which is to
//! launch it keeps. Only that process ever does, since no other has the user's environment. If it
//! dies, whoever looks next finds that the job never started.

mod earlier;
mod turns;

use std::env;
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use opweave_job::{JobId, JobSpec, State, Status};
use opweave_store::{Holder, Record};

pub(super) use self::turns::Turns;
use super::first_launch::{duties, kept_warning};
use super::{Launchers, Mode};
use crate::choice::Chooser;
use crate::code::Source;
use crate::supervision::grace;
use crate::{Error, Feed, Result, StatusStream, UserSignals};

/// How many jobs one process follows at once, at two open files each.
const FOLLOWED_AT_ONCE: usize = 400;
/// How many are cancelled or signalled at once.
const CALLS_AT_ONCE: usize = 100;

/// Several jobs to launch. It is made from a [`JobSpec`], or from a list of ids.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Many {
    /// The members of a job's sweep, or else the job alone.
    Sweep(Box<JobSpec>),
    /// Recorded jobs to run again, each with its code. They take their turns oldest first.
    Again(Vec<JobId>),
}

impl From<JobSpec> for Many {
    fn from(job: JobSpec) -> Self {
        Self::Sweep(Box::new(job))
    }
}

impl From<Vec<JobId>> for Many {
    fn from(ids: Vec<JobId>) -> Self {
        Self::Again(ids)
    }
}

/// The jobs that have been recorded so far.
struct Held {
    name: String,
    ids: Vec<JobId>,
    chooser: Chooser,
}

impl Launchers {
    /// Records the jobs, and returns their ids. Each is launched in its turn, on the queue that is
    /// best by then, by one [keeper](Launchers::keeper) or else by a task of this runtime.
    pub async fn launch_all(&self, jobs: impl Into<Many>) -> Result<Vec<JobId>> {
        self.start_all(jobs.into(), false, pending()).await
    }

    /// [`Launchers::launch_all`], to go on without this process. Returns once all are launched that
    /// need not wait. A [warning](crate::Notice::Warning) says what depends on this machine.
    pub async fn detach_all(&self, jobs: impl Into<Many>) -> Result<Vec<JobId>> {
        self.start_all(jobs.into(), true, pending()).await
    }

    /// One of those two. If `cancel` comes first, the jobs are cancelled, and the error says so.
    pub async fn start_all(
        &self,
        jobs: Many,
        detach: bool,
        cancel: impl Future<Output = ()>,
    ) -> Result<Vec<JobId>> {
        let mode = if detach {
            Mode::Detached
        } else {
            Mode::Attached
        };
        if detach && self.without_keeper {
            return Err(Error::invalid(
                "jobs that wait for their turn cannot be detached without a keeper",
            ));
        }
        let mut held = Held {
            name: JobId::generate("local", None, &format!("p{}", std::process::id()))?
                .slug()
                .to_owned(),
            ids: Vec::new(),
            chooser: Chooser::new(),
        };
        let holder = self.context.store()?.hold(&held.name)?;
        let mut cancel = pin!(cancel.fuse());
        let recorded = tokio::select! {
            biased;
            () = &mut cancel => Err(Error::cancelled()),
            recorded = self.record_all(jobs, &mut held) => recorded,
        };
        let Held { name, ids, .. } = held;
        let handed_over = match recorded {
            Ok(()) => self.hand_over(holder, name, &ids, mode).await,
            Err(error) => Err(error),
        };
        let settled = match handed_over {
            Ok(settled) => settled,
            Err(error) => return Err(self.undo(&ids, error).await),
        };
        tokio::select! {
            biased;
            () = settled => {}
            () = &mut cancel => {
                self.terminate_all(&ids, None).await?;
                return Err(Error::cancelled());
            }
        }
        if detach {
            self.warn_of_keeper(&ids);
        }
        Ok(ids)
    }

    /// Each job's status from its launch on, and after each change until its outcome. This
    /// supervises those that nobody else does.
    pub fn changes(&self, ids: Vec<JobId>) -> StatusStream {
        let launchers = self.clone();
        // Held jobs are launched in order, so it is enough to watch the first.
        let open = move |id: JobId| {
            let launchers = launchers.clone();
            async move {
                let handle = launchers.attach(&id).await?;
                let is_open = !handle.job.record().status.state.is_final();
                let awaited = is_open.then(|| handle.job.store.await_outcome(&id).ok());
                (handle.view_when(|view| !view.record.is_held() || view.fault.is_some())).await;
                Ok::<_, Error>(handle.changes().inspect(move |_| _ = &awaited))
            }
        };
        let all = stream::iter(ids).then(open);
        Feed::new(all.try_flatten_unordered(FOLLOWED_AT_ONCE))
    }

    /// Waits for every job's outcome, and gives them in the same order.
    pub async fn wait_all(&self, ids: &[JobId]) -> Result<Vec<Status>> {
        let mut ended = std::collections::HashMap::new();
        let mut changes = self.changes(ids.to_vec());
        while let Some(status) = changes.try_next().await? {
            ended.insert(status.id.clone(), status);
        }
        Ok(ids.iter().filter_map(|id| ended.get(id).cloned()).collect())
    }

    /// [Cancels](crate::JobHandle::terminate) the jobs, so that none starts in the place of another.
    pub async fn terminate_all(
        &self,
        ids: &[JobId],
        grace: Option<Duration>,
    ) -> Result<Vec<Status>> {
        self.request_stops(ids, grace, |_| true)?;
        let stop = |id: JobId| async move { self.attach(&id).await?.terminate(grace).await };
        let stops = stream::iter(ids.to_vec()).map(stop).buffered(CALLS_AT_ONCE);
        stops.collect::<Vec<_>>().await.into_iter().collect()
    }

    /// [`UserSignals::pass_to`], for those of these jobs that are running at the time.
    pub async fn pass_signals<Never>(&self, signals: &mut UserSignals, ids: &[JobId]) -> Never {
        loop {
            let signal = signals.next().await;
            let pass = async |id| {
                let job = self.attach(id).await?;
                match job.poll().await?.state {
                    State::Running => job.signal(signal).await,
                    _ => Ok(()),
                }
            };
            let warn = async |id| pass(id).await.unwrap_or_else(|it| self.context.warn(it));
            (stream::iter(ids).for_each_concurrent(CALLS_AT_ONCE, warn)).await;
        }
    }

    /// Asks whoever supervises those that are `meant` to cancel them, the last first.
    pub(super) fn request_stops(
        &self,
        ids: &[JobId],
        chosen: Option<Duration>,
        meant: impl Fn(&Record) -> bool,
    ) -> Result<()> {
        let store = self.context.store()?;
        let records = ids.iter().rev().filter_map(|id| store.read(id).ok());
        for record in records.filter(|it| !it.status.state.is_final() && meant(it)) {
            store.request_stop(&record.status.id, chosen.unwrap_or(grace(&record)))?;
        }
        Ok(())
    }

    async fn record_all(&self, jobs: Many, held: &mut Held) -> Result<()> {
        let ids = match jobs {
            Many::Sweep(job) => return self.record(*job, self.model()?, held).await,
            Many::Again(ids) => ids,
        };
        let mut jobs = Vec::new();
        for id in ids {
            jobs.push(self.attach(&id).await?);
        }
        // A job can come `after` the new run of another only if that has been recorded.
        jobs.sort_by_key(|old| old.job.record().created);
        for old in jobs {
            let like = old.job.record().as_ref().clone();
            self.record(old.recorded()?, Some(like), held).await?;
        }
        Ok(())
    }

    /// Records the members of one job, between its hooks.
    async fn record(&self, mut job: JobSpec, like: Option<Record>, held: &mut Held) -> Result<()> {
        self.fill_in(&mut job, like.as_ref()).await?;
        let (before, mut entered) = (held.ids.len(), 0);
        let outcome = async {
            self.enter_hooks(&mut job, &mut entered).await?;
            self.launcher_for(&mut job)?;
            self.record_members(&job, like.as_ref(), held).await
        }
        .await;
        let first = outcome.as_ref().map(|()| held.ids.get(before));
        if let Some(first) = first.transpose() {
            self.leave_hooks(&job, entered, first).await;
        }
        outcome
    }

    async fn record_members(
        &self,
        job: &JobSpec,
        like: Option<&Record>,
        held: &mut Held,
    ) -> Result<()> {
        let (placed, mut code) = self.look_ahead(job, like, &mut held.chooser).await?;
        let here = env::current_dir()
            .ok()
            .and_then(|it| Some(it.to_str()?.to_owned()));
        let why = match job.after.as_slice() {
            [] => "waits for its turn".to_owned(),
            [only] => format!("waits for {only} to succeed"),
            all => format!("waits for {} jobs to succeed", all.len()),
        };
        for member in job.members() {
            let (job, mut supervisor) = self.create(|| {
                let mut record = placed.new_record(member.job.clone(), like)?;
                record.origin = record.origin.or(here.clone());
                record.values.extend(member.values.clone());
                (record.holder, record.status.message) =
                    (Some(held.name.clone()), Some(why.clone()));
                Ok(record)
            })?;
            held.ids.push(job.id.clone());
            if let Some(source) = code.take() {
                supervisor.ship(source, &placed).await?;
            }
            code = (supervisor.put_off()?.code).map(|archive| Source::Job(job.id.clone(), archive));
        }
        Ok(())
    }

    /// Gives the jobs to whoever launches them. What it returns ends when the caller may go.
    async fn hand_over(
        &self,
        holder: Holder,
        name: String,
        ids: &[JobId],
        mode: Mode,
    ) -> Result<futures::future::BoxFuture<'static, ()>> {
        if self.wants_keeper(mode) && !ids.is_empty() {
            return self.keep_all(name, ids.to_vec(), mode).await;
        }
        tokio::spawn(Turns::new(self.clone(), false, || ()).take(holder, ids.to_vec()));
        Ok(futures::future::ready(()).boxed())
    }

    /// Deletes jobs of which none has been launched.
    async fn undo(&self, ids: &[JobId], error: Error) -> Error {
        for id in ids {
            let remove = async {
                let job = self.attach(id).await?.job;
                job.remove(job.lease().await?, &job.record()).await
            };
            // The first error is the one to report.
            let _ = remove.await;
        }
        error
    }

    fn warn_of_keeper(&self, ids: &[JobId]) {
        let last = ids
            .last()
            .and_then(|id| self.context.store().ok()?.read(id).ok());
        let last = last.filter(|it| !self.context.native(it).keeper && !it.status.state.is_final());
        let Some((record, job)) = last.as_ref().and_then(|it| Some((it, it.job.as_ref()?))) else {
            return;
        };
        let mut duties = duties(self.context.native(record), job);
        duties.extend(
            record
                .is_held()
                .then_some("launching what waits for its turn or for `after`"),
        );
        if !duties.is_empty() {
            (self.context).warn(kept_warning(record.backend(), &duties.join(", ")));
        }
    }
}
