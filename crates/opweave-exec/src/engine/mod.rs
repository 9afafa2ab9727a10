//! Takes one actor through its program, once for each execution.
//!
//! A *failure* spoils one execution. The actor computes nothing more, but still visits every step,
//! so that the lanes stay in order and all who wait for it hear why. An *error* from a function
//! here is something else: a wait that was given up, or the end of the run.

mod actor;
mod collective;
mod context;
mod device;
mod header;
mod joint;
mod recording;
mod slot;

use std::any::Any;
use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

pub use actor::Actor;
pub(crate) use actor::Tasks;
pub use context::Context;
use opweave_graph::TaskId;
use opweave_tensor::{Error, ErrorKind, Result, Tensor, Value};
pub(crate) use recording::{Recorder, timing};
use slot::Slot;

use crate::diagnostics::{ActorStatus, IDLE};
use crate::links::{Arrival, Links};
use crate::outputs::Outputs;
use crate::program::{ARGUMENT, Action, Compute, Program, Tag, Transfer};
use crate::rank::{Device, Limits, Turn, Wait, is_pause};

pub(crate) struct Engine {
    status: Arc<ActorStatus>,
    core: Core,
}

/// All that changes, apart from the program so that both can be borrowed at once.
struct Core {
    links: Links,
    recorder: Option<Recorder>,
    /// Present until the run is over, if this actor uses it.
    device: Option<Arc<Device>>,
    /// Held during an execution. A driven actor may be called at any time, so it keeps it.
    turn: Option<Turn>,
    /// Whether this execution is recorded, and its tasks may leave work on a GPU.
    times_kernels: bool,
    slots: Vec<Slot>,
    execution: u64,
    /// The next step, or `IDLE`.
    step: usize,
    failure: Option<Error>,
    /// Why no further execution can run.
    over: Option<Error>,
    /// Whether the last `Announce` promised tensors on the device.
    announced: bool,
    /// The task that was called last.
    last_task: Option<TaskId>,
}

impl Engine {
    pub(crate) fn new(
        program: Program,
        links: Links,
        turn: Option<Turn>,
        recorder: Option<Recorder>,
    ) -> Self {
        let slots = (0..program.slots).map(|_| Slot::default()).collect();
        let status = links.rank.registry.add_actor(program);
        let core = Core {
            device: links.rank.device.clone().filter(|_| turn.is_some()),
            turn: turn.filter(|_| links.config.caller().is_some()),
            times_kernels: false,
            links,
            recorder,
            slots,
            execution: 0,
            step: IDLE,
            failure: None,
            over: None,
            announced: false,
            last_task: None,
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
        core.links.rank.meeting.check_process()?;
        if let (Some(device), None) = (&core.device, &core.turn) {
            core.turn = Some(device.take_turn(core.links.config.run)?);
        }
        // The slot is empty already, and moving a value shows in the time of a round trip.
        if !argument.is_empty() {
            core.slots[ARGUMENT].value = argument;
        }
        core.step = 0;
        if let Some(recorder) = &mut core.recorder {
            recorder.clear();
            let transport = core.links.rank.options.device.as_ref();
            core.times_kernels = transport.is_some_and(|transport| transport.is_in_use());
        }
        Ok(())
    }

    /// Runs the execution under way to its last step.
    pub(crate) fn advance(&mut self, tasks: &mut dyn Tasks, limits: Limits) -> Result<()> {
        self.core.links.rank.meeting.check_process()?;
        let outcome = self.core.run_steps(&self.status, tasks, limits);
        if let Err(error) = &outcome
            && !is_pause(error)
            && !self.core.links.rank.is_forked()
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
            let value = match last {
                true => slot.take(),
                false => slot.value.clone(),
            };
            match outputs.is_empty() {
                true => outputs = Outputs([value].into()),
                false => outputs.0.push(value),
            }
        }
        core.slots[ARGUMENT].clear();
        core.turn.take_if(|_| core.links.config.caller().is_none());
        (core.step, core.execution) = (IDLE, core.execution + 1);
        self.status.step.store(IDLE, Release);
        self.status.execution.store(core.execution, Release);
        if let Some(closed) = core.over.take() {
            self.shut(closed);
            self.core.links.rank.let_the_cause_go_first();
        }
        self.core.failure.take().map_or(Ok(outputs), Err)
    }

    /// Ends the run for this actor.
    #[cold]
    fn shut(&mut self, why: Error) {
        let core = &mut self.core;
        core.over.get_or_insert(why);
        core.step = IDLE;
        self.status.step.store(IDLE, Release);
        core.slots.iter_mut().for_each(Slot::clear);
        core.links.close();
        core.turn = None;
        core.device.take().inspect(|device| device.trim());
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let Links { rank, config, .. } = &self.core.links;
        if rank.is_forked() {
            return std::mem::forget((self.core.device.take(), self.core.turn.take()));
        }
        // A peer that has this actor's header may be inside NCCL, where only an abort reaches it.
        if self.is_under_way() && self.core.device.is_some() {
            let who = config.describe(self.status.program.actor);
            let message = format_args!("{who} gave up in the middle of an execution");
            rank.abort(Error::lost(message));
        }
        self.shut(Error::new(ErrorKind::Closed, "the run is closed"));
    }
}

