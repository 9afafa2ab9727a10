//! Launching held jobs in order, and supervising them.

use std::sync::Arc;
use std::time::Duration;

use opweave_backend::calls::pause_after;
use opweave_job::{JobId, JobSpec};
use opweave_store::{Holder, Record};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::earlier::Earlier;
use crate::choice::{Chooser, Placed};
use crate::job::{Job, Supervisor};
use crate::launchers::Launchers;
use crate::launchers::first_launch::duties;
use crate::{Error, ErrorKind, Notice, Result};

/// The least time between two launches on a cluster, whose other users want its attention too.
const CLUSTER_PACE: Duration = Duration::from_millis(100);
const LAUNCHES_AT_ONCE: u32 = 16;
/// How many threads wait for the disk. Each makes the fork of a local job dearer.
const WRITERS: usize = 2;
/// The most jobs that are supervised at once, since each keeps a file open.
const MOST_SUPERVISED: u32 = 500;
/// `max_running` for jobs on this machine that set none.
const MOST_HERE: u32 = 64;
/// How many times a job's queues are asked for while their backend is away: about a day's worth.
const PLACE_TRIES: usize = 3_000;

pub(in crate::launchers) struct Turns {
    launchers: Launchers,
    is_detached: bool,
    /// Called when nothing more can be launched without waiting.
    on_settled: Option<Box<dyn FnOnce() + Send + Sync>>,
    chooser: Chooser,
    earlier: Earlier,
    next_launch: Instant,
    launching: Arc<Semaphore>,
    writers: Arc<Semaphore>,
    running: JoinSet<()>,
}

impl Turns {
    pub(in crate::launchers) fn new(
        launchers: Launchers,
        is_detached: bool,
        on_settled: impl FnOnce() + Send + Sync + 'static,
    ) -> Self {
        Self {
            launchers,
            is_detached,
            on_settled: Some(Box::new(on_settled)),
            chooser: Chooser::default(),
            earlier: Earlier::default(),
            next_launch: Instant::now(),
            launching: Arc::new(Semaphore::new(LAUNCHES_AT_ONCE as usize)),
            writers: Arc::new(Semaphore::new(WRITERS)),
            running: JoinSet::new(),
        }
    }

    /// Returns when no job is left that needs this process.
    pub(in crate::launchers) async fn take(mut self, holder: Holder, ids: Vec<JobId>) {
        for id in &ids {
            let outcome = self.turn(id, ids.len() > 1).await;
            // The first launch may upload code or pull an image, which the rest then find there.
            if Some(id) == ids.first() {
                self.await_launches().await;
            }
            match outcome {
                // One that was removed meanwhile is not missed.
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    self.launchers.context.warn(error.context(id));
                }
                _ => {}
            }
        }
        drop(holder);
        self.settle().await;
        self.running.join_all().await;
    }

    async fn turn(&mut self, id: &JobId, is_one_of_many: bool) -> Result<()> {
        let mut context = self.launchers.context.clone();
        let record = context.store()?.read(id)?;
        let Some(spec) = record.job.clone().filter(|_| record.is_held()) else {
            return Ok(());
        };
        if let Some(listener) = context.listener.clone().filter(|_| is_one_of_many) {
            let name = record.status.name.clone();
            context.listener = Some(Arc::new(move |notice| match notice {
                Notice::Warning(text) => listener(Notice::Warning(format!("{name}: {text}"))),
                notice => listener(notice),
            }));
        }
        context.input = None;
        let job = Job::new(&context, record.clone())?;
        let placed = tokio::select! {
            biased;
            () = job.given_up() => Err(Error::cancelled()),
            placed = self.await_place(&record, &spec) => placed,
        };
        let permit = Arc::clone(&self.launching).acquire_owned().await;
        let (lease, record) = (job.lease().await?, job.store.read(id)?);
        if !record.is_held() {
            return Ok(());
        }
        let mut supervisor =
            Supervisor::new(job, lease, record).among_many(Arc::clone(&self.writers));
        let is_detached = self.is_detached;
        self.running.spawn(async move {
            let launched = supervisor.launch(placed, is_detached).await;
            drop(permit);
            let alone = supervisor.native();
            let is_free = is_detached
                && !alone.keeper
                && spec.max_running.is_none()
                && duties(alone, &spec).is_empty();
            if launched.is_ok() && !is_free && !supervisor.record().status.state.is_final() {
                supervisor
                    .supervise()
                    .await
                    .unwrap_or_else(|error| context.warn(error));
            }
        });
        Ok(())
    }

    /// Waits for room among the siblings and for the jobs in `after`, and then finds a queue.
    async fn await_place(&mut self, record: &Record, job: &JobSpec) -> Result<Placed> {
        let is_here = self.launchers.context.native(record).keeper;
        let limit = job.max_running.or(is_here.then_some(MOST_HERE));
        let limit = limit.unwrap_or(MOST_SUPERVISED).min(MOST_SUPERVISED);
        while self.running.try_join_next().is_some() {}
        while self.running.len() >= limit as usize {
            self.settle().await;
            self.running.join_next().await;
        }
        let earlier = match self.earlier.look(&self.launchers, job).await? {
            Some(left_to_the_backend) => left_to_the_backend,
            None => {
                self.settle().await;
                self.earlier.wait(&self.launchers, job).await?;
                Vec::new()
            }
        };
        if !is_here {
            sleep_until(self.next_launch).await;
            self.next_launch = Instant::now() + CLUSTER_PACE;
        }
        let bytes = record.code.as_ref().map(|archive| archive.bytes);
        let mut failures = 0;
        loop {
            match self
                .chooser
                .choose(&self.launchers.context, job, bytes)
                .await
            {
                // Or a network that is down for a minute would fail all that wait.
                Err(error) if error.kind() == ErrorKind::Unavailable && failures < PLACE_TRIES => {
                    if failures == 0 {
                        let name = &record.status.name;
                        (self.launchers.context)
                            .warn(format_args!("cannot place {name}; still trying: {error}"));
                    }
                    failures += 1;
                    self.settle().await;
                    sleep(pause_after(failures)).await;
                }
                placed => return Ok(Placed { earlier, ..placed? }),
            }
        }
    }

    async fn settle(&mut self) {
        if self.on_settled.is_some() {
            self.await_launches().await;
            self.on_settled.take().into_iter().for_each(|tell| tell());
        }
    }

    async fn await_launches(&self) {
        drop(self.launching.acquire_many(LAUNCHES_AT_ONCE).await);
    }
}
