//! What can be told from each actor's list alone, without playing it.

use opweave_graph::{ActorId, Graph, TaskId};

use crate::lists::Lists;
use crate::{Error, ErrorKind, Op, Schedule};

/// The transfers that a graph needs: for each value, the other actors that use it, in rank order.
pub(super) struct Readers(Lists<u32>);

impl Readers {
    pub(super) fn of(graph: &Graph) -> Self {
        let mut last_reader = vec![None; graph.task_count()];
        let mut pairs = Vec::new();
        for actor in graph.actors() {
            for &input in graph
                .tasks_of(actor)
                .iter()
                .flat_map(|&task| graph.task(task).inputs())
            {
                if graph.task(input).actor() != actor
                    && last_reader[input.index()].replace(actor) != Some(actor)
                {
                    pairs.push((input.index() as u32, actor.index() as u32));
                }
            }
        }
        let pairs = pairs
            .iter()
            .map(|&(value, reader)| (value as usize, reader));
        Self(Lists::grouped(graph.task_count(), pairs))
    }

    pub(super) fn transfer_count(&self) -> usize {
        self.0.items().len()
    }

    /// The number of the transfer of `value` to `reader`, if the graph needs it.
    #[inline]
    pub(super) fn transfer(&self, value: TaskId, reader: ActorId) -> Option<usize> {
        let place = self.0[value.index()]
            .binary_search(&(reader.index() as u32))
            .ok()?;
        Some(self.0.range(value.index()).start + place)
    }
}

/// Checks that every compute, write and read is there exactly once, and follows what it needs.
pub(super) fn check_ops(schedule: &Schedule, readers: &Readers) -> Result<(), Error> {
    let graph = schedule.graph();
    let mut walk = Walk {
        schedule,
        readers,
        held_by: vec![None; graph.task_count()],
        written: vec![false; readers.transfer_count()],
    };
    for actor in graph.actors() {
        for &op in schedule.ops(actor) {
            walk.step(actor, op)?;
        }
        walk.finish(actor)?;
    }
    Ok(())
}

struct Walk<'a> {
    schedule: &'a Schedule,
    readers: &'a Readers,
    /// The last actor that computed or read each value. Actors are walked one at a time.
    held_by: Vec<Option<ActorId>>,
    written: Vec<bool>,
}

