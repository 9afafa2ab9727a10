//! Random graphs with everything in them: both transports, free tasks, `after`, collectives, memory.

use opweave_graph::{Collective, CollectiveKind, Graph, GraphBuilder, Task, Transport};
use proptest::prelude::*;
use proptest::sample::Index;

/// Runs one case in `slowness` of 1024.
pub(crate) fn config(slowness: u32) -> ProptestConfig {
    ProptestConfig::with_cases(1024 / slowness)
}

#[derive(Clone, Debug)]
pub(crate) struct Sketch {
    tasks: Vec<TaskSketch>,
    latency: u8,
    memory_limit: Option<u8>,
    has_sizes: bool,
}

#[derive(Clone, Debug)]
struct TaskSketch {
    actor: usize,
    inputs: Vec<Index>,
    after: Option<Index>,
    cost: u8,
    memory: i8,
    nccl: bool,
    /// Whether it joins the task before it in a collective, if their actors allow.
    joins: bool,
    /// Where it is listed, in a scrambled graph.
    place: u8,
}

pub(crate) fn sketch(most_tasks: usize) -> impl Strategy<Value = Sketch> {
    let task = (
        0..4_usize,
        prop::collection::vec(any::<Index>(), 0..3),
        prop::option::weighted(0.2, any::<Index>()),
        0..6_u8,
        -3..4_i8,
        prop::bool::weighted(0.7),
        prop::bool::weighted(0.15),
        any::<u8>(),
    );
    let task =
        task.prop_map(
            |(actor, inputs, after, cost, memory, nccl, joins, place)| TaskSketch {
                actor,
                inputs,
                after,
                cost,
                memory,
                nccl,
                joins,
                place,
            },
        );
    (
        prop::collection::vec(task, 1..=most_tasks),
        0..3_u8,
        prop::option::of(1..5_u8),
    )
        .prop_map(|(tasks, latency, memory_limit)| Sketch {
            tasks,
            latency,
            memory_limit,
            has_sizes: false,
        })
}

impl Sketch {
    /// Listed in an order that can run, with no memory limit.
    pub(crate) fn runnable(&self) -> Graph {
        self.builder("t", |_| 0).build().unwrap()
    }

    /// Listed in any order, with any memory limit.
    pub(crate) fn scrambled(&self, prefix: &str) -> Graph {
        let mut graph = self.builder(prefix, |task| task.place.into());
        if let Some(limit) = self.memory_limit {
            graph.memory_limit(limit.into());
        }
        graph.build().unwrap()
    }

    /// The runnable graph, in which values have sizes that take time to cross.
    pub(crate) fn sized(&self) -> GraphBuilder {
        let mut sized = self.clone();
        sized.has_sizes = true;
        let mut graph = sized.builder("t", |_| 0);
        graph.bandwidth(2.0);
        graph
    }

    /// The runnable graph, with the actors declared and listed last first.
    pub(crate) fn mirrored(&self) -> Graph {
        self.builder("t", |task| 9 - task.actor).build().unwrap()
    }

    fn builder(&self, prefix: &str, place: impl Fn(&TaskSketch) -> usize) -> GraphBuilder {
        let name = |index: usize| format!("{prefix}{index}");
        let mut steps: Vec<Vec<usize>> = Vec::new();
        let mut tasks = Vec::new();
        for (index, sketch) in self.tasks.iter().enumerate() {
            let same_actor = |&other: &usize| self.tasks[other].actor == sketch.actor;
            match steps
                .last_mut()
                .filter(|step| sketch.joins && !step.iter().any(same_actor))
            {
                Some(step) => step.push(index),
                None => steps.push(vec![index]),
            }
            let earlier = steps[steps.len() - 1][0];
            let inputs = sketch
                .inputs
                .iter()
                .filter(|_| earlier > 0)
                .map(|input| name(input.index(earlier)));
            let mut task = Task::new(name(index), ["A", "B", "C", "D"][sketch.actor])
                .inputs(inputs)
                .cost(sketch.cost.into())
                .memory(sketch.memory.into())
                .transport(if sketch.nccl {
                    Transport::Nccl
                } else {
                    Transport::Host
                });
            if self.has_sizes {
                task = task.size((sketch.place % 5).into());
            }
            let own: Vec<_> = (0..earlier).filter(same_actor).collect();
            if let Some(after) = sketch.after.filter(|_| !own.is_empty()) {
                task = task.after(name(*after.get(&own)));
            }
            tasks.push((place(sketch), task));
        }
        tasks.sort_by_key(|(place, _)| *place);
        let mut graph = Graph::builder();
        graph
            .tasks(tasks.into_iter().map(|(_, task)| task))
            .latency(self.latency.into());
        for step in steps.into_iter().filter(|step| step.len() > 1) {
            graph.collective(Collective::new(
                CollectiveKind::AllReduce,
                step.into_iter().map(name),
            ));
        }
        graph
    }
}
