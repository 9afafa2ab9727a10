//! Step 3: places each transfer at a moment when both its ends are between computes.
//!
//! The result is one global sequence of computes and transfers, of which each actor runs its
//! share. The earliest unfinished entry always has all its actors waiting at it, so no placement
//! can hang, however wrong the costs are.

mod links;
mod pass;

use opweave_graph::Graph;

use crate::lower::{Lowered, NONE, task_id};
use crate::order::{Gates, Order};
use crate::search::{Budget, Problem, Random, improve, lower_bound};
use crate::{Op, Schedule};
use pass::Pass;

/// The local search of a plain plan: a few hundredths of a second at most.
const POLISH: Budget = Budget {
    work: 1e7,
    sweeps_per_step: 4.0,
};

/// In a longer sequence, [`POLISH`] would not even try one move at each place.
const MOST_POLISHED: usize = 10_000;

/// An entry of the global sequence. Host transfers need none: they go next to their computes.
#[derive(Clone, Copy)]
pub(crate) enum Entry {
    Step(u32),
    Transfer(u32),
}

pub(crate) struct Placement {
    pub(crate) sequence: Vec<Entry>,
    /// No less than the checker will find.
    pub(crate) makespan: f64,
}

/// Places the transfers of one order: by events and then, if blocking has cost time, by a short
/// local search.
pub(crate) fn place(lowered: &Lowered, order: &Order) -> Placement {
    let (mut placement, bound) = by_events(lowered, order);
    if placement.makespan > goal(bound) && placement.sequence.len() <= MOST_POLISHED {
        let problem = Problem::of(lowered, &placement.sequence, Some(order));
        placement.improve(&problem, lower_bound(&problem), POLISH, &mut Random::new());
    }
    placement
}

/// Also returns the makespan that the order would have if no transfer blocked.
pub(crate) fn by_events(lowered: &Lowered, order: &Order) -> (Placement, f64) {
    let gates = Gates::new(lowered, order);
    let mut pass = Pass::new(lowered, order, &gates);
    let bound = pass.bound();
    let mut placement = pass.run(true);
    if placement.makespan > goal(bound) {
        placement.keep_better(pass.run(false));
    }
    (placement, bound)
}

/// The makespan at which a search has reached `bound`, rounding allowed for.
pub(crate) fn goal(bound: f64) -> f64 {
    bound * (1.0 + 1e-10)
}

impl Placement {
    pub(crate) fn keep_better(&mut self, other: Self) {
        if other.makespan < self.makespan {
            *self = other;
        }
    }

    /// `problem` has one step for each entry. The sequence changes only if the makespan falls.
    pub(crate) fn improve(
        &mut self,
        problem: &Problem,
        bound: f64,
        budget: Budget,
        random: &mut Random,
    ) {
        let mut solution = problem.solution((0..problem.len() as u32).collect());
        self.makespan = solution.makespan;
        improve(problem, &mut solution, goal(bound), budget, random);
        let sequence = solution
            .sequence
            .iter()
            .map(|&step| self.sequence[step as usize])
            .collect();
        self.keep_better(Self {
            sequence,
            makespan: solution.makespan,
        });
    }

    pub(crate) fn into_schedule(self, graph: &Graph, lowered: &Lowered) -> Schedule {
        let mut schedule = Schedule::new(graph);
        let mut unread = vec![true; lowered.transfers.items().len()];
        let on_host = |&transfer: &u32| lowered.transfer(transfer).link == NONE;
        let mut push = |(actor, op)| schedule.push(actor, op);
        for entry in self.sequence {
            match entry {
                Entry::Transfer(transfer) => {
                    let [write, read] = lowered.ends(transfer);
                    push(write);
                    push(read);
                }
                Entry::Step(step) => {
                    for &task in lowered.members(step as usize) {
                        for transfer in lowered.needs[task as usize].iter().copied().filter(on_host)
                        {
                            if std::mem::take(&mut unread[transfer as usize]) {
                                let [_, read] = lowered.ends(transfer);
                                push(read);
                            }
                        }
                        push((
                            graph.task(task_id(task)).actor(),
                            Op::Compute {
                                task: task_id(task),
                            },
                        ));
                        let sends = lowered
                            .transfers
                            .range(task as usize)
                            .map(|transfer| transfer as u32);
                        for transfer in sends.filter(on_host) {
                            let [write, _] = lowered.ends(transfer);
                            push(write);
                        }
                    }
                }
            }
        }
        schedule
    }
}
