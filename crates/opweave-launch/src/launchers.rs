//! The way in: a list of launchers, and launching a job on one of them.

use std::ffi::OsString;
use std::fmt;
use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;

use opweave_job::{Config, JobId, JobSpec};
use opweave_store::Store;

use crate::backend::Env;
use crate::choice::{self, Placed};
use crate::first_launch::new_id;
use crate::notice::Notices;
use crate::supervise::attempt;
use crate::{ErrorKind, Hook, JobHandle, Launcher, Notice, Result};

/// The backends that jobs can run on, in the order in which they are asked. Making one touches
/// nothing, and clones share their launchers.
#[derive(Clone, Default)]
pub struct Launchers {
    pub(crate) list: Vec<Arc<dyn Launcher>>,
    pub(crate) hooks: Vec<Arc<dyn Hook>>,
    pub(crate) config: Config,
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) notices: Notices,
    /// Values for `secret_env` that beat the environment's.
    pub(crate) secrets: Env,
    pub(crate) keeper: Option<Vec<OsString>>,
}

/// Whether the caller stays to supervise the job.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Attached,
    Detached,
}

impl Launchers {
    /// No launchers, no hooks and no settings files.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a launcher after the others, or in the place of one of the same name.
    #[must_use]
    pub fn register(mut self, launcher: impl Launcher) -> Self {
        match self
            .list
            .iter_mut()
            .find(|old| old.backend() == launcher.backend())
        {
            Some(old) => *old = Arc::new(launcher),
            None => self.list.push(Arc::new(launcher)),
        }
        self
    }

    /// Adds a launcher that is asked before the others.
    #[must_use]
    pub fn register_first(mut self, launcher: impl Launcher) -> Self {
        self.list.retain(|old| old.backend() != launcher.backend());
        self.list.insert(0, Arc::new(launcher));
        self
    }

    /// Adds steps to run around each launch.
    #[must_use]
    pub fn hook(mut self, hook: impl Hook) -> Self {
        self.hooks.push(Arc::new(hook));
        self
    }

    /// Sets the defaults for what jobs leave out, usually to [`Config::load`].
    #[must_use]
    pub fn config(mut self, config: Config) -> Self {
        self.config = config;
        self
    }

