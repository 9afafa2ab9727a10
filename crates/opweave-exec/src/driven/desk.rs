//! What a caller and its pending results share.
//!
//! Whoever waits reads the reports, for everyone, so a blocking call involves no other thread.
//! Futures cannot wait, so the first that has to starts a thread that does it for them.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::collector::Collector;
use crate::engine::Links;
use crate::error::{Error, Result};
use crate::job::Job;
use crate::lock;
use crate::setup::Stage;
use crate::tensor::{Outputs, Value};
use crate::watch::{Limits, Wait};

pub(super) struct Desk {
    pub(super) job: Job,
    pub(super) stage: Arc<Stage>,
    pub(super) timeout: Option<Duration>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    /// Gone while somebody is using it.
    collector: Option<Box<Collector>>,
    pub(super) finished: u64,
    /// An entry for each execution whose result is still wanted.
    pub(super) results: BTreeMap<u64, Option<Result<Outputs>>>,
    pub(super) times: Vec<Value>,
    /// Why nothing more will finish.
    pub(super) over: Option<Error>,
    sleepers: usize,
    /// Each with the value of `finished` that it waits for.
    wakers: Vec<(u64, Waker)>,
    pub(super) threads: Vec<JoinHandle<()>>,
    has_pump: bool,
}

pub(super) type Guard<'a> = MutexGuard<'a, State>;

impl Desk {
    pub(super) fn new(receivers: Links, timeout: Option<Duration>) -> Arc<Self> {
        let (job, stage) = (receivers.job.clone(), Arc::clone(&receivers.stage));
        let state = State {
            collector: Some(Box::new(Collector::new(receivers))),
            ..State::default()
        };
        Arc::new(Self {
            job,
            stage,
            timeout,
            state: Mutex::new(state),
            changed: Condvar::new(),
        })
    }

    pub(super) fn lock(&self) -> Guard<'_> {
        lock(&self.state)
    }

    /// Waits until `count` executions have finished.
    pub(super) fn wait_for(&self, count: u64, limits: Limits) -> Result<Guard<'_>> {
        let wait = Wait::new(limits);
        let mut state = self.lock();
        while state.finished < count {
            if let Some(over) = &state.over {
                return Err(over.clone());
            }
            let before = state.finished;
            state = self.collect(state, wait.slice());
            if state.finished == before && state.over.is_none() {
                drop(state);
                wait.check(&self.job, self.stage.run)?;
                state = self.lock();
            }
        }
        Ok(state)
    }

    /// [`wait_for`](Self::wait_for), as a future would have it.
    pub(super) fn poll_for(self: &Arc<Self>, count: u64, waker: &Waker) -> Poll<Result<Guard<'_>>> {
        let mut state = self.lock();
        if state.finished >= count {
            return Poll::Ready(Ok(state));
        }
        if let Some(over) = &state.over {
            return Poll::Ready(Err(over.clone()));
        }
        if !state.has_pump {
            let desk = Arc::clone(self);
            match thread::Builder::new()
                .name("opweave-results".into())
                .spawn(move || desk.pump())
            {
                Ok(thread) => state.threads.push(thread),
                Err(cause) => return Poll::Ready(Err(super::no_thread(&self.job, &cause))),
            }
            state.has_pump = true;
        }
        if !state
            .wakers
            .iter()
            .any(|(wanted, known)| *wanted == count && known.will_wake(waker))
        {
            state.wakers.push((count, waker.clone()));
            self.changed.notify_all();
        }
        Poll::Pending
    }

    /// Lets everybody who waits know that nothing more will finish.
    pub(super) fn end(&self, why: Error) {
        let mut state = self.lock();
        state.over.get_or_insert(why);
        drop(self.announce(state));
    }

    fn pump(&self) {
        let mut state = self.lock();
        while state.over.is_none() {
            if state.wakers.is_empty() {
                state.sleepers += 1;
                state = self
                    .changed
                    .wait(state)
                    .unwrap_or_else(PoisonError::into_inner);
                state.sleepers -= 1;
            } else {
                state = self.collect(state, Wait::new(Limits::NONE).slice());
            }
        }
    }

    /// Reads reports for about `patience`, or waits for the one who is doing so.
    fn collect<'a>(&'a self, mut state: Guard<'a>, patience: Duration) -> Guard<'a> {
        let Some(mut collector) = state.collector.take() else {
            state.sleepers += 1;
            state = self
                .changed
                .wait_timeout(state, patience)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
            state.sleepers -= 1;
            return state;
        };
        drop(state);
        let outcome = collector.collect(patience);
        let mut state = self.lock();
        state.collector = Some(collector);
        match outcome {
            Ok(Some(finished)) => {
                let execution = state.finished;
                state
                    .results
                    .entry(execution)
                    .and_modify(|result| *result = Some(finished.result));
                (state.finished, state.times) = (execution + 1, finished.times);
            }
            Ok(None) => state.over = state.over.take().or(self.job.check().err()),
            Err(error) => drop(state.over.get_or_insert(error)),
        }
        self.announce(state)
    }

    fn announce<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        let over = state.over.is_some();
        if over {
            state.collector = None;
        }
        // Notifying is a system call even when nobody sleeps.
        if state.sleepers > 0 {
            self.changed.notify_all();
        }
        let finished = state.finished;
        let due: Vec<_> = state
            .wakers
            .extract_if(.., |(wanted, _)| over || *wanted <= finished)
            .collect();
        if due.is_empty() {
            return state;
        }
        drop(state);
        due.into_iter().for_each(|(_, waker)| waker.wake());
        self.lock()
    }
}
