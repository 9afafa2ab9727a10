//! The process that holds a job's lease: it does what [`Supervision`] says, and tells it the answers.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use opweave_backend::calls::retry;
use opweave_backend::{Attempt, Client, Detached, Launch, Outcome, Progress, Run, Secrets};
use opweave_job::{JobSpec, Reason, State};
use opweave_store::{Lease, Record};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::Job;
use super::recorder::Recorder;
use crate::choice::{Chooser, Placed};
use crate::code::{self, Source};
use crate::supervision::{Action, Event, Now, Prepared, Seen, Supervision, Wait};
use crate::{Error, ErrorKind, Result};

/// How long stopping waits for a last poll, which may show that the job has ended by itself.
const LAST_POLL: Duration = Duration::from_secs(2);
/// How often an outcome that could not be written is tried again.
const SAVE_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Supervisor {
    job: Arc<Job>,
    recorder: Recorder,
    state: Supervision,
    /// Whether it goes once the first launch is made, or is a keeper, whose machine may sleep.
    is_detached: bool,
}

impl Supervisor {
    pub(crate) fn new(job: Arc<Job>, lease: Lease, record: Record) -> Self {
        let mut state = Supervision::new(record.clone(), job.context.native(&record), now(None));
        // Only a keeper is at home before it has launched anything.
        let is_kept = job.is_at_home.load(Ordering::Acquire);
        state.attended = is_kept;
        Self {
            recorder: Recorder::new(lease, record),
            is_detached: is_kept,
            job,
            state,
        }
    }

    /// For one of many on a thread, which leaves its waits for the disk to one of these `writers`.
    pub(crate) fn among_many(mut self, writers: Arc<Semaphore>) -> Self {
        self.recorder.writers = Some(writers);
        self
    }

    /// Packs the job's code for its first launch.
    pub(crate) async fn ship(&mut self, code: Source, placed: &Placed) -> Result<()> {
        let (job, launcher) = (Arc::clone(&self.job), Arc::clone(&placed.launcher));
        let spec = placed.job.clone();
        let ship = move || {
            let is_cancelled = || job.stop_request().is_some();
            let check = |bytes| launcher.check_code(&spec, bytes);
            code.ship(&job.context, &job.id, check, is_cancelled)
        };
        self.state.record.code = Some(code::on_a_thread(ship).await?);
        Ok(())
    }

    /// Makes the job's first launch. On an error, nothing of it is left on the backend. For a job
    /// that was held, the error is its outcome instead.
    pub(crate) async fn launch(&mut self, placed: Result<Placed>, is_detached: bool) -> Result<()> {
        (self.is_detached, self.state.attended) = (is_detached, true);
        self.job.is_at_home.store(true, Ordering::Release);
        let prepared = async { self.prepare(placed?, 1).await }.await;
        self.until_poll(Event::Placed(prepared)).await.map(drop)
    }

    pub(crate) fn record(&self) -> &Record {
        &self.state.record
    }

    /// What the job's backend does by itself.
    pub(crate) fn native(&self) -> Detached {
        self.job.context.native(&self.state.record)
    }

    /// Writes the record of a job that is to be launched later, and gives up the lease.
    pub(crate) fn put_off(self) -> Result<Record> {
        self.recorder.put_off(&self.state.record)?;
        Ok(self.state.record)
    }

    /// Runs until the job's record has its outcome.
    pub(crate) async fn supervise(&mut self) -> Result<()> {
        let mut event = self.attach().await?;
        while let Some(wait) = self.until_poll(event).await? {
            let run = self.run().await?;
            event = self.poll_after(wait, run.as_ref()).await;
            let lost = &mut self.state.record.lost_output;
            *lost = lost.take().or_else(|| run.lost_output());
        }
        // With the lease free and no outcome on the disk, the next process would call the job lost.
        while self.recorder.is_behind && self.job.wants_record() {
            sleep(SAVE_INTERVAL).await;
            self.save(true).await;
        }
        Ok(())
    }

    /// Looks once. This stops a gang that has failed, but enforces no limit and launches nothing.
    pub(crate) async fn glance(mut self) -> Result<()> {
        let attached = self.attach().await?;
        if self.until_poll(attached).await?.is_some() {
            let run = self.run().await?;
            let seen = retry(|| self.poll(run.as_ref())).await?;
            self.until_poll(Event::Polled { seen, asked: None }).await?;
        }
        Ok(())
    }

