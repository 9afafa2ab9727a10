//! Short ways to write graphs and schedules.

use opweave_graph::{Graph, GraphBuilder, Task, Transport};
use opweave_schedule::{Error, ErrorKind, Op, Plan, Schedule};

/// Reads `"a0 b0:a0 a1:a0,b0"`: each task with its inputs, on the actor that its first letter names.
pub(crate) fn tasks(text: &str) -> GraphBuilder {
    let mut graph = Graph::builder();
    for word in text.split_whitespace() {
        let (name, inputs) = word.split_once(':').unwrap_or((word, ""));
        graph.task(task(name).inputs(inputs.split_terminator(',')));
    }
    graph
}

pub(crate) fn task(name: &str) -> Task {
    Task::new(name, name[..1].to_uppercase())
}

pub(crate) fn host(text: &str) -> Graph {
    tasks(text).build().unwrap()
}

pub(crate) fn nccl(text: &str) -> Graph {
    tasks(text).transport(Transport::Nccl).build().unwrap()
}

/// Reads one list for each actor: `a0` computes, `a0>B` writes and `b0<B` reads.
pub(crate) fn schedule(graph: &Graph, lists: &[&str]) -> Schedule {
    let task = |name| graph.find_task(name).unwrap();
    let actor = |name| graph.find_actor(name).unwrap();
    let mut schedule = Schedule::new(graph);
    for (id, list) in graph.actors().zip(lists) {
        for word in list.split_whitespace() {
            let op = match (word.split_once('>'), word.split_once('<')) {
                (Some((value, to)), _) => Op::Write {
                    value: task(value),
                    to: actor(to),
                },
                (_, Some((value, from))) => Op::Read {
                    value: task(value),
                    from: actor(from),
                },
                _ => Op::Compute { task: task(word) },
            };
            schedule.push(id, op);
        }
    }
    schedule
}

/// An actor's list, as [`schedule`] reads it.
pub(crate) fn list(plan: &Plan, actor: &str) -> String {
    let graph = plan.graph();
    let word = |op: &Op| {
        let name = graph.task(op.task()).name();
        match *op {
            Op::Write { to, .. } => format!("{name}>{}", graph.actor_name(to)),
            Op::Read { from, .. } => format!("{name}<{}", graph.actor_name(from)),
            _ => name.to_owned(),
        }
    };
    plan.ops(graph.find_actor(actor).unwrap())
        .iter()
        .map(word)
        .collect::<Vec<_>>()
        .join(" ")
}

/// Each task in turn with its reads before it and its writes behind it.
pub(crate) fn naive(graph: &Graph) -> Schedule {
    let mut schedule = Schedule::new(graph);
    for task in graph.tasks() {
        let (actor, value) = (task.actor(), task.id());
        for &value in task.inputs() {
            let from = graph.task(value).actor();
            if from != actor && !schedule.ops(actor).contains(&Op::Read { value, from }) {
                schedule.push(actor, Op::Read { value, from });
            }
        }
        schedule.push(actor, Op::Compute { task: value });
        for to in graph.actors().filter(|&to| to != actor) {
            if graph
                .tasks_of(to)
                .iter()
                .any(|&user| graph.task(user).inputs().contains(&value))
            {
                schedule.push(actor, Op::Write { value, to });
            }
        }
    }
    schedule
}

/// 1F1B over `nccl`, with forward passes that cost 1 and backward passes that cost 2.
pub(crate) fn one_f_one_b(stages: usize, batches: usize) -> Graph {
    let mut graph = Graph::builder();
    for stage in 0..stages {
        let task =
            |pass: &str, batch| Task::new(format!("{stage}{pass}{batch}"), format!("rank{stage}"));
        let ahead = stages - 1 - stage;
        for turn in 0..batches + ahead {
            if turn < batches {
                graph.task(
                    task("F", turn)
                        .inputs(stage.checked_sub(1).map(|stage| format!("{stage}F{turn}")))
                        .memory(1.0),
                );
            }
            if let Some(batch) = turn.checked_sub(ahead) {
                let gradient = (ahead > 0).then(|| format!("{}B{batch}", stage + 1));
                graph.task(
                    task("B", batch)
                        .input(format!("{stage}F{batch}"))
                        .inputs(gradient)
                        .cost(2.0)
                        .memory(-1.0),
                );
            }
        }
    }
    graph.transport(Transport::Nccl).build().unwrap()
}

#[track_caller]
pub(crate) fn assert_refused<T: std::fmt::Debug>(
    result: Result<T, Error>,
    kind: ErrorKind,
    message: &str,
) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.to_string().as_str()), (kind, message));
}
