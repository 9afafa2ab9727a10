//! An actor's operations, broken down into steps of which each either waits or works.
//!
//! That way a wait can be given up and taken up again anywhere.

use std::collections::HashMap;
use std::sync::Arc;

use opweave_graph::{ActorId, CollectiveRef, TaskId, Transport};
use opweave_schedule::Op;

use crate::collective::Membership;
use crate::setup::{Stage, Traffic};

/// The slot of the execution's input.
pub(crate) const ARGUMENT: usize = 0;

/// Says which of an execution's messages on a lane this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tag(pub(crate) u32);

impl Tag {
    /// For lanes whose messages are read in the order sent: the caller's, and acknowledgements.
    pub(crate) const NEXT: Self = Self(0);

    /// The task that the message is about.
    pub(crate) fn task(self) -> Option<TaskId> {
        Some(TaskId::from_index(self.0.checked_sub(1)? as usize / 4))
    }

    fn value(task: TaskId) -> Self {
        Self(4 * task.index() as u32 + 1)
    }

    fn ready(task: TaskId) -> Self {
        Self(4 * task.index() as u32 + 2)
    }

    /// What the member with `task` says in `round` 0 or 1 of its collective.
    pub(crate) fn round(task: TaskId, round: usize) -> Self {
        Self(4 * task.index() as u32 + 3 + round as u32)
    }
}

pub(crate) struct Program {
    pub(crate) stage: Arc<Stage>,
    pub(crate) actor: usize,
    pub(super) steps: Vec<Step>,
    pub(super) slots: usize,
    /// Where a message goes that comes before its turn.
    pub(super) expected: HashMap<(usize, Tag), usize>,
    /// The slots that an execution in step returns, each with whether this is its last mention.
    pub(super) outputs: Vec<(usize, bool)>,
}

pub(super) struct Step {
    pub(super) action: Action,
    /// Which of the plan's operations it is part of.
    pub(super) op: Option<usize>,
    /// The slots that are not needed after it.
    pub(super) frees: Vec<usize>,
}

pub(super) enum Action {
    Compute(Box<Compute>),
    Await {
        from: usize,
        tag: Tag,
        slot: usize,
    },
    Write {
        to: usize,
        tag: Tag,
        slot: usize,
    },
    /// An empty message: ready for a transfer, or done with an execution.
    Signal {
        to: usize,
        tag: Tag,
    },
    /// Waits until the reader `from` is no longer too far behind.
    Pace {
        from: usize,
    },
    /// Sends the header of a value whose tensors follow on the device.
    Announce {
        to: usize,
        tag: Tag,
        slot: usize,
    },
    DeviceSend {
        to: usize,
        slot: usize,
        ready: usize,
    },
    DeviceReceive {
        from: usize,
        slot: usize,
    },
    Offer(Arc<Membership>),
    Combine(Arc<Membership>),
    Assemble(Arc<Membership>),
    /// Tells the caller an output, or that there is none, or why the execution failed.
    Report {
        to: usize,
        slot: Option<usize>,
    },
    ReportTimes {
        to: usize,
    },
}

pub(super) struct Compute {
    pub(super) task: TaskId,
    /// Its place among its actor's tasks.
    pub(super) nth: usize,
    pub(super) takes_input: bool,
    pub(super) inputs: Vec<usize>,
    pub(super) slot: usize,
    pub(super) readers: Vec<usize>,
}

impl Program {
    pub(crate) fn compile(stage: &Arc<Stage>, actor: usize, traffic: &Traffic) -> Self {
        let program = Self {
            stage: Arc::clone(stage),
            actor,
            steps: Vec::new(),
            slots: 0,
            expected: HashMap::new(),
            outputs: Vec::new(),
        };
        let tasks = stage.plan.graph().tasks_of(ActorId::from_index(actor));
        let places = tasks.iter().copied().zip(0..).collect();
        let (values, computes) = Default::default();
        let mut compiler = Compiler {
            stage,
            program,
            op: None,
            places,
            values,
            computes,
            last_use: vec![None],
        };
        compiler.all(traffic);
        compiler.finish()
    }