    /// Sets where job records live. By default that is `$OPWEAVE_STATE_DIR`, or else `opweave` in
    /// the user's state folder.
    #[must_use]
    pub fn state_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.state_dir = Some(dir.into());
        self
    }

    /// Has `listener` called with each warning and progress message.
    #[must_use]
    pub fn on_notice(mut self, listener: impl Fn(Notice) + Send + Sync + 'static) -> Self {
        self.notices = Notices::to(listener);
        self
    }

    /// Runs every job on this machine under a keeper process, which `command` starts and which calls
    /// [`Launchers::keep`]. Without this only detached jobs have one: `opweave keeper`, from `PATH`.
    ///
    /// The keeper has launchers of its own, so a job that needs one of yours, or one that you have
    /// set up differently, needs a `command` that registers it too.
    #[must_use]
    pub fn keeper(mut self, command: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.keeper = Some(command.into_iter().map(Into::into).collect());
        self
    }

    /// The launcher for `backend`.
    pub fn get(&self, backend: &str) -> Result<&dyn Launcher> {
        choice::named(&self.list, backend).map(Arc::as_ref)
    }

    /// The request that [`Launchers::launch`] would make, in the backend's own notation and without
    /// secrets. It looks queues up, but creates nothing.
    pub async fn dry_run(&self, mut job: JobSpec) -> Result<String> {
        self.config.apply(&mut job);
        let launcher = self.choose(&mut job)?;
        let candidates = choice::candidates(launcher.as_ref(), &job, &self.notices).await?;
        let best = candidates.first().cloned().flatten();
        let placed = match choice::place(launcher.as_ref(), &job, candidates, &self.notices).await {
            Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Denied) => {
                self.notices.warn(format_args!(
                    "a real launch may differ, since a look-up failed: {error}"
                ));
                Placed {
                    queue: best,
                    ..Placed::default()
                }
            }
            placed => placed?,
        };
        let job = placed.settle(launcher.backend(), job)?;
        let id = new_id(launcher.as_ref(), &job, &placed)?;
        launcher.render(&attempt(&self.store()?, &id, Arc::new(job), placed, 1, 0))
    }

    /// Launches `job`, and returns once its backend has it. A task of this runtime supervises it.
    ///
    /// Dropping the future cancels the launch, and a task removes what was created.
    pub async fn launch(&self, job: JobSpec) -> Result<JobHandle> {
        self.launch_until(job, pending()).await
    }

    /// As [`Launchers::launch`], but if `cancel` comes first, waits until what was created is gone
    /// and returns an error of kind [`ErrorKind::Cancelled`].
    pub async fn launch_until(
        &self,
        job: JobSpec,
        cancel: impl Future<Output = ()>,
    ) -> Result<JobHandle> {
        self.start(job, Mode::Attached, cancel).await
    }

    /// Launches `job` to go on without this process. A job on this machine gets a
    /// [keeper](Launchers::keeper). On a cluster, a [warning](Notice::Warning) names what works only
    /// while some process waits for the job.
    pub async fn detach(&self, job: JobSpec) -> Result<JobId> {
        self.detach_until(job, pending()).await
    }

    /// [`Launchers::detach`], cancelled as [`Launchers::launch_until`] is.
    pub async fn detach_until(
        &self,
        job: JobSpec,
        cancel: impl Future<Output = ()>,
    ) -> Result<JobId> {
        Ok(self.start(job, Mode::Detached, cancel).await?.id().clone())
    }

    async fn start(
        &self,
        mut job: JobSpec,
        mode: Mode,
        cancel: impl Future<Output = ()>,
    ) -> Result<JobHandle> {
        self.config.apply(&mut job);
        let mut entered = 0;
        let outcome = async {
            for hook in &self.hooks {
                hook.before_launch(&mut job).await?;
                entered += 1;
            }
            let launcher = self.choose(&mut job)?;
            let wants_keeper = mode == Mode::Detached || self.keeper.is_some();
            if wants_keeper && launcher.detached(&job).keeper {
                self.start_keeper(&job, mode, cancel).await
            } else {
                self.start_here(launcher, &job, mode, cancel).await
            }
        }
        .await;
        for hook in self.hooks.iter().take(entered).rev() {
            hook.after_launch(&job, outcome.as_ref().map(JobHandle::id))
                .await;
        }
        outcome
    }

    /// Checks the job, and fills in its backend and that backend's default queue.
    pub(crate) fn choose(&self, job: &mut JobSpec) -> Result<Arc<dyn Launcher>> {
        let backends = choice::names(&self.list);
        self.config.check_backends(&backends)?;
        job.check_backends(&backends)?;
        job.validate()?;
        let named = job.on.as_deref().and_then(|backend| self.get(backend).ok());
        named.inspect(|launcher| self.fill_in_queue(*launcher, job));
        let launcher = choice::launcher(&self.list, job)?;
        self.fill_in_queue(launcher.as_ref(), job);
        job.on = Some(launcher.backend().to_owned());
        Ok(Arc::clone(launcher))
    }

    fn fill_in_queue(&self, launcher: &dyn Launcher, job: &mut JobSpec) {
        let backend = launcher.backend();
        if job.queue.is_none() && launcher.has_queues() {
            job.queue = job
                .settings
                .queue(backend)
                .or(self.config.queue(backend))
                .map(str::to_owned);
        }
    }

    pub(crate) fn store(&self) -> Result<Store> {
        let dir = self
            .state_dir
            .clone()
            .map_or_else(opweave_store::default_dir, Ok)?;
        Ok(Store::new(dir))
    }
}

impl fmt::Debug for Launchers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Launchers")
            .field(&choice::names(&self.list))
            .finish()
    }
}
