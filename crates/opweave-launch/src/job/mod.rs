//! One job as this process knows it: what its handles and its supervisor share.

mod open;
mod recorder;
mod stopped;
mod supervisor;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opweave_backend::calls::{retry, traced};
use opweave_backend::{Attach, Run};
use opweave_job::{JobId, JobSpec, Settings, State, Status};
use opweave_store::{Launched, Lease, Record, Store};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

pub(crate) use self::supervisor::Supervisor;
use crate::context::Context;
use crate::{Error, ErrorKind, Launcher, Result, supervision};

/// How often a job's folder is read for what other processes have written there.
const FOLDER_INTERVAL: Duration = Duration::from_millis(50);
/// The same for a record that has not changed for long, since there may be hundreds of them.
const QUIET_INTERVAL: Duration = Duration::from_millis(500);
/// How long a removal waits for those who have yet to read the outcome.
const READERS_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Job {
    pub(crate) id: JobId,
    pub(crate) spec: Option<Arc<JobSpec>>,
    /// That of its first launch.
    pub(crate) launcher: Arc<dyn Launcher>,
    pub(crate) store: Store,
    pub(crate) context: Arc<Context>,
    pub(crate) view: watch::Sender<View>,
    /// The shortest grace period with which this process has asked to cancel the job.
    stop: watch::Sender<Option<Duration>>,
    /// By the name of their launch.
    runs: Mutex<HashMap<String, Arc<dyn Run>>>,
    driven: AtomicBool,
    /// Set once this process is to delete the job.
    is_doomed: AtomicBool,
    /// Set in the process that made the job's first launch, and in the keeper that it left.
    pub(crate) is_at_home: AtomicBool,
}

/// What handles see.
#[derive(Clone)]
pub(crate) struct View {
    pub(crate) record: Arc<Record>,
    /// Why the record will not be kept up to date any more.
    pub(crate) fault: Option<Error>,
    /// Why the backend will not stop the job, where asking again cannot help.
    pub(crate) refusal: Option<Error>,
}

impl Job {
    pub(crate) fn new(context: &Context, record: Record) -> Result<Arc<Self>> {
        let (mut context, store) = (context.clone(), context.store()?);
        // Wherever the default is later on.
        context.state_dir = Some(store.dir().to_owned());
        Ok(Arc::new(Self {
            id: record.status.id.clone(),
            spec: record.job.clone().map(Arc::new),
            launcher: Arc::clone(context.launcher(record.status.id.backend())?),
            context: Arc::new(context),
            view: watch::Sender::new(View {
                record: Arc::new(record),
                fault: None,
                refusal: None,
            }),
            stop: watch::Sender::new(None),
            runs: Mutex::default(),
            driven: AtomicBool::new(false),
            is_doomed: AtomicBool::new(false),
            is_at_home: AtomicBool::new(false),
            store,
        }))
    }

    pub(crate) fn record(&self) -> Arc<Record> {
        Arc::clone(&self.view.borrow().record)
    }

    pub(crate) fn publish(&self, record: &Record) {
        self.view.send_if_modified(|view| {
            // A slow reader of the record must not undo an outcome.
            let is_news = *view.record != *record && !view.record.status.state.is_final();
            if is_news {
                view.record = Arc::new(record.clone());
            }
            is_news
        });
    }

    pub(crate) fn grace(&self) -> Duration {
        supervision::grace(&self.record())
    }

    /// Makes a call to the job's backend, and logs it.
    pub(crate) async fn call<T>(
        &self,
        what: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        traced(&format!("{}: {what}", self.id), call).await
    }

    /// The run of a launch, attaching to it the first time.
    pub(crate) async fn run(&self, launched: &Launched) -> Result<Arc<dyn Run>> {
        if let Some(run) = self.runs.lock().get(&launched.name) {
            return Ok(Arc::clone(run));
        }
        Ok(self.keep_run(&launched.name, self.attach(launched).await?))
    }

