//! Steps that occupy actors. Any sequence of them that follows the edges is a schedule.

use crate::lists::Lists;
use crate::lower::{Lowered, NONE};
use crate::order::{Gates, Order};
use crate::place::Entry;

#[derive(Clone)]
pub(crate) struct Problem {
    pub(crate) cost: Vec<f64>,
    /// The actors that each step occupies: one for a task, more for a collective or a transfer.
    pub(crate) usages: Lists<Usage>,
    /// What each step waits for.
    pub(crate) before: Lists<Edge>,
    /// What waits for each step.
    pub(crate) after: Lists<Edge>,
    /// What each actor holds at the start.
    pub(crate) held: Vec<f64>,
    pub(crate) limit: f64,
}

/// An actor that a step occupies, and the memory that the step adds there.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub(crate) actor: u32,
    pub(crate) memory: f64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Edge {
    pub(crate) step: u32,
    /// The least time from the end of the earlier step to the start of the later.
    pub(crate) lag: f64,
}

/// A sequence of all the steps that follows the edges and keeps the memory limit.
#[derive(Clone)]
pub(crate) struct Solution {
    pub(crate) sequence: Vec<u32>,
    pub(crate) makespan: f64,
}

impl Problem {
    pub(crate) fn new(
        cost: Vec<f64>,
        usages: Lists<Usage>,
        before: Lists<Edge>,
        held: Vec<f64>,
        limit: f64,
    ) -> Self {
        let turned = |later: usize| {
            before[later].iter().map(move |edge| {
                (
                    edge.step as usize,
                    Edge {
                        step: later as u32,
                        lag: edge.lag,
                    },
                )
            })
        };
        let after = Lists::grouped(cost.len(), (0..cost.len()).flat_map(turned));
        Self {
            cost,
            usages,
            before,
            after,
            held,
            limit,
        }
    }

    /// One step for each of `entries`, which follow the graph's edges, so that 0, 1, 2 and so on
    /// is a sequence. A transfer that has no entry counts as one that does not block. With `fixed`,
    /// computes keep that order and transfers their gates; else computes keep the memory limit.
    pub(crate) fn of(lowered: &Lowered, entries: &[Entry], fixed: Option<&Order>) -> Self {
        let mut step_of_task = vec![NONE; lowered.tasks.len()];
        let mut step_of_transfer = vec![NONE; lowered.transfers.items().len()];
        let previous = fixed.map(|order| order.previous(lowered));
        let gates = fixed.map(|order| Gates::new(lowered, order));
        let limit = if fixed.is_some() {
            f64::INFINITY
        } else {
            lowered.memory_limit
        };
        let mut cost = Vec::with_capacity(entries.len());
        let mut usages = Lists::with_capacity(entries.len());
        let mut before = Lists::with_capacity(entries.len());
        let mut edges = Vec::new();
        for (step, &entry) in (0..).zip(entries) {
            let from_task = |steps: &[u32], task: u32, lag| Edge {
                step: steps[task as usize],
                lag,
            };
            match entry {
                Entry::Transfer(index) => {
                    let transfer = lowered.transfer(index);
                    step_of_transfer[index as usize] = step;
                    cost.push(lowered.duration(transfer.value));
                    let ends = [lowered.tasks[transfer.value as usize].actor, transfer.to];
                    usages.push(ends.map(|actor| Usage { actor, memory: 0.0 }));
                    edges.push(from_task(&step_of_task, transfer.value, 0.0));
                    let gate = gates.as_ref().and_then(|gates| gates.of(index));
                    edges.extend(gate.map(|gate| from_task(&step_of_task, gate, 0.0)));
                }
                Entry::Step(first) => {
                    let members = lowered
                        .members(first as usize)
                        .iter()
                        .map(|&task| task as usize);
                    cost.push(lowered.tasks[first as usize].cost);
                    usages.push(members.clone().map(|task| Usage {
                        actor: lowered.tasks[task].actor,
                        memory: lowered.tasks[task].memory,
                    }));
                    for task in members {
                        step_of_task[task] = step;
                        let local = previous
                            .as_ref()
                            .map_or(&lowered.local[task], |all| &all[task..=task]);
                        edges.extend(
                            local
                                .iter()
                                .filter(|&&task| task != NONE)
                                .map(|&task| from_task(&step_of_task, task, 0.0)),
                        );
                        edges.extend(lowered.needs[task].iter().map(
                            |&index| match step_of_transfer[index as usize] {
                                NONE => {
                                    let value = lowered.transfer(index).value;
                                    from_task(&step_of_task, value, lowered.duration(value))
                                }
                                step => Edge { step, lag: 0.0 },
                            },
                        ));
                    }
                }
            }
            before.push(edges.drain(..));
        }
        Self::new(cost, usages, before, vec![0.0; lowered.actors.len()], limit)
    }

