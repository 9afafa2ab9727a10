//! Observes this rank's runs from other threads, for timeouts' reports, deadlocks and stalls.
//!
//! The engine stores the number of its execution and of its step, and knows nothing more of this.
//! All else is read off its program.

mod clock;
mod deadlock;
mod stall;
mod status;
mod watcher;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use clock::Clock;
pub(crate) use deadlock::detect as detect_deadlocks;
use opweave_meet::Meeting;
use parking_lot::Mutex;
pub(crate) use stall::ProgressFile;
pub(crate) use status::{ActorStatus, IDLE, RunStatus};
pub(crate) use watcher::Watcher;

use crate::control::{Awaited, Blocked, Message, What};
use crate::program::Program;

/// How long a report waits for a rank's response.
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);
/// So many runs are remembered after their end, in case another rank asks for their times.
const REMEMBERED: u64 = 64;

/// The status of every run and actor of this rank.
pub(crate) struct Registry {
    rank: usize,
    pub(crate) clock: Clock,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    runs: BTreeMap<u64, Arc<RunStatus>>,
    actors: Vec<Weak<ActorStatus>>,
    /// The latest run that has begun to start, and the latest that is done with that.
    started: u64,
    set_up: u64,
    /// The thread that started the latest run, which is taken to start the next as well.
    starter: u64,
}

/// What every actor of the job is doing, a line each, as far as it bears on `run`.
pub(crate) fn report(meeting: &Meeting, run: u64) -> String {
    let ranks = Vec::from_iter(0..meeting.size());
    let responses = Message::GetReport(run).ask(meeting, &ranks, REPORT_TIMEOUT);
    let lines = |(rank, response)| match response {
        Some(Message::Report(lines)) => lines,
        _ => format!("\n  rank {rank} does not answer: it is stopped, or has left the job"),
    };
    responses.into_iter().enumerate().map(lines).collect()
}

impl Registry {
    pub(crate) fn new(rank: usize) -> Self {
        let (clock, state) = (Clock::new(), Mutex::default());
        Self { rank, clock, state }
    }

    /// Numbers runs from 1, alike on every rank.
    pub(crate) fn start_run(&self) -> Arc<RunStatus> {
        let mut state = self.state.lock();
        let number = state.started + 1;
        (state.started, state.starter) = (number, status::this_thread());
        let run = Arc::new(RunStatus {
            number,
            ..RunStatus::default()
        });
        run.claim();
        let kept =
            |&old: &u64, run: &mut _| Arc::strong_count(run) > 1 || old + REMEMBERED > number;
        state.runs.retain(kept);
        state.runs.insert(number, Arc::clone(&run));
        run
    }

    pub(crate) fn end_set_up(&self, run: u64) {
        let mut state = self.state.lock();
        state.set_up = state.set_up.max(run);
    }

    pub(crate) fn add_actor(&self, program: Program) -> Arc<ActorStatus> {
        let status = Arc::new(ActorStatus {
            program,
            execution: 0.into(),
            step: IDLE.into(),
            stop: false.into(),
        });
        let actors = &mut self.state.lock().actors;
        if actors.len() == actors.capacity() {
            actors.retain(|actor| actor.strong_count() > 0);
        }
        actors.push(Arc::downgrade(&status));
        status
    }

    pub(crate) fn respond(&self, request: Message) -> Option<Message> {
        let state = self.state.lock();
        match request {
            Message::GetTime => Some(Message::Time(self.clock.now())),
            Message::GetReport(run) => Some(Message::Report(state.describe(self.rank, run))),
            Message::GetDoing => Some(Message::Doing(state.needed_ranks(self.rank).err())),
            Message::GetBlocker(awaited) => {
                let thread = state.thread_to_send(awaited)?;
                let mut runs = state
                    .runs
                    .values()
                    .filter(|run| run.thread.load(Acquire) == thread);
                let wait = runs.find_map(|run| state.wait_in(run, self.rank));
                wait.map(Message::Blocker)
            }
            Message::Stop(run) => {
                state
                    .actors_in(run)
                    .for_each(|actor| actor.stop.store(true, Relaxed));
                None
            }
            _ => None,
        }
    }