    /// Deletes a job whose launch has not come about, and all that is left of it.
    pub(crate) async fn remove(self) -> Result<()> {
        if let Some(copy) = self.state.record.status.folder.clone() {
            code::remove_copy(&self.job.id, copy).await?;
        }
        (self
            .job
            .remove(self.recorder.into_lease()?, &self.state.record))
        .await
    }

    /// Does all that follows from `event`, up to the next poll. There is none if the job is over.
    async fn until_poll(&mut self, event: Event) -> Result<Option<Wait>> {
        let mut next = Some(event);
        while let Some(event) = next.take() {
            // A poll follows these at once, and then the job's folder is read for requests.
            let cancel = match event {
                Event::Attached(Some(_)) | Event::Launched(Ok(_)) => None,
                _ => self.job.stop_request(),
            };
            for action in self.state.step(event, now(cancel)) {
                match action {
                    Action::Warn(message) => self.job.context.warn(message),
                    Action::Refuse(error) => {
                        self.job.view.send_modify(|view| view.refusal = Some(error));
                    }
                    Action::Save { sync } => self.save(sync).await,
                    Action::Poll(wait) => return Ok(Some(wait)),
                    Action::Signal(grace) => next = Some(self.signal(grace).await?),
                    Action::Clear { remove } => {
                        next = Some(Event::Cleared(self.clear(remove).await))
                    }
                    Action::Seek(ended) => {
                        next = Some(Event::Sought(
                            self.job.seek(&self.state.record, &ended).await,
                        ))
                    }
                    Action::Place(number) => next = Some(Event::Placed(self.place(number).await)),
                    Action::Launch(attempt) => next = Some(self.hand_over(*attempt).await),
                    Action::Abandon(error) => return Err(error),
                }
            }
        }
        Ok(None)
    }

    /// The run of the current launch.
    async fn run(&self) -> Result<Arc<dyn Run>> {
        match self.state.record.launches.last() {
            Some(last) if !last.removed => retry(|| self.job.run(last)).await,
            _ => Err(Error::new(ErrorKind::NotFound, "the job has no launch")),
        }
    }

