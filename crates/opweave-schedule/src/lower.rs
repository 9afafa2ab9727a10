//! Step 1: lowers a graph to steps and transfers, in flat arrays that hold for any compute order.
//!
//! A *step* is a task, or all the members of a collective, and is named by its first task. A
//! *transfer* is one write with its read. Actors are numbered by name, so that no tie depends on
//! the order in which they were declared.

use std::collections::HashMap;
use std::slice;

use opweave_graph::{ActorId, Graph, TaskId, Transport};

use crate::Op;
use crate::lists::Lists;

/// Stands for "no task", "no link" and the like.
pub(crate) const NONE: u32 = u32::MAX;

pub(crate) struct Lowered {
    /// The graph's id of each actor.
    pub(crate) actors: Vec<ActorId>,
    pub(crate) tasks: Vec<Node>,
    /// The members of each collective.
    pub(crate) groups: Lists<u32>,
    /// For each value, its transfers. A transfer is numbered by its place in all the items.
    pub(crate) transfers: Lists<Transfer>,
    /// For each task, the transfers that bring its remote inputs.
    pub(crate) needs: Lists<u32>,
    /// For each task, the tasks of its own actor that it takes as input or runs after.
    pub(crate) local: Lists<u32>,
    /// The pairs of actors that have blocking transfers between them, in either direction.
    pub(crate) links: Vec<[u32; 2]>,
    latency: f64,
    /// Infinite if there is none.
    bandwidth: f64,
    /// The size of each value. Empty if none has one.
    pub(crate) sizes: Vec<f64>,
    /// Infinite if there is none. It allows for rounding, though for less than the checker does.
    pub(crate) memory_limit: f64,
}

#[derive(Clone, Copy)]
pub(crate) struct Node {
    /// For a member of a collective, the largest cost among the members.
    pub(crate) cost: f64,
    pub(crate) memory: f64,
    pub(crate) actor: u32,
    pub(crate) step: u32,
    pub(crate) group: u32,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Transfer {
    pub(crate) value: u32,
    pub(crate) to: u32,
    /// [`NONE`] for a host transfer, which does not block.
    pub(crate) link: u32,
}

impl Lowered {
    pub(crate) fn new(graph: &Graph) -> Self {
        let mut actors: Vec<_> = graph.actors().collect();
        actors.sort_unstable_by_key(|&actor| graph.actor_name(actor));
        let (tasks, groups) = steps(graph, &actors);
        let (transfers, links) = transfers(graph, &actors, &tasks);

        let mut needs = Lists::with_capacity(tasks.len());
        let mut local = Lists::with_capacity(tasks.len());
        for (task, node) in graph.tasks().zip(&tasks) {
            needs.push(task.inputs().iter().filter_map(|input| {
                let place = transfers[input.index()]
                    .binary_search_by_key(&node.actor, |transfer| transfer.to);
                place
                    .ok()
                    .map(|place| (transfers.range(input.index()).start + place) as u32)
            }));
            let earlier = task
                .inputs()
                .iter()
                .chain(task.after())
                .map(|task| task.index());
            local.push(
                earlier
                    .filter(|&task| tasks[task].actor == node.actor)
                    .map(|task| task as u32),
            );
        }
        let sizes = graph.tasks().map(|task| task.size());
        let has_sizes = sizes.clone().any(|size| size > 0.0);
        Self {
            actors,
            tasks,
            groups,
            transfers,
            needs,
            local,
            links,
            latency: graph.latency(),
            bandwidth: graph.bandwidth().unwrap_or(f64::INFINITY),
            sizes: if has_sizes {
                sizes.collect()
            } else {
                Vec::new()
            },
            memory_limit: memory_limit(graph),
        }
    }

    /// The tasks of the step that `task` belongs to.
    #[inline]
    pub(crate) fn members(&self, task: usize) -> &[u32] {
        match &self.tasks[task] {
            Node {
                group: NONE, step, ..
            } => slice::from_ref(step),
            Node { group, .. } => &self.groups[*group as usize],
        }
    }

    #[inline]
    pub(crate) fn transfer(&self, transfer: u32) -> Transfer {
        self.transfers.items()[transfer as usize]
    }