    /// A number that changes with every step of this rank's.
    fn position(&self) -> u64 {
        let (state, mut hasher) = (self.state.lock(), DefaultHasher::new());
        (state.started, state.set_up).hash(&mut hasher);
        for actor in state.actors.iter().filter_map(Weak::upgrade) {
            actor.position().hash(&mut hasher);
        }
        hasher.finish()
    }

    fn needed_ranks(&self) -> Result<Vec<usize>, String> {
        self.state.lock().needed_ranks(self.rank)
    }

    /// This rank's waits that have no timeout.
    fn waits(&self) -> Vec<Blocked> {
        let state = self.state.lock();
        let runs = state.runs.values();
        runs.filter_map(|run| state.wait_in(run, self.rank))
            .collect()
    }
}

impl State {
    fn actors_in(&self, run: u64) -> impl Iterator<Item = Arc<ActorStatus>> {
        let actors = self.actors.iter().filter_map(Weak::upgrade);
        actors.filter(move |actor| actor.program.config.run == run)
    }

    fn wait_in(&self, run: &RunStatus, rank: usize) -> Option<Blocked> {
        let awaited = match run.in_untimed_step.load(Acquire) {
            true => self.actors_in(run.number).next()?.awaited()?,
            false => (*run.untimed_gather.lock())?,
        };
        Some(Blocked { rank, awaited })
    }

    /// The ranks without which `rank` cannot go on, or else what it is busy with.
    fn needed_ranks(&self, rank: usize) -> Result<Vec<usize>, String> {
        let gathers = self
            .runs
            .values()
            .filter_map(|it| *it.untimed_gather.lock());
        let mut needed = BTreeSet::from_iter(gathers.map(|awaited| awaited.from));
        let mut executions = 0;
        for actor in self.actors.iter().filter_map(Weak::upgrade) {
            let ((execution, step), program) = (actor.position(), &actor.program);
            executions = executions.max(execution);
            match (program.describe(step), program.parties_at(step)) {
                (Some(doing), parties) if parties.is_empty() => {
                    return Err(format!("is in execution {execution}, {doing}"));
                }
                (_, parties) => needed.extend(parties.map(|it| program.config.ranks[it])),
            }
        }
        needed.remove(&rank);
        match needed.is_empty() {
            true => Err(format!(
                "is in the program's own code, after {executions} executions"
            )),
            false => Ok(needed.into_iter().collect()),
        }
    }

    /// The thread that has yet to send `awaited`. `None` if it has been sent.
    fn thread_to_send(&self, awaited: Awaited) -> Option<u64> {
        let Some(run) = self.runs.get(&awaited.run) else {
            return (awaited.run > self.started).then_some(self.starter);
        };
        let sent = match awaited.what {
            What::Gather(nth) => run.gathers.load(Acquire) > nth,
            What::Message { execution, to, tag } => self
                .actors_in(run.number)
                .next()?
                .has_sent(execution, to, tag),
        };
        (!sent).then(|| run.thread.load(Acquire))
    }

    fn describe(&self, rank: usize, run: u64) -> String {
        let mut lines = Vec::new();
        if self.started < run {
            lines.push(format!("rank {rank} has not started this plan"));
        } else if self.started > self.set_up {
            let which = if self.started == run {
                "this"
            } else {
                "another"
            };
            lines.push(format!("rank {rank} is starting {which} plan"));
        }
        for actor in self.actors.iter().filter_map(Weak::upgrade) {
            let ((execution, step), program) = (actor.position(), &actor.program);
            let who = program.config.describe(program.actor);
            lines.push(match (program.describe(step), program.config.run == run) {
                (Some(doing), true) => format!("{who} is in execution {execution}, {doing}"),
                (Some(doing), false) => {
                    format!("{who} is in execution {execution} of another plan, {doing}")
                }
                (None, true) => format!("{who} has not begun execution {execution}"),
                (None, false) => continue,
            });
        }
        lines.iter().map(|line| format!("\n  {line}")).collect()
    }
}