impl Core {
    fn run_steps(
        &mut self,
        status: &ActorStatus,
        tasks: &mut dyn Tasks,
        limits: Limits,
    ) -> Result<()> {
        let (program, execution) = (&status.program, self.execution);
        while let Some(step) = program.steps.get(self.step) {
            status.step.store(self.step, Release);
            if let Some(recorder) = &mut self.recorder {
                recorder.begin_step();
            }
            if self.turn.is_some() && self.hands_out_results(&step.action) {
                self.drain(limits)?;
            }
            match step.action {
                Action::Compute(ref compute) => self.compute(status, compute, tasks)?,
                Action::Await(transfer) => self.wait(program, transfer, limits)?,
                Action::Write(Transfer { party, tag, slot }) => {
                    let content = self.slots[slot].content();
                    let unsent = self.links.send(party, tag, execution, content)?;
                    unsent.into_iter().for_each(|failure| self.fail(failure));
                }
                Action::Signal(to, tag) => drop(self.links.send(to, tag, execution, Ok(&[]))?),
                Action::Pace(reader) => self.pace(reader, limits)?,
                Action::Announce(transfer) => self.announce(transfer)?,
                Action::DeviceSend(transfer, ready) => self.device_send(transfer, ready, limits)?,
                Action::DeviceReceive(transfer) => self.device_receive(transfer, limits)?,
                Action::Offer(ref member) => self.offer(member)?,
                Action::Combine(ref member) => self.combine(member, limits)?,
                Action::Assemble(ref member) => self.assemble(member),
                Action::Report(caller, slot) => {
                    let value = slot.map_or(&[][..], |slot| &self.slots[slot].value);
                    let content = self.failure.as_ref().map_or(Ok(value), Err);
                    self.links.send(caller, Tag::NEXT, execution, content)?;
                }
                Action::ReportTimes(caller) => {
                    let times = self.recorder.as_ref().map_or(&[][..], Recorder::bytes);
                    let value = [Tensor::from(times.to_vec())];
                    self.links.send(caller, Tag::NEXT, execution, Ok(&value))?;
                }
            }
            if self.times_kernels {
                self.wait_for_kernels(&step.action, limits)?;
            }
            if let Some(recorder) = &mut self.recorder {
                recorder.end_step(step.op, matches!(step.action, Action::Await(_)));
            }
            step.frees.iter().for_each(|&slot| self.slots[slot].clear());
            self.step += 1;
        }
        if self.turn.is_some() {
            self.drain(limits)?;
        }
        Ok(())
    }

    #[inline]
    fn compute(
        &mut self,
        status: &ActorStatus,
        compute: &Compute,
        tasks: &mut dyn Tasks,
    ) -> Result<()> {
        self.links.rank.meeting.check()?;
        if status.stop.load(Relaxed) {
            return Err(Error::new(ErrorKind::Closed, "the caller has gone"));
        }
        if self.failure.is_some() {
            self.slots[compute.slot].failure = self.failure.clone();
            return Ok(());
        }
        let config = &status.program.config;
        self.last_task = Some(compute.task);
        let context = Context {
            graph: config.graph(),
            compute,
            execution: self.execution,
            slots: &self.slots,
            links: RefCell::new(&mut self.links),
        };
        let mut value = Value::new();
        let call = AssertUnwindSafe(|| tasks.call(compute.nth, &context, &mut value));
        self.turn.iter().for_each(|turn| turn.set_in_task(true));
        let outcome = panic::catch_unwind(call);
        // A child that the task has forked may come back from it too.
        self.links.rank.meeting.check_process()?;
        if let Some(turn) = &self.turn {
            turn.set_in_task(false);
            // It may have read what a transfer left when it was broken off.
            self.links.rank.meeting.check()?;
        }
        let (how, failure) = match outcome {
            Ok(Ok(())) => {
                self.slots[compute.slot].value = value;
                return Ok(());
            }
            Ok(Err(cause)) => match cause.downcast_ref().map(Error::kind) {
                Some(ErrorKind::Limit) => ("failed", Error::caused_by(ErrorKind::Limit, cause)),
                _ => ("failed", Error::caused_by(ErrorKind::Task, cause)),
            },
            Err(panic) => ("panicked", Error::new(ErrorKind::Task, text_of(&*panic))),
        };
        let failure = failure.context(format!("{} {how}", config.describe_task(compute.task)));
        self.spoil(compute.slot, config.blame(compute.task, failure));
        Ok(())
    }

    /// Waits for one message. Others that come first go to their own slots.
    #[inline]
    fn wait(&mut self, program: &Program, wanted: Transfer, limits: Limits) -> Result<()> {
        let (from, slot) = (wanted.party, wanted.slot);
        while !self.slots[slot].arrived {
            let value = &mut self.slots[slot].value;
            let (tag, failure) = match next(&mut self.links, from, self.execution, limits, value)? {
                Arrival::Message(tag, failure) => (tag, failure),
                // A driven run is closed from the caller outwards, so nobody needs to hear of it.
                Arrival::Closed(closed) if program.config.caller().is_some() => return Err(closed),
                Arrival::Closed(closed) => (wanted.tag, Some(closed)),
            };
            let mut home = slot;
            if tag != wanted.tag {
                let expected = program.expected.get(&(from, tag));
                let expected = expected.filter(|&&home| !self.slots[home].arrived);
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

    fn pace(&mut self, reader: usize, limits: Limits) -> Result<()> {
        let (lead, value) = (self.links.config.in_flight as u64, &mut Value::new());
        if let Some(earlier) = self.execution.checked_sub(lead)
            && let Arrival::Closed(closed) = next(&mut self.links, reader, earlier, limits, value)?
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

/// Waits for the next message from a party.
#[inline(always)]
fn next(
    links: &mut Links,
    from: usize,
    execution: u64,
    limits: Limits,
    value: &mut Value,
) -> Result<Arrival> {
    let wait = Wait::new(limits);
    loop {
        match links.receive(from, execution, wait.slice(), value)? {
            Some(arrival) => return Ok(arrival),
            None => links.check(&wait)?,
        }
    }
}

fn text_of(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied())
        .unwrap_or("(no message)")
}
