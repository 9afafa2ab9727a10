//! The calling side of a driven run.

use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use opweave_schedule::Timing;

use super::desk::Desk;
use super::pending::Pending;
use crate::board::Question;
use crate::engine::{Links, Tag};
use crate::error::{Error, ErrorKind, Result};
use crate::tensor::{DType, Layout, Outputs, Tensor, TensorMut, Value};
use crate::watch::Limits;
use crate::{lock, recording};

/// Submits executions of a driven plan. Any number of threads may use it at once.
///
/// Executions finish in the order submitted, and overlap across actors. Dropping the caller drops
/// the work in flight, once the tasks that are running have returned; [`close`](Self::close)
/// finishes it first.
pub struct Caller {
    desk: Arc<Desk>,
    outbox: Mutex<Outbox>,
    /// The actors with a task that takes the input.
    takers: Vec<usize>,
}

struct Outbox {
    links: Links,
    submitted: u64,
    closed: bool,
}

/// How an attempt to submit went.
enum Attempt {
    Sent(Pending),
    /// There will be room once this many executions have finished.
    Full(u64),
}

impl Caller {
    pub(super) fn new(mut links: Links, timeout: Option<Duration>) -> Self {
        let desk = Desk::new(links.split_off_receivers(), timeout);
        let graph = desk.stage.plan.graph();
        let takes_input = |&actor: &_| {
            graph
                .tasks_of(actor)
                .iter()
                .any(|&task| graph.task(task).takes_input())
        };
        let takers = graph
            .actors()
            .filter(takes_input)
            .map(|actor| actor.index())
            .collect();
        Self {
            desk,
            outbox: Mutex::new(Outbox {
                links,
                submitted: 0,
                closed: false,
            }),
            takers,
        }
    }

    pub(super) fn adopt(&self, thread: JoinHandle<()>) {
        self.desk.lock().threads.push(thread);
    }

    /// Runs one execution and waits for its outputs.
    pub fn call(&self, input: impl Into<Value>) -> Result<Outputs> {
        self.submit(input)?.get()
    }

    /// Starts an execution. At the [limit](crate::Run::in_flight) it first waits until one has
    /// finished, whether or not its result has been read. If that wait fails, nothing was submitted.
    pub fn submit(&self, input: impl Into<Value>) -> Result<Pending> {
        let input = input.into();
        loop {
            match self.try_submit(&input)? {
                Attempt::Sent(pending) => return Ok(pending),
                Attempt::Full(count) => {
                    drop(self.desk.wait_for(count, Limits::user(self.desk.timeout))?)
                }
            }
        }
    }

    /// [`submit`](Self::submit), without blocking the thread at the limit.
    pub async fn submit_async(&self, input: impl Into<Value>) -> Result<Pending> {
        let input = input.into();
        loop {
            match self.try_submit(&input)? {
                Attempt::Sent(pending) => return Ok(pending),
                Attempt::Full(count) => {
                    poll_fn(|context| self.desk.poll_for(count, context.waker()).map_ok(drop))
                        .await?
                }
            }
        }
    }

    /// Room for a tensor of an input, right in the channel where that saves a copy.
    /// It holds whatever was there before, so write all of it.
    pub fn input(&self, dtype: DType, shape: &[usize]) -> Result<TensorMut> {
        lock(&self.outbox)
            .links
            .tensor(Layout::new(dtype, shape)?, &self.takers)
    }

    /// The transport between the caller and `actor`, such as `shm` or `tcp`.
    pub fn transport_to(&self, actor: &str) -> Option<&'static str> {
        lock(&self.outbox).links.transport_to(actor)
    }

    /// When each operation ran, in microseconds, in the latest execution that the caller has seen
    /// finish. The run must [record](crate::Run::record).
    pub fn timing(&self) -> Result<Timing> {
        let times = self.desk.lock().times.clone();
        if times.is_empty() {
            return Err(Error::usage(
                "no times have been recorded\nhint: start the run with `record(true)`, and wait for a result",
            ));
        }
        let actors = times.iter().map(|value| {
            value
                .first()
                .and_then(|times| times.bytes().ok())
                .unwrap_or_default()
        });
        Ok(recording::timing(&self.desk.stage.plan, actors.enumerate()))
    }

    /// Finishes the executions in flight, whose results can still be had, and ends the run on
    /// every rank. Closing again does nothing.
    pub fn close(&self) -> Result<()> {
        let submitted = {
            let mut outbox = lock(&self.outbox);
            outbox.closed = true;
            outbox.submitted
        };
        let drained = self
            .desk
            .wait_for(submitted, Limits::user(self.desk.timeout))
            .map(drop);
        if !drained.as_ref().is_err_and(Error::is_pause) {
            self.shut();
        }
        drained
    }

    fn try_submit(&self, input: &Value) -> Result<Attempt> {
        let Desk { job, stage, .. } = &*self.desk;
        job.check()?;
        let mut outbox = lock(&self.outbox);
        let execution = outbox.submitted;
        {
            let mut state = self.desk.lock();
            if outbox.closed || state.over.is_some() {
                return Err(state.over.clone().unwrap_or_else(closed));
            }
            let count = (execution + 1).saturating_sub(stage.in_flight as u64);
            if state.finished < count {
                return Ok(Attempt::Full(count));
            }
            state.results.insert(execution, None);
        }
        outbox.submitted += 1;
        let mut takers = self.takers.iter().peekable();
        for actor in 0..stage.actors() {
            let tensors: &[Tensor] = if takers.next_if_eq(&&actor).is_some() {
                input
            } else {
                &[]
            };
            // If the input cannot be sent, the reason comes back as the execution's result.
            outbox
                .links
                .send(actor, Tag::NEXT, execution, Ok(tensors))?;
        }
        Ok(Attempt::Sent(Pending::new(
            Arc::clone(&self.desk),
            execution,
        )))
    }

    fn shut(&self) {
        self.desk.end(closed());
        lock(&self.outbox).links.close();
        let threads = std::mem::take(&mut self.desk.lock().threads);
        for thread in threads
            .into_iter()
            .filter(|other| other.thread().id() != thread::current().id())
        {
            let _ = thread.join();
        }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        if self.desk.job.is_forked() {
            return std::mem::forget(Arc::clone(&self.desk));
        }
        let submitted = lock(&self.outbox).submitted;
        if self.desk.lock().finished < submitted {
            let Desk { job, stage, .. } = &*self.desk;
            let mut ranks = stage.ranks.clone();
            ranks.sort_unstable();
            ranks.dedup();
            job.meeting()
                .ask(&ranks, &Question::Stop.about(stage.run), Duration::ZERO);
        }
        self.shut();
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the caller has closed the run")
}

impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Caller")
            .field("job", &self.desk.job)
            .finish_non_exhaustive()
    }
}
