//! Takes one actor through its program, once for each execution.
//!
//! A *failure* spoils one execution. The actor computes nothing more, but still visits every step,
//! so that the lanes stay in order and all who wait for it hear why. An *error* from a function
//! here is something else: a wait that was given up, or the end of the run.

mod compile;
pub(crate) mod header;
mod links;
mod program;
mod together;

use std::any::Any;
use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use links::{Arrival, Links};
use program::{ARGUMENT, Action, Compute};
pub(crate) use program::{Program, Tag};

use crate::actor::Tasks;
use crate::board::{IDLE, Status};
use crate::deadlock::{Awaited, Stall, What};
use crate::device::Communicator;
use crate::error::{Error, ErrorKind, Result, with_sources};
use crate::recording::Recorder;
use crate::task::Context;
use crate::tensor::{Outputs, Tensor, Value};
use crate::watch::{Cancel, Limits, Wait};

pub(crate) struct Engine {
    status: Arc<Status>,
    core: Core,
}

/// All that changes, apart from the program so that both can be borrowed at once.
struct Core {
    links: Links,
    recorder: Option<Recorder>,
    device: Option<Box<dyn Communicator>>,
    slots: Vec<Slot>,
    execution: u64,
    /// The next step, or `IDLE`.
    step: usize,
    failure: Option<Error>,
    /// Why no further execution can run.
    over: Option<Error>,
    /// Whether the last `Announce` promised tensors on the device.
    announced: bool,
}

/// Where a value waits for its users.
#[derive(Default)]
pub(crate) struct Slot {
    pub(crate) value: Value,
    failure: Option<Error>,
    arrived: bool,
}

impl Slot {
    #[inline]
    fn content(&self) -> Result<&[Tensor], &Error> {
        self.failure.as_ref().map_or(Ok(&self.value), Err)
    }

    #[inline]
    fn clear(&mut self) {
        self.value.clear();
        (self.failure, self.arrived) = (None, false);
    }
}

impl Engine {
    pub(crate) fn new(
        status: Arc<Status>,
        links: Links,
        device: Option<Box<dyn Communicator>>,
        recorder: Option<Recorder>,
    ) -> Self {
        let slots = (0..status.program.slots).map(|_| Slot::default()).collect();
        let core = Core {
            links,
            recorder,
            device,
            slots,
            execution: 0,
            step: IDLE,
            failure: None,
            over: None,
            announced: false,
        };
        Self { status, core }
    }

    pub(crate) fn links(&self) -> &Links {
        &self.core.links
    }

    pub(crate) fn recorder(&self) -> Option<&Recorder> {
        self.core.recorder.as_ref()
    }

    #[inline]
    pub(crate) fn is_under_way(&self) -> bool {
        self.core.step != IDLE
    }

    #[inline]
    pub(crate) fn begin(&mut self, argument: Value) -> Result<()> {
        let core = &mut self.core;
        if let Some(over) = &core.over {
            return Err(over.clone());
        }
        core.slots[ARGUMENT].value = argument;
        core.step = 0;
        core.recorder.iter_mut().for_each(Recorder::clear);
        Ok(())
    }

    /// Runs the execution under way to its last step.
    pub(crate) fn advance(&mut self, tasks: &mut dyn Tasks, limits: Limits) -> Result<()> {
        let outcome = self.core.run_steps(&self.status, tasks, limits);
        if let Err(error) = &outcome
            && !error.is_pause()
        {
            self.shut(error.clone());
        }
        outcome
    }

    /// Ends the execution, with this actor's outputs or its failure.
    #[inline]
    pub(crate) fn finish(&mut self) -> Result<Outputs> {
        let core = &mut self.core;
        let mut outputs = Outputs::default();
        for &(slot, last) in &self.status.program.outputs {
            let slot = &mut core.slots[slot];
            outputs.0.push(if last {
                std::mem::take(slot).value
            } else {
                slot.value.clone()
            });
        }
        core.slots[ARGUMENT].clear();
        (core.step, core.execution) = (IDLE, core.execution + 1);
        self.status.step.store(IDLE, Relaxed);
        self.status.execution.store(core.execution, Relaxed);
        if let Some(closed) = core.over.take() {
            self.shut(closed);
            self.core.links.job.let_the_cause_go_first();
        }
        self.core.failure.take().map_or(Ok(outputs), Err)
    }

