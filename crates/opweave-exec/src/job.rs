//! A rank's membership of a job, on which any number of plans can run.

use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use bytesize::ByteSize;
use opweave_meet::{Birthplace, Meeting, Settings};
use opweave_schedule::Plan;

use crate::board::Board;
use crate::device::DeviceTransport;
use crate::error::{Error, Result};
use crate::run::Run;
use crate::transport::{Threads, Transport};
use crate::watch::Watch;

const HEAD_START: Duration = Duration::from_millis(200);
const POOL_LIMIT: usize = 4 << 30;
/// A pool is mapped whole, and address space ends somewhere.
const MOST_POOL_LIMIT: usize = 1 << 40;

/// This rank's membership of a job. Clones share it.
///
/// Any number of plans can run on it, one after another or side by side, as long as every rank
/// starts them in the same order. The rank leaves the job once this and all its runs are dropped.
/// A process that ends without that counts as lost.
#[derive(Clone)]
pub struct Job(Arc<Member>);

struct Member {
    // First, so that transports finish sending before the rank says goodbye.
    options: Options,
    board: Arc<Board>,
    meeting: Arc<Meeting>,
    birthplace: Birthplace,
}

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub(crate) transports: Vec<Arc<dyn Transport>>,
    pub(crate) device: Option<Arc<dyn DeviceTransport>>,
    emulate_nccl: Option<bool>,
    pool_limit: Option<usize>,
    interrupt: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

/// The transports and settings of a job that has not been joined yet.
#[derive(Clone, Default)]
#[must_use]
pub struct JobBuilder(Options);

impl Job {
    /// A builder with no transports. `opweave::exec::builder` has the usual ones.
    pub fn builder() -> JobBuilder {
        JobBuilder::default()
    }

    /// A job of this process alone, in which a driven plan runs all its actors as threads.
    pub fn alone() -> Result<Self> {
        Self::builder().alone()
    }

    /// All `ranks` of a job within this process, each to be used by a thread of its own.
    pub fn threads(ranks: usize) -> Result<Vec<Self>> {
        Self::builder().threads(ranks)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.meeting().rank()
    }

    /// How many ranks the job has.
    pub fn world_size(&self) -> usize {
        self.meeting().size()
    }

    /// What the user should be told about how the job is set up, if anything.
    pub fn warning(&self) -> Option<&str> {
        self.meeting().warning()
    }

    /// Fails if a rank has been lost. A long task can ask, to stop early.
    pub fn check(&self) -> Result<()> {
        Ok(self.meeting().check()?)
    }

    /// Prepares to run `plan`.
    pub fn run(&self, plan: &Plan) -> Run {
        Run::new(self.clone(), plan.clone())
    }

    #[inline]
    pub(crate) fn meeting(&self) -> &Meeting {
        &self.0.meeting
    }

    /// Holds back an error that is only the fallout of another rank's leaving. That rank is likely
    /// on its way out with the real error, and a launcher reports the first to exit and stops the rest.
    pub(crate) fn let_the_cause_go_first(&self) {
        std::thread::sleep(HEAD_START);
    }

    /// Whether this is a forked child's copy, in which dropping a run must not end it.
    pub(crate) fn is_forked(&self) -> bool {
        !self.0.birthplace.is_here()
    }

    pub(crate) fn watch(&self) -> Watch {
        Watch(Arc::clone(&self.0.meeting))
    }

    pub(crate) fn board(&self) -> &Board {
        &self.0.board
    }

    pub(crate) fn options(&self) -> &Options {
        &self.0.options
    }

    pub(crate) fn interrupted(&self) -> bool {
        self.0.options.interrupted()
    }

    /// What every actor is doing, a line each, as far as it bears on `run`.
    pub(crate) fn report(&self, run: u64) -> String {
        Board::report(self.meeting(), run)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.birthplace.is_here() {
            std::mem::forget(std::mem::take(&mut self.options));
        }
    }
}

impl JobBuilder {
    /// Adds a transport for `host` edges. Each edge takes the first that can carry it.
    pub fn transport(mut self, transport: impl Transport + 'static) -> Self {
        self.0.transports.push(Arc::new(transport));
        self
    }

    /// Sets the transport for `nccl` edges.
    pub fn device(mut self, transport: impl DeviceTransport + 'static) -> Self {
        self.0.device = Some(Arc::new(transport));
        self
    }

