//! Really runs plans, on one thread for each actor, over untagged channels that hold nothing.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use opweave_graph::{ActorId, Graph, TaskId, TaskRef, Transport};
use opweave_schedule::{Op, Plan, plan, reorder_with_effort};
use proptest::prelude::*;

use crate::arbitrary::{config, sketch};

type Values = HashMap<TaskId, u64>;

fn compute(task: TaskRef<'_>, values: &Values) -> u64 {
    let mut hasher = DefaultHasher::new();
    (
        task.name(),
        task.inputs()
            .iter()
            .map(|input| values[input])
            .collect::<Vec<_>>(),
    )
        .hash(&mut hasher);
    hasher.finish() >> 8
}

fn one_by_one(graph: &Graph) -> Values {
    let mut values = Values::new();
    for task in graph.tasks() {
        let members = task
            .collective()
            .map_or(vec![task.id()], |id| graph.collective(id).tasks().to_vec());
        values.insert(
            task.id(),
            members
                .iter()
                .map(|&member| compute(graph.task(member), &values))
                .sum(),
        );
    }
    values
}

type Wire<S> = (S, Mutex<Receiver<u64>>);

struct Wires {
    /// From one actor to another: a send returns only once it has been received.
    nccl: HashMap<(ActorId, ActorId), Wire<SyncSender<u64>>>,
    /// For one value and one reader.
    host: HashMap<(TaskId, ActorId), Wire<Sender<u64>>>,
    sums: Vec<(Mutex<u64>, Barrier)>,
}

impl Wires {
    fn new(graph: &Graph) -> Self {
        let sums = graph
            .collectives()
            .map(|group| (Mutex::new(0), Barrier::new(group.tasks().len())))
            .collect();
        let mut wires = Self {
            nccl: HashMap::new(),
            host: HashMap::new(),
            sums,
        };
        for (task, to) in graph
            .tasks()
            .flat_map(|task| graph.actors().map(move |to| (task, to)))
        {
            let ((blocking, blocked), (buffering, buffered)) = (sync_channel(0), channel());
            wires
                .nccl
                .insert((task.actor(), to), (blocking, Mutex::new(blocked)));
            wires
                .host
                .insert((task.id(), to), (buffering, Mutex::new(buffered)));
        }
        wires
    }

    fn run(&self, plan: &Plan, actor: ActorId) -> Values {
        let mut values = Values::new();
        for &op in plan.ops(actor) {
            let task = plan.graph().task(op.task());
            let result = match (op, task.transport()) {
                (Op::Write { value, to }, Transport::Nccl) => self.nccl[&(actor, to)]
                    .0
                    .send(values[&value])
                    .map(|()| None)
                    .unwrap(),
                (Op::Write { value, to }, _) => self.host[&(value, to)]
                    .0
                    .send(values[&value])
                    .map(|()| None)
                    .unwrap(),
                (Op::Read { from, .. }, Transport::Nccl) => {
                    self.nccl[&(from, actor)].1.lock().unwrap().recv().ok()
                }
                (Op::Read { value, .. }, _) => {
                    self.host[&(value, actor)].1.lock().unwrap().recv().ok()
                }
                _ => Some(self.reduce(task, compute(task, &values))),
            };
            values.extend(result.map(|result| (task.id(), result)));
        }
        values
    }

    fn reduce(&self, task: TaskRef<'_>, value: u64) -> u64 {
        let Some((sum, barrier)) = task.collective().map(|id| &self.sums[id.index()]) else {
            return value;
        };
        *sum.lock().unwrap() += value;
        barrier.wait();
        *sum.lock().unwrap()
    }
}

fn on_threads(plan: &Plan) -> Vec<Values> {
    let wires = Arc::new(Wires::new(plan.graph()));
    let (report, reports) = channel();
    for actor in plan.graph().actors() {
        let (plan, wires, report) = (plan.clone(), Arc::clone(&wires), report.clone());
        thread::spawn(move || report.send(wires.run(&plan, actor)));
    }
    plan.graph()
        .actors()
        .map(|_| {
            reports
                .recv_timeout(Duration::from_secs(120))
                .expect("an actor hangs")
        })
        .collect()
}

proptest! {
    #![proptest_config(config(8))]

    #[test]
    fn a_plan_gives_what_computing_one_by_one_gives(sketch in sketch(24)) {
        let graph = sketch.runnable();
        for plan in [plan(&graph)?, reorder_with_effort(&graph, 0.002)?.into_plan()] {
            let held = on_threads(&plan);
            prop_assert_eq!(held.into_iter().flatten().collect::<Values>(), one_by_one(&graph));
        }
    }
}
