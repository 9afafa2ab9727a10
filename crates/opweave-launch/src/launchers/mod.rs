//! The way in: a list of launchers, and launching a job on one of them.

mod absent;
mod blocking;
mod first_launch;
mod keeper;
mod lookup;
mod many;

use std::ffi::OsString;
use std::fmt;
use std::future::pending;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use opweave_job::{Config, JobId, JobSpec};
use opweave_store::Record;

pub use self::many::Many;
use crate::choice::{self, Chooser, Placed};
use crate::code::Source;
use crate::context::Context;
use crate::{Error, ErrorKind, Hook, JobHandle, Launcher, Notice, Result, advice};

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
    /// is there now, and nothing from the settings files. To run that job again, launch its [`JobHandle::spec`].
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
    /// secrets. It looks queues up, but creates nothing. Of a sweep, it is the first job's.
    pub async fn dry_run(&self, mut job: JobSpec) -> Result<String> {
        let (context, like) = (&self.context, self.model()?);
        self.fill_in(&mut job, like.as_ref()).await?;
        self.launcher_for(&mut job)?;
        let first = job.members().next().map(|member| member.job);
        let job = first.unwrap_or(job);
        let code = Source::of(context, &job, like.as_ref()).await?;
        let mut chooser = Chooser::new();
        let candidates = chooser.candidates(context, &job).await?;
        let best = candidates.first().cloned().flatten();
        let mut placed = match chooser.place(context, &job, candidates, None).await {
            Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Denied) => {
                context.warn(format_args!(
                    "a real launch may differ, since a look-up failed: {error}"
                ));
                Placed::unasked(context, &job, best)?
            }
            placed => placed?,
        };
        placed.earlier = self.rehearse_wait(&job).await;
        let mut record = placed.new_record(job, like.as_ref())?;
        let launcher = Arc::clone(&placed.launcher);
        if let Some(code) = code {
            let check = |bytes| launcher.check_code(&placed.job, bytes);
            record.code = Some(code.rehearse(context, check).await?);
        }
        launcher.render(&placed.attempt(&context.store()?, &record)?)
    }

    /// Launches `job`, and returns once its backend has it, or at once if it comes `after` others.
    /// A task of this runtime supervises it.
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

    /// Applies the settings files, and puts ids in `after`. A job that is run again is as it was, but
    /// it waits for the newest runs of the same jobs: if it has run before, only for those under way.
    async fn fill_in(&self, job: &mut JobSpec, like: Option<&Record>) -> Result<()> {
        let earlier = match like {
            None => {
                self.context.config.apply(job);
                self.find_latest(&job.after).await?
            }
            Some(like) if like.started.is_some() => {
                let (store, mut newest) = (self.context.store()?, self.newest_runs(&job.after)?);
                newest.retain(|id| {
                    !job.after.contains(&id.to_string())
                        && store.read(id).is_ok_and(|it| !it.status.state.is_final())
                });
                newest
            }
            Some(_) => self.newest_runs(&job.after)?,
        };
        job.after = earlier.iter().map(JobId::to_string).collect();
        Ok(())
    }

    /// Chooses the job's launcher, and warns of what is doubtful in running the job there.
    fn launcher_for(&self, job: &mut JobSpec) -> Result<Arc<dyn Launcher>> {
        let launcher = choice::launcher(&self.context, job)?;
        let mut advice = advice::of(job);
        for backend in job.backends() {
            if let Ok((launcher, job)) = choice::variant(&self.context, job, backend) {
                advice.extend(launcher.advice(&job));
            }
        }
        advice.dedup();
        (advice.into_iter()).for_each(|it| self.context.notify(Notice::Advice(it)));
        let ignored = job
            .backends()
            .into_iter()
            .flat_map(|it| self.context.config.ignored(it));
        ignored.for_each(|warning| self.context.warn(warning));
        Ok(launcher)
    }

    /// Runs the hooks' first steps, and counts in `entered` those that succeed.
    async fn enter_hooks(&self, job: &mut JobSpec, entered: &mut usize) -> Result<()> {
        for hook in &self.hooks {
            hook.before_launch(job).await?;
            *entered += 1;
        }
        Ok(())
    }

    async fn leave_hooks(&self, job: &JobSpec, entered: usize, outcome: Result<&JobId, &Error>) {
        for hook in self.hooks.iter().take(entered).rev() {
            hook.after_launch(job, outcome).await;
        }
    }

    async fn start(
        &self,
        mut job: JobSpec,
        mode: Mode,
        cancel: impl Future<Output = ()>,
    ) -> Result<JobHandle> {
        if !job.sweep.is_empty() {
            let error = Error::invalid("a job with a `sweep` is several jobs");
            return Err(error.with_hint("start them with `launch_all`"));
        }
        if !job.after.is_empty() {
            let ids = self
                .start_all(job.into(), mode == Mode::Detached, cancel)
                .await?;
            return self.attach(ids.first().ok_or_else(Error::cancelled)?).await;
        }
        self.fill_in(&mut job, self.model()?.as_ref()).await?;
        let mut entered = 0;
        let outcome = async {
            self.enter_hooks(&mut job, &mut entered).await?;
            let launcher = self.launcher_for(&mut job)?;
            if self.wants_keeper(mode) && launcher.detached(&job).keeper {
                self.start_keeper(&job, mode, cancel).await
            } else {
                self.start_here(&job, mode, cancel).await
            }
        }
        .await;
        (self.leave_hooks(&job, entered, outcome.as_ref().map(JobHandle::id))).await;
        outcome
    }

    fn wants_keeper(&self, mode: Mode) -> bool {
        (mode == Mode::Detached || self.keeper.is_some()) && !self.without_keeper
    }
}

impl fmt::Debug for Launchers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Launchers")
            .field(&self.context.backends())
            .finish()
    }
}