    /// Whether `nccl` edges run on the CPU, as a strict rendezvous. By default they do if
    /// `OPWEAVE_NCCL` is `emulate`.
    pub fn emulate_nccl(mut self, emulate: bool) -> Self {
        self.0.emulate_nccl = Some(emulate);
        self
    }

    /// The most bytes that a rank holds for readers that have not come yet, in each run.
    /// By default `OPWEAVE_POOL_LIMIT`, or 4 GiB. Memory is taken only as it is needed.
    pub fn pool_limit(mut self, bytes: usize) -> Self {
        self.0.pool_limit = Some(bytes);
        self
    }

    /// Has `interrupted` asked many times a second during a wait, on the waiting thread. If it
    /// says yes, the wait fails as [`Interrupted`](crate::ErrorKind::Interrupted).
    pub fn interrupt(mut self, interrupted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.0.interrupt = Some(Arc::new(interrupted));
        self
    }

    /// Joins the job that the environment describes, and waits until all ranks have come.
    pub fn join(self) -> Result<Job> {
        self.join_with(Settings::from_env()?)
    }

    /// Joins the job that `settings` describe, and waits until all ranks have come.
    pub fn join_with(self, settings: Settings) -> Result<Job> {
        let mut options = self.0.with_environment()?;
        if let Some(name) = variable("OPWEAVE_HOST_TRANSPORT").filter(|name| name != "auto") {
            let known: Vec<_> = options
                .transports
                .iter()
                .map(|transport| transport.name())
                .collect();
            options
                .transports
                .retain(|transport| transport.name() == name);
            if options.transports.is_empty() {
                let known = known.join(", ");
                return Err(Error::usage(format_args!(
                    "OPWEAVE_HOST_TRANSPORT is {name:?}, but must be one of: auto, {known}"
                )));
            }
        }
        let meeting = Meeting::join(settings, &|| options.interrupted())?;
        Ok(options.into_job(meeting))
    }

    /// As [`Job::alone`].
    pub fn alone(self) -> Result<Job> {
        Ok(self.threads(1)?.swap_remove(0))
    }

    /// As [`Job::threads`]. Edges that no added transport takes hand their tensors over directly.
    pub fn threads(self, ranks: usize) -> Result<Vec<Job>> {
        let options = self.transport(Threads::default()).0.with_environment()?;
        let meetings = Meeting::on_loopback(ranks)?;
        Ok(meetings
            .into_iter()
            .map(|meeting| options.clone().into_job(meeting))
            .collect())
    }
}

impl Options {
    pub(crate) fn emulate_nccl(&self) -> bool {
        self.emulate_nccl.unwrap_or(false)
    }

    pub(crate) fn pool_limit(&self) -> usize {
        self.pool_limit.unwrap_or(POOL_LIMIT).min(MOST_POOL_LIMIT)
    }

    fn interrupted(&self) -> bool {
        self.interrupt
            .as_ref()
            .is_some_and(|interrupted| interrupted())
    }

    fn with_environment(mut self) -> Result<Self> {
        if let (None, Some(mode)) = (self.emulate_nccl, variable("OPWEAVE_NCCL")) {
            if mode != "emulate" {
                return Err(Error::usage(format_args!(
                    "OPWEAVE_NCCL is {mode:?}, but must be `emulate` or unset"
                )));
            }
            self.emulate_nccl = Some(true);
        }
        if let (None, Some(size)) = (self.pool_limit, variable("OPWEAVE_POOL_LIMIT")) {
            let wrong = |_| {
                Error::usage(format_args!(
                    "OPWEAVE_POOL_LIMIT is {size:?}, which is not a size such as 8GiB"
                ))
            };
            let bytes = size.parse::<ByteSize>().map_err(wrong)?.as_u64();
            self.pool_limit = Some(bytes.try_into().unwrap_or(usize::MAX));
        }
        Ok(self)
    }

    fn into_job(self, meeting: Meeting) -> Job {
        let board = Arc::new(Board::new(meeting.rank()));
        let answering = Arc::clone(&board);
        meeting.answer_with(move |question| answering.answer(question));
        Job(Arc::new(Member {
            options: self,
            board,
            meeting: Arc::new(meeting),
            birthplace: Birthplace::default(),
        }))
    }
}

fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_lowercase();
    Some(value).filter(|value| !value.is_empty())
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {})", self.rank(), self.world_size())
    }
}

impl fmt::Debug for JobBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transports: Vec<_> = self
            .0
            .transports
            .iter()
            .map(|transport| transport.name())
            .collect();
        f.debug_struct("JobBuilder")
            .field("transports", &transports)
            .finish_non_exhaustive()
    }
}