    /// What an actor at `step` is doing, or `None` between executions.
    pub(crate) fn describe(&self, step: usize) -> Option<String> {
        let Step { action, op, .. } = self.steps.get(step)?;
        let op = op.map(|op| self.stage.plan.ops(ActorId::from_index(self.actor))[op]);
        let task = op.map_or("", |op| self.stage.plan.graph().task(op.task()).name());
        let who = |party: &usize| self.stage.describe(*party);
        Some(match (action, op) {
            (Action::Compute(_), _) => format!("computing `{task}`"),
            (Action::Await { .. }, None) => return None,
            (Action::Await { from, .. }, Some(Op::Read { .. })) => {
                format!("waiting for `{task}` from {}", who(from))
            }
            (Action::Await { from, .. }, Some(Op::Write { .. })) => {
                format!("waiting for {} to take `{task}`", who(from))
            }
            (Action::Await { from, .. }, _) => {
                format!("waiting for {} in the collective of `{task}`", who(from))
            }
            (Action::Pace { from }, _) => format!(
                "waiting for {}, which is {} executions behind",
                who(from),
                self.stage.in_flight
            ),
            (_, Some(Op::Write { to, .. })) => format!("sending `{task}` to {}", who(&to.index())),
            (_, Some(Op::Read { from, .. })) => {
                format!("receiving `{task}` from {}", who(&from.index()))
            }
            (_, Some(_)) => format!("running the collective of `{task}`"),
            (_, None) => "reporting its end".to_owned(),
        })
    }
}

struct Compiler<'a> {
    stage: &'a Stage,
    program: Program,
    op: Option<usize>,
    places: HashMap<TaskId, usize>,
    /// The slot of each value.
    values: HashMap<TaskId, usize>,
    /// The step that computes each value which is sent as it is.
    computes: HashMap<TaskId, usize>,
    /// For each slot, the last step so far that uses it.
    last_use: Vec<Option<usize>>,
}

