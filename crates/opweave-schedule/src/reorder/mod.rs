//! Choosing each actor's compute order, from the graph's shape alone.
//!
//! [`fit`] finds orders that keep the memory limit, [`construct`] makes fast ones from them, and
//! local search shortens the best. A graph that repeats also gets a [`block`] search.
//! All that treats transfers as if they did not block. Where some
//! do, they are then placed, and local search moves them and the computes together.

mod block;
mod construct;
mod dispatch;
mod fit;
mod memory_budget;
mod no_fit;
mod pack;
mod repeats;
mod run;

use opweave_graph::Graph;

use crate::lower::{Lowered, NONE};
use crate::order::{self, Gates, Order};
use crate::place::{self, Entry, Placement};
use crate::search::{Budget, Problem, Random, Solution, improve, lower_bound};
use crate::{Error, ErrorKind, Plan, check};

/// The most work for finding an order that fits, building fast ones, and shortening the best.
const FITTING: f64 = 1e7;
const BUILDING: f64 = 3e6;
const SHORTENING: f64 = 2e8;
/// The most work for finding a repeating block, and again for packing the best ones.
const REPEATING: f64 = 1e7;

/// Plans a graph with each actor's compute order chosen to shorten the makespan within the memory
/// limit. Only `inputs`, `after` and collectives bind the order.
///
/// The result is never worse than [`plan`](crate::plan)'s. The search is bounded by a count of its
/// work, not by the clock, so the same graph gives the same plan on every machine, within one
/// release. It stops early when it reaches its lower bound.
///
/// # Errors
///
/// [`ErrorKind::Cycle`] if no order can run, and [`ErrorKind::Memory`] if none that fits the limit
/// exists or can be found.
pub fn reorder(graph: &Graph) -> Result<Reordered, Error> {
    reorder_with_effort(graph, 1.0)
}

/// As [`reorder`], with `effort` times as much search.
///
/// # Errors
///
/// As [`reorder`], and [`ErrorKind::BadInput`] unless `effort` is from 0 to 10,000.
pub fn reorder_with_effort(graph: &Graph, effort: f64) -> Result<Reordered, Error> {
    if !(0.0..=10_000.0).contains(&effort) {
        return Err(Error::new(
            ErrorKind::BadInput,
            format!("the effort is {effort}, but it must be from 0 to 10000"),
        ));
    }
    let lowered = Lowered::new(graph);
    let steps = match Order::listed(graph, &lowered) {
        Ok(listed) => listed.steps,
        Err(_) => order::sort(graph, &lowered, &vec![NONE; lowered.tasks.len()])?,
    };
    let entries: Vec<_> = steps.iter().map(|&step| Entry::Step(step)).collect();
    let mut search = Search {
        lowered: &lowered,
        problem: Problem::of(&lowered, &entries, None),
        steps,
        effort,
    };
    let mut random = Random::new();
    let fitting = match fit::fit(&search.problem, FITTING * effort.max(1.0), &mut random) {
        Ok(fitting) => fitting,
        Err(no_fit) => {
            // The listed order may fit by the checker's wider allowance for rounding.
            let listed = crate::plan(graph).map_err(|_| no_fit.explain(graph, &lowered))?;
            search.problem.limit = f64::INFINITY;
            return Ok(Reordered::new(listed, lower_bound(&search.problem)));
        }
    };
    let (placement, bound) = search.run(&fitting, &mut random);

    let found = check(placement.into_schedule(graph, &lowered));
    let plan = match (crate::plan(graph), found) {
        (Ok(listed), Ok(found)) if found.makespan() < listed.makespan() => found,
        (Ok(listed), Ok(_)) => listed,
        // Fractions of memory that add up in another order can round to just over the limit.
        (Ok(listed), Err(error)) if error.kind() == ErrorKind::Memory => listed,
        (_, found) => found?,
    };
    Ok(Reordered::new(plan, bound))
}

/// What [`reorder`] found.
#[derive(Clone, Debug)]
pub struct Reordered {
    plan: Plan,
    lower_bound: f64,
}

impl Reordered {
    fn new(plan: Plan, bound: f64) -> Self {
        // The bound adds the costs in another order than the checker, so it may differ by rounding.
        let makespan = plan.makespan();
        let is_tight = makespan <= place::goal(bound) && bound <= place::goal(makespan);
        Self {
            plan,
            lower_bound: if is_tight { makespan } else { bound },
        }
    }

    /// The plan. Its graph is the one given, with the tasks listed as before.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The plan alone.
    pub fn into_plan(self) -> Plan {
        self.plan
    }

    /// A makespan that no schedule of the graph can beat. If the plan's equals it, the plan is
    /// optimal; if not, the optimum lies between the two.
    pub fn lower_bound(&self) -> f64 {
        self.lower_bound
    }
}

struct Search<'a> {
    lowered: &'a Lowered,
    /// The computes alone, as if no transfer blocked.
    problem: Problem,
    /// The graph's step for each of the problem's.
    steps: Vec<u32>,
    effort: f64,
}

impl Search<'_> {
    /// Returns the best placement found, and the lower bound.
    fn run(&self, fitting: &[Vec<u32>], random: &mut Random) -> (Placement, f64) {
        let blocks = !self.lowered.links.is_empty();
        let bound = lower_bound(&self.problem);
        let mut best = self.problem.solution(fitting[0].clone());
        let mut placed = self.place(&best);
        let building = BUILDING * self.effort;
        construct::construct(&self.problem, fitting, building, random, |found| {
            if blocks {
                placed.keep_better(self.place(&found));
            }
            if found.makespan < best.makespan {
                best = found;
            }
            (if blocks {
                placed.makespan
            } else {
                best.makespan
            }) <= place::goal(bound)
        });
        let shorten = |share: f64| Budget {
            work: SHORTENING * self.effort * share,
            sweeps_per_step: 200.0 * self.effort,
        };
        improve(
            &self.problem,
            &mut best,
            place::goal(bound),
            shorten(if blocks { 0.2 } else { 1.0 }),
            random,
        );
        placed.keep_better(self.place(&best));
        if best.makespan > place::goal(bound)
            && let Some(mut found) = block::search(&self.problem, REPEATING * self.effort)
            && found.makespan < best.makespan
        {
            improve(
                &self.problem,
                &mut found,
                place::goal(bound),
                shorten(0.2),
                random,
            );
            placed.keep_better(self.place(&found));
        }
        if !blocks {
            return (placed, bound);
        }
        let full = Problem::of(self.lowered, &placed.sequence, None);
        let bound = lower_bound(&full).max(bound);
        if Gates::are_needed(self.lowered) {
            // Gates hold for one order of computing, so only the transfers may move.
            let steps = placed.sequence.iter().filter_map(|&entry| match entry {
                Entry::Step(step) => Some(step),
                Entry::Transfer(_) => None,
            });
            let order = Order::of_steps(self.lowered, steps.collect());
            let fixed = Problem::of(self.lowered, &placed.sequence, Some(&order));
            placed.improve(&fixed, lower_bound(&fixed), shorten(1.0), random);
        } else {
            placed.improve(&full, bound, shorten(1.0), random);
        }
        (placed, bound)
    }

    fn place(&self, solution: &Solution) -> Placement {
        let steps = solution
            .sequence
            .iter()
            .map(|&step| self.steps[step as usize])
            .collect();
        place::by_events(self.lowered, &Order::of_steps(self.lowered, steps)).0
    }
}