impl Walk<'_> {
    fn step(&mut self, actor: ActorId, op: Op) -> Result<(), Error> {
        let graph = self.schedule.graph();
        if op.task().index() >= graph.task_count()
            || op
                .peer()
                .is_some_and(|peer| peer.index() >= graph.actor_count())
        {
            let message = format!(
                "{} has an operation with an id from another graph: {op:?}",
                self.actor(actor)
            );
            return Err(Error::new(ErrorKind::BadInput, message));
        }
        match op {
            Op::Compute { task } => self.compute(actor, task),
            Op::Write { value, to } => self.write(actor, value, to),
            Op::Read { value, from } => self.read(actor, value, from),
        }
    }

    fn compute(&mut self, actor: ActorId, id: TaskId) -> Result<(), Error> {
        let task = self.schedule.graph().task(id);
        let fault = |rest: String| {
            Err(Error::new(
                ErrorKind::Compute,
                format!("{} computes {}{rest}", self.actor(actor), task.name()),
            ))
        };
        if task.actor() != actor {
            return fault(format!(", which is a task of {}", self.actor(task.actor())));
        }
        if self.holds(actor, id) {
            return fault(" twice".to_owned());
        }
        if let Some(&input) = task
            .inputs()
            .iter()
            .find(|&&input| !self.holds(actor, input))
        {
            if self.owner(input) != actor {
                return Err(self.unread(actor, id, input));
            }
            return fault(format!(" before its input {}", self.task(input)));
        }
        if let Some(&earlier) = task
            .after()
            .iter()
            .find(|&&earlier| !self.holds(actor, earlier))
        {
            return fault(format!(
                " before {}, which must run first",
                self.task(earlier)
            ));
        }
        self.held_by[id.index()] = Some(actor);
        Ok(())
    }

    fn unread(&self, actor: ActorId, task: TaskId, value: TaskId) -> Error {
        let read_later = self
            .schedule
            .ops(actor)
            .iter()
            .any(|op| matches!(op, Op::Read { .. }) && op.task() == value);
        let (reader, writer) = (self.actor(actor), self.actor(self.owner(value)));
        let (task, value) = (self.task(task), self.task(value));
        let message = if read_later {
            format!("{reader} computes {task} before it receives its input {value} from {writer}")
        } else {
            format!(
                "a read is missing: {reader} never receives {value} from {writer}, but needs it for {task}"
            )
        };
        Error::new(ErrorKind::Transfer, message)
    }

    fn write(&mut self, actor: ActorId, value: TaskId, to: ActorId) -> Result<(), Error> {
        let rest = match self.readers.transfer(value, to) {
            _ if self.owner(value) != actor => {
                format!(", but it is computed by {}", self.actor(self.owner(value)))
            }
            _ if to == actor => ", but a value needs no transfer within one actor".to_owned(),
            None => ", which has no task that takes it".to_owned(),
            Some(transfer) if self.written[transfer] => " twice".to_owned(),
            Some(_) if !self.holds(actor, value) => " before it has computed it".to_owned(),
            Some(transfer) => {
                self.written[transfer] = true;
                return Ok(());
            }
        };
        let message = format!(
            "{} sends {} to {}{rest}",
            self.actor(actor),
            self.task(value),
            self.actor(to)
        );
        Err(Error::new(ErrorKind::Transfer, message))
    }

    fn read(&mut self, actor: ActorId, value: TaskId, from: ActorId) -> Result<(), Error> {
        let rest = if self.owner(value) != from {
            format!(", but it is computed by {}", self.actor(self.owner(value)))
        } else if from == actor {
            ", but a value needs no transfer within one actor".to_owned()
        } else if self.readers.transfer(value, actor).is_none() {
            ", but has no task that takes it".to_owned()
        } else if self.holds(actor, value) {
            " twice".to_owned()
        } else {
            self.held_by[value.index()] = Some(actor);
            return Ok(());
        };
        let message = format!(
            "{} receives {} from {}{rest}",
            self.actor(actor),
            self.task(value),
            self.actor(from)
        );
        Err(Error::new(ErrorKind::Transfer, message))
    }

    /// Finds what the actor has left out. A missing read has shown already, at its compute.
    fn finish(&self, actor: ActorId) -> Result<(), Error> {
        let tasks = self.schedule.graph().tasks_of(actor);
        let name = self.actor(actor);
        if let Some(&task) = tasks.iter().find(|&&task| !self.holds(actor, task)) {
            return Err(Error::new(
                ErrorKind::Compute,
                format!("{name} never computes {}", self.task(task)),
            ));
        }
        for &value in tasks {
            if let Some(transfer) = self
                .readers
                .0
                .range(value.index())
                .find(|&transfer| !self.written[transfer])
            {
                let reader = self.actor(ActorId::from_index(
                    self.readers.0.items()[transfer] as usize,
                ));
                let message = format!(
                    "a write is missing: {name} never sends {} to {reader}, which needs it",
                    self.task(value)
                );
                return Err(Error::new(ErrorKind::Transfer, message));
            }
        }
        Ok(())
    }

    fn holds(&self, actor: ActorId, value: TaskId) -> bool {
        self.held_by[value.index()] == Some(actor)
    }

    fn owner(&self, value: TaskId) -> ActorId {
        self.schedule.graph().task(value).actor()
    }

    fn actor(&self, actor: ActorId) -> &str {
        self.schedule.graph().actor_name(actor)
    }

    fn task(&self, task: TaskId) -> &str {
        self.schedule.graph().task(task).name()
    }
}
