//! A hash of a schedule that does not depend on the machine, the process or the compiler.

use opweave_graph::TaskId;
use xxhash_rust::xxh64::Xxh64;

use crate::{Op, Schedule};

pub(crate) fn of(schedule: &Schedule) -> u64 {
    let graph = schedule.graph();
    let mut hash = Hash(Xxh64::new(0));
    hash.number(graph.task_count());
    for task in graph.tasks() {
        hash.text(task.name());
        hash.number(task.actor().index());
        hash.tasks(task.inputs());
        hash.text(task.transport().as_str());
        hash.number(task.takes_input().into());
    }
    hash.number(graph.collectives().len());
    for collective in graph.collectives() {
        hash.text(collective.kind().as_str());
        hash.tasks(collective.tasks());
        hash.text(collective.op().as_str());
        hash.number(collective.root().index());
        hash.text(collective.transport().as_str());
    }
    hash.tasks(graph.outputs());
    for actor in graph.actors() {
        hash.text(graph.actor_name(actor));
        hash.number(schedule.ops(actor).len());
        for op in schedule.ops(actor) {
            hash.number(match op {
                Op::Compute { .. } => 0,
                Op::Write { .. } => 1,
                Op::Read { .. } => 2,
            });
            hash.number(op.task().index());
            hash.number(op.peer().unwrap_or(actor).index());
        }
    }
    // Left out where there are none, so that a graph without them keeps its fingerprint.
    if graph.bandwidth().is_some() || graph.tasks().any(|task| task.size() != 0.0) {
        hash.amount(graph.bandwidth().unwrap_or(0.0));
        graph.tasks().for_each(|task| hash.amount(task.size()));
    }
    hash.0.digest()
}

/// Every list goes in behind its length, so that no two schedules give the same bytes.
struct Hash(Xxh64);

impl Hash {
    fn number(&mut self, number: usize) {
        self.0.update(&(number as u64).to_le_bytes());
    }

    fn amount(&mut self, amount: f64) {
        self.0.update(&amount.to_le_bytes());
    }

    fn text(&mut self, text: &str) {
        self.number(text.len());
        self.0.update(text.as_bytes());
    }

    fn tasks(&mut self, tasks: &[TaskId]) {
        self.number(tasks.len());
        for task in tasks {
            self.number(task.index());
        }
    }
}