    /// Ends the run for this actor.
    #[cold]
    fn shut(&mut self, why: Error) {
        let core = &mut self.core;
        core.over.get_or_insert(why);
        core.step = IDLE;
        self.status.step.store(IDLE, Relaxed);
        core.slots.iter_mut().for_each(Slot::clear);
        core.links.close();
        if let Some(device) = core.device.take() {
            let (job, run) = (&core.links.job, core.links.stage.run);
            if job.check().is_err() {
                device.abort();
            } else {
                // Every result has been handed over, so there is nothing that this could spoil.
                let _ = device.close(&Cancel::new(job, run, Limits::NONE));
            }
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.core.links.job.is_forked() {
            return std::mem::forget(self.core.device.take());
        }
        // A peer that has this actor's header may be inside NCCL, where only an alarm reaches it.
        if self.is_under_way() && self.core.device.is_some() {
            let Links { job, stage, .. } = &self.core.links;
            let who = stage.describe(self.status.program.actor);
            job.meeting().raise(
                job.rank(),
                format_args!("{who} gave up in the middle of an execution"),
            );
        }
        self.shut(Error::new(ErrorKind::Closed, "the run is closed"));
    }
}

impl Core {
    fn run_steps(&mut self, status: &Status, tasks: &mut dyn Tasks, limits: Limits) -> Result<()> {
        let program = &status.program;
        while let Some(step) = program.steps.get(self.step) {
            status.step.store(self.step, Relaxed);
            if let Some(recorder) = &mut self.recorder {
                recorder.begin_step();
            }
            match step.action {
                Action::Compute(ref compute) => self.compute(status, compute, tasks)?,
                Action::Await { from, tag, slot } => self.wait(program, from, tag, slot, limits)?,
                Action::Write { to, tag, slot } => {
                    let unsent =
                        self.links
                            .send(to, tag, self.execution, self.slots[slot].content())?;
                    unsent.into_iter().for_each(|failure| self.fail(failure));
                }
                Action::Signal { to, tag } => {
                    drop(self.links.send(to, tag, self.execution, Ok(&[]))?)
                }
                Action::Pace { from } => self.pace(from, limits)?,
                Action::Announce { to, tag, slot } => self.announce(to, tag, slot)?,
                Action::DeviceSend { to, slot, ready } => {
                    self.device_send(to, slot, ready, limits)?
                }
                Action::DeviceReceive { from, slot } => self.device_receive(from, slot, limits)?,
                Action::Offer(ref membership) => self.offer(membership)?,
                Action::Combine(ref membership) => self.combine(membership, limits)?,
                Action::Assemble(ref membership) => self.assemble(membership),
                Action::Report { to, slot } => {
                    let value = slot.map_or(&[][..], |slot| &self.slots[slot].value);
                    self.links.send(
                        to,
                        Tag::NEXT,
                        self.execution,
                        self.failure.as_ref().map_or(Ok(value), Err),
                    )?;
                }
                Action::ReportTimes { to } => {
                    let times = self
                        .recorder
                        .as_ref()
                        .map(|recorder| Tensor::from(recorder.bytes().to_vec()));
                    self.links
                        .send(to, Tag::NEXT, self.execution, Ok(times.as_slice()))?;
                }
            }
            if let Some(recorder) = &mut self.recorder {
                recorder.end_step(step.op, matches!(step.action, Action::Await { .. }));
            }
            step.frees.iter().for_each(|&slot| self.slots[slot].clear());
            self.step += 1;
        }
        Ok(())
    }

