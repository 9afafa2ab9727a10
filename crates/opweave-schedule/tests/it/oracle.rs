//! Answers by brute force, straight from the rules of the plan file. Slow, and for small graphs only.

use std::collections::HashSet;

use opweave_graph::{ActorId, Graph, TaskId, Transport};
use opweave_schedule::{Op, Schedule};

use crate::support::naive;

/// Operations that end together, each with its actor.
type Move = Vec<(ActorId, Op)>;

/// The makespan, if the schedule does all that the graph asks and no interleaving can hang.
pub(crate) fn verdict(schedule: &Schedule) -> Option<f64> {
    let graph = schedule.graph();
    let needed = naive(graph);
    let complete = graph.actors().all(|actor| {
        let (ops, needed) = (schedule.ops(actor), needed.ops(actor));
        ops.len() == needed.len() && needed.iter().all(|op| ops.contains(op))
    });
    if !complete {
        return None;
    }
    let mut ends = Vec::new();
    let mut seen = HashSet::new();
    let mut open = vec![State::new(graph)];
    while let Some(state) = open.pop() {
        let is_next = |&(actor, op): &(ActorId, Op)| {
            schedule.ops(actor).get(state.done[actor.index()].len()) == Some(&op)
        };
        let next = moves(&needed)
            .into_iter()
            .filter(|step| step.iter().all(is_next));
        let next: Vec<_> = next.filter_map(|step| state.after(graph, &step)).collect();
        if next.is_empty() {
            ends.push(state.is_finished(&needed).then(|| state.makespan()));
        }
        open.extend(
            next.into_iter()
                .filter(|state| seen.insert(state.done.iter().map(Vec::len).collect::<Vec<_>>())),
        );
    }
    ends.into_iter().collect::<Option<Vec<_>>>()?.pop()
}

/// The shortest makespan of any schedule, with the computes as listed or in any order.
pub(crate) fn optimum(graph: &Graph, as_listed: bool) -> Option<f64> {
    let needed = naive(graph);
    let all = moves(&needed);
    let mut best: Option<f64> = None;
    let mut seen = HashSet::new();
    let mut open = vec![State::new(graph)];
    while let Some(state) = open.pop() {
        if best.is_some_and(|best| state.makespan() >= best) {
            continue;
        }
        if state.is_finished(&needed) {
            best = Some(state.makespan());
        }
        let is_open = |&(actor, op): &(ActorId, Op)| {
            let next = graph
                .tasks_of(actor)
                .iter()
                .find(|&&task| !state.has(actor, Op::Compute { task }));
            !state.has(actor, op) && (!as_listed || op.peer().is_some() || next == Some(&op.task()))
        };
        let steps = all.iter().filter(|step| step.iter().all(is_open));
        let mut next: Vec<_> = steps
            .filter_map(|step| Some((step, state.after(graph, step)?)))
            .collect();
        // A host write takes no time, so making it at once loses nothing.
        if let Some(write) = next
            .iter()
            .position(|(step, _)| matches!(step[..], [(_, Op::Write { .. })]))
        {
            next = vec![next.swap_remove(write)];
        }
        open.extend(
            next.into_iter()
                .map(|(_, state)| state)
                .filter(|state| seen.insert(state.key(&all))),
        );
    }
    best
}

fn moves(needed: &Schedule) -> Vec<Move> {
    let graph = needed.graph();
    let compute = |&task: &TaskId| (graph.task(task).actor(), Op::Compute { task });
    let mut moves: Vec<Move> = graph
        .collectives()
        .map(|group| group.tasks().iter().map(compute).collect())
        .collect();
    for actor in graph.actors() {
        for &op in needed.ops(actor) {
            let task = graph.task(op.task());
            match (op, task.transport()) {
                (Op::Compute { .. }, _) if task.collective().is_some() => {}
                (Op::Read { .. }, Transport::Nccl) => {}
                (Op::Write { value, to }, Transport::Nccl) => {
                    moves.push(vec![(actor, op), (to, Op::Read { value, from: actor })]);
                }
                _ => moves.push(vec![(actor, op)]),
            }
        }
    }
    moves
}

#[derive(Clone)]
struct State {
    /// What each actor has done, and when that ended.
    done: Vec<Vec<(Op, f64)>>,
}

impl State {
    fn new(graph: &Graph) -> Self {
        Self {
            done: vec![Vec::new(); graph.actor_count()],
        }
    }

    fn end_of(&self, actor: ActorId, op: Op) -> Option<f64> {
        self.done[actor.index()]
            .iter()
            .find(|done| done.0 == op)
            .map(|done| done.1)
    }

    fn has(&self, actor: ActorId, op: Op) -> bool {
        self.end_of(actor, op).is_some()
    }

    fn clock(&self, actor: ActorId) -> f64 {
        self.done[actor.index()].last().map_or(0.0, |done| done.1)
    }

    fn makespan(&self) -> f64 {
        self.done
            .iter()
            .flatten()
            .map(|done| done.1)
            .fold(0.0, f64::max)
    }

    fn is_finished(&self, needed: &Schedule) -> bool {
        needed
            .graph()
            .actors()
            .all(|actor| self.done[actor.index()].len() == needed.ops(actor).len())
    }

    /// All that the future depends on: what is done, when values were written, and the clocks.
    fn key(&self, all: &[Move]) -> Vec<Option<u64>> {
        let of_move = |step: &Move| {
            let is_host_write = matches!(step[..], [(_, Op::Write { .. })]);
            self.end_of(step[0].0, step[0].1)
                .map(|end| if is_host_write { end.to_bits() } else { 0 })
        };
        let clocks = (0..self.done.len())
            .map(|actor| Some(self.clock(ActorId::from_index(actor)).to_bits()));
        all.iter().map(of_move).chain(clocks).collect()
    }

    /// The state after a move, if the rules allow it now.
    fn after(&self, graph: &Graph, step: &Move) -> Option<Self> {
        let (mut start, mut duration) = (0.0_f64, 0.0_f64);
        for &(actor, op) in step {
            let task = graph.task(op.task());
            start = start.max(self.clock(actor));
            match op {
                Op::Compute { .. } => {
                    for &value in task.inputs().iter().chain(task.after()) {
                        let from = graph.task(value).actor();
                        self.end_of(
                            actor,
                            if from == actor {
                                Op::Compute { task: value }
                            } else {
                                Op::Read { value, from }
                            },
                        )?;
                    }
                    let computed = self.done[actor.index()]
                        .iter()
                        .filter(|done| done.0.peer().is_none());
                    let held: f64 = computed
                        .map(|done| graph.task(done.0.task()).memory())
                        .sum();
                    if graph
                        .memory_limit()
                        .is_some_and(|limit| held + task.memory() > limit)
                    {
                        return None;
                    }
                    duration = duration.max(task.cost());
                }
                Op::Write { value, .. } => {
                    start = start.max(self.end_of(actor, Op::Compute { task: value })?)
                }
                Op::Read { .. } if task.transport() == Transport::Nccl => {
                    duration = graph.latency()
                }
                Op::Read { value, from } => {
                    start = start
                        .max(self.end_of(from, Op::Write { value, to: actor })? + graph.latency());
                }
                _ => unreachable!(),
            }
        }
        let mut next = self.clone();
        step.iter()
            .for_each(|&(actor, op)| next.done[actor.index()].push((op, start + duration)));
        Some(next)
    }
}