    /// The same problem with time running backwards. A sequence of one, reversed, is a sequence
    /// of the other, with the same makespan and the same memory held in between.
    pub(crate) fn reversed(&self) -> Self {
        let mut held = self.held.clone();
        let mut usages = Lists::with_capacity(self.len());
        for step in 0..self.len() {
            usages.push(self.usages[step].iter().map(|usage| {
                held[usage.actor as usize] += usage.memory;
                Usage {
                    actor: usage.actor,
                    memory: -usage.memory,
                }
            }));
        }
        Self {
            cost: self.cost.clone(),
            usages,
            before: self.after.clone(),
            after: self.before.clone(),
            held,
            limit: self.limit,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.cost.len()
    }

    pub(crate) fn actors(&self) -> usize {
        self.held.len()
    }

    /// The work of one pass over the problem, in the unit of the searches' budgets.
    pub(crate) fn size(&self) -> usize {
        self.usages.items().len() + self.before.items().len()
    }

    /// The mean cost of the steps that take time.
    pub(crate) fn mean_cost(&self) -> f64 {
        let count = self.cost.iter().filter(|&&cost| cost > 0.0).count();
        self.cost.iter().sum::<f64>() / count.max(1) as f64
    }

    /// Whether a step adds to some actor's memory.
    pub(crate) fn allocates(&self, step: usize) -> bool {
        self.usages[step].iter().any(|usage| usage.memory > 0.0)
    }

    /// When the edges let a step start, given when the steps before it end.
    #[inline]
    pub(crate) fn release(&self, step: usize, ends: &[f64]) -> f64 {
        longest(&self.before[step], ends)
    }

    /// When each step ends, if each starts as soon as it can.
    pub(crate) fn ends(&self, sequence: &[u32]) -> Vec<f64> {
        self.play(sequence.iter(), &self.before, |_, _| ())
    }

    /// The time from each step's start to the end, if each ends as late as it can.
    pub(crate) fn tails(&self, sequence: &[u32]) -> Vec<f64> {
        self.play(sequence.iter().rev(), &self.after, |_, _| ())
    }

    fn play<'a>(
        &self,
        sequence: impl Iterator<Item = &'a u32>,
        edges: &Lists<Edge>,
        mut started: impl FnMut(usize, f64),
    ) -> Vec<f64> {
        let mut ends = vec![0.0; self.len()];
        let mut clocks = vec![0.0; self.actors()];
        for step in sequence.map(|&step| step as usize) {
            let usages = self.usages[step].iter().map(|usage| usage.actor as usize);
            let start = usages
                .clone()
                .map(|actor| clocks[actor])
                .fold(longest(&edges[step], &ends), later);
            started(step, start);
            ends[step] = start + self.cost[step];
            usages.for_each(|actor| clocks[actor] = ends[step]);
        }
        ends
    }

    /// When each step could end if no two ever wanted one actor. `sequence` follows the edges.
    pub(crate) fn earliest_ends<'a>(&self, sequence: impl Iterator<Item = &'a u32>) -> Vec<f64> {
        let mut ends = vec![0.0; self.len()];
        for step in sequence.map(|&step| step as usize) {
            ends[step] = self.release(step, &ends) + self.cost[step];
        }
        ends
    }

    pub(crate) fn solution(&self, sequence: Vec<u32>) -> Solution {
        Solution {
            makespan: self.ends(&sequence).into_iter().fold(0.0, later),
            sequence,
        }
    }

    /// Sorts a sequence by starting time. Each actor's order stays as it is.
    pub(crate) fn sort_by_start(&self, sequence: &mut [u32]) {
        let mut starts = vec![0.0_f64; self.len()];
        self.play(sequence.iter(), &self.before, |step, start| {
            starts[step] = start
        });
        sequence.sort_by_key(|&step| starts[step as usize].to_bits());
    }
}

#[inline]
pub(crate) fn longest(edges: &[Edge], times: &[f64]) -> f64 {
    edges
        .iter()
        .map(|edge| times[edge.step as usize] + edge.lag)
        .fold(0.0, later)
}

/// `f64::max` without its care for NaN, which no time is: one instruction in the hot loops.
#[inline]
pub(crate) fn later(one: f64, other: f64) -> f64 {
    if one > other { one } else { other }
}
