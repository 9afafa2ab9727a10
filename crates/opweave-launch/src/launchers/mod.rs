//! The way in: a list of launchers, and launching a job on one of them.

mod absent;
mod blocking;
mod first_launch;
mod keeper;
mod lookup;

use std::ffi::OsString;
use std::fmt;
use std::future::pending;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use opweave_job::{Config, JobId, JobSpec};
use opweave_store::Record;

use crate::choice::{self, Placed};
use crate::code::Source;
use crate::context::Context;
use crate::{ErrorKind, Hook, JobHandle, Launcher, Notice, Result, advice};

/// The backends that jobs can run on, in the order in which they are asked. Making one touches
/// nothing, and clones share their launchers.
#[derive(Clone, Default)]
pub struct Launchers {
    context: Context,
    hooks: Vec<Arc<dyn Hook>>,
    keeper: Option<Vec<OsString>>,
    without_keeper: bool,
    /// The job whose code and working directory new jobs take.
    like: Option<JobId>,
}

/// Whether the caller stays to supervise the job.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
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
        let list = &mut self.context.launchers;
        match list
            .iter_mut()
            .find(|old| old.backend() == launcher.backend())
        {
            Some(old) => *old = Arc::new(launcher),
            None => list.push(Arc::new(launcher)),
        }
        self
    }

    /// Adds a launcher that is asked before the others.
    #[must_use]
    pub fn register_first(mut self, launcher: impl Launcher) -> Self {
        let list = &mut self.context.launchers;
        list.retain(|old| old.backend() != launcher.backend());
        list.insert(0, Arc::new(launcher));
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
        self.context.config = config;
        self
    }

    /// Sets where job records live. By default that is `$OPWEAVE_STATE_DIR`, or else `opweave` in
    /// the user's state folder.
    #[must_use]
    pub fn state_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.context.state_dir = Some(dir.into());
        self
    }

    /// Has `listener` called with each warning and progress message.
    #[must_use]
    pub fn on_notice(mut self, listener: impl Fn(Notice) + Send + Sync + 'static) -> Self {
        self.context.listener = Some(Arc::new(listener));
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

    /// Starts no keeper, even to detach a job. Nobody then supervises that job until some process
    /// waits for it, and local processes end.
    #[must_use]
    pub fn without_keeper(mut self) -> Self {
        self.without_keeper = true;
        self
    }

    /// Gives `name` in `secret_env` this value, in place of the environment's.
    #[must_use]
    pub fn secret(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.context.secrets.insert(name.into(), value.into());
        self
    }

    /// Gives `input` to the worker of a `local` job that has only one, as its standard input. By
    /// default that is empty.
    #[must_use]
    pub fn input(mut self, input: impl Into<OwnedFd>) -> Self {
        self.context.input = Some(Arc::new(input.into()));
        self
    }

    /// Has jobs take the code and the working directory of the recorded job `id`, in place of what
    /// is there now. To run that job again, launch its [`JobHandle::spec`].
    #[must_use]
    pub fn like(mut self, id: &JobId) -> Self {
        self.like = Some(id.clone());
        self
    }

    /// Launches a recorded job again as a new one, with the same code.
    pub async fn rerun(&self, job: &JobHandle) -> Result<JobHandle> {
        self.clone().like(job.id()).launch(job.recorded()?).await
    }

    fn model(&self) -> Result<Option<Record>> {
        let read = |id| Ok(self.context.store()?.read(id)?);
        self.like.as_ref().map(read).transpose()
    }

    /// The launcher for `backend`.
    pub fn get(&self, backend: &str) -> Result<&dyn Launcher> {
        self.context.launcher(backend).map(Arc::as_ref)
    }

    /// The request that [`Launchers::launch`] would make, in the backend's own notation and without
    /// secrets. It looks queues up, but creates nothing.
    pub async fn dry_run(&self, mut job: JobSpec) -> Result<String> {
        self.context.config.apply(&mut job);
        let launcher = self.launcher_for(&mut job)?;
        let like = self.model()?;
        let code = Source::of(&self.context, &job, like.as_ref()).await?;
        let candidates = choice::candidates(launcher.as_ref(), &job, &self.context).await?;
        let best = candidates.first().cloned().flatten();
        let placed = match choice::place(launcher.as_ref(), &job, candidates, &self.context).await {
            Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Denied) => {
                self.context.warn(format_args!(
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
        let store = self.context.store()?;
        let mut record = placed.new_record(launcher.as_ref(), &job, &store)?;
        record.origin = like.and_then(|like| like.origin);
        if let Some(code) = code {
            let check = |bytes| launcher.check_code(&job, bytes);
            record.code = Some(code.rehearse(&self.context, check).await?);
        }
        launcher.render(&placed.attempt(&store, &record, job))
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
    /// [keeper](Launchers::keeper), as does one that needs what its cluster does not do alone.
    /// A [warning](Notice::Warning) names that.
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

    /// Chooses the job's launcher, and warns of what is doubtful in running the job there.
    fn launcher_for(&self, job: &mut JobSpec) -> Result<Arc<dyn Launcher>> {
        let launcher = choice::launcher(&self.context, job)?;
        for advice in advice::of(job).into_iter().chain(launcher.advice(job)) {
            self.context.notify(Notice::Advice(advice));
        }
        for ignored in self.context.config.ignored(launcher.backend()) {
            self.context.warn(ignored);
        }
        Ok(launcher)
    }

    async fn start(
        &self,
        mut job: JobSpec,
        mode: Mode,
        cancel: impl Future<Output = ()>,
    ) -> Result<JobHandle> {
        self.context.config.apply(&mut job);
        let mut entered = 0;
        let outcome = async {
            for hook in &self.hooks {
                hook.before_launch(&mut job).await?;
                entered += 1;
            }
            let launcher = self.launcher_for(&mut job)?;
            let wants_keeper = mode == Mode::Detached || self.keeper.is_some();
            if wants_keeper && !self.without_keeper && launcher.detached(&job).keeper {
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
}

impl fmt::Debug for Launchers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Launchers")
            .field(&self.context.backends())
            .finish()
    }
}
