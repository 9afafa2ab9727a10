//! Step 2: sorts the steps topologically, or finds the cycle that makes that impossible.

mod cycle;
mod gates;

use opweave_graph::Graph;

pub(crate) use self::gates::Gates;
use crate::Error;
use crate::lists::Lists;
use crate::lower::{Lowered, NONE};

/// An order of computing that can run.
#[derive(Clone)]
pub(crate) struct Order {
    /// Each actor's tasks.
    pub(crate) lanes: Lists<u32>,
    /// Every step, after all that it waits for.
    pub(crate) steps: Vec<u32>,
}

impl Order {
    /// The graph's bind order.
    pub(crate) fn listed(graph: &Graph, lowered: &Lowered) -> Result<Self, Error> {
        let mut lanes = Lists::with_capacity(lowered.actors.len());
        for &actor in &lowered.actors {
            lanes.push(graph.tasks_of(actor).iter().map(|task| task.index() as u32));
        }
        let steps = sort(graph, lowered, &previous(lowered, &lanes))?;
        Ok(Self { lanes, steps })
    }

    /// The order in which each actor meets its tasks in `steps`, which follow the graph's edges.
    pub(crate) fn of_steps(lowered: &Lowered, steps: Vec<u32>) -> Self {
        let tasks = steps
            .iter()
            .flat_map(|&step| lowered.members(step as usize));
        let by_actor = tasks.map(|&task| (lowered.tasks[task as usize].actor as usize, task));
        Self {
            lanes: Lists::grouped(lowered.actors.len(), by_actor),
            steps,
        }
    }

    /// For each task, the one before it on its actor.
    pub(crate) fn previous(&self, lowered: &Lowered) -> Vec<u32> {
        previous(lowered, &self.lanes)
    }

    /// For each transfer, the first task that takes its value.
    pub(crate) fn first_users(&self, lowered: &Lowered) -> Vec<u32> {
        let mut first_users = vec![NONE; lowered.transfers.items().len()];
        for &task in self.lanes.items().iter().rev() {
            for &transfer in &lowered.needs[task as usize] {
                first_users[transfer as usize] = task;
            }
        }
        first_users
    }

    /// For each task, the least time from its start to the end of the run, were no transfer to
    /// block. The largest is a lower bound on the makespan of this order.
    pub(crate) fn tails(&self, lowered: &Lowered) -> Vec<f64> {
        let mut tails = vec![0.0_f64; lowered.tasks.len()];
        let mut lane_tails = vec![0.0_f64; lowered.actors.len()];
        for &step in self.steps.iter().rev() {
            let members = lowered
                .members(step as usize)
                .iter()
                .map(|&task| task as usize);
            let rest = members
                .clone()
                .map(|task| tails[task].max(lane_tails[lowered.tasks[task].actor as usize]));
            let tail = lowered.tasks[step as usize].cost + rest.fold(0.0, f64::max);
            for task in members {
                tails[task] = tail;
                lane_tails[lowered.tasks[task].actor as usize] = tail;
                for input in lowered.remote(task) {
                    tails[input as usize] =
                        tails[input as usize].max(lowered.duration(input) + tail);
                }
            }
        }
        tails
    }
}

/// For each task, the one before it on its actor.
fn previous(lowered: &Lowered, lanes: &Lists<u32>) -> Vec<u32> {
    let mut previous = vec![NONE; lowered.tasks.len()];
    for pair in (0..lanes.len()).flat_map(|lane| lanes[lane].windows(2)) {
        previous[pair[1] as usize] = pair[0];
    }
    previous
}

/// Sorts the steps by their inputs, their `after` and each task's `previous`, keeping to the
/// listed order where that allows.
pub(crate) fn sort(graph: &Graph, lowered: &Lowered, previous: &[u32]) -> Result<Vec<u32>, Error> {
    let count = lowered.tasks.len();
    let step_of = |task: u32| lowered.tasks[task as usize].step;
    let mut marks = vec![Mark::New; count];
    let mut steps = Vec::with_capacity(count);
    // Depth first, on a stack of our own. `true` closes a step whose earlier steps are all sorted.
    let mut stack = Vec::new();
    for root in 0..count as u32 {
        stack.push((step_of(root), false));
        while let Some((step, closing)) = stack.pop() {
            match marks[step as usize] {
                Mark::Sorted => {}
                Mark::Open if closing => {
                    marks[step as usize] = Mark::Sorted;
                    steps.push(step);
                }
                Mark::Open => {
                    let open = stack
                        .iter()
                        .filter(|(_, closing)| *closing)
                        .map(|&(step, _)| step);
                    let circle: Vec<_> = open.skip_while(|&open| open != step).collect();
                    return Err(cycle::explain(graph, lowered, previous, &circle));
                }
                Mark::New => {
                    marks[step as usize] = Mark::Open;
                    stack.push((step, true));
                    for &task in lowered.members(step as usize) {
                        let task = task as usize;
                        let before = Some(previous[task]).filter(|&task| task != NONE);
                        let earlier = before
                            .into_iter()
                            .chain(lowered.local[task].iter().copied());
                        let earlier = earlier.chain(lowered.remote(task)).map(step_of);
                        stack.extend(
                            earlier
                                .filter(|&step| marks[step as usize] != Mark::Sorted)
                                .map(|step| (step, false)),
                        );
                    }
                }
            }
        }
    }
    Ok(steps)
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    New,
    Open,
    Sorted,
}