    /// A transfer's write and its read, each with the actor that runs it.
    #[inline]
    pub(crate) fn ends(&self, transfer: u32) -> [(ActorId, Op); 2] {
        let Transfer { value, to, .. } = self.transfer(transfer);
        let [from, to] =
            [self.tasks[value as usize].actor, to].map(|actor| self.actors[actor as usize]);
        let value = task_id(value);
        [
            (from, Op::Write { value, to }),
            (to, Op::Read { value, from }),
        ]
    }

    /// How long a transfer of `value` takes.
    #[inline]
    pub(crate) fn duration(&self, value: u32) -> f64 {
        match self.sizes.get(value as usize) {
            Some(size) => self.latency + size / self.bandwidth,
            None => self.latency,
        }
    }

    /// The tasks of other actors that `task` takes as input.
    #[inline]
    pub(crate) fn remote(&self, task: usize) -> impl Iterator<Item = u32> + Clone {
        self.needs[task]
            .iter()
            .map(|&transfer| self.transfer(transfer).value)
    }
}

fn memory_limit(graph: &Graph) -> f64 {
    graph.memory_limit().map_or(f64::INFINITY, |limit| {
        let whole = graph.tasks().all(|task| task.memory().fract() == 0.0);
        // The checker does not forgive a sum that is whole, even if its parts are not.
        let below_next_whole = (limit.floor() + 1.0).next_down().max(limit);
        if whole {
            limit
        } else {
            below_next_whole.min(limit * (1.0 + 1e-10))
        }
    })
}

fn steps(graph: &Graph, actors: &[ActorId]) -> (Vec<Node>, Lists<u32>) {
    let mut number = vec![0; actors.len()];
    for (index, actor) in (0..).zip(actors) {
        number[actor.index()] = index;
    }
    let mut tasks: Vec<_> = (0..)
        .zip(graph.tasks())
        .map(|(step, task)| Node {
            cost: task.cost(),
            memory: task.memory(),
            actor: number[task.actor().index()],
            step,
            group: NONE,
        })
        .collect();
    let mut groups = Lists::with_capacity(graph.collectives().len());
    for (group, collective) in (0..).zip(graph.collectives()) {
        let members = collective.tasks();
        let cost = members
            .iter()
            .map(|&task| graph.task(task).cost())
            .fold(0.0, f64::max);
        for task in members {
            let node = &mut tasks[task.index()];
            (node.cost, node.step, node.group) = (cost, members[0].index() as u32, group);
        }
        groups.push(members.iter().map(|task| task.index() as u32));
    }
    (tasks, groups)
}

/// A value crosses to an actor once. Each value's transfers come out ordered by reader.
fn transfers(
    graph: &Graph,
    actors: &[ActorId],
    tasks: &[Node],
) -> (Lists<Transfer>, Vec<[u32; 2]>) {
    let mut links = Vec::new();
    let mut link_between = HashMap::new();
    // Spares the map a look-up for each transfer: `(reader, link)` as last used, by writer.
    let mut last_link = vec![(NONE, NONE); actors.len()];
    let mut last_reader = vec![NONE; tasks.len()];
    let mut all = Vec::new();
    for (to, &actor) in (0..).zip(actors) {
        let inputs = graph
            .tasks_of(actor)
            .iter()
            .flat_map(|&task| graph.task(task).inputs());
        for &input in inputs {
            let from = tasks[input.index()].actor;
            if from == to || std::mem::replace(&mut last_reader[input.index()], to) == to {
                continue;
            }
            let blocks = graph.task(input).transport() != Transport::Host;
            let last = &mut last_link[from as usize];
            if blocks && last.0 != to {
                let pair = [from.min(to), from.max(to)];
                let link = link_between.entry(pair).or_insert_with(|| {
                    links.push(pair);
                    links.len() as u32 - 1
                });
                *last = (to, *link);
            }
            all.push(Transfer {
                value: input.index() as u32,
                to,
                link: if blocks { last.1 } else { NONE },
            });
        }
    }
    let by_value = all
        .iter()
        .map(|&transfer| (transfer.value as usize, transfer));
    (Lists::grouped(tasks.len(), by_value), links)
}

pub(crate) fn task_id(task: u32) -> TaskId {
    TaskId::from_index(task as usize)
}