    #[inline]
    fn compute(&mut self, status: &Status, compute: &Compute, tasks: &mut dyn Tasks) -> Result<()> {
        self.links.job.meeting().check()?;
        if status.stop.load(Relaxed) {
            return Err(Error::new(ErrorKind::Closed, "the caller has gone"));
        }
        if self.failure.is_some() {
            self.slots[compute.slot].failure = self.failure.clone();
            return Ok(());
        }
        let stage = &status.program.stage;
        let context = Context {
            graph: stage.plan.graph(),
            task: compute.task,
            execution: self.execution,
            argument: compute.takes_input.then(|| &self.slots[ARGUMENT].value),
            slots: &self.slots,
            inputs: &compute.inputs,
            readers: &compute.readers,
            links: RefCell::new(&mut self.links),
        };
        let failed = |kind, how: &str, why: &str| {
            let (task, actor) = (
                stage.plan.graph().task(compute.task).name(),
                stage.describe(status.program.actor),
            );
            stage.blame(
                compute.task,
                Error::new(kind, format_args!("task `{task}` of {actor} {how}: {why}")),
            )
        };
        match panic::catch_unwind(AssertUnwindSafe(|| tasks.call(compute.nth, &context))) {
            Ok(Ok(value)) => self.slots[compute.slot].value = value,
            Ok(Err(cause)) => {
                let kind = match cause.downcast_ref().map(Error::kind) {
                    Some(ErrorKind::Limit) => ErrorKind::Limit,
                    _ => ErrorKind::Task,
                };
                let failure = failed(kind, "failed", &with_sources(&*cause));
                self.spoil(compute.slot, failure.caused_by(cause));
            }
            Err(panic) => {
                let failure = failed(ErrorKind::Task, "panicked", panic_message(&*panic));
                self.spoil(compute.slot, failure);
            }
        }
        Ok(())
    }

    /// Waits for one message. Others that come first go to their own slots.
    #[inline]
    fn wait(
        &mut self,
        program: &Program,
        from: usize,
        wanted: Tag,
        slot: usize,
        limits: Limits,
    ) -> Result<()> {
        while !self.slots[slot].arrived {
            let (tag, failure) = match next_message(
                &mut self.links,
                (from, wanted),
                self.execution,
                limits,
                &mut self.slots[slot].value,
            )? {
                Ok(message) => message,
                // A driven run is closed from the caller outwards, so nobody needs to hear of it.
                Err(closed) if program.stage.caller().is_some() => return Err(closed),
                Err(closed) => (wanted, Some(closed)),
            };
            let mut home = slot;
            if tag != wanted {
                let expected = program
                    .expected
                    .get(&(from, tag))
                    .filter(|&&home| !self.slots[home].arrived);
                home = *expected.ok_or_else(|| self.links.out_of_turn(from))?;
                self.slots.swap(slot, home);
            }
            (self.slots[home].failure, self.slots[home].arrived) = (failure, true);
        }
        if let Some(failure) = &self.slots[slot].failure {
            self.fail(failure.clone());
        }
        Ok(())
    }

    fn pace(&mut self, from: usize, limits: Limits) -> Result<()> {
        if let Some(earlier) = self
            .execution
            .checked_sub(self.links.stage.in_flight as u64)
            && let Err(closed) = next_message(
                &mut self.links,
                (from, Tag::NEXT),
                earlier,
                limits,
                &mut Value::new(),
            )?
        {
            self.fail(closed);
        }
        Ok(())
    }

    /// Puts a failure in place of a value.
    #[cold]
    fn spoil(&mut self, slot: usize, failure: Error) {
        self.slots[slot].value.clear();
        self.slots[slot].failure = Some(failure.clone());
        self.fail(failure);
    }

    #[cold]
    fn fail(&mut self, failure: Error) {
        if failure.kind() == ErrorKind::Closed {
            self.over.get_or_insert_with(|| failure.clone());
        }
        self.failure.get_or_insert(failure);
    }
}

/// The next message's tag and failure, or the news that the lane is closed.
#[inline]
fn next_message(
    links: &mut Links,
    (from, wanted): (usize, Tag),
    execution: u64,
    limits: Limits,
    value: &mut Value,
) -> Result<Result<(Tag, Option<Error>)>> {
    let (wait, mut stall) = (Wait::new(limits), None);
    loop {
        match links.receive(from, execution, wait.slice(), value)? {
            Arrival::Value(tag) => return Ok(Ok((tag, None))),
            Arrival::Failure(tag, failure) => return Ok(Ok((tag, Some(failure)))),
            Arrival::Closed(closed) => return Ok(Err(closed)),
            Arrival::Nothing => wait.check(&links.job, links.stage.run)?,
        }
        // A driven run's caller may be on any thread, so nothing can be said of when it goes on.
        if limits.timeout.is_none() && links.stage.caller().is_none() {
            let awaited = Awaited {
                from: links.stage.ranks[from],
                run: links.stage.run,
                what: What::Message {
                    execution,
                    to: links.me,
                    tag: wanted.0,
                },
            };
            let stall = stall.get_or_insert_with(|| Stall::new(&links.job, awaited));
            stall.check()?;
        }
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied())
        .unwrap_or("(no message)")
}
