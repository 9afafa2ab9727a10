//! Finds ranks that wait for each other in different plans.
//!
//! One plan cannot deadlock, but ranks that start or step their plans in different orders can. So a
//! wait that has lasted a while asks its peer whether the thread that is to send the message is
//! itself waiting, and for what. It follows those answers from rank to rank. If they lead in a
//! circle twice over, through the very same waits, there was a moment when all were stuck.
//!
//! Only waits without a timeout take part, since any other ends by itself.

mod ledger;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub(crate) use ledger::{Ledger, Seat};

use crate::board::Question;
use crate::error::Result;
use crate::job::Job;

/// The pause between a wait's inquiries doubles from the first to the second.
const PAUSES: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(16));
/// The waiting thread is deaf while it asks, so a slow answer is left to the next inquiry.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(250);

/// What a thread waits for from rank `from`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Awaited {
    pub(crate) from: usize,
    pub(crate) run: u64,
    pub(crate) what: What,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum What {
    /// A letter of the run's gathering with this number, from 0.
    Letter(u64),
    /// A message on the lane to party `to`, in a run in step.
    Message { execution: u64, to: usize, tag: u32 },
}

/// One wait of one thread.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Stuck {
    rank: usize,
    /// Tells it from all other waits on its rank.
    number: u64,
    awaited: Awaited,
}

/// A wait that has outlasted its first sleep. Other ranks can learn of it until this is dropped.
pub(crate) struct Stall {
    job: Job,
    stuck: Stuck,
    pause: Duration,
    since: Instant,
}

impl Stall {
    #[cold]
    pub(crate) fn new(job: &Job, awaited: Awaited) -> Self {
        Self {
            job: job.clone(),
            stuck: job.board().ledger.enter(job.rank(), awaited),
            pause: PAUSES.0,
            since: Instant::now(),
        }
    }

    /// Ends the job if this wait can never end. Most calls only read the clock.
    #[cold]
    pub(crate) fn check(&mut self) -> Result<()> {
        if self.since.elapsed() < self.pause {
            return Ok(());
        }
        (self.since, self.pause) = (Instant::now(), (2 * self.pause).min(PAUSES.1));
        let Some(chain) = self
            .follow()
            .filter(|chain| self.follow().as_ref() == Some(chain))
        else {
            return Ok(());
        };
        let waits: String = chain.iter().map(Stuck::describe).collect();
        let message = format_args!(
            "the ranks wait for each other (plans count from 1, in the order started):{waits}\n\
             hint: every rank must make the same calls, in the same order"
        );
        let blamed = self.stuck.awaited.from;
        Err(self.job.meeting().raise(blamed, message).into())
    }

    /// This wait and those that it depends on, if they lead in a circle.
    fn follow(&self) -> Option<Vec<Stuck>> {
        let mut next = self.behind(self.stuck.awaited)?;
        // Every circle passes from one plan to another somewhere. Only a wait at such a place
        // follows it, so that one slow task does not set all ranks asking each other.
        if next.awaited.is_like(self.stuck.awaited) {
            return None;
        }
        let mut chain = vec![self.stuck];
        while !chain.contains(&next) {
            // Ranks that are at work can give new answers for ever.
            if chain.len() > 2 * self.job.world_size() {
                return None;
            }
            chain.push(next);
            next = self.behind(next.awaited)?;
        }
        Some(chain)
    }

    /// The wait of the thread that has yet to send `awaited`.
    fn behind(&self, awaited: Awaited) -> Option<Stuck> {
        let question = [
            Question::Behind.about(awaited.run),
            serde_json::to_vec(&awaited.what).ok()?,
        ];
        let meeting = self.job.meeting();
        let mut answers = meeting.ask(&[awaited.from], &question.concat(), ANSWER_TIMEOUT);
        serde_json::from_slice(&answers.pop()??).ok()
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.job.board().ledger.leave();
    }
}

impl Awaited {
    /// Whether both are in the steps of one run, or both in its letters.
    fn is_like(self, other: Self) -> bool {
        self.run == other.run
            && std::mem::discriminant(&self.what) == std::mem::discriminant(&other.what)
    }
}

impl Stuck {
    fn describe(&self) -> String {
        let Awaited { from, run, what } = self.awaited;
        let doing = match what {
            What::Letter(0) => format!("is starting plan {run}"),
            What::Letter(_) => format!("is gathering the times of plan {run}"),
            What::Message { execution, .. } => format!("is in execution {execution} of plan {run}"),
        };
        format!("\n  rank {} {doing}, and waits for rank {from}", self.rank)
    }
}
