//! Plays a schedule by the rules of the plan file, with a clock for each actor.

use opweave_graph::{ActorId, CollectiveId, TaskId, Transport};

use super::rules::Readers;
use crate::{Op, Schedule, Span};

/// The operation at which each actor waits for ever, or `None` for one that has finished.
pub(super) type Stuck = Vec<Option<Op>>;

/// Returns the makespan, and tells `record` of each span. The schedule must have passed
/// [`check_ops`](super::rules::check_ops).
pub(super) fn play(
    schedule: &Schedule,
    readers: &Readers,
    record: impl FnMut(ActorId, Span),
) -> Result<f64, Stuck> {
    let graph = schedule.graph();
    let mut player = Player {
        schedule,
        readers,
        record,
        left: graph.actors().map(|actor| schedule.ops(actor)).collect(),
        clock: vec![0.0; graph.actor_count()],
        waits: vec![false; graph.actor_count()],
        runnable: graph.actors().collect(),
        arrives: vec![None; readers.transfer_count()],
        joined: vec![0; graph.collectives().len()],
    };
    while let Some(actor) = player.runnable.pop() {
        player.run(actor);
    }
    if player.left.iter().all(|ops| ops.is_empty()) {
        Ok(player.clock.into_iter().fold(0.0, f64::max))
    } else {
        Err(player.left.iter().map(|ops| ops.first().copied()).collect())
    }
}

struct Player<'a, R> {
    schedule: &'a Schedule,
    readers: &'a Readers,
    record: R,
    /// The operations that each actor has yet to finish.
    left: Vec<&'a [Op]>,
    clock: Vec<f64>,
    /// Whether each actor waits for another to finish its next operation for it.
    waits: Vec<bool>,
    runnable: Vec<ActorId>,
    /// When each host transfer that has been written can be read.
    arrives: Vec<Option<f64>>,
    /// How many members have come to each collective.
    joined: Vec<usize>,
}

impl<R: FnMut(ActorId, Span)> Player<'_, R> {
    /// Runs an actor until it ends or has to wait.
    fn run(&mut self, actor: ActorId) {
        while let Some(&op) = self.left[actor.index()].first() {
            let task = self.schedule.graph().task(op.task());
            let finished = match (op, task.transport()) {
                (Op::Compute { .. }, _) => match task.collective() {
                    Some(collective) => self.join(collective),
                    None => self.finish(actor, self.clock[actor.index()], task.cost()),
                },
                (Op::Write { value, to }, Transport::Host) => self.host_write(actor, value, to),
                (Op::Read { value, .. }, Transport::Host) => self.host_read(actor, value),
                (Op::Write { value, to }, _) => {
                    self.meet(actor, to, Op::Read { value, from: actor })
                }
                (Op::Read { value, from }, _) => {
                    self.meet(actor, from, Op::Write { value, to: actor })
                }
            };
            if !finished {
                self.waits[actor.index()] = true;
                return;
            }
        }
    }

    /// Ends an actor's next operation, and lets it run on if it was waiting there.
    fn finish(&mut self, actor: ActorId, start: f64, duration: f64) -> bool {
        let Some((&op, rest)) = self.left[actor.index()].split_first() else {
            return false;
        };
        let reached = std::mem::replace(&mut self.clock[actor.index()], start + duration);
        (self.record)(actor, Span::new(op, reached, start, start + duration));
        self.left[actor.index()] = rest;
        if std::mem::take(&mut self.waits[actor.index()]) {
            self.runnable.push(actor);
        }
        true
    }

    fn waits_at(&self, actor: ActorId, op: Op) -> bool {
        self.waits[actor.index()] && self.left[actor.index()].first() == Some(&op)
    }

    /// How long a transfer of `value` takes.
    fn crossing(&self, value: TaskId) -> f64 {
        let graph = self.schedule.graph();
        let on_the_wire = |bandwidth| graph.task(value).size() / bandwidth;
        graph.latency() + graph.bandwidth().map_or(0.0, on_the_wire)
    }

    fn host_write(&mut self, actor: ActorId, value: TaskId, to: ActorId) -> bool {
        let now = self.clock[actor.index()];
        if let Some(transfer) = self.readers.transfer(value, to) {
            self.arrives[transfer] = Some(now + self.crossing(value));
        }
        if self.waits_at(to, Op::Read { value, from: actor }) {
            self.host_read(to, value);
        }
        self.finish(actor, now, 0.0)
    }

    fn host_read(&mut self, actor: ActorId, value: TaskId) -> bool {
        let arrives = self
            .readers
            .transfer(value, actor)
            .and_then(|transfer| self.arrives[transfer]);
        arrives.is_some_and(|time| self.finish(actor, time.max(self.clock[actor.index()]), 0.0))
    }

    fn meet(&mut self, actor: ActorId, peer: ActorId, other_end: Op) -> bool {
        let start = self.clock[actor.index()].max(self.clock[peer.index()]);
        let duration = self.crossing(other_end.task());
        self.waits_at(peer, other_end)
            && self.finish(peer, start, duration)
            && self.finish(actor, start, duration)
    }

    fn join(&mut self, collective: CollectiveId) -> bool {
        let graph = self.schedule.graph();
        let members = graph
            .collective(collective)
            .tasks()
            .iter()
            .map(|&task| graph.task(task));
        self.joined[collective.index()] += 1;
        if self.joined[collective.index()] < members.len() {
            return false;
        }
        let start = members
            .clone()
            .map(|task| self.clock[task.actor().index()])
            .fold(0.0, f64::max);
        let cost = members.clone().map(|task| task.cost()).fold(0.0, f64::max);
        for task in members {
            self.finish(task.actor(), start, cost);
        }
        true
    }
}
