//! The process that holds a job's lease: it does what [`Supervision`] says, and tells it the answers.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use opweave_backend::calls::retry;
use opweave_backend::{Attempt, Detached, Launch, Run, Secrets};
use opweave_job::JobSpec;
use opweave_store::{Lease, Record};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::Job;
use crate::choice::{self, Placed};
use crate::code::{self, Source};
use crate::supervision::{Action, Event, Now, Seen, Supervision, Wait};
use crate::{Error, ErrorKind, Result};

/// How long stopping waits for a last poll, which may show that the job has ended by itself.
const LAST_POLL: Duration = Duration::from_secs(2);
/// How often an outcome that could not be written is tried again.
const SAVE_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Supervisor {
    job: Arc<Job>,
    lease: Lease,
    state: Supervision,
    saved: Record,
    /// Whether the last write of the record failed.
    is_unsaved: bool,
    /// Whether it goes once the first launch is made, or is a keeper, whose machine may sleep.
    is_detached: bool,
}

impl Supervisor {
    pub(crate) fn new(job: Arc<Job>, lease: Lease, record: Record) -> Self {
        let mut state = Supervision::new(record.clone(), native(&job), now(&job));
        let is_kept = job.is_kept.load(Ordering::Acquire);
        state.attended = is_kept;
        Self {
            saved: record,
            is_unsaved: false,
            is_detached: is_kept,
            job,
            lease,
            state,
        }
    }

    /// Makes the job's first launch. On an error, nothing of it is left on the backend.
    pub(crate) async fn launch(
        &mut self,
        placed: Placed,
        code: Option<Source>,
        is_detached: bool,
    ) -> Result<()> {
        self.is_detached = is_detached;
        if let Some(code) = code {
            let (job, copy) = (
                Arc::clone(&self.job),
                self.state.record.status.folder.clone(),
            );
            let spec = self.spec()?.clone();
            let ship = move || {
                let is_cancelled = || job.stop_request().is_some();
                let check = |bytes| job.launcher.check_code(&spec, bytes);
                code.ship(&job.context, &job.id, copy.as_deref(), check, is_cancelled)
            };
            self.state.record.code = Some(code::on_a_thread(ship).await?);
        }
        let attempt = self.prepare(placed, 1);
        self.until_poll(Event::Placed(attempt)).await.map(drop)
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
        while self.is_unsaved && self.job.wants_record() {
            sleep(SAVE_INTERVAL).await;
            self.save(true);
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
        self.job.remove(self.lease, &self.state.record).await
    }

    /// Does all that follows from `event`, up to the next poll. There is none if the job is over.
    async fn until_poll(&mut self, event: Event) -> Result<Option<Wait>> {
        let mut next = Some(event);
        while let Some(event) = next.take() {
            for action in self.state.step(event, now(&self.job)) {
                match action {
                    Action::Warn(message) => self.job.context.warn(message),
                    Action::Refuse(error) => {
                        self.job.view.send_modify(|view| view.refusal = Some(error));
                    }
                    Action::Save { sync } => self.save(sync),
                    Action::Poll(wait) => return Ok(Some(wait)),
                    Action::Signal(grace) => next = Some(self.signal(grace).await?),
                    Action::Clear { remove } => {
                        next = Some(Event::Cleared(self.clear(remove).await))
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
        Ok(Seen {
            progress: self.job.call("poll", run.poll()).await?,
            attempt: run.attempt(),
            restarted: run.restarted(),
            activity: None,
        })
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
    async fn place(&self, number: u32) -> Result<Box<Attempt>> {
        let (launcher, context, spec) =
            (self.job.launcher.as_ref(), &self.job.context, self.spec()?);
        let placed = retry(|| async {
            let mut candidates = choice::candidates(launcher, spec, context).await?;
            candidates.retain(|it| {
                !it.as_ref()
                    .is_some_and(|it| self.state.has_tried(number, it))
            });
            choice::place(launcher, spec, candidates, context).await
        });
        self.prepare(placed.await?, number)
    }

    fn prepare(&self, placed: Placed, number: u32) -> Result<Box<Attempt>> {
        let (record, spec) = (&self.state.record, self.spec()?.clone());
        let attempt = placed.attempt(&self.job.store, record, spec);
        let attempt = attempt.numbered(number, self.state.restarts_from(number));
        let created = DirBuilder::new().mode(0o700).create(attempt.dir());
        let what = format_args!("create {}", attempt.dir().display());
        created.map_err(|cause| Error::cannot(what, cause))?;
        Ok(Box::new(attempt))
    }

    async fn hand_over(&self, attempt: Attempt) -> Event {
        let job = &self.job;
        let launched = async {
            let secrets = Secrets::of(
                job.launcher.fetches_secrets(),
                attempt.job(),
                &job.context.secrets,
            )?;
            let (cancel, cancelled) = watch::channel(false);
            let launch = Launch::new(attempt, secrets, job.context.clone(), cancelled);
            let launch = launch.detached(self.is_detached);
            let launching = launch.hiding_secrets(job.call("launch", job.launcher.launch(&launch)));
            let relay = async {
                job.stop_requested(None).await;
                cancel.send_replace(true);
                std::future::pending().await
            };
            let run = tokio::select! {
                run = launching => job.keep_run(launch.attempt().name(), run?),
                never = relay => never,
            };
            // Asking this machine costs little, and then `status` is right from the first.
            let seen = match native(job).keeper {
                true => self.poll(run.as_ref()).await.ok(),
                false => None,
            };
            Ok((run.locator(), seen))
        };
        Event::Launched(launched.await)
    }

    fn spec(&self) -> Result<&JobSpec> {
        let spec = self.job.spec.as_deref();
        spec.ok_or_else(|| Error::other("the job was launched from another machine"))
    }

    /// Shows the record to handles, and to other processes. A full disk does not end supervision.
    fn save(&mut self, sync: bool) {
        let record = &self.state.record;
        if *record == self.saved {
            return;
        }
        let status = &record.status;
        tracing::debug!(
            "{}: attempt {} is {}",
            status.id,
            status.attempt,
            status.state
        );
        let written = match sync {
            true => self.lease.write(record),
            false => self.lease.write_unsynced(record),
        };
        self.job.publish(record);
        match &written {
            Ok(()) => self.saved = record.clone(),
            Err(_) if self.is_unsaved => {}
            Err(error) => self.job.context.warn(error),
        }
        self.is_unsaved = written.is_err();
    }
}

/// What the job's backend does by itself.
fn native(job: &Job) -> Detached {
    let spec = job.spec.as_ref();
    spec.map_or_else(Detached::default, |spec| job.launcher.detached(spec))
}

fn now(job: &Job) -> Now {
    Now {
        instant: Instant::now(),
        time: SystemTime::now(),
        cancel: job.stop_request(),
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
