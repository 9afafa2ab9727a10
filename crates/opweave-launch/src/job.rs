//! One job as this process knows it: what its handles and its supervisor share.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use opweave_job::{DEFAULT_GRACE, JobId, JobSpec, Settings};
use opweave_store::{Launched, Lease, Record, Store};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::backend::{Attach, Locator, Run};

use crate::supervise::Supervisor;
use crate::{Error, ErrorKind, Launcher, Launchers, Result};

/// How often a job's folder is read for what other processes have written there.
const FOLDER_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Job {
    pub(crate) id: JobId,
    pub(crate) spec: Option<Arc<JobSpec>>,
    pub(crate) launcher: Arc<dyn Launcher>,
    pub(crate) store: Store,
    pub(crate) launchers: Launchers,
    pub(crate) view: watch::Sender<View>,
    settings: Settings,
    /// The shortest grace period with which this process has asked to cancel the job.
    stop: watch::Sender<Option<Duration>>,
    /// By the name of their launch.
    runs: Mutex<HashMap<String, Arc<dyn Run>>>,
    driven: AtomicBool,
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
    pub(crate) fn new(
        record: Record,
        launcher: Arc<dyn Launcher>,
        store: Store,
        launchers: &Launchers,
    ) -> Arc<Self> {
        let spec = record.job.clone().map(Arc::new);
        Arc::new(Self {
            id: record.status.id.clone(),
            settings: spec.as_ref().map_or_else(
                || launchers.default_settings(),
                |spec| spec.settings.clone(),
            ),
            launchers: launchers.clone().state_dir(store.dir()),
            view: watch::Sender::new(View {
                record: Arc::new(record),
                fault: None,
                refusal: None,
            }),
            stop: watch::Sender::new(None),
            runs: Mutex::default(),
            driven: AtomicBool::new(false),
            spec,
            launcher,
            store,
        })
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
        let own = self.spec.as_ref().and_then(|spec| spec.grace);
        own.or(self.record().grace).unwrap_or(DEFAULT_GRACE)
    }

    /// The run of a launch, attaching to it the first time.
    pub(crate) async fn run(&self, launched: &Launched) -> Result<Arc<dyn Run>> {
        if let Some(run) = self.runs().get(&launched.name) {
            return Ok(Arc::clone(run));
        }
        let target = Attach {
            id: self.id.clone(),
            name: launched.name.clone(),
            locator: launched.locator.clone().map(Locator),
            job: self.spec.clone(),
            settings: self.settings.clone(),
            state_dir: self.store.dir().to_owned(),
            dir: self.store.job_dir(&self.id).join(&launched.name),
        };
        let run = self.launcher.attach(&target).await?;
        Ok(self.keep_run(&launched.name, run))
    }

    pub(crate) fn keep_run(&self, name: &str, run: Box<dyn Run>) -> Arc<dyn Run> {
        Arc::clone(self.runs().entry(name.to_owned()).or_insert(run.into()))
    }

    fn runs(&self) -> std::sync::MutexGuard<'_, HashMap<String, Arc<dyn Run>>> {
        crate::support::lock(&self.runs)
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

    /// Returns once there is a request to cancel that is more urgent than `known`.
    pub(crate) async fn stop_requested(&self, known: Option<Duration>) {
        let mut here = self.stop.subscribe();
        let is_old = |asked| known.is_some_and(|known| asked >= known);
        while self.stop_request().is_none_or(is_old) {
            let _ = timeout(FOLDER_INTERVAL, here.changed()).await;
        }
    }

    /// Brings the view up to date, without waiting for the job.
    pub(crate) async fn refresh(self: &Arc<Self>) -> Result<()> {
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
        while !self.record().status.state.is_final() && !self.view.is_closed() {
            if let Some(mut supervisor) = self.take_over()? {
                return supervisor.supervise().await;
            }
            if !self.record().status.state.is_final() {
                sleep(FOLDER_INTERVAL).await;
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
        let mut farewell = Farewell {
            may_pass: false,
            job: Arc::clone(self),
            fault: Some(Error::other(format_args!(
                "the task that supervised {} is gone",
                self.id
            ))),
        };
        tokio::spawn(async move {
            farewell.fault = driver.await.err();
            farewell.may_pass = farewell.fault.is_some();
            drop(farewell);
        });
    }

    /// Waits for the lease of a job that has ended.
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
                Ok(run) => crate::supervise::insist(|| run.remove()).await,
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
        Ok(lease.remove()?)
    }
}

/// Tells the handles if their driver fails, panics or is dropped, so that none waits for ever.
struct Farewell {
    job: Arc<Job>,
    fault: Option<Error>,
    /// Whether the next caller should try again, as after a backend that could not be reached.
    may_pass: bool,
}

impl Drop for Farewell {
    fn drop(&mut self) {
        self.job.view.send_modify(|view| {
            view.fault = self.fault.take();
            self.job.driven.store(!self.may_pass, Ordering::Release);
        });
    }
}