    async fn attach(&self, launched: &Launched) -> Result<Box<dyn Run>> {
        let settings = match &self.spec {
            Some(spec) => spec.settings.clone(),
            None => self.context.filled_in(Settings::default()),
        };
        let target = Attach::new(&self.store, &self.id, launched, self.spec.clone(), settings);
        let target = target.client(self.context.clone());
        let backend = launched.backend.as_deref().unwrap_or(self.id.backend());
        let launcher = self.context.launcher(backend)?;
        self.call("attach", launcher.attach(&target)).await
    }

    fn keep_run(&self, name: &str, run: Box<dyn Run>) -> Arc<dyn Run> {
        Arc::clone(
            self.runs
                .lock()
                .entry(name.to_owned())
                .or_insert(run.into()),
        )
    }

    /// Tells a supervisor in this process to cancel the job.
    pub(crate) fn request_stop_here(&self, grace: Duration) {
        self.stop
            .send_modify(|asked| *asked = Some(asked.map_or(grace, |asked| asked.min(grace))));
    }

    /// The shortest grace period with which any process has asked to cancel the job.
    pub(crate) fn stop_request(&self) -> Option<Duration> {
        let here = *self.stop.borrow();
        here.into_iter()
            .chain(self.store.stop_request(&self.id))
            .min()
    }

    /// Returns once there is a request to cancel that is more urgent than `known`. The folder
    /// is first read after a pause, since supervision reads it at each step.
    pub(crate) async fn stop_requested(&self, known: Option<Duration>) {
        let mut here = self.stop.subscribe();
        let is_old = |asked| known.is_some_and(|known| asked >= known);
        let mut asked = *here.borrow_and_update();
        while asked.is_none_or(is_old) {
            let _ = timeout(FOLDER_INTERVAL, here.changed()).await;
            asked = self.stop_request();
        }
    }

    pub(crate) async fn poll(self: &Arc<Self>) -> Result<Status> {
        self.refresh().await?;
        Ok(self.record().status.clone())
    }

    /// Brings the view up to date, without waiting for the job.
    async fn refresh(self: &Arc<Self>) -> Result<()> {
        if self.record().status.state.is_final() {
            return Ok(());
        }
        if self.driven.load(Ordering::Acquire) {
            return self.view.borrow().fault.clone().map_or(Ok(()), Err);
        }
        match self.take_over()? {
            Some(supervisor) => supervisor.glance().await,
            None => Ok(()),
        }
    }

    /// Reads the record, and becomes the supervisor if the job needs one.
    fn take_over(self: &Arc<Self>) -> Result<Option<Supervisor>> {
        let known = self.record();
        let holder = known.holder.as_deref().filter(|_| known.is_held());
        if holder.is_some_and(|it| self.stop_request().is_none() && self.store.is_held(it)) {
            self.publish(&self.store.read(&self.id)?);
            return Ok(None);
        }
        let lease = self.store.try_lease(&self.id)?;
        let record = self.store.read(&self.id)?;
        self.publish(&record);
        let lease = lease.filter(|_| !record.status.state.is_final());
        Ok(lease.map(|lease| Supervisor::new(Arc::clone(self), lease, record)))
    }

    /// Makes sure that a task keeps the view up to date until the job ends.
    pub(crate) fn drive(self: &Arc<Self>) {
        self.drive_with(Arc::clone(self).keep_up());
    }

    /// Reads the record while another process supervises, and supervises once none does.
    pub(crate) async fn keep_up(self: Arc<Self>) -> Result<()> {
        let (began, mut asked) = (Instant::now(), self.stop.subscribe());
        while !self.record().status.state.is_final() && !self.view.is_closed() {
            if let Some(mut supervisor) = self.take_over()? {
                return supervisor.supervise().await;
            }
            if !self.record().status.state.is_final() {
                let pause = match *asked.borrow_and_update() {
                    Some(_) => FOLDER_INTERVAL,
                    None => (began.elapsed() / 50).clamp(FOLDER_INTERVAL, QUIET_INTERVAL),
                };
                let _ = timeout(pause, asked.changed()).await;
            }
        }
        Ok(())
    }

