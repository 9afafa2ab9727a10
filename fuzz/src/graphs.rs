//! Graphs with everything in them, made from the fuzzer's choices.

use opweave_graph::{Collective, CollectiveKind, Graph, Task, Transport};
use opweave_schedule::{Plan, Schedule, check};
use opweave_text::Source;

use crate::Choices;

const WHOLE: [f64; 8] = [1.0, 0.0, 2.0, 3.0, 4.0, 5.0, 9.0, 1.0];
/// Amounts whose sums round, vanish beside each other, or only just pass a limit.
const AWKWARD: [f64; 12] = [
    1.0,
    0.0,
    0.1,
    0.2,
    0.3,
    0.5,
    2.5,
    1.0 + 5e-10,
    5e-324,
    1e-9,
    1e15,
    1e18,
];

/// A graph that is well formed, but may have a cycle or break its memory limit.
pub struct Sketch {
    pub graph: Graph,
    /// Whether all its amounts are small and whole, and so add up alike in any order.
    pub is_exact: bool,
}

impl Sketch {
    /// Each task's and actor's name is a number behind what `stem` gives.
    pub fn new(
        choices: &mut Choices,
        most_tasks: usize,
        mut stem: impl FnMut(&mut Choices) -> String,
    ) -> Self {
        let is_exact = !choices.one_in(3);
        let amounts: &[f64] = if is_exact { &WHOLE } else { &AWKWARD };
        // Most graphs have their edges point back, or nearly all would have a cycle.
        let is_wild = choices.one_in(8);
        let (count, actors) = (
            1 + choices.below(most_tasks),
            choices.pick(&[2, 3, 4, 1, 5, 20, 140]),
        );
        let homes: Vec<_> = (0..count).map(|_| choices.below(actors)).collect();
        let names: Vec<_> = (0..count)
            .map(|task| format!("{}_{task}", stem(choices)))
            .collect();
        let actor_stem = stem(choices);

        let mut builder = Graph::builder();
        builder.latency(amounts[(1 + choices.below(amounts.len())) % amounts.len()]);
        if choices.one_in(2) {
            builder.memory_limit(choices.pick(amounts));
        }
        if choices.one_in(4) {
            builder.actors(
                (0..actors)
                    .rev()
                    .map(|actor| format!("{actor_stem}{actor}")),
            );
        }
        let mut steps: Vec<Vec<usize>> = Vec::new();
        let mut tasks = Vec::new();
        for (index, &home) in homes.iter().enumerate() {
            let joins = choices.one_in(6);
            match steps
                .last_mut()
                .filter(|step| joins && step.iter().all(|&task| homes[task] != home))
            {
                Some(step) => step.push(index),
                None => steps.push(vec![index]),
            }
            let reach = if is_wild {
                count
            } else {
                steps[steps.len() - 1][0]
            };
            let mut task = Task::new(&names[index], format!("{actor_stem}{home}"))
                .cost(choices.pick(amounts))
                .memory(choices.pick(&[0.0, 1.0, -1.0]) * choices.pick(amounts))
                .transport(choices.pick(&[Transport::Nccl, Transport::Nccl, Transport::Host]));
            for _ in 0..choices.below(4).min(reach) {
                let other = reach - 1 - choices.below(reach);
                task = match homes[other] == home && choices.one_in(2) {
                    true => task.after(&names[other]),
                    false => task.input(&names[other]),
                };
            }
            tasks.push(task);
        }
        for _ in 0..choices.below(4) {
            tasks.swap(choices.below(count), choices.below(count));
        }
        for step in steps.iter().filter(|step| step.len() > 1) {
            let members = step.iter().map(|&task| &names[task]);
            builder.collective(Collective::new(CollectiveKind::AllReduce, members));
        }
        let graph = builder.tasks(tasks).build().unwrap();
        Self { graph, is_exact }
    }
}

/// Written, read and checked again, it is the same plan.
pub fn assert_survives_its_file(plan: &Plan) {
    let json = plan.to_json();
    let source = Source::from_bytes("plan.json", json.as_str()).unwrap();
    let again = check(Schedule::read(&source).unwrap()).unwrap();
    assert_eq!(again.to_json(), json);
    assert_eq!(again.fingerprint(), plan.fingerprint());
}
