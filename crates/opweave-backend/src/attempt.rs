//! What a launcher is told when it renders or launches.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use opweave_job::{JobId, JobSpec};
use opweave_select::JobQueue;
use opweave_store::{Record, Store};
use serde::de::DeserializeOwned;

use crate::{Code, Locator, Placement, Restarts};

/// One go at running a job in one queue. It holds no secret.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub(crate) id: JobId,
    pub(crate) job: Arc<JobSpec>,
    pub(crate) number: u32,
    restarts: Restarts,
    code: Option<Code>,
    earlier: Vec<Locator>,
    name: String,
    queue: Option<JobQueue>,
    placement: Placement,
    origin: PathBuf,
    state_dir: PathBuf,
    dir: PathBuf,
}

impl Attempt {
    /// The first attempt of `job`, for testing a launcher's [`render`](crate::Launcher::render).
    pub fn first(id: JobId, job: JobSpec, queue: Option<JobQueue>, placement: Placement) -> Self {
        Self {
            name: id.slug().to_owned(),
            dir: Path::new("/state").join(id.slug()),
            state_dir: "/state".into(),
            origin: "/project".into(),
            restarts: Restarts::of(&job),
            code: None,
            earlier: Vec::new(),
            job: Arc::new(job),
            number: 1,
            id,
            queue,
            placement,
        }
    }

    /// The same as the next launch of the job that has `record`, and that began in `origin`.
    #[must_use]
    pub fn recorded(mut self, store: &Store, record: &Record, origin: PathBuf) -> Self {
        if let earlier @ 1.. = record.launches.len() {
            self.name = format!("{}-{}", self.id.slug(), earlier + 1);
        }
        self.code = record.code.clone().map(|archive| Code {
            archive,
            path: store.archive(&self.id),
            folder: record.status.folder.clone(),
        });
        self.dir = store.job_dir(&self.id).join(&self.name);
        (self.state_dir, self.origin) = (store.dir().to_owned(), origin);
        self
    }

    /// The same as attempt `number`, after which there may be these `restarts`.
    #[must_use]
    pub fn numbered(mut self, number: u32, restarts: Restarts) -> Self {
        (self.number, self.restarts) = (number, restarts);
        self
    }

    /// The same, but to start only once these launches have succeeded.
    #[must_use]
    pub fn after(mut self, earlier: Vec<Locator>) -> Self {
        self.earlier = earlier;
        self
    }

    /// The launches that it has to wait for. See [`Launcher::can_follow`](crate::Launcher::can_follow).
    pub fn earlier(&self) -> &[Locator] {
        &self.earlier
    }

    /// The restarts that are left, for a backend that makes them itself.
    pub fn restarts(&self) -> Restarts {
        self.restarts
    }

    /// The job's code, if it brings any.
    pub fn code(&self) -> Option<&Code> {
        self.code.as_ref()
    }

    /// Where a relative `workdir` starts from on a disk that this machine shares with the workers.
    pub fn base(&self) -> &Path {
        let copy = self.code.as_ref().and_then(|code| code.folder.as_deref());
        copy.unwrap_or(&self.origin)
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

    /// The queue that was given to [`Launcher::place`](crate::Launcher::place).
    pub fn queue(&self) -> Option<&JobQueue> {
        self.queue.as_ref()
    }

    /// The queue that the job's status shows.
    pub fn queue_name(&self) -> Option<&str> {
        let chosen = self.queue.as_ref().map(|queue| queue.name.as_str());
        self.placement.queue.as_deref().or(chosen)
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