    /// Spawns `driver` as the task that keeps the view up to date, unless there is one.
    pub(crate) fn drive_with(
        self: &Arc<Self>,
        driver: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        if self.driven.swap(true, Ordering::AcqRel) {
            return;
        }
        self.view
            .send_if_modified(|view| view.fault.take().is_some());
        let mut guard = DriverGuard {
            may_pass: false,
            job: Arc::clone(self),
            fault: Some(Error::other(format_args!(
                "the task that supervised {} is gone",
                self.id
            ))),
        };
        tokio::spawn(async move {
            guard.fault = driver.await.err();
            guard.may_pass = guard.fault.is_some();
            drop(guard);
        });
    }

    /// Has this process give up on an outcome that it cannot write, since the job is to be deleted.
    pub(crate) fn doom(&self) {
        self.is_doomed.store(true, Ordering::Release);
    }

    fn wants_record(&self) -> bool {
        !self.is_doomed.load(Ordering::Acquire) && self.store.job_dir(&self.id).exists()
    }

    /// Returns once a job that is held is no longer to be launched.
    pub(crate) async fn given_up(&self) {
        let mut is_wanted = true;
        while is_wanted && self.stop_request().is_none() {
            sleep(QUIET_INTERVAL).await;
            is_wanted = match self.store.read(&self.id) {
                Ok(record) => record.is_held(),
                // A read that fails, as for lack of descriptors, cancels nothing.
                Err(error) => !matches!(error, opweave_store::Error::NotFound(_)),
            };
        }
    }

    /// Gives a job that comes after this one the time to learn how it ended.
    pub(crate) async fn outwait_readers(&self) {
        let began = Instant::now();
        while self.store.is_awaited(&self.id) && began.elapsed() < READERS_PATIENCE {
            sleep(FOLDER_INTERVAL).await;
        }
    }

    /// Waits for the lease of a job that nobody has to supervise.
    pub(crate) async fn lease(&self) -> Result<Lease> {
        loop {
            match self.store.try_lease(&self.id)? {
                Some(lease) => return Ok(lease),
                None => sleep(FOLDER_INTERVAL).await,
            }
        }
    }

    /// Deletes what is left on the backend, and then the record.
    pub(crate) async fn remove(&self, lease: Lease, record: &Record) -> Result<()> {
        for launched in record.launches.iter().filter(|launched| !launched.removed) {
            let removed = match self.run(launched).await {
                Ok(run) => retry(|| self.call("remove", run.remove())).await,
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                Err(error) => Err(error),
            };
            removed.map_err(|error| {
                let folder = self.store.job_dir(&self.id);
                error.with_hint(format_args!(
                    "if the backend is gone for good, delete {}",
                    folder.display()
                ))
            })?;
        }
        lease.remove()?;
        if self.spec.as_ref().is_some_and(|spec| spec.code.is_some()) {
            self.store.sweep_archives();
        }
        Ok(())
    }
}

/// Tells the handles if their driver fails, panics or is dropped, so that none waits for ever.
struct DriverGuard {
    job: Arc<Job>,
    fault: Option<Error>,
    /// Whether the next caller should try again, as after a backend that could not be reached.
    may_pass: bool,
}

impl Drop for DriverGuard {
    fn drop(&mut self) {
        self.job.view.send_modify(|view| {
            view.fault = self.fault.take();
            self.job.driven.store(!self.may_pass, Ordering::Release);
        });
    }
}

/// Why a job cannot start that comes after the one which has ended so.
pub(crate) fn unmet(earlier: &Status) -> Error {
    let (id, name) = (&earlier.id, &earlier.name);
    let how = if earlier.state == State::Cancelled {
        "was cancelled"
    } else {
        "failed"
    };
    Error::other(format_args!(
        "it was to start after {name} ({id}), which {how}"
    ))
}
