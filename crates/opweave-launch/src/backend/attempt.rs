//! What a launcher is told when it renders, launches and attaches.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use opweave_job::{JobId, JobSpec, Settings};
use opweave_select::JobQueue;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{Env, Locator, Placement, TOKEN_VAR};
use crate::notice::Notices;
use crate::{Error, Notice, Result};

/// One go at running a job in one queue. It holds no secret.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub(crate) id: JobId,
    pub(crate) job: Arc<JobSpec>,
    pub(crate) number: u32,
    pub(crate) name: String,
    pub(crate) queue: Option<JobQueue>,
    pub(crate) placement: Placement,
    pub(crate) origin: PathBuf,
    pub(crate) previous: Option<Locator>,
    pub(crate) state_dir: PathBuf,
    pub(crate) dir: PathBuf,
}

impl Attempt {
    /// The first attempt of `job`, for testing a launcher's [`render`](super::Launcher::render).
    pub fn first(id: JobId, job: JobSpec, queue: Option<JobQueue>, placement: Placement) -> Self {
        Self {
            name: id.slug().to_owned(),
            dir: Path::new("/state").join(id.slug()),
            state_dir: "/state".into(),
            origin: "/project".into(),
            previous: None,
            job: Arc::new(job),
            number: 1,
            id,
            queue,
            placement,
        }
    }

    /// The job's id, the same for all its attempts.
    pub fn id(&self) -> &JobId {
        &self.id
    }

    /// The job, with every layer of settings filled in.
    pub fn job(&self) -> &JobSpec {
        &self.job
    }

    /// Counted from 1. A retry adds one; a move to another queue does not.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// What to call it on the backend: the id's slug, and from the job's second launch on, `-2`,
    /// `-3` and so on after that. A DNS label of at most 49 characters, never used twice.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The queue that was given to [`Launcher::place`](super::Launcher::place).
    pub fn queue(&self) -> Option<&JobQueue> {
        self.queue.as_ref()
    }

    /// What `place` put in [`Placement::details`]. A dry run goes on without them if the backend
    /// cannot be reached.
    pub fn details<T: DeserializeOwned>(&self) -> Option<T> {
        self.placement.details.as_ref()?.parse().ok()
    }

    /// A private folder of this attempt's own on this machine, which exists from the launch until
    /// the job is removed.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Where the job's launch before this one was, so that a retry can stay on its cluster although
    /// the user's default has changed meanwhile.
    pub fn previous(&self) -> Option<&Locator> {
        self.previous.as_ref()
    }

    /// The working directory of the job's first launch, which its relative paths start from. A
    /// retry may be launched by a process that stands elsewhere.
    pub fn origin(&self) -> &Path {
        &self.origin
    }

    /// The folder of all of this user's job records, which also holds the ledger of GPUs.
    pub fn state_dir(&self) -> &Path {
        &self.state_dir
    }
}

/// An attempt together with its secrets, and a line to whoever is launching it.
#[derive(Clone)]
pub struct Launch {
    pub(crate) attempt: Attempt,
    pub(crate) secrets: Env,
    pub(crate) token: String,
    pub(crate) notices: Notices,
    pub(crate) cancelled: watch::Receiver<bool>,
}

impl Launch {
    /// What to launch.
    pub fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    /// The job token and the role's `secret_env`. Keep them out of command lines, files and errors.
    pub fn secret_env(&self, role_index: usize) -> Env {
        let names = self
            .attempt
            .job
            .roles
            .get(role_index)
            .into_iter()
            .flat_map(|role| &role.secret_env);
        let secrets = names.filter_map(|name| self.secrets.get_key_value(name));
        let mut env: Env = secrets
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        env.insert(TOKEN_VAR.to_owned(), self.token.clone());
        env
    }

    /// The value of `OPWEAVE_JOB_TOKEN`, new for each launch.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Shows what the launch is busy with, such as `pulling trainer:1.4: 40%`.
    pub fn progress(&self, message: impl fmt::Display) {
        self.notices.send(Notice::Progress(message.to_string()));
    }

    /// Tells the user something that does not stop the launch.
    pub fn warn(&self, message: impl fmt::Display) {
        self.notices.warn(message);
    }

    /// Returns once the launch is no longer wanted. Undo what was done, and return
    /// [`Error::cancelled`].
    pub async fn cancelled(&self) {
        if self
            .cancelled
            .clone()
            .wait_for(|cancelled| *cancelled)
            .await
            .is_err()
        {
            std::future::pending().await
        }
    }

    /// [`Error::cancelled`] if the launch is no longer wanted.
    pub fn check_cancelled(&self) -> Result<()> {
        if *self.cancelled.borrow() {
            Err(Error::cancelled())
        } else {
            Ok(())
        }
    }
}

/// Leaves out the secrets.
impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("attempt", &self.attempt)
            .finish_non_exhaustive()
    }
}

/// An attempt to find again.
#[derive(Clone, Debug)]
pub struct Attach {
    pub(crate) id: JobId,
    pub(crate) name: String,
    pub(crate) locator: Option<Locator>,
    pub(crate) job: Option<Arc<JobSpec>>,
    pub(crate) settings: Settings,
    pub(crate) state_dir: PathBuf,
    pub(crate) dir: PathBuf,
}

impl Attach {
    /// The job's id, whose scope is that of its first launch.
    pub fn id(&self) -> &JobId {
        &self.id
    }

    /// The attempt's [name](Attempt::name). For a job of which this machine has no record it is the
    /// id's slug, and the newest attempt whose name starts with that is wanted.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What [`Run::locator`](super::Run::locator) gave. There is none if the job was launched from
    /// another machine, or if its launcher was killed half-way.
    pub fn locator(&self) -> Option<&Locator> {
        self.locator.as_ref()
    }

    /// The job, unless it was launched from another machine.
    pub fn job(&self) -> Option<&JobSpec> {
        self.job.as_deref()
    }

    /// The job's settings, or else those of the settings files.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// As [`Attempt::dir`]. It does not exist if the job was launched from another machine.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// As [`Attempt::state_dir`].
    pub fn state_dir(&self) -> &Path {
        &self.state_dir
    }
}