impl Compiler<'_> {
    fn all(&mut self, traffic: &Traffic) {
        let (stage, me) = (self.stage, self.program.actor);
        if let Some(caller) = stage.caller() {
            self.push(
                Action::Await {
                    from: caller,
                    tag: Tag::NEXT,
                    slot: ARGUMENT,
                },
                [ARGUMENT],
            );
        }
        for &(_, reader) in traffic.paced.iter().filter(|(writer, _)| *writer == me) {
            self.push(Action::Pace { from: reader }, []);
        }
        for (index, &op) in stage.plan.ops(ActorId::from_index(me)).iter().enumerate() {
            self.op = Some(index);
            match op {
                Op::Write { value, to } => self.write(value, to.index()),
                Op::Read { value, from } => self.read(value, from.index()),
                _ => self.compute(op.task()),
            }
        }
        self.op = None;
        for &(writer, _) in traffic.paced.iter().filter(|(_, reader)| *reader == me) {
            self.push(
                Action::Signal {
                    to: writer,
                    tag: Tag::NEXT,
                },
                [],
            );
        }
        let outputs: Vec<_> = stage
            .plan
            .graph()
            .outputs()
            .iter()
            .copied()
            .filter(|&task| stage.actor_of(task) == me)
            .collect();
        match stage.caller() {
            Some(caller) => self.report(&outputs, caller),
            None => self.keep(&outputs),
        }
    }

    fn compute(&mut self, task: TaskId) {
        let details = self.stage.plan.graph().task(task);
        let inputs: Vec<_> = details
            .inputs()
            .iter()
            .map(|&input| self.slot_of(input))
            .collect();
        let (slot, takes_input) = (self.slot_of(task), details.takes_input());
        let collective = details
            .collective()
            .map(|id| self.stage.plan.graph().collective(id));
        let collective = collective.filter(|collective| collective.tasks().len() > 1);
        let members = collective
            .into_iter()
            .flat_map(|collective| self.stage.members(collective));
        let readers = members
            .filter(|&member| member != self.program.actor)
            .collect();
        let uses: Vec<_> = inputs
            .iter()
            .copied()
            .chain([slot])
            .chain(takes_input.then_some(ARGUMENT))
            .collect();
        let compute = Compute {
            task,
            nth: self.places[&task],
            takes_input,
            inputs,
            slot,
            readers,
        };
        self.push(Action::Compute(Box::new(compute)), uses);
        match collective {
            Some(collective) => self.collective(collective, task, slot),
            None => drop(self.computes.insert(task, self.program.steps.len() - 1)),
        }
    }

    fn collective(&mut self, collective: CollectiveRef<'_>, task: TaskId, slot: usize) {
        let rounds = 1 + usize::from(self.stage.has_two_rounds(collective));
        let heard = self.last_use.len();
        self.last_use
            .resize(heard + rounds * collective.tasks().len(), None);
        let membership = Arc::new(Membership::new(self.stage, collective, task, slot, heard));
        self.push(Action::Offer(Arc::clone(&membership)), [slot]);
        for round in 0..rounds {
            for (place, &(from, theirs)) in membership
                .members
                .iter()
                .enumerate()
                .filter(|&(place, _)| place != membership.me)
            {
                self.expect(
                    from,
                    Tag::round(theirs, round),
                    membership.heard(round).start + place,
                );
            }
            let action = if round == 0 {
                Action::Combine
            } else {
                Action::Assemble
            };
            self.push(
                action(Arc::clone(&membership)),
                membership.heard(round).chain([slot]),
            );
        }
    }

    fn write(&mut self, value: TaskId, to: usize) {
        let (tag, slot) = (Tag::value(value), self.slot_of(value));
        let nccl = self.stage.plan.graph().task(value).transport() == Transport::Nccl;
        let on_device = nccl && self.stage.on_device;
        self.add_reader(value, to);
        self.push(
            if on_device {
                Action::Announce { to, tag, slot }
            } else {
                Action::Write { to, tag, slot }
            },
            [slot],
        );
        if nccl {
            let ready = self.new_slot();
            self.expect(to, Tag::ready(value), ready);
            if on_device {
                self.push(Action::DeviceSend { to, slot, ready }, [slot, ready]);
            }
        }
    }

    fn read(&mut self, value: TaskId, from: usize) {
        let slot = self.slot_of(value);
        let nccl = self.stage.plan.graph().task(value).transport() == Transport::Nccl;
        if nccl {
            self.push(
                Action::Signal {
                    to: from,
                    tag: Tag::ready(value),
                },
                [],
            );
        }
        self.expect(from, Tag::value(value), slot);
        if nccl && self.stage.on_device {
            self.push(Action::DeviceReceive { from, slot }, [slot]);
        }
    }

    fn report(&mut self, outputs: &[TaskId], to: usize) {
        for &output in outputs {
            let slot = self.slot_of(output);
            self.add_reader(output, to);
            self.push(
                Action::Report {
                    to,
                    slot: Some(slot),
                },
                [slot],
            );
        }
        if outputs.is_empty() {
            self.push(Action::Report { to, slot: None }, []);
        }
        if self.stage.record {
            self.push(Action::ReportTimes { to }, []);
        }
    }

    fn keep(&mut self, outputs: &[TaskId]) {
        for &output in outputs.iter().rev() {
            let slot = self.slot_of(output);
            self.program
                .outputs
                .push((slot, self.last_use[slot].take().is_some()));
        }
        self.program.outputs.reverse();
    }

    fn finish(mut self) -> Program {
        for (slot, step) in self.last_use.iter().enumerate() {
            if let Some(step) = *step {
                self.program.steps[step].frees.push(slot);
            }
        }
        Program {
            slots: self.last_use.len(),
            ..self.program
        }
    }

    fn expect(&mut self, from: usize, tag: Tag, slot: usize) {
        self.program.expected.insert((from, tag), slot);
        self.push(Action::Await { from, tag, slot }, [slot]);
    }

    fn add_reader(&mut self, value: TaskId, reader: usize) {
        if let Some(Action::Compute(compute)) = self
            .computes
            .get(&value)
            .map(|&step| &mut self.program.steps[step].action)
        {
            compute.readers.push(reader);
        }
    }

    fn push(&mut self, action: Action, uses: impl IntoIterator<Item = usize>) {
        for slot in uses {
            self.last_use[slot] = Some(self.program.steps.len());
        }
        self.program.steps.push(Step {
            action,
            op: self.op,
            frees: Vec::new(),
        });
    }

    fn slot_of(&mut self, value: TaskId) -> usize {
        self.values.get(&value).copied().unwrap_or_else(|| {
            let slot = self.new_slot();
            self.values.insert(value, slot);
            slot
        })
    }

    fn new_slot(&mut self) -> usize {
        self.last_use.push(None);
        self.last_use.len() - 1
    }
}
