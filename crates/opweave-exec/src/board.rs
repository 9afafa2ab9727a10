//! What this rank's actors are doing, for any rank that asks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use opweave_meet::Meeting;

use crate::deadlock::Ledger;
use crate::engine::{Program, Tag};
use crate::lock;
use crate::recording::Clock;

/// How long a report waits for a rank's answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// The step of an actor that is between executions.
pub(crate) const IDLE: usize = usize::MAX;

/// What ranks ask each other. The question is this byte, the number of a run, and any details.
#[derive(Clone, Copy)]
pub(crate) enum Question {
    Doing,
    Time,
    /// Not a question: the run's caller has gone, and work in flight is to be dropped.
    Stop,
    /// What keeps this rank from sending a certain message.
    Behind,
}

pub(crate) struct Board {
    rank: usize,
    pub(crate) clock: Clock,
    pub(crate) ledger: Ledger,
    runs_started: AtomicU64,
    runs_set_up: AtomicU64,
    actors: Mutex<Vec<Weak<Status>>>,
}

/// One actor in one run. Only the actor writes `execution` and `step`.
pub(crate) struct Status {
    pub(crate) program: Program,
    pub(crate) execution: AtomicU64,
    pub(crate) step: AtomicUsize,
    pub(crate) stop: AtomicBool,
}

impl Status {
    /// Whether the message of `execution` with `tag` has gone to party `to`.
    pub(crate) fn has_sent(&self, execution: u64, to: usize, tag: Tag) -> bool {
        let (now, step) = (self.execution.load(Relaxed), self.step.load(Relaxed));
        now > execution
            || now == execution && step != IDLE && self.program.sends_before(step, to, tag)
    }
}

impl Question {
    pub(crate) fn about(self, run: u64) -> Vec<u8> {
        [&[self as u8][..], &run.to_le_bytes()].concat()
    }
}

impl Board {
    pub(crate) fn new(rank: usize) -> Self {
        let (runs_started, runs_set_up, actors) = Default::default();
        Self {
            rank,
            clock: Clock::new(),
            ledger: Ledger::default(),
            runs_started,
            runs_set_up,
            actors,
        }
    }

    /// Numbers runs from 1, alike on every rank.
    pub(crate) fn start_run(&self) -> u64 {
        self.runs_started.fetch_add(1, Relaxed) + 1
    }

    pub(crate) fn end_set_up(&self, run: u64) {
        self.runs_set_up.fetch_max(run, Relaxed);
    }

    pub(crate) fn post(&self, program: Program) -> Arc<Status> {
        let status = Arc::new(Status {
            program,
            execution: 0.into(),
            step: IDLE.into(),
            stop: false.into(),
        });
        let mut actors = lock(&self.actors);
        actors.retain(|actor| actor.strong_count() > 0);
        actors.push(Arc::downgrade(&status));
        status
    }

    pub(crate) fn report(meeting: &Meeting, run: u64) -> String {
        let ranks: Vec<_> = (0..meeting.size()).collect();
        let answers = meeting.ask(&ranks, &Question::Doing.about(run), ANSWER_TIMEOUT);
        let line = |(rank, answer): (usize, Option<Vec<u8>>)| match answer {
            Some(answer) => String::from_utf8_lossy(&answer).into_owned(),
            None => format!("\n  rank {rank} does not answer: it is stopped, or has left the job"),
        };
        answers.into_iter().enumerate().map(line).collect()
    }

    pub(crate) fn answer(&self, question: &[u8]) -> Vec<u8> {
        let Some((&[kind, ref run @ ..], details)) = question.split_first_chunk::<9>() else {
            return Vec::new();
        };
        let run = u64::from_le_bytes(*run);
        if kind == Question::Time as u8 {
            return self.clock.now().to_le_bytes().into();
        }
        let actors: Vec<_> = lock(&self.actors)
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        if kind == Question::Stop as u8 {
            let stopped = actors.iter().filter(|actor| actor.program.stage.run == run);
            stopped.for_each(|actor| actor.stop.store(true, Relaxed));
            return Vec::new();
        }
        if kind == Question::Behind as u8 {
            return self
                .ledger
                .answer(run, details, &actors)
                .unwrap_or_default();
        }
        self.doing(run, &actors).into_bytes()
    }

    fn doing(&self, run: u64, actors: &[Arc<Status>]) -> String {
        let mut text = String::new();
        let mut line = |line: std::fmt::Arguments<'_>| text += &format!("\n  {line}");
        let (rank, started) = (self.rank, self.runs_started.load(Relaxed));
        if started < run {
            line(format_args!("rank {rank} has not started this plan"));
        } else if started > self.runs_set_up.load(Relaxed) {
            line(format_args!(
                "rank {rank} is starting {} plan",
                if started == run { "this" } else { "another" }
            ));
        }
        for Status {
            program,
            execution,
            step,
            ..
        } in actors.iter().map(|actor| &**actor)
        {
            let (who, execution) = (
                program.stage.describe(program.actor),
                execution.load(Relaxed),
            );
            match (
                program.describe(step.load(Relaxed)),
                program.stage.run == run,
            ) {
                (Some(doing), true) => {
                    line(format_args!("{who} is in execution {execution}, {doing}"))
                }
                (Some(doing), false) => line(format_args!(
                    "{who} is in execution {execution} of another plan, {doing}"
                )),
                (None, true) => line(format_args!("{who} has not begun execution {execution}")),
                (None, false) => {}
            }
        }
        text
    }
}
