//! From an actor's share of a plan to its program.

use std::collections::HashMap;
use std::sync::Arc;

use opweave_graph::{ActorId, CollectiveRef, TaskId, Transport};
use opweave_schedule::Op;

use super::program::{ARGUMENT, Action, Compute, Program, Step, Tag};
use crate::collective::Membership;
use crate::setup::{Stage, Traffic};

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
