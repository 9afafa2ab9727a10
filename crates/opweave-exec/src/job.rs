//! A rank's membership of a job, on which any number of plans can run.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use opweave_meet::{Birthplace, Meeting};
use opweave_schedule::Plan;

use crate::board::Board;
use crate::builder::{JobBuilder, Options};
use crate::error::Result;
use crate::run::Run;
use crate::watch::Watch;

const HEAD_START: Duration = Duration::from_millis(200);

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

    pub(crate) fn new(options: Options, meeting: Meeting) -> Self {
        let board = Arc::new(Board::new(meeting.rank()));
        let answering = Arc::clone(&board);
        meeting.answer_with(move |question| answering.answer(question));
        Self(Arc::new(Member {
            options,
            board,
            meeting: Arc::new(meeting),
            birthplace: Birthplace::default(),
        }))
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

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {})", self.rank(), self.world_size())
    }
}