    async fn attach(&self) -> Result<Event> {
        match self.run().await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Event::Attached(None)),
            run => Ok(Event::Attached(Some(run?.locator()))),
        }
    }

    async fn poll_after(&self, wait: Wait, run: &dyn Run) -> Event {
        let signal_due = || async {
            tokio::select! {
                () = until(wait.signal) => {}
                () = self.job.stop_requested(wait.heeded) => {}
            }
        };
        tokio::select! {
            biased;
            () = until(wait.until) => {}
            () = until(wait.activity) => {}
            () = run.changed(), if wait.on_change => {}
            () = signal_due() => {}
        }
        let asked = Some(Instant::now());
        let look = async {
            let mut seen = self.poll(run).await?;
            if wait.activity.is_some_and(|due| Some(due) <= asked) {
                seen.activity = Some(self.job.call("activity", run.activity()).await);
            }
            Ok(seen)
        };
        tokio::select! {
            biased;
            polled = look => match polled {
                Ok(seen) => Event::Polled { seen, asked },
                Err(error) => Event::PollFailed(Some(error)),
            },
            () = async { signal_due().await; sleep(LAST_POLL).await } => Event::PollFailed(None),
        }
    }

    async fn poll(&self, run: &dyn Run) -> Result<Seen> {
        let mut progress = self.job.call("poll", run.poll()).await?;
        if let Progress::Failing(failure) | Progress::Ended(Outcome::Failed(failure)) =
            &mut progress
            && failure.reason == Reason::NeverStarted
            && let Some(obstacle) = self.failed_earlier().await
        {
            failure.message = obstacle;
        }
        Ok(Seen {
            progress,
            times: run.times(),
            attempt: run.attempt(),
            restarted: run.restarted(),
            activity: None,
        })
    }

    /// Names the job in `after` for whose sake the backend has dropped this one, if there is one.
    async fn failed_earlier(&self) -> Option<String> {
        for id in &self.spec().ok()?.after {
            if self.job.context.has_ended(id).await
                && let Ok(Record { status, .. }) = self.job.store.read(&id.parse().ok()?)
                && status.state != State::Succeeded
            {
                return Some(super::unmet(&status).message().to_owned());
            }
        }
        None
    }

    async fn signal(&self, grace: Duration) -> Result<Event> {
        let (run, what) = (self.run().await?, format!("terminate within {grace:.0?}"));
        let outcome = self.job.call(&what, run.terminate(grace)).await;
        Ok(Event::Signalled { grace, outcome })
    }

    async fn clear(&self, remove: bool) -> Result<bool> {
        let run = self.run().await?;
        let mut outcome = retry(|| self.job.call("finish", run.finish())).await;
        if remove {
            outcome = retry(|| self.job.call("remove", run.remove())).await;
        }
        outcome.map(|()| remove)
    }

    /// Ranks the queues afresh, leaving out those in which this attempt has already waited.
    async fn place(&mut self, number: u32) -> Result<Box<Prepared>> {
        let (state, context, spec) = (&self.state, &self.job.context, self.spec()?);
        let bytes = state.record.code.as_ref().map(|archive| archive.bytes);
        let placed = retry(|| async {
            let mut chooser = Chooser::new();
            let mut all = chooser.candidates(context, spec).await?;
            all.retain(|it| it.as_ref().is_none_or(|it| state.may_use(number, it)));
            let mut untried = all.clone();
            untried.retain(|it| it.as_ref().is_none_or(|it| !state.has_tried(number, it)));
            match chooser.place(context, spec, untried, bytes).await {
                // The queue that it has just left was the last after all.
                Err(_) if spec.keep_waiting == Some(true) => {
                    let placed = chooser.place(context, spec, all, bytes).await?;
                    Ok(Placed {
                        is_last: true,
                        ..placed
                    })
                }
                placed => placed,
            }
        });
        let placed = placed.await?;
        self.prepare(placed, number).await
    }

    async fn prepare(&mut self, placed: Placed, number: u32) -> Result<Box<Prepared>> {
        let (store, id) = (&self.job.store, &self.job.id);
        if let Some(copy) = placed.copy(store, id)? {
            self.state.record.status.folder = Some(copy.clone());
            code::unpack(store.archive(id), copy).await?;
        }
        let (native, is_last) = (placed.launcher.detached(&placed.job), placed.is_last);
        let attempt = placed.attempt(store, &self.state.record)?;
        let attempt = attempt.numbered(number, self.state.restarts_from(number));
        let created = DirBuilder::new().mode(0o700).create(attempt.dir());
        let what = format_args!("create {}", attempt.dir().display());
        created.map_err(|cause| Error::cannot(what, cause))?;
        Ok(Box::new(Prepared {
            attempt,
            native,
            is_last,
        }))
    }

    async fn hand_over(&mut self, attempt: Attempt) -> Event {
        let job = &self.job;
        let launched = async {
            let launcher = job.context.launcher(self.state.record.backend())?;
            let secrets = Secrets::of(
                launcher.fetches_secrets(),
                attempt.job(),
                &job.context.secrets,
            )?;
            let (cancel, cancelled) = watch::channel(false);
            let launch = Launch::new(attempt, secrets, job.context.clone(), cancelled);
            let is_at_home = job.is_at_home.load(Ordering::Acquire);
            let launch = launch.detached(self.is_detached).at_home(is_at_home);
            let launching = launch.hiding_secrets(job.call("launch", launcher.launch(&launch)));
            let relay = async {
                job.stop_requested(None).await;
                cancel.send_replace(true);
                std::future::pending().await
            };
            let run = tokio::select! {
                run = launching => job.keep_run(launch.attempt().name(), run?),
                never = relay => never,
            };
            // While its siblings have their turn a short job may end, which saves writing that it runs.
            if self.recorder.writers.is_some() {
                tokio::task::yield_now().await;
            }
            // Asking this machine costs little, and then `status` is right from the first.
            let seen = match self.native().keeper {
                true => self.poll(run.as_ref()).await.ok(),
                false => None,
            };
            Ok((run, seen))
        };
        let launched: Result<_> = launched.await;
        if let (Ok((run, _)), Some(last)) = (&launched, self.state.record.launches.last_mut()) {
            last.backend_id = run.backend_id();
        }
        Event::Launched(launched.map(|(run, seen)| (run.locator(), seen)))
    }

    fn spec(&self) -> Result<&JobSpec> {
        let spec = self.job.spec.as_deref();
        spec.ok_or_else(|| Error::other("the job was launched from another machine"))
    }

    async fn save(&mut self, sync: bool) {
        (self.recorder.save(&self.job, &self.state.record, sync)).await;
    }
}

fn now(cancel: Option<Duration>) -> Now {
    Now {
        instant: Instant::now(),
        time: SystemTime::now(),
        cancel,
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        // A timer would wait for its next tick.
        Some(deadline) if deadline <= Instant::now() => {}
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
